"""The backward time loop."""

from torch import Tensor

from fastconvlstm.ops.rnn.gate_kernels import BackwardStep
from fastconvlstm.ops.rnn.problem import Gradients, ResultGradients, Saved
from fastconvlstm.ops.rnn.spans import cut
from fastconvlstm.ops.rnn.stepwise.base import Pass, by_step
from fastconvlstm.ops.rnn.stepwise.hoisted_gradients import HoistedGradients
from fastconvlstm.ops.torch_internals import no_autocast


class BackwardPass(Pass):
    """Kernels that do their own convolution override `retreat`."""

    def retreat(self, step: BackwardStep, stage: int, later_gradient: Tensor | None) -> None:
        """Runs a stage whose `from_later` is still to be found.

        `later_gradient` is that of the result of the convolution that follows, if one does.
        """
        if later_gradient is not None:
            weight = self.packed_stage_weight(self.stage_after(stage))
            from_later = self.hidden_convolution.input_gradient(later_gradient, weight)
            step = step._replace(from_later=from_later)
        self.kernels.backward(step, stage, self.options)

    def stage_after(self, stage: int) -> int:
        return 0 if stage == self.last_stage else stage + 1

    def run(self, saved: Saved, incoming: ResultGradients, gradients: Gradients) -> None:
        with no_autocast():
            self._run(saved, incoming, gradients)

    def _run(self, saved: Saved, incoming: ResultGradients, gradients: Gradients) -> None:
        parameter, first, carries = (
            self.read_parameter(),
            self.read_first_carry(),
            saved.cells.unbind(),
        )
        old_carries = (*carries[1:], first) if self.options.reverse else (first, *carries[:-1])
        grad_hidden, of_carry = self.split_states(incoming.h_n, incoming.c_n)
        if grad_hidden is not None:
            grad_hidden = self.read_state(grad_hidden, self.wide)
        grad_carry = self.read_state(of_carry, self.wide)
        # Kernels take turns to write each of a pair of buffers, and to read the other.
        turn, count = 0, min(self.options.steps * len(self.stages), 2)
        carry_pair = self.new_maps(count, self.wide).unbind()
        hidden_pair = by_step(None if self.mask is None else self.new_maps(count, self.wide), count)
        grad_parameter = None
        if gradients.cell_parameter is not None:
            grad_parameter = self.new_maps(1, self.wide, len(gradients.cell_parameter)).zero_()[0]

        hoisted, later_gradient = HoistedGradients(self, saved, gradients), None
        shares = self.cell.shares_gradients()
        channels = self.gate_channels * (1 if shares else 2)
        for span in self.cut_spans(channels, is_training=True)[::-1]:
            length, grad_output = span.stop - span.start, cut(incoming.output, span)
            if grad_output is not None:
                grad_output = self.layout.to_nhwc(grad_output, self.narrow)
            of_input = self.new_maps(length, self.narrow, self.gate_channels)
            of_hidden = [
                of_input
                if shares
                else self.new_maps(length, self.narrow, len(gates) * self.channels)
                for gates in self.cell.stages
            ]
            sums, masks = saved.gates[span].unbind(), by_step(cut(self.mask, span), length)
            grad_outputs, of_inputs = by_step(grad_output, length), of_input.unbind()
            of_hiddens = [of_inputs] if shares else [each.unbind() for each in of_hidden]
            for t in self.steps_of(span)[::-1]:
                for stage in self.stages[::-1]:
                    step = BackwardStep(
                        sums=sums[t],
                        parameter=parameter,
                        mask=masks[t],
                        carry=old_carries[span.start + t],
                        new_carry=carries[span.start + t],
                        from_later=None,
                        grad_output=grad_outputs[t] if stage == self.last_stage else None,
                        grad_new_hidden=grad_hidden,
                        grad_new_carry=grad_carry,
                        grad_from_input=of_inputs[t],
                        grad_from_hidden=None if shares else of_hiddens[stage][t],
                        grad_hidden=hidden_pair[turn],
                        grad_carry=carry_pair[turn],
                        grad_parameter=grad_parameter,
                    )
                    self.retreat(step, stage, later_gradient)
                    later_gradient, turn = of_hiddens[stage][t], 1 - turn
                    grad_hidden, grad_carry = step.grad_hidden, step.grad_carry
            hoisted.add_span(span, of_input, of_hidden)

        hoisted.write_totals(grad_parameter)
        self._write_first_states(later_gradient, grad_hidden, grad_carry, gradients)

    def _write_first_states(
        self,
        later_gradient: Tensor | None,
        grad_hidden: Tensor | None,
        grad_carry: Tensor,
        gradients: Gradients,
    ) -> None:
        self.write_state(grad_carry, gradients.c_0)
        if gradients.h_0 is not None:
            assert later_gradient is not None
            weight = self.packed_stage_weight(0)
            total = self.hidden_convolution.input_gradient(later_gradient, weight)
            if grad_hidden is not None:
                total = grad_hidden.add_(total)
            if len(self.cell.states) == 1:  # h is also the carry.
                total = grad_carry.add_(total)
            self.write_state(total, gradients.h_0)
