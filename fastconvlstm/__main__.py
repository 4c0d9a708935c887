"""`python -m fastconvlstm`: reports the installation, and checks the kernels on each device."""

import importlib.metadata
import platform
import sys
import traceback
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fastconvlstm
from fastconvlstm.ops.backends import select_backend
from fastconvlstm.ops.extension import native

Check = Callable[[torch.device], list[Tensor]]

# Relative L2 errors. A GPU may multiply in TF32, which keeps 10 bits.
TOLERANCES = {"cpu": 5e-5, "cuda": 5e-3}


def _with_gradients(result: Tensor, module: torch.nn.Module) -> list[Tensor]:
    return [result, *torch.autograd.grad(result.square().sum(), list(module.parameters()))]


def run_recurrent(layer_type: Callable[..., torch.nn.Module], device: torch.device) -> list[Tensor]:
    layer = layer_type(3, 16, device=device)
    return _with_gradients(layer(torch.randn(4, 2, 3, 16, 16, device=device))[0], layer)


def run_convolution(device: torch.device) -> list[Tensor]:
    layer = fastconvlstm.Conv2d(32, 32, 3, padding=1, device=device)
    return _with_gradients(layer(torch.randn(2, 32, 24, 24, device=device)), layer)


def run_crf(
    make: Callable[[int], torch.nn.Module], size: int, device: torch.device
) -> list[Tensor]:
    crf = make(size).to(device)
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter)
    emissions = torch.randn(8, 5, size, device=device)
    losses = crf(emissions, torch.randint(size, (8, 5), device=device), reduction="none")
    return [*_with_gradients(losses, crf), crf.decode(emissions).float()]  # type: ignore[operator]


CHECKS: dict[str, Check] = {
    "ConvLSTM": partial(run_recurrent, fastconvlstm.ConvLSTM),
    "ConvGRU": partial(run_recurrent, fastconvlstm.ConvGRU),
    "Conv2d": run_convolution,
    "tree CRF": partial(run_crf, partial(fastconvlstm.TreeCRF, parents=[-1, 0, 0, 1, 1]), 4),
    "chain CRF": partial(run_crf, fastconvlstm.ChainCRF, 40),  # Many labels take other kernels.
}


def check(run: Check, device: torch.device) -> tuple[bool, str]:
    """Whether `run`'s results and gradients are the reference's, and a line that says so."""
    torch.manual_seed(0)
    try:
        with fastconvlstm.explain() as routes:
            found = run(device)
    except Exception as error:  # The other ops may still work, which is worth knowing.
        traceback.print_exc()
        return False, f"FAILED with {type(error).__name__}"
    if routes and all(route.backend in ("reference", "torch") for route in routes):
        return True, "ran in plain PyTorch"
    torch.manual_seed(0)
    with fastconvlstm.backend("reference"):
        expected = run(device)
    errors = [(got - want).norm() / want.norm() for got, want in zip(found, expected, strict=True)]
    largest = torch.stack(errors).max().item()
    passed = largest <= TOLERANCES[device.type]
    return passed, f"{'ok' if passed else 'FAILED'}, with a relative error of {largest:.1e}"


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def main() -> int:
    has_gpu = torch.cuda.is_available()
    facts = {"fastconvlstm": fastconvlstm.__version__}
    facts |= {package: version(package) for package in ("torch", "triton", "numpy")}
    facts["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    if native is None:
        facts["C++ kernels"] = "not built"
    else:
        facts["instruction set"] = f"{native.target()} (of {', '.join(native.targets())})"
    facts["threads"] = str(torch.get_num_threads())
    facts["GPU"] = torch.cuda.get_device_name() if has_gpu else "none"
    for name, value in facts.items():
        print(f"{name:17}{value}")

    all_passed = True
    for device in map(torch.device, ("cpu", "cuda") if has_gpu else ("cpu",)):
        backend, fallback = select_backend(device)
        reason = f", because {fallback}" if fallback else ""
        print(f"\nOn {device}, the back end is {backend!r}{reason}:")
        for name, run in CHECKS.items():
            passed, line = check(run, device)
            print(f"{name:17}{line}", flush=True)
            all_passed &= passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
