"""`python -m fastconvlstm`: reports the installation, and checks the kernels on each device."""

import importlib.metadata
import platform
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import fastconvlstm
from fastconvlstm.ops.backends import choose_backend
from fastconvlstm.ops.extension import native

# Relative L2 errors. A GPU may multiply in TF32, which keeps 10 bits.
TOLERANCES = {"cpu": 5e-5, "cuda": 5e-3}


def run_convlstm(device: torch.device) -> list[Tensor]:
    layer = fastconvlstm.ConvLSTM(3, 16, device=device)
    output, _ = layer(torch.randn(4, 2, 3, 16, 16, device=device))
    return [output, *torch.autograd.grad(output.square().sum(), list(layer.parameters()))]


def run_tree_crf(device: torch.device) -> list[Tensor]:
    scores = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ((8, 5, 4), (4, 4))
    ]
    parents = torch.tensor([-1, 0, 0, 1, 1], device=device)
    total = fastconvlstm.functional.tree_crf_log_partition(scores[0], scores[1], parents)
    return [total, *torch.autograd.grad(total.sum(), scores)]


def relative_error(run: Callable[[torch.device], list[Tensor]], device: torch.device) -> float:
    """The largest error of `run`'s results and gradients, against the reference."""
    torch.manual_seed(0)
    found = run(device)
    torch.manual_seed(0)
    with fastconvlstm.backend("reference"):
        expected = run(device)
    errors = [(got - want).norm() / want.norm() for got, want in zip(found, expected, strict=True)]
    return torch.stack(errors).max().item()


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def main() -> int:
    has_gpu = torch.cuda.is_available()
    facts = {package: version(package) for package in ("fastconvlstm", "torch", "triton", "numpy")}
    facts["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    facts["instruction set"] = f"{native.target()} (of {', '.join(native.targets())})"
    facts["threads"] = str(torch.get_num_threads())
    facts["GPU"] = torch.cuda.get_device_name() if has_gpu else "none"
    for name, value in facts.items():
        print(f"{name:17}{value}")

    all_passed = True
    for device in map(torch.device, ("cpu", "cuda") if has_gpu else ("cpu",)):
        print(f"\nOn {device}, the back end is {choose_backend(device)!r}:")
        for name, run in (("ConvLSTM", run_convlstm), ("tree CRF", run_tree_crf)):
            error = relative_error(run, device)
            passed = error <= TOLERANCES[device.type]
            print(f"{name:17}{'ok' if passed else 'FAILED'}, with a relative error of {error:.1e}")
            all_passed &= passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
