"""A back end for any device: torch's convolution around a pair of fused gate kernels.

Only the hidden state's convolution has to wait for the step before. The input's convolution and
the gradients of the input and the weights are hoisted: each is one call over a run of steps. Runs
are bounded, so working memory does not grow with T.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fastconvlstm.ops.rnn.channels_last import Layout, PackedConvolution
from fastconvlstm.ops.rnn.gate_kernels import BackwardStep, ForwardStep, GateKernels
from fastconvlstm.ops.rnn.problem import (
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.spans import cut, span_slices

# A run's gates and frames: enough work to fill a device, and little beside what training saves.
RUN_BYTES = 32 << 20
RUN_STEPS = 16


def allocate_saved(operands: Operands, options: Options) -> Saved:
    """Packed: each step's gates, and the states that it leaves."""
    batch, hidden_channels, *map_size = operands.state_shape(options)
    like, rows = operands.weight_hh, (options.steps, batch, math.prod(map_size))
    return Saved(
        like.new_empty((*rows, 4 * hidden_channels), dtype=options.dtype),
        like.new_empty((*rows, hidden_channels), dtype=options.accumulator_dtype()),
        like.new_empty((*rows, hidden_channels), dtype=options.dtype),
    )


class Stepwise:
    """The `Backend` that a pair of gate kernels makes."""

    allocate_saved = staticmethod(allocate_saved)

    def __init__(self, kernels: GateKernels) -> None:
        self.kernels = kernels

    def forward(
        self,
        operands: Operands,
        options: Options,
        results: Results,
        saved: Saved | None,
        cache: Cache,
    ) -> None:
        ForwardPass(operands, options, self.kernels, Layout()).run(results, saved)

    def backward(
        self,
        operands: Operands,
        options: Options,
        saved: Saved,
        incoming: ResultGradients,
        gradients: Gradients,
        cache: Cache,
    ) -> None:
        BackwardPass(operands, options, self.kernels, Layout()).run(saved, incoming, gradients)


def _by_step(sequence: Tensor | None, length: int) -> Sequence[Tensor | None]:
    return (None,) * length if sequence is None else sequence.unbind()


