"""Which slots of a bitmap have the lowest key, without looking at each of them."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from moorage.engine.bitmaps.slots import Bitmap, SlotSet

G = TypeVar("G", bound=Hashable)

MIN_BUCKET_KEYS = 48
MAX_UNINDEXED_GROUPS = 12


class _Bucket:
    __slots__ = ("bitmap", "keys", "slots")

    def __init__(self, keys: list[Any], slots: list[SlotSet]) -> None:
        self.keys, self.slots = keys, slots
        merged = SlotSet()
        for each in slots:
            merged.merge(each)
        self.bitmap = merged.bitmap()


class OrderIndex:
    """Sorted keys, each with its slots, in buckets. A Fenwick tree of their bitmaps finds the first with a match."""

    def __init__(self) -> None:
        self._buckets = [_Bucket([], [])]
        self._bounds: list[Any] = []
        """No key in a bucket is above its bound. The last bucket has none."""
        self._tree: list[Bitmap] = []
        """Empty while it has to be rebuilt."""
        self._emptied = 0

    def add(self, key: Any, slots: SlotSet) -> None:
        number = bisect_left(self._bounds, key)
        bucket = self._buckets[number]
        at = bisect_left(bucket.keys, key)
        if at == len(bucket.keys) or bucket.keys[at] != key:
            bucket.keys.insert(at, key)
            bucket.slots.insert(at, SlotSet())
        bucket.slots[at].merge(slots)
        self._toggle(number, slots.bitmap())
        # A split rebuilds the tree, so buckets grow with their number.
        if len(bucket.keys) > MIN_BUCKET_KEYS + len(self._buckets) // 8:
            half = len(bucket.keys) // 2
            lower = _Bucket(bucket.keys[:half], bucket.slots[:half])
            del bucket.keys[:half], bucket.slots[:half]
            bucket.bitmap ^= lower.bitmap
            self._buckets.insert(number, lower)
            self._bounds.insert(number, lower.keys[-1])
            self._tree = []

    def remove(self, key: Any, bitmap: Bitmap) -> None:
        number = bisect_left(self._bounds, key)
        bucket = self._buckets[number]
        at = bisect_left(bucket.keys, key)
        bucket.slots[at].subtract(bitmap)
        self._toggle(number, bitmap)
        if not bucket.slots[at]:
            del bucket.keys[at], bucket.slots[at]
            if not bucket.keys and self._bounds:
                self._emptied += 1
                if 2 * self._emptied > len(self._buckets):
                    self._drop_empty_buckets()

    def lowest(self, candidates: Bitmap) -> Bitmap:
        """The candidates that have the lowest key. At least one of them must be in the index."""
        tree = self._tree or self._build_tree()
        before, step = 0, 1 << (len(tree) - 1).bit_length()
        while step := step >> 1:
            if before + step < len(tree) and not tree[before + step - 1] & candidates:
                before += step
        bucket = self._buckets[before]
        found = bucket.bitmap & candidates
        if found == 1 << found.bit_length() - 1:
            return found
        octets = found.to_bytes((found.bit_length() + 7) // 8, "little")
        for slots in bucket.slots:
            if slots.intersects(found, octets):
                break
        return slots.bitmap() & found

    def _toggle(self, number: int, bitmap: Bitmap) -> None:
        self._buckets[number].bitmap ^= bitmap
        tree = self._tree
        while number < len(tree):
            tree[number] ^= bitmap
            number |= number + 1

    def _build_tree(self) -> list[Bitmap]:
        tree = self._tree = [bucket.bitmap for bucket in self._buckets]
        for number, bitmap in enumerate(tree):
            if (parent := number | number + 1) < len(tree):
                tree[parent] |= bitmap
        return tree

    def _drop_empty_buckets(self) -> None:
        self._buckets = [bucket for bucket in self._buckets if bucket.keys] or [_Bucket([], [])]
        self._bounds = [bucket.keys[-1] for bucket in self._buckets[:-1]]
        self._tree, self._emptied = [], 0


def one_slot(slot: int) -> SlotSet:
    slots = SlotSet()
    slots.add(slot)
    return slots


class GroupOrder(Generic[G]):
    """Slots in groups, such as queues or users, whose keys change. Past a few groups, they are kept in an index."""

    def __init__(self) -> None:
        self.groups: dict[G, SlotSet] = {}
        self._index: OrderIndex | None = None
        self._keys: dict[G, Any] = {}
        """Of the groups that are in the index."""
        self._unindexed: dict[G, None] = {}

    def add(self, group: G, slot: int) -> None:
        if (slots := self.groups.get(group)) is None:
            slots = self.groups[group] = SlotSet()
        slots.add(slot)
        if self._index and group in self._keys:
            self._index.add(self._keys[group], one_slot(slot))
        elif self._index:
            self._unindexed[group] = None

    def remove(self, group: G, slot: int) -> None:
        slots = self.groups[group]
        slots.remove(slot)
        if self._index and group in self._keys:
            self._index.remove(self._keys[group], 1 << slot)
        if not slots:
            del self.groups[group]
            self._keys.pop(group, None)
            self._unindexed.pop(group, None)

    def reorder(self, group: G) -> None:
        """The group's key may have changed."""
        if self._index and group in self.groups:
            self._unindexed[group] = None

    def is_indexed_at(self, group: G, key_of: Callable[[G], Any]) -> bool:
        """Whether `lowest` has used the group's present key."""
        return self._index is None or self._keys[group] == key_of(group)

    def lowest(self, candidates: Bitmap, key_of: Callable[[G], Any]) -> Bitmap:
        """The candidates in the groups that have the lowest key."""
        if self._unindexed or (self._index is None and len(self.groups) > MAX_UNINDEXED_GROUPS):
            self.catch_up(key_of)
        return self._index.lowest(candidates) if self._index else self._lowest_of_few(candidates, key_of)

    def catch_up(self, key_of: Callable[[G], Any]) -> None:
        """Index the groups that are new or reordered. `lowest` does so too, but for all of them at once."""
        if self._index is None:
            if len(self.groups) <= MAX_UNINDEXED_GROUPS:
                return
            self._index, self._unindexed = OrderIndex(), dict.fromkeys(self.groups)
        for group in self._unindexed:
            if (key := key_of(group)) != self._keys.get(group):
                if group in self._keys:
                    self._index.remove(self._keys[group], self.groups[group].bitmap())
                self._index.add(key, self.groups[group])
                self._keys[group] = key
        self._unindexed.clear()

    def _lowest_of_few(self, candidates: Bitmap, key_of: Callable[[G], Any]) -> Bitmap:
        if len(self.groups) == 1:
            return candidates
        lowest, found = None, 0
        for group in sorted(self.groups, key=key_of):
            if found and key_of(group) != lowest:
                break
            if own := self.groups[group].bitmap() & candidates:
                lowest, found = key_of(group), found | own
        return found
