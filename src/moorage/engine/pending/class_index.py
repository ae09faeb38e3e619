"""A bitmap index of pending classes: those that have been blocked, and those of leaves whose order depends on users.

Each class has a slot. Any set of classes is then one integer, and "which of them fit here, and which of those is the
first?" takes a few operations on integers, however many classes wait and however unlike they are.
"""

from collections.abc import Iterable
from math import inf

from moorage.engine.bitmaps.slots import Bitmap, Grouping, slots_in
from moorage.engine.bitmaps.vector_index import VectorIndex
from moorage.engine.pending.class_order import ClassOrder
from moorage.engine.pending.class_traits import (
    COLUMNS,
    GROUPINGS,
    MIXED_GANG_COLUMNS,
    NO_LIMIT,
    Column,
    Keys,
    by_quota,
    priority_above_lowest,
    total_need,
    whole_seconds,
)
from moorage.engine.pending.classes import PendingClass, QueueHeap
from moorage.engine.pending.node_pools import NodePools
from moorage.engine.pending.rule_index import RuleIndex
from moorage.engine.state.quota import Quota
from moorage.engine.vectors import Vector

MAX_LAZY_SLOTS = 24_000
"""Columns and groupings are made at their first use, until there are so many classes that this would be a long step."""
_SLOTS_BETWEEN_INDEXES = 256
MIN_RECYCLED = 32
MAX_TESTED = 8
"""So few classes are tested one by one."""


