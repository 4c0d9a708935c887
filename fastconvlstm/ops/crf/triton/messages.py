# mypy: allow-untyped-defs, allow-incomplete-defs
"""The arithmetic of a message, whichever kernel sends it.

A message is a matrix-vector product of exponentials, as in the scaled forward algorithm. Beliefs
are shifted by their largest, and each row of a table by its own, so every factor is at most 1. A
sum too small to trust is *distant*: it is found again in log space and float64, and saved with a
minus sign beside its largest term, which tells the way down to do the same.

Labels are tensors that broadcast with the fields of an `Edge`.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.state import INFINITY, any_of

# The factor of a finite score is at least FLOOR, so only -inf can make a sum 0, and a forbidden
# label needs no second look. With SCALE on both factors, no product leaves float32's normal range.
FLOOR, SCALE = tl.constexpr(2.0**-116), tl.constexpr(2.0**56)
# Above this, the floors change a sum by less than 2^-60 of it for each term.
LEAST_SUM = tl.constexpr(2.0**-56)
LEAST_MAXIMUM = tl.constexpr(-40.0)  # Below this, float32 rounds a maximum by more than 2e-6.
LOWEST = tl.constexpr(-1.7976931348623157e308)


@triton.jit
def nan_to_infinity(scores):
    """A maximum would drop NaN. As +inf it reaches the sample's total, which makes it NaN again."""
    return tl.where(scores < INFINITY, scores, INFINITY)


@triton.jit
def as_shift(largest):
    """Taking -inf from itself would give NaN."""
    return tl.where(largest == -INFINITY, 0.0, largest)


@triton.jit
def largest_in_rows(scores):
    return tl.max(nan_to_infinity(scores), 1, keep_dims=True)


@triton.jit
def load_beliefs(state, edge, label, active, SIZE: tl.constexpr):
    return tl.load(state.beliefs + edge.place * SIZE + label, active & (label < SIZE), -INFINITY)


@triton.jit
def load_scores(state, table, parent_label, label, active, other, SIZE: tl.constexpr):
    pointers = state.transitions + (table * SIZE + parent_label) * SIZE + label
    return tl.load(pointers, active & (parent_label < SIZE) & (label < SIZE), other)


@triton.jit
def load_row_tops(state, table, parent_label, active, SIZE: tl.constexpr):
    return tl.load(state.row_tops + table * SIZE + parent_label, active & (parent_label < SIZE), 0)


@triton.jit
def to_weights(state, scores, shift):
    return tl.exp((scores - shift).to(state.sums.dtype.element_ty))


@triton.jit
def to_factors(state, scores, shift, MAX_PRODUCT: tl.constexpr):
    """Scaled weights with a floor, or for max-product, shifted scores with one."""
    if MAX_PRODUCT:
        gaps = (scores - shift).to(state.sums.dtype.element_ty)
        return tl.where(scores == -INFINITY, -INFINITY, tl.maximum(gaps, 2 * LEAST_MAXIMUM))
    else:
        weights = to_weights(state, scores, shift)
        return tl.where(scores == -INFINITY, 0.0, weights * SCALE + FLOOR * SCALE)


@triton.jit
def _sum_in_log_space(state, edge, parent_label, shift, like, SIZE: tl.constexpr):
    """The largest term, and the sum relative to it. A root sees a table of zeros."""
    top, total = tl.full(like.shape, LOWEST, tl.float64), tl.zeros_like(like)
    for label in tl.range(SIZE, loop_unroll_factor=4):
        belief = load_beliefs(state, edge, label, edge.is_linked | edge.is_root, SIZE) - shift
        term = load_scores(state, edge.table, parent_label, label, edge.is_linked, 0, SIZE) + belief
        rise = (term - top).to(total.dtype)
        ratio = tl.exp(-tl.abs(rise))
        total = tl.where(rise > 0, total * ratio + 1, total + ratio)
        top = tl.where(rise > 0, term, top)
    return top, total


@triton.jit
def finish_messages(state, edge, parent_label, products, row_top, shift, plan: tl.constexpr):
    """Turns products of factors into messages, and saves what the way down needs."""
    if plan.max_product:
        is_distant = (products < LEAST_MAXIMUM) & (products > -INFINITY)
        sums, messages = products, products
    else:
        is_distant = (products < LEAST_SUM * SCALE * SCALE) & (products > 0)
        sums = products * (1 / SCALE / SCALE)
        messages = tl.log(sums)
    messages = messages.to(tl.float64) + row_top

    # A root has one sum, which stands at label 0.
    is_total = edge.is_root & (parent_label == 0)
    is_sent = edge.is_linked & (parent_label < plan.size)
    is_distant = (is_distant & is_sent) | is_total
    cell = edge.place * plan.size + parent_label
    if any_of(is_distant):
        top, total = _sum_in_log_space(state, edge, parent_label, shift, sums, plan.size)
        rest = tl.where(total > 0, 0.0, tl.log(total)) if plan.max_product else tl.log(total)
        messages = tl.where(is_distant, top + rest, messages)
        sums = tl.where(is_distant, -total, sums)
        tl.store(state.tops + cell, top, is_distant)
        tl.store(state.root_totals + edge.place + parent_label, messages, is_total)
    if not plan.max_product:
        tl.store(state.sums + cell, sums, is_sent | is_total)
    return messages


@triton.jit
def load_sums(state, edge, parent_label, SIZE: tl.constexpr):
    exists = (edge.is_linked & (parent_label < SIZE)) | (edge.is_root & (parent_label == 0))
    return tl.load(state.sums + edge.place * SIZE + parent_label, exists, 0)


@triton.jit
def load_parent_marginals(marginals, edge, parent_label, active, SIZE: tl.constexpr):
    pointers = marginals + edge.parent_place * SIZE + parent_label
    return tl.load(pointers, active & edge.is_linked & (parent_label < SIZE), 0)


@triton.jit
def to_shares(edge, parent_marginals, sums):
    """A pair's marginal is its parent label's share times its term. Distant shares are negative."""
    return tl.where(edge.is_root, 1.0, parent_marginals) * tl.where(sums == 0, 0.0, 1 / sums)


@triton.jit
def load_shares(state, marginals, edge, parent_label, SIZE: tl.constexpr):
    above = load_parent_marginals(marginals, edge, parent_label, edge.is_linked, SIZE)
    return to_shares(edge, above, load_sums(state, edge, parent_label, SIZE))


@triton.jit
def distant_pairs(state, marginals, edge, parent_label, label, gaps, SIZE: tl.constexpr):
    """The marginals of the pairs in distant sums, and 0 for others. `gaps` are shifted beliefs."""
    shares = load_shares(state, marginals, edge, parent_label, SIZE)
    top = tl.load(state.tops + edge.place * SIZE + parent_label, shares < 0, 0)
    terms = load_scores(state, edge.table, parent_label, label, edge.is_linked, 0, SIZE) + gaps
    return tl.where(shares < 0, -shares * to_weights(state, terms, top), 0.0)


@triton.jit
def finish_marginals(
    state, marginals, edge, label, products, beliefs, shift, has_distant, SIZE: tl.constexpr
):
    """Stores a node's marginals, given the products of the positive shares and the table."""
    found = products * to_weights(state, beliefs, shift)
    if has_distant:
        for parent_label in range(SIZE):
            found += distant_pairs(
                state, marginals, edge, parent_label, label, beliefs - shift, SIZE
            )
    is_present = edge.is_linked | edge.is_root
    tl.store(marginals + edge.place * SIZE + label, found, is_present & (label < SIZE))
    return found
