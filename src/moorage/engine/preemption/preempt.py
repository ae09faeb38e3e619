"""Preemption for a waiting unit: by a guarantee, by priority, or for a task that is tied to a node."""

from msgspec import Struct

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import evict
from moorage.engine.planning.commit import after_terminations
from moorage.engine.planning.nominations import nominate
from moorage.engine.planning.planner import plan_unit
from moorage.engine.preemption.eligibility import Rights, has_priority_rights, is_limited, rights_of
from moorage.engine.preemption.guarantees import Claim, claim_of, devices_among
from moorage.engine.preemption.selection import Eviction
from moorage.engine.preemption.victim_search import could_hold_all, find_eviction
from moorage.engine.state.jobs import TERMINATING, Task, Unit
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import ALL, Types, Vector, at_least_zero, each_type, lanes_of, larger_of


class NoVictims(Struct, frozen=True):
    """A failed preemption: when it is worth another try, and which other units would fail too."""

    retry_types: Types = ALL
    """Retry after a task that holds one of these types is allocated, is released or starts terminating. `ALL` also
    covers tasks that hold nothing. A change of a node or of the configuration is always worth a retry."""
    retry_queue: Queue | None = None
    """If set, this queue's guarantee is used up, and the retry waits for its usage to fall instead."""
    total_at_least: tuple[Vector, ...] = ()
    """Units of the same leaf, `preemption_key`, types and filter fail too if they need at least one of these."""
    member_at_least: Vector | None = None
    """So do those with the same inter-task constraints whose members all need at least this."""
    any_priority: bool = False
    """If false, only units of no higher priority are ruled out."""


def try_preempt(partition: Partition, unit: Unit) -> NoVictims | None:
    """Evict for the unit. None means that it has started or is nominated."""
    if is_limited(unit):
        return NoVictims()
    base = after_terminations(partition)
    claim = None if unit.shape.required_node else claim_of(unit, base)
    if claim and claim.blocking and not has_priority_rights(unit):
        return _guarantee_used(claim, base)
    failures = []
    if claim and claim.blocking:
        failures.append(NoVictims(claim.named, member_at_least=unit.shape.need, any_priority=True))
    for rights in rights_of(partition, unit, base, claim):
        eviction = find_eviction(rights)
        if eviction and not would_only_skip_the_line(rights, eviction):
            _carry_out(rights, eviction)
            return None
        failures.append(NoVictims() if eviction else _diagnose(rights))
    return _combined(failures) if failures else NoVictims()


def would_only_skip_the_line(rights: Rights, eviction: Eviction) -> bool:
    """A priority is a right to evict, not to take reserved room, or small jobs would starve the large ones."""
    partition, unit = rights.partition, rights.unit
    if eviction.victims or rights.cause != "priority" or unit.spec.critical:
        return False
    present = Plan(partition.node_set)
    return not any(present.short(quota, unit.shape) for quota in unit.job.quotas) and bool(
        plan_unit(partition, unit, present)
    )


def _carry_out(rights: Rights, eviction: Eviction) -> None:
    partition, unit = rights.partition, rights.unit
    tasks = [task for victim in eviction.victims for task in victim.all_tasks()]
    queue = rights.claim.queue.path if rights.claim else None
    evict(partition, tasks, rights.cause, unit.job.id, queue, tuple(partition.lanes.names(eviction.short)))
    # Every victim is needed, but a gang's placeholders and nominated members free their room at once.
    must_wait = any(task.state is TERMINATING and not (task.gang or task.elastic_gang) for task in tasks)
    nominate(partition, unit, eviction.placements, must_wait)


def _guarantee_used(claim: Claim, base: Plan) -> NoVictims:
    left = at_least_zero(claim.queue.guarantee - base.used(claim.queue))
    lanes = map(lanes_of, each_type(claim.devices or claim.named))
    too_much = tuple([(left & lane) + (lane & -lane) for lane in lanes])
    return NoVictims(claim.named, claim.queue, too_much, any_priority=True)


def _diagnose(rights: Rights) -> NoVictims:
    """If one type alone is too scarce, nothing about the others matters."""
    shape = rights.unit.shape
    watched = rights.watched | rights.prices.index.shielding_types
    if could_hold_all(rights):
        return NoVictims(ALL if rights.has_filter else shape.types | watched)
    devices = each_type(devices_among(shape.types, rights.partition.lanes))
    scarce = next((types for types in devices if not could_hold_all(rights, types)), shape.types)
    too_much = shape.need & lanes_of(scarce) if isinstance(rights.unit, Task) else None
    return NoVictims(scarce | watched, member_at_least=too_much, any_priority=not rights.spares_by_priority)


def _combined(failures: list[NoVictims]) -> NoVictims:
    """Another unit is ruled out only if each of its rights fails, and a retry is due if any of them may now succeed."""
    first, *others = failures
    for other in others:
        one, two = first.member_at_least, other.member_at_least
        first = NoVictims(
            first.retry_types | other.retry_types,
            member_at_least=None if one is None or two is None else larger_of(one, two),
            any_priority=first.any_priority and other.any_priority,
        )
    return first
