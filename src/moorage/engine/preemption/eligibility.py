"""Whom a preemptor may evict, by each of its rights: a guarantee, its priority, or being tied to a node."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from copy import copy
from heapq import merge
from itertools import islice
from math import inf
from operator import attrgetter

from moorage.engine.partition.partition import Partition
from moorage.engine.preemption.guarantees import Claim, Guards, NoGuards, within_device_share
from moorage.engine.state.jobs import Task, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.preemption_rights import has_priority_rights, priority_scope_of
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import first_refusing
from moorage.engine.vectors import ALL, Types
from moorage.engine.victims.victim import NEVER_A_VICTIM, Exposed, Victim, VictimGroup, by_order
from moorage.model.decisions import EvictionCause

_Standings = tuple[tuple[Types, Types], ...]
"""For each guarantee over a queue, the types that it names and those in which usage is above it."""
_priority = attrgetter("priority")


class Rights:
    """One ground on which a unit may evict. `base` is the partition once its terminating tasks have left."""

    def __init__(
        self, partition: Partition, unit: Unit, base: Plan, cause: EvictionCause, claim: Claim | None, guards: Guards
    ) -> None:
        self.partition, self.unit, self.base = partition, unit, base
        self.cause, self.claim, self.guards = cause, claim, guards
        self.prices = partition.node_prices
        self.shapes = unit.shape.members or {unit.shape: 1}
        self.has_filter = any(map(base.filter_for, self.shapes))
        """Whether inter-task rules apply, so that a victim can be in the way whatever it holds."""
        self.own_gang = unit.elastic_gang if isinstance(unit, Task) else unit
        self.blocking_queues: list[Queue] = []
        """The queues whose maxima the unit does not fit, nearest first."""
        self.quota_short: Types = 0
        self.watched: Types = claim.named if claim else 0
        """The types of the guarantees and maxima that decide what is exposed."""
        for queue in unit.job.queue.path_to_root:
            self.watched |= queue.limited_mask & unit.shape.types
            if short := base.short(queue, unit.shape):
                self.blocking_queues.append(queue)
                self.quota_short |= short
        self.exposed: Exposed = {}
        self.spares_by_priority = False
        """Whether a unit of higher priority would have more victims."""
        self.outranks_any = False
        """Whether any task has a priority that it could evict, guarantees and types aside."""
        self._groups = self.prices.catch_up().groups
        self._expose()

    def with_guards(self, guards: Guards) -> "Rights":
        return Rights(self.partition, self.unit, self.base, self.cause, self.claim, guards)

    def straddling(self) -> "Rights":
        """The same victims are exposed."""
        other = copy(self)
        other.guards = Guards(self.unit.job.queue, self.base, may_straddle=True)
        return other

    def victims(self, types: Types = ALL, queue: Queue | None = None) -> Iterator[Victim]:
        """The exposed victims in their order: all, or those under a queue that hold one of some types."""
        lists = [
            islice(group.in_order(), bisect_right(group.in_order(), highest, key=_priority))
            for group, highest in self.exposed.items()
            if queue is None or (group.types & types and queue in group.queue.path_to_root)
        ]
        return (victim for victim in merge(*lists, key=by_order) if not self.is_own(victim))

    def is_own(self, victim: Victim) -> bool:
        """An elastic task cannot run without its gang."""
        return victim.gang is not None and victim.gang is self.own_gang

    def covers(self, short: dict[Node, Types]) -> bool:
        """Whether it may evict for these shortages. A guarantee must name one, or they are its devices' share."""
        claim, everywhere = self.claim, self.quota_short
        for types in short.values():
            everywhere |= types
        if claim is None or not everywhere or everywhere & claim.named & ~claim.exceeded:
            return True
        lanes, shape = self.partition.lanes, self.unit.shape
        return all(
            not (types | self.quota_short) & ~within_device_share(shape, claim.devices, node, lanes)
            for node, types in short.items()
        )

    def _expose(self) -> None:
        leaf, priority = self.unit.job.queue, self.unit.spec.priority
        if self.cause == "required-node":
            for queue in self._groups:
                self._expose_queue(queue, priority, ())
        elif self.claim:
            self._expose_relatives(self.claim.queue, next(iter(self.blocking_queues), None), margin=0)
        elif self.unit.spec.critical:
            for queue in self._groups:
                self._expose_queue(queue, priority - 1, tuple(map(self._standing, self.guards.of(queue))))
        else:
            if leaf in self._groups and not leaf.policy.properties.preemption_disabled:
                self._expose_queue(leaf, priority - 1, ())
            self._expose_relatives(leaf, priority_scope_of(leaf), margin=1)

    def _expose_relatives(self, outside: Queue, within: Queue | None, margin: int) -> None:
        """Priorities are compared at the shared ancestor, after the offsets and priority fences on both sides."""
        priority, is_outside = self.unit.spec.priority, False
        for queue in self.unit.job.queue.path_to_root:
            properties = queue.policy.properties
            if not queue.parent or queue is within or properties.preemption_fence:
                break
            priority = properties.priority_offset + (0 if properties.priority_fence else priority)
            is_outside = is_outside or queue is outside
            if is_outside:
                siblings = [sibling for sibling in queue.parent.children.values() if sibling is not queue]
                self._expose_subtrees(siblings, priority - margin, ())

    def _expose_subtrees(self, queues: Iterable[Queue], ceiling: float, guards_above: _Standings) -> None:
        groups, is_guarded = self._groups, not isinstance(self.guards, NoGuards)
        for queue in queues:
            if not (queue.children or queue in groups):
                continue
            properties = queue.policy.properties
            if properties.priority_fence and properties.priority_offset > ceiling:
                self.spares_by_priority = True
                continue
            highest = inf if properties.priority_fence else ceiling - properties.priority_offset
            guards = (*guards_above, self._standing(queue)) if queue.guarantee_mask and is_guarded else guards_above
            if queue in groups and not properties.preemption_disabled:
                self._expose_queue(queue, highest, guards)
            if queue.children:
                self._expose_subtrees(queue.children.values(), highest, guards)

    def _standing(self, guard: Queue) -> tuple[Types, Types]:
        self.watched |= guard.guarantee_mask
        return guard.guarantee_mask, guard.above_guarantee(self.base.used(guard))

    def _expose_queue(self, queue: Queue, highest: float, guards: _Standings) -> None:
        for group in self._groups[queue].values():
            types = group.types
            if highest >= group.priorities[0] and group.protection != NEVER_A_VICTIM:
                self.outranks_any = True
            for named, above in guards:
                if types & named and not types & above:
                    break
            else:
                if group.protection != NEVER_A_VICTIM and (types & self.unit.shape.types or self.has_filter):
                    self._expose_group(group, highest)

    def _expose_group(self, group: VictimGroup, highest: float) -> None:
        if highest >= group.priorities[-1]:
            self.exposed[group] = inf  # So that preemptors of different priorities share remembered prices.
        else:
            self.spares_by_priority = True
            if highest >= group.priorities[0]:
                self.exposed[group] = highest


