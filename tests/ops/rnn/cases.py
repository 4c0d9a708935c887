"""Seeded calls of the op, and their comparison with the reference in float64.

check_case(Case(kernel_size=(5, 5), peephole="channel"), "cpu")  # One chosen call.
check_case(random_case(seed), "cpu")  # Every option drawn from the seed.
check_case(random_case(seed, kernel_size=(3, 3)), "triton", "cuda")  # Some of them fixed.
check_against_reference(operands, options)  # Tensors of the test's own making.
"""

import dataclasses
import math
import random
from unittest import mock

import torch

from fastconvlstm.ops.conv.reference import PADDING_MODES
from fastconvlstm.ops.rnn import op, reference
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import (
    ACTIVATIONS,
    Gradients,
    Operands,
    Options,
    Results,
)

LAYOUTS = ("contiguous", "channels_last", "sliced", "transposed")
KINKS = {"relu": 0.0, "hard_sigmoid": 3.0, "hard_sigmoid_keras2": 2.5}  # In absolute value.
HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int = 0
    cell: str = "lstm"
    steps: int = 4
    batch: int = 2
    in_channels: int = 3
    hidden_channels: int = 5
    map_size: tuple[int, ...] = (6, 7)  # Of the states. The input's follows from the geometry.
    kernel_size: tuple[int, ...] = (3, 3)
    input: str | None = "frames"  # Or "convolved", or None to decode.
    bias: bool = True
    peephole: str | None = None  # Or "channel" or "position". Only an LSTM has one.
    bias_hn: bool = True  # Only "gru_reset_after" has one.
    h_0: bool = True
    c_0: bool = True
    mask: bool = False  # Masked frames hold NaN.
    dtype: torch.dtype = torch.float32
    autocast: bool = False  # The operands and c_n are float32, whatever `dtype` is.
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    gate_order: str | None = None  # None is the cell's own.
    padding_mode: str = "zeros"
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding_before: tuple[int, ...] = ()
    padding_after: tuple[int, ...] = ()
    reverse: bool = False
    return_sequences: bool = True
    batch_major: bool = False
    recompute: bool = False
    layout: str = "contiguous"  # Of the operands and of the incoming gradients.
    frozen: tuple[str, ...] = ()  # Operands that want no gradient.
    unused: tuple[str, ...] = ()  # Results that get no incoming gradient.


