"""Chooses each pass's route and tile from a cost model, so that a call always runs the same way."""

import functools
import math
from typing import Any, NamedTuple

import torch
from triton.runtime import driver

from fastconvlstm.ops.rnn.problem import Operands, Options
from fastconvlstm.ops.rnn.triton import tiles
from fastconvlstm.ops.rnn.triton.launch import INTERPRETED, VECTOR, count_blocks, round_up
from fastconvlstm.ops.rnn.triton.tiles import Table, Tile

# Tiles are chosen for this batch and not the real one, so that a new batch size compiles nothing.
NOMINAL_BATCH = 8
# What a multiprocessor reads from L2 in a cycle while all of them do.
L2_BYTES_PER_CYCLE = 40
LAUNCH_CYCLES = 6000
SHARES = (1, 2, 4, 8)
# A product that takes this long at the card's peak, about 20 microseconds, hides cuDNN's launch.
LONG_STEP_CYCLES = 32768
# In a sum this long, cuDNN's faster product repays writing the 4C gate sums and reading them back.
LONG_SUM_TERMS = 1024


class Card(NamedTuple):
    major: int  # Of the compute capability.
    multiprocessors: int


class Layer(NamedTuple):
    """All that a plan depends on, which leaves out B and T."""

    card: Card
    dtype: torch.dtype
    precision: str  # "tf32", "ieee" or "float64"
    in_channels: int  # Rounded up to whole vectors; 0 without an input convolution.
    hidden_channels: int
    kernel_size: tuple[int, ...]
    pixels: int
    padding_mode: str
    activation: str
    gate_activation: str
    gate_order: str

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)


class StepPlan(NamedTuple):
    """What a kernel of `steps.py` is compiled for."""

    hidden_channels: int
    activation: str
    gate_activation: str
    positions: tuple[int, ...]  # Of i, f, g, o on an axis of 4C.
    precision: str
    rows: int  # These five are a `Tile`.
    channels: int
    terms: int
    warps: int
    stages: int
    part: int  # Channels that go through the gates at a time, which bounds the registers.
    shares: int = 1  # Programs that split one tile's sum, backward.
    in_channels: int = 0  # 0 unless the kernel convolves the input itself.
    kernel_size: tuple[int, ...] = (1,)
    taps: int = 1
    padding_mode: str = "zeros"
    planar: bool = False

    def count_tiles(self, row_count: int) -> int:
        across = count_blocks(self.hidden_channels, self.channels)
        return count_blocks(row_count, self.rows) * across


