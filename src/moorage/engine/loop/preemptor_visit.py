"""A round's visit to a class that cannot start and may preempt."""

from moorage.engine.loop.candidates import Candidates
from moorage.engine.loop.without_victims import without_victims
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.reservation import ReservedNodes


def preempt_or_rule_out(
    partition: Partition, candidates: Candidates, pending_class: PendingClass, reserved: ReservedNodes
) -> bool:
    """Says whether the class's first unit has started or been nominated."""
    from moorage.engine.preemption.preempt import try_preempt  # Most runs never preempt, and start sooner so.

    assert pending_class.slot is not None
    unit, bit = pending_class.first(), 1 << pending_class.slot
    for quota in pending_class.quotas:
        if (pending_class.needs_slot and quota.has_no_slot()) or (
            quota.is_personal and quota.short(unit.shape, quota.used)
        ):
            candidates.refusals.update(quota)
            return False
    if candidates.preemptors.is_ruled_out(bit):
        return False
    if (failure := try_preempt(partition, unit)) is None:
        candidates.preemptors.limit.forget(bit)
        return True
    failing = bit | without_victims(partition, candidates, pending_class, failure, reserved)
    candidates.preemptors.rule_out(failing, unit, failure)
    return False
