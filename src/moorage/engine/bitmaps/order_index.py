"""Which slots of a bitmap have the lowest key, without looking at each of them."""

from bisect import bisect_left
from functools import reduce
from operator import or_
from typing import Any, Generic, TypeVar

from moorage.engine.bitmaps.slots import Bitmap, SlotSet, bitmap_of, union_of

E = TypeVar("E")

MIN_BUCKET_KEYS = 48
MAX_ASCENDING_KEYS = 2048
BLOCK_BUCKETS = 12


class _Bucket(Generic[E]):
    __slots__ = ("bitmap", "entries", "is_ascending", "keys")

    def __init__(self, keys: list[Any], entries: list[E], bitmap: Bitmap) -> None:
        self.keys, self.entries, self.bitmap = keys, entries, bitmap
        self.is_ascending = False
        """Whether a lower slot is known to have a lower key."""


class _SortedBuckets(Generic[E]):
    """Sorted keys, each with an entry, in buckets. Each bucket has a bitmap, and so has each block of buckets."""

    def __init__(self) -> None:
        self._buckets = [self._new_bucket([], [])]
        self._bounds: list[Any] = []
        """No key in a bucket is above its bound. The last bucket has none."""
        self._blocks: list[Bitmap] = []
        """Empty while they have to be made again."""
        self._emptied = 0

    def _new_bucket(self, keys: list[Any], entries: list[E]) -> _Bucket[E]:
        raise NotImplementedError

    def _first_bucket(self, candidates: Bitmap) -> _Bucket[E]:
        """The first that has any of the candidates."""
        buckets, number = self._buckets, 0
        if len(buckets) > BLOCK_BUCKETS:
            for block in self._blocks or self._make_blocks():
                if block & candidates:
                    break
                number += BLOCK_BUCKETS
        while not buckets[number].bitmap & candidates:
            number += 1
        return buckets[number]

    def _toggle(self, number: int, bitmap: Bitmap) -> None:
        self._buckets[number].bitmap ^= bitmap
        if self._blocks:
            self._blocks[number // BLOCK_BUCKETS] ^= bitmap

    def _split_if_large(self, number: int) -> None:
        bucket = self._buckets[number]
        keys, entries, half = bucket.keys, bucket.entries, len(bucket.keys) // 2
        # After a split the blocks are made again, so buckets grow with their number.
        if len(keys) > (MAX_ASCENDING_KEYS if bucket.is_ascending else MIN_BUCKET_KEYS + len(self._buckets) // 8):
            lower, upper = self._new_bucket(keys[:half], entries[:half]), self._new_bucket(keys[half:], entries[half:])
            self._buckets[number : number + 1] = lower, upper
            self._bounds.insert(number, lower.keys[-1])
            self._blocks = []
            self._split_if_large(number + 1)
            self._split_if_large(number)

    def _make_blocks(self) -> list[Bitmap]:
        bitmaps = [bucket.bitmap for bucket in self._buckets]
        self._blocks = [reduce(or_, bitmaps[at : at + BLOCK_BUCKETS]) for at in range(0, len(bitmaps), BLOCK_BUCKETS)]
        return self._blocks

    def _note_emptied(self, number: int) -> None:
        self._emptied += 1
        # Most queries end in the first bucket, so that one must not stay empty.
        if self._bounds and (not number or 2 * self._emptied > len(self._buckets)):
            self._buckets = [bucket for bucket in self._buckets if bucket.keys] or [self._new_bucket([], [])]
            self._bounds = [bucket.keys[-1] for bucket in self._buckets[:-1]]
            self._blocks, self._emptied = [], 0


class SlotOrder(_SortedBuckets[int]):
    """No two slots have one key. Slots tend to be given out in the order of their keys, and then need no search."""

    def __init__(self) -> None:
        super().__init__()
        self.keys: dict[int, Any] = {}

    def put(self, slot: int, key: Any) -> None:
        self.keys[slot] = key
        bucket = self._buckets[number := bisect_left(self._bounds, key)]
        slots, at = bucket.entries, bisect_left(bucket.keys, key)
        if (at and slots[at - 1] > slot) or (at < len(slots) and slots[at] < slot):
            bucket.is_ascending = False
        bucket.keys.insert(at, key)
        slots.insert(at, slot)
        self._toggle(number, 1 << slot)
        if len(slots) > MIN_BUCKET_KEYS:
            self._split_if_large(number)

    def pop(self, slot: int) -> Any:
        """Returns its key, or None if it had none."""
        if (key := self.keys.pop(slot, None)) is not None:
            bucket = self._buckets[number := bisect_left(self._bounds, key)]
            at = bisect_left(bucket.entries, slot) if bucket.is_ascending else bucket.entries.index(slot)
            del bucket.keys[at], bucket.entries[at]
            self._toggle(number, 1 << slot)
            if not bucket.keys:
                bucket.is_ascending = True
                self._note_emptied(number)
        return key

    def first(self, candidates: Bitmap) -> int:
        """The candidate that has the lowest key. At least one of them must be in the index."""
        bucket = self._buckets[0]
        found = bucket.bitmap & candidates or (bucket := self._first_bucket(candidates)).bitmap & candidates
        lowest = (found ^ found - 1).bit_length() - 1
        if not bucket.is_ascending and lowest + 1 < found.bit_length():
            for lowest in bucket.entries:
                if found & 1 << lowest:
                    break
        return lowest

    def _new_bucket(self, keys: list[Any], entries: list[int]) -> _Bucket[int]:
        bucket = _Bucket(keys, entries, bitmap_of(entries))
        bucket.is_ascending = entries == sorted(entries)
        return bucket


class KeyOrder(_SortedBuckets[SlotSet]):
    """Any number of slots may share a key."""

    def add(self, key: Any, slots: SlotSet) -> None:
        bucket = self._buckets[number := bisect_left(self._bounds, key)]
        keys, at = bucket.keys, bisect_left(bucket.keys, key)
        self._toggle(number, slots.bitmap())
        if at < len(keys) and keys[at] == key:
            bucket.entries[at].merge(slots)
        else:
            keys.insert(at, key)
            bucket.entries.insert(at, slots.copy())
            if len(keys) > MIN_BUCKET_KEYS:
                self._split_if_large(number)

    def remove(self, key: Any, slots: SlotSet) -> None:
        bucket = self._buckets[number := bisect_left(self._bounds, key)]
        at = bisect_left(bucket.keys, key)
        self._toggle(number, slots.bitmap())
        if not bucket.entries[at].subtract(slots):
            del bucket.keys[at], bucket.entries[at]
            if not bucket.keys:
                self._note_emptied(number)

    def lowest(self, candidates: Bitmap) -> Bitmap:
        """The candidates that have the lowest key. At least one of them must be in the index."""
        bucket = self._buckets[0]
        found = bucket.bitmap & candidates or (bucket := self._first_bucket(candidates)).bitmap & candidates
        if found != 1 << found.bit_length() - 1:
            for slots in bucket.entries:
                if own := slots.among(found):
                    return own
        return found

    def _new_bucket(self, keys: list[Any], entries: list[SlotSet]) -> _Bucket[SlotSet]:
        return _Bucket(keys, entries, union_of(entries))
