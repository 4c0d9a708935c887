"""The passes of `stepwise.py` with these kernels in them: cuDNN and gates, or fused."""

from functools import cached_property

import torch
from torch import Tensor

from fastconvlstm.ops.rnn.gate_kernels import BackwardStep, ForwardStep
from fastconvlstm.ops.rnn.problem import Operands, Options
from fastconvlstm.ops.rnn.stepwise import BackwardPass, ForwardPass
from fastconvlstm.ops.rnn.triton import plans
from fastconvlstm.ops.rnn.triton.launch import VECTOR, Kernel
from fastconvlstm.ops.rnn.triton.plans import Layer, StepPlan
from fastconvlstm.ops.rnn.triton.steps import backward_shares, backward_step, forward_step
from fastconvlstm.ops.rnn.triton.transpose import TritonLayout

LAYOUT = TritonLayout()
# Rows are numbered in 32 bits, with room for a last tile and a tap's reach. Offsets have 64.
MAX_ROWS = 2**30
_PLANAR_POINTERS = ("cell", "h_n", "c_n", "grad_new_hidden", "grad_new_cell", "grad_cell")


class StepKernels:
    """Launches the step kernels of one call. Its `forward` and `backward` are `GateKernels`."""

    def __init__(self, layer: Layer, operands: Operands, options: Options) -> None:
        self.state_shape = operands.state_shape(options)
        batch, _, *map_size = self.state_shape
        self.layer, self.row_count = layer, batch * layer.pixels
        if self.row_count > MAX_ROWS:
            raise ValueError(
                f"input: expected at most {MAX_ROWS} pixels in a batch of frames on a GPU, "
                f"got {self.row_count}"
            )
        self.sizes = (self.row_count, *map_size, 1, 1)[:4]
        per_position = operands.cell_parameter is not None and operands.cell_parameter.dim() > 1
        self.peephole_rows = layer.pixels if per_position else 1

    def launch(
        self, kernel: Kernel, plan: StepPlan, tensors: tuple[Tensor | None, ...], *integers: int
    ) -> None:
        programs = plan.count_tiles(self.row_count)
        if kernel is backward_shares:
            programs *= plan.shares
        # Whether a step of odd channels starts on a vector would depend on B and on the step.
        unaligned: tuple[str, ...] = _PLANAR_POINTERS if plan.planar else ("mask",)
        if plan.hidden_channels % VECTOR:
            unaligned = kernel.pointers
        kernel.launch(programs, tensors, (*self.sizes, *integers), plan, unaligned)

    def forward(self, step: ForwardStep, options: Options) -> None:
        plan = plans.plan_gates(self.layer)
        self.launch(forward_step, plan, (*step, *(None,) * 5), self.peephole_rows, 0)

    def backward(self, step: BackwardStep, options: Options, shares: int = 1) -> None:
        plan = plans.plan_gates(self.layer, shares)
        self.launch(backward_step, plan, (*step, None, None), self.peephole_rows)


class FusedForward(ForwardPass):
    kernels: StepKernels

    def __init__(
        self, operands: Operands, options: Options, kernels: StepKernels, plan: StepPlan
    ) -> None:
        super().__init__(operands, options, kernels, LAYOUT)
        self.plan = plan
        self.weight_hh = LAYOUT.pack_weight(operands.weight_hh, self.narrow)
        self.weight_ih = None
        if operands.weight_ih is not None and plan.in_channels:
            self.weight_ih = LAYOUT.pack_weight(operands.weight_ih, self.narrow, widen=True)

    def hoist(self, run: slice) -> Tensor | None:
        return super().hoist(run) if self.weight_ih is None else self.pack_frames(run)

    def advance(self, step: ForwardStep, hidden_is_zero: bool) -> None:
        from_input, frame = step.from_input, None
        if self.weight_ih is not None:  # What `hoist` gave is the frame.
            from_input, frame = None, from_input
        tensors = (from_input, *step[1:], frame, self.weight_ih, self.weight_hh, None, None)
        hidden_terms = 1 if hidden_is_zero else self.plan.taps * self.hidden_channels
        kernels = self.kernels
        kernels.launch(forward_step, self.plan, tensors, kernels.peephole_rows, hidden_terms)


class FusedBackward(BackwardPass):
    kernels: StepKernels

    def __init__(
        self, operands: Operands, options: Options, kernels: StepKernels, plan: StepPlan
    ) -> None:
        super().__init__(operands, options, kernels, LAYOUT)
        self.plan = plan

    @cached_property
    def weight(self) -> Tensor:
        return LAYOUT.pack_weight(self.operands.weight_hh.transpose(0, 1), self.narrow)

    @cached_property
    def from_later(self) -> Tensor:
        return self.new_states(self.plan.shares, torch.float32)

    def retreat(self, step: BackwardStep, later_grad_gates: Tensor | None) -> None:
        kernels, plan = self.kernels, self.plan
        if later_grad_gates is None:
            kernels.backward(step, self.options)
        elif plan.shares == 1:
            tensors = (*step, later_grad_gates, self.weight)
            kernels.launch(backward_step, plan, tensors, kernels.peephole_rows)
        else:
            kernels.launch(backward_shares, plan, (self.from_later, later_grad_gates, self.weight))
            kernels.backward(step._replace(from_later=self.from_later), self.options, plan.shares)
