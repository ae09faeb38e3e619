"""What each kind of timer does."""

from math import inf
from typing import assert_never

from moorage.engine.gangs.lifecycle import expire_placeholders, give_up_degraded, time_out
from moorage.engine.gates.drains import begin_drain
from moorage.engine.gates.review import review
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import end
from moorage.engine.pending.eligibility_timer import Eligibility
from moorage.engine.planning.nominations import retry_nomination, stop_counting_on
from moorage.engine.state import timers
from moorage.model.decisions import Drop

_TIMERS_PER_STEP = 4


def set_some_timers(partition: Partition) -> None:
    """For pending units that will gain a right, so that they then move to another class."""
    without_timer = partition.pending.without_timer
    for _ in range(_TIMERS_PER_STEP):
        if (timer := without_timer.pop()).job_entries.entry and timer.is_current():
            pending_class = timer.job_entries.pending_class
            reserve_at = timer.since + pending_class.leaf.queue.order.reserve_after
            if pending_class.preemption_delay < inf and not pending_class.may_preempt:
                preempt_at = timer.since + pending_class.preemption_delay
                partition.timers.add(preempt_at if pending_class.may_reserve else min(reserve_at, preempt_at), timer)
            elif not pending_class.may_reserve:
                partition.reserve_timers.add(reserve_at, timer)
        if not without_timer:
            return


def fire(partition: Partition, timer: timers.Timer | Eligibility) -> int:
    """Returns the steps that this counts as."""
    match timer:
        case Eligibility():
            partition.pending.grant_rights(timer)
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
