"""A cell's call, in few launches.

One small step takes less time on the card than its launches take in Python, and has no later steps
to repay converting its states. So one launch joins x and h, and their weights, into the factors of
a single NHWC convolution, and the step kernels leave the states in the caller's layout.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastconvlstm.ops.gpu.launch import VECTOR, VECTOR_BYTES, round_up
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.passes import is_channels_last
from fastconvlstm.ops.rnn.problem import (
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.stepwise.convolution import same_convolution
from fastconvlstm.ops.rnn.triton.backward_step import backward_step
from fastconvlstm.ops.rnn.triton.forward_step import forward_step
from fastconvlstm.ops.rnn.triton.join import join_factors, plan_join
from fastconvlstm.ops.rnn.triton.launcher import Launcher
from fastconvlstm.ops.rnn.triton.plans import Layer
from fastconvlstm.ops.torch_internals import no_autocast


def _is_dense(tensor: Tensor | None, channels_last: bool) -> bool:
    return tensor is None or (tensor.movedim(1, -1) if channels_last else tensor).is_contiguous()


def find_layout(operands: Operands, options: Options) -> str | None:
    """That of the maps, "nchw" or "nhwc", if the call is a step that this file can run."""
    input, weight_ih, weight_hh, bias, parameter, h_0, c_0, mask = operands
    if options.steps > 1 or options.return_sequences or options.recompute or options.stride:
        return None
    if input is None or weight_ih is None or parameter is not None or mask is not None:
        return None
    cell = CELLS[options.cell]
    if len(cell.states) == 1 or not cell.shares_gradients():
        return None
    if bias is not None and (bias.data_ptr() % VECTOR_BYTES or not bias.is_contiguous()):
        return None
    if not all(each.is_contiguous() or _is_dense(each, True) for each in (weight_ih, weight_hh)):
        return None
    is_last = is_channels_last(operands, options)
    frame = None if not is_last and input.is_contiguous() else input[0, :1]
    if _is_dense(frame, is_last) and _is_dense(h_0, is_last) and _is_dense(c_0, is_last):
        return "nhwc" if is_last else "nchw"
    return None


class SingleStep:
    def __init__(self, operands: Operands, layer: Layer, kernels: Launcher, cache: Cache) -> None:
        assert operands.input is not None
        self.operands, self.input = operands, operands.input
        self.layer, self.kernels, self.cache = layer, kernels, cache
        (self.plan,) = kernels.route.gemm_plans or kernels.route.gate_plans
        self.batch, self.in_channels = operands.input.shape[1:3]
        self.pixels = kernels.row_count // self.batch

    def forward(self, results: Results, saved: Saved | None) -> None:
        sums, new_carry, new_hidden = saved or (None, None, None)
        bias, carry = self.operands.bias, self._dense_state(self.operands.c_0, torch.float32)
        step = (None, None, bias, None, None, None, carry, new_hidden, new_carry, sums)
        tensors = (*step, *self._join(maps=True, weights=True), None, results.h_n, results.c_n)
        self.kernels.launch(forward_step, self.plan, tensors, 1, 0)

    def backward(self, saved: Saved, incoming: ResultGradients, gradients: Gradients) -> None:
        carry = self._dense_state(self.operands.c_0, saved.cells.dtype)
        grad_new_hidden = self._dense_state(incoming.h_n, self.layer.dtype)
        grad_new_carry = self._dense_state(incoming.c_n, saved.cells.dtype)
        grad_sums = torch.empty_like(saved.gates)
        read = (saved.gates, None, None, carry, None, None, None, grad_new_hidden, grad_new_carry)
        written = (grad_sums, None, None, gradients.c_0, None)
        self.kernels.launch(backward_step, self.plan, (*read, *written, None, None), 1)
        of_maps = gradients.input is not None or gradients.h_0 is not None
        of_weights = gradients.weight_ih is not None or gradients.weight_hh is not None
        with no_autocast():
            if gradients.bias is not None:
                torch.sum(grad_sums, (0, 1, 2), dtype=gradients.bias.dtype, out=gradients.bias)
            if of_maps or of_weights:
                maps, weights = self._join(maps=of_weights, weights=of_maps)
                geometry = (self.layer.kernel_size, self.layer.padding_mode, self.kernels.map_size)
                joined = same_convolution(*geometry).gradients(grad_sums, weights, maps)
                targets = (gradients.input, gradients.h_0, gradients.weight_ih, gradients.weight_hh)
                self._launch_copies(targets, joined, joins=False)

    def _dense_state(self, state: Tensor | None, dtype_of_zeros: torch.dtype) -> Tensor:
        if state is None:
            size = self.kernels.row_count * self.layer.hidden_channels
            return self.input.new_zeros(size, dtype=dtype_of_zeros)
        return (state if self.plan.nchw_states else state.movedim(1, -1)).contiguous()

    def _join(self, maps: bool, weights: bool) -> tuple[Tensor | None, Tensor | None]:
        """Those that are asked for of [x, h] and [weight_ih, weight_hh]."""
        operands, layer, cache = self.operands, self.layer, self.cache
        width = layer.in_channels + round_up(layer.hidden_channels, VECTOR)
        sources: list[Tensor | None] = [None] * 4
        joined_maps = joined_weights = None
        if maps:
            sources[:2] = self.input, self._dense_state(operands.h_0, layer.dtype)
            joined_maps = self.input.new_empty((self.batch, self.pixels, width), dtype=layer.dtype)
        key = ("joined weights", layer.dtype, layer.precision)
        if weights and (cache is None or (joined_weights := cache.get(key)) is None):
            sources[2:] = operands.weight_ih, operands.weight_hh
            shape = (operands.weight_hh.shape[0], layer.taps, width)
            joined_weights = self.input.new_empty(shape, dtype=layer.dtype)
        self._launch_copies(sources, (joined_maps, joined_weights), joins=True)
        if weights and cache is not None:
            cache[key] = joined_weights
        return joined_maps, joined_weights

    def _launch_copies(
        self, separate: Sequence[Tensor | None], joined: Sequence[Tensor | None], joins: bool
    ) -> None:
        frames, hidden, *weights = separate
        layouts = (
            *[None if each is None else not self.plan.nchw_states for each in (frames, hidden)],
            *[None if each is None else not each.is_contiguous() for each in weights],
        )
        sizes = (self.batch, self.in_channels, self.pixels)
        plan, ends = plan_join(self.layer, sizes, joins, layouts)
        if ends[-1] > 0:
            integers = (self.pixels, 0 if frames is None else frames.stride(1), *ends[:-1])
            unaligned = join_factors.pointers[: len(separate)]
            join_factors.launch(ends[-1], (*separate, *joined), integers, plan, unaligned)
