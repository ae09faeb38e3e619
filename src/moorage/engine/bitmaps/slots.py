"""Sets of slots. A slot is an item's number, and so its bit in a bitmap."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

Bitmap = int

_MAX_LOOSE = 8
_NEAR = 512


def except_for(slots: Bitmap, others: Bitmap) -> Bitmap:
    """`slots & ~others`, in a quarter of the time: Python copies a negative integer twice to combine it."""
    return (slots | others) ^ others


def slots_in(bitmap: Bitmap) -> Iterator[int]:
    """From the highest down."""
    while bitmap:
        slot = bitmap.bit_length() - 1
        yield slot
        bitmap ^= 1 << slot


class SlotSet:
    """A set of slots that stays small while it has few of them: a bitmap is as long as its highest slot."""

    __slots__ = ("_bitmap", "_loose")

    def __init__(self) -> None:
        self._bitmap: Bitmap = 0
        self._loose: tuple[int, ...] = ()
        """Slots that would make the bitmap much longer."""

    def __bool__(self) -> bool:
        return bool(self._bitmap or self._loose)

    def bitmap(self) -> Bitmap:
        bitmap = self._bitmap
        for slot in self._loose:
            bitmap |= 1 << slot
        return bitmap

    def add(self, slot: int) -> None:
        if slot < self._bitmap.bit_length() + _NEAR:
            self._bitmap |= 1 << slot
        elif len(self._loose) < _MAX_LOOSE:
            self._loose += (slot,)
        else:
            self._bitmap, self._loose = self.bitmap() | 1 << slot, ()

    def remove(self, slot: int) -> None:
        if slot in self._loose:
            self._loose = tuple([other for other in self._loose if other != slot])
        else:
            self._bitmap ^= 1 << slot

    def merge(self, other: "SlotSet") -> None:
        self._bitmap |= other._bitmap
        for slot in other._loose:
            self.add(slot)

    def subtract(self, bitmap: Bitmap) -> None:
        self._bitmap ^= self._bitmap & bitmap
        if self._loose:
            self._loose = tuple([slot for slot in self._loose if not bitmap & 1 << slot])

    def intersects(self, bitmap: Bitmap, octets: bytes) -> bool:
        """`octets` is the same bitmap as bytes, lowest first, in which one bit can be read without a long shift."""
        for slot in self._loose:
            if slot >> 3 < len(octets) and octets[slot >> 3] >> (slot & 7) & 1:
                return True
        return bool(self._bitmap & bitmap)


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
            group = self.groups[key]
            group.remove(slot)
            if not group:
                del self.groups[key]
                self._group_removed(key)

    def _group_added(self, key: Hashable) -> None:
        """For a subclass that indexes the keys."""

    def _group_removed(self, key: Hashable) -> None:
        """For a subclass that indexes the keys."""
