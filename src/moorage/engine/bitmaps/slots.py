"""Sets of slots. A slot is an item's number, and so its bit in a bitmap."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

Bitmap = int

_MAX_LOOSE = 8
_NEAR = 512


def except_for(slots: Bitmap, others: Bitmap) -> Bitmap:
    """`slots & ~others`, in a quarter of the time: Python copies a negative integer twice to combine it."""
    return slots ^ (slots & others)


def slots_in(bitmap: Bitmap) -> Iterator[int]:
    """From the highest down."""
    while bitmap:
        slot = bitmap.bit_length() - 1
        yield slot
        bitmap ^= 1 << slot


def bitmap_of(slots: list[int]) -> Bitmap:
    """Adding up the bits would copy the whole bitmap for each slot."""
    octets = bytearray(max(slots, default=0) // 8 + 1)
    for slot in slots:
        octets[slot >> 3] |= 1 << (slot & 7)
    return int.from_bytes(octets, "little")


class SlotSet:
    """A set of slots that stays small while it has few of them: a bitmap is as long as its highest slot."""

    __slots__ = ("_bitmap", "_loose")

    def __init__(self, *slots: int) -> None:
        self._bitmap: Bitmap = 0
        self._loose = slots
        """Slots that would make the bitmap much longer."""

    def __bool__(self) -> bool:
        return bool(self._bitmap or self._loose)

    def bitmap(self) -> Bitmap:
        bitmap = self._bitmap
        for slot in self._loose:
            bitmap |= 1 << slot
        return bitmap

    def among(self, bitmap: Bitmap) -> Bitmap:
        """Those of its slots that are in the bitmap."""
        return (self.bitmap() if self._loose else self._bitmap) & bitmap

    def copy(self) -> "SlotSet":
        other = SlotSet(*self._loose)
        other._bitmap = self._bitmap
        return other

    def add(self, slot: int) -> None:
        if slot < self._bitmap.bit_length() + _NEAR:
            self._bitmap |= 1 << slot
        elif len(self._loose) < _MAX_LOOSE:
            self._loose += (slot,)
        else:
            self._bitmap, self._loose = self.bitmap() | 1 << slot, ()

    def remove(self, slot: int) -> bool:
        """Says whether any slot is left."""
        if slot in (loose := self._loose):
            at = loose.index(slot)
            self._loose = loose[:at] + loose[at + 1 :]
        else:
            self._bitmap ^= 1 << slot
        return self._bitmap != 0 or self._loose != ()

    def merge(self, other: "SlotSet") -> None:
        self._bitmap |= other._bitmap
        for slot in other._loose:
            self.add(slot)

    def subtract(self, subset: "SlotSet") -> bool:
        """Says whether any slot is left."""
        if subset._bitmap:
            self._bitmap, self._loose = self.bitmap() ^ subset._bitmap, ()
        elif subset._loose == self._loose:
            self._loose = ()
            return self._bitmap != 0
        for slot in subset._loose:
            self.remove(slot)
        return bool(self)


def union_of(sets: Iterable[SlotSet]) -> Bitmap:
    merged = SlotSet()
    for each in sets:
        merged.merge(each)
    return merged.bitmap()


class Grouping(Generic[T]):
    """The slots of the items that have each key. An item may have any number of keys, which must not change."""

    def __init__(self, keys_of: Callable[[T], Iterable[Hashable]]) -> None:
        self._keys_of = keys_of
        self.groups: dict[Hashable, SlotSet] = {}

    def __getitem__(self, key: Hashable) -> Bitmap:
        group = self.groups.get(key)
        return 0 if group is None else group.bitmap()

    def add(self, slot: int, item: T) -> None:
        for key in self._keys_of(item):
            if (group := self.groups.get(key)) is None:
                group = self.groups[key] = SlotSet()
                self._group_added(key)
            group.add(slot)

    def remove(self, slot: int, item: T) -> None:
        for key in self._keys_of(item):
            if not self.groups[key].remove(slot):
                del self.groups[key]
                self._group_removed(key)

    def _group_added(self, key: Hashable) -> None:
        """For a subclass that indexes the keys."""

    def _group_removed(self, key: Hashable) -> None:
        """For a subclass that indexes the keys."""
