"""Timers, as data. `loop/timers.py` says what each kind does.

A timer is never cancelled. It records what it was set for, and is dropped once that is no longer so.
"""

from __future__ import annotations

from heapq import heappop, heappush
from math import inf
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from moorage.engine.state.jobs import DONE, PLACEHOLDER, TERMINATING, Gang, Job, Task, Unit
from moorage.model.events import Drain

_MIN_SWEPT = 1024
_SWEPT_AT_A_TIME = 4


class GangTimeout(Struct):
    """A gang with a `style` has fitted only in part for too long."""

    gang: Gang
    since: float

    def is_current(self) -> bool:
        return self.gang.job_entries is not None and self.gang.since == self.since


class DegradedTimeout(Struct):
    """A running gang has lacked members for too long."""

    gang: Gang
    since: float

    def is_current(self) -> bool:
        return self.gang.broken_since == self.since


class PlaceholderTimeout(Struct):
    """No task has come for a gang's placeholders."""

    gang: Gang
    since: float

    def is_current(self) -> bool:
        return self.gang.placeholders_since == self.since


class OrphanedPlaceholders(Struct):
    """A job has nothing left but placeholders."""

    job: Job
    next_number: int

    def is_current(self) -> bool:
        job = self.job
        return job.next_number == self.next_number and 0 < len(job.tasks) == sum(map(len, job.placeholders.values()))


class NominationRetry(Struct):
    """A preemptor still waits for its victims."""

    unit: Unit
    tasks: list[Task]
    nominations: dict[Unit, list[Task]]

    def is_current(self) -> bool:
        return self.nominations.get(self.unit) is self.tasks


class Overdue(Struct):
    """A terminating task is still there long after its grace period."""

    task: Task
    attempt: int

    def is_current(self) -> bool:
        return self.task.state is TERMINATING and self.task.attempt == self.attempt


class Patience(Struct):
    """Tasks that give up if they have not started."""

    tasks: list[Task]

    def unstarted(self) -> list[Task]:
        return list(filter(_is_unstarted, self.tasks))

    def is_current(self) -> bool:
        return any(map(_is_unstarted, reversed(self.tasks)))


class GateReview(Struct):
    """Tasks of a job may have become eligible, or may have ceased to be."""

    job: Job
    at: float

    def is_current(self) -> bool:
        return self.job.gate is not None and self.job.gate.review_at == self.at


class DrainStart(Struct):
    drain: Drain
    drains: dict[tuple[str, str | None], Drain]

    def is_current(self) -> bool:
        return self.drains.get((self.drain.node, next(iter(self.drain.devices), None))) is self.drain


def _is_unstarted(task: Task) -> bool:
    return task.started is None and task.state is not DONE and task.state is not PLACEHOLDER


Timer = (
    GangTimeout
    | DegradedTimeout
    | PlaceholderTimeout
    | OrphanedPlaceholders
    | NominationRetry
    | Overdue
    | Patience
    | GateReview
    | DrainStart
)


class _AnyTimer(Protocol):
    def is_current(self) -> bool: ...


T = TypeVar("T", bound=_AnyTimer)


class Timers(Generic[T]):
    """Timers in the order of their times, and within one instant in the order in which they were set."""

    def __init__(self) -> None:
        self.earliest = inf
        """No timer is due before. One that is no longer current may be due then."""
        self._heap: list[tuple[float, int, T]] = []
        self._unswept: list[tuple[float, int, T]] = []
        """A former heap, whose current timers move to `_heap` a few at a time. None comes before that one's first."""
        self._count = 0
        self._sweep_at = _MIN_SWEPT

    def add(self, at: float, timer: T) -> None:
        self._count += 1
        heappush(self._heap, (at, self._count, timer))
        if self._unswept or len(self._heap) > self._sweep_at:
            self._sweep_some()
        self.earliest = self._heap[0][0]

    def __bool__(self) -> bool:
        return self.next_due() < inf

    def next_due(self) -> float:
        while self._heap and not self._heap[0][2].is_current():
            self._pop()
        return self.earliest

    def pop_due(self, now: float) -> T | None:
        return None if self.next_due() > now else self._pop()

    def _pop(self) -> T:
        heap, unswept = self._heap, self._unswept
        timer = heappop(heap)[2]
        if unswept:
            heappush(heap, heappop(unswept))
        self.earliest = heap[0][0] if heap else inf
        return timer

    def _sweep_some(self) -> None:
        if not self._unswept:
            self._unswept, self._heap = self._heap, [heappop(self._heap)]
        # A heap without its last entries is still a heap.
        for entry in self._unswept[-_SWEPT_AT_A_TIME:]:
            if entry[2].is_current():
                heappush(self._heap, entry)
        del self._unswept[-_SWEPT_AT_A_TIME:]
        self._sweep_at = 2 * len(self._heap) + _MIN_SWEPT
