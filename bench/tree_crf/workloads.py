"""The CRF workloads, and each contender's way of running one."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bench.compiling import compile_once
from bench.registry import Builder, Call, LeftOutError, Workload, left_out
from bench.report import OTHER_RUNTIMES, OURS
from bench.timing import check_agreement
from bench.tree_crf import case as cases
from bench.tree_crf.case import DECODING, TRAINING, Case, Tensors
from bench.tree_crf.levels import Levels, LogSpaceLevels
from bench.tree_crf.libraries import Hmmlearn, PytorchCRF, TorchStruct
from fastconvlstm import functional

TOLERANCE = 1e-3
# The peers' float32 sums are less precise than ours. They may settle a near tie differently, and on
# a large star their gradients of marginals are 5e-3 off, so ours are checked against float64 too.
PEER_TOLERANCES = {DECODING: 1e-2, cases.MARGINALS_TRAINING: 3e-2}
# Where a root's label is all but certain, the gradient of `start` is only the rounding of 1 - 1.
ROUNDING_OF_CERTAIN_LABELS = 1e-4

MOST_LEVELS_TO_COMPILE = 4
TOO_SLOW_TO_COMPILE = "torch.compile unrolls the levels, so deep trees are too slow to compile"
MOST_STEPS_IN_PYTHON = 10_000

# Takes the problem, and has a method for each mode that it is asked to run.
Contender = Callable[[Tensors], Any]

PUBLISHED = {
    "event": Case(80, 5, 5, cases.event_tree, "per edge"),
    "tagging": Case(32, 128, 17, cases.chain),
    "wide": Case(32, 128, 64, cases.chain),
    "dependency": Case(64, 80, 17, cases.random_tree, own_trees=True),
    "ontology": Case(64, 4825, 2, cases.random_tree, "per edge"),
    "latent": Case(64, 784, 128, cases.pixel_tree, "per edge"),
}
# A genome or a sensor's record, as users of hidden Markov models have them.
LONG_CHAIN = Case(1, 100_000, 4, cases.chain)


class Ours:
    def __init__(self, tensors: Tensors) -> None:
        emissions, transitions, start, parents, mask, labels, _ = tensors

        def bind(function: Callable[..., Tensor], *rest: Tensor) -> Callable[[], Tensor]:
            return partial(function, emissions, transitions, parents, *rest, start=start, mask=mask)

        self.loss = bind(functional.tree_crf_loss, labels)
        self.log_partition = bind(functional.tree_crf_log_partition)
        self.decode = bind(functional.tree_crf_decode)
        self._marginals = bind(functional.tree_crf_marginals)

    def marginals(self, create_graph: bool = False) -> Tensor:
        with torch.set_grad_enabled(create_graph):
            return self._marginals()


def build(contender: Contender, case: Case, mode: str, dtype: torch.dtype = torch.float32) -> Call:
    tensors = case.tensors(mode in (TRAINING, cases.MARGINALS_TRAINING), dtype)
    tensors.emissions.requires_grad |= mode == cases.MARGINALS
    # Trees that come with the batch are new at every call, and so is whatever is found from them.
    first = contender(tensors)

    def crf() -> Any:
        return contender(tensors) if case.own_trees else first

    incoming = None
    if mode == cases.MARGINALS_TRAINING:
        torch.manual_seed(1)
        incoming = torch.randn_like(tensors.emissions, dtype=torch.float32).to(dtype)

    def differentiate(result: Tensor) -> Sequence[Tensor]:
        return [result, *torch.autograd.grad(result, tensors.scores, incoming)]

    calls: dict[str, Call] = {
        TRAINING: lambda: differentiate(crf().loss()),
        cases.MARGINALS_TRAINING: lambda: differentiate(crf().marginals(create_graph=True)),
        DECODING: lambda: [crf().decode()],
        cases.MARGINALS: lambda: [crf().marginals()],
        cases.LOG_PARTITION: lambda: [crf().log_partition()],
    }
    if hasattr(first, "loss_and_gradients"):  # It lives outside PyTorch's autograd.
        calls[TRAINING] = first.loss_and_gradients
    return calls[mode]


def build_through_marginals(contender: Contender, case: Case) -> Call:
    """Leaves out of the results the gradient of `start`, which may be nothing but rounding."""
    call = build(contender, case, cases.MARGINALS_TRAINING)
    return lambda: call()[:-1]


def build_ours_through_marginals(case: Case) -> Call:
    """First checks all our results against a peer that runs in float64."""
    *results, got = build(Ours, case, cases.MARGINALS_TRAINING)()
    peer = partial(Levels, batch_last=False)
    *expected, exact = build(peer, case, cases.MARGINALS_TRAINING, torch.float64)()
    check_agreement(results, expected, TOLERANCE, OURS, "float64")
    # Where the roots' labels are certain, only the rounding of each sample's terms remains.
    rounding = torch.finfo(torch.float32).eps * case.batch**0.5
    error, scale = float((got - exact).norm()), float(exact.norm())
    if not error <= TOLERANCE * scale + rounding:
        raise AssertionError(f"start's gradient is {error:.2e} from float64's, of norm {scale:.2e}")
    return build_through_marginals(Ours, case)


def _numba(tensors: Tensors) -> Any:
    from bench.tree_crf.numba_peer import Numba

    return Numba(tensors)


def _jax(tensors: Tensors) -> Any:
    from bench.tree_crf.jax_peer import Jax

    return Jax(tensors)


def _compiled_levels(tensors: Tensors) -> Any:
    levels = Levels(tensors, batch_last=True)
    if len(levels.widths) > MOST_LEVELS_TO_COMPILE:
        raise LeftOutError(TOO_SLOW_TO_COMPILE)
    return SimpleNamespace(loss=compile_once(levels.loss), decode=compile_once(levels.decode))


def _pytorch_peers(case: Case) -> dict[str, Contender]:
    peers: dict[str, Contender] = {}
    if case.structure:  # Products of exponentials may underflow, so the check needs this one.
        peers["levels in log space"] = LogSpaceLevels
    peers["levels"] = partial(Levels, batch_last=False)
    if not case.own_trees and case.tables != "per sample":
        peers["levels, batch last"] = partial(Levels, batch_last=True)
    return peers


def _peers_for_published(case: Case) -> dict[str, Contender]:
    """The packages that are made for chains, and the peers that are compiled for each shape."""
    peers: dict[str, Contender] = {}
    is_chain = case.tree is cases.chain and case.tables == "shared"
    if is_chain:
        peers["pytorch-crf"] = PytorchCRF
        if case.labels <= 32 or case.device != "cpu":  # Its memory grows with the cube.
            peers["torch-struct"] = TorchStruct
    if case.device == "cpu":
        if is_chain:
            peers |= {"hmmlearn": Hmmlearn, "JAX": _jax}
        peers["numba"] = _numba
        if not case.own_trees:  # Other trees would mean another graph at every call.
            peers["compiled levels"] = _compiled_levels
    return peers


def workload(name: str, case: Case, mode: str, every_peer: bool = False) -> Workload:
    """Without `every_peer`, it has only the peers that take no time to set up for a new shape."""
    contenders: dict[str, Contender] = {OURS: Ours, **_pytorch_peers(case)}
    if every_peer:
        contenders |= _peers_for_published(case)
    elif mode in (TRAINING, DECODING) and case.suits_lanes and not case.unknown_share:
        contenders["numba"] = _numba
    if case.nodes > MOST_STEPS_IN_PYTHON and case.tree is cases.chain:
        contenders = {name: x for name, x in contenders.items() if name in (OURS, *OTHER_RUNTIMES)}
    builders: dict[str, Builder] = {
        name: partial(build, contender, case, mode) for name, contender in contenders.items()
    }
    if len(contenders.keys() - OTHER_RUNTIMES) == 1:
        builders["PyTorch"] = left_out("a loop in Python takes seconds over so long a chain")
    if mode == cases.MARGINALS_TRAINING:
        builders = {
            name: partial(build_through_marginals, x, case) for name, x in contenders.items()
        }
        builders[OURS] = partial(build_ours_through_marginals, case)
    return Workload(
        name,
        mode,
        builders,
        str(case),
        tolerance=PEER_TOLERANCES.get(mode, TOLERANCE),
        absolute_tolerance=ROUNDING_OF_CERTAIN_LABELS if case.structure else 0.0,
    )