class ClassIndex:
    def __init__(self, root: QueueHeap) -> None:
        self.classes: list[PendingClass | None] = []
        self.all: Bitmap = 0
        self.gangs: Bitmap = 0
        """Of two members or more."""
        self.may_reserve: Bitmap = 0
        self.may_preempt: Bitmap = 0
        self.has_gang_timeout: Bitmap = 0
        self.needs_slot: Bitmap = 0
        self.order = ClassOrder(root, self.classes)
        self.pools = NodePools()
        self.rules = RuleIndex()
        self.by_quota = Grouping(by_quota)

        self.has_grown = False
        """Set when a class is added or gains a right. The reader clears it."""
        self.recycled: Bitmap = 0
        """Slots that may now belong to other classes. The reader drops what it knew of them, and clears this."""
        self.watched: set[Quota] = set()
        """The reader's quotas of interest."""
        self.changed_quotas: set[Quota] = set()
        """Those of them whose classes have since come, gone or changed places."""

        self._reordered = root.reordered
        self._free: list[int] = []
        self._vacated: list[int] = []
        self._columns: dict[Column, VectorIndex[PendingClass]] = {}
        self._groupings: dict[Keys, Grouping[PendingClass]] = {}
        self._mixed_gangs: list[PendingClass | None] = []
        """By slot, only the gangs with several kinds of member, so that their columns cost other classes nothing."""
        self._mixed_columns: dict[Column, VectorIndex[PendingClass]] = {}

    def add(self, pending_class: PendingClass, now: float) -> None:
        slot = pending_class.slot = self._take_slot()
        self.classes[slot] = pending_class
        self.all |= (bit := 1 << slot)
        if pending_class.shape.count > 1:
            self.gangs |= bit
        if pending_class.has_gang_timeout:
            self.has_gang_timeout |= bit
        if pending_class.needs_slot:
            self.needs_slot |= bit
        self.note_rights(pending_class, bit)
        self.order.add(slot, pending_class, now)
        self.pools.add(slot, pending_class.shape)
        if pending_class.shape.has_constraints:
            self.rules.add(slot, pending_class.shape)
        if pending_class.quotas:
            self.by_quota.add(slot, pending_class)
        for grouping in self._groupings.values():
            grouping.add(slot, pending_class)
        for column in self._columns.values():
            column.add(slot)
        if len(pending_class.shape.members) > 1:
            self._add_mixed_gang(slot, pending_class)
        if slot >= MAX_LAZY_SLOTS and not slot % _SLOTS_BETWEEN_INDEXES:
            self._make_one_more_index()

    def note_rights(self, pending_class: PendingClass, bit: Bitmap) -> None:
        """Rights are only ever gained."""
        if pending_class.may_reserve:
            self.may_reserve |= bit
        if pending_class.may_preempt:
            self.may_preempt |= bit
        self.has_grown = True
        if self.watched:
            self.note_change(pending_class.quotas)

    def remove(self, pending_class: PendingClass) -> None:
        slot, pending_class.slot = pending_class.slot, None
        assert slot is not None
        self.classes[slot] = None
        self._vacated.append(slot)
        bit = 1 << slot
        self.all ^= bit
        if pending_class.shape.count > 1:
            self.gangs ^= bit
            if len(pending_class.shape.members) > 1:
                self._mixed_gangs[slot] = None
        if pending_class.may_reserve:
            self.may_reserve ^= bit
        if pending_class.may_preempt:
            self.may_preempt ^= bit
        if pending_class.has_gang_timeout:
            self.has_gang_timeout ^= bit
        if pending_class.needs_slot:
            self.needs_slot ^= bit
        self.order.remove(slot, pending_class)
        self.pools.remove(slot, pending_class.shape)
        if pending_class.shape.has_constraints:
            self.rules.remove(slot, pending_class.shape)
        if pending_class.quotas:
            self.by_quota.remove(slot, pending_class)
        for grouping in self._groupings.values():
            grouping.remove(slot, pending_class)
        self._reordered.pop(pending_class, None)
        if self.watched:
            self.note_change(pending_class.quotas)

    def first(self, candidates: Bitmap, now: float) -> PendingClass:
        """The first of some classes in scheduling order."""
        if self._reordered:
            self.catch_up()
        return self.order.first(candidates, now)

    def catch_up(self) -> None:
        for pending_class in self._reordered:
            self.order.reorder(pending_class)
            if self.watched:
                self.note_change(pending_class.quotas)
        self._reordered.clear()

    def reorder_user(self, leaf: QueueHeap, user: str) -> None:
        self.order.reorder_user(leaf, user)
        if self.watched and not leaf.queue.order.ranks_users:
            self.note_change(self.watched)

    def note_change(self, quotas: Iterable[Quota]) -> None:
        self.changed_quotas |= self.watched.intersection(quotas)

    def column(self, column: Column) -> VectorIndex[PendingClass]:
        if column not in self._columns:
            if column in self._mixed_columns:
                return self._mixed_columns[column]
            self._columns[column] = self._new_column(self.classes, column)
        return self._columns[column]

    def grouping(self, keys: Keys) -> Grouping[PendingClass]:
        if keys not in self._groupings:
            grouping = self._groupings[keys] = Grouping(keys)
            for slot, pending_class in enumerate(self.classes):
                if pending_class:
                    grouping.add(slot, pending_class)
        return self._groupings[keys]

    def exceeding(self, among: Bitmap, budget: Vector, types: int) -> Bitmap:
        """The classes whose total need is above `budget` in any of these types."""
        if (total_need in self._columns and among.bit_length() > MAX_TESTED) or among.bit_count() > MAX_TESTED:
            return among ^ (among & self.column(total_need).fitting_in(budget, types))
        found = 0
        for slot in slots_in(among):
            pending_class = self.classes[slot]
            if pending_class and pending_class.shape.short(budget) & types:
                found |= 1 << slot
        return found

    def maybe_ending_within(self, seconds: float) -> Bitmap:
        """At least the classes whose time limit is no longer than this. The margin covers the rounding of times."""
        return self.column(whole_seconds).fitting(int(seconds + 0.001)) if 0 <= seconds < inf else 0

    def lasting_at_least(self, seconds: float) -> Bitmap:
        """Only classes whose time limit is at least this long."""
        return self.column(whole_seconds).at_least(int(-(-min(seconds, NO_LIMIT) // 1)))

    def of_priority_at_most(self, priority: int) -> Bitmap:
        return self.column(priority_above_lowest).fitting(priority + 2**31)

    def _new_column(self, classes: list[PendingClass | None], column: Column) -> VectorIndex[PendingClass]:
        return VectorIndex(classes, column, (len(self._columns) + len(self._mixed_columns)) * _SLOTS_BETWEEN_INDEXES)

    def _add_mixed_gang(self, slot: int, gang: PendingClass) -> None:
        if not self._mixed_columns:
            for column in MIXED_GANG_COLUMNS:
                self._mixed_columns[column] = self._new_column(self._mixed_gangs, column)
        self._mixed_gangs += [None] * (slot + 1 - len(self._mixed_gangs))
        self._mixed_gangs[slot] = gang
        for index in self._mixed_columns.values():
            index.add(slot)

    def _make_one_more_index(self) -> None:
        if column := next((each for each in COLUMNS if each not in self._columns), None):
            self.column(column).catch_up()
        elif keys := next((each for each in GROUPINGS if each not in self._groupings), None):
            self.grouping(keys)

    def _take_slot(self) -> int:
        """Slots are reused in batches, so that forgetting their old classes costs little for each."""
        if not self._free and len(self._vacated) >= max(MIN_RECYCLED, len(self.classes) // 3):
            self._free, self._vacated = sorted(self._vacated, reverse=True), []
            empty = ((1 << len(self.classes)) - 1) ^ self.all
            self.recycled |= empty
            for column in *self._columns.values(), *self._mixed_columns.values():
                column.erase(empty)
        if self._free:
            return self._free.pop()
        self.classes.append(None)
        return len(self.classes) - 1
