"""One node: its size, what is allocated on it, and whether a shape may run there."""

from __future__ import annotations

from collections.abc import Hashable
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import Struct

from moorage.devices.usage import Grant, Request, Usage
from moorage.engine.constraints.node_filter import NodeFilter
from moorage.engine.constraints.node_rules import exclusion, preference
from moorage.engine.state.jobs import Task, by_deadline
from moorage.engine.state.node_cache import BoundedCache, NodeCache
from moorage.engine.vectors import LANE, Vector
from moorage.model.constraints import Constraints, Taint
from moorage.model.events import SetForeign
from moorage.model.resources import NOTHING, Resources
from moorage.model.topology import Claim, Device, NumaNode, TopologyPolicy, TopologyScope

if TYPE_CHECKING:
    from moorage.devices.machine import Machine
    from moorage.engine.state.shapes import Shape

MAX_RANKS = 256


class Size(Struct, frozen=True, eq=False):
    """A node's capacity, prepared for ranking. Equal nodes share one."""

    capacity: Resources = NOTHING
    vector: Vector = 0
    weighted_lanes: tuple[tuple[int, float, float], ...] = ()
    """The lane, capacity and weight of each weighted type that it has."""
    total_weight: float = 1.0
    """Negative where the fullest node is to come first."""
    ranks: dict[Vector, float] = {}
    """A cache of `rank`. Equal nodes pass through the same few states, and identical floats compare fastest."""

    def rank(self, free: Vector) -> float:
        """The weighted mean of the used fractions, signed so that the lowest is the best."""
        used = self.vector - free
        total = 0.0
        for shift, capacity, weight in self.weighted_lanes:
            total += (used >> shift & LANE) / capacity * weight
        total /= self.total_weight
        return self.ranks.setdefault(free, total) if len(self.ranks) < MAX_RANKS else total


class Foreign(Struct):
    report: SetForeign
    need: Vector
    grant: Grant | None = None


_NO_SIZE = Size()


class Node:
    __slots__ = (
        "accepts_any",
        "allocatable",
        "cache",
        "deadline_count",
        "declared",
        "device_usage",
        "devices",
        "filter_cache",
        "foreign",
        "foreign_device_usage",
        "free",
        "id",
        "labels",
        "last_end",
        "machine",
        "numa",
        "rank",
        "refused",
        "registered",
        "registered_at",
        "schedulable",
        "size",
        "stalled",
        "taints",
        "tasks",
        "topology_policy",
        "topology_scope",
    )

    def __init__(self, node_id: str) -> None:
        self.id = node_id
        self.registered = False
        """False while only tasks on it have been reported, and after its removal."""
        self.declared = NOTHING
        """Its capacity without the devices."""
        self.schedulable = True
        self.accepts_any = False
        """It is registered and schedulable and has no taints, so a shape without a filter has no `penalty` here."""
        self.labels: dict[str, str] = {}
        self.taints: tuple[Taint, ...] = ()
        self.numa: tuple[NumaNode, ...] = ()
        self.devices: tuple[Device, ...] = ()
        self.topology_policy: TopologyPolicy = "none"
        self.topology_scope: TopologyScope = "container"
        self.machine: Machine | None = None
        self.size = _NO_SIZE

        self.tasks: dict[Task, int] = {}
        """The allocated tasks, each with the serial of its allocation, which orders those of one instant."""
        self.deadline_count = 0
        """How many of its tasks have a deadline."""
        self.foreign: dict[str, Foreign] = {}
        self.free: Vector = 0
        """Free capacity. It is negative where reported use exceeds the node's size."""
        self.device_usage: Usage = 0
        self.allocatable: Vector = 0
        """What would be free without our tasks."""
        self.foreign_device_usage: Usage = 0
        self.rank = 0.0

        self.registered_at = self.last_end = 0.0
        self.stalled = False
        """A reservation on it has expired, and nothing has ended here since."""
        self.refused: tuple[Shape, ...] = ()
        self.filter_cache: BoundedCache[Hashable, int | None] = BoundedCache()
        """Each node filter's `penalty`, until the node's labels, taints or devices change."""
        self.cache: NodeCache | None = None

    def cached(self) -> NodeCache:
        self.cache = cache = self.cache or NodeCache()
        return cache

    def invalidate(self) -> None:
        self.cache = None

    def tasks_by_deadline(self) -> list[Task]:
        cache = self.cache or self.cached()
        if cache.by_deadline is None:
            cache.by_deadline = sorted(self.tasks, key=by_deadline)
        return cache.by_deadline

    def set_free(self, free: Vector) -> None:
        self.free = free
        rank = self.size.ranks.get(free)
        self.rank = self.size.rank(free) if rank is None else rank
        self.cache = None

    @property
    def capacity(self) -> Resources:
        return self.size.capacity

    def penalty(self, shape: Shape) -> int | None:
        """The node's penalty under the shape's preferences, whatever is free on it. None if it may not run here."""
        if shape.filter is None and not self.taints:
            return 0 if self.accepts_any else None
        if shape.filter not in self.filter_cache:
            self.filter_cache.put(shape.filter, None if self.exclusion(shape) else -preference(shape.constraints, self))
        return self.filter_cache[shape.filter]

    def exclusion(self, shape: Shape) -> str | None:
        if not self.registered:
            return "not registered"
        if shape.required_node not in (None, self.id):
            return "required node"
        for label, values in shape.selector:
            if self.labels.get(label) not in values:
                return f"selector {label}"
        return self._exclusion_by(shape.constraints, shape.request.claim, shape.required_node is not None)

    def passes(self, node_filter: NodeFilter) -> bool:
        if not (self.registered and node_filter.admits_labels(self)):
            return False
        return not self._exclusion_by(node_filter.other_rules, node_filter.claim, node_filter.ignores_cordon)

    def _exclusion_by(self, constraints: Constraints | None, claim: Claim | None, ignores_cordon: bool) -> str | None:
        if claim and not (self.machine.offers(claim) if self.machine else claim.is_optional):
            return "a lack of the devices that it claims"
        if ignores_cordon and not self.schedulable:
            uncordoned = Node(self.id)
            uncordoned.labels, uncordoned.taints = self.labels, self.taints
            return exclusion(constraints, uncordoned)
        return exclusion(constraints, self)

    def fit(self, shape: Shape, free: Vector, device_usage: Usage) -> Fit | None:
        """Capacity and devices for the shape, were `free` and `device_usage` this node's state."""
        if not shape.fits(free) or shape in self.refused:
            return None
        if self.machine is None:
            return self, None
        grant = self.machine.choose(device_usage, shape.request)
        return None if grant is None else (self, grant)

    def force(self, request: Request, devices: tuple[str, ...], cpus: tuple[int, ...] = ()) -> Grant | None:
        """The grant for a use that is reported, and so cannot be refused."""
        return self.machine.force(self.device_usage, request, devices, cpus) if self.machine else None

    def __lt__(self, other: Node) -> bool:
        return self.id < other.id

    def __repr__(self) -> str:
        return f"<node {self.id}>"


Fit = tuple[Node, Grant | None]
by_name = attrgetter("id")
