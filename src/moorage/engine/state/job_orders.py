"""The orders of jobs within a leaf. To add one, subclass `JobOrder` and name it in `JOB_ORDERS`.

A pending unit's key is its `job_key` plus its `class_key`, and the lowest goes first. What many jobs have in common,
such as their user's past usage, belongs in the `class_key`: it can then change without touching each job.
"""

from math import expm1, inf, log, log2
from typing import Protocol

from msgspec import Struct

from moorage.engine.vectors import Vector

MAX_REMEMBERED_USERS = 100_000
_LOG_2 = log(2)


class Shares(Protocol):
    def share(self, used: Vector) -> float: ...


class JobOrder:
    reserve_after = 60.0
    """The wait before a unit may reserve. A shorter one would idle nodes that a burst of arrivals could fill."""
    follows_usage = False
    """Whether a `job_key` depends on what its job uses."""
    follows_age = False
    """Whether the `job_key` of a unit that may reserve depends on how long it has waited."""
    tracks_usage = False
    """Whether it needs `charge` and `finished`, and has a `class_key` that depends on the user."""
    ranks_users = False
    """Whether the `class_key` is just the `user_key`. Time alone may raise that, but must never lower it."""

    def __init__(self, queue: Shares, root: Shares) -> None:
        self._queue, self._root = queue, root

    def job_key(self, serial: int, used: Vector, may_reserve_since: float | None) -> float:
        return 0.0

    def user_key(self, user: str, now: float) -> float:
        return 0.0

    def changes_with_time(self, user: str) -> bool:
        """Whether the `user_key` does, before the user is next charged."""
        return False

    def class_key(self, user: str, need: Vector, time_limit: float, may_reserve: bool, now: float) -> float:
        """With the user "", the highest that it can be for any user."""
        return self.user_key(user, now)

    def charge(self, user: str, amount: Vector, now: float) -> None:
        """The user's usage has changed by `amount`."""

    def flush_usage(self, now: float) -> None:
        """Called before capacity or limits change, to bring decayed usage up to date."""

    def finished(self, user: str, seconds: float) -> None:
        """One of the user's tasks has run to its end."""


class Fifo(JobOrder):
    """The oldest job first."""

    def job_key(self, serial: int, used: Vector, may_reserve_since: float | None) -> float:
        return serial


class Fair(JobOrder):
    """The job with the smallest share first."""

    follows_usage = True

    def job_key(self, serial: int, used: Vector, may_reserve_since: float | None) -> float:
        return self._queue.share(used) if used else 0.0


class Usage(Struct):
    updated: float
    past: float = 0.0
    """Seconds of a whole share, decayed to `updated`."""
    present: Vector = 0
    share: float | None = None
    """Of `present`, once it has been worked out."""
    key: tuple[float, float] = (-inf, 0.0)
    """The latest time for which the user's key was worked out, and that key."""


class UserFair(JobOrder):
    """The user who has had the least of this queue lately first."""

    tracks_usage = True
    ranks_users = True
    half_life = 24 * 3600.0
    present_weight = 600.0

    def __init__(self, queue: Shares, root: Shares) -> None:
        super().__init__(queue, root)
        self.usage: dict[str, Usage] = {}

    def user_key(self, user: str, now: float) -> float:
        # The logarithm of usage scaled to a fixed epoch: time then changes no idle user's key, and lowers none.
        usage = self.usage.get(user)
        if usage is None:
            return -inf
        if usage.key[0] != now:
            if usage.present:
                at, total = now, self.decayed(usage, now) + self.present_weight * self._share_of(usage)
            else:
                at, total = usage.updated, usage.past
            usage.key = now, log2(total) + at / self.half_life if total else -inf
        return usage.key[1]

    def changes_with_time(self, user: str) -> bool:
        return user in self.usage and bool(self.usage[user].present)

    def decayed(self, usage: Usage, now: float) -> float:
        if now == usage.updated:
            return usage.past
        lifetime = self.half_life / _LOG_2
        faded = -expm1((usage.updated - now) / lifetime)
        return usage.past * (1 - faded) + (self._share_of(usage) * lifetime * faded if usage.present else 0.0)

    def _share_of(self, usage: Usage) -> float:
        if usage.share is None:
            usage.share = self._queue.share(usage.present)
        return usage.share

    def charge(self, user: str, amount: Vector, now: float) -> None:
        self._bring_up_to(user, now).present += amount

    def flush_usage(self, now: float) -> None:
        for user in [user for user, usage in self.usage.items() if usage.present]:
            self._bring_up_to(user, now)

    def restore(self, user: str, past: float, then: float, now: float) -> None:
        self._bring_up_to(user, now).past = self.decayed(Usage(then, past), now)

    def _bring_up_to(self, user: str, now: float) -> Usage:
        before = self.usage.pop(user, None)
        usage = Usage(now, self.decayed(before, now), before.present) if before else Usage(now)
        if len(self.usage) >= MAX_REMEMBERED_USERS and not self.usage[oldest := next(iter(self.usage))].present:
            del self.usage[oldest]
        self.usage[user] = usage
        return usage


class Responsive(JobOrder):
    """Short and small work first, and ahead of it whatever has waited very long."""

    reserve_after = 200_000.0
    follows_age = True
    tracks_usage = True
    assumed_limit = 365 * 24 * 3600.0
    """Stands in for a missing time limit, so that size and history still order such tasks."""
    shortest_run = 0.001
    """A run counts as at least this long, so that time limit and size still order its user's tasks."""
    overdue = -2e12
    """Further below zero than any time is above it."""

    def __init__(self, queue: Shares, root: Shares) -> None:
        super().__init__(queue, root)
        self._last_runs: dict[str, tuple[float, ...]] = {}

    def job_key(self, serial: int, used: Vector, may_reserve_since: float | None) -> float:
        return 0.0 if may_reserve_since is None else self.overdue + may_reserve_since

    def class_key(self, user: str, need: Vector, time_limit: float, may_reserve: bool, now: float) -> float:
        if may_reserve:
            return 0.0
        return min(self.user_key(user, now), time_limit, self.assumed_limit) * self.area(need, time_limit)

    def user_key(self, user: str, now: float) -> float:
        """How long the user's next run is expected to be."""
        runs = self._last_runs.get(user)
        return sum(runs) / len(runs) if runs else inf

    def area(self, need: Vector, time_limit: float) -> float:
        return min(time_limit, self.assumed_limit) * self._root.share(need)

    def finished(self, user: str, seconds: float) -> None:
        earlier = self._last_runs.pop(user, ())
        if len(self._last_runs) >= MAX_REMEMBERED_USERS:
            del self._last_runs[next(iter(self._last_runs))]
        self._last_runs[user] = (*earlier[-1:], max(seconds, self.shortest_run))


JOB_ORDERS: dict[str, type[JobOrder]] = {"fifo": Fifo, "fair": Fair, "user-fair": UserFair, "responsive": Responsive}
