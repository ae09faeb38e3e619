"""The order of waiting work, as a tree of heaps.

    Branch (a queue) -> Branch -> ... -> Line (interchangeable units) -> Strand (one job's) -> units by number

The first unit of all is reached by following the top of each heap, and a placement changes one path. Whatever stops
a line's first unit stops all of it, so a line is parked and woken as one, however long it is.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from heapq import heapify, heappop, heappush, heapreplace
from typing import TYPE_CHECKING, Any

from moorage.engine.accounts import Account
from moorage.engine.queues import Queue
from moorage.engine.records import Job, Unit
from moorage.engine.shapes import Shape

if TYPE_CHECKING:
    from moorage.engine.preemption import Hopeless

Entry = tuple[Any, ...]
"""Five keys, then the strand or branch that they rank. It is stale, and skipped, once that has another."""
Waitlist = dict["Line", None]

_INT32 = 2**31
_STALE_ENTRIES = 32


class Ranked:
    __slots__ = ("entry",)
    entry: Entry | None

    def __lt__(self, other: Ranked) -> bool:
        # Reached only when a stale entry ties with a live one, where the order does not matter.
        return False


class Strand(Ranked):
    __slots__ = ("job", "line", "units")

    def __init__(self, job: Job, line: Line) -> None:
        self.entry = None
        self.job = job
        self.line = line
        self.units: deque[Unit] = deque()

    def sort_key(self) -> Entry:
        job, line = self.job, self.line
        assert job.priority is not None
        key = job.queue.order.strand_key(self)
        if line.branch.by_priority:
            return -job.priority, key, job.serial, -line.priority, self.units[0].number, self
        return key, -job.priority, job.serial, -line.priority, self.units[0].number, self

    def is_behind(self) -> bool:
        """Whether its entry has the number of a unit that has gone."""
        return self.entry is None or self.entry[4] != self.units[0].number

    def rerank(self, now: float) -> None:
        """Bring its place in its line, and that line's in the leaf, up to date."""
        line, entry = self.line, self.sort_key()
        heap = line.heap
        if heap and heap[0] is self.entry:
            heapreplace(heap, entry)
        else:
            if len(heap) > 2 * line.strands + _STALE_ENTRIES:
                heap[:] = sorted(line.entries())
            heappush(heap, entry)
        self.entry = entry
        line.rerank(now)


Identity = tuple[Shape, tuple[Account, ...], bool, int, float | None, Hashable, bool, bool, bool]


class Line:
    __slots__ = (
        "accounts",
        "branch",
        "claims",
        "cohort",
        "entry",
        "gathers",
        "heap",
        "hopeless",
        "identity",
        "key",
        "needs_slot",
        "priority",
        "ranked_at",
        "ripe",
        "shape",
        "strands",
        "time_limit",
        "units",
        "waitlists",
    )
    ranked_at: float
    ripe: bool
    """Its units have waited long enough to reserve."""
    claims: bool
    """Its units may preempt."""
    gathers: bool
    """Its units are gangs with a timeout on gathering."""

    def __init__(self, branch: Branch, identity: Identity) -> None:
        self.branch = branch
        self.identity = identity
        (
            self.shape,
            self.accounts,
            self.needs_slot,
            self.priority,
            self.time_limit,
            self.cohort,
            self.ripe,
            self.claims,
            self.gathers,
        ) = identity
        self.strands = self.units = 0
        self.heap: list[Entry] = []
        self.key: Entry = ()
        """Its place in the leaf, which ends with its first strand."""
        self.entry: Entry | None = None
        """The same while the line is open, and None while it is parked."""
        self.waitlists: dict[int, Waitlist] = {}
        self.hopeless: Hopeless | None = None

    def first(self) -> Unit:
        strand: Strand = self.key[5]
        return strand.units[0]

    def entries(self) -> list[Entry]:
        return [entry for entry in self.heap if entry[5].entry is entry]

    def sort_key(self, strand_key: Entry, now: float) -> Entry:
        """The place in the leaf of one of its strands."""
        if self.cohort is None:
            return strand_key
        first, second, serial, priority, number, strand = strand_key
        if self.branch.by_priority:
            second += self.branch.queue.order.line_key(self, now)
        else:
            first += self.branch.queue.order.line_key(self, now)
        return first, second, serial, priority, number, strand

    def place(self) -> list[Entry]:
        """Its place among all lines, as they were last ranked."""
        keys, branch = [self.key], self.branch
        while branch.parent:
            keys.insert(0, branch.key)
            branch = branch.parent
        return keys

    def rerank(self, now: float) -> None:
        heap = self.heap
        while (key := heap[0])[5].entry is not key:
            heappop(heap)
        if self.cohort is not None:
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
        if self.cohort is None or self.ranked_at == now or not self.branch.queue.order.drifts:
            return False
        self.rerank(now)
        return True


