"""The cell of ndrplz/ConvLSTM_pytorch, on the fused kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from fastconvlstm.functional.convlstm import State
from fastconvlstm.functional.layer import Settings
from fastconvlstm.functional.recurrent import Weights, run_step
from fastconvlstm.nn.conv import Conv2d, pads_as_stated
from fastconvlstm.nn.refusals import is_expanded, refuse_scripting
from fastconvlstm.ops.arguments import check_count, per_axis
from fastconvlstm.ops.conv.reference import PADDING_MODES
from fastconvlstm.ops.rnn.cells import LSTM, lstm
from fastconvlstm.ops.routes import Route, record, warn_slow
from fastconvlstm.ops.torch_internals import has_hooks

_GATE_ORDER = "ifog"
_CONVOLUTIONS = (nn.Conv2d._conv_forward, Conv2d._conv_forward)  # The second after `optimize`.
STEP_SETTINGS = {
    mode: Settings(LSTM.name, _GATE_ORDER, padding_mode=mode) for mode in PADDING_MODES
}
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def also_takes_input_size(constructor: _Constructor) -> _Constructor:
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

    @also_takes_input_size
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
            return run_step(*call, STEP_SETTINGS[conv.padding_mode])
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
            runs_as(conv, (nn.Conv2d.forward, Conv2d.forward))
            and type(conv)._conv_forward in _CONVOLUTIONS
            and pads_as_stated(conv)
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
        if isinstance(state, Tensor) and state.dim() == 5:  # h and c, stacked.
            state = state.unbind()
        if isinstance(state, (tuple, list)) and len(state) == 2:
            hidden, cell = _promote(state[0], dtype), _promote(state[1], dtype)
            state = hidden, _broadcast(cell, hidden)
        return _promote(input, dtype), (weight_ih, weight_hh, bias, None), state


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


def _broadcast(cell: Any, hidden: Any) -> Any:
    """The original only multiplies c, which may therefore be shared by samples or positions."""
    if not isinstance(cell, Tensor) or not isinstance(hidden, Tensor) or cell.shape == hidden.shape:
        return cell
    pairs = zip(reversed(cell.shape), reversed(hidden.shape), strict=False)
    fits = cell.dim() <= hidden.dim() and all(size in (1, full) for size, full in pairs)
    return cell.expand_as(hidden) if fits else cell


def runs_as(module: nn.Module, forwards: tuple[Any, ...]) -> bool:
    """Whether calling `module` would run one of `forwards` and nothing else."""
    return (
        type(module).forward in forwards
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )
