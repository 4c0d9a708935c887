"""Overrides the Triton back end's choice of route and tile, for tuning and for tests."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest import mock

from fastconvlstm.ops.rnn.triton import plans, routes, tiles
from fastconvlstm.ops.rnn.triton.plans import Layer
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


def forced_tile(tile: Tile, backward: bool, splits: int = 1) -> AbstractContextManager[object]:
    """For one of the passes. The other chooses as usual."""
    usual, forced_pass = plans.choose_tile, backward

    def choose_tile(layer: Layer, stage: int, row_count: int, backward: bool) -> tuple[Tile, int]:
        is_forced = backward == forced_pass
        return (tile, splits) if is_forced else usual(layer, stage, row_count, backward)

    return _overriding(plans, "choose_tile", choose_tile)


def forced_route(fused: bool) -> AbstractContextManager[object]:
    return _overriding(routes, "find_why_cudnn", lambda *_: None if fused else "forced")


@contextmanager
def _overriding(module: object, name: str, function: object) -> Iterator[None]:
    with mock.patch.object(module, name, function):
        routes.choose_route.cache_clear()
        try:
            yield
        finally:
            routes.choose_route.cache_clear()
