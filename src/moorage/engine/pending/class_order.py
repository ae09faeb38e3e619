"""The first class in scheduling order among any bitmap of indexed classes."""

from functools import partial
from operator import attrgetter
from typing import cast

from moorage.engine.bitmaps.order_index import GroupOrder
from moorage.engine.bitmaps.slots import Bitmap
from moorage.engine.pending.classes import PendingClass, QueueHeap
from moorage.engine.pending.leaf_order import LeafOrder
from moorage.engine.state.job_orders import Responsive

MAX_COMPARED = 3
"""So few candidates are compared one by one."""
MAX_UNPLACED_SLOT = 256
"""A class in a low slot gets its place only when a query needs that. In a large index that would be a long step."""


_sibling_key = attrgetter("key")


class ClassOrder:
    def __init__(self, root: QueueHeap, classes: list[PendingClass | None]) -> None:
        self._root = root
        self._classes = cast(list[PendingClass], classes)  # Only the slots of candidates are read.
        self._children: dict[QueueHeap, GroupOrder[QueueHeap]] = {}
        self._leaves: dict[QueueHeap, LeafOrder] = {}

    def in_leaf(self, leaf: QueueHeap) -> Bitmap:
        return self._leaves[leaf].slots.bitmap() if leaf in self._leaves else 0

    def add(self, slot: int, pending_class: PendingClass, now: float) -> None:
        parent = self._root
        for child in pending_class.leaf.path:
            if (children := self._children.get(parent)) is None:
                children = self._children[parent] = GroupOrder()
            children.add(child, slot)
            child.is_indexed, parent = True, child
        if (leaf := self._leaves.get(parent)) is None:
            leaf = self._leaves[parent] = LeafOrder()
        leaf.slots.add(slot)
        if pending_class.user:
            leaf.users.add(pending_class.user, slot)
            if slot >= MAX_UNPLACED_SLOT:
                leaf.users.catch_up(partial(parent.queue.order.user_key, now=now))
        if slot < MAX_UNPLACED_SLOT:
            leaf.misplaced |= 1 << slot
        else:
            leaf.place(slot, pending_class, now)

    def remove(self, slot: int, pending_class: PendingClass) -> None:
        parent = self._root
        for child in pending_class.leaf.path:
            children = self._children[parent]
            children.remove(child, slot)
            child.is_indexed, parent = child in children.groups, child
        leaf = self._leaves[parent]
        leaf.slots.remove(slot)
        leaf.displace(slot)
        if pending_class.user:
            leaf.users.remove(pending_class.user, slot)

    def forget(self, queue_heap: QueueHeap) -> None:
        """The queue is gone."""
        self._children.pop(queue_heap, None)
        self._leaves.pop(queue_heap, None)

    def reorder(self, item: PendingClass | QueueHeap) -> None:
        """Its key has changed."""
        if isinstance(item, PendingClass):
            if item.slot is not None:
                self._leaves[item.leaf].misplaced |= 1 << item.slot
        elif item.is_indexed and item.parent:
            self._children[item.parent].reorder(item)

    def reorder_user(self, queue_heap: QueueHeap, user: str) -> None:
        """The user's history in a leaf has changed."""
        if leaf := self._leaves.get(queue_heap):
            leaf.users.reorder(user)

    def reorder_users(self, queue_heap: QueueHeap) -> None:
        """The history of all the leaf's users has been replaced."""
        for user in self._leaves[queue_heap].users.groups if queue_heap in self._leaves else ():
            self.reorder_user(queue_heap, user)

    def reorder_all(self) -> None:
        """The measure of every share has changed."""
        for queue_heap, leaf in self._leaves.items():
            if isinstance(queue_heap.queue.order, Responsive):
                leaf.misplaced = leaf.slots.bitmap()

    def first(self, candidates: Bitmap, now: float) -> PendingClass:
        """There must be a candidate."""
        classes, parent = self._classes, self._root
        while candidates != 1 << (last := candidates.bit_length() - 1):
            if last < MAX_UNPLACED_SLOT and candidates.bit_count() <= MAX_COMPARED:
                return self._first_of_few(candidates, now)
            # A parent that a reload has made a leaf keeps its children while they have jobs, after its own.
            if parent.classes and (own := self.in_leaf(parent) & candidates if parent.queue.children else candidates):
                return self._leaves[parent].first(own, classes, now)
            candidates = self._children[parent].lowest(candidates, _sibling_key)
            parent = classes[candidates.bit_length() - 1].leaf.path[len(parent.path)]
        return classes[last]

    def _first_of_few(self, candidates: Bitmap, now: float) -> PendingClass:
        ranked = []
        while candidates:
            pending_class = self._classes[last := candidates.bit_length() - 1]
            ranked.append((pending_class.rank(now), pending_class))
            candidates ^= 1 << last
        return min(ranked)[1]