def is_limited(unit: Unit) -> bool:
    """Whether a user's or group's limit, `maxapplications`, or for a tied task any quota, refuses the unit."""
    job = unit.job
    if not job.counts_as_running and any(quota.has_no_slot() for quota in job.quotas):
        return True
    quotas = job.quotas if unit.shape.required_node else job.quotas[len(job.queue.path_to_root) :]
    return first_refusing(quotas, unit.shape, needs_slot=False) is not None


def rights_of(partition: Partition, unit: Unit, base: Plan, claim: Claim | None) -> Iterator[Rights]:
    """In the order in which they are tried. A queue takes back what it has lent before it evicts its own work."""
    leaf = unit.job.queue
    if unit.shape.required_node:
        yield Rights(partition, unit, base, "required-node", None, NoGuards(leaf, base))
        return
    if claim and not claim.blocking:
        yield Rights(partition, unit, base, "guarantee", claim, Guards(leaf, base))
    if has_priority_rights(unit):
        rights = Rights(partition, unit, base, "priority", None, Guards(leaf, base))
        if rights.outranks_any or unit.spec.critical or _outranks_a_terminating_task(partition, unit):
            yield rights


def _outranks_a_terminating_task(partition: Partition, unit: Unit) -> bool:
    scope, priority = priority_scope_of(unit.job.queue), unit.spec.priority
    return any(task.spec.priority < priority and scope in task.job.queue.path_to_root for task in partition.terminating)
