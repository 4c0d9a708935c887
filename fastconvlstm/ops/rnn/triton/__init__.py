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
from fastconvlstm.ops.rnn.stepwise import allocate_saved
from fastconvlstm.ops.rnn.triton import self_check
from fastconvlstm.ops.rnn.triton.call import plan_call
from fastconvlstm.ops.routes import Route, is_explaining, record

__all__ = ["allocate_saved", "backward", "forward"]


def forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    with torch.cuda.device_of(operands.weight_hh):
        call = plan_call(operands, options)
        self_check.check_forward(call, is_training=saved is not None)
        call.forward(results, saved, cache)
    if is_explaining():
        route = call.choose_route(backward=False)
        record(
            Route(options.op_name(), "forward", "triton", route.describe(), None, route.why_cudnn)
        )


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
) -> None:
    with torch.cuda.device_of(operands.weight_hh):
        call = plan_call(operands, options)
        self_check.check_backward(call, incoming, gradients)
        call.backward(saved, incoming, gradients, cache)
    if is_explaining():
        route = call.choose_route(backward=True)
        record(
            Route(options.op_name(), "backward", "triton", route.describe(), None, route.why_cudnn)
        )
