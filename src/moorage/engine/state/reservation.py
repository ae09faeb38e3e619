"""A reservation on nodes, and what it withholds from the units that rank behind its holder."""

from bisect import bisect_right
from math import inf
from operator import attrgetter

from msgspec import Struct

from moorage.engine.state.jobs import Task, by_deadline
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import NodeCache, NodeShare
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, at_least_zero
from moorage.model.constraints import Constraints

STALL_AFTER = 3600.0
NO_SHARE: NodeShare = 0, 0
_need = attrgetter("shape.need")


class EarliestStart(Struct):
    start: float
    """The start that time limits give; infinite where it is unknown."""
    shares: dict[Node, NodeShare]
    awaited: int
    """How many tasks must end first."""
    constraints: list[tuple[Constraints, Node]]
    """The constraints of the members that have any, with their nodes."""


class Reservation(Struct, eq=False):
    job_id: str
    shape: Shape
    waiting_since: float
    start: float
    shares: dict[Node, NodeShare]
    constraints: list[tuple[Constraints, Node]]
    since: float = 0.0
    """When it took these nodes."""
    is_in_small_pool: bool = False
    expiry: float = inf

    # What it was computed from, so that a later round can tell whether it is still the best.
    change_seq: int = 0
    version: int = 0
    node_caches: dict[Node, NodeCache] = {}
    """Of its own nodes, and of those where its volumes were in use."""
    had_wide_rules: bool = False
    contested_nodes: list[Node] = []
    """Nodes that offered an earlier start but were reserved for others."""

    def withheld(self, node: Node, ends: float) -> NodeShare:
        """What a task that would end at `ends` may not use of the node's free capacity and devices."""
        if ends <= self.start < inf:
            return NO_SHARE
        need, load = share = self.shares[node]
        cache = (node.cache or node.cached()).withheld
        if known := cache.get(key := (self.start, share)):
            return known
        if self.start < inf:
            tasks = node.tasks_by_deadline()
            returned = sum(map(_need, tasks[: bisect_right(tasks, self.start, key=by_deadline)]))
        else:
            # Any of the tasks may end first, so only those that the holder cannot start beside are counted on.
            ending = [task.shape.need for task in node.tasks if is_expected_to_end(task)]
            holder, emptied = Demand(need), node.free + sum(ending)
            returned = sum([each for each in ending if holder.short(emptied - each)])
        return cache.put(key, (at_least_zero(need - returned), load))

    def set_since(self, since: float) -> None:
        self.since = since
        if self.start == inf:
            since = max(since, *[node.registered_at for node in self.shares])
            self.expiry = stalls_at(since, self.waiting_since, max([node.last_end for node in self.shares]))


class ReservedNodes(dict[Node, Reservation]):
    """The reservations that bind a unit, by node."""

    with_constraints: tuple[Reservation, ...] = ()

    def add(self, reservation: Reservation) -> None:
        for node in reservation.shares:
            self[node] = reservation
        if reservation.constraints:
            self.with_constraints += (reservation,)


NOTHING_RESERVED = ReservedNodes()


def stalls_at(since: float, waiting_since: float, last_end: float) -> float:
    """When a reservation with an unknown start is given up, if nothing that it waits for ends before.

    The allowance grows with the holder's wait, so the holder starts however long the tasks are, and the capacity that
    stands idle for it is in proportion to that wait.
    """
    return max(since + STALL_AFTER, last_end + max(STALL_AFTER, 2 * (last_end - waiting_since)))


def is_expected_to_end(task: Task) -> bool:
    return not task.spec.service or task.deadline < inf
