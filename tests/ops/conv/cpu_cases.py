"""Calls of the C++ convolution engine, and their comparison with torch in float64."""

import math

import torch

from fastconvlstm.ops.conv import cpu, reference
from fastconvlstm.ops.conv.problem import Gradients, Operands, Options
from tests.ops.rnn.cases import assert_accurate


def draw_operands(batch, in_channels, out_channels, map_size, kernel_size):
    scale = (in_channels * math.prod(kernel_size)) ** -0.5
    return Operands(
        torch.randn(batch, in_channels, *map_size),
        torch.randn(out_channels, in_channels, *kernel_size) * scale,
        torch.randn(out_channels),
    )


def same_size(*kernel_size):
    before, after = zip(*reference.same_margins(kernel_size), strict=True)
    ones = (1,) * len(kernel_size)
    return Options("cpu", ones, ones, before, after, "zeros")


def by_engine(operands, options, grad_output, frozen=()):
    """The output and the gradients, by name."""
    output = torch.empty(options.output_shape(operands))
    cpu.forward(operands, options, output, None)
    wanted = {
        name: torch.empty(tensor.shape)
        for name, tensor in operands._asdict().items()
        if tensor is not None and name not in frozen
    }
    gradients = Gradients(**dict.fromkeys(Gradients._fields) | wanted)
    cpu.backward(operands, options, grad_output, gradients, None)
    return {"result": output, **wanted}


def by_torch(operands, options, grad_output, dtype):
    leaves = {
        name: tensor.to(dtype, copy=True).requires_grad_()
        for name, tensor in operands._asdict().items()
        if tensor is not None
    }
    margins = list(zip(options.padding_before, options.padding_after, strict=True))
    geometry = margins, options.padding_mode, options.stride, options.dilation
    output = reference.convolve(leaves["input"], leaves["weight"], *geometry)
    if "bias" in leaves:
        output = output + leaves["bias"].view(-1, *(1,) * len(margins))
    gradients = torch.autograd.grad(output, list(leaves.values()), grad_output.to(dtype))
    return {"result": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def check_convolution(operands, options, grad_output=None, frozen=(), where=None):
    """Holds the engine to the documented accuracy, and gives its results and the exact ones.

    `where` maps names to boolean masks: those parts must also meet the bounds on their own.
    """
    if grad_output is None:
        grad_output = torch.randn(options.output_shape(operands))
    found = by_engine(operands, options, grad_output, frozen)
    exact = by_torch(operands, options, grad_output, torch.float64)
    plain = by_torch(operands, options, grad_output, torch.float32)
    for name, part in [*((name, ...) for name in found), *(where or {}).items()]:
        got, wanted, usual = (each[name][part] for each in (found, exact, plain))
        assert_accurate(name, got, wanted, usual, torch.float32)
    return found, exact