def owner_of(entry: Entry) -> Branch | Line:
    """Of an entry in a branch's heap."""
    item: Branch | Strand = entry[5]
    return item if isinstance(item, Branch) else item.line


class Branch(Ranked):
    """A queue while anything waits in it. Priority and age count all of that work, parked or not."""

    __slots__ = (
        "_ages",
        "_priorities",
        "by_priority",
        "cohorts",
        "epoch",
        "follows_usage",
        "heap",
        "key",
        "lines",
        "oldest",
        "parent",
        "priority",
        "queue",
        "waiting",
    )

    def __init__(self, queue: Queue, parent: Branch | None) -> None:
        self.queue = queue
        self.parent = parent
        self.by_priority = queue.policy.properties.by_priority
        self.follows_usage = queue.order.follows_usage
        self.heap: list[Entry] = []
        self.key: Entry = 0, 0, 0, queue.name, 0, self
        """Its place among its siblings."""
        self.entry = None
        """The same while any line below it is open."""
        self.lines: dict[Identity, Line] = {}
        self.cohorts: dict[Hashable, Waitlist] = {}
        self.priority: int | None = None
        """As its parent sees it."""
        self.waiting: set[int] = set()
        """The serials of the jobs that are in line below it."""
        self.oldest = 0
        self.epoch = 0
        """At the root, it counts the changes by which a line may have moved forward. A start moves lines only back."""
        self._priorities: dict[int, int] = {}
        self._ages: list[int] = []

    def sort_key(self) -> Entry:
        queue = self.queue
        assert self.parent is not None and self.priority is not None
        if self.parent.by_priority:
            return -self.priority, queue.share(queue.used), self.oldest, queue.name, 0, self
        return queue.share(queue.used), -self.priority, self.oldest, queue.name, 0, self

    def path_key(self) -> list[Entry]:
        """Its place among all queues, worked out afresh."""
        return [*self.parent.path_key(), self.sort_key()] if self.parent else []

    def rerank(self) -> None:
        """Bring its place, and that of each queue above it, up to date."""
        branch = self
        while (parent := branch.parent) is not None:
            if branch.priority is None:
                branch.entry = None
            else:
                branch.key = key = branch.sort_key()
                if (old := branch.entry) is not None:
                    branch.entry = key
                    if (heap := parent.heap)[0] is old:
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

    def swap_priority(self, old: int | None, new: int | None) -> None:
        """One of its jobs has another priority, where None is nothing waiting."""
        branch = self
        while branch.parent is not None:
            counts, had = branch._priorities, len(branch._priorities)
            if new is not None:
                counts[new] = counts.get(new, 0) + 1
            if old is not None and (count := counts.pop(old) - 1):
                counts[old] = count
            if len(counts) == had and (old is None or new is None):
                return
            old, new = branch.priority, branch._shown_priority()
            if old == new:
                return
            branch.priority, branch = new, branch.parent

    def _shown_priority(self) -> int | None:
        if not self._priorities:
            return None
        properties = self.queue.policy.properties
        shown = properties.priority_offset + (0 if properties.priority_fence else max(self._priorities))
        return shown if -_INT32 <= shown < _INT32 else _INT32 - 1 if shown > 0 else -_INT32

    def add_job(self, serial: int) -> None:
        """A job of this leaf has begun to wait."""
        branch = self
        while branch.parent is not None:
            ages, waiting = branch._ages, branch.waiting
            if len(ages) > 2 * len(waiting) + _STALE_ENTRIES:
                ages[:] = sorted(waiting)
            waiting.add(serial)
            heappush(ages, serial)
            branch.oldest, branch = ages[0], branch.parent

    def remove_job(self, serial: int) -> None:
        branch = self
        while branch.parent is not None:
            branch.waiting.remove(serial)
            if serial == branch.oldest:
                ages, waiting = branch._ages, branch.waiting
                while ages and ages[0] not in waiting:
                    heappop(ages)
                branch.oldest = ages[0] if ages else 0
            branch = branch.parent
