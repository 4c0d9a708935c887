"""Brings the layouts that users pass to the op's, (T, B, ...) with a mask, and back."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastconvlstm.ops.arguments import check_count, check_dtype, check_shape, check_tensor
from fastconvlstm.ops.direct import may_skip_dispatcher
from fastconvlstm.ops.rnn.cells import Cell
from fastconvlstm.ops.torch_internals import active_transform, is_exporting, unsafe_view

Lengths = Tensor | Sequence[int] | int

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MAP_AXES = ("length", "height, width", "depth, height, width")


class Batch(NamedTuple):
    """A call's sequence and states, with time first and a batch axis."""

    input: Tensor | None
    states: list[Tensor | None]
    mask: Tensor | None
    steps: int
    batched: bool  # Whether the user's tensors had a batch axis.


def _has_batch_axis(name: str, tensor: Tensor, map_axes: int, leading: tuple[str, ...]) -> bool:
    """Checks that `tensor` is (*leading, channels, *map), with or without its "batch" axis."""
    check_tensor(name, tensor)
    missing = len(leading) + 1 + map_axes - tensor.dim()
    if missing not in (0, 1):
        axes = ", ".join((*leading, "channels", _MAP_AXES[map_axes - 1]))
        raise ValueError(
            f"{name}: expected shape ({axes}), or the same without batch, got {tuple(tensor.shape)}"
        )
    return missing == 0


def _list_states(hx: Any, cell: Cell) -> Sequence[Any]:
    if len(cell.states) == 1:
        return (hx,)
    if hx is None:
        return (None,) * len(cell.states)
    if not isinstance(hx, (tuple, list)) or len(hx) != len(cell.states):
        names = ", ".join(f"{name}_0" for name in cell.states)
        got = f"{len(hx)} items" if isinstance(hx, (tuple, list)) else type(hx).__name__
        raise TypeError(f"hx: expected a pair of tensors ({names}), got {got}")
    return hx


def _unpack_states(
    hx: Any, cell: Cell, batched: bool | None, map_axes: int, stacked: int | None = None
) -> tuple[list[Tensor | None], bool]:
    """Gives the states with a batch axis, and whether the call is batched.

    `batched` is None if there is no input to tell. Layers stack `stacked` states on a first axis.
    """
    leading = ("batch",) if stacked is None else ("layers * directions", "batch")
    states = []
    for name, state in zip(cell.states, _list_states(hx, cell), strict=True):
        if state is not None:
            has_batch = _has_batch_axis(f"{name}_0", state, map_axes, leading)
            if batched is None:
                batched = has_batch
            if has_batch != batched or (stacked is not None and state.shape[0] != stacked):
                axes = [] if stacked is None else [f"layers * directions = {stacked}"]
                axes += ["batch"] * batched + ["hidden_channels", _MAP_AXES[map_axes - 1]]
                raise ValueError(
                    f"{name}_0: expected shape ({', '.join(axes)}) in "
                    f"{'a batched' if batched else 'an unbatched'} call, got {tuple(state.shape)}"
                )
            if not batched:
                state = state.unsqueeze(len(leading) - 1)
        states.append(state)
    if batched is None:
        raise ValueError("hx: expected a state to decode from, since input is None, got None")
    return states, batched


def to_batch(
    input: Tensor | None,
    hx: Any,
    lengths: Lengths | None,
    mask: Tensor | None,
    steps: int | None,
    batch_first: bool,
    cell: Cell,
    map_axes: int,
    stacked: int | None = None,
) -> Batch:
    batched = None
    if input is not None:
        leading = ("batch", "steps") if batch_first else ("steps", "batch")
        batched = _has_batch_axis("input", input, map_axes, leading)
    states, batched = _unpack_states(hx, cell, batched, map_axes, stacked)
    if input is not None:
        input = _to_time_first(input, batched, batch_first)
        if input.shape[0] == 0:
            raise ValueError("input: expected at least one step, got 0")
        if steps is not None and steps != input.shape[0]:
            raise ValueError(f"steps: expected None or the input's {input.shape[0]}, got {steps!r}")
        steps, batch_size, device = input.shape[0], input.shape[1], input.device
        if isinstance(steps, Tensor):  # As sizes are in a trace.
            steps = int(steps)
            warnings.warn(
                f"this trace will only run sequences of {steps} steps: for any length, use "
                "torch.export.export or torch.onnx.export(dynamo=True), with dynamic_shapes",
                torch.jit.TracerWarning,
                stacklevel=3,
            )
    else:
        if steps is None:
            raise ValueError("steps: expected a number of steps, since input is None, got None")
        check_count("steps", steps)
        state = next(state for state in states if state is not None)
        batch_size, device = state.shape[-2 - map_axes], state.device

    if mask is not None:
        if lengths is not None:
            raise ValueError("mask: expected None, since lengths is given, got both")
        check_tensor("mask", mask)
        check_dtype("mask", mask, (torch.bool,))
        shape = (batch_size, steps) if batch_first else (steps, batch_size)
        check_shape("mask", mask, shape if batched else (steps,), "the input's leading axes")
        mask = _send(_to_time_first(mask, batched, batch_first), device)
    elif lengths is not None:
        mask = _mask_from_lengths(lengths, steps, batch_size, device)
    return Batch(input, states, mask, steps, batched)


