"""What the C++ convolution engine says of a pass, as a route and, if it was slow, as a warning."""

from typing import Any, NamedTuple

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.routes import Route, record, warn_slow
from fastconvlstm.ops.weight_cache import Slot


class Batching(NamedTuple):
    pixels_in_lanes: bool  # The NCHW layout, rather than the blocked one.
    slot_samples: int
    shards: int
    group: int


class Convolution(NamedTuple):
    """Per-axis fields have three entries. Counts are of the two sources, then of the gradient."""

    tile: tuple[int, ...]
    kernel: tuple[int, ...]
    threads: int
    keeps_weights: bool
    tiles: int
    fallbacks: tuple[int, ...]
    limits: tuple[bool, ...]
    is_redone: bool
    cycles: float
    ideal_cycles: float

    def algorithm(self, axes: int) -> str:
        if max(self.tile) == 1:
            return "direct"
        tile, kernel = ("x".join(map(str, sizes[-axes:])) for sizes in (self.tile, self.kernel))
        return f"Winograd F({tile}, {kernel})"


class Report(NamedTuple):
    batching: Batching
    main: Convolution
    projection: Convolution | None = None
    span: int = 0
    restraint: float = 1  # The cost of the smaller tile that a layer's weights call for.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Report":
        kinds = {"batching": Batching, "main": Convolution, "projection": Convolution}
        values: dict[str, Any] = {
            name: kinds[name](**value) if name in kinds else value for name, value in fields.items()
        }
        return cls(**values)

    def convolutions(self) -> list[Convolution]:
        return [self.main] if self.projection is None else [self.main, self.projection]

    def algorithm(self, axes: int) -> str:
        text = self.main.algorithm(axes)
        if self.projection is not None:
            text += f"; input projection: {self.projection.algorithm(axes)}"
        return f"{text}, NCHW" if self.batching.pixels_in_lanes else text

    def causes(self, sources: tuple[str, ...]) -> list[str]:
        """What kept the pass from its fastest plan."""
        causes = ["the weights or the forget bias are large, or not finite"] * (self.restraint > 1)
        for index, name in enumerate(sources):
            if any(each.fallbacks[index] or each.limits[index] for each in self.convolutions()):
                causes.append(f"{name} has values too large or too uneven for Winograd tiles")
        if any(each.fallbacks[-1] for each in self.convolutions()):
            causes.append("the incoming gradient has outliers, infinities or NaN")
        if self.main.is_redone:
            causes.append("the sums cancel, as when values have a large offset, so it ran twice")
        return causes

    def slowdown(self) -> float:
        ideal = sum(each.ideal_cycles for each in self.convolutions())
        spent = sum(each.cycles for each in self.convolutions())
        return self.restraint * (spent / ideal if ideal else 1)


def publish(
    fields: dict[str, Any], op: str, pass_name: str, axes: int, sources: tuple[str, ...]
) -> None:
    """`sources` names the convolution's inputs for the user."""
    report = Report.of(fields)
    cause = "; ".join(report.causes(sources))
    threads = report.batching.shards * max(each.threads for each in report.convolutions())
    record(Route(op, pass_name, "cpu", report.algorithm(axes), threads, cause or None))
    if cause and report.slowdown() > native.conv.slowdown_to_report:
        warn_slow(op, cause)


def kept_weights(slot: Slot | None) -> Any:
    """The engine's store of packed weights in a slot of `cached_weights()`."""
    if slot is None:
        return None
    return slot.get("cpu") or slot.setdefault("cpu", native.conv.KeptWeights())
