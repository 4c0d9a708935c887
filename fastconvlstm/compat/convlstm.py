"""The interface and the checkpoints of ndrplz/ConvLSTM_pytorch, on the fused kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from fastconvlstm.functional.convlstm import State
from fastconvlstm.functional.layer import Settings
from fastconvlstm.functional.recurrent import Weights, run_sequence, run_step
from fastconvlstm.nn.conv import Conv2d
from fastconvlstm.nn.refusals import is_expanded, refuse_scripting
from fastconvlstm.ops.arguments import check_count, check_tensor, per_axis
from fastconvlstm.ops.conv.reference import PADDING_MODES
from fastconvlstm.ops.rnn.cells import LSTM, lstm
from fastconvlstm.ops.routes import Route, record, warn_slow
from fastconvlstm.ops.torch_internals import has_hooks

_GATE_ORDER = "ifog"
_CONV_FORWARDS = (nn.Conv2d.forward, Conv2d.forward)  # The second after `optimize`.
_STEP_SETTINGS = {
    mode: Settings(LSTM.name, _GATE_ORDER, padding_mode=mode) for mode in PADDING_MODES
}
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def _also_takes_input_size(constructor: _Constructor) -> _Constructor:
    """Adds the older signature, which starts with `input_size=(height, width)`."""

    @functools.wraps(constructor)
    def construct(self: nn.Module, *args: Any, input_size: Any = None, **kwargs: Any) -> None:
        if input_size is None and args and isinstance(args[0], Sequence):
            input_size, args = args[0], args[1:]
        constructor(self, *args, **kwargs)
        if input_size is not None:
            height, width = per_axis("input_size", input_size, 2)
            for module in (self, *getattr(self, "cell_list", ())):
                module.__dict__.update(height=height, width=width)

    return cast(_Constructor, construct)


class ConvLSTMCell(nn.Module):
    """ndrplz's cell. Its weights are those of `conv`, a `Conv2d` over the input joined with h.

    As in the original's older versions, `input_size=(height, width)` may come first.

    Example:
        >>> cell = ConvLSTMCell(3, 16, (3, 3), bias=True)
        >>> h, c = cell(torch.randn(2, 3, 32, 32), cell.init_hidden(2, (32, 32)))
    """

    @_also_takes_input_size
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
        conv: Any = self._modules["conv"]
        if (call := self._fuse(conv, input_tensor, cur_state)) is not None:
            return run_step(*call, _STEP_SETTINGS[conv.padding_mode])
        cause = "a compat cell's conv has hooks or was changed, so it is called at each step"
        record(Route("conv_lstm", "forward", "torch", "plain PyTorch", fallback=cause))
        warn_slow("conv_lstm", cause)
        if cur_state is None:
            cur_state = self.init_hidden(input_tensor.shape[0], input_tensor.shape[2:])
        hidden, cell = cur_state
        i, f, o, g = conv(torch.cat([input_tensor, hidden], 1)).chunk(4, 1)
        return lstm.update((i, f, g, o), cell, None, torch.tanh, torch.sigmoid)

    __prepare_scriptable__ = refuse_scripting

    def init_hidden(self, batch_size: int, image_size: Sequence[int] | None = None) -> State:
        """Gives a zero (h, c) for maps of `image_size`, (H, W), or else of `input_size`."""
        if image_size is None:
            if "height" not in self.__dict__:
                raise TypeError(
                    "image_size: expected (H, W), since there is no input_size, got None"
                )
            image_size = self.__dict__["height"], self.__dict__["width"]
        like: Any = next(self.parameters(), None)
        if like is None:  # A replica that DataParallel made lists no parameters.
            like = self.conv.weight
        shape = (batch_size, self.hidden_dim, *image_size)
        kind: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        return torch.zeros(shape, **kind), torch.zeros(shape, **kind)

    def _fuse(self, conv: Any, input: Any, state: Any) -> tuple[Any, Weights, Any] | None:
        """Gives the input, weights and state for the kernels, or None if `conv` has to be called.

        Pruning, for one, makes the weight in a hook.
        """
        if not (
            _runs_as(conv, _CONV_FORWARDS)
            and conv.padding == self._conv_padding
            and conv.kernel_size == self.kernel_size
            and conv.stride == conv.dilation == (1, 1)
            and conv.groups == 1
        ):
            return None
        found = conv._parameters  # A module's attributes are slow. A parametrised one is not here.
        if "weight" in found and "bias" in found:
            weight, bias = found["weight"], found["bias"]
        else:
            weight, bias = conv.weight, conv.bias
        if is_expanded(weight):
            return None
        weight_ih, weight_hh = weight.split_with_sizes((self.input_dim, self.hidden_dim), 1)
        dtype = weight.dtype
        if isinstance(state, (tuple, list)):
            state = [_promote(each, dtype) for each in state]
        return _promote(input, dtype), (weight_ih, weight_hh, bias, None), state


class ConvLSTM(nn.Module):
    """ndrplz's stack of cells. `hidden_dim` and `kernel_size` may be lists, with one per layer.

    As in the original's older versions, `input_size=(height, width)` may come first.

    Example:
        >>> model = ConvLSTM(3, [16, 8], (3, 3), num_layers=2, batch_first=True)
        >>> outputs, states = model(torch.randn(2, 10, 3, 32, 32))
        >>> outputs[-1].shape
        torch.Size([2, 10, 8, 32, 32])
    """

    @_also_takes_input_size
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
    if _runs_as(cell, (ConvLSTMCell.forward,)) and (call := cell._fuse(cell.conv, frames, state)):
        settings = _STEP_SETTINGS[cell.conv.padding_mode]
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


def _promote(value: Any, dtype: torch.dtype) -> Any:
    """The original joins x with h, which promotes bytes, ints and halves to the weight's dtype."""
    if not isinstance(value, Tensor) or value.dtype is dtype:
        return value
    if (
        value.is_floating_point()
        and not value.is_meta
        and torch.is_autocast_enabled(value.device.type)
    ):
        return value
    is_narrower = torch.promote_types(value.dtype, dtype) == dtype
    return value.to(dtype) if is_narrower else value


def _per_layer(name: str, value: Any, num_layers: int) -> list[Any]:
    if not isinstance(value, list):
        return [value] * num_layers
    if len(value) != num_layers:
        raise ValueError(f"{name}: expected a list with one per layer ({num_layers}), got {value}")
    return value


def _runs_as(module: nn.Module, forwards: tuple[Any, ...]) -> bool:
    """Whether calling `module` would run one of `forwards` and nothing else."""
    return (
        type(module).forward in forwards
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )
