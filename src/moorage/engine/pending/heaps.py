"""The order of waiting work, as a tree of heaps.

    Branch (a queue) -> Branch -> ... -> Line (interchangeable units) -> Job entry (one job's) -> units by number

The first unit of all is reached by following the top of each heap, and a placement changes one path. Whatever stops
a line's first unit stops all of it, so a line is parked and woken as one, however long it is.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any

from moorage.engine.state.jobs import Job, Unit
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import Quota
from moorage.engine.state.shapes import Shape

Entry = tuple[int, float, tuple[Any, ...], Any]
"""A `lead`, a measure that follows usage, `ties`, and the job entry or branch that they rank.

It is stale, and skipped, once that has another.
"""
Waitlist = dict["PendingClass", None]

_INT32 = 2**31
_STALE_ENTRIES = 32


class Ranked:
    __slots__ = ("entry", "lead", "ties")
    entry: Entry | None
    lead: int
    """Its priority where that comes first, signed so that the lowest is the best. Elsewhere it is among the ties."""
    ties: tuple[Any, ...]

    def __lt__(self, other: Ranked) -> bool:
        # Reached only when a stale entry ties with a live one, where the order does not matter.
        return False


class JobEntries(Ranked):
    __slots__ = ("job", "pending_class", "units")

    def __init__(self, job: Job, line: PendingClass) -> None:
        self.entry = None
        self.job = job
        self.pending_class = line
        self.units: deque[Unit] = deque()

    def is_behind(self) -> bool:
        """Whether it is ranked by the number of a unit that has gone."""
        return bool(self.ties[-1] != self.units[0].number)

    def reorder(self, now: float) -> None:
        """Its job's priority or its first unit has changed."""
        job, line = self.job, self.pending_class
        assert job.priority is not None
        if line.branch.by_priority:
            self.lead, self.ties = -job.priority, (job.serial, -line.priority, self.units[0].number)
        else:
            self.lead, self.ties = 0, (-job.priority, job.serial, -line.priority, self.units[0].number)
        self.rerank(now)

    def rerank(self, now: float) -> None:
        """Bring its place in its line, and that line's in the leaf, up to date."""
        line = self.pending_class
        entry = self.lead, line.branch.order.strand_key(self), self.ties, self
        heap = line.heap
        if heap and heap[0] is self.entry:
            heapreplace(heap, entry)
        else:
            if len(heap) > 2 * line.job_count + _STALE_ENTRIES:
                heap[:] = sorted(line.entries())
            heappush(heap, entry)
        self.entry = entry
        line.rerank(now)


Identity = tuple[Shape, tuple[Quota, ...], bool, int, float | None, Hashable, bool, bool, bool]


class PendingClass:
    __slots__ = (
        "branch",
        "entry",
        "fairness_key",
        "has_gang_timeout",
        "heap",
        "identity",
        "job_count",
        "key",
        "may_preempt",
        "may_reserve",
        "needs_slot",
        "priority",
        "quotas",
        "ranked_at",
        "shape",
        "time_limit",
        "units",
        "waitlists",
    )
    key: Entry
    """Its place in the leaf, which ends with its first job entry."""
    ranked_at: float
    may_reserve: bool
    """Its units have waited long enough to reserve."""
    may_preempt: bool
    """Its units may preempt."""
    has_gang_timeout: bool
    """Its units are gangs with a timeout on gathering."""

    def __init__(self, branch: QueueHeap, identity: Identity) -> None:
        self.branch = branch
        self.identity = identity
        (
            self.shape,
            self.quotas,
            self.needs_slot,
            self.priority,
            self.time_limit,
            self.fairness_key,
            self.may_reserve,
            self.may_preempt,
            self.has_gang_timeout,
        ) = identity
        self.job_count = self.units = 0
        self.heap: list[Entry] = []
        self.entry: Entry | None = None
        """The same while the line is open, and None while it is parked."""
        self.waitlists: dict[int, Waitlist] = {}

    def first(self) -> Unit:
        job_entries: JobEntries = self.key[3]
        return job_entries.units[0]

    def entries(self) -> list[Entry]:
        return [entry for entry in self.heap if entry[3].entry is entry]

    def sort_key(self, strand_key: Entry, now: float) -> Entry:
        """The place in the leaf of one of its strands."""
        if self.fairness_key is None:
            return strand_key
        lead, measure, ties, job_entries = strand_key
        return lead, measure + self.branch.order.line_key(self, now), ties, job_entries

    def rerank(self, now: float) -> None:
        heap = self.heap
        while (key := heap[0])[3].entry is not key:
            heappop(heap)
        if self.fairness_key is not None:
            key, self.ranked_at = self.sort_key(key, now), now
        self.key = key
        if (old := self.entry) is not None and old is not key:
            self.entry = key
            if (heap := self.branch.heap)[0] is old:
                heapreplace(heap, key)
            else:
                self.branch.push(key)

    def has_drifted(self, now: float) -> bool:
        """Time only moves a line back, so its key need not be right until it seems to be the first."""
        if self.fairness_key is None or self.ranked_at == now or not self.branch.order.key_ages:
            return False
        self.rerank(now)
        return True


