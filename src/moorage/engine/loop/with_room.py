"""Classes whose priority gives them no right to evict, because they fit in room that is reserved for others."""

from functools import reduce
from operator import or_

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import by_constraints, smallest_member
from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.node import Node


class WithRoom:
    """Tracks the changes of nodes and of rules between tasks. `Preemptors` tracks those of quotas."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._index = partition.pending.index
        self.by_node: dict[Node, Bitmap] = {}
        self._seen: dict[Node, object] = {}
        """The state in which each of those nodes had the room."""

    def add(self, pending_class: PendingClass, nodes: tuple[Node, ...], among: Bitmap) -> Bitmap:
        """The class fits on the nodes together. Returns it, with those among the others that surely fit on one."""
        assert pending_class.slot is not None
        found = 1 << pending_class.slot
        for node in nodes:
            classes = 1 << pending_class.slot | self._also_fitting(node, pending_class, among)
            self.by_node[node] = self.by_node.get(node, 0) | classes
            self._seen.setdefault(node, node.cached())
            found |= classes
        return found

    def released(self) -> Bitmap:
        """The classes that may have lost their room since the last call."""
        lost = 0
        for node, classes in self.by_node.items():
            if node.cache is not self._seen[node]:
                self._seen[node] = node.cached()
                lost |= except_for(classes, self._lone_tasks_on(node))
        if self._partition.node_set.inter_task.changes:
            lost |= self._kept_out()
        return lost

    def forget(self, slots: Bitmap) -> None:
        self.by_node = {node: rest for node, own in self.by_node.items() if (rest := except_for(own, slots))}
        self._seen = {node: self._seen[node] for node in self.by_node}

    def _also_fitting(self, node: Node, pending_class: PendingClass, among: Bitmap) -> Bitmap:
        index, node_set = self._index, self._partition.node_set
        if node_set.inter_task.filter_for(None):
            return 0
        among &= index.grouping(by_constraints)[frozenset([None])] & self._lone_tasks_on(node)
        for quota in pending_class.leaf.queue.path_to_root:
            if among and quota.limited_mask:
                among = except_for(among, index.exceeding(among, quota.max_vector - quota.used, quota.limited_mask))
        return index.pools.allowed_on(node, among, node_set.spec_version)

    def _lone_tasks_on(self, node: Node) -> Bitmap:
        """None on a node with devices or kubelet refusals, where amounts alone do not decide what fits."""
        if node.machine or node.refused:
            return 0
        return except_for(self._index.column(smallest_member).fitting(node.free), self._index.gangs)

    def _kept_out(self) -> Bitmap:
        """The classes whose rules count a task that has come or gone near their room, or that its rules may count."""
        node_set, everyone, lost = self._partition.node_set, reduce(or_, self.by_node.values()), 0
        if node_set.inter_task.changes.is_incomplete:
            return everyone
        by_id = {node.id: classes for node, classes in self.by_node.items()}
        for constraints, node, _ in node_set.inter_task.changes:
            for scope, classes in self._index.rules.freed_by(constraints, everyone):
                lost |= classes & (by_id.get(node.id, 0) if node_set.is_alone_in(node, scope) else everyone)
        return lost
