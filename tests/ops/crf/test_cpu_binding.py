"""The boundary of the C++ kernels: what they refuse, their memory, and Ctrl-C."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from fastconvlstm import functional
from fastconvlstm.ops.crf import cpu
from fastconvlstm.ops.crf.problem import Problem
from fastconvlstm.ops.extension import native


def chains(batch, nodes, size, device="cpu"):
    return Problem(
        torch.zeros(batch, nodes, size, device=device), torch.zeros(size, size, device=device)
    )


@pytest.mark.parametrize("shape", [(1, 5, 3), (3, 4, 20), (17, 3, 2), (20, 3, 17), (9, 2, 33)])
def test_the_saved_size_is_the_same_on_every_instruction_set(shape):
    problem, active = chains(*shape), native.target()
    size = cpu.saved_size(problem, "forward")
    try:
        for target in native.targets():
            native.set_target(target)
            assert cpu.saved_size(problem, "forward") == size
            assert cpu.forward(problem, torch.empty(()), torch.empty(size), False)
            assert cpu.entropy(problem, torch.empty(shape[0]), torch.empty(size))
    finally:
        native.set_target(active)


def test_memory_is_linear_in_the_nodes():
    def bytes_per_node(nodes):
        emissions = torch.zeros(8, nodes, 16, requires_grad=True)
        native.workspace_peak(reset=True)
        functional.tree_crf_log_partition(emissions, torch.zeros(16, 16), None).sum().backward()
        saved = cpu.saved_size(chains(8, nodes, 16, "meta"), "forward") * emissions.itemsize
        return (saved + native.workspace_peak()) / nodes

    # Three saved arrays like the emissions, one in the workspace, and the order of the nodes.
    assert bytes_per_node(20_000) <= bytes_per_node(2_000) < 5 * 8 * 16 * 4


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan aborts instead")
def test_a_failed_allocation_in_the_extension_is_an_error():
    import resource

    # Python allocates nothing here, and the extension asks for gigabytes to prepare this table.
    problem = Problem(torch.zeros(1, 2, 2**14), torch.empty(2**14, 2**14))
    labels = torch.empty(1, 2, dtype=torch.int64)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, limits[1]))
    try:
        with pytest.raises(MemoryError):
            cpu.decode(problem, labels)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert cpu.decode(chains(1, 2, 3), labels)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("kernel", ["marginals", "decode"])
def test_ctrl_c_ends_a_long_call(kernel):
    problem = chains(1, 4000, 1024)  # Billions of steps, with the results written last.
    is_decoding = kernel == "decode"
    result = torch.full((1, 4000), 7) if is_decoding else torch.full_like(problem.emissions, 7)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt):
            getattr(cpu, kernel)(problem, result, *[None][is_decoding:])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert (result[0, -1] == 7).all()


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("transitions", torch.zeros(4, 5)),
        ("start", torch.zeros(3, 4)),
        ("end", torch.zeros(5)),
        ("parents", torch.tensor([-1, 0])),
        ("mask", torch.ones(3, dtype=torch.bool)),
        ("num_labels", torch.ones(2, dtype=torch.int64)),
        ("allowed", torch.ones(4, dtype=torch.bool)),
        ("allowed_start", torch.ones(4, dtype=torch.bool)),
        ("labels", torch.zeros(3, 2, dtype=torch.int64)),
        ("label_sets", torch.ones(2, 3, 5, dtype=torch.bool)),
    ],
)
def test_the_extension_refuses_a_problem_that_does_not_fit(name, wrong):
    problem = chains(2, 3, 4)._replace(**{name: wrong})
    assert not cpu.accepts(problem)
    with pytest.raises(ValueError, match=f"{name}: expected"):
        cpu.forward(problem, torch.empty(2), None, False)


def test_the_extension_refuses_results_that_do_not_fit():
    with pytest.raises(ValueError, match="saved: expected at least"):
        cpu.forward(chains(2, 3, 4), torch.empty(2), torch.empty(5), False)
    with pytest.raises(ValueError, match="labels: expected"):
        cpu.decode(chains(2, 3, 4), torch.empty(2, 2, dtype=torch.int64))


def test_only_the_exact_dtypes_may_skip_the_checks():
    problem = chains(2, 3, 4)
    assert cpu.accepts(problem._replace(emissions=torch.zeros(2, 4, 3).mT))
    assert not cpu.accepts(problem._replace(transitions=torch.zeros(4, 4).double()))
    assert not cpu.accepts(problem._replace(mask=torch.ones(2, 3)))
    assert not cpu.accepts(problem._replace(labels=torch.zeros(2, 3).int()))
