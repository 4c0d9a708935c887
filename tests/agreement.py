"""Comparisons of modules' results and gradients, which may be nested in lists and tuples."""

import torch
from torch.utils._pytree import tree_leaves


def assert_same(got, expected, tolerance=5e-5):
    """Each tensor has its counterpart's shape, and is within a relative L2 error of it."""
    for index, (one, other) in enumerate(zip(tree_leaves(got), tree_leaves(expected), strict=True)):
        assert one.shape == other.shape, f"tensor {index}: {one.shape} is not {other.shape}"
        one, other = one.detach().cpu().double(), other.detach().cpu().double()
        error, size = (one - other).norm().item(), other.norm().item()
        assert error <= tolerance * size, f"tensor {index}: an error of {error:.3g} in {size:.3g}"


def random_loss(results):
    """Sends a random gradient into every result, the same one at each call."""
    generator = torch.Generator().manual_seed(0)
    return sum(
        (result * torch.randn(result.shape, generator=generator).to(result.device)).sum()
        for result in tree_leaves(results)
    )


def with_gradients(results, *sources):
    """The results, and their gradients for `sources`: tensors, or modules for their parameters."""
    tensors = [
        tensor
        for source in tree_leaves(sources)
        for tensor in (source.parameters() if isinstance(source, torch.nn.Module) else [source])
    ]
    return results, torch.autograd.grad(random_loss(results), tensors, materialize_grads=True)
