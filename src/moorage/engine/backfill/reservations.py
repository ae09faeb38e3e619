"""Keeping nodes for units that would otherwise starve, and what may be backfilled there meanwhile.

Reservations follow from the order and are not owned: each round of scheduling has its own. They are drawn up only
when a unit behind their holders fits beside those drawn so far, and from the last ones where those are still the best.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import filterfalse
from math import inf
from operator import attrgetter

from moorage.engine.backfill.earliest_start import NO_SHARE, EarliestStart, availability, earliest
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.heaps import PendingClass
from moorage.engine.planning.planner import is_possible
from moorage.engine.state.jobs import Unit
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import NodeShare
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import first_refusing
from moorage.engine.vectors import Demand, at_least_zero

STALL_AFTER = 3600.0
NODES_PER_RESERVED = 10

_is_stalled = attrgetter("stalled")


class Reservation:
    __slots__ = ("change_seq", "contested_nodes", "job_id", "shape", "shares", "since", "start", "version")

    def __init__(self, unit: Unit, earliest_start: EarliestStart) -> None:
        self.job_id, self.shape = unit.job.id, unit.shape
        self.start, self.shares = earliest_start.start, earliest_start.shares
        self.since = 0.0
        self.change_seq = self.version = 0
        self.contested_nodes: list[Node] = []
        """Nodes that offered an earlier start but were reserved for others."""

    def withheld(self, node: Node, ends: float) -> NodeShare:
        """What a task that would be over at `ends` may not use of the node's free capacity and devices."""
        if ends <= self.start < inf:
            return NO_SHARE
        need, load = seat = self.shares[node]
        cache = node.cached().withheld
        if known := cache.get(key := (self.start, seat)):
            return known
        if self.start < inf:
            returned = sum([task.shape.need for task in node.tasks if task.deadline <= self.start])
        else:
            # Any of them may end first, so count only on those that the holder cannot start beside.
            holder = Demand(need)
            returned = sum([task.shape.need for task in node.tasks if holder.short(node.allocatable - task.shape.need)])
        return cache.put(key, (at_least_zero(need - returned), load))

    def expiry(self) -> float:
        """One with no start time is given up once its nodes have stood still for `STALL_AFTER`."""
        if self.start < inf:
            return inf
        stirred = self.since
        for node in self.shares:
            if node.last_end > stirred:
                stirred = node.last_end
        return stirred + STALL_AFTER


class Reservations:
    """Those of one round. With `binding` off, they are only for show and leave no trace."""

    def __init__(self, partition: Partition, binding: bool = True) -> None:
        self._partition = partition
        self._binding = binding
        self.by_node: dict[Node, Reservation] = {}
        self.by_unit: dict[Unit, Reservation] = {}
        self.is_exhausted = False
        """One is always allowed, and more while they hold only a small part of the nodes."""
        self._stalled: set[Node] = set()
        self._trials: dict[tuple[float, float | None], Plan] = {}

    def clear(self) -> None:
        """For a new round."""
        self._trials.clear()
        if self.by_node or self._stalled:
            self.by_node, self.by_unit, self.is_exhausted, self._stalled = {}, {}, False, set()

    def plan_for(self, unit: Unit) -> Plan:
        """The present as a unit behind these reservations sees it. Copy it to plan on it."""
        key = self._partition.now, unit.spec.time_limit
        if key not in self._trials:
            self._trials[key] = Plan.behind(self._partition.node_set, self.by_node, unit, self._partition.now)
        return self._trials[key]

    def may_backfill(self, time_limit: float) -> bool:
        """Whether a task with this limit would be over before any of the holders starts."""
        ends = self._partition.now + time_limit
        return ends < inf and any(ends <= reservation.start < inf for reservation in self.by_unit.values())

    def draw_up(self, holders: Iterable[Unit]) -> bool:
        """For each in turn, while there may be more. Says whether any has got one."""
        drawn = len(self.by_unit)
        for unit in holders:
            reservation = self._lasting_plan(unit)
            if self._binding:
                unit.reservation = reservation
            if reservation:
                self.by_unit[unit] = reservation
                for node in reservation.shares:
                    self.by_node[node] = reservation
                if len(self.by_node) * NODES_PER_RESERVED >= len(self._partition.node_set.nodes):
                    self.is_exhausted = True
                    break
        return len(self.by_unit) > drawn

    def _lasting_plan(self, unit: Unit) -> Reservation | None:
        now, previous = self._partition.now, unit.reservation
        if previous and previous.shape is not unit.shape:
            previous = None
        # Had it been drawn up as soon as it was due, that is when it would have begun.
        since = now if previous else min(now, unit.since + unit.job.queue.order.reserve_after)
        while reservation := self._reserve(unit, previous):
            if reservation is not previous:
                kept = previous and previous.shares.keys() == reservation.shares.keys()
                reservation.since = previous.since if previous and kept else since
            since, previous = reservation.expiry(), None
            if since > now:
                return reservation
            self._stalled.update(reservation.shares)
            if self._binding:
                for node in reservation.shares:
                    node.stalled = True
        return None

    def _reserve(self, unit: Unit, previous: Reservation | None) -> Reservation | None:
        partition, node_set = self._partition, self._partition.node_set
        held = previous.shares if previous else {}
        if previous and self._still_stands(previous):
            return previous
        reservation = None
        nodes: Iterable[Node] = held
        if previous:
            # Only a node where something has ended can have overtaken those that it holds.
            if partition.deadline_count:
                nodes = sorted({*held, *previous.contested_nodes, *node_set.changed_since(previous.change_seq)})
            reservation = self._earliest(unit, nodes, held)
        if reservation is None or (
            previous and partition.deadline_count and reservation.start > max(previous.start, partition.now)
        ):
            nodes = node_set.candidates(unit.shape)
            reservation = self._earliest(unit, nodes, held)
        if reservation:
            reservation.change_seq, reservation.version = node_set.change_seq, node_set.version
            if partition.deadline_count and self.by_node:
                shape = next(iter(unit.shape.members), unit.shape)
                availabilities = (
                    (node, availability(shape, node)) for node in filter(self.by_node.__contains__, nodes)
                )
                reservation.contested_nodes = [
                    node for node, found in availabilities if found and found[0] < reservation.start
                ]
        return reservation

    def _still_stands(self, previous: Reservation) -> bool:
        """With no deadline anywhere and no devices to choose, nothing can beat the nodes that were held before."""
        node_set = self._partition.node_set
        if self._partition.deadline_count or previous.version != node_set.version or previous.start < inf:
            return False
        for node in previous.shares:
            if node.machine or node.stalled or node.refused or node in self.by_node:
                return False
        return not previous.shape.members and node_set.inter_task.filter_for(previous.shape.constraints) is None

    def _earliest(self, unit: Unit, nodes: Iterable[Node], held: dict[Node, NodeShare]) -> Reservation | None:
        usable = filterfalse(_is_stalled, filterfalse(self.by_node.__contains__, nodes))
        if self._stalled:
            usable = filterfalse(self._stalled.__contains__, usable)
        earliest_start = earliest(self._partition, unit, usable, held)
        return Reservation(unit, earliest_start) if earliest_start else None


def may_reserve(node_set: NodeSet, line: PendingClass) -> bool:
    """For a reserving line that cannot start."""
    return first_refusing(line.quotas, line.shape, line.needs_slot) is None and is_possible(node_set, line.shape)
