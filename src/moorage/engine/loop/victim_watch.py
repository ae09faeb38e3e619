"""Preemptors that have found no victims, and the few changes that can help them.

Such a class needs a node on which more can be freed than before, or a queue that has borrowed more. So, as with classes
that have no room, only what changes is asked, and the classes that it may help are forgotten when the round is over.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import groupby
from operator import itemgetter, or_

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.partition.partition import Partition
from moorage.engine.planning.commit import after_terminations
from moorage.engine.state.jobs import Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.preemption_rights import has_priority_rights
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Demand, Vector, at_least_zero, lanes_of, larger_of, smaller_of
from moorage.engine.victims.victim import NEVER_A_VICTIM

_priority = itemgetter(0)
LOWEST_PRIORITY = -(2**31)
MAX_NODES_WATCHED = 24
"""Past so many changed nodes, trying the classes again costs less than asking each node."""
MAX_LENT_NODES = 256
"""The same for the nodes of a queue that has borrowed more, which happens less often."""


class VictimWatch:
    def __init__(self, partition: Partition, fitting: Callable[[Vector], Bitmap]) -> None:
        self.classes: Bitmap = 0
        self._partition = partition
        self._fitting = fitting
        self._unguarded: Bitmap = 0
        """The classes that may evict in their own queue or whatever is guaranteed, so that every victim counts."""
        self._used: dict[Queue, Vector] = {}
        """For each queue with a guarantee, its usage when the last round ended, or less if a class failed at less."""
        self._queues: dict[Queue, None] = {}
        """The queues whose usage has changed since."""
        self._nodes = 0
        """A bitmap of the nodes that have changed since."""
        self._helped: Bitmap | None = 0
        """The classes that those changes may have helped. None if there are changes that it does not cover."""
        self._has_offsets = False
        self._was_asked = False
        """In this round."""

    def add(self, classes: Bitmap, unit: Unit) -> None:
        """The classes have the same leaf and rights as the unit."""
        partition, base = self._partition, after_terminations(self._partition)
        self._catch_up()
        self.classes &= partition.pending.index.all
        if not self.classes:
            queues = partition.tree.by_path.values()
            self._used = {queue: base.used(queue) for queue in queues if queue.guarantee_mask}
            self._has_offsets = any(map(_adjusts_priorities, queues))
            self._queues, self._nodes, self._unguarded, self._helped = {}, 0, 0, 0
        for queue in self._queues.keys() & self._used.keys():
            self._used[queue] = smaller_of(self._used[queue], base.used(queue))
        self._has_offsets = self._has_offsets or any(map(_adjusts_priorities, unit.job.queue.path_to_root))
        self.classes |= classes
        if self._helped:
            self._helped = except_for(self._helped, classes)
        if has_priority_rights(unit) or unit.shape.required_node:
            self._unguarded |= classes

    def note_usage(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if queue.guarantee_mask:
                self._queues[queue], self._helped = None, None

    def ruled_out(self) -> Bitmap:
        """The classes that nothing has helped so far."""
        self._was_asked = True
        self._catch_up()
        if self._helped is None:
            self.classes &= self._partition.pending.index.all
            self._helped = self.classes & self._find_helped()
            if not self._helped:
                self._start_afresh()
        return except_for(self.classes, self._helped)

    def is_up_to_date(self) -> bool:
        return self._helped is not None and not self._partition.node_prices.has_changes()

    def end_round(self) -> None:
        """While no preemptor's turn comes, changes only pile up."""
        if self._was_asked and self.classes:
            self.classes = self.ruled_out()
            self._start_afresh()
        self._was_asked = False
        if len(self._used) > 2 * len(self._partition.tree.by_path):
            self.classes = 0  # Deleted queues have piled up, and `add` drops them.

    def _start_afresh(self) -> None:
        if self._queues:
            base = after_terminations(self._partition)
            self._used.update({queue: base.used(queue) for queue in self._queues})
        self._queues, self._nodes, self._helped = {}, 0, 0

    def _catch_up(self) -> None:
        nodes, leaves = self._partition.node_prices.take_changes()
        if nodes:
            self._nodes, self._helped = self._nodes | nodes, None
        for leaf in leaves:
            self.note_usage(leaf.path_to_root)
            self._has_offsets = self._has_offsets or any(map(_adjusts_priorities, leaf.path_to_root))

    def _find_helped(self) -> Bitmap:
        base, helped, nodes = after_terminations(self._partition), 0, self._nodes
        if nodes < 0 or nodes.bit_count() > MAX_NODES_WATCHED:
            return -1
        for queue in self._queues:
            used = base.used(queue)
            if queue.above_guarantee(used) and at_least_zero(used - self._used.get(queue, 0)) & lanes_of(
                queue.guarantee_mask
            ):
                lowest, lent = self._within_reach(queue)
                if lent.bit_count() > MAX_LENT_NODES:
                    helped |= self._of_priority_at_least(lowest)
                else:
                    nodes |= lent
        changed = list(self._partition.victims.nodes_in(nodes))
        helped |= self._helped_by([step for node in changed for step in self._rooms(node, base, is_guarded=True)])
        if self._unguarded:
            steps = [step for node in changed for step in self._rooms(node, base, is_guarded=False)]
            helped |= self._unguarded & self._helped_by(steps)
        return helped

    def _helped_by(self, steps: list[tuple[int, Vector]]) -> Bitmap:
        """The classes that fit in a room and have the priority for it. Most rooms are outdone by an earlier one."""
        helped, asked = 0, list[Vector]()
        for priority, room in sorted(steps, key=lambda step: (step[0], -step[1])):
            if not any(map(Demand(at_least_zero(room)).fits, asked)):
                if not (reaching := self._of_priority_at_least(priority)):
                    break
                helped |= reaching & self._fitting(room)
                asked.insert(0, at_least_zero(room))
        return helped

    def _rooms(self, node: Node, base: Plan, is_guarded: bool) -> Iterator[tuple[int, Vector]]:
        """What would be free on the node without the victims up to each priority. Fences are ignored."""
        holdings = self._partition.victims.holdings.get(node, {}).values()
        steps: list[tuple[int, Vector, Queue | None]] = []
        for holding in holdings:
            victim, queue = holding.victim, holding.victim.group.queue
            if victim.group.protection == NEVER_A_VICTIM:
                continue
            if not (is_guarded and victim.demand.types & queue.guarantee_mask):
                steps.append((victim.priority, holding.need, None))
            elif victim.demand.types & queue.above_guarantee(used := base.used(queue)):
                is_last = not (victim.gang or queue.above_guarantee(used - holding.need))
                steps.append((victim.priority, holding.need, queue if is_last else None))
        room = base.free(node)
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

    def _within_reach(self, queue: Queue) -> tuple[int, int]:
        """The lowest priority under the queue, and the nodes of those of its victims that any class can reach."""
        lowest, nodes, groups = -LOWEST_PRIORITY, 0, self._partition.victims.groups
        for group in [group for leaf in queue.walk() for group in groups.get(leaf, {}).values()]:
            lowest = min(lowest, group.priorities[0])
            out_of_reach = bisect_left(group.priorities, True, key=self._is_out_of_reach)
            nodes = reduce(or_, map(group.nodes.__getitem__, group.priorities[:out_of_reach]), nodes)
        return lowest, nodes

    def _is_out_of_reach(self, priority: int) -> bool:
        return not self._of_priority_at_least(priority)

    def _of_priority_at_least(self, priority: int) -> Bitmap:
        """Among the watched classes."""
        if self._has_offsets or priority <= LOWEST_PRIORITY:
            return self.classes
        return except_for(self.classes, self._partition.pending.index.of_priority_at_most(priority - 1))


def _adjusts_priorities(queue: Queue) -> bool:
    properties = queue.policy.properties
    return properties.priority_fence or properties.priority_offset != 0
