"""Why preemption does not start a unit. It asks the same search that preemption does, so the two agree."""

from moorage.engine.partition.partition import Partition
from moorage.engine.planning.commit import after_terminations
from moorage.engine.preemption.eligibility import Rights, is_limited, rights_of
from moorage.engine.preemption.guarantees import Claim, Guards, NoGuards, claim_of
from moorage.engine.preemption.preempt import room_that_is_reserved
from moorage.engine.preemption.victim_search import find_eviction
from moorage.engine.state.jobs import Unit
from moorage.engine.state.preemption_rights import has_priority_rights, preemption_delay
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import ALL
from moorage.model.reasons import NoPreemption


def preemption_cause(partition: Partition, unit: Unit) -> NoPreemption | None:
    """None if it is about to preempt. The delay comes last, so that nobody waits it out in vain."""
    if is_limited(unit):
        return NoPreemption("limit")
    base = after_terminations(partition)
    claim = claim_of(unit, base)
    if not unit.shape.required_node:
        if not partition.policy.preemption:
            return NoPreemption("disabled")
        if not unit.spec.may_preempt:
            return NoPreemption("declined")
        if (claim is None or claim.blocking) and not has_priority_rights(unit):
            return NoPreemption("guarantee-used", claim.queue.path) if claim else NoPreemption("no-guarantee")
    all_rights = list(rights_of(partition, unit, base, claim))
    for rights in all_rights:
        if eviction := find_eviction(rights):
            if room_that_is_reserved(rights, eviction):
                return NoPreemption("reserved")
            until = unit.since + preemption_delay(unit, partition.policy.preemption)
            return NoPreemption("delay", until=until) if partition.now < until else None
    if guard := next(filter(None, map(_protecting_queue, all_rights)), None):
        return NoPreemption("protected", guard.path)
    if claim and not claim.blocking and not unit.shape.required_node:
        everything, unguarded = Claim(claim.queue, ALL, 0, 0), NoGuards(unit.job.queue, base)
        if find_eviction(Rights(partition, unit, base, "guarantee", everything, unguarded)):
            return NoPreemption("not-guaranteed", claim.queue.path)
    return NoPreemption("no-victims")


def _protecting_queue(rights: Rights) -> Queue | None:
    """If there would be a plan but for the victims' guarantees, a queue whose guarantee forbids it."""
    leaf, base = rights.unit.job.queue, rights.base
    if (eviction := find_eviction(rights.with_guards(NoGuards(leaf, base)))) is None:
        return None
    guards = Guards(leaf, base, may_straddle=rights.claim is not None)
    return guards.refusal_of_all(eviction.victims, eviction.short, eviction.short)
