"""The interface and the checkpoints of ndrplz/ConvLSTM_pytorch, on the fused kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastconvlstm.functional.convlstm import State, conv_lstm, conv_lstm_cell
from fastconvlstm.ops.arguments import check_count, check_tensor, per_axis
from fastconvlstm.ops.rnn.cells import lstm

_GATE_ORDER = "ifog"


class ConvLSTMCell(nn.Module):
    """ndrplz's cell. Its weights are those of `conv`, a `Conv2d` over the input joined with h.

    Example:
        >>> cell = ConvLSTMCell(3, 16, (3, 3), bias=True)
        >>> h, c = cell(torch.randn(2, 3, 32, 32), cell.init_hidden(2, (32, 32)))
    """

    def __init__(
        self, input_dim: int, hidden_dim: int, kernel_size: int | Sequence[int], bias: bool = True
    ) -> None:
        super().__init__()
        check_count("input_dim", input_dim)
        check_count("hidden_dim", hidden_dim)
        height, width = per_axis("kernel_size", kernel_size, 2)
        self.input_dim = input_dim
        self.hidden_dim = hidden_dim
        self.kernel_size = (height, width)
        self.padding = (height // 2, width // 2)
        self.bias = bias
        self._conv_padding: Any = self.padding if height % 2 and width % 2 else "same"
        self.conv = nn.Conv2d(
            input_dim + hidden_dim,
            4 * hidden_dim,
            self.kernel_size,
            padding=self._conv_padding,
            bias=bias,
        )

    def forward(self, input_tensor: Tensor, cur_state: Any = None) -> State:
        """Gives the next (h, c), each (B, hidden_dim, H, W), from (B, input_dim, H, W)."""
        conv = self.conv
        if self._can_fuse(conv):
            return conv_lstm_cell(
                input_tensor,
                *self._weights(conv),
                cur_state,
                padding_mode=conv.padding_mode,
                gate_order=_GATE_ORDER,
            )
        if cur_state is None:
            zeros = input_tensor.new_zeros(
                len(input_tensor), self.hidden_dim, *input_tensor.shape[2:]
            )
            cur_state = zeros, zeros
        hidden, cell = cur_state
        i, f, o, g = conv(torch.cat([input_tensor, hidden], 1)).chunk(4, 1)
        return lstm.update((i, f, g, o), cell, None, torch.tanh, torch.sigmoid)

    def init_hidden(self, batch_size: int, image_size: Sequence[int]) -> State:
        """Gives a zero (h, c) for maps of `image_size`, (H, W)."""
        like: Any = next(self.parameters(), None)
        if like is None:  # A replica that DataParallel made lists no parameters.
            like = self.conv.weight
        shape = (batch_size, self.hidden_dim, *image_size)
        kind: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        return torch.zeros(shape, **kind), torch.zeros(shape, **kind)

    def _can_fuse(self, conv: Any) -> bool:
        """False once `conv` has to be called: pruning, for one, makes its weight in a hook."""
        return (
            _runs_as(conv, nn.Conv2d)
            and conv.padding == self._conv_padding
            and conv.kernel_size == self.kernel_size
            and conv.stride == conv.dilation == (1, 1)
            and conv.groups == 1
        )

    def _weights(self, conv: nn.Conv2d) -> tuple[Tensor, Tensor, Tensor | None]:
        weight_ih, weight_hh = conv.weight.split_with_sizes((self.input_dim, self.hidden_dim), 1)
        return weight_ih, weight_hh, conv.bias


class ConvLSTM(nn.Module):
    """ndrplz's stack of cells. `hidden_dim` and `kernel_size` may be lists, with one per layer.

    Example:
        >>> model = ConvLSTM(3, [16, 8], (3, 3), num_layers=2, batch_first=True)
        >>> outputs, states = model(torch.randn(2, 10, 3, 32, 32))
        >>> outputs[-1].shape
        torch.Size([2, 10, 8, 32, 32])
    """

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
            sequence, state = _run_sequence(cell, sequence, state)
            if not self.return_all_layers:
                outputs, states = [], []
            outputs.append(sequence)
            states.append(list(state))
        return outputs, states

    def _init_hidden(self, batch_size: int, image_size: Sequence[int]) -> list[State]:
        return [cell.init_hidden(batch_size, image_size) for cell in self.cell_list]


def _run_sequence(cell: Any, frames: Tensor, state: Any) -> tuple[Tensor, State]:
    if _runs_as(cell, ConvLSTMCell) and cell._can_fuse(cell.conv):
        weight_ih, weight_hh, bias = cell._weights(cell.conv)
        return conv_lstm(
            frames,
            weight_ih,
            weight_hh,
            bias,
            state,
            batch_first=True,
            padding_mode=cell.conv.padding_mode,
            gate_order=_GATE_ORDER,
        )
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


def _runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run `kind.forward` and nothing else."""
    return (
        type(module).forward is kind.forward
        and "forward" not in module.__dict__
        and not module._forward_pre_hooks
        and not module._forward_hooks
        and not module._backward_pre_hooks
        and not module._backward_hooks
    )
