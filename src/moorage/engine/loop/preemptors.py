"""Which of the classes that may preempt need not try. Forgetting an obstacle is always safe: it costs a visit."""

from collections.abc import Callable, Collection
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.loop.closed_domains import ClosedDomains
from moorage.engine.loop.outranked import Outranked
from moorage.engine.loop.retry_limit import RetryLimit
from moorage.engine.loop.victim_watch import VictimWatch
from moorage.engine.loop.with_room import WithRoom
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import by_rights
from moorage.engine.state.jobs import Unit
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import ALL, Demand, Types, Vector

if TYPE_CHECKING:
    from moorage.engine.preemption.no_victims import NoVictims

NODES_PER_FAILURE = 50
"""Asking so many nodes whom they could serve takes about as long as one failed search."""


class Preemptors:
    def __init__(self, partition: Partition, fitting: Callable[[Vector], Bitmap], closed: ClosedDomains) -> None:
        self._partition = partition
        self.watch = VictimWatch(partition, fitting, closed)
        self.limit = RetryLimit(partition.pending.index)
        self._outranked = Outranked(partition)
        self._with_room = WithRoom(partition)
        """The other obstacles of the classes in these two leave their priority out of account."""
        self._until_change: dict[Queue, tuple[Bitmap, Vector]] = {}
        """Their other obstacles hold only until a task under the queue ends, or it no longer uses this much."""
        self._by_types: dict[Types, Bitmap] = {}
        """They found no victims, and try again when a task with one of these types comes or goes."""
        self._by_guarantee: dict[Queue, tuple[Bitmap, Demand]] = {}
        """They exceed the queue's guarantee for as long as it uses this much."""
        self._may_use_less: set[Queue] = set()
        self._certain: Bitmap | None = 0
        """All those classes but the ones of the queues that may use less. None until it is worked out again."""
        self._failures: tuple[object, int] = None, 0
        """The count of allocations and the leaf at the latest failures, and how many those have been."""

    def has_obstacles(self) -> bool:
        return bool(self._by_types or self._by_guarantee or self.watch.classes)

    def rule_out(self, classes: Bitmap, unit: Unit, failure: "NoVictims") -> None:
        """The classes would fail as the unit has."""
        assert unit.job_entries
        pending_class, ignores_priority = unit.job_entries.pending_class, failure.is_outranked or bool(failure.room_on)
        if failure.room_on:
            classes = self._with_room.add(pending_class, failure.room_on, classes)
        assert pending_class.slot is not None
        self.limit.note_failure(pending_class.leaf, 1 << pending_class.slot, classes, self._partition.now)
        if failure.is_local:
            self.watch.add(classes, unit, failure.lacks_volume, ignores_priority)
            if not (ignores_priority or failure.lacks_volume) and self._has_failed_often(unit):
                index = self._partition.pending.index
                (rights,) = by_rights(pending_class)
                self.watch.add_out_of_reach(index.grouping(by_rights)[rights] & index.may_preempt, unit)
        if failure.is_outranked:
            self._outranked.add(classes, unit.job.queue)
        for each in failure.retry_queues:
            known, used = self._until_change.get(each) or (0, each.used)
            self._until_change[each] = classes | known, used
        if queue := failure.spent_guarantee:
            self._review(queue)
            known, _ = self._by_guarantee.get(queue) or (0, None)
            self._by_guarantee[queue] = classes | known, Demand(queue.used)
        else:
            self._by_types[failure.retry_types] = self._by_types.get(failure.retry_types, 0) | classes
        if self._certain is not None:
            self._certain |= self._by_guarantee[queue][0] if queue else classes

    def ruled_out(self) -> Bitmap:
        """Without those that only the watch rules out, which takes longer to ask."""
        if self._certain is None:
            sure = [failed for queue, (failed, _) in self._by_guarantee.items() if queue not in self._may_use_less]
            self._certain = reduce(or_, [*sure, *self._by_types.values()], 0)
        classes = self._certain | self.limit.skipped if self.limit.skipped else self._certain
        for queue in self._may_use_less:
            failed, used = self._by_guarantee[queue]
            if self._still_uses(queue, used):
                classes |= failed
        return classes

    def is_ruled_out(self, classes: Bitmap) -> bool:
        return bool(self.ruled_out() & classes or (self.watch.classes & classes and self.watch.ruled_out() & classes))

    def note_usage(self, queues: Collection[Queue]) -> None:
        """These queues have used less. Often a start makes up for that before any preemptor's turn comes."""
        if self._until_change:
            self._release(self._until_change.keys() & queues)
        if concerned := self._by_guarantee.keys() & queues:
            self._may_use_less, self._certain = self._may_use_less | concerned, None
        if self.watch.classes:
            self.watch.note_usage(queues)

    def follow_tasks(self) -> None:
        """Any start can make a victim, or take the room that spared a class the need of one."""
        types, self._partition.changed_types = self._partition.changed_types, 0
        if types and self.has_obstacles():
            self.note_types(types)

    def note_types(self, types: Types) -> None:
        """Tasks with these types have come or gone."""
        if self._outranked.by_scope and (released := self._outranked.released()):
            self.forget(released)
        if self._with_room.by_node and (released := self._with_room.released()):
            self.forget(released)
        if self._until_change:
            self._release([queue for queue, (_, used) in self._until_change.items() if queue.used != used])
        if types == ALL:
            self.watch.classes = 0
            self._with_room.forget(-1)
        if self._by_types:
            self._by_types = {key: failed for key, failed in self._by_types.items() if not key & types and types != ALL}
            self._certain = None

    def end_round(self, is_complete: bool) -> float:
        """Returns when the next round is needed."""
        for queue in list(self._may_use_less):
            self._review(queue)
        self.watch.end_round(is_complete)
        return self.limit.end_round(is_complete, self._partition.now)

    def forget(self, slots: Bitmap) -> None:
        self.watch.classes = except_for(self.watch.classes, slots)
        self._outranked.forget(slots)
        self._with_room.forget(slots)
        self._until_change = {
            queue: (rest, used) for queue, (own, used) in self._until_change.items() if (rest := except_for(own, slots))
        }
        self._by_types = {key: rest for key, failed in self._by_types.items() if (rest := except_for(failed, slots))}
        for queue, (failed, used) in list(self._by_guarantee.items()):
            if rest := except_for(failed, slots):
                self._by_guarantee[queue] = rest, used
            else:
                del self._by_guarantee[queue]
                self._may_use_less.discard(queue)
        self._certain = None

    def _has_failed_often(self, unit: Unit) -> bool:
        """Whether the leaf's failures since the last allocation have cost about as much as asking every node."""
        state, count = (self._partition.allocations, unit.job.queue), 1
        if self._failures[0] == state:
            count += self._failures[1]
        is_often = count > 1 + len(self._partition.node_set.nodes) // NODES_PER_FAILURE
        self._failures = state, 0 if is_often else count
        return is_often

    def _release(self, queues: Collection[Queue]) -> None:
        if queues:
            self.forget(reduce(or_, [self._until_change.pop(queue)[0] for queue in queues]))

    def _review(self, queue: Queue) -> None:
        if queue in self._may_use_less:
            self._may_use_less.remove(queue)
            self._certain = None
            if not self._still_uses(queue, self._by_guarantee[queue][1]):
                del self._by_guarantee[queue]

    def _still_uses(self, queue: Queue, used: Demand) -> bool:
        """Terminating tasks count as gone, but `used` includes them."""
        return not self._partition.terminating and used.fits(queue.used)
