"""Preemptors that have found no victims, and the few changes that can help them.

Such a class needs a node on which more can be freed than before, or a queue that has borrowed more. So, as with classes
that have no room, only what changes is asked, and the classes that it may help are forgotten when the round is over.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import product

from msgspec.structs import replace

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.loop.closed_domains import ClosedDomains
from moorage.engine.loop.priority_floor import PriorityFloor
from moorage.engine.loop.victim_reach import VictimReach
from moorage.engine.partition.partition import Partition
from moorage.engine.planning.commit import after_terminations
from moorage.engine.state.jobs import Unit
from moorage.engine.state.node import Node
from moorage.engine.state.preemption_rights import has_priority_rights, priority_scope_of
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Vector, at_least_zero, lanes_of, smaller_of

MAX_NODES_WATCHED = 24
"""Past so many changed nodes, trying the classes again costs less than asking each node."""
MAX_LENT_NODES = 256
"""The same for the nodes of a queue that has borrowed more, which happens less often."""


class VictimWatch:
    def __init__(self, partition: Partition, fitting: Callable[[Vector], Bitmap], closed: ClosedDomains) -> None:
        self.classes: Bitmap = 0
        self._partition = partition
        self._fitting = fitting
        self._closed = closed
        self._with_guarantee: Bitmap = 0
        self._by_scope: dict[tuple[Queue, int], Bitmap] = {}
        """The classes with another right, by the queue under which they may evict and their margin of priority."""
        self._without_volume: Bitmap = 0
        """The classes that must evict the task with their exclusive volume. Room elsewhere is of no use to them."""
        self._used: dict[Queue, Vector] = {}
        """For each queue with a guarantee, its usage when the last round ended, or less if a class failed at less."""
        self._queues: dict[Queue, None] = {}
        """The queues whose usage has changed since."""
        self._nodes = 0
        """A bitmap of the nodes that have changed since."""
        self._helped: Bitmap | None = 0
        """The classes that those changes may have helped. None if there are changes that it does not cover."""
        self._floor = PriorityFloor(partition, fitting)
        self._was_asked = False
        """In this round."""

    def add(self, classes: Bitmap, unit: Unit, lacks_volume: bool, ignores_priority: bool) -> None:
        """The classes have the same leaf and rights as the unit."""
        partition, base = self._partition, after_terminations(self._partition)
        self._catch_up()
        self.classes &= partition.pending.index.all
        if not self.classes:
            queues = partition.tree.by_path.values()
            self._used = {queue: base.used(queue) for queue in queues if queue.guarantee_mask}
            self._queues, self._nodes, self._by_scope, self._helped = {}, 0, {}, 0
            self._floor.start_afresh()
        for queue in self._queues.keys() & self._used.keys():
            self._used[queue] = smaller_of(self._used[queue], base.used(queue))
        self.classes |= classes
        self._without_volume = except_for(self._without_volume, classes) | (classes if lacks_volume else 0)
        if self._helped:
            self._helped = except_for(self._helped, classes)
        leaf, is_tied = unit.job.queue, bool(unit.shape.required_node)
        has_guarantee = leaf.guaranteed_on_path & unit.shape.types and not is_tied
        self._with_guarantee = except_for(self._with_guarantee, classes) | (classes if has_guarantee else 0)
        if is_tied or has_priority_rights(unit):
            scope = None if is_tied or unit.spec.critical else priority_scope_of(leaf)
            key = scope or partition.tree.root, int(not is_tied)
            self._by_scope[key] = except_for(self._by_scope.get(key, 0), classes) | (0 if ignores_priority else classes)

    def add_out_of_reach(self, classes: Bitmap, unit: Unit) -> None:
        """Ask every node at once about classes with the unit's leaf and rights, which would fail one after another."""
        if classes := except_for(classes, self.ruled_out()):
            self.add(classes, unit, lacks_volume=False, ignores_priority=False)
            self.classes ^= self._helped_on(self._partition.node_set.by_name(), self._reach(classes))

    def note_usage(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if queue.guarantee_mask:
                self._queues[queue], self._helped = None, None

    def ruled_out(self) -> Bitmap:
        """The classes that nothing has helped so far."""
        if self._floor.rules_out(self.classes):
            return self.classes
        self._was_asked = True
        self._catch_up()
        if self._helped is None:
            self._floor.follow_victims()
            self.classes &= self._partition.pending.index.all
            self._helped = self.classes & self._find_helped()
            if not self._helped:
                self._start_afresh()
        return except_for(self.classes, self._helped)

    def is_up_to_date(self) -> bool:
        if self._floor.is_up_to_date():
            return True
        return self._helped is not None and not self._partition.node_prices.has_changes()

    def end_round(self, is_complete: bool) -> None:
        """While no preemptor's turn comes, changes only pile up."""
        # The next round may use up what seems to help many classes now, and then none need be forgotten.
        if not is_complete and 2 * self._nodes.bit_count() < MAX_NODES_WATCHED:
            return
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

    def _reach(self, classes: Bitmap) -> VictimReach:
        base = after_terminations(self._partition)
        return VictimReach(self._partition, base, self._fitting, self._closed, classes, scope=None)

    def _find_helped(self) -> Bitmap:
        if self._nodes < 0 or self._nodes.bit_count() > MAX_NODES_WATCHED:
            return -1
        reach = self._reach(self.classes)
        helped = self._helped_on(list(self._partition.victims.nodes_in(self._nodes)), reach)
        for queue in self._queues:
            used = reach.base.used(queue)
            grown = at_least_zero(used - self._used.get(queue, 0))
            if queue.above_guarantee(used) and grown & lanes_of(queue.guarantee_mask):
                helped |= self._helped_by_borrowing(queue, replace(reach, classes=except_for(self.classes, helped)))
        return helped

    def _helped_by_borrowing(self, queue: Queue, reach: VictimReach) -> Bitmap:
        """A queue's guarantee was never in the way of its own classes."""
        pending = self._partition.pending
        for leaf in filter(None, map(pending.heaps.get, queue.walk())):
            reach = replace(reach, classes=except_for(reach.classes, pending.index.order.in_leaf(leaf)))
        if not reach.classes:
            return 0
        lowest, nodes = reach.within(queue)
        if nodes.bit_count() > MAX_LENT_NODES:
            return reach.of_priority_at_least(lowest)
        return self._helped_on(list(self._partition.victims.nodes_in(nodes & ~self._nodes)), reach)

    def _helped_on(self, nodes: list[Node], reach: VictimReach) -> Bitmap:
        helped = 0
        for each in self._by_right(nodes, reach):
            if without_volume := each.classes & self._without_volume:
                helped |= each.could_take_a_volume(nodes, without_volume)
            if classes := each.classes ^ without_volume:
                helped |= replace(each, classes=classes).could_start_on(nodes)
        return helped

    def _by_right(self, nodes: list[Node], reach: VictimReach) -> Iterator[VictimReach]:
        """A unit evicts by one right at a time. One with no victim on the nodes can still be helped by free room."""
        partition, asked = self._partition, reach.classes & self._with_guarantee
        yield replace(reach, classes=asked, scope=partition.tree.root, is_guarded=True)
        if self._by_scope:
            leaves = {victim.group.queue for node in nodes for victim in partition.victims.holdings.get(node, ())}
            for scope, margin in product({queue for leaf in leaves for queue in leaf.path_to_root}, (0, 1)):
                if classes := reach.classes & self._by_scope.get((scope, margin), 0):
                    asked |= classes
                    yield replace(reach, classes=classes, scope=scope, margin=margin)
        yield replace(reach, classes=reach.classes ^ asked)
