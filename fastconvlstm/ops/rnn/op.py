"""Registers the passes as torch ops, with their fake and autograd rules.

An op cannot return None, so an absent result is an empty tensor.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_dtype, check_shape, check_tensor
from fastconvlstm.ops.backends import check_backend_device, may_skip_dispatcher, needs_plain_torch
from fastconvlstm.ops.rnn import passes, reference
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.checks import check_call
from fastconvlstm.ops.rnn.problem import (
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.route import choose_route

_CALL_SCHEMA = (
    "Tensor? input, Tensor? weight_ih, Tensor weight_hh, Tensor? bias, Tensor? cell_parameter, "
    "Tensor? h_0, Tensor? c_0, Tensor? mask, str backend, SymInt steps, ScalarType dtype, "
    "ScalarType state_dtype, str cell, str activation, str gate_activation, str gate_order, "
    "str padding_mode, int[] stride, int[] dilation, SymInt[] padding_before, "
    "SymInt[] padding_after, bool reverse, bool return_sequences, bool batch_major, bool recompute"
)
_OPERANDS_END = len(Operands._fields)
_SAVED_END = _OPERANDS_END + len(Saved._fields)
_OPTIONS_END = _OPERANDS_END + len(Options._fields)

_library = torch.library.Library("fastconvlstm", "FRAGMENT")
_library.define(
    f"conv_rnn({_CALL_SCHEMA}, bool save) -> (Tensor output, Tensor h_n, Tensor c_n, "
    "Tensor gates, Tensor cells, Tensor hiddens)",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.define(
    f"conv_rnn_backward({_CALL_SCHEMA}, Tensor gates, Tensor cells, Tensor hiddens, "
    "Tensor? grad_output, Tensor? grad_h_n, Tensor? grad_c_n, bool[] wanted) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
_forward_op = torch.ops.fastconvlstm.conv_rnn.default
_backward_op = torch.ops.fastconvlstm.conv_rnn_backward.default


def conv_rnn(operands: Operands, options: Options) -> Results:
    """Checks the call and runs it, differentiably, on the back end that the options name."""
    check_call(operands, options)  # The dispatcher's own complaints are harder to read.
    options = choose_route(options)
    if options.backend == "reference" or may_skip_dispatcher(operands):
        return run_directly(operands, options)
    output, h_n, c_n, *_ = _forward_op(*operands, *options, needs_gradients(operands))
    has_c = "c" in CELLS[options.cell].states
    return Results(output if options.return_sequences else None, h_n, c_n if has_c else None)


def run_directly(operands: Operands, options: Options) -> Results:
    """Runs a call that has been checked and routed, and that may skip the dispatcher."""
    if options.backend == "reference":
        return reference.conv_rnn(operands, options)
    if needs_gradients(operands):
        return Results(*_Direct.apply(*operands, options))
    return passes.forward(operands, options, None)


def needs_gradients(tensors: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


class _Direct(torch.autograd.Function):
    """The op without the dispatcher, whose many arguments cost more than a small step does."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        operands, options = Operands(*arguments[:-1]), arguments[-1]
        saved = passes.allocate_saved(operands, options)
        results = passes.forward(operands, options, saved)
        ctx.options, ctx.save = options, True
        ctx.save_for_backward(*operands, *saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *grad_outputs)


def _split(arguments: Sequence[Any]) -> tuple[Operands, Options, Sequence[Any]]:
    values = arguments[_OPERANDS_END:_OPTIONS_END]
    options = Options._make(tuple(each) if isinstance(each, list) else each for each in values)
    return Operands(*arguments[:_OPERANDS_END]), options, arguments[_OPTIONS_END:]


def _checked(arguments: Sequence[Any]) -> tuple[Operands, Options, Sequence[Any]]:
    operands, options, rest = _split(arguments)
    check_call(operands, options)
    check_backend_device(options.backend, operands.weight_hh.device)
    return operands, options, rest


