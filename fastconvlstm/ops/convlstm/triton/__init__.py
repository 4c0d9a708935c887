"""The Triton kernels, as a `Backend`. docs/gpu.md explains them."""

import torch

from fastconvlstm.ops.convlstm.problem import (
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.convlstm.stepwise import BackwardPass, ForwardPass, allocate_saved
from fastconvlstm.ops.convlstm.triton import plans
from fastconvlstm.ops.convlstm.triton.routes import LAYOUT, FusedBackward, FusedForward, StepKernels

__all__ = ["allocate_saved", "backward", "forward"]


def forward(operands: Operands, options: Options, results: Results, saved: Saved | None) -> None:
    with torch.cuda.device_of(operands.weight_hh):
        layer = plans.describe_layer(operands, options)
        call = (operands, options, StepKernels(layer, operands))
        if plans.is_fused(layer, operands.state_shape[0], backward=False):
            FusedForward(*call, plans.plan_fused(layer, backward=False)).run(results, saved)
        else:
            ForwardPass(*call, LAYOUT).run(results, saved)


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
) -> None:
    with torch.cuda.device_of(operands.weight_hh):
        layer = plans.describe_layer(operands, options)
        call = (operands, options, StepKernels(layer, operands))
        if plans.is_fused(layer, operands.state_shape[0], backward=True):
            plan = plans.plan_fused(layer, backward=True)
            FusedBackward(*call, plan).run(saved, incoming, gradients)
        else:
            BackwardPass(*call, LAYOUT).run(saved, incoming, gradients)
