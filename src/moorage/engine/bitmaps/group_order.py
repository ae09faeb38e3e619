"""Slots in groups, such as queues or users, whose keys change."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from moorage.engine.bitmaps.order_index import KeyOrder
from moorage.engine.bitmaps.slots import Bitmap, SlotSet

G = TypeVar("G", bound=Hashable)

MAX_UNINDEXED_GROUPS = 16


class GroupOrder(Generic[G]):
    """A few groups are kept in a sorted list, and more in an index."""

    def __init__(self, changed: dict[G, None], has_ties: bool = True) -> None:
        self._has_ties = has_ties
        self.groups: dict[G, SlotSet] = {}
        self.changed = changed
        """The groups whose keys may have changed. The owner adds to it, and calls `catch_up` before `lowest`."""
        self.keys: dict[G, Any] = {}
        """As of the latest `catch_up`."""
        self._sorted: list[G] = []
        self._index: KeyOrder | None = None

    def add(self, group: G, slot: int) -> None:
        if (slots := self.groups.get(group)) is None:
            slots = self.groups[group] = SlotSet()
            self.changed[group] = None
        elif self._index and group in self.keys:
            self._index.add(self.keys[group], SlotSet(slot))
        slots.add(slot)

    def remove(self, group: G, slot: int) -> bool:
        """Says whether the group has any slot left."""
        if self._index and group in self.keys:
            self._index.remove(self.keys[group], SlotSet(slot))
        if self.groups[group].remove(slot):
            return True
        del self.groups[group]
        self.changed.pop(group, None)
        if self.keys.pop(group, None) is not None and not self._index:
            self._sorted.remove(group)
        return False

    def catch_up(self, key_of: Callable[[G], Any]) -> None:
        groups, keys, index = self.groups, self.keys, self._index
        if index is None and len(groups) > MAX_UNINDEXED_GROUPS:
            index = self._index = KeyOrder()
            self.changed.update(dict.fromkeys(groups))
            keys.clear()
            self._sorted.clear()
        for group in self.changed:
            if group in groups:
                old, key = keys.get(group), key_of(group)
                keys[group] = key
                if index and key != old:
                    if old is not None:
                        index.remove(old, groups[group])
                    index.add(key, groups[group])
        self.changed.clear()
        if index is None:
            self._sorted = sorted(groups, key=keys.__getitem__)

    def lowest(self, candidates: Bitmap) -> Bitmap:
        """The candidates in the groups that have the lowest key."""
        if self._index:
            return self._index.lowest(candidates)
        lowest, found = None, 0
        for group in self._sorted:
            if found and self.keys[group] != lowest:
                break
            if own := self.groups[group].among(candidates):
                if not self._has_ties:
                    return own
                lowest, found = self.keys[group], found | own
        return found
