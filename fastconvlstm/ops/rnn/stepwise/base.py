"""What the forward and the backward pass share: sizes, spans, and the operands in NHWC."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.gate_kernels import GateKernels
from fastconvlstm.ops.rnn.problem import Cache, Operands, Options
from fastconvlstm.ops.rnn.spans import cut, span_slices
from fastconvlstm.ops.rnn.stepwise.convolution import Convolution, same_convolution
from fastconvlstm.ops.rnn.stepwise.layout import Layout

# A span holds enough work to fill a device, and its buffers do not grow with T.
SPAN_BYTES = 32 << 20
SPAN_STEPS = 16
# Training keeps as much for every step anyway, so there a span may also cover this part of them.
TRAINING_FRACTION = 1 / 8


def by_step(sequence: Tensor | None, length: int) -> Sequence[Tensor | None]:
    return (None,) * length if sequence is None else sequence.unbind()


class Pass:
    def __init__(
        self,
        operands: Operands,
        options: Options,
        kernels: GateKernels,
        layout: Layout,
        cache: Cache,
    ) -> None:
        self.operands, self.options, self.kernels, self.layout = operands, options, kernels, layout
        self.cache, self.packed_weights = cache, {} if cache is None else dict(cache)
        self.cell = CELLS[options.cell]
        self.stages, self.last_stage = range(len(self.cell.stages)), len(self.cell.stages) - 1
        self.narrow, self.wide = options.dtype, options.accumulator_dtype()
        batch, self.channels, *map_size = operands.state_shape(options)
        self.rows, self.map_size = (batch, math.prod(map_size)), tuple(map_size)
        self.gate_channels = len(self.cell.gates) * self.channels
        self.mask = None if operands.mask is None else operands.mask.contiguous()

    def cut_spans(self, channels: int, is_training: bool) -> list[slice]:
        """In the order of the forward pass. A step counts as its frame and its widest buffer."""
        steps, input = self.options.steps, self.operands.input
        frame_size = 0 if input is None else input.numel() // steps
        step_bytes = (math.prod(self.rows) * channels + frame_size) * self.narrow.itemsize
        length = max(SPAN_BYTES // max(step_bytes, 1), is_training * int(steps * TRAINING_FRACTION))
        return span_slices(steps, min(max(length, 1), SPAN_STEPS), self.options.reverse)

    def steps_of(self, span: slice) -> range:
        """Positions within a span, in the order of the forward pass."""
        return range(span.stop - span.start)[:: -1 if self.options.reverse else 1]

    def new_maps(self, count: int, dtype: torch.dtype, channels: int | None = None) -> Tensor:
        shape = (count, *self.rows, channels or self.channels)
        return self.operands.weight_hh.new_empty(shape, dtype=dtype)

    def read_state(self, state: Tensor | None, dtype: torch.dtype) -> Tensor:
        if state is None:
            return self.operands.weight_hh.new_zeros((*self.rows, self.channels), dtype=dtype)
        return self.layout.to_nhwc(state[None], dtype)[0]

    def write_state(self, nhwc: Tensor, state: Tensor | None) -> None:
        if state is not None:
            self.layout.copy_from_nhwc(nhwc[None], state[None])

    def split_states(
        self, h: Tensor | None, c: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """As `hidden` and `carry`. The only state of a cell counts as its carry."""
        return (h, c) if len(self.cell.states) > 1 else (None, h)

    def read_first_carry(self) -> Tensor:
        _, carry = self.split_states(self.operands.h_0, self.operands.c_0)
        return self.read_state(carry, self.wide)

    def read_frames(self, span: slice) -> Tensor | None:
        input, is_convolved = self.operands.input, self.operands.weight_ih is not None
        if input is None:
            return None
        return self.layout.to_nhwc(input[span], self.narrow, cut(self.mask, span), is_convolved)

    def read_parameter(self) -> Tensor | None:
        parameter = self.operands.cell_parameter
        if parameter is None:
            return None
        return self.layout.to_nhwc(parameter.reshape(1, 1, len(parameter), -1), self.wide)[0, 0]

    def rows_of(self, stage: int) -> list[slice]:
        """The stage's rows of `weight_hh`, in as few slices as the order of the gates allows."""
        slices: list[slice] = []
        for position, gate in enumerate(self.options.gate_order):
            start, stop = position * self.channels, (position + 1) * self.channels
            if gate in self.cell.stages[stage]:
                if slices and slices[-1].stop == start:
                    start = slices.pop().start
                slices.append(slice(start, stop))
        return slices

    def stage_weight(self, stage: int) -> Tensor:
        parts = [self.operands.weight_hh[rows] for rows in self.rows_of(stage)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def pack_once(
        self, name: Hashable, weight: Callable[[], Tensor], widen: bool = False
    ) -> Tensor:
        """Packs `weight()` once in a pass, or once in a `cached_weights()` scope."""
        key = (name, self.narrow, self.options.cell, self.options.gate_order, self.layout.key)
        packed = self.packed_weights.get(key)
        if packed is None:
            source = weight()
            packed = self.packed_weights[key] = self.layout.pack_weight(source, self.narrow, widen)
            # The cache may not hold a view of a weight, which would keep the weight alive.
            if self.cache is not None and packed.data_ptr() != source.data_ptr():
                self.cache[key] = packed
        return packed

    def packed_weight_ih(self) -> Tensor:
        weight = self.operands.weight_ih
        assert weight is not None
        return self.pack_once("weight_ih", lambda: weight, widen=True)

    def packed_stage_weight(self, stage: int) -> Tensor:
        return self.pack_once(("weight_hh", stage), lambda: self.stage_weight(stage))

    @cached_property
    def hidden_convolution(self) -> Convolution:
        kernel_size = tuple(self.operands.weight_hh.shape[2:])
        return same_convolution(kernel_size, self.options.padding_mode, self.map_size)

    @cached_property
    def input_convolution(self) -> Convolution:
        options, input = self.options, self.operands.input
        if input is None or not options.has_geometry():
            return self.hidden_convolution
        return Convolution(
            tuple(self.operands.weight_hh.shape[2:]),
            options.padding_mode,
            tuple(input.shape[3:]),
            self.map_size,
            list(zip(options.padding_before, options.padding_after, strict=True)),
            tuple(options.stride),
            tuple(options.dilation),
        )
