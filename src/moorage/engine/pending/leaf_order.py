"""The first class among any bitmap of one leaf's indexed classes.

The part of a key that depends on a user's history is kept apart from the rest, so that a change in that history is one
step, however many classes the user has.
"""

from functools import partial
from typing import Any

from moorage.engine.bitmaps.order_index import GroupOrder, OrderIndex, one_slot
from moorage.engine.bitmaps.slots import Bitmap, SlotSet, except_for, slots_in
from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.job_orders import JobOrder, Responsive


class _SlotOrder:
    """An order index with a key of its own for each slot."""

    def __init__(self) -> None:
        self._index = OrderIndex()
        self.keys: dict[int, tuple[Any, ...]] = {}

    def put(self, slot: int, key: tuple[Any, ...]) -> None:
        self.keys[slot] = key
        self._index.add(key, one_slot(slot))

    def pop(self, slot: int) -> tuple[Any, ...] | None:
        if (key := self.keys.pop(slot, None)) is not None:
            self._index.remove(key, 1 << slot)
        return key

    def first(self, candidates: Bitmap) -> int:
        return self._index.lowest(candidates).bit_length() - 1


class LeafOrder:
    def __init__(self) -> None:
        self.slots = SlotSet()
        self.users = GroupOrder[str]()
        self.misplaced: Bitmap = 0
        """Classes that are not in the index under their present key."""
        self._by_key = _SlotOrder()
        """As if their users had no history."""
        self._by_area = _SlotOrder()
        self._by_priority: dict[int, SlotSet] = {}
        """Only the classes whose order depends on users."""

    def place(self, slot: int, pending_class: PendingClass, now: float) -> None:
        self.displace(slot)
        priority_key, measure, tiebreak, _ = pending_class.key
        order, need, limit = pending_class.leaf.queue.order, pending_class.shape.need, pending_class.time_limit
        if isinstance(order, Responsive):
            measure += order.class_key("", need, limit, pending_class.may_reserve, now)
            self._by_area.put(slot, (order.area(need, limit), tiebreak))
        self._by_key.put(slot, (priority_key, measure, tiebreak))
        if pending_class.user:
            self._by_priority.setdefault(priority_key, SlotSet()).add(slot)

    def displace(self, slot: int) -> None:
        if (key := self._by_key.pop(slot)) is not None and self._by_priority:
            self._by_area.pop(slot)
            if (peers := self._by_priority.get(key[0])) is not None:
                peers.subtract(1 << slot)
                if not peers:
                    del self._by_priority[key[0]]

    def first(self, candidates: Bitmap, classes: list[PendingClass], now: float) -> PendingClass:
        if misplaced := self.misplaced & candidates:
            self.misplaced ^= misplaced
            for slot in slots_in(misplaced):
                self.place(slot, classes[slot], now)
        order = classes[candidates.bit_length() - 1].leaf.queue.order
        if order.ranks_users and len(self._by_priority) == 1 and self._all_have_users():
            return self._of_first_user(candidates, classes, order, now)
        first = classes[self._by_key.first(candidates)]
        if not first.user or first.generation != first.leaf.generation:
            return first
        # Priority comes before a user's history.
        candidates &= self._by_priority[first.key[0]].bitmap()
        if candidates == 1 << candidates.bit_length() - 1:
            return first
        if order.ranks_users:
            return self._of_first_user(candidates, classes, order, now)
        return first if first.may_reserve else self._shortest(first, candidates, classes, order, now)

    def _all_have_users(self) -> bool:
        """After a reload has changed the leaf's order, the classes that are yet to be refiled have none."""
        return next(iter(self._by_priority.values())).bitmap() == self.slots.bitmap()

    def _of_first_user(
        self, candidates: Bitmap, classes: list[PendingClass], order: JobOrder, now: float
    ) -> PendingClass:
        user_key = partial(order.user_key, now=now)
        while True:
            first = classes[self._by_key.first(self.users.lowest(candidates, user_key))]
            # Time only raises a user's key, so it need not be exact until it seems to be the lowest.
            if self.users.is_indexed_at(first.user, user_key):
                return first
            self.users.reorder(first.user)

    def _shortest(
        self, best: PendingClass, candidates: Bitmap, classes: list[PendingClass], order: JobOrder, now: float
    ) -> PendingClass:
        """The lowest product of a user's expected run and a class's area, or `best` if its time limit beats that.

        It takes the smallest area and the user with the shortest runs in turn, until no pair that is left can win.
        """
        user_key, lowest = partial(order.user_key, now=now), best.leaf_key(best.key, now)
        while candidates:
            slot, shortest_users = self._by_area.first(candidates), self.users.lowest(candidates, user_key)
            smallest, theirs = classes[slot], classes[self._by_area.first(shortest_users)]
            if not user_key(theirs.user) * self._by_area.keys[slot][0] <= lowest[1]:
                break
            for each in smallest, theirs:
                if (key := each.leaf_key(each.key, now)) < lowest:
                    best, lowest = each, key
            candidates = except_for(candidates, shortest_users | self.users.groups[smallest.user].bitmap())
        return best
