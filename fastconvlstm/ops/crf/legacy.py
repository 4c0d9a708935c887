"""Adapts a back end that takes the first form of the problem."""

from typing import Any, NamedTuple


class _Problem(NamedTuple):
    emissions: Any
    transitions: Any
    start: Any
    parents: Any
    mask: Any
    num_labels: Any
    labels: Any


def _convert(problem: Any) -> _Problem:
    return _Problem(*(getattr(problem, name) for name in _Problem._fields))


class Adapted:
    FEATURES: frozenset[str] = frozenset()

    def __init__(self, module: Any) -> None:
        self.module = module
        if module.__name__.endswith("cpu"):
            self.marginals_backward = lambda p, *a: module.marginals_backward(
                _convert(p), *a[:-1], tuple(a[-1][:3])
            )

    def accepts(self, problem: Any) -> bool:
        return False

    def saved_size(self, problem: Any, query: str) -> int:
        return self.module.saved_size(_convert(problem), query == "marginals")

    def forward(self, problem: Any, *others: Any) -> bool:
        return self.module.forward(_convert(problem), *others)

    def backward(self, problem: Any, *others: Any) -> bool:
        if self.module.__name__.endswith("cpu"):
            others = (*others[:-1], tuple(others[-1][:3]))
        return self.module.backward(_convert(problem), *others)

    def marginals(self, problem: Any, *others: Any) -> bool:
        return self.module.marginals(_convert(problem), *others)

    def decode(self, problem: Any, *others: Any) -> bool:
        return self.module.decode(_convert(problem), *others)
