"""Registers a definition with torch's dispatcher, as three ops.

`<name>` is the one that captured and exported graphs hold. It is a composite: when it runs, it
decides whether anything must be saved, and calls `<name>_forward`. That op and `<name>_backward`
run the kernels. Anyone can call an op, so each checks its arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops import schema
from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_dtype, check_shape, check_tensor
from fastconvlstm.ops.backends import check_backend_device
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.torch_internals import teach_flop_counters

_library = torch.library.Library("fastconvlstm", "FRAGMENT")


class TorchOps:
    """Calls the three ops with named tuples. `composite(operands, options)` is the first one."""

    def __init__(self, definition: Definition, composite: Callable[[Any, Any], Any]) -> None:
        self.definition, self._composite = definition, composite
        self._flop_formulas: dict[Any, Callable[..., int]] = {}
        self._call_op = self._define("", [], definition.results)
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            _library.impl(self._call_op, self._run_composite, key)

        self._forward_op = self._define(
            "_forward", ["bool save"], definition.results, definition.saved
        )
        self._implement(self._forward_op, self._run_forward)
        if (forward_flops := definition.forward_flops) is not None:
            self._count(self._forward_op, lambda call: forward_flops(*call[:2]))
        if not definition.gradients._fields:
            return

        extras = [f"Tensor? saved_{name}" for name in definition.saved._fields]
        extras += [f"Tensor? grad_{name}" for name in definition.results._fields]
        self._backward_op = self._define(
            "_backward", [*extras, "bool[] wanted"], definition.gradients
        )
        self._implement(self._backward_op, self._run_backward)
        if (backward_flops := definition.backward_flops) is not None:
            self._count(self._backward_op, lambda call: backward_flops(call[0], call[1], call[-2]))

    def call(self, operands: Any, options: Any) -> Any:
        returned = self._call_op(*operands, *options, schema.FINGERPRINT)
        return self.definition.results(*schema.from_returned(returned))

    def forward(self, operands: Any, options: Any, save: bool) -> list[Any]:
        """The results, and what was saved."""
        teach_flop_counters(self._flop_formulas)
        returned = self._forward_op(*operands, *options, save, schema.FINGERPRINT)
        groups = self.definition.results, self.definition.saved
        return schema.split(schema.from_returned(returned), *groups)

    def backward(
        self, operands: Any, options: Any, saved: Any, incoming: Any, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        teach_flop_counters(self._flop_formulas)
        arguments = (*operands, *options, *saved, *incoming, wanted, schema.FINGERPRINT)
        return schema.from_returned(self._backward_op(*arguments))

    def _define(self, suffix: str, extras: list[str], *returned: Any) -> Any:
        definition = self.definition
        name = definition.name + suffix
        arguments = [*schema.declare(definition.operands), *schema.declare(definition.options)]
        arguments += [*extras, "str fingerprint"]
        tags = (*definition.tags, *(definition.backward_tags if suffix == "_backward" else ()))
        _library.define(
            f"{name}({', '.join(arguments)}) -> {schema.declare_results(*returned)}",
            tags=(torch.Tag.pt2_compliant_tag, *tags),
        )
        return getattr(torch.ops.fastconvlstm, name).default

    def _implement(self, op: Any, run: Callable[[Sequence[Any], bool], Any]) -> None:
        _library.impl(op, lambda *arguments: run(arguments, True), "CompositeExplicitAutograd")
        torch.library.register_fake(op, lambda *arguments: run(arguments, False), lib=_library)

    def _count(self, op: Any, formula: Callable[[list[Any]], int]) -> None:
        groups = self.definition.operands, self.definition.options
        self._flop_formulas[op.overloadpacket] = lambda *arguments, out_val: formula(
            schema.split(arguments, *groups)
        )

    def _parse(self, arguments: Sequence[Any], is_real: bool, *groups: Any) -> list[Any]:
        """The checked operands and options, then `groups`, then the op's other arguments."""
        definition = self.definition
        parts = schema.split(arguments[:-1], definition.operands, definition.options, *groups)
        definition.check(*parts[:2])
        if is_real:
            check_backend_device(parts[1].backend, _first(parts[0]).device)
            for tensors in (parts[0], *parts[2 : 2 + len(groups)]):
                _check_memory(tensors)
        return parts

    def _run_composite(self, *arguments: Any) -> Any:
        operands, options = self._parse(arguments, False)
        return schema.to_returned(self._composite(operands, options), _first(operands))

    # These two pass no slot: a compiled graph rewrites its buffers without counting the changes.
    def _run_forward(self, arguments: Sequence[Any], is_real: bool) -> Any:
        definition = self.definition
        operands, options, save = self._parse(arguments, is_real)
        results = definition.allocate_results(operands, options)
        saved = definition.allocate_saved(operands, options) if save else None
        if is_real:
            definition.forward(operands, options, results, saved, None)
        saved = saved or (None,) * len(definition.saved._fields)
        return schema.to_returned((*results, *saved), _first(operands))

    def _run_backward(self, arguments: Sequence[Any], is_real: bool) -> Any:
        definition = self.definition
        operands, options, saved, incoming, wanted = self._parse(
            arguments, is_real, definition.saved, definition.results
        )
        if len(wanted) != (count := len(definition.gradients._fields)):
            raise ValueError(f"wanted: expected {count} flags, got {len(wanted)}")
        gradients = definition.allocate_gradients(operands, options, wanted)
        if is_real:
            self._check_against_forward(operands, options, saved, incoming)
            saved = saved._make(contiguous(saved))
            definition.backward(operands, options, saved, incoming, gradients, None)
        return schema.to_returned(gradients, _first(operands))

    def _check_against_forward(
        self, operands: Any, options: Any, saved: Any, incoming: Any
    ) -> None:
        device = _first(operands).device
        on_meta = operands._make(
            None if each is None else torch.empty(each.shape, dtype=each.dtype, device="meta")
            for each in operands
        )
        models = self.definition.allocate_saved(on_meta, options)
        for name, tensor, model in zip(saved._fields, saved, models, strict=True):
            if model is not None:
                _check_like(f"saved_{name}", tensor, model, (model.dtype,), device)
        models = self.definition.allocate_results(on_meta, options)
        for name, tensor, model in zip(incoming._fields, incoming, models, strict=True):
            if tensor is None:
                continue
            if model is None:
                raise ValueError(f"grad_{name}: expected None, like the result, got a tensor")
            _check_like(f"grad_{name}", tensor, model, FLOAT_DTYPES, device)


def contiguous(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Hooks on saved tensors, such as those that offload them, may change their strides."""
    return [None if each is None else each.contiguous() for each in tensors]


def _first(operands: Any) -> Tensor:
    return next(operand for operand in operands if operand is not None)


def _check_like(
    name: str, tensor: Tensor, model: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    check_tensor(name, tensor, device)
    check_dtype(name, tensor, dtypes)
    check_shape(name, tensor, tuple(model.shape), "as the forward op gave it")


def _check_memory(tensors: Any) -> None:
    for name, tensor in zip(tensors._fields, tensors, strict=True):
        if tensor is not None and tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError(f"{name}: expected a tensor with memory, got one that was freed")
