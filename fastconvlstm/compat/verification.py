"""Compares a converted layer or cell with the cell that it replaces."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastconvlstm.functional.recurrent import to_hx
from fastconvlstm.nn.recurrent import Recurrent
from fastconvlstm.nn.recurrent_stack import RecurrentStack
from fastconvlstm.nn.recurrent_step import RecurrentStep
from fastconvlstm.ops.arguments import check_shape

# Well above rounding, also in TF32, and well below what two swapped gates cause.
_TOLERANCE = 2e-3


@torch.no_grad()
def check_conversion(
    converted: nn.Module,
    original: Any,
    *,
    call: Callable[[Any, Tensor, Any], Any] | None = None,
    map_size: Sequence[int] | None = None,
) -> float:
    """Raises `ValueError` unless both modules take the same step from a random input and state.

    Args:
        converted: One of our recurrent cells, or a layer with one direction.
        original: The cell that it replaces. For a stack of layers, a list with one for each.
        call: `call(cell, x, state)` gives an original cell's next state: h, or (h, c). By default
            that is `cell(x, state)`. If a GRU returns several tensors, the last one is its state.
        map_size: Of the input. By default, that of the peepholes, or else 16 on each axis.

    Returns:
        The largest error of a state, relative to its norm.

    Example:
        >>> original = fastconvlstm.compat.ConvLSTMCell(3, 8, 3)
        >>> cell = fastconvlstm.ConvLSTMCell(3, 8)
        >>> saved = fastconvlstm.compat.convert_state_dict(original.state_dict(), cell, "ndrplz")
        >>> _ = cell.load_state_dict(saved)
        >>> check_conversion(cell, original) < 1e-5
        True
    """
    if not isinstance(converted, Recurrent) or getattr(converted, "bidirectional", False):
        raise TypeError(
            f"converted: expected one of our cells, or a layer with one direction, got {converted}"
        )
    cells = list(original) if isinstance(original, (list, tuple, nn.ModuleList)) else [original]
    if len(cells) != len(converted._suffixes):
        raise ValueError(
            f"original: expected a cell for each of {len(converted._suffixes)} layers, "
            f"got {len(cells)}"
        )
    if map_size is None:
        peephole = getattr(converted, "peephole", False)
        map_size = peephole if isinstance(peephole, tuple) else (16,) * converted.map_axes
    generator, like = (
        torch.Generator().manual_seed(0),
        converted._weights(converted._suffixes[0])[1],
    )

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(like)

    names, frame = converted._cell().states, draw(2, converted.in_channels, *map_size)
    with _evaluating([converted, *cells]):
        if converted.in_channels:  # A stride, for one, gives the states another map.
            map_size = _step(converted, frame, None)[0].shape[3:]
        starts = [draw(len(cells), 2, converted.hidden_channels, *map_size) for _ in names]
        found, largest = _step(converted, frame, starts), 0.0
        for layer, cell in enumerate(cells):
            state = to_hx([start[layer].clone() for start in starts])
            state = call(cell, frame, state) if call else cell(frame, state)
            expected = [state] if isinstance(state, Tensor) else state[-len(names) :]
            for name, ours, theirs in zip(names, found, expected, strict=True):
                check_shape("original", theirs, tuple(ours[layer].shape), f"that of {name}")
                error = ((ours[layer] - theirs).double().norm() / theirs.double().norm()).item()
                if not error <= max(_TOLERANCE, 4 * torch.finfo(like.dtype).eps):
                    raise ValueError(
                        f"converted: expected the original's {name} in layer {layer}, got one that "
                        f"is off by {error:.1%}. Check the source's gate order, the order of x and "
                        "h, a GRU's z_keeps_h and reset_after, and the activations"
                    )
                largest = max(largest, error)
            frame = expected[0]
    return largest


def _step(module: Any, frame: Tensor, starts: list[Tensor] | None) -> list[Tensor]:
    """The states, in and out, have a first axis for the layers, also for a cell.

    A subclass may only adapt the arguments to its model, so its own `forward` is passed over.
    """
    input = frame if module.in_channels else None
    if isinstance(module, RecurrentStep):
        ends = RecurrentStep.forward(
            module, input, starts and to_hx([start[0] for start in starts])
        )
        return [end[None] for end in ([ends] if isinstance(ends, Tensor) else ends)]
    frames = None if input is None else input.unsqueeze(int(bool(module.batch_first)))
    _, ends = RecurrentStack.forward(module, frames, starts and to_hx(starts), steps=1)
    return [ends] if isinstance(ends, Tensor) else list(ends)


@contextlib.contextmanager
def _evaluating(modules: Iterable[object]) -> Iterator[None]:
    """Turns off dropout, and keeps spectral norms and the like from changing their buffers."""
    roots = [each for each in modules if isinstance(each, nn.Module)]
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
