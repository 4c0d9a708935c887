"""Turns a Keras layer into a module. Keras itself is never imported here."""

import sys
import warnings
from typing import Any

from fastconvlstm.compat.cell_weights import StoredCell
from fastconvlstm.compat.sources import SOURCES
from fastconvlstm.nn.convlstm import ConvLSTM, ConvLSTM1d, ConvLSTM3d
from fastconvlstm.ops.arguments import check_choice

_ACTIVATIONS = ("tanh", "sigmoid", "relu", "hard_sigmoid", "linear")
_PACKAGES = ("keras", "tf_keras", "tensorflow")
_NOT_CARRIED_OVER = (
    "dropout",
    "stateful",
    "_regularizer",
    "_constraint",
)  # Ends of options' names.


def from_keras(layer: Any) -> ConvLSTM:
    """Gives the module that computes what a built Keras `ConvLSTM1D`, `2D` or `3D` does.

    A `Bidirectional` around one works too. The module holds a copy of the weights, on the CPU, and
    takes (B, T, channels, *map) whatever the layer's `data_format`.

    Example:
        >>> import keras
        >>> layer = keras.layers.ConvLSTM2D(8, 3, padding="same", return_sequences=True)
        >>> layer.build((None, None, 16, 16, 3))
        >>> output, _ = from_keras(layer)(torch.randn(2, 10, 3, 16, 16))
    """
    directions = [layer]
    if hasattr(layer, "backward_layer"):
        if layer.merge_mode != "concat":
            raise ValueError(f"merge_mode: expected 'concat', got {layer.merge_mode!r}")
        directions = [layer.forward_layer, layer.backward_layer]
        if getattr(layer.forward_layer, "data_format", None) == "channels_first":
            raise ValueError(
                "data_format: expected 'channels_last' in a Bidirectional, which joins the last "
                "axis, got 'channels_first'. Convert a copy that is channels last"
            )
    settings = [_settings(each, backwards=index == 1) for index, each in enumerate(directions)]
    for each in (layer, *directions):
        if type(each).call.__module__.partition(".")[0] not in _PACKAGES:
            raise TypeError(
                f"layer: expected Keras's own call(), got that of {type(each).__name__}"
            )
    if settings[0] != settings[-1]:
        raise ValueError(f"layer: expected two directions with equal settings, got {settings}")

    names = ("kernel", "recurrent_kernel", "bias")
    stored = [dict(zip(names, each.get_weights(), strict=False)) for each in directions]
    if not stored[0]:
        raise ValueError("layer: expected a built layer, got one with no weights yet")
    *kernel_size, in_channels, _ = stored[0]["kernel"].shape
    module = (ConvLSTM1d, ConvLSTM, ConvLSTM3d)[len(kernel_size) - 1](
        in_channels, batch_first=True, bidirectional=len(directions) == 2, **settings[0]
    )
    weights = {}
    for saved, suffix in zip(stored, module._suffixes, strict=True):
        weights.update(StoredCell(saved, "", SOURCES["keras"][0], module).convert(suffix))
    module.load_state_dict(weights, assign=True)  # Which keeps their dtype.
    return module


def _settings(layer: Any, backwards: bool) -> dict[str, Any]:
    config = layer.get_config() if hasattr(layer, "get_config") else {}
    if not {"filters", "recurrent_activation", "return_sequences"} <= config.keys():
        raise TypeError(f"layer: expected a Keras ConvLSTM1D, 2D or 3D, got {type(layer).__name__}")
    if config["go_backwards"] != backwards:
        raise ValueError(
            f"go_backwards: expected {backwards}, got {not backwards}. Convert a copy without it, "
            "and flip the input's time axis"
        )
    for name, value in config.items():
        if name.endswith(_NOT_CARRIED_OVER) and value:
            warnings.warn(f"the Keras layer's {name} is not carried over", stacklevel=2)
    return {
        "hidden_channels": config["filters"],
        "kernel_size": tuple(config["kernel_size"]),
        "bias": config["use_bias"],
        "stride": tuple(config["strides"]),
        "padding": config["padding"],
        "dilation": tuple(config["dilation_rate"]),
        "activation": _activation(layer, config, "activation"),
        "gate_activation": _activation(layer, config, "recurrent_activation"),
        "return_sequences": config["return_sequences"],
    }


def _activation(layer: Any, config: dict[str, Any], key: str) -> str:
    name = config[key]
    check_choice(key, name, _ACTIVATIONS)
    if name == "hard_sigmoid":
        package = sys.modules[getattr(layer, key).__module__.partition(".")[0]]
        if getattr(package, "__version__", "").startswith("2."):  # Also tf_keras and TensorFlow.
            return "hard_sigmoid_keras2"
    return "identity" if name == "linear" else name
