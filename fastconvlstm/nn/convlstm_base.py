"""What ConvLSTM layers and cells share: their options and their parameters."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastconvlstm.functional.geometry import PerAxis, resolve_geometry
from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_count, per_axis
from fastconvlstm.ops.rnn.checks import check_names


class ConvLSTMBase(nn.Module):
    map_axes: ClassVar[int] = 2

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        kernel_size: PerAxis,
        geometry: tuple[PerAxis, str | PerAxis, PerAxis],
        padding_mode: str,
        peephole: bool | PerAxis,
        activations: tuple[str, str],
    ) -> None:
        super().__init__()
        stride, padding, dilation = geometry
        activation, gate_activation = activations
        check_count("in_channels", in_channels, least=0)
        check_count("hidden_channels", hidden_channels)
        check_names(activation, gate_activation, padding_mode)
        resolve_geometry(stride, padding, dilation, self.map_axes)
        self.in_channels = int(in_channels)
        self.hidden_channels = int(hidden_channels)
        self.kernel_size = per_axis("kernel_size", kernel_size, self.map_axes)
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.padding_mode = padding_mode
        self.peephole = (
            peephole
            if isinstance(peephole, bool)
            else per_axis("peephole", peephole, self.map_axes)
        )
        self.activation = activation
        self.gate_activation = gate_activation
        self._suffixes: list[str] = []

    def _add_weights(
        self, suffix: str, in_channels: int, bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        """Registers the parameters of one layer and direction. An absent one is None."""
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype: expected one of {FLOAT_DTYPES}, got {dtype!r}")
        hidden_channels, kernel_size = self.hidden_channels, self.kernel_size
        peephole_map = () if isinstance(self.peephole, bool) else self.peephole
        for name, is_present, shape in (
            ("weight_ih", in_channels > 0, (4 * hidden_channels, in_channels, *kernel_size)),
            ("weight_hh", True, (4 * hidden_channels, hidden_channels, *kernel_size)),
            ("bias", bias, (4 * hidden_channels,)),
            ("weight_peephole", self.peephole, (3 * hidden_channels, *peephole_map)),
        ):
            parameter = None
            if is_present:
                parameter = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.register_parameter(name + suffix, parameter)
        self._suffixes.append(suffix)

    def _weights(self, suffix: str) -> list[Any]:
        # Looked up at each call, since FSDP swaps them. A module's attributes are slow, so they are
        # read only once a parametrisation or the like has taken a parameter away.
        names = (
            "weight_ih" + suffix,
            "weight_hh" + suffix,
            "bias" + suffix,
            "weight_peephole" + suffix,
        )
        found = self._parameters
        return [found[name] if name in found else getattr(self, name) for name in names]

    def _check_takes(self, input: Tensor | None) -> None:
        if input is not None and self.in_channels == 0:
            raise ValueError("input: expected None, since in_channels is 0, got a tensor")

    def reset_parameters(self) -> None:
        """Draws Xavier-uniform weights. The forget gate's bias starts at 1, and the rest at 0."""
        for suffix in self._suffixes:
            weight_ih, weight_hh, bias, peephole = self._weights(suffix)
            if weight_ih is not None:
                nn.init.xavier_uniform_(weight_ih)
            nn.init.xavier_uniform_(weight_hh)
            if bias is not None:
                _reset_bias(bias)
            if peephole is not None:
                nn.init.zeros_(peephole)

    def _describe(self, constructor: Any, has_bias: bool) -> str:
        """Lists the sizes, and the options of `constructor` that differ from their defaults."""
        parts = [f"{self.in_channels}, {self.hidden_channels}, kernel_size={self.kernel_size}"]
        for name, option in list(inspect.signature(constructor).parameters.items())[4:]:
            value = has_bias if name == "bias" else self.__dict__.get(name, option.default)
            if value != option.default:
                parts.append(f"{name}={value!r}")
        return ", ".join(parts)


@torch.no_grad()
def _reset_bias(bias: Tensor) -> None:
    values = torch.tensor([0.0, 1.0, 0.0, 0.0], device=bias.device, dtype=bias.dtype)
    values = values.repeat_interleave(bias.shape[0] // 4)
    if hasattr(bias, "device_mesh"):  # Sharded by FSDP, where a write to a slice would be lost.
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, bias.device_mesh, bias.placements)  # type: ignore[attr-defined]
    bias.copy_(values)
