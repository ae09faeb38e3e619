"""Which waiting classes could make room on some nodes by evicting. It may name too many, but never too few."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import chain, groupby
from operator import itemgetter, or_

from msgspec import Struct

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.loop.closed_domains import ClosedDomains
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import LIMITED, MIXED, RESTRICTED, by_restriction
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import LargestRooms, Vector, larger_of
from moorage.engine.victims.victim import NEVER_A_VICTIM, Victim
from moorage.model.constraints import Constraints

_priority, _room = itemgetter(0), itemgetter(1)
LOWEST_PRIORITY = -(2**31)

_Room = tuple[int, Vector]
"""A priority, and what would be free on a node without its victims up to that."""


class VictimReach(Struct):
    """For one moment. Fences are ignored."""

    partition: Partition
    base: Plan
    fitting: Callable[[Vector], Bitmap]
    closed: ClosedDomains
    classes: Bitmap
    scope: Queue | None
    """The victims are under this queue. With None there are none."""
    margin: int = 0
    """By how much a class must outrank a victim."""
    is_guarded: bool = False
    """Whether their queues' guarantees protect the victims."""

    def could_start_on(self, nodes: list[Node]) -> Bitmap:
        index, spec_version = self.partition.pending.index, self.partition.node_set.spec_version
        rooms = {node: list(self._rooms(node)) for node in nodes}
        found = self._fitting_any(chain(*rooms.values()), self.classes)
        doubtful = found and found & index.grouping(by_restriction)[RESTRICTED]
        for node in nodes:
            if not doubtful:
                break
            allowed = index.pools.allowed_on(node, doubtful, spec_version)
            if allowed and (allowed := except_for(allowed, self._kept_off(node, allowed))):
                doubtful ^= self._fitting_any(rooms[node], allowed)
        return found ^ doubtful

    def could_take_a_volume(self, nodes: list[Node], among: Bitmap) -> Bitmap:
        """The classes that could evict a task on these nodes with which they share a volume."""
        rules, found = self.partition.pending.index.rules, 0
        for node in nodes:
            for constraints, victim in self._constrained_tasks(node):
                if constraints.volumes and (sharing := among & rules.sharing_a_volume(constraints)):
                    found |= sharing & self._able_to_evict(victim)
        return found

    def within(self, queue: Queue) -> tuple[int, int]:
        """The lowest priority under the queue, and the nodes of those of its victims that any class can reach."""
        lowest, nodes, groups = -LOWEST_PRIORITY, 0, self.partition.victims.groups
        for group in [group for leaf in queue.walk() for group in groups.get(leaf, {}).values()]:
            lowest = min(lowest, group.priorities[0])
            out_of_reach = bisect_left(group.priorities, True, key=self._is_out_of_reach)
            nodes = reduce(or_, map(group.nodes.__getitem__, group.priorities[:out_of_reach]), nodes)
        return lowest, nodes

    def of_priority_at_least(self, priority: int) -> Bitmap:
        if self.partition.tree.adjusts_priorities or priority <= LOWEST_PRIORITY:
            return self.classes
        return except_for(self.classes, self.partition.pending.index.of_priority_at_most(priority - 1))

    def _is_out_of_reach(self, priority: int) -> bool:
        return not self.of_priority_at_least(priority)

    def _fitting_any(self, rooms: Iterable[_Room], among: Bitmap) -> Bitmap:
        """The classes that fit in a room and have the priority for it. Most rooms are outdone by an earlier one."""
        found, largest = 0, LargestRooms()
        for priority, room in sorted(sorted(rooms, key=_room, reverse=True), key=_priority):
            if largest.add(room):
                if not (reaching := among & self.of_priority_at_least(priority)):
                    break
                found |= reaching & self.fitting(room)
        return found

    def _rooms(self, node: Node) -> Iterator[_Room]:
        steps: list[tuple[int, Vector, Queue | None]] = []
        for holding in self.partition.victims.holdings.get(node, {}).values():
            victim, queue = holding.victim, holding.victim.group.queue
            if not self._is_protected(victim):
                is_last = self._is_under_guarantee(victim) and not (
                    victim.gang or queue.above_guarantee(self.base.used(queue) - holding.need)
                )
                steps.append((victim.priority + self.margin, holding.need, queue if is_last else None))
        room = self.base.free(node)
        yield LOWEST_PRIORITY, room
        # Of the victims that would each end their queue's borrowing, only one can go.
        last: dict[Queue, Vector] = {}
        for priority, equals in groupby(sorted(steps, key=_priority), _priority):
            for _, need, lender in equals:
                if lender:
                    last[lender] = larger_of(last.get(lender, 0), need)
                else:
                    room += need
            yield priority, room + sum(last.values())

    def _kept_off(self, node: Node, among: Bitmap) -> Bitmap:
        """The classes that conflict with a task on the node which they cannot evict."""
        index, closed = self.partition.pending.index, 0
        for constraints, victim in self._constrained_tasks(node):
            if conflicting := among & index.rules.kept_off_by(constraints, node):
                closed |= except_for(conflicting, self._able_to_evict(victim))
        return (closed and except_for(closed, index.grouping(by_restriction)[MIXED])) | self._stay_closed(node, among)

    def _stay_closed(self, node: Node, among: Bitmap) -> Bitmap:
        """The lone tasks to which the node is known to be closed, and that no victim on it is in the way of.

        One that a maximum refuses may also evict on other nodes.
        """
        index = self.partition.pending.index
        if self.partition.terminating or self.partition.dirty:  # `closed` knows only of ends before the round began.
            return 0
        if not (closed := except_for(self.closed.among(among, node), index.gangs)):
            return 0
        for victim in self.partition.victims.holdings.get(node, ()):
            if not self._is_protected(victim):
                for constraints in {task.spec.constraints for task in victim.all_tasks()}:
                    for _, classes in index.rules.freed_by(constraints, 0) if constraints else ():
                        closed = except_for(closed, classes)
        return except_for(closed, index.grouping(by_restriction)[LIMITED])

    def _constrained_tasks(self, node: Node) -> Iterator[tuple[Constraints, Victim]]:
        """Elastic tasks are left out, since they can also go with their gang."""
        for holding in self.partition.victims.holdings.get(node, {}).values():
            for task in holding.tasks:
                if task.spec.constraints and not task.elastic_gang:
                    yield task.spec.constraints, holding.victim

    def _able_to_evict(self, victim: Victim) -> Bitmap:
        return 0 if self._is_protected(victim) else self.of_priority_at_least(victim.priority + self.margin)

    def _is_under_guarantee(self, victim: Victim) -> bool:
        """An elastic task can also go with its gang, which is judged as a whole."""
        is_named = self.is_guarded and victim.demand.types & victim.group.queue.guarantee_mask
        return bool(is_named) and not victim.tasks[0].elastic_gang

    def _is_protected(self, victim: Victim) -> bool:
        queue = victim.group.queue
        if victim.group.protection == NEVER_A_VICTIM or self.scope not in queue.path_to_root:
            return True
        return self._is_under_guarantee(victim) and not victim.demand.types & queue.above_guarantee(
            self.base.used(queue)
        )
