"""Lets users see which way each call went, and tells them once when it was a slow one."""

import collections
import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from torch.compiler import is_compiling


class Route(NamedTuple):
    """How one pass of one call was computed.

    Attributes:
        op: Such as ``"conv_lstm"``, ``"tree_crf"`` or ``"conv2d"``.
        pass_name: ``"forward"``, ``"backward"``, or ``"optimize"`` for a module that
            :func:`optimize` looked at.
        backend: ``"cpu"``, ``"triton"``, ``"reference"`` or ``"torch"``.
        algorithm: Such as ``"Winograd F(6x6, 3x3)"`` or ``"direct"``.
        threads: The CPU threads that the kernels used. None if they are not ours to count.
        fallback: Why a faster route was not taken. None if this is the usual one.

    Example:
        >>> with fastconvlstm.explain() as routes:
        ...     _ = fastconvlstm.ConvLSTMCell(3, 8)(torch.randn(1, 3, 16, 16))
        >>> routes[0].op, routes[0].pass_name, routes[0].backend
        ('conv_lstm', 'forward', 'cpu')
    """

    op: str
    pass_name: str
    backend: str
    algorithm: str
    threads: int | None = None
    fallback: str | None = None


class Routes(list[Route]):
    """A list of routes in the order of their calls. It prints as a table that groups repeats."""

    def __str__(self) -> str:
        if not self:
            return "No fastconvlstm op ran."
        rows = [("calls", "op", "pass", "back end", "algorithm", "threads", "fallback")]
        for route, calls in collections.Counter(self).items():
            cells = ("" if value is None else str(value) for value in (calls, *route))
            rows.append(tuple(cells))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__


class SlowPathWarning(UserWarning):
    """A call lost most of the kernels' speed. Each cause is reported once in a process.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", fastconvlstm.SlowPathWarning)
    """


# Shared by all threads, since autograd runs backward passes on threads of its own.
listeners: dict[int, Routes] = {}
_reported: set[tuple[str, str]] = set()


@contextlib.contextmanager
def explain() -> Iterator[Routes]:
    """Collects the :class:`Route` of every kernel call in the block, forward and backward.

    Like a profiler, it hears all threads of the process. Blocks may be nested.

    Yields:
        A list that fills as calls run, and prints as a table.

    Example:
        >>> layer = fastconvlstm.ConvLSTM(3, 8)
        >>> with fastconvlstm.explain() as routes:
        ...     layer(torch.randn(4, 1, 3, 16, 16))[0].sum().backward()
        >>> sorted({route.pass_name for route in routes})
        ['backward', 'forward']
    """
    routes = Routes()
    listeners[id(routes)] = routes
    try:
        yield routes
    finally:
        del listeners[id(routes)]


def is_explaining() -> bool:
    """Ask this first where a route takes time to describe."""
    return not is_compiling() and bool(listeners)


def record(route: Route) -> None:
    if is_explaining():
        for routes in list(listeners.values()):
            routes.append(route)


def warn_slow(op: str, cause: str) -> None:
    """Warns once for each op and cause, so `cause` should hold no sizes that vary by call."""
    if is_compiling() or (op, cause) in _reported:
        return
    _reported.add((op, cause))
    message = (
        f"{op} is taking a slow path: {cause}. fastconvlstm.explain() shows each call's route."
    )
    warnings.warn(message, SlowPathWarning, stacklevel=_depth_of_user_code())


def _depth_of_user_code() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("fastconvlstm", "torch"):
            break
        frame, depth = frame.f_back, depth + 1
    return depth
