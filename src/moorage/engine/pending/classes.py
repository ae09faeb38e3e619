"""Pending units in classes, and their order as a tree of heaps.

    QueueHeap -> QueueHeap -> ... -> PendingClass (interchangeable units) -> JobEntries (one job's) -> units by number

Whatever stops a class's first unit stops all of it, so a class is blocked as one, however many units it has.
"""

from __future__ import annotations

from collections import deque
from heapq import heapify, heappop, heappush, heapreplace
from math import inf
from operator import attrgetter
from typing import Any

from moorage.engine.state.jobs import Job, Unit
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import Quota
from moorage.engine.state.shapes import Shape

SortKey = tuple[int, float, tuple[Any, ...], Any]
"""A `priority_key`, a measure that follows usage, a `tiebreak`, and the `JobEntries` or `QueueHeap` that they rank.

In a heap it is stale, and skipped, once that has another `entry`.
"""
ClassKey = tuple[Shape, tuple[Quota, ...], bool, int, float, str, bool, bool, int, float, bool, bool]

_key = attrgetter("key")
_INT32 = 2**31
_STALE_ENTRIES = 32


class Ranked:
    __slots__ = ("entry", "priority_key", "tiebreak")
    entry: SortKey | None
    priority_key: int
    """Its priority where that comes first, signed so that the lowest is the best. Elsewhere it is in the tiebreak."""
    tiebreak: tuple[Any, ...]

    def __lt__(self, other: Ranked) -> bool:
        # Reached only when a stale entry ties with a live one, where the order does not matter.
        return False


class JobEntries(Ranked):
    """One job's units in a class."""

    __slots__ = ("job", "pending_class", "units")

    def __init__(self, job: Job, pending_class: PendingClass) -> None:
        self.entry = None
        self.job = job
        self.pending_class = pending_class
        self.units: deque[Unit] = deque()

    def has_stale_number(self) -> bool:
        """Whether it is ranked by the number of a unit that has gone."""
        return bool(self.tiebreak[-1] != self.units[0].number)

    def reorder(self) -> None:
        """Its job's priority or its first unit has changed."""
        job, own = self.job, self.pending_class
        assert job.priority is not None
        self.priority_key, later = (-job.priority, 0) if own.leaf.by_priority else (0, -job.priority)
        self.tiebreak = later, job.serial, -own.priority, self.units[0].number
        self.rerank()

    def present_key(self) -> SortKey:
        job, own = self.job, self.pending_class
        measure = job.queue.order.job_key(job.serial, job.used, self.units[0].since if own.may_reserve else None)
        return self.priority_key, measure, self.tiebreak, self

    def rerank(self) -> None:
        """Bring its place in its class, and the class's place in the leaf, up to date."""
        own, entry = self.pending_class, self.present_key()
        heap = own.heap
        if heap and heap[0] is self.entry:
            heapreplace(heap, entry)
        else:
            if len(heap) > 2 * own.job_count + _STALE_ENTRIES:
                heap[:] = sorted(own.entries())
            heappush(heap, entry)
        self.entry = entry
        own.rerank()


