"""The first class in scheduling order among any bitmap of indexed classes."""

from functools import partial
from typing import Any

from moorage.engine.bitmaps.order_index import GroupOrder, OrderIndex, one_slot
from moorage.engine.bitmaps.slots import Bitmap, SlotSet, slots_in
from moorage.engine.pending.classes import PendingClass, QueueHeap

MAX_COMPARED = 6
"""So few candidates are compared one by one."""
MAX_UNPLACED_SLOT = 256
"""A class in a low slot gets its place only when a query needs that. In a large index that would be a long step."""


class _LeafOrder:
    """The classes of one leaf."""

    def __init__(self) -> None:
        self.slots = SlotSet()
        self.users = GroupOrder[str]()
        self.misplaced: Bitmap = 0
        """Classes that are not in the index under their present key."""
        self._index = OrderIndex()
        self._keys: dict[int, tuple[Any, ...]] = {}
        self._by_priority: dict[int, SlotSet] = {}
        """Only where the leaf ranks users."""

    def place(self, slot: int, pending_class: PendingClass, now: float) -> None:
        ranks_users = pending_class.leaf.queue.order.ranks_users
        key = (pending_class.key if ranks_users else pending_class.leaf_key(pending_class.key, now))[:3]
        if key != self._keys.get(slot):
            self.displace(slot)
            self._keys[slot] = key
            self._index.add(key, one_slot(slot))
            if ranks_users:
                self._by_priority.setdefault(key[0], SlotSet()).add(slot)

    def displace(self, slot: int) -> None:
        if (key := self._keys.pop(slot, None)) is not None:
            self._index.remove(key, 1 << slot)
            if (peers := self._by_priority.get(key[0])) is not None:
                peers.subtract(1 << slot)
                if not peers:
                    del self._by_priority[key[0]]

    def first(self, candidates: Bitmap, classes: list[PendingClass], now: float) -> PendingClass:
        if misplaced := self.misplaced & candidates:
            self.misplaced ^= misplaced
            for slot in slots_in(misplaced):
                self.place(slot, classes[slot], now)
        first = classes[self._index.lowest(candidates).bit_length() - 1]
        order = first.leaf.queue.order
        if len(self.users.groups) < 2 or not order.ranks_users or first.key[0] not in self._by_priority:
            return first
        # Priority comes before the user's key, and the rest of the class's key after it.
        candidates &= self._by_priority[first.key[0]].bitmap()
        user_key = partial(order.user_key, now=now)
        while True:
            first = classes[self._index.lowest(self.users.lowest(candidates, user_key)).bit_length() - 1]
            # Time only raises a user's key, so it need not be exact until it seems to be the lowest.
            if self.users.is_indexed_at(first.user, user_key):
                break
            self.users.reorder(first.user)
        return first


def _sibling_key(queue_heap: QueueHeap) -> tuple[Any, ...]:
    return queue_heap.key[:3]


class ClassOrder:
    def __init__(self, root: QueueHeap, classes: list[PendingClass | None]) -> None:
        self._root = root
        self._classes: list[Any] = classes
        self._children: dict[QueueHeap, GroupOrder[QueueHeap]] = {}
        self._leaves: dict[QueueHeap, _LeafOrder] = {}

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
            leaf = self._leaves[parent] = _LeafOrder()
        leaf.slots.add(slot)
        if pending_class.user:
            leaf.users.add(pending_class.user, slot)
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

    def reorder_user(self, queue_heap: QueueHeap, user: str) -> Bitmap:
        """The user's history in a leaf has changed. Returns the classes that may have changed places among them."""
        leaf = self._leaves.get(queue_heap)
        if leaf is None or user not in leaf.users.groups:
            return 0
        if queue_heap.queue.order.ranks_users:
            leaf.users.reorder(user)
            return 0
        leaf.misplaced |= (reordered := leaf.users.groups[user].bitmap())
        return reordered

    def reorder_users(self) -> None:
        for queue_heap, leaf in self._leaves.items():
            for user in leaf.users.groups:
                self.reorder_user(queue_heap, user)

    def first(self, candidates: Bitmap, now: float) -> PendingClass:
        """There must be a candidate."""
        classes, parent = self._classes, self._root
        while (count := candidates.bit_count()) > MAX_COMPARED:
            # A parent that a reload has made a leaf keeps its children while they have jobs, after its own.
            if parent.classes and (own := self.in_leaf(parent) & candidates):
                return self._leaves[parent].first(own, classes, now)
            candidates = self._children[parent].lowest(candidates, _sibling_key)
            parent = classes[candidates.bit_length() - 1].leaf.path[len(parent.path)]
        first: PendingClass = classes[candidates.bit_length() - 1]
        if count > 1:
            first = min([classes[slot] for slot in slots_in(candidates)], key=partial(PendingClass.rank, now=now))
        return first
