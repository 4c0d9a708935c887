"""Every private torch API that the package uses.

Where a torch lacks one, a slower public route stands in. Where there is none, the import fails
and names the API.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(path: str, substitute: Any = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        if substitute is not None:
            return substitute
    raise ImportError(
        f"fastconvlstm needs torch.{path}, which torch {torch.__version__} lacks. "
        "Upgrade fastconvlstm, or install an earlier torch."
    )


def _assume_so(*_: object) -> bool:
    return True


# Without these two, every call takes the dispatcher.
count_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _assume_so)
_has_function_modes = _find("_C._is_torch_function_mode_enabled", _assume_so)
_list_function_modes = _find("overrides._get_current_function_mode_stack", lambda: [None])

_list_dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack", list)

is_profiling: Callable[[], bool] = _find("autograd._profiler_enabled", _assume_so)
is_graph_retained: Callable[[], bool] = _find(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: False
)

# The older vmap, behind `is_grads_batched`, which does not count as a torch.func transform.
is_legacy_batched: Callable[[Tensor], bool] = _find("_C._functorch.is_legacy_batchedtensor")
_in_func_transform = _find("_C._are_functorch_transforms_active")
_find("autograd.forward_ad._current_level")

# A context manager that turns autocast off on all devices.
no_autocast: Callable[[], Any] = _find("_C._DisableAutocast")

# A context manager inside which tensors are plain ones, even while a graph is being traced.
no_dispatch_modes: Callable[[], Any] = _find("utils._python_dispatch._disable_current_modes")

# `unsafe_view(tensor, shape)` shares memory, but autograd does not treat it as a view.
unsafe_view: Callable[..., Tensor] = _find(
    "ops.aten._unsafe_view.default", lambda tensor, shape: tensor.reshape(shape).clone()
)


def has_watching_function_mode() -> bool:
    """True under any `TorchFunctionMode` except the one that only sets the default device."""
    return _has_function_modes() and any(
        type(mode).__name__ != "DeviceContext" for mode in _list_function_modes()
    )


def active_transform() -> str | None:
    """Names what is running that cannot see into a custom op, and so needs plain torch code."""
    if _in_func_transform():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    if torch.jit.is_tracing():  # Which the older ONNX exporter also does.
        return "torch.jit.trace"
    if torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
        return "ONNX export"
    return None


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.10 is also true under `torch.compile`."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def constant_under_compile(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def teach_flop_counters(formulas: dict[Any, Callable[..., int]]) -> None:
    """Gives each running `FlopCounterMode` the formulas that it has no others for.

    The public way, `register_flop_formula`, would import Triton along with this package.
    """
    if torch.compiler.is_compiling():
        return
    for mode in _list_dispatch_modes():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if registry is not None:
            registry.update(formulas | registry)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its support for torch.func, which costs microseconds a call."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def run_when_ready(node: Any) -> None:
    """Autograd runs the newest of the nodes that are ready. This makes `node` count as that."""
    node._set_sequence_nr(2**62)


def example_of(tensor: Tensor) -> Tensor:
    """A meta tensor like the example that `tensor` is being traced with. It adds no guard."""

    def value(size: Any) -> int:
        return size if isinstance(size, int) else getattr(size.node, "hint", None) or 1

    sizes, strides = list(map(value, tensor.shape)), list(map(value, tensor.stride()))
    return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device="meta")


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def version_of(tensor: Tensor) -> int | None:
    """The count of in-place changes. None if it is not kept, as for inference tensors."""
    try:
        return tensor._version
    except (AttributeError, RuntimeError):
        return None


def explicit_margins(convolution: Any) -> list[tuple[int, int]]:
    """What a module whose mode is not "zeros" pads each axis by, before and after.

    Torch reads it from an attribute of its own, which some subclasses change.
    """
    sizes = tuple(getattr(convolution, "_reversed_padding_repeated_twice", ()))
    return list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]


def has_hooks(module: nn.Module) -> bool:
    """True if calling `module` may do more than run its `forward`."""
    try:
        before = module._forward_pre_hooks or module._backward_pre_hooks
        return bool(before or module._forward_hooks or module._backward_hooks)
    except AttributeError:
        return True


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Lets an op's implementation use autograd, which the dispatcher switches off around it."""
    set_excluded, keys = _find("_C._SetExcludeDispatchKeyGuard"), _find("_C.DispatchKey")
    with set_excluded(keys.AutogradFunctionality, False), set_excluded(keys.ADInplaceOrView, False):
        yield


def flat_scan(step: Callable[..., Any], first: Any, sequences: Any, constants: Any) -> Any:
    """Loops ``step(*carried, *slices, *constants) -> (*carried, *outputs)`` over the first axis."""
    return _find("ops.higher_order.scan")(step, first, sequences, constants)
