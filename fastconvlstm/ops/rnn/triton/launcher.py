"""Launches the step kernels of one call."""

import math

from torch import Tensor

from fastconvlstm.ops.gpu.launch import VECTOR, Kernel
from fastconvlstm.ops.rnn.gate_kernels import BackwardStep, ForwardStep
from fastconvlstm.ops.rnn.problem import Operands, Options
from fastconvlstm.ops.rnn.triton.backward_step import backward_splits, backward_step
from fastconvlstm.ops.rnn.triton.forward_step import forward_step
from fastconvlstm.ops.rnn.triton.plans import StepPlan
from fastconvlstm.ops.rnn.triton.routes import Route

_NCHW_POINTERS = (
    *("carry", "last_hidden", "last_carry"),
    *("grad_new_hidden", "grad_new_carry", "grad_carry"),
)


class Launcher:
    """Its `forward` and `backward` are the `GateKernels` for use around cuDNN."""

    def __init__(self, route: Route, operands: Operands, options: Options) -> None:
        batch, _, *map_size = operands.state_shape(options)
        pixels, parameter = math.prod(map_size), operands.cell_parameter
        self.route, self.row_count, self.map_size = route, batch * pixels, tuple(map_size)
        self.sizes = (self.row_count, *map_size, 1, 1)[:4]
        self.parameter_rows = pixels if parameter is not None and parameter.dim() > 1 else 1

    def launch(
        self, kernel: Kernel, plan: StepPlan, tensors: tuple[Tensor | None, ...], *integers: int
    ) -> None:
        programs = plan.count_tiles(self.row_count)
        if kernel is backward_splits:
            programs *= plan.splits
        # Whether a step of odd channels starts on a vector would depend on B and on the step.
        unaligned: tuple[str, ...] = _NCHW_POINTERS if plan.nchw_states else ("mask",)
        if plan.hidden_channels % VECTOR:
            unaligned = kernel.pointers
        kernel.launch(programs, tensors, (*self.sizes, *integers), plan, unaligned)

    def forward(self, step: ForwardStep, stage: int, options: Options) -> None:
        plan = self.route.gate_plans[stage]
        self.launch(forward_step, plan, (*step, *(None,) * 5), self.parameter_rows, 0)

    def backward(self, step: BackwardStep, stage: int, options: Options) -> None:
        plan = self.route.gate_plans[stage]
        self.launch(backward_step, plan, (*step, None, None), self.parameter_rows)
