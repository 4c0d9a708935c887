"""What the interpreter cannot show: the machine code that each card would be given."""

import importlib.metadata
import re
from collections import Counter
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from bench.convlstm.forcing import forced_route, forced_tile, list_tiles
from fastconvlstm.ops.gpu import launch
from fastconvlstm.ops.rnn import passes
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import Operands, Options, ResultGradients
from tests.emulator import CARDS, SMALL_SHARED_BYTES, compile_for, run_on
from tests.ops.rnn.triton.test_emulated import check_family, check_tf32_has_no_bias

DTYPES = {"16-bit": torch.bfloat16, "tf32": torch.float32, "scalar": torch.float32}


def call(
    dtype=torch.bfloat16,
    steps=2,
    batch=2,
    channels=(8, 128),
    map_size=(12, 12),
    kernel=3,
    extras=False,
    backward=True,
    cell="lstm",
    **settings,
):
    """A training call on meta tensors. `extras` adds what costs the most registers."""

    def new(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    in_channels, hidden_channels = channels
    kernel_size, state = (kernel,) * len(map_size), new(batch, hidden_channels, *map_size)
    described = CELLS[cell]
    gate_channels = len(described.gates) * hidden_channels
    operands = Operands(
        new(steps, batch, in_channels, *map_size),
        new(gate_channels, in_channels, *kernel_size),
        new(gate_channels, hidden_channels, *kernel_size),
        new(gate_channels),
        new(3 * hidden_channels, *map_size) if extras and cell == "lstm" else None,
        state,
        state if "c" in described.states else None,
        new(steps, batch).bool() if extras else None,
    )
    options = Options("triton", steps, dtype, dtype, cell, gate_order=described.gates, **settings)
    saved = passes.allocate_saved(operands, options)
    results = passes.forward(operands, options, saved)
    if backward:
        wanted = [tensor is not None for tensor in operands[:-1]]
        passes.backward(operands, options, saved, ResultGradients(*results), wanted)


def only_products():
    """Skips the kernels with no convolution, which other tests compile."""
    usual = launch.Kernel.launch

    def launch_products(self, programs, tensors, integers, plan, *rest):
        if getattr(plan, "terms", 0):
            usual(self, programs, tensors, integers, plan, *rest)

    return mock.patch.object(launch.Kernel, "launch", launch_products)


def launch_every_tile(major):
    for kind, tile, backward in list_tiles(major):
        torch.backends.cudnn.allow_tf32 = kind == "tf32"
        dtype = DTYPES[kind]
        with only_products(), forced_tile(tile, backward):
            call(dtype, extras=True, backward=backward)
            if not backward:
                call(dtype, steps=1, return_sequences=False, backward=False)
        if backward:
            with only_products(), forced_tile(tile, backward, splits=2):
                call(dtype, extras=True)


def assert_fits(kernel):
    assert kernel.spilled_bytes == 0, kernel
    assert_shared_memory_fits(kernel)


def assert_shared_memory_fits(kernel):
    # The tables for sm_80 also serve the cards that have less shared memory.
    limit = SMALL_SHARED_BYTES if kernel.capability == 80 else CARDS[kernel.capability][1]
    assert kernel.shared_bytes <= limit, kernel


def plan_field(kernel, name):
    return re.search(rf"\b{name}=constexpr\[(.*?)\]", kernel.constants["PLAN"])[1]


@pytest.mark.parametrize("capability", [80, 90])
def test_every_tile_fits_and_uses_tensor_cores(capability):
    kernels = compile_for([capability], launch_every_tile, capability // 10)
    fields = ("rows", "terms", "warps", "stages")
    found = {tuple(int(plan_field(kernel, name)) for name in fields) for kernel in kernels}
    assert found >= {(tile.rows, *tile[2:]) for _, tile, _ in list_tiles(capability // 10)}
    for kernel in kernels:
        assert_shared_memory_fits(kernel)
        if ".bf16" in kernel.ptx or plan_field(kernel, "precision") == "tf32":
            assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in kernel.ptx, kernel
            # Both factors are pipelined, 16 bytes at a time.
            copies = re.findall(r"cp\.async\.c[ag]\.shared\.global [^,]*, [^,]*, (\w+)", kernel.ptx)
            assert set(copies) == {"0x10"}, kernel
        else:
            assert not re.search(r"mma[._]a?sync", kernel.ptx), kernel  # Full float32.
    spilling = [kernel for kernel in kernels if kernel.spilled_bytes]
    is_oldest = importlib.metadata.version("triton").startswith("3.6.")
    if is_oldest and capability == 80 and [kernel.spilled_bytes for kernel in spilling] == [8]:
        pytest.xfail("Triton 3.6's assembler spills 8 bytes in the largest TF32 tile")
    assert not spilling


def launch_large_grus():
    with only_products(), forced_route(fused=True):
        for cell in ("gru", "gru_reset_after"):
            call(batch=256, extras=True, cell=cell)


def test_the_grus_fit_the_largest_tiles():
    for kernel in compile_for([90], launch_large_grus):
        assert_fits(kernel)
        assert "wgmma.mma_async" in kernel.ptx, kernel


@pytest.mark.parametrize(
    ("capability", "family", "kind"), [(90, "gru", "bfloat16"), (80, "single step", "autocast")]
)
def test_a_share_of_the_emulated_cases(capability, family, kind):
    run_on([capability], check_family, family, kind)


def test_tf32_is_rounded():
    run_on([90], check_tf32_has_no_bias)


def launch_usual_layer():
    call()


def test_newer_and_older_cards():
    for kernel in compile_for([75, 89, 100, 120], launch_usual_layer):
        assert_fits(kernel)


def launch_unusual_layers():
    call(torch.float16, channels=(3, 5), map_size=(3, 4, 5), extras=True, padding_mode="circular")
    call(torch.float16, channels=(3, 5), steps=1, return_sequences=False)
    with forced_route(fused=False):
        call(torch.float64, extras=True)
        call(torch.float16, activation="relu", gate_activation="hard_sigmoid")


def test_unusual_layers():
    for kernel in compile_for([90], launch_unusual_layers):
        assert_fits(kernel)


def launch_many_sizes(channels, sizes):
    for steps, batch in sizes:
        call(steps=steps, batch=batch, channels=channels, map_size=(5, 7), batch_major=True)


@pytest.mark.parametrize("channels", [(8, 16), (3, 5)])
def test_batch_and_steps_compile_nothing_while_the_tile_stays(channels):
    sizes = [(3, 2), (1, 1), (2, 1), (16, 16), (17, 3), (40, 33)]
    first = compile_for([90], launch_many_sizes, channels, sizes[:1])
    assert len(compile_for([90], launch_many_sizes, channels, sizes)) == len(first)


def launch_sequences():
    call(steps=10, batch=8, channels=(8, 64), map_size=(32, 32))


def test_one_launch_a_step_and_vector_accesses():
    kernels = compile_for([90], launch_sequences)
    launches = Counter()
    for kernel in kernels:
        launches[kernel.name] += kernel.launches
        if kernel.name != "copy_maps":
            accesses = set(re.findall(r"\b(?:ld|st)\.global(\.v[24])?", kernel.ptx))
            assert "" not in accesses, kernel
    assert launches["forward_step"] == launches["backward_step"] == 10
    assert launches["backward_splits"] == 0


def launch_cell():
    call(steps=1, channels=(8, 16), return_sequences=False)


def test_a_cell_takes_five_launches():
    launches = Counter()
    for kernel in compile_for([90], launch_cell):
        launches[kernel.name] += kernel.launches
    assert launches == {"join_factors": 3, "forward_step": 1, "backward_step": 1}


def launch_huge_sizes():
    """The emulator's driver checks each grid."""
    call(batch=2**24, channels=(8, 16), map_size=(4, 8))
    call(batch=1, channels=(8, 16), map_size=(2**15, 2**15))
    with pytest.raises(ValueError, match="input: expected at most 1073741824 pixels"):
        call(batch=2, channels=(8, 16), map_size=(2**15, 2**15))


def test_huge_sizes_fit_the_grid():
    assert compile_for([90], launch_huge_sizes)
