"""Stacked layers of any cell, over whole sequences."""

import itertools
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastconvlstm.functional.layer import Settings, resolve_options, run_layer
from fastconvlstm.functional.recurrent import Weights, to_hx, to_operands
from fastconvlstm.functional.sequences import (
    Batch,
    Lengths,
    from_time_first,
    join_channels,
    pad_packed,
    to_batch,
)
from fastconvlstm.nn.recurrent import Arguments, Recurrent
from fastconvlstm.ops.arguments import check_count
from fastconvlstm.ops.direct import needs_gradients
from fastconvlstm.ops.rnn.cells import States
from fastconvlstm.ops.rnn.spans import cut, span_slices
from fastconvlstm.ops.torch_internals import active_transform
from fastconvlstm.ops.weight_cache import cached_weights

# The steps that pass through all layers at once when memory must not grow with T: few enough to
# bound it, and enough to spread the cost of a call.
INFERENCE_SPAN = 16


class RecurrentStack(Recurrent):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        check_count("num_layers", arguments["num_layers"])
        self.num_layers = int(arguments["num_layers"])
        self.dropout = _check_dropout(arguments["dropout"], self.num_layers)
        self.bias = bool(arguments["bias"])
        self.batch_first = bool(arguments["batch_first"])
        self.bidirectional = bool(arguments["bidirectional"])
        self.return_sequences = bool(arguments["return_sequences"])
        self.recompute = bool(arguments["recompute"])

        directions = ("", "_reverse") if self.bidirectional else ("",)
        for layer in range(self.num_layers):
            channels = len(directions) * self.hidden_channels if layer else self.in_channels
            for direction in directions:
                self._add_weights(f"_l{layer}{direction}", channels, arguments)
        self.reset_parameters()

    def forward(
        self,
        input: Tensor | PackedSequence | None,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        mask: Tensor | None = None,
        steps: int | None = None,
    ) -> tuple[Any, Any]:
        """Gives the output and the final state. D is the number of directions.

        Args:
            input: (T, B, Cin, H, W), or (B, T, Cin, H, W) if `batch_first`, or (T, Cin, H, W) if
                unbatched, or a `PackedSequence`. None decodes `steps` steps from `hx`.
            hx: The first state: (h_0, c_0) for an LSTM, and h_0 for a GRU. Each is
                (num_layers * D, B, C, H, W), without B if unbatched. None is zero.
            lengths: (B,) ints, the number of real frames at the start of each sample.
            mask: Bool, with the input's first two axes, and True for a real frame. Any other frame
                is never read, leaves the state alone and gives a zero output.
            steps: T, if there is no input.

        Returns:
            The output, shaped like `input` with D * C channels, and without T unless
            `return_sequences`; and the final state, shaped like `hx`.
        """
        packed, batch_first = None, self.batch_first
        if isinstance(input, PackedSequence):
            if lengths is not None or mask is not None:
                name = "mask" if lengths is None else "lengths"
                raise ValueError(f"{name}: expected None, since input is packed, got a value")
            packed, batch_first = input, False
            input, mask, packing = pad_packed(packed, self.map_axes)
        weights = [self._weights(suffix) for suffix in self._suffixes]
        self._check_call(input, weights[0][1])
        stacked = len(weights)
        batch = to_batch(
            input, hx, lengths, mask, steps, batch_first, self._cell(), self.map_axes, stacked
        )
        unstacked = [[None] * stacked if each is None else each.unbind(0) for each in batch.states]
        settings = self._settings(
            return_sequences=True, batch_major=batch_first, recompute=self.recompute
        )
        run = self._run_in_spans if self._runs_in_spans(batch, weights) else self._run
        output, ends = run(batch, weights, list(zip(*unstacked, strict=True)), settings)

        if not batch.batched:
            ends = [tuple(state.squeeze(0) for state in states) for states in ends]
        final = to_hx([torch.stack(states) for states in zip(*ends, strict=True)])
        if output is None:
            last_layer = [states[0] for states in ends[-1 - self.bidirectional :]]
            return torch.cat(last_layer, int(batch.batched)), final
        if packed is not None:
            return PackedSequence(output[packing], *packed[1:]), final
        return from_time_first(output, batch.batched, batch_first), final

    def _run(
        self, batch: Batch, weights: list[Weights], starts: Sequence[Any], settings: Settings
    ) -> tuple[Tensor | None, list[States]]:
        """`weights`, `starts` and the final states have an entry for each layer and direction."""
        directions = 1 + self.bidirectional
        sequence, ends = batch.input, []
        for layer in range(self.num_layers):
            if layer > 0:
                settings = settings._replace(geometry=None)
                if self.training and self.dropout > 0 and sequence is not None:
                    sequence = F.dropout(sequence, self.dropout)
            if layer == self.num_layers - 1 and not self.return_sequences:
                settings = settings._replace(return_sequences=False)
            outputs = []
            for direction in range(directions):
                index = layer * directions + direction
                own = settings._replace(reverse=True) if direction else settings
                operands = to_operands(sequence, weights[index], starts[index], batch.mask)
                results = run_layer(operands, batch.steps, own)
                ends.append(results.states())
                if results.output is not None:
                    outputs.append(results.output)
            sequence = join_channels(outputs, settings.batch_major) if outputs else None
        return sequence, ends

    def _runs_in_spans(self, batch: Batch, weights: list[Weights]) -> bool:
        """Whether the sequences between layers need never exist whole."""
        if self.return_sequences or self.num_layers == 1 or self.bidirectional:
            return False
        if torch.compiler.is_compiling() or active_transform() or batch.steps <= INFERENCE_SPAN:
            return False
        return not needs_gradients((batch.input, *batch.states, *itertools.chain(*weights)))

    def _run_in_spans(
        self, batch: Batch, weights: list[Weights], states: Sequence[Any], settings: Settings
    ) -> tuple[Tensor | None, list[States]]:
        first = to_operands(batch.input, weights[0], states[0])
        state_dtype = resolve_options(first, batch.steps, settings).state_dtype
        settings = settings._replace(keeps_state_wide=True)
        with cached_weights():
            for span in span_slices(batch.steps, INFERENCE_SPAN, reverse=False):
                part = batch._replace(
                    input=cut(batch.input, span),
                    mask=cut(batch.mask, span),
                    steps=span.stop - span.start,
                )
                _, states = self._run(part, weights, states, settings)
        return None, [(*others, last.to(state_dtype)) for *others, last in states]

    def flatten_parameters(self) -> None:
        """Does nothing. Code written for `nn.LSTM` and `nn.GRU` calls it."""


def _check_dropout(dropout: Any, num_layers: int) -> float:
    if isinstance(dropout, bool) or not isinstance(dropout, (float, numbers.Real)):
        raise TypeError(f"dropout: expected a probability, got {dropout!r}")
    if not 0 <= float(dropout) <= 1:
        raise ValueError(f"dropout: expected a probability from 0 to 1, got {dropout}")
    if dropout and num_layers == 1:
        warnings.warn("dropout acts between layers, so not with num_layers=1", stacklevel=4)
    return float(dropout)
