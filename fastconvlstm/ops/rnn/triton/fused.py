"""The stepwise passes, with kernels that do the hidden state's convolution themselves."""

from functools import cached_property

import torch
from torch import Tensor

from fastconvlstm.ops.rnn.gate_kernels import BackwardStep, ForwardStep
from fastconvlstm.ops.rnn.stepwise import BackwardPass, ForwardPass
from fastconvlstm.ops.rnn.triton.backward_step import backward_splits, backward_step
from fastconvlstm.ops.rnn.triton.forward_step import forward_step
from fastconvlstm.ops.rnn.triton.launcher import Launcher


class FusedForward(ForwardPass):
    kernels: Launcher

    @cached_property
    def weights(self) -> tuple[Tensor | None, Tensor]:
        """weight_ih, unless the input projection is hoisted, and weight_hh."""
        reads_input = self.kernels.route.gemm_plans[0].in_channels > 0
        weight_hh = self.pack_once("weight_hh", lambda: self.operands.weight_hh)
        return self.packed_weight_ih() if reads_input else None, weight_hh

    def hoisted_channels(self) -> int:
        return super().hoisted_channels() if self.weights[0] is None else 0

    def hoist(self, span: slice) -> Tensor | None:
        return super().hoist(span) if self.weights[0] is None else self.read_frames(span)

    def advance(self, step: ForwardStep, stage: int, hidden_is_zero: bool) -> None:
        kernels, weights = self.kernels, self.weights
        from_input, frame = step.from_input, None
        if weights[0] is not None:  # What `hoist` gave is the frame.
            from_input, frame = None, from_input
        plan = kernels.route.gemm_plans[stage]
        tensors = (from_input, *step[1:], frame, *weights, None, None)
        hidden_terms = 1 if hidden_is_zero else plan.taps * self.channels
        kernels.launch(forward_step, plan, tensors, kernels.parameter_rows, hidden_terms)


class FusedBackward(BackwardPass):
    kernels: Launcher

    @cached_property
    def weights(self) -> list[Tensor]:
        """For each stage, the transposed weight of the stage that follows it."""

        def pack(stage: int) -> Tensor:
            name = ("transposed weight_hh", stage)
            return self.pack_once(name, lambda: self.stage_weight(stage).transpose(0, 1))

        return [pack(self.stage_after(stage)) for stage in self.stages]

    @cached_property
    def partial_sums(self) -> Tensor:
        splits = max(plan.splits for plan in self.kernels.route.gemm_plans)
        return self.new_maps(splits, torch.float32)

    def retreat(self, step: BackwardStep, stage: int, later_gradient: Tensor | None) -> None:
        kernels = self.kernels
        plan = kernels.route.gemm_plans[stage]
        if later_gradient is None:
            kernels.backward(step, stage, self.options)
        elif plan.splits == 1:
            tensors = (*step, later_gradient, self.weights[stage])
            kernels.launch(backward_step, plan, tensors, kernels.parameter_rows)
        else:
            factors = (later_gradient, self.weights[stage])
            kernels.launch(backward_splits, plan, (self.partial_sums, *factors))
            kernels.backward(step._replace(from_later=self.partial_sums), stage, self.options)
