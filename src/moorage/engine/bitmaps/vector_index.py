"""Which items fit in a budget, or need at least some amount, in every resource type at once.

Slots are divided into segments. For each type, a segment keeps its items' amounts in order, each with the bitmap of
the items that need no more than that. A query is then one binary search and one AND for each type and segment.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Generic, TypeVar

from moorage.engine.bitmaps.slots import Bitmap
from moorage.engine.vectors import ALL, GUARD, LANE, WIDTH, Demand, Types, Vector, at_least_zero, lanes_of

T = TypeVar("T")

SEGMENT_SLOTS = 4096
"""A segment's memory grows with the square of this, and the cost of a query falls with it."""
MAX_ANSWERS = 4096
MAX_ANSWER_BITS = 2**27
_MAX_PATCHED = 8
"""An earlier answer is brought up to date if no more items than this have come since."""
_TESTS_PER_SORTED_ITEM = 6
"""Sorting an item into its segment costs about as much as testing it this many times."""


class _Segment:
    __slots__ = ("columns", "sorted", "tests", "unsorted")

    def __init__(self) -> None:
        self.columns: dict[int, tuple[list[int], list[Bitmap]]] = {}
        """By lane: the distinct amounts in order, and for each prefix of them the items that need one of those."""
        self.sorted: Bitmap = 0
        self.unsorted: dict[Bitmap, Demand] = {}
        """Items that came after the columns were made. They are tested one by one until it pays to sort again."""
        self.tests = 0

    def sort(self, needs: dict[Bitmap, Vector]) -> None:
        self.columns, self.sorted, self.unsorted, self.tests = {}, sum(needs), {}, 0
        used = reduce(or_, needs.values(), 0)
        for shift in range(0, used.bit_length(), WIDTH):
            if used >> shift & LANE:
                by_amount: dict[int, Bitmap] = {}
                for bit, need in needs.items():
                    amount = need >> shift & LANE
                    by_amount[amount] = by_amount.get(amount, 0) | bit
                amounts = sorted(by_amount)
                self.columns[shift] = amounts, list(accumulate(map(by_amount.__getitem__, amounts), or_, initial=0))


class VectorIndex(Generic[T]):
    """An index of `items`, a list by slot that its owner changes. Results may include slots that have become empty."""

    def __init__(self, items: list[T | None], demand_of: Callable[[T], Demand]) -> None:
        self._items = items
        self._demand_of = demand_of
        self._segments: list[_Segment] = []
        self._with_unsorted: dict[int, None] = {}
        self._shifts: set[int] = set()
        """The lanes that any segment has a column for."""
        self._filled = list(range(len(items)))
        """The slots in the order in which they were filled."""
        self._in_segments = 0
        """How many of those the segments know."""
        self._answers: dict[tuple[Vector, Types], tuple[Bitmap, int]] = {}
        """Of `fitting`, each with how many of those it knows."""

    def add(self, slot: int) -> None:
        self._filled.append(slot)
        if len(self._filled) >= SEGMENT_SLOTS:
            self.catch_up()
            self._filled, self._in_segments, self._answers = [], 0, {}

    def fitting(self, budget: Vector, types: Types = ALL) -> Bitmap:
        """The items that need no more than `budget` of each of these types."""
        if types != ALL:
            budget = at_least_zero(budget) & lanes_of(types)
        found, known = self._answers.get(key := (budget, types)) or (0, -_MAX_PATCHED - 1)
        if known == len(self._filled):
            return found
        if len(self._filled) - known > _MAX_PATCHED:
            found = self._search(budget, types)
        else:
            for slot in self._filled[known:]:
                if (item := self._items[slot]) is not None:
                    found = found & ~(1 << slot) if self._demand_of(item).short(budget) & types else found | 1 << slot
        if len(self._answers) * len(self._items) > MAX_ANSWER_BITS or len(self._answers) > MAX_ANSWERS:
            self._answers.clear()
        self._answers[key] = found, len(self._filled)
        return found

    def at_least(self, need: Vector) -> Bitmap:
        """The items that need at least this much of each type."""
        self.catch_up()
        least, found = Demand(need), 0
        lanes = [(shift, amount) for shift in range(0, need.bit_length(), WIDTH) if (amount := need >> shift & LANE)]
        for segment in reversed(self._segments):
            larger = segment.sorted
            for shift, amount in lanes:
                column = segment.columns.get(shift)
                larger = larger ^ (larger & column[1][bisect_left(column[0], amount)]) if column else 0
            for bit, demand in segment.unsorted.items():
                if least.fits(demand.need):
                    larger |= bit
            found = found << SEGMENT_SLOTS | larger
        return found

    def _search(self, budget: Vector, types: Types) -> Bitmap:
        self.catch_up()
        free, found = at_least_zero(budget), 0
        lanes = [(shift, free >> shift & LANE) for shift in self._shifts if types >> shift & GUARD]
        for segment in reversed(self._segments):
            fitting, columns = segment.sorted, segment.columns
            for shift, amount in lanes:
                if column := columns.get(shift):
                    fitting &= column[1][bisect_right(column[0], amount)]
            if segment.unsorted:
                for bit, demand in segment.unsorted.items():
                    if not demand.short(budget) & types:
                        fitting |= bit
            found = found << SEGMENT_SLOTS | fitting
        return found

    def catch_up(self) -> None:
        segments = self._segments
        for slot in self._filled[self._in_segments :]:
            if (item := self._items[slot]) is not None:
                number, offset = divmod(slot, SEGMENT_SLOTS)
                while len(segments) <= number:
                    segments.append(_Segment())
                segment, bit = segments[number], 1 << offset
                segment.sorted &= ~bit
                segment.unsorted[bit] = self._demand_of(item)
                self._with_unsorted[number] = None
        self._in_segments = len(self._filled)
        for number in list(self._with_unsorted):
            segment = segments[number]
            segment.tests += len(segment.unsorted)
            size = segment.sorted.bit_count() + len(segment.unsorted)
            if segment.tests > _TESTS_PER_SORTED_ITEM * size or 4 * len(segment.unsorted) > SEGMENT_SLOTS:
                items = self._items[number * SEGMENT_SLOTS : (number + 1) * SEGMENT_SLOTS]
                filled = ((offset, each) for offset, each in enumerate(items) if each is not None)
                segment.sort({1 << offset: self._demand_of(each).need for offset, each in filled})
                self._shifts.update(segment.columns)
                del self._with_unsorted[number]
