"""What the compiled kernels cost, and a quick share of them on the emulator."""

import re
import subprocess
from collections import Counter, deque

import pytest
import torch

pytest.importorskip("triton")

import triton

import fastconvlstm
from fastconvlstm import functional
from tests.emulator import SMALL_SHARED_BYTES, compile_for, run_on
from tests.ops.crf.triton.calls import PLAIN, check

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these are for absent cards")


def train(size, shapes=((4, 6),)):
    for batch, nodes in shapes:
        emissions, transitions, start = (
            torch.zeros(shape, requires_grad=True)
            for shape in ((batch, nodes, size), (size, size), (size,))
        )
        parents, labels = list(range(-1, nodes - 1)), torch.zeros(batch, nodes).long()
        with fastconvlstm.backend("triton"):
            functional.tree_crf_loss(
                emissions, transitions, parents, labels, start=start, mask=labels == 0
            ).backward()


def check_loss(walkers, size):
    check(walkers, (2, 4, size), queries=("loss",), **PLAIN, start=torch.zeros(size).double())


@pytest.mark.parametrize(("card", "walkers", "size"), [(90, "warp", 17), (80, "level", 40)])
def test_the_compiled_kernels_match_the_reference_with_no_race(card, walkers, size):
    run_on([card], check_loss, walkers, size)


def test_no_size_compiles_a_kernel_again():
    shapes = [(32, 128), (33, 17), (1, 32), (7, 19), (48, 255)]
    kernels = compile_for([90], train, 17, shapes)
    assert Counter(kernel.name for kernel in kernels).most_common(1)[0][1] == 1
    assert [kernel.launches for kernel in kernels] == [len(shapes)] * 8


@pytest.mark.parametrize(("card", "size"), [(90, 17), (80, 40)])
def test_the_kernels_fit_real_cards(card, size):
    for kernel in compile_for([card], train, size):
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= SMALL_SHARED_BYTES, kernel
        assert "ld.global.nc" not in kernel.ptx, kernel  # They read what their own threads wrote.
        if size > 32 and kernel.name in ("pass_by_level", "sum_pairs"):
            assert "mma" in kernel.ptx, kernel


def disassemble_walks():
    from tests.emulator.driver import DRIVER  # Only the emulator's process may import it.

    DRIVER.executes = False
    train(17)
    tool = triton.knobs.nvidia.nvdisasm.path
    return [
        subprocess.run([tool, "-c", each.binary], capture_output=True, text=True, check=True).stdout
        for each in DRIVER.launches
        if each.metadata.name.endswith("by_warp") and each.metadata.num_warps == 1
    ]


def ordinary_level(listing):
    """The shortest way round the loop that passes through the product's first shuffle."""
    code, labels = [], {}
    for label, instruction in re.findall(r"^(\.L\w+):|^\s+/\*\w{4,}\*/\s+(.*);", listing, re.M):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    first = next(at for at, instruction in enumerate(code) if "SHFL.IDX" in instruction)
    paths, seen = deque([[first + 1]]), set()
    while (path := paths.popleft())[-1] != first:
        instruction = code[path[-1]]
        following = {labels[label] for label in re.findall(r"BRA.*(\.L\w+)", instruction)}
        if not instruction.startswith(("BRA", "EXIT")) or "P," in instruction:
            following.add(path[-1] + 1)
        paths.extend([*path, at] for at in following - seen)
        seen |= following
    return [code[at] for at in path]


def test_a_level_of_a_chain_is_short():
    ((upward, downward),) = run_on([90], disassemble_walks)
    for level in map(ordinary_level, (upward, downward)):
        assert sum("SHFL" in instruction for instruction in level) == 17
        assert len(level) < 200
        # Each lane shifts its own label's belief, and adds its own label's message.
        assert len(re.findall(r"\bD(ADD|MUL|FMA|SETP)|F2F", " ".join(level))) <= 8
