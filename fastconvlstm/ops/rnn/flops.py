"""Counts a call's floating-point operations as torch counts those of the plain convolutions."""

import math
from collections.abc import Sequence

from fastconvlstm.ops.rnn.problem import Gradients, Operands, Options


def _count_steps(operands: Operands, options: Options) -> tuple[int, int]:
    """Of one step's input convolution, and of its convolutions of the hidden state."""
    batch, _, *map_size = operands.state_shape(options)
    per_weight = 2 * batch * math.prod(map_size)
    of_input = 0 if operands.weight_ih is None else per_weight * operands.weight_ih.numel()
    return of_input, per_weight * operands.weight_hh.numel()


def count_forward(operands: Operands, options: Options) -> int:
    return options.steps * sum(_count_steps(operands, options))


def count_backward(operands: Operands, options: Options, wanted: Sequence[bool]) -> int:
    of_input, of_hidden = _count_steps(operands, options)
    is_wanted = dict(zip(Gradients._fields, wanted, strict=True))
    total = options.steps * of_input * (is_wanted["input"] + is_wanted["weight_ih"])
    total += options.steps * of_hidden * is_wanted["weight_hh"]
    return total + (options.steps - 1 + is_wanted["h_0"]) * of_hidden
