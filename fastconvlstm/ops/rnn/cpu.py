"""The CPU back end: the fused kernels, or torch's convolution where that is the better one."""

import torch

from fastconvlstm.ops.conv.reference import FEW_CHANNELS
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn import cpu_fused
from fastconvlstm.ops.rnn.cpu_gates import CpuGates
from fastconvlstm.ops.rnn.problem import (
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.stepwise import Stepwise
from fastconvlstm.ops.rnn.stepwise import allocate_saved as allocate_stepwise
from fastconvlstm.ops.routes import Route, is_explaining, record

_stepwise = Stepwise(CpuGates())

# The fused kernels compute in float32. That is too coarse for float64, and no match for the
# matrix units that some CPUs have for bfloat16.
STEPWISE_DTYPES = {torch.float64}
if native and native.has_bfloat16_matrix_unit():
    STEPWISE_DTYPES.add(torch.bfloat16)


def allocate_saved(operands: Operands, options: Options) -> Saved:
    """Its sizes never depend on the machine, so bfloat16 has the fused kernels' on either route."""
    if options.dtype == torch.float64:
        return allocate_stepwise(operands, options)
    return cpu_fused.allocate_saved(operands, options)


def forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    if not _is_stepwise(operands, options):
        return cpu_fused.forward(operands, options, results, saved, cache)
    if saved is not None and options.dtype != torch.float64:
        saved.gates.zero_()  # It has room to spare, which should not hold stray memory.
    _record_stepwise(options, "forward")
    _stepwise.forward(
        operands, options, results, saved and _as_stepwise(operands, options, saved), cache
    )


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
) -> None:
    if not _is_stepwise(operands, options):
        return cpu_fused.backward(operands, options, saved, incoming, gradients, cache)
    _record_stepwise(options, "backward")
    _stepwise.backward(
        operands, options, _as_stepwise(operands, options, saved), incoming, gradients, cache
    )


def _is_stepwise(operands: Operands, options: Options) -> bool:
    if options.dtype not in STEPWISE_DTYPES:
        return False
    weight = operands.weight_ih
    if options.dtype == torch.float64 or weight is None:  # oneDNN has no float64.
        return True
    # In 16 bits, a vector holds twice the channels.
    is_narrow = weight.shape[1] < 2 * FEW_CHANNELS and max(weight.shape[2:]) == 1
    return not (is_narrow and max(options.stride, default=1) > 1)  # See `crashes_torch`.


def _record_stepwise(options: Options, pass_name: str) -> None:
    if is_explaining():
        algorithm = "torch's convolution, fused gates"
        record(Route(options.op_name(), pass_name, "cpu", algorithm, torch.get_num_threads()))


def _as_stepwise(operands: Operands, options: Options, saved: Saved) -> Saved:
    """Views the fused kernels' flat buffer as the stepwise passes' smaller ones."""
    if options.dtype == torch.float64:
        return saved
    on_meta = operands._replace(weight_hh=operands.weight_hh.to("meta"))
    views, start = [], 0
    for like in allocate_stepwise(on_meta, options):
        views.append(saved.gates[start:].view(like.dtype)[: like.numel()].view(like.shape))
        start += -(-like.nbytes // saved.gates.element_size())
    return Saved(*views)
