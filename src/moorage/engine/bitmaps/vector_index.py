"""Which items fit in a budget, or need at least some amount, in every resource type at once.

A table keeps, for each type, its items' amounts in order, each with the bitmap of the items that need no more than
that. A query is then one binary search and one AND for each type. A table's size grows with the square of its items, so
slots are divided into segments. Each has a large table that is sorted at one go, and a small one for the latest items.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, MutableSequence
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Generic, TypeVar

from moorage.engine.bitmaps.slots import Bitmap
from moorage.engine.vectors import LANE, WIDTH, Types, Vector, at_least_zero, lanes_of

T = TypeVar("T")

SEGMENT_SLOTS = 4096
MAX_LATEST_AMOUNTS = 192
"""Inserting an item takes a step for each amount in its table."""
MAX_ANSWER_BITS = 2**25
_ANSWER_OVERHEAD = 2048


class _Table:
    __slots__ = ("columns", "items")

    def __init__(self, needs: dict[Bitmap, Vector]) -> None:
        self.items: Bitmap = sum(needs)
        self.columns: list[tuple[int, MutableSequence[int], list[Bitmap]]] = []
        """The shift of a lane, its distinct amounts in order, and for each prefix of them the items that need one."""
        used = reduce(or_, needs.values(), 0)
        for shift in range(0, used.bit_length(), WIDTH):
            if used >> shift & LANE:
                by_amount: dict[int, Bitmap] = {}
                for bit, need in needs.items():
                    amount = need >> shift & LANE
                    by_amount[amount] = by_amount[amount] | bit if amount in by_amount else bit
                amounts = sorted(by_amount)
                prefixes = [*accumulate(map(by_amount.pop, amounts), or_, initial=0)]
                # A search through a long list of integers would miss the processor's cache at most steps.
                is_long = len(amounts) > MAX_LATEST_AMOUNTS and amounts[-1] < 2**64
                self.columns.append((shift, array("Q", amounts) if is_long else amounts, prefixes))

    def insert(self, bit: Bitmap, need: Vector) -> int:
        """The item must not be in the table. Returns the most amounts that a column has."""
        most, rest = 0, need
        for shift, amounts, prefixes in self.columns:
            amount = need >> shift & LANE
            rest -= amount << shift
            at = bisect_left(amounts, amount)
            if at == len(amounts) or amounts[at] != amount:
                amounts.insert(at, amount)
                prefixes.insert(at, prefixes[at])
                most = len(amounts) if len(amounts) > most else most
            prefixes[at + 1 :] = map(bit.__or__, prefixes[at + 1 :])
        for shift in range(0, rest.bit_length(), WIDTH) if rest else ():
            if amount := rest >> shift & LANE:
                self.columns.append((shift, [0, amount], [0, self.items, self.items | bit]))
        self.items |= bit
        return most

    def erase(self, slots: Bitmap) -> None:
        self.items &= ~slots
        for _, _, prefixes in self.columns:
            prefixes[:] = map(self.items.__and__, prefixes)

    def fitting(self, budget: Vector) -> Bitmap:
        found = self.items
        for shift, amounts, prefixes in self.columns:
            found &= prefixes[bisect_right(amounts, budget >> shift & LANE)]
        return found

    def at_least(self, need: Vector) -> Bitmap:
        found = self.items
        for shift, amounts, prefixes in self.columns:
            amount = need >> shift & LANE
            need -= amount << shift
            found ^= found & prefixes[bisect_left(amounts, amount)]
        return 0 if need else found


class VectorIndex(Generic[T]):
    """An index of `items`, a list by slot that its owner changes. Results may include slots that have become empty."""

    def __init__(self, items: list[T | None], need_of: Callable[[T], Vector], lag: int = 0) -> None:
        """A full segment is sorted `lag` slots later, so that several indexes of one list need not sort in one step."""
        self._items = items
        self._need_of = need_of
        self._lag = lag
        self._segments: list[tuple[_Table, _Table]] = []
        """Each one's sorted table, and that of its latest items."""
        self._added = list(range(len(items)))
        """The slots that no table knows yet."""
        self._answers: dict[Vector | tuple[Vector, Types], Bitmap] = {}
        """Of `fitting`, since the last item was added."""

    def add(self, slot: int) -> None:
        """The slot must be new, or have been erased."""
        self._added.append(slot)
        number = self._added[0] // SEGMENT_SLOTS
        if not 0 <= slot - number * SEGMENT_SLOTS < SEGMENT_SLOTS + self._lag:
            later = [each for each in self._added if each // SEGMENT_SLOTS != number]
            self._added = [each for each in self._added if each // SEGMENT_SLOTS == number]
            self.catch_up()
            self._added = later

    def erase(self, slots: Bitmap) -> None:
        """These slots are empty, and may now be filled again."""
        self._added = [slot for slot in self._added if self._items[slot] is not None]
        for large, latest in self._segments:
            large.items &= ~slots
            latest.erase(slots)
            slots >>= SEGMENT_SLOTS

    def fitting(self, budget: Vector) -> Bitmap:
        """The items that need no more than `budget`."""
        if self._added:
            self.catch_up()
        found = self._answers.get(budget)
        return self._search(at_least_zero(budget), budget) if found is None else found

    def fitting_in(self, budget: Vector, types: Types) -> Bitmap:
        """The same in these types alone."""
        if self._added:
            self.catch_up()
        lanes = lanes_of(types)
        free = at_least_zero(budget) & lanes
        found = self._answers.get((free, types))
        return self._search(free | ~lanes, (free, types)) if found is None else found

    def _search(self, free: Vector, question: Vector | tuple[Vector, Types]) -> Bitmap:
        found = 0
        for large, latest in reversed(self._segments):
            found = found << SEGMENT_SLOTS | large.fitting(free) if large.items else found << SEGMENT_SLOTS
            if latest.items:
                found |= latest.fitting(free)
        if len(self._answers) * (len(self._items) + _ANSWER_OVERHEAD) > MAX_ANSWER_BITS:
            self._answers.clear()
        self._answers[question] = found
        return found

    def at_least(self, need: Vector) -> Bitmap:
        """The items that need at least this much of each type."""
        self.catch_up()
        found = 0
        for large, latest in reversed(self._segments):
            found = found << SEGMENT_SLOTS | large.at_least(need) | latest.at_least(need)
        return found

    def catch_up(self) -> None:
        added, self._added, unsorted = self._added, [], set[int]()
        if added:
            self._answers.clear()
        while len(self._segments) * SEGMENT_SLOTS < len(self._items):
            self._segments.append((_Table({}), _Table({})))
        if len(added) > MAX_LATEST_AMOUNTS:
            unsorted, added = {slot // SEGMENT_SLOTS for slot in added}, []
        for slot in added:
            number, offset = divmod(slot, SEGMENT_SLOTS)
            if (item := self._items[slot]) is None or number in unsorted:
                continue
            if self._segments[number][1].insert(1 << offset, self._need_of(item)) > MAX_LATEST_AMOUNTS:
                unsorted.add(number)
        for number in unsorted:
            items = self._items[number * SEGMENT_SLOTS : (number + 1) * SEGMENT_SLOTS]
            needs = {1 << offset: self._need_of(item) for offset, item in enumerate(items) if item is not None}
            self._segments[number] = _Table(needs), _Table({})
