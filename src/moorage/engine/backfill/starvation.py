"""The last resort against starvation.

A reservation binds only what ranks behind its holder, so a stream of higher priority, or a queue whose share keeps
falling below the holder's, can take its nodes again and again. So once a day the unit that has waited longest goes
ahead of everything pending. One unit a day costs priorities and fair shares little, and bounds every wait.
"""

from operator import attrgetter

from moorage.engine.backfill.feasibility import is_feasible
from moorage.engine.gangs.lifecycle import degraded_in_order
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Unit

DAY = 24 * 3600.0
_wait_order = attrgetter("since", "number")


def units_ahead_of_all(partition: Partition) -> list[Unit]:
    """What goes before any pending class: gangs that have lost members, then the unit that has waited longest."""
    units = list[Unit](degraded_in_order(partition))
    if partition.longest_waiting:
        unit, since = partition.longest_waiting
        if unit.job_entries and unit.since == since:
            units.append(unit)
    return units


def longest_waiting(partition: Partition, midnight: float) -> Unit | None:
    """Of the units that could start and had waited a day by then."""
    oldest: Unit | None = None
    for job in partition.jobs.values():
        latest = midnight - max(DAY, job.queue.order.reserve_after)
        # No wait begins before its job's submission.
        if job.submitted > latest or (oldest and job.submitted >= oldest.since):
            continue
        firsts = (min(each.units, key=_wait_order) for each in job.entries_by_class.values())
        for unit in sorted(firsts, key=_wait_order):
            if unit.since <= latest and not (oldest and oldest.since <= unit.since) and is_feasible(partition, unit):
                oldest = unit
    return oldest
