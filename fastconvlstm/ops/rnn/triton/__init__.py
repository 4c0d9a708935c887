"""The Triton kernels, as a `Backend`. docs/gpu.md explains them."""

import torch

from fastconvlstm.ops.rnn.problem import (
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.stepwise import BackwardPass, ForwardPass, allocate_saved
from fastconvlstm.ops.rnn.triton import plans, single_step
from fastconvlstm.ops.rnn.triton.routes import LAYOUT, FusedBackward, FusedForward, StepKernels

__all__ = ["allocate_saved", "backward", "forward"]


def forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    with torch.cuda.device_of(operands.weight_hh):
        layer = plans.describe_layer(operands, options)
        kernels = StepKernels(layer, operands, options)
        if not plans.is_fused(layer, kernels.row_count, backward=False):
            ForwardPass(operands, options, kernels, LAYOUT).run(results, saved)
        elif single_step.serves(operands, options) and plans.is_short(layer, kernels.row_count):
            single_step.forward(operands, kernels, results, saved)
        else:
            plan = plans.plan_fused(layer, backward=False)
            FusedForward(operands, options, kernels, plan).run(results, saved)


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
) -> None:
    with torch.cuda.device_of(operands.weight_hh):
        layer = plans.describe_layer(operands, options)
        kernels = StepKernels(layer, operands, options)
        if not plans.is_fused(layer, kernels.row_count, backward=True):
            BackwardPass(operands, options, kernels, LAYOUT).run(saved, incoming, gradients)
        elif single_step.serves(operands, options) and single_step.serves_backward(layer):
            single_step.backward(operands, kernels, saved, incoming, gradients)
        else:
            plan = plans.plan_fused(layer, backward=True)
            FusedBackward(operands, options, kernels, plan).run(saved, incoming, gradients)
