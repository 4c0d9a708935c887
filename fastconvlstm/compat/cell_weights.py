"""Rearranges the stored weights of one cell into those of one of our layers or cells."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.compat.sources import Source, StoredConvolution
from fastconvlstm.nn.recurrent import Recurrent
from fastconvlstm.ops.arguments import check_shape

# The keys of the weight and of its two singular vectors, in torch's two spectral normalisations.
_SPECTRAL_KEYS = (
    ("parametrizations.weight.original", *(f"parametrizations.weight.0._{v}" for v in "uv")),
    ("weight_orig", "weight_u", "weight_v"),
)


class StoredCell:
    """The entries of `saved` under `prefix`. Reading one removes it from `saved`."""

    def __init__(self, saved: dict[str, Any], prefix: str, source: Source, module: Any) -> None:
        self.saved, self.prefix, self.source, self.module = saved, prefix, source, module

    def convert(self, suffix: str) -> dict[str, Tensor]:
        """Gives the parameters of the module's layer and direction that `suffix` names."""
        source, module = self.source, self.module
        _check_options(source, module)
        for name in source.unused:
            self.saved.pop(self.prefix + name, None)
        weight_ih, _, bias, cell_parameter = parameters = module._weights(suffix)
        channels = {
            "x": 0 if weight_ih is None else weight_ih.shape[1],
            "h": module.hidden_channels,
        }

        # By operand, then by gate. A gate has a bias for each convolution that adds to it.
        weights: dict[str, dict[str, Tensor]] = {"x": {}, "h": {}}
        biases: dict[str, Any] = dict.fromkeys(source.gates, 0)
        own = self._take_peepholes()
        for convolution in source.convolutions:
            widths = [channels[operand] for operand in convolution.reads]
            weight, stored_bias = self._take_convolution(convolution, sum(widths))
            if stored_bias is not None and bias is None:
                key = self.prefix + (convolution.bias or convolution.name + ".bias")
                raise ValueError(f"bias: expected True, to hold {key!r}, got False")
            stored_bias = weight.new_zeros(len(weight)) if stored_bias is None else stored_bias
            count = len(convolution.gates)
            parts = zip(
                convolution.gates, weight.chunk(count), stored_bias.chunk(count), strict=True
            )
            for gate, rows, values in parts:
                if gate == "z" and not source.z_keeps_h:  # 1 - sigmoid(a) = sigmoid(-a)
                    rows, values = -rows, -values
                for operand, columns in zip(convolution.reads, rows.split(widths, 1), strict=True):
                    weights[operand][gate] = columns
                if source.reset_after and (gate, convolution.reads) == ("n", "h"):
                    own = values.clone()
                else:
                    biases[gate] = biases[gate] + values

        joined = [
            torch.cat([by_gate[gate] for gate in source.gates]).contiguous()
            for by_gate in (weights["x"], weights["h"], biases)
        ]
        if cell_parameter is not None:
            joined.append(joined[1].new_zeros(cell_parameter.shape) if own is None else own)
        named = zip(module._weight_names(suffix), parameters, joined, strict=False)
        return {name: value for name, parameter, value in named if parameter is not None}

    def _has(self, name: str) -> bool:
        return self.prefix + name in self.saved

    def _take(self, name: str, *shape: int) -> Tensor:
        key = self.prefix + name
        if key not in self.saved:
            near = [each for each in self.saved if each.startswith(self.prefix)] or list(self.saved)
            raise ValueError(
                f"state_dict: expected {key!r} from this source, got keys such as {near[:6]}"
            )
        value = self.saved.pop(key)
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
        check_shape(key, tensor, shape, f"to fit {self.module}")
        return tensor

    def _take_convolution(
        self, convolution: StoredConvolution, columns: int
    ) -> tuple[Tensor, Tensor | None]:
        name, kernel_size = convolution.name, self.module.kernel_size
        rows = len(convolution.gates) * self.module.hidden_channels
        bias_name = convolution.bias or name + ".bias"
        weight_name = name if self._has(name) or convolution.bias else name + ".weight"
        spectral = [keys for keys in _SPECTRAL_KEYS if self._has(f"{name}.{keys[1]}")]
        if self.source.channels_last:
            weight = self._take(weight_name, *kernel_size, columns, rows).movedim((-1, -2), (0, 1))
        elif spectral:
            original, left, right = (f"{name}.{key}" for key in spectral[0])
            weight = self._take(original, rows, columns, *kernel_size)
            matrix = weight.flatten(1)
            weight = weight / (self._take(left, rows) @ matrix @ self._take(right, matrix.shape[1]))
            warnings.warn(
                "spectral normalisation is folded into the converted weights, so further training "
                "will not apply it",
                stacklevel=4,
            )
        else:
            weight = self._take(weight_name, rows, columns, *kernel_size)
        return weight, self._take(bias_name, rows) if self._has(bias_name) else None

    def _take_peepholes(self) -> Tensor | None:
        present = [self.prefix + name for name in self.source.peepholes if self._has(name)]
        if not present:
            return None
        module, map_size = self.module, tuple(self.saved[present[0]].shape[2:])
        if module.peephole != map_size:
            raise ValueError(
                f"peephole: expected {map_size}, to hold {present[0]!r}, got {module.peephole}"
            )
        shape = (1, module.hidden_channels, *map_size)
        return torch.cat([self._take(name, *shape)[0] for name in self.source.peepholes])


def _check_options(source: Source, module: Recurrent) -> None:
    """Refuses a module that would compute something else with any weights."""
    needed = {
        "activation": source.activation or module.activation,
        "reset_after": source.reset_after,
    }
    for name, value in needed.items():
        if getattr(module, name, value) != value:
            raise ValueError(
                f"{name}: expected {value!r} for this source, got {getattr(module, name)!r}"
            )
    if source.z_keeps_h is False and "sigmoid" not in module.gate_activation:
        raise ValueError(
            "gate_activation: expected a sigmoid, since this source's z is our 1 - z, "
            f"got {module.gate_activation!r}"
        )
