"""The forward time loop."""

from collections.abc import Sequence

from torch import Tensor

from fastconvlstm.ops.rnn.gate_kernels import ForwardStep
from fastconvlstm.ops.rnn.problem import Results, Saved
from fastconvlstm.ops.rnn.spans import cut
from fastconvlstm.ops.rnn.stepwise.base import Pass, by_step
from fastconvlstm.ops.torch_internals import no_autocast


class ForwardPass(Pass):
    """Kernels that do their own convolution override `hoist`, `hoisted_channels` and `advance`."""

    def hoisted_channels(self) -> int:
        """Those that `hoist` makes besides the frames."""
        return 0 if self.operands.weight_ih is None else self.gate_channels

    def hoist(self, span: slice) -> Tensor | None:
        """Each step's `from_input`."""
        frames = self.read_frames(span)
        if frames is None or self.operands.weight_ih is None:
            return frames
        return self.input_convolution(frames, self.packed_weight_ih())

    def advance(self, step: ForwardStep, stage: int, hidden_is_zero: bool) -> None:
        """Runs a stage whose `from_hidden` is still to be found."""
        if not hidden_is_zero:
            from_hidden = self.hidden_convolution(step.hidden, self.packed_stage_weight(stage))
            step = step._replace(from_hidden=from_hidden)
        self.kernels.forward(step, stage, self.options)

    def run(self, results: Results, saved: Saved | None) -> None:
        with no_autocast():
            self._run(results, saved)

    def _run(self, results: Results, saved: Saved | None) -> None:
        bias, parameter = self.operands.bias, self.read_parameter()
        if bias is not None:
            bias = self.layout.to_nhwc(bias[None, None, :, None], self.wide).view(-1)
        hidden, carry = self.read_state(self.operands.h_0, self.narrow), self.read_first_carry()
        hidden_is_zero = self.operands.h_0 is None
        channels = self.hoisted_channels() or (self.channels if saved is None else 0)
        if saved is None:
            carry_pair = self.new_maps(min(self.options.steps, 2), self.wide).unbind()
            between_stages, scratch_sums = self._allocate_scratch()

        for span in self.cut_spans(channels, is_training=saved is not None):
            length, mask = span.stop - span.start, cut(self.mask, span)
            output = cut(results.output, span)
            by_stage: Sequence[Sequence[Tensor]]
            if saved is None:
                hiddens = None
                if output is not None and mask is None:  # A channels-last one is written in place.
                    hiddens = self.layout.view_as_nhwc(output, self.narrow)
                if hiddens is None:
                    hiddens = self.new_maps(length, self.narrow)
                else:
                    output = None
                by_stage = [*((each,) * length for each in between_stages), hiddens.unbind()]
                carries: Sequence[Tensor] = [
                    carry_pair[t % 2] for t in range(span.start, span.stop)
                ]
                sums: Sequence[Tensor | None] = (scratch_sums,) * length
            else:
                hiddens = saved.hiddens[-1, span]
                by_stage = [saved.hiddens[stage, span].unbind() for stage in self.stages]
                carries, sums = saved.cells[span].unbind(), saved.gates[span].unbind()
            from_input, masks = by_step(self.hoist(span), length), by_step(mask, length)
            for t in self.steps_of(span):
                for stage in self.stages:
                    step = ForwardStep(
                        from_input=from_input[t],
                        from_hidden=None,
                        bias=bias,
                        parameter=parameter,
                        mask=masks[t],
                        hidden=hidden,
                        carry=carry,
                        new_hidden=by_stage[stage][t],
                        new_carry=carries[t] if stage == self.last_stage else None,
                        sums=sums[t],
                    )
                    self.advance(step, stage, hidden_is_zero)
                    hidden = step.new_hidden
                carry, hidden_is_zero = carries[t], False
            del from_input, step  # Or two spans' worth would be alive at once.
            if output is not None:
                self.layout.copy_from_nhwc(hiddens, output, mask)
        last_hidden, last_carry = self.split_states(results.h_n, results.c_n)
        self.write_state(hidden, last_hidden)
        self.write_state(carry, last_carry)

    def _allocate_scratch(self) -> tuple[Sequence[Tensor], Tensor | None]:
        """What the earlier stages of a step leave for its later ones: `new_hidden` and `sums`."""
        if self.last_stage == 0:
            return (), None
        sums = self.new_maps(1, self.narrow, (len(self.cell.saves) - 1) * self.channels)[0]
        return self.new_maps(self.last_stage, self.narrow).unbind(), sums
