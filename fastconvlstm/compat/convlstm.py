"""The interface and the checkpoints of ndrplz/ConvLSTM_pytorch, on the fused kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastconvlstm.compat.convlstm_cell import (
    STEP_SETTINGS,
    ConvLSTMCell,
    also_takes_input_size,
    runs_as,
)
from fastconvlstm.functional.convlstm import State
from fastconvlstm.functional.recurrent import run_sequence
from fastconvlstm.nn.refusals import refuse_scripting
from fastconvlstm.ops.arguments import check_count, check_tensor


class ConvLSTM(nn.Module):
    """ndrplz's stack of cells. `hidden_dim` and `kernel_size` may be lists, with one per layer.

    As in the original's older versions, `input_size=(height, width)` may come first.

    Example:
        >>> model = ConvLSTM(3, [16, 8], (3, 3), num_layers=2, batch_first=True)
        >>> outputs, states = model(torch.randn(2, 10, 3, 32, 32))
        >>> outputs[-1].shape
        torch.Size([2, 10, 8, 32, 32])
    """

    @also_takes_input_size
    def __init__(
        self,
        input_dim: int,
        hidden_dim: int | Sequence[int],
        kernel_size: int | Sequence[int] | list[tuple[int, int]],
        num_layers: int,
        batch_first: bool = False,
        bias: bool = True,
        return_all_layers: bool = False,
    ) -> None:
        super().__init__()
        check_count("num_layers", num_layers)
        hidden_dim = list(hidden_dim) if isinstance(hidden_dim, tuple) else hidden_dim
        self.input_dim = input_dim
        self.hidden_dim = _per_layer("hidden_dim", hidden_dim, num_layers)
        self.kernel_size = _per_layer("kernel_size", kernel_size, num_layers)
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.bias = bias
        self.return_all_layers = return_all_layers
        sizes = zip([input_dim, *self.hidden_dim], self.hidden_dim, self.kernel_size, strict=False)
        self.cell_list: Any = nn.ModuleList(ConvLSTMCell(*each, bias) for each in sizes)

    def forward(
        self, input_tensor: Tensor, hidden_state: Sequence[Any] | None = None
    ) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Gives a list of outputs and a list of [h, c]: of every layer, or only of the last.

        Args:
            input_tensor: (T, B, input_dim, H, W), or (B, T, ...) if `batch_first`. The outputs are
                (B, T, hidden_dim, H, W) either way.
            hidden_state: An (h, c) for each layer. None is zero.
        """
        check_tensor("input_tensor", input_tensor)
        if input_tensor.dim() != 5:
            leading = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"input_tensor: expected shape ({leading}, channels, height, width), "
                f"got {tuple(input_tensor.shape)}"
            )
        if hidden_state is None:
            hidden_state = [None] * self.num_layers
        is_list = isinstance(hidden_state, (tuple, list))
        if not is_list or any(isinstance(state, Tensor) for state in hidden_state):
            got = "a list of tensors" if is_list else type(hidden_state).__name__
            raise TypeError(f"hidden_state: expected a list of (h, c), one per layer, got {got}")
        if len(hidden_state) != self.num_layers:
            raise ValueError(
                f"hidden_state: expected an (h, c) for each of {self.num_layers} layers "
                f"(return_all_layers=True gives them), got {len(hidden_state)}"
            )
        sequence = input_tensor if self.batch_first else input_tensor.transpose(0, 1)
        outputs: list[Tensor] = []
        states: list[list[Tensor]] = []
        for cell, state in zip(self.cell_list, hidden_state, strict=True):
            sequence, state = _run_cell(cell, sequence, state)
            if not self.return_all_layers:
                outputs, states = [], []
            outputs.append(sequence)
            states.append(list(state))
        return outputs, states

    __prepare_scriptable__ = refuse_scripting

    def _init_hidden(self, batch_size: int, image_size: Sequence[int] | None = None) -> list[State]:
        return [cell.init_hidden(batch_size, image_size) for cell in self.cell_list]


def _run_cell(cell: Any, frames: Tensor, state: Any) -> tuple[Tensor, State]:
    if runs_as(cell, (ConvLSTMCell.forward,)) and (call := cell._fuse(cell.conv, frames, state)):
        settings = STEP_SETTINGS[cell.conv.padding_mode]
        input, weights, hx = call
        settings = settings._replace(return_sequences=True, batch_major=True)
        return run_sequence(input, weights, hx, settings)
    if state is None:
        state = cell.init_hidden(len(frames), frames.shape[3:])
    outputs = []
    for frame in frames.unbind(1):
        state = cell(input_tensor=frame, cur_state=state)
        outputs.append(state[0])
    return torch.stack(outputs, 1), state


def _per_layer(name: str, value: Any, num_layers: int) -> list[Any]:
    if not isinstance(value, list):
        return [value] * num_layers
    if len(value) != num_layers:
        raise ValueError(f"{name}: expected a list with one per layer ({num_layers}), got {value}")
    return value
