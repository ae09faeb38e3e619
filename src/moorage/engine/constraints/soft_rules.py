"""The counts that a task's soft inter-task rules score nodes by, at one moment."""

from msgspec import Struct

from moorage.engine.constraints.overlay_counter import OverlayCounter
from moorage.model.constraints import Spread


class WeightedCounts(Struct):
    """A node gains `weight` for each count in its domain under the label `key`."""

    key: str
    counts: OverlayCounter[str]
    weight: int


class SoftRules(Struct):
    affinity: list[WeightedCounts]
    """The task's own preferred terms, and the terms of placed tasks that select it."""
    spread: list[tuple[Spread, OverlayCounter[str]]]
