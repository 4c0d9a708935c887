"""What recurrent layers and cells share: their options and their parameters."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastconvlstm.functional.geometry import resolve_geometry
from fastconvlstm.functional.layer import Settings
from fastconvlstm.functional.recurrent import Weights
from fastconvlstm.nn.refusals import refuse_opacus, refuse_scripting
from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_count, per_axis
from fastconvlstm.ops.rnn.cells import GRU, GRU_RESET_AFTER, LSTM, Cell
from fastconvlstm.ops.rnn.checks import check_names

# A public constructor's arguments by name, as `locals()` gives them.
Arguments = Mapping[str, Any]


class Recurrent(nn.Module):
    """A public class joins a kind of cell (`LSTMKind`, `GRUKind`) to a layer stack or a step."""

    map_axes: ClassVar[int] = 2
    _cell_parameter: ClassVar[str]  # The name under which the cell's own parameter is stored.
    _gate_that_starts_open: ClassVar[str | None] = None

    def __init__(self, arguments: Arguments) -> None:
        super().__init__()
        check_count("in_channels", arguments["in_channels"], least=0)
        check_count("hidden_channels", arguments["hidden_channels"])
        self.in_channels = int(arguments["in_channels"])
        self.hidden_channels = int(arguments["hidden_channels"])
        self.kernel_size = per_axis("kernel_size", arguments["kernel_size"], self.map_axes)
        self.stride = arguments["stride"]
        self.padding = arguments["padding"]
        self.dilation = arguments["dilation"]
        self.padding_mode = arguments["padding_mode"]
        self.activation = arguments["activation"]
        self.gate_activation = arguments["gate_activation"]
        check_names(self.activation, self.gate_activation, self.padding_mode)
        resolve_geometry(self.stride, self.padding, self.dilation, self.map_axes)
        self._take_cell_options(arguments)
        self._suffixes: list[str] = []  # Of the parameters' names, for each layer and direction.

    def _take_cell_options(self, arguments: Arguments) -> None:
        raise NotImplementedError

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _cell_parameter_shape(self, has_bias: bool) -> tuple[int, ...] | None:
        raise NotImplementedError

    def _add_weights(self, suffix: str, in_channels: int, arguments: Arguments) -> None:
        """Registers the parameters of one layer and direction. An absent one is None."""
        has_bias, device, dtype = arguments["bias"], arguments["device"], arguments["dtype"]
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype: expected one of {FLOAT_DTYPES}, got {dtype!r}")
        rows = len(self._cell().gates) * self.hidden_channels
        shapes = (
            (rows, in_channels, *self.kernel_size) if in_channels else None,
            (rows, self.hidden_channels, *self.kernel_size),
            (rows,) if has_bias else None,
            self._cell_parameter_shape(has_bias),
        )
        for name, shape in zip(self._weight_names(suffix), shapes, strict=True):
            values = None if shape is None else torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, None if values is None else nn.Parameter(values))
        self._suffixes.append(suffix)

    def _weight_names(self, suffix: str) -> tuple[str, ...]:
        own = self._cell_parameter + suffix
        return "weight_ih" + suffix, "weight_hh" + suffix, "bias" + suffix, own

    def _weights(self, suffix: str) -> Weights:
        # Looked up at each call, since FSDP swaps them. A module's attributes are slow, so they are
        # read only once a parametrisation or the like has taken a parameter away.
        found: Any = self._parameters
        of_input, of_hidden, bias, own = names = self._weight_names(suffix)
        if not (of_input in found and of_hidden in found and bias in found and own in found):
            found = {name: getattr(self, name) for name in names}
        return found[of_input], found[of_hidden], found[bias], found[own]

    def _settings(self, **others: bool) -> Settings:
        cell = self._cell()
        geometry = resolve_geometry(self.stride, self.padding, self.dilation, self.map_axes)
        return Settings(
            cell.name,
            cell.gates,
            self.activation,
            self.gate_activation,
            self.padding_mode,
            geometry,
            **others,
        )

    def _check_call(self, input: object, weight_hh: Tensor) -> None:
        if self.in_channels == 0 and input is not None:
            raise ValueError("input: expected None, since in_channels is 0, got a tensor")
        if self._forward_hooks or type(weight_hh) is not nn.Parameter:
            refuse_opacus(self, weight_hh)

    def reset_parameters(self) -> None:
        """Draws Xavier-uniform weights. An LSTM's forget bias starts at 1, and the rest at 0."""
        starts = [float(gate == self._gate_that_starts_open) for gate in self._cell().gates]
        for suffix in self._suffixes:
            weight_ih, weight_hh, bias, cell_parameter = self._weights(suffix)
            if weight_ih is not None:
                nn.init.xavier_uniform_(weight_ih)
            nn.init.xavier_uniform_(weight_hh)
            if bias is not None:
                _fill_by_gate(bias, starts)
            if cell_parameter is not None:
                nn.init.zeros_(cell_parameter)

    def extra_repr(self) -> str:
        """Lists the sizes, and the options that differ from their defaults."""
        parts = [f"{self.in_channels}, {self.hidden_channels}, kernel_size={self.kernel_size}"]
        values = self.__dict__ | {"bias": getattr(self, "bias" + self._suffixes[0]) is not None}
        public = next(kind for kind in type(self).__mro__ if _is_public(kind))
        for name, option in list(inspect.signature(public).parameters.items())[3:]:
            if values.get(name, option.default) != option.default:
                parts.append(f"{name}={values[name]!r}")
        return ", ".join(parts)

    __prepare_scriptable__ = refuse_scripting


class LSTMKind(Recurrent):
    _cell_parameter = "weight_peephole"
    _gate_that_starts_open = "f"

    def _take_cell_options(self, arguments: Arguments) -> None:
        peephole = arguments["peephole"]
        is_flag = isinstance(peephole, bool)
        self.peephole: Any = peephole if is_flag else per_axis("peephole", peephole, self.map_axes)

    def _cell(self) -> Cell:
        return LSTM

    def _cell_parameter_shape(self, has_bias: bool) -> tuple[int, ...] | None:
        if self.peephole is False:
            return None
        return (3 * self.hidden_channels, *(() if self.peephole is True else self.peephole))


class GRUKind(Recurrent):
    _cell_parameter = "bias_hn"

    def _take_cell_options(self, arguments: Arguments) -> None:
        self.reset_after = bool(arguments["reset_after"])

    def _cell(self) -> Cell:
        return GRU_RESET_AFTER if self.reset_after else GRU

    def _cell_parameter_shape(self, has_bias: bool) -> tuple[int, ...] | None:
        return (self.hidden_channels,) if has_bias and self.reset_after else None


def _is_public(kind: type) -> bool:
    """False for a user's subclass, whose constructor may take other arguments."""
    return kind.__module__.startswith(__package__)


@torch.no_grad()
def _fill_by_gate(bias: Tensor, starts: list[float]) -> None:
    if getattr(bias, "_is_hf_initialized", False):
        return  # Loaded by transformers, which makes the functions of `nn.init` skip it too.
    values = torch.tensor(starts, device=bias.device, dtype=bias.dtype)
    values = values.repeat_interleave(bias.shape[0] // len(starts))
    if hasattr(bias, "device_mesh"):  # Sharded by FSDP, where a write to a slice would be lost.
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, bias.device_mesh, bias.placements)  # type: ignore[attr-defined]
    bias.copy_(values)