def random_case(seed, **fixed):
    """Draws every field of a Case that is not in `fixed`, so that they all fit together.

    `cell="lstm", stride=()` leaves out the GRUs and the input convolution's geometry.
    """
    draw = random.Random(seed)
    fields = {"seed": seed, **fixed}

    def choose(name, choices):
        return fields.setdefault(name, draw.choice(choices))

    def toss(name, probability):
        return fields.setdefault(name, draw.random() < probability)

    is_lstm = fixed.get("peephole") or "i" in (fixed.get("gate_order") or "")
    cell = CELLS[choose("cell", ("lstm",) if is_lstm else ("lstm", *CELLS))]
    axes = draw.choice((1, 2, 2, 2, 2, 2, 3))
    axes = len(fixed.get("kernel_size") or fixed.get("map_size") or range(axes))
    uneven = tuple(draw.randint(1, 3 if axes == 3 else 5) for _ in range(axes))
    usual = [(size,) * axes for size in ((1, 3) if axes == 3 else (1, 3, 3, 3, 5, 5, 7))]
    kernel_size = choose("kernel_size", [*usual, uneven, uneven])
    sizes = (1, 2, 3, 4, 5) if axes == 3 else (1, 2, 3, 4, 5, 6, 7, 8, 9, 13)
    map_size = fields.setdefault("map_size", tuple(draw.choices(sizes, k=axes)))
    wraps = all(size > kernel // 2 for size, kernel in zip(map_size, kernel_size, strict=True))
    choose("padding_mode", ("zeros",) * 4 + (PADDING_MODES if wraps else ("replicate",)))
    choose("steps", (1, 2, 3, 4, 5, 6, 9))
    choose("batch", (1, 2, 3))
    choose("in_channels", (1, 2, 3, 7, 8, 17))
    choose("hidden_channels", (1, 2, 3, 4, 5, 8, 9, 16, 19))
    has_input = choose("input", ("frames",) * 5 + ("convolved", None)) is not None
    has_c_0 = toss("c_0", 0.6 if has_input or fixed.get("h_0", True) else 1) and "c" in cell.states
    toss("h_0", 0.6 if has_input or has_c_0 else 1)
    toss("bias", 0.8)
    choose("peephole", (None, None, "channel", "position") if cell.name == "lstm" else (None,))
    toss("bias_hn", 0.8)
    # In 16 bits, rounding carries sums across the kinks, and gradients cannot be compared.
    is_half = fields.get("dtype") in HALF_DTYPES
    activations = tuple(name for name in ACTIVATIONS if not (is_half and name in KINKS))
    choose("activation", ("tanh",) * 4 + activations)
    choose("gate_activation", ("sigmoid",) * 6 + activations)
    choose("gate_order", (cell.gates, "".join(draw.sample(cell.gates, len(cell.gates)))))
    for name in ("mask", "reverse", "batch_major", "recompute"):
        toss(name, 0.3)
    has_output = toss("return_sequences", 0.75)
    choose("layout", ("contiguous", *LAYOUTS))
    choose("frozen", ((), (), tuple(draw.sample(Gradients._fields, draw.randint(1, 4)))))
    results = Results._fields[0 if has_output else 1 : 1 + len(cell.states)]
    choose("unused", ((), tuple(draw.sample(results, draw.randrange(len(results))))))
    if "stride" not in fixed and fields["input"] == "frames" and draw.random() < 0.3:
        fields |= _draw_geometry(draw, Case(**fields))
    return Case(**fields)


def _draw_geometry(draw, case):
    """Draws until the input that the geometry implies has a map that can be padded so."""
    names = ("stride", "dilation", "padding_before", "padding_after")
    while True:
        per_axis = []
        for kernel in case.kernel_size:
            dilation = draw.choice((1, 1, 2, 3))
            margins = draw.choices(range((kernel - 1) * dilation // 2 + 2), k=2)
            per_axis.append((draw.choice((1, 2, 2, 3)), dilation, *margins))
        geometry = dict(zip(names, zip(*per_axis, strict=True), strict=True))
        sizes = input_map_size(dataclasses.replace(case, **geometry))
        wraps = case.padding_mode in ("reflect", "circular")
        if all(size > wraps * max(each[2:]) for size, each in zip(sizes, per_axis, strict=True)):
            return geometry


def input_map_size(case):
    sizes = list(case.map_size)
    for axis, stride in enumerate(case.stride):
        reach = (case.kernel_size[axis] - 1) * case.dilation[axis] + 1
        unread = (case.seed + axis) % stride  # At the end of the padded map.
        padded = (sizes[axis] - 1) * stride + reach + unread
        sizes[axis] = padded - case.padding_before[axis] - case.padding_after[axis]
    return tuple(sizes)


def lay_out(tensor, layout, map_axes):
    """The same values with other strides."""
    if layout == "sliced":
        larger = tensor.new_zeros(*(size + 1 for size in tensor.shape[:-1]), 2 * tensor.shape[-1])
        return larger[(*(slice(1, None),) * (tensor.dim() - 1), slice(1, None, 2))].copy_(tensor)
    if layout == "channels_last" and tensor.dim() > map_axes:
        return tensor.movedim(-1 - map_axes, -1).contiguous().movedim(-1, -1 - map_axes)
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)
    return tensor


def make_call(case, backend="reference", device="cpu"):
    """The operands and options of a case. The operands that are not frozen require gradients."""
    stored_dtype = torch.float32 if case.autocast else case.dtype
    case = dataclasses.replace(case, gate_order=case.gate_order or CELLS[case.cell].gates)
    names = {field.name for field in dataclasses.fields(case)} & set(Options._fields)
    options = Options(
        backend, state_dtype=stored_dtype, **{name: getattr(case, name) for name in names}
    )
    # A sum within rounding of a kink has no one right gradient, so such draws are passed over.
    for attempt in range(20):
        operands = _draw_operands(case, torch.Generator().manual_seed(20 * case.seed + attempt))
        if _distance_to_kinks(operands, options) > 2e-5:
            break
    placed = []
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None:
            tensor = tensor.to(device, torch.bool if name == "mask" else stored_dtype)
            tensor = lay_out(tensor, case.layout, len(case.map_size)).detach()
            tensor.requires_grad_(name != "mask" and name not in case.frozen)
        placed.append(tensor)
    return Operands(*placed), options


def _draw_operands(case, generator):
    def normal(is_present, *shape, scale=1.0):
        return torch.randn(shape, generator=generator) * scale if is_present else None

    cell = CELLS[case.cell]
    gate_channels = len(cell.gates) * case.hidden_channels
    has_frames = case.input == "frames"
    fan_in = (case.in_channels + case.hidden_channels) * math.prod(case.kernel_size)
    # Unbounded gates multiply, and would overflow at the usual scale.
    gain = 0.3 if case.gate_activation in ("relu", "identity") else 1.0
    channels = case.in_channels if has_frames else gate_channels
    leading = (case.steps, case.batch)
    input = normal(
        case.input, *leading, channels, *input_map_size(case), scale=1 if has_frames else gain
    )
    mask = torch.rand(leading, generator=generator) < 0.65 if case.mask else None
    if input is not None and mask is not None:
        input[~mask] = torch.nan
    state_shape = (case.batch, case.hidden_channels, *case.map_size)
    parameter_shape = (
        cell.parameter.width * case.hidden_channels if cell.parameter else 0,
        *(case.map_size if case.peephole == "position" else ()),
    )
    has_parameter = cell.parameter and getattr(case, cell.parameter.name)
    scale = gain / fan_in**0.5
    return Operands(
        input,
        normal(has_frames, gate_channels, case.in_channels, *case.kernel_size, scale=scale),
        normal(True, gate_channels, case.hidden_channels, *case.kernel_size, scale=scale),
        normal(case.bias, gate_channels, scale=0.5 * gain),
        normal(has_parameter, *parameter_shape, scale=0.3 * gain),
        normal(case.h_0, *state_shape, scale=0.5),
        normal(case.c_0 and "c" in cell.states, *state_shape),
        mask,
    )


def _distance_to_kinks(operands, options):
    distances = [math.inf]

    def watching(name, function):
        def watched(values):
            distance = (values.abs() - KINKS[name]).abs()
            distances.append(distance.masked_fill(distance == 0, math.inf).min().item())
            return function(values)

        return watched

    functions = reference.ACTIVATION_FUNCTIONS
    kinked = {options.activation, options.gate_activation} & set(KINKS)
    if kinked and math.prod(operands.state_shape(options)) > 0:
        with mock.patch.dict(functions, {name: watching(name, functions[name]) for name in kinked}):
            reference.conv_rnn(operands, options._replace(dtype=torch.float32))
    return min(distances)


def check_case(case, backend, device="cpu"):
    operands, options = make_call(case, backend, device)
    try:
        check_against_reference(operands, options, case.unused, case.layout)
    except AssertionError as error:
        raise AssertionError(f"{error}\nin {case}") from error


def check_against_reference(operands, options, unused=(), layout="contiguous"):
    """Compares the results, with and without autograd, and every wanted gradient."""
    before = [None if tensor is None else tensor.detach().clone() for tensor in operands]
    generator = torch.Generator().manual_seed(1)
    shape, device = operands.state_shape(options), operands.weight_hh.device
    incoming = {}
    for name in Results._fields[: 1 + len(CELLS[options.cell].states)]:
        if name not in unused and (name != "output" or options.return_sequences):
            leading = (options.steps,) if name == "output" else ()
            values = torch.randn(*leading, *shape, generator=generator).to(device, options.dtype)
            incoming[name] = lay_out(values, layout, len(shape) - 2)

    exact_operands = Operands(
        *(
            tensor.detach().double().requires_grad_(tensor.requires_grad)
            if tensor is not None and tensor.is_floating_point()
            else tensor
            for tensor in operands
        )
    )
    plain_options = options._replace(backend="reference")
    exact_options = plain_options._replace(dtype=torch.float64, state_dtype=torch.float64)
    exact = evaluate(exact_operands, exact_options, incoming)
    plain = evaluate(operands, plain_options, incoming)
    with torch.no_grad():
        inferred = evaluate(operands, options, {})
    trained = evaluate(operands, options, incoming)

    assert trained.keys() == exact.keys()
    for mode, found in (("inference", inferred), ("training", trained)):
        for name, tensor in found.items():
            assert tensor.dtype == plain[name].dtype, f"{name} in {mode}"
            assert_accurate(f"{name} in {mode}", tensor, exact[name], plain[name], options.dtype)
        if options.return_sequences:
            output = found["output"].transpose(0, int(options.batch_major))
            may_be_channels_last = options.backend == "triton" and layout == "channels_last"
            assert output.is_contiguous() or (
                may_be_channels_last and output.movedim(2, -1).is_contiguous()
            )
    torch.testing.assert_close(list(operands), before, rtol=0, atol=0, equal_nan=True)


def evaluate(operands, options, incoming):
    """The results by name, and as "grad_" + name the gradients that `incoming` leads to."""
    results = op.conv_rnn(operands, options)._asdict()
    found = {name: result.detach() for name, result in results.items() if result is not None}
    wanted = {
        f"grad_{name}": tensor
        for name, tensor in operands._asdict().items()
        if tensor is not None and tensor.requires_grad
    }
    if incoming and wanted:
        used = [name for name in incoming if results[name].requires_grad]
        gradients = torch.autograd.grad(
            [results[name] for name in used],
            list(wanted.values()),
            [incoming[name].to(results[name].dtype) for name in used],
            materialize_grads=True,
        )
        found.update(zip(wanted, gradients, strict=True))
    return found


def assert_accurate(name, got, exact, plain, dtype):
    """Holds `got` to the documented accuracy. `plain` is plain PyTorch's result in `dtype`."""
    assert got.shape == exact.shape, name
    if exact.numel() == 0:
        return
    error, plain_error = got.double() - exact, plain.double() - exact
    if dtype in HALF_DTYPES:
        # On a tensor of a few values, plain PyTorch can beat one unit of rounding by luck.
        relative, times_plain = torch.finfo(dtype).eps, 2
    else:
        relative, times_plain = (5e-5 if dtype == torch.float32 else 1e-12), 4
    size = exact.norm().item()
    allowed = max(relative * size, times_plain * plain_error.norm().item())
    assert error.norm().item() <= allowed, f"{name}: an error of {error.norm():.3g} in {size:.3g}"
    if dtype == torch.float32 and name.startswith(("output", "h_n")):
        allowed = max(2e-4, 4 * plain_error.abs().max().item())
        assert error.abs().max().item() <= allowed, (
            f"{name}: a value off by {error.abs().max():.3g}"
        )
