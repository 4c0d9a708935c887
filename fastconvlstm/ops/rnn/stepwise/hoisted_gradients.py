"""The gradients that do not hold up the recurrence: the input's and the parameters'."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from fastconvlstm.ops.rnn.problem import Gradients, Saved
from fastconvlstm.ops.rnn.spans import cut
from fastconvlstm.ops.rnn.stepwise.base import Pass


class HoistedGradients:
    def __init__(self, call: Pass, saved: Saved, gradients: Gradients) -> None:
        self.call, self.hiddens, self.gradients = call, saved.hiddens, gradients
        self.totals: dict[Hashable, Tensor] = {}  # A stage's weight goes by the stage's number.
        # One convolution over [x, h] reads the gates' gradient once, where two would read it twice.
        self.joins_weights = (
            call.cell.shares_gradients()
            and not call.options.has_geometry()
            and gradients.weight_ih is not None
            and gradients.weight_hh is not None
        )

    def add_span(self, span: slice, of_input: Tensor, of_hidden: Sequence[Tensor]) -> None:
        """Takes the gradients of the results of the input's and of each stage's convolution."""
        call, gradients = self.call, self.gradients
        if gradients.input is not None:
            of_frames = of_input
            if call.operands.weight_ih is not None:
                of_frames = call.input_convolution.input_gradient(of_input, call.packed_weight_ih())
            call.layout.copy_from_nhwc(of_frames, gradients.input[span], cut(call.mask, span))
            del of_frames
        if gradients.bias is not None:
            self._add("bias", of_input.flatten(0, 2).sum(0, dtype=call.wide))
        if self.joins_weights:
            joined = self._join_frames_and_hiddens(span)
            self._add("joined", call.hidden_convolution.weight_gradient(of_input, joined))
            return
        if gradients.weight_ih is not None and (frames := call.read_frames(span)) is not None:
            self._add("weight_ih", call.input_convolution.weight_gradient(of_input, frames))
        if gradients.weight_hh is not None:
            self._add_weight_hh(span, of_hidden)

    def _find_old_hiddens(self, span: slice) -> tuple[slice, Tensor, slice | None]:
        """The span's steps that follow a saved h, those h, and the step that follows h_0."""
        options, length = self.call.options, span.stop - span.start
        shift = 1 if options.reverse else -1
        start, stop = max(span.start + shift, 0), min(span.stop + shift, options.steps)
        followers = slice(start - shift - span.start, stop - shift - span.start)
        first = slice(length - 1, length) if options.reverse else slice(0, 1)
        return followers, self.hiddens[-1, start:stop], first if stop - start < length else None

    def _join_frames_and_hiddens(self, span: slice) -> Tensor:
        call, (input, *_), h_0 = self.call, self.call.operands, self.call.operands.h_0
        assert input is not None
        width = call.layout.widen(input.shape[2])
        joined = call.new_maps(span.stop - span.start, call.narrow, width + call.channels)
        frames, hiddens = joined.split_with_sizes((width, call.channels), -1)
        call.layout.copy_to_nhwc(input[span], frames, cut(call.mask, span))
        followers, old_hiddens, first = self._find_old_hiddens(span)
        if len(old_hiddens):
            hiddens[followers].copy_(old_hiddens)
        if first is not None and h_0 is None:
            hiddens[first].zero_()
        elif first is not None and h_0 is not None:
            call.layout.copy_to_nhwc(h_0[None], hiddens[first])
        return joined

    def _add_weight_hh(self, span: slice, of_hidden: Sequence[Tensor]) -> None:
        call, differentiate = self.call, self.call.hidden_convolution.weight_gradient
        followers, old_hiddens, first = self._find_old_hiddens(span)
        if len(old_hiddens):
            self._add(0, differentiate(of_hidden[0][followers], old_hiddens))
        if first is not None and call.operands.h_0 is not None:
            h_0 = call.read_state(call.operands.h_0, call.narrow)
            self._add(0, differentiate(of_hidden[0][first], h_0))
        for stage in call.stages[1:]:
            self._add(stage, differentiate(of_hidden[stage], self.hiddens[stage - 1, span]))

    def _add(self, name: Hashable, term: Tensor) -> None:
        total = self.totals.get(name)
        self.totals[name] = term if total is None else total.to(self.call.wide).add_(term)

    def write_totals(self, grad_parameter: Tensor | None) -> None:
        """`grad_parameter` is what the gate kernels added up, for each sample and pixel."""
        call, gradients, totals = self.call, self.gradients, self.totals
        if self.joins_weights:
            joined = totals["joined"]
            totals["weight_ih"], totals[0] = joined, joined[..., -call.channels :]
        if gradients.weight_ih is not None:
            _unpack_weight(totals["weight_ih"], gradients.weight_ih)
        if gradients.weight_hh is not None:
            for stage in call.stages:
                parts = [gradients.weight_hh[rows] for rows in call.rows_of(stage)]
                start = 0
                for part in parts:
                    if stage in totals:
                        _unpack_weight(totals[stage][start : start + len(part)], part)
                    else:  # The only step started from zero.
                        part.zero_()
                    start += len(part)
        if gradients.bias is not None:
            gradients.bias.copy_(totals["bias"])
        if gradients.cell_parameter is not None and grad_parameter is not None:
            shared_axes = (0, 1) if gradients.cell_parameter.dim() == 1 else (0,)
            total = grad_parameter.sum(shared_axes).movedim(-1, 0)
            gradients.cell_parameter.copy_(total.view(gradients.cell_parameter.shape))


def _unpack_weight(packed: Tensor, weight: Tensor) -> None:
    """Takes as many of the packed channels as the weight has."""
    weight.flatten(2).copy_(packed[..., : weight.shape[1]].transpose(1, 2))
