"""A reservation on a quota. It holds back only what is charged to the same quota."""

from collections.abc import Iterator
from math import inf

from msgspec import Struct

from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Task, Unit, by_deadline
from moorage.engine.state.quota import Quota
from moorage.engine.state.reservation import is_expected_to_end, stalls_at
from moorage.engine.vectors import Types, Vector


class QuotaReservation(Struct):
    quota: Quota
    holder: Unit
    start: float
    """By time limits; infinite where it is unknown."""
    expiry: float = inf
    is_for_nodes: bool = False
    """The quota admits the holder, which waits for nodes and must not lose its admission meanwhile."""
    returned: Vector | None = None
    """What the tasks hold that the holder waits for, if the latest `holds_back` had to know."""

    @property
    def types(self) -> Types:
        return self.quota.limited_mask & self.holder.shape.types

    def spare(self) -> Vector:
        """What a unit that runs past the holder's start may take of the quota."""
        return self.quota.max_vector - self.quota.used - self.holder.shape.need + (self.returned or 0)

    def takes_last_slot(self) -> bool:
        """Whether one more job would put the holder past `maxapplications`."""
        return not self.holder.job.counts_as_running and 0 < self.quota.max_jobs < self.quota.running_jobs + 2

    def may_lose_holder(self) -> bool:
        quotas = self.holder.job.limiting_quotas
        return self.holder.job.is_capped or quotas[0] is not self.quota

    def has_lost_holder(self) -> bool:
        """Whether the holder now waits for another quota first."""
        return refusing_earlier(self.holder, self.quota) is not None

    def holds_back(self, partition: Partition, unit: Unit) -> bool:
        limit = unit.spec.time_limit
        if unit is self.holder or (limit is not None and partition.now + limit <= self.start < inf):
            return False
        self.returned = None
        if unit.job is not self.holder.job and not unit.job.counts_as_running and self.takes_last_slot():
            return True
        if unit.shape.short(self.spare()) & self.types:
            self.returned = _returned(partition, self)
        return bool(unit.shape.short(self.spare()) & self.types)


def reserve_quota(partition: Partition, quota: Quota, unit: Unit) -> QuotaReservation | None:
    """For a unit that the quota's maximum refuses. None while the reservation is stalled."""
    used = quota.used
    for task in _by_deadline(partition, quota):
        used -= task.shape.need
        if not quota.short(unit.shape, used):
            return QuotaReservation(quota, unit, max(task.deadline, partition.now))
    expiry = stalls_at(unit.since + unit.job.queue.order.reserve_after, unit.since, quota.last_end)
    return QuotaReservation(quota, unit, inf, expiry) if expiry > partition.now else None


def refusing_earlier(unit: Unit, quota: Quota) -> Quota | None:
    """A quota that refuses the unit by `maxapplications`, or that comes before this one and refuses it."""
    for other in unit.job.limiting_quotas:
        is_full = other.stage < quota.stage and other.short(unit.shape, other.used)
        if is_full or (other.has_no_slot() and not unit.job.counts_as_running):
            return other
    return None


def _returned(partition: Partition, reservation: QuotaReservation) -> Vector:
    """What the tasks hold that the holder waits for."""
    quota, shape, returned = reservation.quota, reservation.holder.shape, 0
    if reservation.start < inf:
        for task in _by_deadline(partition, quota):
            if task.deadline > reservation.start:
                break
            returned += task.shape.need
    # Any of the tasks may end first, so only those that the holder cannot start beside are counted on.
    elif quota.short(shape, quota.used_by_services + partition.shapes.largest.need):
        for task in _charged_to(partition, quota):
            if is_expected_to_end(task) and quota.short(shape, quota.used_by_services + task.shape.need):
                returned += task.shape.need
    return returned


def _charged_to(partition: Partition, quota: Quota) -> list[Task]:
    return [task for job_id in quota.running_job_ids for task in partition.jobs[job_id].tasks.values() if task.node]


def _by_deadline(partition: Partition, quota: Quota) -> Iterator[Task]:
    """The quota's tasks that have a deadline. A large quota finds its first ones sooner among all than by sorting."""
    if not partition.deadline_count:
        return iter(())
    if quota.running_jobs**2 > partition.deadline_count:
        return (task for _, _, _, task, _ in partition.deadlines() if quota in task.job.quotas)
    return iter(sorted([task for task in _charged_to(partition, quota) if task.deadline < inf], key=by_deadline))
