"""Usage with a ceiling: a queue's, or one user's or group's within a queue."""

from collections.abc import Iterable

from moorage.engine.vectors import Demand, Lanes, Types, Vector
from moorage.model.resources import UNLIMITED, Limit

Stage = tuple[bool, int, bool]
"""The order in which a unit gets past its quotas: its user's and group's, then the queues', each from the leaf up."""


class Quota:
    __slots__ = (
        "group",
        "is_personal",
        "job_count",
        "last_end",
        "limited_mask",
        "max",
        "max_jobs",
        "max_vector",
        "overflow_bias",
        "path",
        "running_job_ids",
        "stage",
        "used",
        "used_by_services",
        "user",
    )

    def __init__(self, path: str, user: str | None = None, group: str | None = None) -> None:
        self.path = path
        self.user = user
        self.group = group
        self.is_personal = user is not None or group is not None
        self.stage: Stage = not self.is_personal, -path.count("."), group is not None
        self.max = UNLIMITED
        self.max_vector: Vector = 0
        self.limited_mask: Types = 0
        self.overflow_bias: Vector = 0
        """See `Lanes.bound`."""
        self.max_jobs = 0
        self.used: Vector = 0
        """The usage of all allocated tasks, including placeholders and nominated and terminating tasks."""
        self.used_by_services: Vector = 0
        """The part of `used` that is not expected to be released."""
        self.last_end = 0.0
        self.running_job_ids: dict[str, None] = {}
        self.job_count = 0
        """For a user or a group, how many jobs keep it open."""

    @property
    def running_jobs(self) -> int:
        return len(self.running_job_ids)

    def set_limits(self, lanes: Lanes, maximum: Limit, max_jobs: int) -> None:
        self.max, self.max_jobs = maximum, max_jobs
        self.max_vector, self.limited_mask, self.overflow_bias = lanes.bound(maximum)

    def exceeded(self, used: Vector) -> Types:
        """The types in which `used` is above the maximum."""
        return (used + self.overflow_bias) & self.limited_mask

    def short(self, demand: Demand, used: Vector) -> Types:
        """The types in which `demand` would take `used` above the maximum."""
        return (used + demand.need + self.overflow_bias) & self.limited_mask & demand.types

    def has_no_slot(self) -> bool:
        return 0 < self.max_jobs <= self.running_jobs


def first_refusing(quotas: Iterable[Quota], demand: Demand, needs_slot: bool) -> Quota | None:
    """The first quota that `demand` would take past its maximum, or past its cap on jobs."""
    for quota in quotas:
        if quota.short(demand, quota.used) or (needs_slot and quota.has_no_slot()):
            return quota
    return None


def could_ever_admit(quotas: Iterable[Quota], demand: Demand) -> bool:
    """Whether `demand` would fit every maximum if nothing else were charged to it."""
    return not any(quota.short(demand, 0) for quota in quotas)
