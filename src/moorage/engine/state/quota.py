"""Usage with a ceiling: a queue's, or one user's or group's within a queue."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from moorage.engine.vectors import Demand, Lanes, Types, Vector
from moorage.model.resources import UNLIMITED, Limit

if TYPE_CHECKING:
    from moorage.engine.pending.heaps import Waitlist


class Account:
    __slots__ = (
        "ceiling",
        "group",
        "holders",
        "jobs",
        "limited",
        "max",
        "max_jobs",
        "parked",
        "path",
        "trip",
        "used",
        "user",
    )

    def __init__(self, path: str, user: str | None = None, group: str | None = None) -> None:
        self.path = path
        self.user = user
        self.group = group
        self.max = UNLIMITED
        self.ceiling: Vector = 0
        self.limited: Types = 0
        self.trip: Vector = 0
        """See `Lanes.bound`."""
        self.max_jobs = 0
        self.used: Vector = 0
        """By every booked task, so also by those that are held, promised or leaving."""
        self.jobs = 0
        self.holders = 0
        """For a user or a group, how many jobs keep it open."""
        self.parked: Waitlist = {}

    def set_limits(self, lanes: Lanes, maximum: Limit, max_jobs: int) -> None:
        self.max, self.max_jobs = maximum, max_jobs
        self.ceiling, self.limited, self.trip = lanes.bound(maximum)

    def has_no_slot(self) -> bool:
        return 0 < self.max_jobs <= self.jobs


def first_refusing(accounts: Iterable[Account], demand: Demand, needs_slot: bool) -> Account | None:
    """The first account that `demand` would take past its maximum, or past its cap on jobs."""
    for account in accounts:
        if (over := (account.used + demand.need + account.trip) & account.limited) and over & demand.types:
            return account
        if needs_slot and account.has_no_slot():
            return account
    return None
