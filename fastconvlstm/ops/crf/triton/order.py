# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sorts a tree's nodes by depth, within one program and in a logarithmic number of rounds."""

import triton
import triton.language as tl


@triton.jit
def is_in_sample(state, mask, sample, node):
    is_present = (node >= 0) & (node < state.nodes)
    if mask is not None:
        is_present &= tl.load(mask + sample * state.nodes + node, is_present, 0) != 0
    return is_present


@triton.jit
def load_parents(state, parents, mask, sample, node):
    """In a tree for each sample, the parent of an absent node may be anything, and counts as -1."""
    return tl.load(parents + node, is_in_sample(state, mask, sample, node), -1)


@triton.jit
def node_of_step(state, step, REVERSE: tl.constexpr):
    """Steps count from a chain's root. A step outside the chain gives a node outside it."""
    return state.nodes - 1 - step if REVERSE else step


@triton.jit
def order_chain(state, REVERSE: tl.constexpr, BLOCK: tl.constexpr):
    for first in range(0, state.nodes + 1, BLOCK):
        step = first + tl.arange(0, BLOCK)
        tl.store(state.order + step, node_of_step(state, step, REVERSE), step < state.nodes)
        tl.store(state.depths + step, step, step < state.nodes)
        tl.store(state.level_bounds + step, step, step <= state.nodes)


@triton.jit
def _find_depths(state, parents, mask, tree, BLOCK: tl.constexpr):
    """Pointer jumping: each round doubles the distance to a node's known ancestor.

    A jump packs that ancestor above its distance, and the rounds alternate between two arrays.
    Returns the last array, the other one, and a node on a cycle or -1.
    """
    nodes, lane = state.nodes, tl.arange(0, BLOCK)
    jumps = state.jumps + 2 * tree * nodes
    spare = jumps + nodes
    for first in range(0, nodes, BLOCK):
        parent = load_parents(state, parents, mask, tree, first + lane)
        jump = tl.where((parent >= 0) & (parent < nodes), (parent << 32) + 1, -1 << 32)
        tl.store(jumps + first + lane, jump, first + lane < nodes)
    tl.debug_barrier()

    distance, climbing = tl.full((), 1, tl.int64), tl.full((), 0, tl.int32)
    while (climbing >= 0) & (distance <= nodes):
        ancestors = tl.full((BLOCK,), -1, tl.int32)
        for first in range(0, nodes, BLOCK):
            jump = tl.load(jumps + first + lane, first + lane < nodes, -1)
            onward = tl.load(jumps + (jump >> 32), jump >= 0, 0)
            jump = tl.where(jump >= 0, onward + (jump & 0xFFFFFFFF), jump)
            tl.store(spare + first + lane, jump, first + lane < nodes)
            ancestors = tl.maximum(ancestors, (jump >> 32).to(tl.int32))
        jumps, spare, distance, climbing = spare, jumps, 2 * distance, tl.max(ancestors)
        tl.debug_barrier()
    return jumps, spare, climbing


@triton.jit
def order_tree(state, parents, mask, tree, BLOCK: tl.constexpr):
    """A counting sort. Returns the number of levels, and a node on a cycle or -1."""
    nodes, lane = state.nodes, tl.arange(0, BLOCK)
    bounds = state.level_bounds + tree * (nodes + 1)
    for first in range(0, nodes + 1, BLOCK):
        tl.store(bounds + first + lane, 0, first + lane <= nodes)
    jumps, ranks, on_cycle = _find_depths(state, parents, mask, tree, BLOCK)

    height = tl.full((), 0, tl.int32)
    if on_cycle < 0:
        for first in range(0, nodes, BLOCK):
            inside = first + lane < nodes
            depth = tl.load(jumps + first + lane, inside, 0).to(tl.int32)
            rank = tl.atomic_add(bounds + 1 + depth, 1, inside, sem="relaxed")
            tl.store(ranks + first + lane, rank, inside)
            height = tl.maximum(height, tl.max(depth) + 1)
        tl.debug_barrier()

        before = tl.full((), 0, tl.int32)
        for first in range(1, height + 1, BLOCK):
            widths = tl.load(bounds + first + lane, first + lane <= height, 0)
            tl.store(bounds + first + lane, before + tl.cumsum(widths), first + lane <= height)
            before += tl.sum(widths)
        tl.debug_barrier()

        for first in range(0, nodes, BLOCK):
            inside = first + lane < nodes
            depth = tl.load(jumps + first + lane, inside, 0).to(tl.int32)
            position = tl.load(bounds + depth, inside) + tl.load(ranks + first + lane, inside)
            tl.store(state.order + tree * nodes + position, first + lane, inside)
            tl.store(state.depths + tree * nodes + position, depth, inside)
    return height, on_cycle
