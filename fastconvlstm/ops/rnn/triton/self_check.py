"""The small problem on which a new configuration of the kernels is compared with the reference.

It has the call's channels, options, dtypes and routes, but few steps and a small map.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastconvlstm.ops.gpu import first_use
from fastconvlstm.ops.rnn import passes, reference
from fastconvlstm.ops.rnn.problem import Gradients, Operands, ResultGradients, Results
from fastconvlstm.ops.rnn.stepwise import allocate_saved
from fastconvlstm.ops.rnn.triton.call import Call

BATCH = 2
MAP_EDGES = {1: 72, 2: 8, 3: 4}  # By the number of axes; enough rows for a whole tile.
FEWEST_VALUES = 16  # Fewer may be near zero by chance, which makes a relative error meaningless.
_SMOOTH = frozenset(("sigmoid", "tanh", "identity"))

Dtypes = tuple[torch.dtype | None, ...]


def check_forward(call: Call, is_training: bool) -> None:
    if call.operands.weight_hh.device.type == first_use.CHECKED_DEVICE:
        _check(call, is_training, None, None)


def check_backward(call: Call, incoming: ResultGradients, gradients: Gradients) -> None:
    if call.operands.weight_hh.device.type == first_use.CHECKED_DEVICE:
        _check(call, True, _dtypes(incoming), _dtypes(gradients))


def _dtypes(tensors: Sequence[Tensor | None]) -> Dtypes:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def _check(call: Call, is_training: bool, incoming: Dtypes | None, wanted: Dtypes | None) -> None:
    operands, options, layer = call[:3]
    configuration = (
        *(layer, call.choose_route(backward=incoming is not None), options.state_dtype),
        *(options.steps > 1, options.return_sequences, passes.is_channels_last(operands, options)),
        *(_dtypes(operands), is_training, incoming, wanted),
    )
    # A wrong kernel is far off. A right one is within a few roundings of its factors, and cuDNN may
    # use TF32 or Winograd's method. But rounding across a kink changes a whole term of a gradient.
    tolerance = 8 * max(torch.finfo(options.dtype).eps, 2**-10)
    if incoming is not None and not _SMOOTH.issuperset((layer.activation, layer.gate_activation)):
        tolerance = 0.5
    first_use.check_once(
        configuration,
        operands.weight_hh.device,
        lambda: compare(call, is_training, incoming, wanted),
        tolerance,
    )


def compare(
    call: Call, is_training: bool, incoming: Dtypes | None, wanted: Dtypes | None
) -> dict[str, tuple[Tensor, Tensor]]:
    """The kernels' and the reference's results, and the wanted gradients, by name."""
    generator = torch.Generator().manual_seed(0)
    call = _shrink(call, generator)
    operands, options = call.operands, call.options
    results = passes.allocate_results(operands, options)
    saved = allocate_saved(operands, options) if is_training else None
    call.forward(results, saved, None)

    wide = options.accumulator_dtype()
    exact = Operands._make(_on_cpu(tensor, wide) for tensor in operands)
    with torch.set_grad_enabled(incoming is not None):
        expected = reference.conv_rnn(exact, options._replace(dtype=wide, state_dtype=wide))
    pairs = dict(zip(Results._fields, zip(results, expected, strict=True), strict=True))

    if saved is not None and incoming is not None and wanted is not None:
        given = [
            None
            if dtype is None or result is None
            else _draw(generator, result.shape, result).to(dtype)
            for result, dtype in zip(results, incoming, strict=True)
        ]
        is_wanted = [dtype is not None for dtype in wanted]
        gradients = passes.allocate_gradients(operands, options, is_wanted)
        call.backward(saved, ResultGradients(*given), gradients, None)
        used = [
            (a, b) for a, b in zip(expected, given, strict=True) if a is not None and b is not None
        ]
        torch.autograd.backward([a for a, _ in used], [b.to("cpu", wide) for _, b in used])
        for name, found, source in zip(Gradients._fields, gradients, exact, strict=False):
            pairs[f"gradient of {name}"] = (found, None if source is None else source.grad)
    return {
        name: (found, expected)
        for name, (found, expected) in pairs.items()
        if found is not None and expected is not None and found.numel() >= FEWEST_VALUES
    }


def _on_cpu(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return None if tensor is None else tensor.cpu()
    return tensor.to("cpu", dtype, copy=True).requires_grad_()


def _draw(
    generator: torch.Generator, shape: Sequence[int], like: Tensor, scale: float = 1
) -> Tensor:
    values = torch.randn(shape, generator=generator, device="cpu") * scale
    return values.to(like.device, like.dtype)


def _shrink(call: Call, generator: torch.Generator) -> Call:
    """A geometry is left out, since only torch's convolution meets it."""
    real, steps = call.operands, min(call.options.steps, 2)
    kernel_size, (_, channels, *real_map) = call.layer.kernel_size, real.state_shape(call.options)
    is_ragged = math.prod(real_map) % 8 > 0  # The copies have kernels of their own for such maps.
    map_size = [max(MAP_EDGES[len(kernel_size)], size) + is_ragged for size in kernel_size]
    in_channels = 0 if real.input is None else real.input.shape[2]
    weight_scale = ((in_channels + channels) * call.layer.taps) ** -0.5

    def draw(name: str, like: Tensor) -> Tensor:
        if name == "mask":
            return torch.tensor([[True, False], [True, True]][-steps:], device=like.device)
        if name.startswith("weight"):
            return _draw(generator, like.shape, like, weight_scale)
        if name == "input" and passes.is_channels_last(real, call.options):
            return _draw(generator, (steps, BATCH, *map_size, in_channels), like).movedim(-1, 2)
        leading = {"input": (steps, BATCH), "h_0": (BATCH,), "c_0": (BATCH,)}.get(name, ())
        shape = (*leading, like.shape[len(leading)], *(map_size if like.dim() > 1 else ()))
        return _draw(generator, shape, like, 0.5)

    operands = [None if like is None else draw(name, like) for name, like in real._asdict().items()]
    options = call.options._replace(
        steps=steps, stride=(), dilation=(), padding_before=(), padding_after=(), recompute=False
    )
    return call._replace(operands=Operands._make(operands), options=options)
