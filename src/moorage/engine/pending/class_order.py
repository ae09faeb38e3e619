"""The first class in scheduling order among any bitmap of indexed classes."""

from operator import attrgetter
from typing import cast

from moorage.engine.bitmaps.group_order import GroupOrder
from moorage.engine.bitmaps.slots import Bitmap
from moorage.engine.pending.classes import PendingClass, QueueHeap
from moorage.engine.pending.leaf_order import LeafOrder
from moorage.engine.state.job_orders import Responsive

MAX_PLACED_BY_A_QUERY = 2000
"""After all the keys have changed. More classes get their new places in small steps, before the next query."""
SLOTS_AT_A_TIME = 32
_sibling_key = attrgetter("key")


class ClassOrder:
    def __init__(self, root: QueueHeap, classes: list[PendingClass | None]) -> None:
        self._root = root
        self._classes = cast(list[PendingClass], classes)  # Only the slots of candidates are read.
        self._children: dict[QueueHeap, GroupOrder[QueueHeap]] = {}
        self._leaves: dict[QueueHeap, LeafOrder] = {}
        self.slots_to_review = 0
        """Slots below this may be misplaced. An explanation never lowers it, so that it cannot move a slice's end."""

    def in_leaf(self, leaf: QueueHeap) -> Bitmap:
        return self._leaves[leaf].slots.bitmap() if leaf in self._leaves else 0

    def add(self, slot: int, pending_class: PendingClass, now: float) -> None:
        parent = self._root
        for child in pending_class.leaf.path:
            if (children := self._children.get(parent)) is None:
                children = self._children[parent] = GroupOrder(parent.reordered_children, has_ties=False)
            children.add(child, slot)
            child.is_indexed, parent = True, child
        if (leaf := self._leaves.get(parent)) is None:
            leaf = self._leaves[parent] = LeafOrder(self._classes, parent.queue)
        leaf.add(slot, pending_class, now)

    def remove(self, slot: int, pending_class: PendingClass) -> None:
        parent = self._root
        for child in pending_class.leaf.path:
            child.is_indexed, parent = self._children[parent].remove(child, slot), child
        self._leaves[parent].remove(slot, pending_class)

    def forget(self, queue_heap: QueueHeap) -> None:
        """The queue is gone."""
        self._children.pop(queue_heap, None)
        self._leaves.pop(queue_heap, None)

    def reorder(self, pending_class: PendingClass) -> None:
        """Its key has changed."""
        if pending_class.slot is not None:
            self._leaves[pending_class.leaf].misplaced |= 1 << pending_class.slot

    def reorder_user(self, queue_heap: QueueHeap, user: str) -> None:
        """The user's history in a leaf has changed."""
        if (leaf := self._leaves.get(queue_heap)) and user in leaf.users.groups:
            leaf.users.changed[user] = None

    def reorder_users(self, queue_heap: QueueHeap) -> None:
        """The history of all the leaf's users has been replaced."""
        for user in self._leaves[queue_heap].users.groups if queue_heap in self._leaves else ():
            self.reorder_user(queue_heap, user)

    def reorder_all(self) -> None:
        """The measure of every share has changed."""
        count = 0
        for queue_heap, leaf in self._leaves.items():
            if isinstance(queue_heap.queue.order, Responsive):
                leaf.misplaced = leaf.slots.bitmap()
                count += leaf.misplaced.bit_count()
        self.slots_to_review = len(self._classes) if count > MAX_PLACED_BY_A_QUERY else 0

    def review_some(self, now: float) -> int:
        """Returns the steps that this counts as."""
        end, self.slots_to_review = self.slots_to_review, max(0, self.slots_to_review - SLOTS_AT_A_TIME)
        slots = (1 << end) - (1 << self.slots_to_review)
        for each in {each.leaf: None for each in self._classes[self.slots_to_review : end] if each}:
            leaf = self._leaves[each]
            leaf.place_again(leaf.misplaced & slots & leaf.slots.bitmap(), now)
        return SLOTS_AT_A_TIME

    def first(self, candidates: Bitmap, now: float) -> PendingClass:
        """There must be a candidate."""
        classes, parent = self._classes, self._root
        if candidates == 1 << (last := candidates.bit_length() - 1):
            return classes[last]
        while parent.queue.children:
            # A parent that a reload has made a leaf keeps its children while they have jobs, after its own.
            if parent.classes and (own := self.in_leaf(parent) & candidates):
                return self._leaves[parent].first(own, now)
            children = self._children[parent]
            if len(children.groups) == 1:
                (parent,) = children.groups
                continue
            if children.changed:
                children.catch_up(_sibling_key)
            candidates = children.lowest(candidates)
            parent = classes[candidates.bit_length() - 1].leaf.path[len(parent.path)]
        return self._leaves[parent].first(candidates, now)