def _fill_absent(tensors: Iterable[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options, (save,) = _checked(arguments)
    saved = passes.allocate_saved(operands, options) if save else None
    results = passes.forward(operands, options, saved)
    return _fill_absent((*results, *(saved or (None,) * 3)), operands.weight_hh)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options, (save,) = _split(arguments)
    check_call(operands, options)
    saved = passes.allocate_saved(operands, options) if save else (None,) * 3
    return _fill_absent((*passes.allocate_results(operands, options), *saved), operands.weight_hh)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options, rest = _checked(arguments)
    saved, incoming, wanted = Saved(*rest[:3]), ResultGradients(*rest[3:6]), rest[6]
    if len(wanted) != len(Gradients._fields):
        raise ValueError(f"wanted: expected {len(Gradients._fields)} flags, got {len(wanted)}")
    like, shape = operands.weight_hh, operands.state_shape(options)
    for name, gradient in zip(ResultGradients._fields, incoming, strict=True):
        if gradient is not None:
            check_tensor(f"grad_{name}", gradient, like.device)
            check_dtype(f"grad_{name}", gradient, FLOAT_DTYPES)
            expected = (options.steps, *shape) if name == "output" else shape
            check_shape(f"grad_{name}", gradient, expected, f"like {name}")
    on_meta = operands._replace(weight_hh=like.new_empty(like.shape, device="meta"))
    for name, got, model in zip(
        Saved._fields, saved, passes.allocate_saved(on_meta, options), strict=True
    ):
        check_tensor(name, got, like.device)
        check_dtype(name, got, (model.dtype,))
        check_shape(name, got, tuple(model.shape), "as the forward op saved it")
    saved = Saved(*(tensor.contiguous() for tensor in saved))
    return _fill_absent(passes.backward(operands, options, saved, incoming, wanted), like)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options, rest = _split(arguments)
    return _fill_absent(passes.allocate_gradients(operands, options, rest[6]), operands.weight_hh)


def _set_up_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    operands, ctx.options, (ctx.save,) = _split(inputs)
    ctx.save_for_backward(*operands, *output[3:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors, options = ctx.saved_tensors, ctx.options
    operands, saved = Operands(*tensors[:_OPERANDS_END]), tensors[_OPERANDS_END:_SAVED_END]
    grad_output = grad_outputs[0] if options.return_sequences else None
    incoming = ResultGradients(grad_output, *grad_outputs[1 : 1 + len(CELLS[options.cell].states)])
    needed = ctx.needs_input_grad
    wanted = needed[: _OPERANDS_END - 1]
    gradients: Sequence[Tensor | None]
    if torch.is_grad_enabled() or needs_plain_torch() or _are_batched(incoming):
        gradients = _gradients_by_reference(operands, options, incoming, wanted)
    elif ctx.save and may_skip_dispatcher((*tensors, *incoming)):
        # Hooks on saved tensors, such as those that offload them, may change their strides.
        saved = Saved(saved[0].contiguous(), saved[1].contiguous(), saved[2].contiguous())
        gradients = passes.backward(operands, options, saved, incoming, wanted)
    else:
        if not ctx.save:  # A graph that was captured without gradients is now being trained.
            saved = _forward_op(*operands, *options, True)[3:]
        filled = _backward_op(*operands, *options, *saved, *incoming, wanted)
        gradients = [filled[index] if wanted[index] else None for index in range(len(wanted))]
    return (*gradients, *(None,) * (len(needed) - len(wanted)))


def _are_batched(incoming: ResultGradients) -> bool:
    """True under `is_grads_batched`, whose older vmap does not count as a torch.func transform."""
    return not torch.compiler.is_compiling() and any(
        gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient)
        for gradient in incoming
    )


def _gradients_by_reference(
    operands: Operands, options: Options, incoming: ResultGradients, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Slower than the kernels' gradients, but open to further differentiation and to transforms."""
    with torch.enable_grad():
        # Aliases keep apart operands that are the same tensor or were computed from one another.
        aliases: list[Any] = [None if each is None else each.view_as(each) for each in operands]
        results = reference.conv_rnn(Operands(*aliases), options)
    used = [
        (result, gradient)
        for result, gradient in zip(results, incoming, strict=True)
        if result is not None and gradient is not None
    ]
    found = iter(
        torch.autograd.grad(
            [result for result, _ in used],
            [alias for alias, is_wanted in zip(aliases, wanted, strict=False) if is_wanted],
            [gradient for _, gradient in used],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


_library.impl("conv_rnn", _forward, "CompositeExplicitAutograd")
_library.impl("conv_rnn_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(_forward_op, _fake_forward, lib=_library)
torch.library.register_fake(_backward_op, _fake_backward, lib=_library)
torch.library.register_autograd(
    _forward_op, _differentiate, setup_context=_set_up_context, lib=_library
)
