"""Converts the checkpoints that other ConvLSTM and ConvGRU libraries save."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from fastconvlstm.compat.cell_weights import StoredCell
from fastconvlstm.compat.sources import SOURCES, Source, raft_cell
from fastconvlstm.nn.recurrent import Recurrent
from fastconvlstm.ops.arguments import check_choice


def convert_state_dict(
    state_dict: Mapping[str, Any], model: nn.Module, source: str | Source
) -> dict[str, Any]:
    """Gives a copy of another library's `state_dict` that `model.load_state_dict` accepts.

    Gate orders differ while shapes agree, so the source cannot be guessed, and a wrong one may
    load without an error. :func:`check_conversion` finds that out.

    Args:
        state_dict: Tensors or NumPy arrays by name. Those outside recurrent cells are passed on.
        model: One of our recurrent layers or cells, or a model that holds them under the names of
            the cells that they replace. Layer k is read from `cell_list.{k}` if that is there.
        source: "ndrplz", "torchgeo", "utae-paps", "metnet", "e2vid", "keras", "openstl", "hzzone",
            "rvt", "raft", "torchvision", "rvm", "dgmr", or a :class:`Source` of your own. If it
            has only an LSTM or only a GRU, the model's cells of the other kind are left alone.

    Example:
        >>> saved = {"Gates.weight": torch.randn(32, 11, 3, 3), "Gates.bias": torch.randn(32)}
        >>> cell = fastconvlstm.ConvLSTMCell(3, 8)
        >>> cell.load_state_dict(convert_state_dict(saved, cell, "e2vid"))
        <All keys matched successfully>
    """
    if not isinstance(source, Source):
        check_choice("source", source, SOURCES)
    cells = [source] if isinstance(source, Source) else SOURCES[source]
    by_gates = {cell.gates: cell for cell in cells}
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict: expected a dict, got {type(state_dict).__name__}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    targets = [
        (f"{name}." if name else "", module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Recurrent) and module._cell().gates in by_gates
    ]
    if not targets:
        kinds = " or ".join("ConvGRU" if "z" in gates else "ConvLSTM" for gates in by_gates)
        raise ValueError(
            f"model: expected one that holds a fastconvlstm {kinds} or its cell (those of compat "
            f"need no conversion), got a {type(model).__name__} with none"
        )
    # A copy keeps the versions that torch attaches to a state dict.
    converted = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    for prefix, module in targets:
        if getattr(module, "bidirectional", False):
            raise ValueError(f"model: expected layers with one direction, got {module}")
        weights: dict[str, Any] = {}
        for layer, suffix in enumerate(module._suffixes):
            place = _locate(converted, prefix, layer, by_gates[module._cell().gates])
            weights |= StoredCell(converted, *place, module).convert(suffix)
        held = module.state_dict()  # A subclass may have entries of its own.
        for key in converted:
            if key.startswith(prefix) and key.removeprefix(prefix) not in held:
                raise ValueError(
                    f"state_dict: expected only weights that {module} can hold, got a variant "
                    f"with {key!r}"
                )
        converted.update({prefix + name: value for name, value in weights.items()})
    return converted


def _locate(
    saved: Mapping[str, Any], prefix: str, layer: int, source: Source
) -> tuple[str, Source]:
    """Finds the cell that became `layer` of the module at `prefix`."""
    places = [(f"{prefix}cell_list.{layer}.", source)]
    if layer == 0:
        places = [(prefix, source), *places, (prefix + "cell.", source)]
    if source == raft_cell() and prefix.split(".")[-2:-1] in (["0"], ["1"]):
        # A list of two cells stands for the two steps of the separable GRU.
        places.append((prefix[:-2], raft_cell(str(int(prefix[-2]) + 1))))
    for place, candidate in places:
        name = place + candidate.convolutions[0].name
        if any(key == name or key.startswith(name + ".") for key in saved):
            return place, candidate
    return places[0]
