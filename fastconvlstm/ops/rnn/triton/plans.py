"""What the step kernels are compiled for, and the cost model that chooses their tiles."""

import math
from typing import Any, NamedTuple

import torch

from fastconvlstm.ops.gpu.launch import VECTOR, Card, count_blocks, current_card, round_up
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import Operands, Options
from fastconvlstm.ops.rnn.triton import tiles
from fastconvlstm.ops.rnn.triton.tiles import Table, Tile

# What a multiprocessor reads from L2 in a cycle while all of them do.
L2_BYTES_PER_CYCLE = 40
LAUNCH_CYCLES = 6000
SPLITS = (1, 2, 4, 8)
# In a sum this long, cuDNN's faster GEMM repays writing the gates' sums and reading them back.
LONG_SUM_TERMS = 1024
# Channels that go through the gates at a time: a 32-byte sector of each row, even in 16 bits.
PART = 16


class Layer(NamedTuple):
    """All that a plan depends on, apart from the number of rows."""

    card: Card
    dtype: torch.dtype
    precision: str  # "tf32", "ieee" or "float64"
    cell: str
    # Rounded up to whole vectors. 0 unless the input has a convolution like the hidden state's.
    in_channels: int
    hidden_channels: int
    kernel_size: tuple[int, ...]
    padding_mode: str
    activation: str
    gate_activation: str
    gate_order: str

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)


class StepPlan(NamedTuple):
    """What a step kernel is compiled for. `cells/__init__.py` explains the sums."""

    cell: str
    stage: int
    activation: str
    gate_activation: str
    precision: str
    hidden_channels: int
    # Widths, in units of C:
    gates: int
    stage_gates: int
    later_gates: int  # Of the stage that follows.
    parameter_width: int
    sum_count: int
    first_sum: int  # Of this stage.
    # Where the terms of each of the stage's sums lie, in units of C; -1 if it has no such term.
    input_positions: tuple[int, ...]  # In `from_input`, the bias and weight_ih.
    hidden_positions: tuple[int, ...]  # In `from_hidden`.
    weight_positions: tuple[int, ...]  # In weight_hh.
    # A program's tile:
    rows: int
    channels: int
    part: int  # Channels that go through the gates at a time, which bounds the registers.
    warps: int = 4
    stages: int = 1  # Of the software pipeline.
    nchw_states: bool = False
    # The kernel's own convolution:
    terms: int = 0  # 0 for a gate kernel.
    splits: int = 1  # Programs that share one tile's sum, backward.
    in_channels: int = 0  # 0 unless the kernel convolves the input too.
    kernel_size: tuple[int, ...] = (1,)
    taps: int = 1
    padding_mode: str = "zeros"

    def count_tiles(self, row_count: int) -> int:
        across = count_blocks(self.hidden_channels, self.channels)
        return count_blocks(row_count, self.rows) * across


def describe_layer(operands: Operands, options: Options) -> Layer:
    """The tensors' device is the current one."""
    precision = "float64" if options.dtype == torch.float64 else "ieee"
    cudnn: Any = torch.backends.cudnn
    if options.dtype == torch.float32 and cudnn.conv.fp32_precision == "tf32":
        precision = "tf32"
    weight_ih, shape = operands.weight_ih, operands.weight_hh.shape
    return Layer(
        current_card(),
        options.dtype,
        precision,
        options.cell,
        0 if weight_ih is None or options.has_geometry() else round_up(weight_ih.shape[1], VECTOR),
        shape[1],
        tuple(shape[2:]),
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


def plan_gates(layer: Layer, stage: int) -> StepPlan:
    """For a kernel with no convolution: a few elements a thread, in rows that waste few lanes."""
    cell, order = CELLS[layer.cell], layer.gate_order
    gates = cell.stages[stage]
    stage_order = "".join(gate for gate in order if gate in gates)
    apart = [gate for gate in gates if gate in cell.kept_apart]
    with_input = [*gates, *"-" * len(apart)]
    with_hidden = [*("-" if gate in apart else gate for gate in gates), *apart]
    channels = min((64, 32, 16, 8), key=lambda width: round_up(layer.hidden_channels, width))
    has_vectors = layer.hidden_channels % VECTOR == 0 and layer.precision != "float64"
    return StepPlan(
        cell=layer.cell,
        stage=stage,
        activation=layer.activation,
        gate_activation=layer.gate_activation,
        precision="float64" if layer.precision == "float64" else "ieee",
        hidden_channels=layer.hidden_channels,
        gates=len(order),
        stage_gates=len(gates),
        later_gates=len(cell.stages[(stage + 1) % len(cell.stages)]),
        parameter_width=cell.parameter.width if cell.parameter else 0,
        sum_count=len(order) + len(cell.kept_apart),
        first_sum=cell.gates.index(gates[0]),
        input_positions=tuple(map(order.find, with_input)),
        hidden_positions=tuple(map(stage_order.find, with_hidden)),
        weight_positions=tuple(map(order.find, with_hidden)),
        rows=(512 if has_vectors else 256) // channels,
        channels=channels,
        part=channels,
    )


def plan_gemm(layer: Layer, stage: int, tile: Tile, splits: int, backward: bool) -> StepPlan:
    plan = plan_gates(layer, stage)
    channels = tile.columns // (1 if backward else len(plan.input_positions))
    enough_channels = 1 << (layer.hidden_channels - 1).bit_length()
    reads_input = not backward and layer.taps * layer.in_channels <= LONG_SUM_TERMS
    return plan._replace(
        precision=layer.precision,
        rows=tile.rows,
        channels=max(min(channels, enough_channels), PART),
        part=PART,
        warps=tile.warps,
        stages=tile.stages,
        terms=tile.terms,
        splits=splits,
        in_channels=layer.in_channels if reads_input else 0,
        kernel_size=layer.kernel_size,
        taps=layer.taps,
        padding_mode=layer.padding_mode if layer.taps > 1 else "zeros",
    )


def choose_tile(layer: Layer, stage: int, row_count: int, backward: bool) -> tuple[Tile, int]:
    """The tile of the card's table, and the number of splits, that should take the least time."""
    table = find_table(layer)

    def estimate_cycles(choice: tuple[Tile, int]) -> float:
        plan = plan_gemm(layer, stage, *choice, backward)
        columns = plan.channels * (1 if backward else len(plan.input_positions))
        terms = plan.taps * plan.hidden_channels * (plan.later_gates if backward else 1)
        reading = (plan.rows + columns) * layer.dtype.itemsize / L2_BYTES_PER_CYCLE
        multiplying = plan.rows * columns / table.multiply_adds
        # Whole waves would make the choice flip back and forth as the batch grows.
        waves = max(plan.count_tiles(row_count) * plan.splits / layer.card.multiprocessors, 1)
        cycles = waves * terms / plan.splits * max(reading, multiplying)
        if plan.splits > 1:  # Each partial sum is written and read, in float32.
            cycles += LAUNCH_CYCLES + waves * plan.rows * columns * 8 / L2_BYTES_PER_CYCLE
        return cycles

    choices = [
        (tile, splits)
        for tile in (table.backward if backward else table.forward)
        for splits in (SPLITS if backward else (1,))
    ]
    return min(choices, key=estimate_cycles)
