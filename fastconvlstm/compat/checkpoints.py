"""Converts the weights that other ConvLSTM libraries save."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastconvlstm.nn.convlstm import ConvLSTM
from fastconvlstm.nn.recurrent import LSTMKind as ConvLSTMBase
from fastconvlstm.ops.arguments import check_choice, check_shape


class Source(NamedTuple):
    """How a library names and orders the weights of one cell."""

    gate_order: str
    weights: tuple[str, ...]  # Of the input and of h, or one that joins them in that order.
    bias: str | None = None
    peepholes: tuple[str, ...] = ()  # Of i, f and o, each (1, C, H, W).
    channels_last: bool = False  # A weight is (*kernel, channels, 4C).
    unused: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()  # Weights of variants that compute something else.


_NDRPLZ = Source("ifog", ("conv.weight",), "conv.bias")
SOURCES = {
    "ndrplz": _NDRPLZ,
    "torchgeo": _NDRPLZ,
    "utae-paps": _NDRPLZ,
    "metnet": _NDRPLZ,
    "e2vid": Source("ifog", ("Gates.weight",), "Gates.bias"),
    "keras": Source("ifgo", ("kernel", "recurrent_kernel"), "bias", channels_last=True),
    "openstl": Source(
        "ifgo",
        ("conv_x.0.weight", "conv_h.0.weight"),
        unused=("conv_o.0.weight", "conv_last.weight"),
        unsupported=("conv_x.1.weight",),  # Layer normalisation.
    ),
    "hzzone": Source("ifgo", ("_conv.weight",), "_conv.bias", peepholes=("Wci", "Wcf", "Wco")),
    "rvt": Source("fiog", ("conv1x1.weight",), "conv1x1.bias", unsupported=("conv3x3_dws.weight",)),
}


def convert_state_dict(
    state_dict: Mapping[str, Any], model: nn.Module, source: str
) -> dict[str, Any]:
    """Gives a copy of another library's `state_dict` that `model.load_state_dict` accepts.

    Args:
        state_dict: Tensors or NumPy arrays by name. Those outside ConvLSTMs are passed on.
        model: A :class:`fastconvlstm.ConvLSTM` or cell, or a model that holds them under the names
            of the cells that they replace. Layer k is read from `cell_list.{k}` if that is there.
        source: "ndrplz", "torchgeo", "utae-paps", "metnet", "e2vid", "keras", "openstl", "hzzone"
            or "rvt". Their gate orders differ while their shapes agree, so it cannot be guessed.

    Example:
        >>> saved = {"Gates.weight": torch.randn(32, 11, 3, 3), "Gates.bias": torch.randn(32)}
        >>> cell = fastconvlstm.ConvLSTMCell(3, 8)
        >>> cell.load_state_dict(convert_state_dict(saved, cell, "e2vid"))
        <All keys matched successfully>
    """
    check_choice("source", source, SOURCES)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict: expected a dict, got {type(state_dict).__name__}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    targets = [(name, module) for name, module in modules if isinstance(module, ConvLSTMBase)]
    if not targets:
        raise ValueError(
            "model: expected one that holds a fastconvlstm.ConvLSTM or cell (those of compat need "
            f"no conversion), got a {type(model).__name__} with none"
        )
    # A copy keeps the versions that torch attaches to a state dict.
    converted = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    for name, module in targets:
        prefix = f"{name}." if name else ""
        if isinstance(module, ConvLSTM) and module.bidirectional:
            raise ValueError(f"model: expected layers with one direction, got {module}")
        for layer, suffix in enumerate(module._suffixes):
            cell_prefix = f"{prefix}cell_list.{layer}."
            if layer == 0 and cell_prefix + SOURCES[source].weights[0] not in converted:
                cell_prefix = prefix
            weights = take_cell(converted, cell_prefix, source, module, suffix)
            converted.update({prefix + key: value for key, value in weights.items()})
    return converted


def take_cell(
    saved: dict[str, Any], prefix: str, source_name: str, module: ConvLSTMBase, suffix: str
) -> dict[str, Tensor]:
    """Removes one cell's weights from `saved`, and gives them as those of `module` for `suffix`."""
    source = SOURCES[source_name]
    weight_ih, _, bias, peephole = module._weights(suffix)
    in_channels = 0 if weight_ih is None else weight_ih.shape[1]
    hidden_channels, kernel_size = module.hidden_channels, module.kernel_size

    def take(name: str, *shape: int) -> Tensor:
        key = prefix + name
        if key not in saved:
            near = [other for other in saved if other.startswith(prefix)] or list(saved)
            raise ValueError(
                f"state_dict: expected {key!r} from source {source_name!r}, got keys such as "
                f"{near[:6]}"
            )
        value = saved.pop(key)
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
        check_shape(key, tensor, shape, f"to fit {module}")
        return tensor

    def take_weight(name: str, channels: int) -> Tensor:
        if source.channels_last:
            stored = take(name, *kernel_size, channels, 4 * hidden_channels)
            return stored.movedim((-1, -2), (0, 1))
        return take(name, 4 * hidden_channels, channels, *kernel_size)

    def reorder(tensor: Tensor) -> Tensor:
        gates = tensor.chunk(4)
        return torch.cat([gates[source.gate_order.index(gate)] for gate in "ifgo"]).contiguous()

    for name in source.unsupported:
        if prefix + name in saved:
            raise ValueError(
                f"state_dict: expected a plain ConvLSTM, got a variant with {prefix + name!r}"
            )
    for name in source.unused:
        saved.pop(prefix + name, None)

    channels = [in_channels, hidden_channels]
    if len(source.weights) == 1:
        of_input, of_hidden = take_weight(source.weights[0], sum(channels)).split(channels, 1)
    else:
        of_input, of_hidden = map(take_weight, source.weights, channels)
    weights = {"weight_hh": reorder(of_hidden)}
    if weight_ih is not None:
        weights["weight_ih"] = reorder(of_input)

    if source.bias is not None and prefix + source.bias in saved:
        if bias is None:
            raise ValueError(f"bias: expected True, to hold {prefix + source.bias!r}, got False")
        weights["bias"] = reorder(take(source.bias, 4 * hidden_channels))
    elif bias is not None:
        weights["bias"] = of_hidden.new_zeros(bias.shape)

    if present := [prefix + name for name in source.peepholes if prefix + name in saved]:
        map_size = tuple(saved[present[0]].shape[2:])
        if module.peephole != map_size:
            raise ValueError(
                f"peephole: expected {map_size}, to hold {present[0]!r}, got {module.peephole}"
            )
        parts = [take(name, 1, hidden_channels, *map_size)[0] for name in source.peepholes]
        weights["weight_peephole"] = torch.cat(parts)
    elif peephole is not None:
        weights["weight_peephole"] = of_hidden.new_zeros(peephole.shape)
    return {name + suffix: tensor for name, tensor in weights.items()}