class PendingClass:
    __slots__ = (
        "class_key",
        "entry",
        "generation",
        "has_gang_timeout",
        "heap",
        "is_critical",
        "job_count",
        "key",
        "latest_since",
        "leaf",
        "may_preempt",
        "may_reserve",
        "needs_slot",
        "preemption_delay",
        "priority",
        "quotas",
        "shape",
        "slot",
        "time_limit",
        "unit_count",
        "user",
    )
    key: SortKey
    """The key of its first job."""
    time_limit: float
    """Infinite if it has none."""
    user: str
    """Empty unless the leaf's order depends on users."""
    needs_slot: bool
    """Its jobs do not run yet, so `maxapplications` applies to them."""

    def __init__(self, leaf: QueueHeap, class_key: ClassKey) -> None:
        self.leaf = leaf
        self.class_key = class_key
        (
            self.shape,
            self.quotas,
            self.needs_slot,
            self.priority,
            self.time_limit,
            self.user,
            self.is_critical,
            self.has_gang_timeout,
            self.generation,
            self.preemption_delay,
            self.may_reserve,
            self.may_preempt,
        ) = class_key
        self.job_count = self.unit_count = 0
        self.latest_since = -inf
        """No unit of the class began to wait later."""
        self.heap: list[SortKey] = []
        self.entry: SortKey | None = None
        """Its `key`, while it is in the active set."""
        self.slot: int | None = None
        """Its number, while it is in the class index."""

    def rights_at(self, now: float, since: float) -> tuple[bool, bool]:
        """Whether a unit of the class that has waited since then may reserve, and whether it may preempt."""
        return now >= since + self.leaf.queue.order.reserve_after, now >= since + self.preemption_delay

    def first(self) -> Unit:
        job_entries: JobEntries = self.key[3]
        return job_entries.units[0]

    def entries(self) -> list[SortKey]:
        return [entry for entry in self.heap if entry[3].entry is entry]

    def leaf_key(self, job_key: SortKey, now: float) -> SortKey:
        """The place in the leaf of one of its jobs."""
        if not self.user:
            return job_key
        priority_key, measure, tiebreak, job_entries = job_key
        measure += self.leaf.queue.order.class_key(self.user, self.shape.need, self.time_limit, self.may_reserve, now)
        return priority_key, measure, tiebreak, job_entries

    def rank(self, now: float) -> list[SortKey]:
        """Its place among all classes."""
        key, path = self.leaf_key(self.key, now) if self.user else self.key, self.leaf.path
        return [path[0].key, key] if len(path) == 1 else [*map(_key, path), key]

    def rerank(self) -> None:
        heap = self.heap
        while (key := heap[0])[3].entry is not key:
            heappop(heap)
        self.key = key
        if (old := self.entry) is None:
            if self.slot is not None:
                self.leaf.reordered[self] = None
        elif old is not key:
            self.entry = key
            if (heap := self.leaf.heap)[0] is old:
                heapreplace(heap, key)
            else:
                self.leaf.push(key)


