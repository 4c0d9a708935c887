"""The tile tables. docs/gpu-testing.md shows how to find the best one for the card at hand."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int  # Pixels; 64 for each four warps, or Hopper's wgmma is not used.
    columns: int  # Hidden channels; forward, times the sums that the stage has for each.
    terms: int  # Of the sum, in one block; 128 bytes fill a swizzled row of shared memory.
    warps: int
    stages: int  # Blocks in flight, each (rows + columns) * 128 bytes of shared memory.


class Table(NamedTuple):
    multiply_adds: int  # The peak of one multiprocessor in one cycle.
    forward: tuple[Tile, ...]
    backward: tuple[Tile, ...]


# By the major compute capability and the kind of product. Any other card takes the tables for 8,
# which fit in 99 KB. Hopper's leave room for two programs on a multiprocessor, so that one's gate
# arithmetic overlaps the other's product.
TABLES = {
    (9, "16-bit"): Table(
        2048,
        forward=(Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 4), Tile(64, 64, 64, 4, 5)),
        backward=(
            Tile(128, 128, 64, 8, 3),
            Tile(128, 64, 64, 8, 4),
            Tile(64, 64, 64, 4, 5),
            Tile(64, 16, 64, 4, 5),
        ),
    ),
    (9, "tf32"): Table(
        1024,
        forward=(Tile(128, 128, 32, 8, 3), Tile(64, 64, 32, 4, 5)),
        backward=(Tile(128, 64, 32, 8, 4), Tile(64, 16, 32, 4, 5)),
    ),
    (8, "16-bit"): Table(
        1024,
        forward=(Tile(128, 128, 32, 8, 4), Tile(64, 64, 64, 4, 4)),
        backward=(Tile(128, 64, 32, 8, 4), Tile(64, 64, 64, 4, 4), Tile(64, 16, 64, 4, 4)),
    ),
    (8, "tf32"): Table(
        512,
        forward=(Tile(128, 128, 16, 8, 4), Tile(64, 64, 32, 4, 4)),
        backward=(Tile(128, 64, 16, 8, 4), Tile(64, 16, 32, 4, 4)),
    ),
}

# Full float32 has no tensor cores, and channels that do not fill vectors load one at a time. cuDNN
# does both better, so this table serves only steps that are short enough to be bound by launches.
SCALAR_TABLE = Table(128, forward=(Tile(32, 64, 16, 4, 2),), backward=(Tile(64, 16, 16, 4, 2),))
