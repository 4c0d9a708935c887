"""Stacked ConvLSTM layers over whole sequences."""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastconvlstm.functional.geometry import PerAxis, resolve_geometry
from fastconvlstm.functional.layer import Settings, resolve_options, run_layer
from fastconvlstm.functional.sequences import (
    Batch,
    Lengths,
    from_time_first,
    join,
    pad_packed,
    to_batch,
)
from fastconvlstm.nn.convlstm_base import ConvLSTMBase
from fastconvlstm.ops.arguments import check_count
from fastconvlstm.ops.rnn.op import needs_gradients
from fastconvlstm.ops.rnn.problem import Operands, State
from fastconvlstm.ops.rnn.spans import cut, span_slices

INFERENCE_SPAN = 16


class ConvLSTM(ConvLSTMBase):
    """A convolutional LSTM: `nn.LSTM` over 2-D maps, with convolutions for its products.

    Layer k has `weight_ih_l{k}` (4C, Cin, kh, kw), `weight_hh_l{k}` (4C, C, kh, kw) and
    `bias_l{k}` (4C), for the gates i, f, g, o, and `weight_peephole_l{k}`, for i, f, o.
    The second direction's names end in `_reverse`.

    Args:
        in_channels: Cin. A layer that only decodes from a state may have 0.
        hidden_channels: C.
        kernel_size: An int, or one per axis.
        num_layers: Each further layer reads the output of the one before.
        bias: Whether the gates have a bias.
        batch_first: Whether the input, the mask and the output are (B, T, ...). States never are.
        dropout: The probability of dropping a value between layers, in training.
        bidirectional: Also runs backwards in time, and joins the two outputs' channels.
        stride: Of the first layer's input convolution. All the others keep the map's size.
        padding: Of that convolution: "same", which gives ceil(size / stride), "valid", or ints.
        dilation: Of that convolution.
        padding_mode: Of every convolution: "zeros", "reflect", "replicate" or "circular".
        peephole: Lets the gates see c. True has a weight per channel, and a map size such as
            (H, W) has one per position.
        activation: Of the candidate and of c: "tanh", "relu", "sigmoid", "identity",
            "hard_sigmoid" (x / 6 + 0.5, clipped) or "hard_sigmoid_keras2" (x / 5 + 0.5, clipped).
        gate_activation: Of the gates i, f and o, from the same list.
        return_sequences: If False, the output is only the last layer's final h.
        recompute: Saves most of the training memory, by running the forward pass again.

    Example:
        >>> layer = ConvLSTM(3, 16, kernel_size=3, num_layers=2)
        >>> output, (h_n, c_n) = layer(torch.randn(10, 4, 3, 32, 32))
        >>> output.shape, h_n.shape
        (torch.Size([10, 4, 16, 32, 32]), torch.Size([2, 4, 16, 32, 32]))
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        kernel_size: PerAxis = 3,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        stride: PerAxis = 1,
        padding: str | PerAxis = "same",
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        peephole: bool | PerAxis = False,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        return_sequences: bool = True,
        recompute: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            hidden_channels,
            kernel_size,
            (stride, padding, dilation),
            padding_mode,
            peephole,
            (activation, gate_activation),
        )
        check_count("num_layers", num_layers)
        if isinstance(dropout, bool) or not isinstance(dropout, (float, numbers.Real)):
            raise TypeError(f"dropout: expected a probability, got {dropout!r}")
        if not 0 <= float(dropout) <= 1:
            raise ValueError(f"dropout: expected a probability from 0 to 1, got {dropout}")
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, so not with num_layers=1", stacklevel=2)
        self.num_layers = int(num_layers)
        self.bias = bool(bias)
        self.batch_first = bool(batch_first)
        self.dropout = float(dropout)
        self.bidirectional = bool(bidirectional)
        self.return_sequences = bool(return_sequences)
        self.recompute = bool(recompute)

        directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            channels = len(directions) * self.hidden_channels if layer else self.in_channels
            for direction in directions:
                self._add_weights(f"_l{layer}{direction}", channels, bias, device, dtype)
        self.reset_parameters()

    def forward(
        self,
        input: Tensor | PackedSequence | None,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        mask: Tensor | None = None,
        steps: int | None = None,
    ) -> tuple[Any, State]:
        """Gives the output and (h_n, c_n). D is the number of directions.

        Args:
            input: (T, B, Cin, H, W), or (B, T, Cin, H, W) if `batch_first`, or (T, Cin, H, W) if
                unbatched, or a `PackedSequence`. None decodes `steps` steps from `hx`.
            hx: (h_0, c_0), each (num_layers * D, B, C, H, W), without B if unbatched. None is zero.
            lengths: (B,) ints, the number of real frames at the start of each sample.
            mask: Bool, with the input's first two axes, and True for a real frame. Any other frame
                is never read, leaves the state alone and gives a zero output.
            steps: T, if there is no input.

        Returns:
            The output, shaped like `input` with D * C channels, and without T unless
            `return_sequences`; and (h_n, c_n), shaped like `hx`.
        """
        packed, batch_first = None, self.batch_first
        if isinstance(input, PackedSequence):
            if lengths is not None or mask is not None:
                name = "mask" if lengths is None else "lengths"
                raise ValueError(f"{name}: expected None, since input is packed, got a value")
            packed, batch_first = input, False
            input, mask, packing = pad_packed(packed, self.map_axes)
        self._check_takes(input)
        stacked = len(self._suffixes)
        batch = to_batch(input, hx, lengths, mask, steps, batch_first, self.map_axes, stacked)
        h_0, c_0 = (
            [None] * stacked if state is None else state.unbind(0)
            for state in (batch.h_0, batch.c_0)
        )
        settings = Settings(
            self.activation,
            self.gate_activation,
            "ifgo",
            self.padding_mode,
            resolve_geometry(self.stride, self.padding, self.dilation, self.map_axes),
            return_sequences=self.return_sequences,
            batch_major=batch_first,
            recompute=self.recompute,
        )
        run = self._run_in_spans if self._runs_in_spans(batch) else self._run
        output, hiddens, cells = run(batch, h_0, c_0, settings)

        if not batch.batched:
            hiddens, cells = ([state.squeeze(0) for state in each] for each in (hiddens, cells))
        state = torch.stack(hiddens), torch.stack(cells)
        if output is None:
            return torch.cat(hiddens[-1 - self.bidirectional :], int(batch.batched)), state
        if packed is not None:
            return PackedSequence(output[packing], *packed[1:]), state
        return from_time_first(output, batch.batched, batch_first), state

    def _run(
        self,
        batch: Batch,
        h_0: Sequence[Tensor | None],
        c_0: Sequence[Tensor | None],
        settings: Settings,
    ) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        directions = 1 + self.bidirectional
        sequence, hiddens, cells = batch.input, [], []
        for layer in range(self.num_layers):
            if layer > 0 and self.training and self.dropout > 0 and sequence is not None:
                sequence = F.dropout(sequence, self.dropout)
            outputs, has_output = [], settings.return_sequences or layer < self.num_layers - 1
            for direction in range(directions):
                index = layer * directions + direction
                operands = self._operands(index, sequence, h_0[index], c_0[index], batch.mask)
                own = settings._replace(reverse=direction == 1, return_sequences=has_output)
                output, h_n, c_n = run_layer(
                    operands, batch.steps, own._replace(geometry=None) if layer else own
                )
                hiddens.append(h_n)
                cells.append(c_n)
                if output is not None:
                    outputs.append(output)
            sequence = join(outputs, 2, settings.batch_major) if outputs else None
        return sequence, hiddens, cells

    def _operands(
        self, index: int, input: Tensor | None, h_0: Any, c_0: Any, mask: Any
    ) -> Operands:
        weight_ih, weight_hh, bias, peephole = self._weights(self._suffixes[index])
        weight_ih = None if input is None else weight_ih
        return Operands(input, weight_ih, weight_hh, bias, peephole, h_0, c_0, mask)

    def _runs_in_spans(self, batch: Batch) -> bool:
        """Whether the sequences between layers need never exist whole."""
        if self.return_sequences or self.num_layers == 1 or self.bidirectional:
            return False
        if torch.compiler.is_compiling() or batch.steps <= INFERENCE_SPAN:
            return False
        tensors = (batch.input, batch.h_0, batch.c_0, *self.parameters())
        return not needs_gradients(tensors)

    def _run_in_spans(
        self, batch: Batch, hiddens: Sequence[Any], cells: Sequence[Any], settings: Settings
    ) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        first = self._operands(0, batch.input, hiddens[0], cells[0], None)
        state_dtype = resolve_options(first, batch.steps, settings).state_dtype
        settings = settings._replace(keeps_cell_wide=True)
        for span in span_slices(batch.steps, INFERENCE_SPAN, reverse=False):
            part = batch._replace(
                input=cut(batch.input, span),
                mask=cut(batch.mask, span),
                steps=span.stop - span.start,
            )
            _, hiddens, cells = self._run(part, hiddens, cells, settings)
        return None, list(hiddens), [cell.to(state_dtype) for cell in cells]

    def flatten_parameters(self) -> None:
        """Does nothing. Code written for `nn.LSTM` calls it."""

    def extra_repr(self) -> str:
        return self._describe(ConvLSTM.__init__, self.bias)


class ConvLSTM1d(ConvLSTM):
    """:class:`ConvLSTM` over 1-D maps, (T, B, Cin, L)."""

    map_axes = 1


class ConvLSTM3d(ConvLSTM):
    """:class:`ConvLSTM` over 3-D maps, (T, B, Cin, D, H, W)."""

    map_axes = 3