def to_step(
    input: Tensor | None, hx: Any, cell: Cell, map_axes: int
) -> tuple[Tensor | None, list[Tensor | None], bool]:
    """Gives a cell's input as a batched sequence of one step, and what `_unpack_states` does."""
    batched = None
    if input is not None:
        batched = _has_batch_axis("input", input, map_axes, ("batch",))
        input = input[None] if batched else input[None, None]
    return input, *_unpack_states(hx, cell, batched, map_axes)


def _to_time_first(sequence: Tensor, batched: bool, batch_first: bool) -> Tensor:
    if not batched:
        return sequence.unsqueeze(1)
    return sequence.transpose(0, 1) if batch_first else sequence


def from_time_first(sequence: Tensor, batched: bool, batch_first: bool) -> Tensor:
    if not batched:
        return disown(sequence.squeeze(1))
    return disown(sequence.transpose(0, 1)) if batch_first else sequence


def disown(view: Tensor) -> Tensor:
    """Stops counting a view of a temporary as a view, without a copy.

    A view cannot be detached in place, and FSDP loses its hooks if one is changed in place.
    """
    if torch.compiler.is_compiling() or active_transform():
        return view
    return unsafe_view(view, view.shape)


def join_channels(sequences: list[Tensor], batch_major: bool) -> Tensor:
    """Joins (T, B, C, ...) tensors, keeping the layout that `Options.batch_major` describes."""
    if len(sequences) == 1:
        return sequences[0]
    if not batch_major:
        return torch.cat(sequences, 2)
    return torch.cat([sequence.transpose(0, 1) for sequence in sequences], 2).transpose(0, 1)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU would otherwise wait for all the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def _mask_from_lengths(lengths: Any, steps: int, batch_size: int, device: torch.device) -> Tensor:
    if not isinstance(lengths, Tensor):
        try:
            is_empty = isinstance(lengths, (tuple, list)) and not lengths
            lengths = torch.tensor(lengths, dtype=torch.int64 if is_empty else None, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"lengths: expected a tensor or ints, got {lengths!r}") from error
    check_tensor("lengths", lengths)
    check_dtype("lengths", lengths, _INTEGER_DTYPES)
    if lengths.dim() == 0:
        lengths = lengths.unsqueeze(0)
    check_shape("lengths", lengths, (batch_size,), "batch")
    # Reading the values would stall a GPU, and is impossible while a graph is being captured.
    if lengths.is_cpu and may_skip_dispatcher((lengths,)) and not active_transform():
        for length in lengths.tolist():
            if not 0 <= length <= steps:
                raise ValueError(f"lengths: expected values from 0 to {steps}, got {length}")
    return torch.arange(steps, device=device).unsqueeze(1) < _send(lengths, device)


def pad_packed(packed: PackedSequence, map_axes: int) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Gives the frames, (T, B, ...), their mask, and the index that packs them again."""
    if is_exporting():
        raise TypeError(
            "input: expected padded frames, with lengths as a tensor, since a PackedSequence "
            "cannot be exported, got one"
        )
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    if data.dim() != map_axes + 2:
        raise ValueError(
            f"input: expected packed frames of shape (channels, {_MAP_AXES[map_axes - 1]}), "
            f"got {tuple(data.shape[1:])}"
        )
    is_real = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes.unsqueeze(1)
    steps, samples = _send(is_real.nonzero(), data.device).unbind(1)
    index = (steps, samples if sorted_indices is None else sorted_indices[samples])
    frames = data.new_zeros(*is_real.shape, *data.shape[1:]).index_put_(index, data)
    mask = _send(is_real, data.device)
    return frames, mask if unsorted_indices is None else mask[:, unsorted_indices], index
