"""Overrides the Triton back end's choice of route and tile, for tuning and for tests."""

from contextlib import AbstractContextManager
from unittest import mock

from fastconvlstm.ops.rnn.triton import plans, tiles
from fastconvlstm.ops.rnn.triton.plans import Layer, StepPlan
from fastconvlstm.ops.rnn.triton.tiles import Tile


def list_tiles(major: int | None = None) -> list[tuple[str, Tile, bool]]:
    """Each shipped (kind, tile, backward), for one major compute capability or for all."""
    tables = [(kind, table) for (of, kind), table in tiles.TABLES.items() if major in (None, of)]
    found = [
        (kind, tile, backward)
        for kind, table in [*tables, ("scalar", tiles.SCALAR_TABLE)]
        for backward, listed in ((False, table.forward), (True, table.backward))
        for tile in listed
    ]
    return list(dict.fromkeys(found))


def forced_tile(tile: Tile, backward: bool, shares: int = 1) -> AbstractContextManager[object]:
    """For one of the passes. The other chooses as usual."""
    usual, forced_pass = plans.plan_fused, backward

    def plan_fused(layer: Layer, backward: bool) -> StepPlan:
        if backward == forced_pass:
            return plans.plan_with_tile(layer, tile, shares, backward)
        return usual(layer, backward)

    return mock.patch.object(plans, "plan_fused", plan_fused)


def forced_route(fused: bool) -> AbstractContextManager[object]:
    return mock.patch.object(plans, "is_fused", return_value=fused)