def owner_of(entry: Entry) -> QueueHeap | PendingClass:
    """Of an entry in a branch's heap."""
    item = entry[3]
    owner: QueueHeap | PendingClass = item if type(item) is QueueHeap else item.pending_class
    return owner


class QueueHeap(Ranked):
    """A queue while anything waits in it. Priority and age count all of that work, parked or not."""

    __slots__ = (
        "_ages",
        "_priorities",
        "by_fairness_key",
        "by_priority",
        "epoch",
        "follows_usage",
        "heap",
        "key",
        "lines",
        "oldest",
        "order",
        "parent",
        "path",
        "priority",
        "queue",
        "waiting",
    )

    def __init__(self, queue: Queue, parent: QueueHeap | None) -> None:
        self.queue = queue
        self.parent = parent
        self.path: tuple[QueueHeap, ...] = (*parent.path, self) if parent else ()
        """From a child of the root down to itself."""
        self.by_priority = queue.policy.properties.by_priority
        self.order = queue.order
        self.follows_usage = queue.order.follows_usage or queue.order.tracks_usage
        """Whether a start changes the order within it."""
        self.heap: list[Entry] = []
        self.lead, self.ties = 0, ()
        self.key: Entry = 0, 0.0, (), self
        """Its place among its siblings."""
        self.entry = None
        """The same while any line below it is open."""
        self.lines: dict[Identity, PendingClass] = {}
        self.by_fairness_key: dict[Hashable, Waitlist] = {}
        self.priority: int | None = None
        """As its parent sees it."""
        self.waiting: set[int] = set()
        """The serials of the jobs that are in the pending queue below it."""
        self.oldest = 0
        self.epoch = 0
        """At the root, it counts the changes by which a line may have moved forward. A start moves lines only back."""
        self._priorities: dict[int, int] = {}
        self._ages: list[int] = []

    def rerank_job(self, job: Job, now: float) -> None:
        """The usage of a job in this leaf has changed."""
        if self.by_fairness_key:
            self.rerank_cohort(self.order.fairness_key(job), now)
        if self.order.follows_usage:
            for job_entries in job.entries_by_class.values():
                job_entries.rerank(now)

    def rerank_cohort(self, fairness_key: Hashable, now: float) -> None:
        for line in self.by_fairness_key.get(fairness_key, ()):
            line.rerank(now)

    def rerank(self) -> None:
        """Bring its place, and that of each queue above it, up to date."""
        branch = self
        while (parent := branch.parent) is not None:
            queue, heap = branch.queue, parent.heap
            key = branch.key = branch.lead, queue.share(queue.used), branch.ties, branch
            if (old := branch.entry) is not None:
                branch.entry = key
                if heap[0] is old:
                    heapreplace(heap, key)
                else:
                    parent.push(key)
            branch = parent

    def push(self, entry: Entry) -> None:
        heap = self.heap
        heappush(heap, entry)
        if len(heap) > _STALE_ENTRIES and len(heap) > 2 * (len(self.lines) + len(self.queue.children)):
            # An entry that comes back after being parked can be in the heap twice.
            heap[:] = {owner: old for old in heap if (owner := owner_of(old)).entry is old}.values()
            heapify(heap)

    def count_job(self, serial: int, old: int | None, new: int | None) -> None:
        """A job of this leaf has another priority, where None is nothing in the pending queue."""
        branch, comes, goes = self, old is None, new is None
        while (parent := branch.parent) is not None:
            if old != new:
                old, new = branch.priority, branch._swap_priority(old, new)
            ages, waiting = branch._ages, branch.waiting
            if comes:
                if len(ages) > 2 * len(waiting) + _STALE_ENTRIES:
                    ages[:] = sorted(waiting)
                waiting.add(serial)
                heappush(ages, serial)
            elif goes:
                waiting.remove(serial)
                while ages and ages[0] not in waiting:
                    heappop(ages)
            if branch.priority is None:
                branch.entry = None
            elif old != new or ages[0] != branch.oldest:
                branch.oldest = ages[0]
                if parent.by_priority:
                    branch.lead, branch.ties = -branch.priority, (branch.oldest, branch.queue.name)
                else:
                    branch.ties = -branch.priority, branch.oldest, branch.queue.name
            branch = parent

    def _swap_priority(self, old: int | None, new: int | None) -> int | None:
        counts = self._priorities
        kinds = len(counts)
        if new is not None:
            counts[new] = counts.get(new, 0) + 1
        if old is not None and (count := counts.pop(old) - 1):
            counts[old] = count
        if not counts:
            self.priority = None
        elif len(counts) != kinds or (old is not None and new is not None):  # Or else the highest is the same.
            properties = self.queue.policy.properties
            shown = properties.priority_offset + (0 if properties.priority_fence else max(counts))
            self.priority = shown if -_INT32 <= shown < _INT32 else _INT32 - 1 if shown > 0 else -_INT32
        return self.priority
