"""What has been computed from one node's tasks and their deadlines. `Node.invalidate` drops all of it at once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Generic, TypeVar

from msgspec import Struct, field

if TYPE_CHECKING:
    from moorage.devices.usage import Grant
    from moorage.engine.state.jobs import Task

K = TypeVar("K")
V = TypeVar("V")

MAX_CACHED = 256

NodeShare = tuple[int, int]
"""The resources and the devices that a reservation takes of one node."""
Availability = tuple[float, int, "Grant | None"]
"""When a node will have capacity, which may be past; how many tasks end before that; and the devices that it gives."""


class BoundedCache(dict[K, V], Generic[K, V]):
    """A cache that is emptied when it is full."""

    __slots__ = ()

    def put(self, key: K, value: V, times_the_usual: int = 1) -> V:
        if len(self) >= MAX_CACHED * times_the_usual:
            self.clear()
        self[key] = value
        return value


class NodeCache(Struct):
    by_deadline: list[Task] | None = None
    availability: BoundedCache[Hashable, Availability | None] = field(default_factory=BoundedCache)
    """By shape, with the share beside which it is asked for if there is one."""
    withheld: BoundedCache[tuple[float, NodeShare], NodeShare] = field(default_factory=BoundedCache)
