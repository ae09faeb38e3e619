"""The first class among any bitmap of one leaf's indexed classes.

The part of a key that depends on a user's history is kept apart from the rest, so that a change in that history is one
step, however many classes the user has.
"""

from functools import partial

from moorage.engine.bitmaps.group_order import GroupOrder
from moorage.engine.bitmaps.order_index import SlotOrder
from moorage.engine.bitmaps.slots import Bitmap, SlotSet, except_for, slots_in
from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.job_orders import Responsive
from moorage.engine.state.queues import Queue

MAX_UNPLACED_SLOT = 256
"""A class in a low slot gets its place only when a query needs that. In a large index that would be a long step."""
MAX_UNPLACED_USERS = 64


class LeafOrder:
    def __init__(self, classes: list[PendingClass], queue: Queue) -> None:
        self.slots = SlotSet()
        self.users = GroupOrder[str]({})
        self.misplaced: Bitmap = 0
        """Classes that are not in the index under their present key."""
        self._classes = classes
        self._queue = queue
        self._by_key = SlotOrder()
        """As if their users had no history."""
        self._by_area = SlotOrder()
        self._by_priority: dict[int, SlotSet] = {}
        """Only the classes whose order depends on users."""
        self._without_user = 0
        """After a reload has made the order depend on users, the classes that are yet to be refiled have none."""

    def add(self, slot: int, pending_class: PendingClass, now: float) -> None:
        self.slots.add(slot)
        if pending_class.user:
            self.users.add(pending_class.user, slot)
            if len(self.users.changed) > MAX_UNPLACED_USERS:
                self._rank_users(now)
        else:
            self._without_user += 1
        if slot < MAX_UNPLACED_SLOT:
            self.misplaced |= 1 << slot
        else:
            self._place(slot, now)

    def remove(self, slot: int, pending_class: PendingClass) -> None:
        self.slots.remove(slot)
        self._displace(slot, pending_class)
        if pending_class.user:
            self.users.remove(pending_class.user, slot)
        else:
            self._without_user -= 1

    def first(self, candidates: Bitmap, now: float) -> PendingClass:
        if misplaced := self.misplaced & candidates:
            if candidates == 1 << (last := candidates.bit_length() - 1):
                return self._classes[last]
            self.place_again(misplaced, now)
        if not self._by_priority:
            return self._classes[self._by_key.first(candidates)]
        ranks_users = self._queue.order.ranks_users
        if ranks_users and len(self._by_priority) == 1 and not self._without_user:
            return self._of_first_user(candidates, now)
        first = self._classes[self._by_key.first(candidates)]
        if not first.user or first.generation != first.leaf.generation:
            return first
        # Priority comes before a user's history.
        candidates = self._by_priority[first.key[0]].among(candidates)
        if candidates == 1 << candidates.bit_length() - 1:
            return first
        if ranks_users:
            return self._of_first_user(candidates, now)
        return first if first.may_reserve else self._shortest(first, candidates, now)

    def place_again(self, misplaced: Bitmap, now: float) -> None:
        self.misplaced ^= misplaced
        for slot in slots_in(misplaced):
            self._displace(slot, self._classes[slot])
            self._place(slot, now)

    def _place(self, slot: int, now: float) -> None:
        pending_class = self._classes[slot]
        priority_key, measure, tiebreak, _ = pending_class.key
        if isinstance(order := self._queue.order, Responsive):
            need, limit = pending_class.shape.need, pending_class.time_limit
            measure += order.class_key("", need, limit, pending_class.may_reserve, now)
            self._by_area.put(slot, (order.area(need, limit), tiebreak, slot))
        # A misplaced class can still have the key that another has taken over.
        self._by_key.put(slot, (priority_key, measure, tiebreak, slot))
        if pending_class.user:
            if priority_key not in self._by_priority:
                self._by_priority[priority_key] = SlotSet()
            self._by_priority[priority_key].add(slot)

    def _displace(self, slot: int, pending_class: PendingClass) -> None:
        if (key := self._by_key.pop(slot)) is not None:
            if self._by_area.keys:
                self._by_area.pop(slot)
            if pending_class.user and not self._by_priority[key[0]].remove(slot):
                del self._by_priority[key[0]]

    def _rank_users(self, now: float) -> None:
        self.users.catch_up(partial(self._queue.order.user_key, now=now))

    def _of_first_user(self, candidates: Bitmap, now: float) -> PendingClass:
        users = self.users
        while True:
            if users.changed:
                self._rank_users(now)
            theirs = users.lowest(candidates)
            last = theirs.bit_length() - 1
            first = self._classes[last if theirs == 1 << last else self._by_key.first(theirs)]
            # Time only raises a user's key, so it need not be exact until it seems to be the lowest.
            if users.keys[first.user] == self._queue.order.user_key(first.user, now):
                return first
            users.changed[first.user] = None

    def _shortest(self, best: PendingClass, candidates: Bitmap, now: float) -> PendingClass:
        """The lowest product of a user's expected run and a class's area, or `best` if its time limit beats that.

        It takes the smallest area and the user with the shortest runs in turn, until no pair that is left can win.
        """
        classes, users, lowest = self._classes, self.users, best.leaf_key(best.key, now)
        if users.changed:
            self._rank_users(now)
        while candidates:
            slot, shortest_users = self._by_area.first(candidates), users.lowest(candidates)
            smallest, theirs = classes[slot], classes[self._by_area.first(shortest_users)]
            if not users.keys[theirs.user] * self._by_area.keys[slot][0] <= lowest[1]:
                break
            for each in smallest, theirs:
                if (key := each.leaf_key(each.key, now)) < lowest:
                    best, lowest = each, key
            candidates = except_for(candidates, shortest_users | users.groups[smallest.user].bitmap())
        return best
