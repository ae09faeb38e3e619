"""Classes whose priority gives them no right to evict, until a task of lower priority starts."""

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.partition.partition import Partition
from moorage.engine.state.preemption_rights import priority_scope_of
from moorage.engine.state.queues import Queue


class Outranked:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self.by_scope: dict[Queue, Bitmap] = {}
        """By the queue under which they may evict lower priorities."""
        self._with_offsets: Bitmap = 0

    def add(self, classes: Bitmap, leaf: Queue) -> None:
        scope = priority_scope_of(leaf)
        assert scope
        self.by_scope[scope] = self.by_scope.get(scope, 0) | classes
        if _has_offsets(leaf):
            self._with_offsets |= classes

    def released(self) -> Bitmap:
        """The classes that a task has given a right since the last call."""
        index, classes = self._partition.pending.index, 0
        for leaf, priority in self._partition.node_prices.catch_up().take_lowered().items():
            waiting = 0
            for queue in leaf.path_to_root:
                waiting |= self.by_scope.get(queue, 0)
            if waiting and not _has_offsets(leaf):
                waiting = except_for(waiting, except_for(index.of_priority_at_most(priority), self._with_offsets))
            classes |= waiting
        return classes & index.all

    def forget(self, slots: Bitmap) -> None:
        self._with_offsets = except_for(self._with_offsets, slots)
        self.by_scope = {scope: rest for scope, own in self.by_scope.items() if (rest := except_for(own, slots))}


def _has_offsets(leaf: Queue) -> bool:
    return any(queue.policy.properties.adjusts_priorities for queue in leaf.path_to_root)
