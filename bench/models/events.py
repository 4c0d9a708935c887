"""The event model, beside its own layers called in the usual way with a plain PyTorch CRF."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.convlstm.case import TRAINING
from bench.models.calls import inference_call, training_call
from bench.registry import Builder, Call, Workload
from bench.report import OURS
from bench.tree_crf.case import Tensors
from bench.tree_crf.levels import Levels
from fastconvlstm.data.ecat import COORDINATES, WINDOW_FRAMES
from fastconvlstm.data.event_tuples import LOCATIVE, SLOT_SIZES, valid_tuples
from fastconvlstm.models import EventModel
from fastconvlstm.models.event_features import relative_features
from fastconvlstm.models.events import PARENTS


@dataclass(frozen=True)
class Case:
    batch: int
    hidden_size: int
    features: str
    only_valid: bool
    autocast: torch.dtype | None = None

    def __str__(self) -> str:
        decoding = ", only valid" if self.only_valid else ""
        return f"B={self.batch} C={self.hidden_size}, {self.features}{decoding}"

    def cost_gflop(self, mode: str) -> float:
        # The gates cost about 100 terms, and loading a weight about 10 samples.
        per_frame = 2 * 4 * self.hidden_size * (2 * self.hidden_size + 100) * len(SLOT_SIZES)
        return (self.batch + 10) * WINDOW_FRAMES * per_frame * (3 if mode == TRAINING else 1) / 1e9


class PlainEvents:
    """With `only_valid`, it decodes by scoring every valid tuple."""

    def __init__(self, model: Any, labels: Tensor) -> None:
        self.model = model
        self.slots, self.parents = torch.arange(len(PARENTS)), torch.tensor(PARENTS)
        scores = torch.zeros(*labels.shape, max(SLOT_SIZES))
        tables, start = model.crf.transitions, model.crf.start
        tensors = Tensors(scores, tables, start[LOCATIVE], self.parents, None, labels)
        self.levels = Levels(tensors, batch_last=True)

    def scores(self, windows: Tensor) -> Tensor:
        model = self.model
        if model.config["features"] == "relative":
            windows = (relative_features(windows) - model.feature_mean) / model.feature_std
        inputs = model.projection(windows.transpose(0, 1))
        slots = [
            F.pad(head(lstm(inputs)[0][-1]), (0, max(SLOT_SIZES) - size), value=-torch.inf)
            for lstm, head, size in zip(model.lstms, model.heads, SLOT_SIZES, strict=True)
        ]
        return torch.stack(slots, 1).float()

    def _crf(self, windows: Tensor) -> Levels:
        start = self.model.crf.start[LOCATIVE]
        self.levels.tensors = self.levels.tensors._replace(
            emissions=self.scores(windows), start=start
        )
        return self.levels

    def loss(self, windows: Tensor, labels: Tensor) -> Tensor:
        crf = self._crf(windows)
        with torch.autocast("cpu", enabled=False):
            return crf.loss()

    def decode(self, windows: Tensor) -> Tensor:
        if not self.model.config["only_valid"]:
            return self._crf(windows).decode()
        crf, tuples = self.model.crf, self.model.valid_tuples
        edges = crf.transitions[self.slots, tuples[:, self.parents], tuples]
        edges[:, LOCATIVE] = crf.start[LOCATIVE, tuples[:, LOCATIVE]]
        totals = self.scores(windows)[:, self.slots, tuples].sum(2) + edges.sum(1)
        return tuples[totals.argmax(1)]


def build(case: Case, mode: str, plain: bool) -> Call:
    torch.manual_seed(0)
    model = EventModel(
        case.hidden_size, features=case.features, only_valid=case.only_valid, dropout=0
    )
    assert model.crf is not None
    for table in model.crf.parameters():  # They start at zero, which would hide a fault.
        torch.nn.init.normal_(table)
    windows = torch.rand(case.batch, WINDOW_FRAMES, COORDINATES) + 1
    tuples = valid_tuples()
    labels = tuples[torch.randint(len(tuples), (case.batch,))]
    contender = PlainEvents(model, labels) if plain else model
    if mode != TRAINING:
        return inference_call(model, partial(contender.decode, windows), case.autocast)
    find_loss = partial(contender.loss, windows, labels)
    return training_call(model, find_loss, case.autocast, list(model.parameters()))


def workload(name: str, case: Case, mode: str) -> Workload:
    contenders: dict[str, Builder] = {
        OURS: partial(build, case, mode, plain=False),
        "eager": partial(build, case, mode, plain=True),
    }
    tolerance = 1e-4 if case.autocast is None else 8 * torch.finfo(case.autocast).eps
    return Workload(name, mode, contenders, str(case), tolerance=tolerance)
