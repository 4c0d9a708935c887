"""Registers the convolution."""

from fastconvlstm.ops.conv import passes
from fastconvlstm.ops.conv.checks import check_call
from fastconvlstm.ops.conv.problem import Gradients, Operands, Options, Results
from fastconvlstm.ops.conv.reference import convolve
from fastconvlstm.ops.deferral import Deferral
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.direct import needs_gradients
from fastconvlstm.ops.registration import Op
from fastconvlstm.ops.torch_internals import example_of, no_dispatch_modes
from fastconvlstm.ops.weight_cache import weight_slot

NO_GAIN = "torch is as fast at this size"


def why_no_gain(operands: Operands, options: Options, trains: bool) -> str | None:
    kernels = passes.load_kernels()
    if kernels is None:
        return "the C++ extension was not built"
    if options.is_forced or (operands.input.numel() and kernels.gains(operands, options, trains)):
        return None
    return NO_GAIN


def _declines(operands: Operands, options: Options) -> bool:
    """Chooses for a compiled graph by the sizes of its example, without tying it to those."""
    with no_dispatch_modes():
        examples = Operands._make(each if each is None else example_of(each) for each in operands)
        return why_no_gain(examples, options, needs_gradients(operands)) is not None


def _reference(operands: Operands, options: Options) -> Results:
    input, weight, bias = operands
    margins = list(zip(options.padding_before, options.padding_after, strict=True))
    geometry = margins, options.padding_mode, options.stride, options.dilation
    return Results(convolve(input, weight, *geometry, bias))


CONV = Op(
    Definition(
        name="conv",
        operands=Operands,
        options=Options,
        results=Results,
        gradients=Gradients,
        check=check_call,
        reference=_reference,
        allocate_results=passes.allocate_results,
        allocate_gradients=passes.allocate_gradients,
        forward=passes.forward,
        backward=passes.backward,
        # Most convolutions run once in a forward pass, and keeping theirs would only cost memory.
        find_slot=lambda operands: weight_slot(operands.weight, expects_reuse=False),
        deferral=Deferral(
            positions=lambda operands, options: (Operands._fields.index("weight"),),
            factor_shapes=lambda operands, options: (
                operands.input.shape,
                options.output_shape(operands),
            ),
            backward=passes.backward_to_factors,
            multiply=passes.fill_weight_gradient,
            expects_loop=False,
        ),
        route_name=lambda operands, options: options.op_name(),
        declines=_declines,
        reference_is_slow=False,
    )
)