@functools.cache
def _describe_card(device: int) -> Card:
    multiprocessors = driver.active.utils.get_device_properties(device)["multiprocessor_count"]
    return Card(driver.active.get_current_target().arch // 10, multiprocessors)


def describe_layer(operands: Operands, options: Options) -> Layer:
    """The tensors' device is the current one. The interpreter plans as for an H100."""
    card = Card(9, 132) if INTERPRETED else _describe_card(driver.active.get_current_device())
    precision = "float64" if options.dtype == torch.float64 else "ieee"
    cudnn: Any = torch.backends.cudnn
    if options.dtype == torch.float32 and cudnn.conv.fp32_precision == "tf32":
        precision = "tf32"
    weight_ih, (_, hidden_channels, *map_size) = operands.weight_ih, operands.state_shape(options)
    return Layer(
        card,
        options.dtype,
        precision,
        0 if weight_ih is None else round_up(weight_ih.shape[1], VECTOR),
        hidden_channels,
        tuple(operands.weight_hh.shape[2:]),
        math.prod(map_size),
        options.padding_mode,
        options.activation,
        options.gate_activation,
        options.gate_order,
    )


def find_table(layer: Layer) -> Table:
    kind = "16-bit" if layer.dtype.itemsize == 2 else layer.precision
    if kind == "ieee" or layer.hidden_channels % VECTOR:
        return tiles.SCALAR_TABLE
    return tiles.TABLES.get((layer.card.major, kind)) or tiles.TABLES[8, kind]


def is_short(layer: Layer, row_count: int) -> bool:
    """True if launches, more than arithmetic, bound a step."""
    multiply_adds = row_count * 4 * layer.taps * layer.hidden_channels**2
    rate = find_table(layer).multiply_adds * layer.card.multiprocessors
    return multiply_adds < LONG_STEP_CYCLES * rate


def is_fused(layer: Layer, row_count: int, backward: bool) -> bool:
    """True if the step kernel does the convolution, and False if cuDNN does."""
    if layer.precision == "float64" or layer.card.major < 8:
        return False
    if backward and layer.taps > 1 and layer.padding_mode in ("reflect", "replicate"):
        return False
    if is_short(layer, row_count):
        return True
    table, terms = find_table(layer), layer.taps * layer.hidden_channels
    # Backward, fusing saves only a map of C. Forward it saves 4C, and 4C more for the input.
    return not backward and table is not tiles.SCALAR_TABLE and terms < 2 * LONG_SUM_TERMS


def _plan(layer: Layer, tile: Tile, precision: str) -> StepPlan:
    positions = tuple(layer.gate_order.index(gate) for gate in "ifgo")
    names = (layer.activation, layer.gate_activation)
    return StepPlan(layer.hidden_channels, *names, positions, precision, *tile, tile.channels)


@functools.lru_cache(maxsize=256)
def plan_gates(layer: Layer, shares: int = 1) -> StepPlan:
    """For a kernel with no convolution: a few elements a thread, in rows that waste few lanes."""
    channels = min((64, 32, 16, 8), key=lambda width: round_up(layer.hidden_channels, width))
    has_vectors = layer.hidden_channels % VECTOR == 0 and layer.precision != "float64"
    tile = Tile((512 if has_vectors else 256) // channels, channels, 0, warps=4, stages=1)
    precision = "float64" if layer.precision == "float64" else "ieee"
    return _plan(layer, tile, precision)._replace(shares=shares)


def plan_with_tile(layer: Layer, tile: Tile, shares: int, backward: bool) -> StepPlan:
    reads_input = not backward and layer.taps * layer.in_channels <= LONG_SUM_TERMS
    return _plan(layer, tile, layer.precision)._replace(
        part=16,  # A sector of 32 bytes in each row, even in 16 bits.
        shares=shares,
        in_channels=layer.in_channels if reads_input else 0,
        kernel_size=layer.kernel_size,
        taps=layer.taps,
        padding_mode=layer.padding_mode if layer.taps > 1 else "zeros",
    )


def _estimate_cycles(layer: Layer, plan: StepPlan, backward: bool) -> float:
    columns = plan.channels * (1 if backward else 4)
    terms = plan.taps * (4 * plan.hidden_channels if backward else plan.hidden_channels)
    reading = (plan.rows + columns) * layer.dtype.itemsize / L2_BYTES_PER_CYCLE
    multiplying = plan.rows * columns / find_table(layer).multiply_adds
    programs = plan.count_tiles(NOMINAL_BATCH * layer.pixels) * plan.shares
    # The batch is only nominal, so it would be pointless to round up to whole waves.
    waves = max(programs / layer.card.multiprocessors, 1)
    cycles = waves * terms / plan.shares * max(reading, multiplying)
    if plan.shares > 1:  # Each partial sum is written and read, in float32.
        cycles += LAUNCH_CYCLES + waves * plan.rows * columns * 8 / L2_BYTES_PER_CYCLE
    return cycles


@functools.lru_cache(maxsize=256)
def plan_fused(layer: Layer, backward: bool) -> StepPlan:
    table = find_table(layer)
    plans = [
        plan_with_tile(layer, tile, shares, backward)
        for tile in (table.backward if backward else table.forward)
        for shares in (SHARES if backward else (1,))
    ]
    return min(plans, key=lambda plan: _estimate_cycles(layer, plan, backward))


def plan_single_step(layer: Layer, backward: bool) -> StepPlan:
    if backward:  # A warp covers 32 pixels of a channel, and a row a whole sector of packed gates.
        return plan_gates(layer)._replace(planar=True, rows=32, channels=16, part=16)
    # Narrow, because each planar element needs registers for an address of its own.
    plan = plan_fused(layer, backward)
    return plan._replace(planar=True, channels=plan.part, in_channels=layer.in_channels)