class _Pass:
    """What the two passes share: the runs, and the operands in packed form."""

    def __init__(
        self, operands: Operands, options: Options, kernels: GateKernels, layout: Layout
    ) -> None:
        self.operands, self.options, self.kernels, self.layout = operands, options, kernels, layout
        self.narrow, self.wide = options.dtype, options.accumulator_dtype()
        batch, self.hidden_channels, *self.map_size = operands.state_shape(options)
        self.rows = (batch, math.prod(self.map_size))
        self.mask = None if operands.mask is None else operands.mask.contiguous()

        in_channels = 0 if operands.weight_ih is None else operands.weight_ih.shape[1]
        step_size = math.prod(self.rows) * (4 * self.hidden_channels + in_channels)
        length = min(max(RUN_BYTES // (step_size * self.narrow.itemsize), 1), RUN_STEPS)
        self.runs = span_slices(options.steps, length, options.reverse)

    def steps_of(self, run: slice) -> range:
        """Positions within a run, in the order of the forward pass."""
        return range(run.stop - run.start)[:: -1 if self.options.reverse else 1]

    def new_states(self, count: int, dtype: torch.dtype, width: int = 1) -> Tensor:
        shape = (count, *self.rows, width * self.hidden_channels)
        return self.operands.weight_hh.new_empty(shape, dtype=dtype)

    def pack_state(self, state: Tensor | None, dtype: torch.dtype) -> Tensor:
        if state is None:
            shape = (*self.rows, self.hidden_channels)
            return self.operands.weight_hh.new_zeros(shape, dtype=dtype)
        return self.layout.pack(state[None], dtype)[0]

    def pack_frames(self, run: slice) -> Tensor | None:
        input, widen = self.operands.input, self.operands.weight_ih is not None
        if input is None:
            return None
        return self.layout.pack(input[run], self.narrow, cut(self.mask, run), widen)

    def pack_peephole(self) -> Tensor | None:
        peephole = self.operands.cell_parameter
        if peephole is None:
            return None
        return self.layout.pack(peephole.reshape(1, 1, len(peephole), -1), self.wide)[0, 0]

    @cached_property
    def input_convolution(self) -> PackedConvolution:
        assert self.operands.weight_ih is not None
        return self._convolution(self.operands.weight_ih, widen=True)

    @cached_property
    def hidden_convolution(self) -> PackedConvolution:
        return self._convolution(self.operands.weight_hh, widen=False)

    def _convolution(self, weight: Tensor, widen: bool) -> PackedConvolution:
        packed = self.layout.pack_weight(weight, self.narrow, widen)
        return PackedConvolution(packed, weight.shape[2:], self.map_size, self.options.padding_mode)


class ForwardPass(_Pass):
    """Kernels that do their own convolution override `hoist` and `advance`."""

    def hoist(self, run: slice) -> Tensor | None:
        """Each step's `from_input`."""
        frames = self.pack_frames(run)
        if frames is None or self.operands.weight_ih is None:
            return frames
        return self.input_convolution(frames)

    def advance(self, step: ForwardStep, hidden_is_zero: bool) -> None:
        """Runs a step whose `from_hidden` is still to be found."""
        if not hidden_is_zero:
            step = step._replace(from_hidden=self.hidden_convolution(step.hidden))
        self.kernels.forward(step, self.options)

    def run(self, results: Results, saved: Saved | None) -> None:
        with torch._C._DisableAutocast():
            self._run(results, saved)

    def _run(self, results: Results, saved: Saved | None) -> None:
        operands = self.operands
        bias = operands.bias
        if bias is not None:
            bias = self.layout.pack(bias[None, None, :, None], self.wide).view(-1)
        peephole = self.pack_peephole()
        hidden = self.pack_state(operands.h_0, self.narrow)
        cell = self.pack_state(operands.c_0, self.wide)
        hidden_is_zero = operands.h_0 is None
        if saved is None:
            cell_pair = self.new_states(min(self.options.steps, 2), self.wide).unbind()

        for run in self.runs:
            length, mask = run.stop - run.start, cut(self.mask, run)
            if saved is None:
                hiddens, gates = self.new_states(length, self.narrow), None
                cells: Sequence[Tensor] = [cell_pair[t % 2] for t in range(run.start, run.stop)]
            else:
                hiddens, gates = saved.hiddens[run], saved.gates[run]
                cells = saved.cells[run].unbind()
            from_input, masks = _by_step(self.hoist(run), length), _by_step(mask, length)
            written = list(zip(hiddens.unbind(), cells, _by_step(gates, length), strict=True))
            for t in self.steps_of(run):
                self.advance(
                    ForwardStep(
                        from_input[t], None, bias, peephole, masks[t], hidden, cell, *written[t]
                    ),
                    hidden_is_zero,
                )
                hidden, cell, _ = written[t]
                hidden_is_zero = False
            del from_input  # Or two runs' worth would be alive at once.
            if results.output is not None:
                self.layout.unpack(hiddens, results.output[run], mask)
        self.layout.unpack(hidden[None], results.h_n[None])
        assert results.c_n is not None
        self.layout.unpack(cell[None], results.c_n[None])


class BackwardPass(_Pass):
    """Kernels that do their own convolution override `retreat`."""

    def retreat(self, step: BackwardStep, later_grad_gates: Tensor | None) -> None:
        """Runs a step whose `from_later` is still to be found."""
        if later_grad_gates is not None:
            like_hidden = self.new_states(1, self.narrow)[0]  # Only its shape matters.
            from_later, _ = self.hidden_convolution.gradients(
                later_grad_gates, like_hidden, of_frames=True, of_weight=False
            )
            step = step._replace(from_later=from_later)
        self.kernels.backward(step, self.options)

    def run(self, saved: Saved, incoming: ResultGradients, gradients: Gradients) -> None:
        self.totals: dict[str, Tensor] = {}
        with torch._C._DisableAutocast():
            self._run(saved, incoming, gradients)
            self._write_totals(gradients)

    def _run(self, saved: Saved, incoming: ResultGradients, gradients: Gradients) -> None:
        peephole, first_cell = self.pack_peephole(), self.pack_state(self.operands.c_0, self.wide)
        cells = saved.cells.unbind()
        old_cells = (*cells[1:], first_cell) if self.options.reverse else (first_cell, *cells[:-1])
        grad_hidden = None if incoming.h_n is None else self.pack_state(incoming.h_n, self.wide)
        grad_cell = self.pack_state(incoming.c_n, self.wide)
        pair = min(self.options.steps, 2)
        grad_cell_pair = self.new_states(pair, self.wide).unbind()
        grad_hidden_pair = _by_step(
            None if self.mask is None else self.new_states(pair, self.wide), pair
        )
        grad_peephole = None
        if gradients.cell_parameter is not None:
            grad_peephole = self.new_states(1, self.wide, width=3).zero_()[0]

        later_grad_gates = None
        for run in self.runs[::-1]:
            length = run.stop - run.start
            grad_gates = self.new_states(length, self.narrow, width=4)
            grad_output = cut(incoming.output, run)
            if grad_output is not None:
                grad_output = self.layout.pack(grad_output, self.narrow)
            gates, grad_steps = saved.gates[run].unbind(), grad_gates.unbind()
            masks, grad_outputs = (
                _by_step(cut(self.mask, run), length),
                _by_step(grad_output, length),
            )
            for t in self.steps_of(run)[::-1]:
                time = run.start + t
                step = BackwardStep(
                    gates[t],
                    peephole,
                    masks[t],
                    old_cells[time],
                    cells[time],
                    None,
                    grad_outputs[t],
                    grad_hidden,
                    grad_cell,
                    grad_steps[t],
                    grad_hidden_pair[time % 2],
                    grad_cell_pair[time % 2],
                    grad_peephole,
                )
                self.retreat(step, later_grad_gates)
                later_grad_gates = step.grad_gates
                grad_hidden, grad_cell = step.grad_hidden, step.grad_cell
            self._differentiate_input(run, grad_gates, gradients)
            if gradients.weight_hh is not None:
                self._differentiate_weight_hh(run, grad_gates, saved.hiddens)
            if gradients.bias is not None:
                self._add("bias", grad_gates.flatten(0, 2).sum(0, dtype=self.wide))

        assert later_grad_gates is not None
        self._differentiate_h_0(later_grad_gates, grad_hidden, gradients)
        if gradients.c_0 is not None:
            self.layout.unpack(grad_cell[None], gradients.c_0[None])
        if gradients.cell_parameter is not None and grad_peephole is not None:
            shared_axes = (0, 1) if gradients.cell_parameter.dim() == 1 else (0,)
            self._add("cell_parameter", grad_peephole.sum(shared_axes).movedim(-1, 0))

    def _differentiate_input(self, run: slice, grad_gates: Tensor, gradients: Gradients) -> None:
        of_frames, of_weight = gradients.input is not None, gradients.weight_ih is not None
        grad_frames: Tensor | None = grad_gates
        if self.operands.weight_ih is not None and (of_frames or of_weight):
            frames = self.pack_frames(run)
            assert frames is not None
            grad_frames, grad_weight = self.input_convolution.gradients(
                grad_gates, frames, of_frames, of_weight
            )
            self._add("weight_ih", grad_weight)
        if gradients.input is not None and grad_frames is not None:
            self.layout.unpack(grad_frames, gradients.input[run], cut(self.mask, run))

    def _differentiate_weight_hh(self, run: slice, grad_gates: Tensor, hiddens: Tensor) -> None:
        """Pairs each step with the state before it, but for the first step, whose is not saved."""
        shift = 1 if self.options.reverse else -1
        start, stop = max(run.start + shift, 0), min(run.stop + shift, self.options.steps)
        if start < stop:
            paired = grad_gates[start - shift - run.start : stop - shift - run.start]
            _, grad_weight = self.hidden_convolution.gradients(
                paired, hiddens[start:stop], of_frames=False, of_weight=True
            )
            self._add("weight_hh", grad_weight)

    def _differentiate_h_0(
        self, grad_gates: Tensor, passed_on: Tensor | None, gradients: Gradients
    ) -> None:
        of_state, of_weight = gradients.h_0 is not None, gradients.weight_hh is not None
        if self.operands.h_0 is None and not of_state:
            return
        if of_state or of_weight:
            hidden = self.pack_state(self.operands.h_0, self.narrow)
            grad_hidden, grad_weight = self.hidden_convolution.gradients(
                grad_gates, hidden, of_state, of_weight
            )
            self._add("weight_hh", grad_weight)
            if gradients.h_0 is not None and grad_hidden is not None:
                total = grad_hidden if passed_on is None else passed_on.add_(grad_hidden)
                self.layout.unpack(total[None], gradients.h_0[None])

    def _add(self, name: str, term: Tensor | None) -> None:
        if term is not None:
            total = self.totals.get(name)
            self.totals[name] = term if total is None else total.to(self.wide).add_(term)

    def _write_totals(self, gradients: Gradients) -> None:
        for name in ("weight_ih", "weight_hh", "bias", "cell_parameter"):
            gradient, total = getattr(gradients, name), self.totals.get(name)
            if gradient is None:
                continue
            if total is None:
                gradient.zero_()
            elif name == "weight_ih":  # Packing may have added channels.
                gradient.copy_(total[:, : gradient.shape[1]].view(gradient.shape))
            else:
                gradient.copy_(total.view(gradient.shape))