class QueueHeap(Ranked):
    """A queue's pending work. Its priority and age count all of that, blocked or not."""

    __slots__ = (
        "_ages",
        "_highest",
        "_priorities",
        "by_priority",
        "classes",
        "generation",
        "heap",
        "is_indexed",
        "key",
        "parent",
        "path",
        "priority",
        "queue",
        "reordered",
        "reordered_children",
        "waiting",
    )

    def __init__(self, queue: Queue, parent: QueueHeap | None) -> None:
        self.queue = queue
        self.parent = parent
        self.path: tuple[QueueHeap, ...] = (*parent.path, self) if parent else ()
        """From a child of the root down to itself."""
        self.by_priority = queue.policy.properties.by_priority
        self.generation = 0
        """Counts the reloads that have changed how its units are classed."""
        self.heap: list[SortKey] = []
        self.priority_key, self.tiebreak = 0, ()
        self.key: SortKey = 0, 0.0, (), self
        """Its place among its siblings."""
        self.entry = None
        """Its `key`, while any class below it is in the active set."""
        self.is_indexed = False
        """Whether any class below it is in the class index."""
        self.reordered: dict[PendingClass, None] = parent.reordered if parent else {}
        """For the whole tree: the classes that have changed their keys since the class index last looked."""
        self.reordered_children: dict[QueueHeap, None] = {}
        self.classes: dict[ClassKey, PendingClass] = {}
        self.priority: int | None = None
        """As its parent sees it."""
        self.waiting: set[int] = set()
        """The serials of the jobs that are pending below it."""
        self._ages: list[int] = []
        self._priorities: dict[int, int] = {}
        self._highest: list[int] = []
        """A heap of those priorities, negated. Those that have gone are dropped when they reach the top."""

    def rerank(self) -> None:
        """Bring its place, and that of each queue above it, up to date."""
        child = self
        while (parent := child.parent) is not None:
            if child.waiting:
                queue, heap = child.queue, parent.heap
                key = child.key = child.priority_key, queue.share(queue.used), child.tiebreak, child
                if child.is_indexed:
                    parent.reordered_children[child] = None
                if (old := child.entry) is not None:
                    child.entry = key
                    if heap[0] is old:
                        heapreplace(heap, key)
                    else:
                        parent.push(key)
            child = parent

    def push(self, entry: SortKey) -> None:
        heap = self.heap
        heappush(heap, entry)
        if len(heap) > _STALE_ENTRIES and len(heap) > 2 * (len(self.classes) + len(self.queue.children)):
            # An entry that has left the active set and come back can be in the heap twice.
            heap[:] = {owner: old for old in heap if (owner := _owner_of(old)).entry is old}.values()
            heapify(heap)

    def count_job(self, serial: int, old: int | None, new: int | None) -> None:
        """A job of this leaf has another priority, where None means that it has nothing pending."""
        child, comes, goes = self, old is None, new is None
        while (parent := child.parent) is not None:
            if is_moved := old != new and child._swap_count(old, new):
                old, new = child.priority, child._update_priority()
            else:
                old = new
            ages, waiting = child._ages, child.waiting
            if comes:
                if len(ages) > 2 * len(waiting) + _STALE_ENTRIES:
                    ages[:] = sorted(waiting)
                waiting.add(serial)
                heappush(ages, serial)
                is_moved = is_moved or ages[0] == serial
            elif goes:
                waiting.remove(serial)
                while ages and ages[0] not in waiting:
                    heappop(ages)
                    is_moved = True
            if is_moved:
                child._set_tiebreak(parent)
            child = parent

    def reconfigure(self) -> None:
        """Follow a reload. Children must do so before their parents."""
        self.by_priority = self.queue.policy.properties.by_priority
        if (parent := self.parent) is not None:
            old, new = self.priority, self._update_priority()
            if parent.parent and old != new:
                parent._swap_count(old, new)
            parent.by_priority = parent.queue.policy.properties.by_priority
            self._set_tiebreak(parent)

    def _set_tiebreak(self, parent: QueueHeap) -> None:
        if self.priority is None:
            self.entry = None
        else:
            self.priority_key, later = (-self.priority, 0) if parent.by_priority else (0, -self.priority)
            self.tiebreak = later, self._ages[0], self.queue.name

    def _swap_count(self, old: int | None, new: int | None) -> bool:
        """Says whether the highest priority may have changed."""
        counts, highest, has_changed = self._priorities, self._highest, False
        if new in counts:
            counts[new] += 1
        elif new is not None:
            if len(highest) > 2 * len(counts) + _STALE_ENTRIES:
                highest[:] = sorted([-priority for priority in counts])
            heappush(highest, -new)
            counts[new], has_changed = 1, highest[0] == -new
        if old is not None:
            if count := counts.pop(old) - 1:
                counts[old] = count
                return has_changed
            while highest and -highest[0] not in counts:
                heappop(highest)
                has_changed = True
        return has_changed

    def _update_priority(self) -> int | None:
        if not self._highest:
            self.priority = None
        else:
            properties = self.queue.policy.properties
            shown = properties.priority_offset - (0 if properties.priority_fence else self._highest[0])
            self.priority = shown if -_INT32 <= shown < _INT32 else _INT32 - 1 if shown > 0 else -_INT32
        return self.priority


def _owner_of(entry: SortKey) -> QueueHeap | PendingClass:
    """The queue or class that an entry in a queue's heap stands for."""
    item = entry[3]
    owner: QueueHeap | PendingClass = item if type(item) is QueueHeap else item.pending_class
    return owner
