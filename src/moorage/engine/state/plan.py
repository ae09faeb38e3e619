"""The one way to plan: a sparse overlay on nodes, devices, neighbours and quotas.

A gang, a preemption, a reservation and an estimate are each worked out on a trial. It is then committed whole
(`promises.commit`) or dropped, so nothing is ever undone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import inf
from typing import TYPE_CHECKING

from moorage.devices.usage import Grant, Usage
from moorage.engine.constraints.filters import Gate
from moorage.engine.state.jobs import Job, Task, Unit
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.node_set import Fleet
from moorage.engine.state.quota import Account
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, Types, Vector

if TYPE_CHECKING:
    from moorage.engine.backfill.reservations import Reservation


class Trial:
    __slots__ = (
        "_busy",
        "_neighbours",
        "_unbooked",
        "_used",
        "among",
        "ends",
        "fleet",
        "placements",
        "reserved",
        "touched",
    )

    def __init__(self, fleet: Fleet, reserved: dict[Node, Reservation] | None = None, ends: float = inf) -> None:
        self.fleet = fleet
        self.reserved = {} if reserved is None else reserved
        """The reservations that bind what is planned here, which would be over at `ends`."""
        self.ends = ends
        self.among: list[Node] | None = None
        """If set, the only nodes to choose from."""
        self.touched: dict[Node, Vector] = {}
        """How much more is free on each node than in reality."""
        self.placements: dict[Task, Fit] = {}
        self._busy: dict[Node, Usage] = {}
        self._used: dict[Account, Vector] = {}
        self._unbooked: dict[Job, Vector] = {}
        """Not yet in `_used`. Most trials never ask about an account."""
        self._neighbours = fleet.neighbours

    @classmethod
    def behind(cls, fleet: Fleet, reserved: dict[Node, Reservation], unit: Unit, now: float) -> Trial:
        """For a unit that these reservations bind, were it to start now."""
        limit = unit.spec.time_limit
        return cls(fleet, reserved, inf if limit is None else now + limit)

    def copy(self) -> Trial:
        other = Trial(self.fleet, self.reserved, self.ends)
        other.among, other.touched, other.placements = self.among, self.touched.copy(), self.placements.copy()
        other._busy, other._used, other._unbooked = self._busy.copy(), self._used.copy(), self._unbooked.copy()
        if self._neighbours is not self.fleet.neighbours:
            other._neighbours = self._neighbours.trial()
        return other

    def altered(self) -> Collection[Node]:
        """The nodes for which `free` or `busy` may differ from the node's own."""
        return self.touched | self.reserved if self.reserved else self.touched

    def free(self, node: Node) -> Vector:
        free = node.free + self.touched[node] if node in self.touched else node.free
        return free - self.reserved[node].withheld(node, self.ends)[0] if node in self.reserved else free

    def busy(self, node: Node) -> Usage:
        busy = node.busy + self._busy.get(node, 0)
        return busy + self.reserved[node].withheld(node, self.ends)[1] if node in self.reserved else busy

    def rank(self, node: Node) -> float:
        return node.size.rank(node.free + self.touched[node]) if node in self.touched else node.rank

    def used(self, account: Account) -> Vector:
        used = self._used
        while self._unbooked:
            job, amount = self._unbooked.popitem()
            for each in job.accounts:
                used[each] = used.get(each, 0) + amount
        return account.used + used[account] if account in used else account.used

    def short(self, account: Account, demand: Demand) -> Types:
        """The types in which `demand` would take the account past its maximum."""
        return account.limited and (self.used(account) + demand.need + account.trip) & account.limited & demand.types

    def gate(self, shape: Shape) -> Gate | None:
        """What the shape's neighbours have against each node, until the trial next changes."""
        return self._neighbours.gate(shape.constraints)

    def fit(self, shape: Shape, node: Node) -> Fit | None:
        """Room and devices; `Node.penalty` and `gate` say whether it may run there at all."""
        return node.fit(shape, self.free(node), self.busy(node) if node.machine else 0)

    def admits(self, shape: Shape, node: Node) -> Fit | None:
        """`fit`, if the shape may also run there."""
        fit = self.fit(shape, node)
        if fit is None or node.penalty(shape) is None or ((gate := self.gate(shape)) and gate(node)):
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
        """Take booked tasks off their nodes."""
        for task in tasks:
            assert task.node
            self._count(task, task.node, task.grant, -1)

    def spare(self, tasks: Iterable[Task]) -> None:
        """Put evicted tasks back."""
        for task in tasks:
            assert task.node
            self._count(task, task.node, task.grant, 1)

    def charge(self, job: Job, amount: Vector) -> None:
        self._unbooked[job] = self._unbooked.get(job, 0) + amount

    def _count(self, task: Task, node: Node, grant: Grant | None, times: int) -> None:
        amount = task.shape.need * times
        self.touched[node] = self.touched.get(node, 0) - amount
        if grant:
            self._busy[node] = self._busy.get(node, 0) + grant.load * times
        self.charge(task.job, amount)
        if constraints := task.spec.constraints:
            if self._neighbours is self.fleet.neighbours:
                self._neighbours = self._neighbours.trial()
            (self._neighbours.add if times > 0 else self._neighbours.remove)(constraints, node)
