"""The last resort against starvation.

A reservation binds only what ranks behind its holder, so a stream of higher priority, or a queue whose share keeps
falling below the holder's, can take its nodes again and again. So once a day the unit that has waited longest goes
ahead of everything pending. One unit a day costs priorities and fair shares little, and bounds every wait.
"""

from moorage.engine.backfill.feasibility import is_feasible
from moorage.engine.gangs.lifecycle import degraded_in_order
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Unit

DAY = 24 * 3600.0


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
    oldest: list[tuple[tuple[float, int, int], Unit]] = []
    for pending_class in partition.pending.classes():
        latest = midnight - max(DAY, pending_class.leaf.queue.order.reserve_after)
        units = [unit for *_, each in pending_class.entries() for unit in each.units if unit.since <= latest]
        if units:
            oldest.append(min(((unit.since, unit.job.serial, unit.number), unit) for unit in units))
    return next((unit for _, unit in sorted(oldest) if is_feasible(partition, unit)), None)
