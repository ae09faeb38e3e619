"""The one way to plan: a sparse overlay on nodes, devices, inter-task rules and quotas.

A gang, a preemption, a reservation and an estimate are each worked out on a plan. It is then committed whole
(`planning/commit.py`) or dropped, so nothing is ever undone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import inf

from moorage.devices.usage import Grant, Usage
from moorage.engine.constraints.conflicts import Domain, ReservedDomains, conflict_scopes, domain_of
from moorage.engine.constraints.filters import Filter
from moorage.engine.constraints.soft_rules import SoftRules
from moorage.engine.state.jobs import Job, Task, Unit
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.quota import Quota
from moorage.engine.state.reservation import NOTHING_RESERVED, ReservedNodes
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, Types, Vector
from moorage.model.constraints import UNCONSTRAINED, Constraints


class Plan:
    __slots__ = (
        "_device_usage",
        "_inter_task",
        "_uncharged",
        "_used",
        "candidate_nodes",
        "ends",
        "node_set",
        "placements",
        "reserved",
        "touched",
    )

    def __init__(self, node_set: NodeSet, reserved: ReservedNodes = NOTHING_RESERVED, ends: float = inf) -> None:
        self.node_set = node_set
        self.reserved = reserved
        """The reservations that bind what is planned here, which would be over at `ends`."""
        self.ends = ends
        self.candidate_nodes: list[Node] | None = None
        """If set, the only nodes to choose from."""
        self.touched: dict[Node, Vector] = {}
        """How much more is free on each node than in reality."""
        self.placements: dict[Task, Fit] = {}
        self._device_usage: dict[Node, Usage] = {}
        self._used: dict[Quota, Vector] = {}
        self._uncharged: dict[Job, Vector] = {}
        """Charges that are not yet in `_used`. Most plans never ask about a quota."""
        self._inter_task = node_set.inter_task

    @classmethod
    def behind(cls, node_set: NodeSet, reserved: ReservedNodes, unit: Unit, now: float) -> Plan:
        """A plan for starting a unit now, bound by these reservations."""
        limit = unit.spec.time_limit
        return cls(node_set, reserved, inf if limit is None else now + limit)

    def copy(self) -> Plan:
        other = Plan(self.node_set, self.reserved, self.ends)
        other.candidate_nodes, other.touched, other.placements = (
            self.candidate_nodes,
            self.touched.copy(),
            self.placements.copy(),
        )
        other._device_usage, other._used, other._uncharged = (
            self._device_usage.copy(),
            self._used.copy(),
            self._uncharged.copy(),
        )
        if self._inter_task is not self.node_set.inter_task:
            other._inter_task = self._inter_task.overlay()
        return other

    def altered(self) -> Collection[Node]:
        """The nodes for which `free` or `device_usage` may differ from the node's own."""
        return self.touched | self.reserved if self.reserved else self.touched

    def free(self, node: Node) -> Vector:
        free = node.free + self.touched[node] if node in self.touched else node.free
        return free - self.reserved[node].withheld(node, self.ends)[0] if node in self.reserved else free

    def device_usage(self, node: Node) -> Usage:
        device_usage = node.device_usage + self._device_usage.get(node, 0)
        return (
            device_usage + self.reserved[node].withheld(node, self.ends)[1] if node in self.reserved else device_usage
        )

    def room(self, node: Node) -> tuple[Vector, Usage]:
        return self.free(node), self.device_usage(node) if node.machine else 0

    def rank(self, node: Node) -> float:
        return node.size.rank(node.free + self.touched[node]) if node in self.touched else node.rank

    def used(self, quota: Quota) -> Vector:
        if self._uncharged:
            self.settle_charges()
        return quota.used + self._used[quota] if quota in self._used else quota.used

    def settle_charges(self) -> None:
        used = self._used
        while self._uncharged:
            job, amount = self._uncharged.popitem()
            for quota in job.quotas:
                used[quota] = used.get(quota, 0) + amount

    def short(self, quota: Quota, demand: Demand) -> Types:
        """The types in which `demand` would take the quota past its maximum."""
        return quota.limited_mask and quota.short(demand, self.used(quota))

    def filter_for(self, shape: Shape) -> Filter | None:
        """The filter of the shape's inter-task rules. It is valid until the plan next changes."""
        excludes = self._inter_task.filter_for(shape.constraints)
        if self.reserved.with_constraints and (closed := self.reserved_domains(shape.constraints)):
            return Filter([*(excludes.checks if excludes else ()), ReservedDomains(closed)])
        return excludes

    def lacks_a_volume(self, shape: Shape) -> bool:
        """Whether the filter would refuse every node, because of a volume that only one task may have."""
        return shape.constraints is not None and self._inter_task.lacks_a_volume(shape.constraints)

    def reserved_domains(self, constraints: Constraints | None) -> frozenset[Domain]:
        """Where a task with these constraints would keep the holder of a reservation out."""
        return frozenset(
            domain
            for reservation in self.reserved.with_constraints
            if not self.ends <= reservation.start < inf
            for holder, node in reservation.constraints
            for scope in conflict_scopes(holder, constraints or UNCONSTRAINED)
            if (domain := domain_of(node, scope))[1] is not None
        )

    def soft_rules_for(self, shape: Shape) -> SoftRules | None:
        """What scores nodes for the shape, until the plan next changes."""
        return self._inter_task.soft_rules_for(shape.constraints) if shape.constraints else None

    def fit(self, shape: Shape, node: Node) -> Fit | None:
        """Capacity and devices; `Node.penalty` and `filter_for` say whether it may run there at all."""
        return node.fit(shape, self.free(node), self.device_usage(node) if node.machine else 0)

    def admits(self, shape: Shape, node: Node) -> Fit | None:
        """`fit`, if the shape may also run there."""
        fit = self.fit(shape, node)
        if fit is None or node.penalty(shape) is None or ((excludes := self.filter_for(shape)) and excludes(node)):
            return None
        return fit

    def assign(self, task: Task, fit: Fit) -> None:
        self.placements[task] = fit
        self._count(task, *fit, 1)

    def unassign(self, task: Task) -> Fit:
        fit = self.placements.pop(task)
        self._count(task, *fit, -1)
        return fit

    def evict(self, tasks: Iterable[Task]) -> None:
        """Take allocated tasks off their nodes."""
        for task in tasks:
            assert task.node
            self._count(task, task.node, task.grant, -1)

    def unevict(self, tasks: Iterable[Task]) -> None:
        """Put evicted tasks back."""
        for task in tasks:
            assert task.node
            self._count(task, task.node, task.grant, 1)

    def charge(self, job: Job, amount: Vector) -> None:
        self._uncharged[job] = self._uncharged.get(job, 0) + amount

    def _count(self, task: Task, node: Node, grant: Grant | None, times: int) -> None:
        amount = task.shape.need * times
        self.touched[node] = self.touched.get(node, 0) - amount
        if grant:
            self._device_usage[node] = self._device_usage.get(node, 0) + grant.load * times
        self.charge(task.job, amount)
        if constraints := task.spec.constraints:
            if self._inter_task is self.node_set.inter_task:
                self._inter_task = self._inter_task.overlay()
            (self._inter_task.add if times > 0 else self._inter_task.remove)(constraints, node)
