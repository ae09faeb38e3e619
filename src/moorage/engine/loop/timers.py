"""What each kind of timer does."""

from math import inf
from typing import assert_never

from moorage.engine.gangs.lifecycle import expire_placeholders, give_up_degraded, time_out
from moorage.engine.gates.drains import begin_drain
from moorage.engine.gates.review import review
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import end
from moorage.engine.planning.nominations import retry_nomination, stop_counting_on
from moorage.engine.state import timers
from moorage.model.decisions import Drop

_TIMERS_PER_STEP = 8


def set_some_timers(partition: Partition) -> None:
    """For pending units that will gain a right, so that they then move to another class."""
    pending = partition.pending
    for _ in range(min(len(pending.without_timer), _TIMERS_PER_STEP)):
        job_entries, units = pending.without_timer.pop()
        if job_entries.entry and (waiting := [unit for unit in units if unit.job_entries is job_entries]):
            reserve_at, preempt_at = pending.eligible_at(waiting[0])
            rights = job_entries.pending_class
            timer = timers.Eligibility(waiting, job_entries)
            if preempt_at < inf and not rights.may_preempt:
                partition.timers.add(preempt_at if rights.may_reserve else min(reserve_at, preempt_at), timer)
            elif not rights.may_reserve:
                partition.reserve_timers.add(reserve_at, timer)


def fire(partition: Partition, timer: timers.Timer) -> int:
    """Returns the steps that this counts as."""
    match timer:
        case timers.Eligibility():
            partition.pending.refile(timer.waiting())
        case timers.GangTimeout():
            time_out(partition, timer.gang)
        case timers.DegradedTimeout():
            give_up_degraded(partition, timer.gang)
        case timers.PlaceholderTimeout():
            expire_placeholders(partition, timer.gang)
        case timers.OrphanedPlaceholders():
            for placeholder in list(timer.job.tasks.values()):
                end(partition, placeholder)
        case timers.NominationRetry():
            retry_nomination(partition, timer.unit)
        case timers.Overdue():
            stop_counting_on(partition, timer.task)
        case timers.Patience():
            for task in timer.unstarted():
                partition.decisions.append(Drop(partition.now, task.job.id, task.name, "patience"))
                end(partition, task)
        case timers.GateReview():
            review(partition, timer.job)
        case timers.DrainStart():
            begin_drain(partition, timer.drain)
        case _:
            assert_never(timer)
    partition.dirty = True
    return len(timer.tasks) if isinstance(timer, timers.Patience) else 1
