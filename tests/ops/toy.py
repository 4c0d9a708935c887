"""A small op on the registration layer, whose kernels read raw memory as the real ones do."""

import ctypes
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastconvlstm.ops.backends import choose_backend
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.registration import Op
from fastconvlstm.ops.routes import Route, record
from fastconvlstm.ops.weight_cache import weight_slot


class Operands(NamedTuple):
    input: Tensor
    weight: Tensor
    shift: Tensor | None


class Options(NamedTuple):
    backend: str
    factors: tuple[int, ...]


class Results(NamedTuple):
    output: Tensor
    never: Tensor | None


class Saved(NamedTuple):
    slope: Tensor


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None


def memory(vector):
    """The values at the vector's address, whatever torch would say that they are."""
    assert vector.data_ptr() > 1 << 16, "a kernel would crash here"
    step = vector.stride(0)
    floats = (ctypes.c_float * (step * (len(vector) - 1) + 1)).from_address(vector.data_ptr())
    return np.ndarray(len(vector), np.float32, floats, strides=(4 * step,))


def pack(weight, slot, pass_name):
    slot = {} if slot is None else slot
    record(Route("toy", pass_name, "cpu", "cached" if pass_name in slot else "packed", 1))
    return slot.setdefault(pass_name, memory(weight).copy())


def forward(operands, options, results, saved, slot):
    product = memory(operands.input) * pack(operands.weight, slot, "forward")
    memory(results.output)[:] = np.sin(product) * sum(options.factors)
    if saved is not None:
        memory(saved.slope)[:] = np.cos(product) * sum(options.factors)


def backward(operands, options, saved, incoming, gradients, slot):
    slope = memory(saved.slope) * memory(incoming.output)
    others = pack(operands.weight, slot, "backward"), memory(operands.input)
    for gradient, other in zip(gradients, others, strict=True):
        if gradient is not None:
            memory(gradient)[:] = slope * other


def new_vector(operands):
    return operands.input.new_empty(operands.input.shape)


def plain(input, weight):
    return 3 * torch.sin(input * weight)


OP = Op(
    Definition(
        name="toy",
        operands=Operands,
        options=Options,
        results=Results,
        saved=Saved,
        gradients=Gradients,
        check=lambda operands, options: None,
        reference=lambda operands, options: Results(plain(*operands[:2]), None),
        allocate_results=lambda operands, options: Results(new_vector(operands), None),
        allocate_saved=lambda operands, options: Saved(new_vector(operands)),
        allocate_gradients=lambda operands, options, wanted: Gradients(
            *(new_vector(operands) if is_wanted else None for is_wanted in wanted)
        ),
        forward=forward,
        backward=backward,
        find_slot=lambda operands: weight_slot(operands.weight),
        forward_flops=lambda operands, options: operands.input.numel(),
        backward_flops=lambda operands, options, wanted: 100 * sum(wanted),
    )
)


def toy(input, weight):
    output, never = OP(Operands(input, weight, None), Options(choose_backend(input.device), (1, 2)))
    assert never is None
    return output
