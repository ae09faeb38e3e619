"""The orders of jobs within a leaf. To add one, subclass `Fifo` and name it in `JOB_ORDERS`.

A waiting unit's key is its `strand_key` plus its `line_key`, and the lowest goes first. What many jobs have in common,
such as their user's past usage, belongs in the `line_key` of their `fairness_key`, and changes for all at once.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import expm1, inf, log, log2
from typing import TYPE_CHECKING

from msgspec import Struct

from moorage.engine.vectors import Vector

if TYPE_CHECKING:
    from moorage.config.policy import JobOrder
    from moorage.engine.pending.heaps import JobEntries, PendingClass
    from moorage.engine.state.jobs import Job, Task
    from moorage.engine.state.queues import Queue

MAX_REMEMBERED_USERS = 100_000


class Fifo:
    """The oldest job first."""

    reserve_after = 60.0
    """Any sooner, and reservations would leave nodes idle that a wave of arrivals could have used."""
    follows_usage = False
    """Whether a `strand_key` depends on what its job has allocated."""
    follows_age = False
    """Whether the `strand_key` of a reserving line depends on its first unit."""
    tracks_usage = False
    """Whether it wants to hear `charge` and `finished`."""
    key_ages = False
    """Whether time alone can raise a `line_key`. It must never lower one."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue

    def fairness_key(self, job: Job) -> Hashable:
        return None

    def strand_key(self, job_entries: JobEntries) -> float:
        return job_entries.job.serial

    def line_key(self, line: PendingClass, now: float) -> float:
        return 0.0

    def charge(self, job: Job, amount: Vector, now: float) -> None:
        """The job's usage has changed by `amount`."""

    def flush_usage(self, now: float) -> None:
        """What a whole share is, is about to change."""

    def finished(self, task: Task, seconds: float) -> None:
        """The task has run to its end."""


class Fair(Fifo):
    """The job with the smallest share first."""

    follows_usage = True

    def strand_key(self, job_entries: JobEntries) -> float:
        used = job_entries.job.used
        return self.queue.share(used) if used else 0.0


class Usage(Struct):
    updated: float
    past: float = 0.0
    """Seconds of a whole share, decayed to `updated`."""
    present: Vector = 0


class UserFair(Fifo):
    """The user who has had the least of this queue lately first."""

    tracks_usage = True
    key_ages = True
    half_life = 24 * 3600.0
    present_weight = 600.0

    def __init__(self, queue: Queue) -> None:
        super().__init__(queue)
        self.usage: dict[str, Usage] = {}

    def fairness_key(self, job: Job) -> Hashable:
        return job.user

    def strand_key(self, job_entries: JobEntries) -> float:
        return 0.0

    def line_key(self, line: PendingClass, now: float) -> float:
        # The logarithm of usage scaled to a fixed epoch: time then changes no idle user's key, and lowers none.
        usage = self.usage.get(str(line.fairness_key))
        if usage is None:
            return -inf
        at = now if usage.present else usage.updated
        total = self.decayed(usage, at) + self.present_weight * self.queue.share(usage.present)
        return log2(total) + at / self.half_life if total else -inf

    def decayed(self, usage: Usage, now: float) -> float:
        lifetime = self.half_life / log(2)
        faded = -expm1((usage.updated - now) / lifetime)
        return usage.past * (1 - faded) + self.queue.share(usage.present) * lifetime * faded

    def charge(self, job: Job, amount: Vector, now: float) -> None:
        self._bring_up_to(job.user, now).present += amount

    def flush_usage(self, now: float) -> None:
        for user in [user for user, usage in self.usage.items() if usage.present]:
            self._bring_up_to(user, now)

    def restore(self, user: str, past: float, then: float, now: float) -> None:
        self._bring_up_to(user, now).past = self.decayed(Usage(then, past), now)

    def _bring_up_to(self, user: str, now: float) -> Usage:
        usage = self.usage.pop(user, None) or Usage(now)
        usage.past, usage.updated = self.decayed(usage, now), now
        if len(self.usage) >= MAX_REMEMBERED_USERS and not self.usage[oldest := next(iter(self.usage))].present:
            del self.usage[oldest]
        self.usage[user] = usage
        return usage


class Responsive(Fifo):
    """Short and small work first, and ahead of it whatever has waited very long."""

    reserve_after = 200_000.0
    follows_age = True
    tracks_usage = True
    assumed_limit = 365 * 24 * 3600.0
    """Stands in for a missing time limit, so that size and history still order such tasks."""
    overdue = -2e12
    """Further below zero than any time is above it."""

    def __init__(self, queue: Queue) -> None:
        super().__init__(queue)
        self._last_runs: dict[Hashable, tuple[float, ...]] = {}

    def fairness_key(self, job: Job) -> Hashable:
        return job.user

    def strand_key(self, job_entries: JobEntries) -> float:
        return self.overdue + job_entries.units[0].since if job_entries.pending_class.may_reserve else 0.0

    def line_key(self, line: PendingClass, now: float) -> float:
        if line.may_reserve:
            return 0.0
        limit = self.assumed_limit if line.time_limit is None else line.time_limit
        runs = self._last_runs.get(line.fairness_key)
        expected = min(sum(runs) / len(runs), limit) if runs else limit
        return limit * expected * self.queue.path_to_root[-1].share(line.shape.need)

    def finished(self, task: Task, seconds: float) -> None:
        earlier = self._last_runs.pop(task.job.user, ())
        if len(self._last_runs) >= MAX_REMEMBERED_USERS:
            del self._last_runs[next(iter(self._last_runs))]
        self._last_runs[task.job.user] = (*earlier[-1:], seconds)


JOB_ORDERS: dict[JobOrder, type[Fifo]] = {"fifo": Fifo, "fair": Fair, "user-fair": UserFair, "responsive": Responsive}
