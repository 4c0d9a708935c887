"""Checks each configuration of the GPU kernels against the reference, when it is first used.

Triton compiles the kernels on the user's machine, for a card and with a compiler that no test may
have seen. The check runs a small problem, since the caller's own may be huge or ill-conditioned.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

Comparison = Callable[[], Mapping[str, tuple[Tensor, Tensor]]]

CHECKED_DEVICE = "cuda"  # Interpreted and emulated kernels have tests of their own.

_passed: set[tuple[torch.device, Hashable]] = set()
_thread = threading.local()


def check_once(
    configuration: Hashable, device: torch.device, compare: Comparison, tolerance: float
) -> None:
    """Raises unless each (found, expected) of `compare()` is within a relative L2 `tolerance`.

    `compare` runs in a thread of its own, where the caller's autocast, gradient mode, dispatch
    modes and hooks do not apply. It must not use autograd on `device`, whose one autograd thread
    may be the caller.
    """
    if (device, configuration) in _passed or not _can_check(device):
        return
    with ThreadPoolExecutor(1) as pool:
        errors = pool.submit(_relative_errors, compare, device).result()
    for name, error in errors.items():
        if not error <= tolerance:
            raise RuntimeError(
                f"fastconvlstm's Triton kernels give a wrong {name} on {_name_card(device)}: the "
                f"relative error against plain PyTorch is {error:.1e}, and at most {tolerance:.1e} "
                "was expected. Set FASTCONVLSTM_BACKEND=reference, or use "
                "fastconvlstm.backend('reference'), to run without them. "
                f"The configuration was {configuration}."
            )
    _passed.add((device, configuration))


def _can_check(device: torch.device) -> bool:
    """A graph's capture cannot wait for results, so its check is left to a later eager call."""
    return (
        device.type == CHECKED_DEVICE
        and not getattr(_thread, "is_checking", False)
        and not torch.cuda.is_current_stream_capturing()
    )


def _name_card(device: torch.device) -> str:
    import triton

    return f"{torch.cuda.get_device_name(device)} with triton {triton.__version__}"


def _relative_errors(compare: Comparison, device: torch.device) -> dict[str, float]:
    _thread.is_checking = True
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return {name: _relative_error(*pair) for name, pair in compare().items()}


def _relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = (each.detach().cpu().double() for each in (found, expected))
    error = torch.where(found == expected, 0, found - expected).norm()  # Equal infinities agree.
    size = expected.nan_to_num(posinf=0, neginf=0).norm()
    return 0.0 if error == 0 else (error / size).item()
