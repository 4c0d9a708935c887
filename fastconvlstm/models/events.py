"""Do and Pustejovsky's model: a window of motion capture to a tuple that describes the event."""

from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastconvlstm.data import event_tuples
from fastconvlstm.data.ecat import COORDINATES
from fastconvlstm.data.event_tuples import LOCATIVE, SLOT_SIZES, SUBJECT
from fastconvlstm.functional import conv_lstm
from fastconvlstm.models.event_features import relative_features
from fastconvlstm.nn import TreeCRF
from fastconvlstm.ops.arguments import check_choice, check_count, check_tensor

# The Locative is the root. Subject, Object and Preposition hang from it, the Verb from the Subject.
PARENTS = (LOCATIVE, LOCATIVE, -1, SUBJECT, LOCATIVE)


class EventModel(nn.Module):
    """A linear layer, an LSTM for each slot of the tuple, and a tree CRF over the slots.

    Args:
        hidden_size: Units of the linear layer and of each LSTM. The paper has 200.
        features: ``"relative"`` for offsets, distances and velocities, or ``"raw"`` for the
            coordinates as they are, as in the paper.
        crf: Without it the slots are scored independently (the paper's LSTM-I and LSTM-W).
        only_valid: `decode` returns the best of the valid tuples. The paper's returns the best
            of all.
        dropout: On each LSTM's last output.

    Example:
        >>> model = EventModel()
        >>> windows, labels = torch.randn(8, 20, 63), torch.zeros(8, 5, dtype=torch.int64)
        >>> model.loss(windows, labels).backward()
        >>> model.eval().decode(windows).shape
        torch.Size([8, 5])
    """

    feature_mean: Tensor
    feature_std: Tensor
    valid_tuples: Tensor

    def __init__(
        self,
        hidden_size: int = 64,
        *,
        features: str = "relative",
        crf: bool = True,
        only_valid: bool = True,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size)
        hidden_size = int(hidden_size)
        check_choice("features", features, ("relative", "raw"))
        self.config: dict[str, Any] = {
            "hidden_size": hidden_size,
            "features": features,
            "crf": crf,
            "only_valid": only_valid,
            "dropout": dropout,
        }
        feature_count = self._features(torch.ones(1, 1, COORDINATES)).shape[-1]
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("feature_std", torch.ones(feature_count))
        self.register_buffer("valid_tuples", event_tuples.valid_tuples(), persistent=False)
        self.projection = nn.Linear(feature_count, hidden_size)
        self.lstms = nn.ModuleList(nn.LSTM(hidden_size, hidden_size) for _ in SLOT_SIZES)
        self.dropout = nn.Dropout(dropout)
        self.heads = nn.ModuleList(nn.Linear(hidden_size, size) for size in SLOT_SIZES)
        self.crf = TreeCRF(list(SLOT_SIZES), list(PARENTS)) if crf else None

    @torch.no_grad()
    def standardize_by(self, windows: Tensor) -> None:
        """Scales each feature by its mean and deviation over training `windows` (B, T, 63)."""
        std, mean = torch.std_mean(self._features(windows), dim=(0, 1), correction=0)
        self.feature_mean.copy_(mean)
        self.feature_std.copy_(std.clamp_min(1e-2))

    def forward(self, windows: Tensor) -> Tensor:
        """Scores each label of each slot: (B, T, 63) to (B, 5, 5), -inf past a slot's labels."""
        features = (self._features(windows) - self.feature_mean) / self.feature_std
        features, scores = features.to(self.feature_mean.dtype), []
        for head, output in zip(self.heads, self._last_outputs(features), strict=True):
            slot = head(self.dropout(output)).to(features.dtype)
            scores.append(F.pad(slot, (0, max(SLOT_SIZES) - slot.shape[1]), value=-torch.inf))
        return torch.stack(scores, dim=1)

    def loss(self, windows: Tensor, labels: Tensor) -> Tensor:
        """The mean negative log-likelihood of the tuples `labels` (B, 5)."""
        scores = self(windows)
        if self.crf is not None:
            return self.crf(scores, labels)
        return F.cross_entropy(scores.transpose(1, 2), labels, reduction="sum") / len(labels)

    @torch.no_grad()
    def decode(self, windows: Tensor) -> Tensor:
        """The best tuple for each window, (B, 5). A window with NaN gets -1 in every slot."""
        scores = self(windows)
        if self.config["only_valid"]:
            best = self._best_valid(scores)
        else:
            best = scores.argmax(-1) if self.crf is None else self.crf.decode(scores)
        return best.masked_fill_(scores.isnan().any((1, 2))[:, None], -1)

    def slot_parameters(self) -> list[list[nn.Parameter]]:
        """Each slot's own parameters, then the shared layer's. LSTM-I clips each group alone."""
        slots = zip(self.lstms, self.heads, strict=True)
        groups = [[*lstm.parameters(), *head.parameters()] for lstm, head in slots]
        return [*groups, list(self.projection.parameters())]

    def _features(self, windows: Tensor) -> Tensor:
        check_tensor("windows", windows)
        if windows.dim() != 3 or windows.shape[1] == 0 or windows.shape[2] != COORDINATES:
            raise ValueError(
                f"windows: expected shape (batch, frames, {COORDINATES}), "
                f"got {tuple(windows.shape)}"
            )
        return relative_features(windows) if self.config["features"] == "relative" else windows

    def _last_outputs(self, features: Tensor) -> Iterator[Tensor]:
        inputs, projection = features.transpose(0, 1), self.projection
        if not inputs.is_cpu or len(features) == 0:
            inputs = projection(inputs)
            yield from (lstm(inputs)[0][-1] for lstm in self.lstms)
            return
        # A linear layer that widens its input can fold into the LSTMs' input weights. That saves a
        # third of the paper's products, but costs a product of the weights at every call.
        frames = features.shape[0] * features.shape[1]
        added_width = projection.out_features - projection.in_features
        folds = frames * added_width > 2 * projection.weight.numel()
        # An LSTM is a ConvLSTM with a kernel of one, along a map whose positions are the samples.
        maps = (inputs if folds else projection(inputs)).mT.contiguous()
        for lstm in self.lstms:
            weight_ih, weight_hh, bias_ih, bias_hh = cast(Any, lstm).all_weights[0]
            if folds:
                with torch.autocast("cpu", enabled=False):
                    bias_ih = bias_ih + weight_ih @ projection.bias
                    weight_ih = weight_ih @ projection.weight
            weights = weight_ih[..., None], weight_hh[..., None], bias_ih + bias_hh
            yield conv_lstm(maps, *weights, return_sequences=False)[0].T

    def _best_valid(self, scores: Tensor) -> Tensor:
        """Scores every valid tuple, since the tree's edges cannot express all the rules."""
        candidates, (_, slots, size) = self.valid_tuples, scores.shape
        by_label = scores.flatten(1).T.contiguous()
        rows = candidates + size * torch.arange(slots, device=scores.device)
        totals = F.embedding(rows, by_label).sum(1)
        if self.crf is not None:
            # With zero emissions, the likelihood is the CRF's part of the score, less a constant.
            no_emissions = scores.new_zeros(len(candidates), slots, size)
            totals = totals - self.crf(no_emissions, candidates, reduction="none")[:, None]
        return candidates[totals.max(0).indices]
