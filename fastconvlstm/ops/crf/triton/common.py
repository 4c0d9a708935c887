# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the Triton kernels share. A program walks one sample's tree, many nodes at a time.

A *run* is a sample in one of up to two variants: free, or clamped to the given labels. A *place*
is a node of a run. Beliefs are sums of scores in float64, so they need no rescaling, and the order
in which children's atomic additions land does not show in a float32 result.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
# A link is a node's parent, or one of these.
ROOT, ABSENT = tl.constexpr(-1), tl.constexpr(-2)

# Triton would compile anew for each size that is 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["batch", "nodes", "places", "tables", "splits"])


@triton.jit
def nan():
    # Not a global, since Triton checks that those still equal themselves.
    return tl.full((), 0x7FF8 << 48, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def load_fresh(pointers, mask, other):
    """For what other threads of the program have written, before a barrier."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")


@triton.jit
def load_rows(array, place, active, other, SIZE: tl.constexpr, LABELS: tl.constexpr):
    label = tl.arange(0, LABELS)[None, :]
    return load_fresh(
        array + place[:, None] * SIZE + label, active[:, None] & (label < SIZE), other
    )


@triton.jit
def pair_scores(
    transitions, table, linked, parent_label, belief, SIZE: tl.constexpr, LABELS: tl.constexpr
):
    """Transition plus belief, as (gaps, tops): the largest gap of each parent's label is 0.

    A root sees a table of zeros. A top is +inf if it met NaN, and its gaps are then -inf.
    """
    label = tl.arange(0, LABELS)[None, None, :]
    rows = (table[:, None] * SIZE + parent_label[None, :]) * SIZE
    exists = linked[:, None, None] & (parent_label < SIZE)[None, :, None] & (label < SIZE)
    scores = tl.load(transitions + rows[:, :, None] + label, exists, 0.0)
    # Two floats carry the belief, since most cards are slow at float64.
    high = belief.to(scores.dtype)
    usable = tl.abs(high) < INFINITY
    low = (tl.where(usable, belief, 0.0) - tl.where(usable, high, 0.0)).to(scores.dtype)
    high = high[:, None, :]
    rough = scores + high
    top = tl.max(tl.where(rough < INFINITY, rough, INFINITY), 2)
    finite = tl.abs(top) < INFINITY
    shift = tl.where(finite, top, 0.0)[:, :, None]
    # Taking the shift from the larger term is exact, and so keeps all of the smaller.
    gaps = tl.where(tl.abs(scores) > tl.abs(high), scores - shift + high, high - shift + scores)
    gaps = tl.where(finite[:, :, None], gaps + low[:, None, :], -INFINITY)
    rest = tl.where(finite, tl.max(gaps, 2), 0.0)
    return gaps - rest[:, :, None], top.to(tl.float64) + rest.to(tl.float64)
