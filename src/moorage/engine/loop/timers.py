"""What each kind of timer does."""

from typing import assert_never

from moorage.engine.gangs.lifecycle import expire_placeholders, give_up_degraded, time_out
from moorage.engine.gates.drains import begin_drain
from moorage.engine.gates.review import review
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import end
from moorage.engine.planning.commit import retry_nomination, stop_counting_on
from moorage.engine.state import timers
from moorage.model.decisions import Drop


def fire(partition: Partition, timer: timers.Timer) -> None:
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
