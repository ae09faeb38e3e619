"""Why preemption does not start a unit. It asks the same search that preemption does, so the two agree."""

from moorage.engine.partition.partition import Partition
from moorage.engine.planning.commit import after_terminations
from moorage.engine.preemption.eligibility import Rights, has_priority_rights, is_limited, rights_of
from moorage.engine.preemption.guarantees import Claim, Guards, NoGuards, claim_of
from moorage.engine.preemption.preempt import would_only_skip_the_line
from moorage.engine.preemption.victim_search import find_eviction
from moorage.engine.state.jobs import Unit
from moorage.engine.state.preemption_rights import preemption_delay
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
            if would_only_skip_the_line(rights, eviction):
                return NoPreemption("reserved")
            until = unit.since + preemption_delay(unit, partition.policy.preemption)
            return NoPreemption("delay", until=until) if partition.now < until else None
    return next(filter(None, map(_obstacle, all_rights)), NoPreemption("no-victims"))


def _obstacle(rights: Rights) -> NoPreemption | None:
    """The guarantee without which there would be a plan: that of a victim's queue, or else the unit's own."""
    partition, unit, base, claim = rights.partition, rights.unit, rights.base, rights.claim
    unguarded = NoGuards(unit.job.queue, base)
    if eviction := find_eviction(rights.with_guards(unguarded)):
        guards = Guards(unit.job.queue, base, may_straddle=claim is not None)
        guard = guards.refusal_of_all(eviction.victims, eviction.short, eviction.short)
        return NoPreemption("protected", guard.path) if guard else None
    if claim and find_eviction(Rights(partition, unit, base, rights.cause, Claim(claim.queue, ALL, 0, 0), unguarded)):
        return NoPreemption("not-guaranteed", claim.queue.path)
    return None
