"""The CRF workloads, and each contender's way of running one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.registry import Builder, Call, Workload
from bench.report import OURS
from bench.timing import check_agreement
from bench.tree_crf import case as cases
from bench.tree_crf.case import Case, Tensors
from bench.tree_crf.levels import Levels
from fastconvlstm import functional

TOLERANCE = 1e-3
# The peers' float32 sums are less precise than ours. They may settle a near tie differently, and on
# a large star their gradients of marginals are 5e-3 off, so ours are checked against float64 too.
PEER_TOLERANCES = {cases.DECODING: 1e-2, cases.MARGINALS_TRAINING: 3e-2}

PUBLISHED = {
    "event": Case(80, 5, 5, cases.event_tree, "per edge"),
    "tagging": Case(32, 128, 17, cases.chain),
    "wide": Case(32, 128, 64, cases.chain),
    "dependency": Case(64, 80, 17, cases.random_tree, own_trees=True),
    "ontology": Case(64, 4825, 2, cases.random_tree, "per edge"),
    "latent": Case(64, 784, 128, cases.pixel_tree, "per edge"),
}


class Ours:
    def __init__(self, tensors: Tensors) -> None:
        emissions, transitions, start, parents, mask, labels = tensors

        def bind(function: Callable[..., Tensor], *rest: Tensor) -> Callable[[], Tensor]:
            return partial(function, emissions, transitions, parents, *rest, start=start, mask=mask)

        self.loss = bind(functional.tree_crf_loss, labels)
        self.log_partition = bind(functional.tree_crf_log_partition)
        self.decode = bind(functional.tree_crf_decode)
        self._marginals = bind(functional.tree_crf_marginals)

    def marginals(self, create_graph: bool = False) -> Tensor:
        with torch.set_grad_enabled(create_graph):
            return self._marginals()


class PytorchCRF:
    def __init__(self, tensors: Tensors) -> None:
        import torchcrf

        self.tensors = tensors
        self.crf = torchcrf.CRF(len(tensors.start), batch_first=True)
        del self.crf.transitions, self.crf.start_transitions, self.crf.end_transitions
        self.crf.transitions, self.crf.start_transitions = tensors.transitions, tensors.start
        self.crf.end_transitions = torch.zeros_like(tensors.start)

    def loss(self) -> Tensor:
        return -self.crf(self.tensors.emissions, self.tensors.labels, reduction="mean")

    def decode(self) -> Tensor:
        return torch.tensor(
            self.crf.decode(self.tensors.emissions), device=self.tensors.start.device
        )


class TorchStruct:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def _distribution(self) -> Any:
        import torch_struct

        emissions, transitions, start = self.tensors.scores
        edges = emissions[:, 1:, :, None] + transitions.T  # It indexes [next label, label].
        first = edges[:, :1] + (emissions[:, 0] + start)[:, None, None]
        return torch_struct.LinearChainCRF(torch.cat([first, edges[:, 1:]], 1))

    def loss(self) -> Tensor:
        chain, labels = self._distribution(), self.tensors.labels
        pairs = labels[:, 1:] * len(self.tensors.start) + labels[:, :-1]
        gold = chain.log_potentials.flatten(2).gather(2, pairs[..., None]).sum((1, 2))
        return (chain.partition - gold).mean()

    def decode(self) -> Tensor:
        edges = self._distribution().argmax
        return torch.cat([edges[:, :1].sum(2), edges.sum(3)], 1).argmax(2)


def build(
    contender: Callable[[Tensors], Any], case: Case, mode: str, dtype: torch.dtype = torch.float32
) -> Call:
    tensors = case.tensors(mode in (cases.TRAINING, cases.MARGINALS_TRAINING), dtype)
    tensors.emissions.requires_grad |= mode == cases.MARGINALS
    # Trees that come with the batch are new at every call, and so is whatever is found from them.
    fixed = None if case.own_trees else contender(tensors)

    def crf() -> Any:
        return fixed or contender(tensors)

    incoming = None
    if mode == cases.MARGINALS_TRAINING:
        incoming = torch.randn_like(tensors.emissions, dtype=torch.float32).to(dtype)

    def differentiate(result: Tensor) -> Sequence[Tensor]:
        return [result, *torch.autograd.grad(result, tensors.scores, incoming)]

    calls: dict[str, Call] = {
        cases.TRAINING: lambda: differentiate(crf().loss()),
        cases.MARGINALS_TRAINING: lambda: differentiate(crf().marginals(create_graph=True)),
        cases.DECODING: lambda: [crf().decode()],
        cases.MARGINALS: lambda: [crf().marginals()],
        cases.LOG_PARTITION: lambda: [crf().log_partition()],
    }
    return calls[mode]


def build_through_marginals(contender: Callable[[Tensors], Any], case: Case) -> Call:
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


def workload(name: str, case: Case, mode: str, libraries: bool = False) -> Workload:
    """With `libraries`, a chain also runs on the packages that are made for chains."""
    contenders: dict[str, Callable[[Tensors], Any]] = {OURS: Ours}
    contenders["levels"] = partial(Levels, batch_last=False)
    if not case.own_trees and case.tables != "per sample":
        contenders["levels, batch last"] = partial(Levels, batch_last=True)
    if libraries and case.tree is cases.chain:
        contenders["pytorch-crf"] = PytorchCRF
        if case.labels <= 32 or case.device != "cpu":  # Its memory grows with the cube.
            contenders["torch-struct"] = TorchStruct
    builders: dict[str, Builder] = {
        name: partial(build, contender, case, mode) for name, contender in contenders.items()
    }
    if mode == cases.MARGINALS_TRAINING:
        builders = {
            name: partial(build_through_marginals, x, case) for name, x in contenders.items()
        }
        builders[OURS] = partial(build_ours_through_marginals, case)
    return Workload(name, mode, builders, str(case), tolerance=PEER_TOLERANCES.get(mode, TOLERANCE))
