# mypy: ignore-errors
"""The activation functions and their slopes, on a tile of values."""

import math

import triton
import triton.language as tl

# exp2 is one instruction, where exp spends three more on denormals.
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tanh(x):
    # Near zero the exponential's form cancels, and four terms of the series are exact to rounding.
    near_zero: tl.constexpr = 0.01 if x.dtype == tl.float64 else 0.2
    square = x * x
    series = x + x * square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3)
    return tl.where(tl.abs(x) < near_zero, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))


@triton.jit
def activate(x, NAME: tl.constexpr):
    """Gives the value and the slope. The clamps use `where`, as `maximum` would swallow a NaN."""
    if NAME == "sigmoid":
        value = 1 / (1 + tl.exp2(x * -_LOG2_E))
        slope = value * (1 - value)
    elif NAME == "tanh":
        value = _tanh(x)
        slope = 1 - value * value
    elif NAME == "relu":
        value = tl.where(x < 0, 0, x)
        slope = (value != 0).to(x.dtype)
    elif NAME == "identity":
        value = x
        slope = tl.full(x.shape, 1, x.dtype)
    else:
        tl.static_assert(NAME == "hard_sigmoid" or NAME == "hard_sigmoid_keras2")
        width: tl.constexpr = 6 if NAME == "hard_sigmoid" else 5
        value = tl.where(x <= -width / 2, 0, tl.where(x >= width / 2, 1, x * (1 / width) + 0.5))
        slope = (tl.abs(x) < width / 2).to(x.dtype) * (1 / width)
    return value, slope
