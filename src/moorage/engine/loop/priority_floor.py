"""A quick proof that failed preemptors would fail again: they outrank no task, and no free room has come for them.

Where work starts in the order of its priority, that holds after nearly every start, and no victim need be indexed.
"""

from collections.abc import Callable

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.partition.partition import Partition
from moorage.engine.vectors import Vector


class PriorityFloor:
    def __init__(self, partition: Partition, fitting: Callable[[Vector], Bitmap]) -> None:
        self._partition = partition
        self._fitting = fitting
        self._change_seq = -1
        """The position in the log of nodes up to which no free room has been of use."""
        self._allocations = -1
        """The partition's count at the latest proof."""

    def rules_out(self, classes: Bitmap) -> bool:
        partition, index = self._partition, self._partition.pending.index
        if partition.terminating or partition.tree.adjusts_priorities:
            return False
        classes &= index.all
        if except_for(classes, index.of_priority_at_most(partition.lowest_priority - 1)):
            return False
        for node in partition.node_set.changed_since(self._change_seq):
            if classes & self._fitting(node.free):
                return False
        self._allocations, self._change_seq = partition.allocations, partition.node_set.change_seq
        return True

    def is_up_to_date(self) -> bool:
        partition = self._partition
        return self._allocations == partition.allocations and self._change_seq == partition.node_set.change_seq

    def start_afresh(self) -> None:
        """All the classes have failed on the nodes as they are now."""
        self._change_seq = self._partition.node_set.change_seq

    def follow_victims(self) -> None:
        """A nominated task is not in the victim index yet, and a gang of mixed priorities is there with its highest."""
        partition = self._partition
        if not (partition.nominations or partition.victims.shielding_types):
            partition.lowest_priority = partition.victims.lowest_priority()
