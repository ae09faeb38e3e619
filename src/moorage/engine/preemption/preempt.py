"""Preemption for a waiting unit: by a guarantee, by priority, or for a task that is tied to a node."""

from functools import reduce
from operator import itemgetter

from msgspec import Struct

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import evict
from moorage.engine.planning.commit import after_terminations
from moorage.engine.planning.nominations import nominate
from moorage.engine.planning.planner import plan_unit
from moorage.engine.preemption.blockers import has_wide_rules, withheld_volume
from moorage.engine.preemption.eligibility import Rights, is_limited, rights_of
from moorage.engine.preemption.guarantees import Claim, claim_of, devices_among
from moorage.engine.preemption.selection import Eviction
from moorage.engine.preemption.victim_search import could_hold_all, find_eviction
from moorage.engine.state.jobs import TERMINATING, Task, Unit
from moorage.engine.state.plan import Plan
from moorage.engine.state.preemption_rights import has_priority_rights
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import ALL, Types, Vector, at_least_zero, each_type, lanes_of, larger_of, smaller_of
from moorage.model.constraints import Volume

MAX_BUDGETS = 16


class NoVictims(Struct, frozen=True):
    """A failed preemption: when it is worth another try, and which other units would fail too."""

    retry_types: Types = ALL
    """Retry after a task that holds one of these types is allocated, is released or starts terminating. `ALL` also
    covers tasks that hold nothing. A change of a node or of the configuration is always worth a retry."""
    retry_queue: Queue | None = None
    """If set, this queue's guarantee is used up, and the retry waits for its usage to fall instead."""
    total_at_least: tuple[Vector, ...] = ()
    """Units of the same leaf, `critical`, types and filter fail too if they need at least one of these."""
    member_at_least: Vector | None = None
    """So do those with the same inter-task constraints whose members all need at least this."""
    any_priority: bool = False
    """If false, only units of no higher priority are ruled out."""
    task_at_most: tuple[Vector, Types] | None = None
    """If set, `member_at_least` rules out only lone tasks, and only those with no more than this of these types."""
    is_local: bool = False
    """Only a change to a node that could then hold a member can help, or more borrowing by a victim's queue, or a task
    coming or going that one of the unit's own rules counts."""
    budgets: tuple[Vector, ...] | None = None
    """If set, a unit that fits no node as it is fails too, unless one of its members fits in one of these."""
    volume: Volume | None = None
    """If set, a task that may not be evicted has this exclusive volume, and every unit that needs it fails too."""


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
    shape, is_task, partition = rights.unit.shape, isinstance(rights.unit, Task), rights.partition
    watched, any_priority = rights.watched | rights.prices.index.shielding_types, not rights.spares_by_priority
    if rights.has_filter:
        watched = ALL
        if not rights.blocking_queues and (volume := withheld_volume(rights)):
            return NoVictims(any_priority=any_priority, is_local=True, volume=volume)
    if could_hold_all(rights):
        is_local = not (rights.blocking_queues or (rights.claim and rights.claim.exceeded))
        if rights.has_filter and has_wide_rules(rights):
            # Only a gang evicts on nodes that it does not use, and the ends of others' rules are not followed.
            is_barred = partition.node_set.inter_task.is_barred_by_others(shape.constraints)
            return NoVictims(is_local=is_local and is_task and not is_barred)
        if rights.blocking_queues or not is_task:
            return NoVictims(shape.types | watched, is_local=is_local)
        # A kubelet may admit a larger task, and a victim keeps its devices' share only of what a small one lacks.
        if devices_among(rights.watched, partition.lanes) or any(node.machine for node in partition.node_set.by_name()):
            return NoVictims(shape.types | watched, is_local=is_local)
        return NoVictims(shape.types | watched, None, (), shape.need, any_priority, _still_uncovered(rights), is_local)
    # If one type alone is too scarce, nothing about the others matters.
    devices = each_type(devices_among(shape.types, partition.lanes))
    scarce = next((types for types in devices if not could_hold_all(rights, types)), shape.types)
    return NoVictims(
        scarce | watched,
        member_at_least=shape.need & lanes_of(scarce) if is_task else None,
        any_priority=any_priority,
        is_local=not rights.blocking_queues,
        budgets=None if rights.blocking_queues or rights.has_filter or partition.terminating else _budgets(rights),
    )


def _budgets(rights: Rights) -> tuple[Vector, ...] | None:
    """The most that nodes can be freed to, without those that another exceeds. None if there are too many."""
    largest: list[Vector] = []
    for room in sorted(set(rights.prices.freeable(rights.exposed, rights.base).values()), reverse=True):
        if all(at_least_zero(room - other) for other in largest):
            largest.append(room)
            if len(largest) > MAX_BUDGETS:
                return None
    return tuple(largest)


def _still_uncovered(rights: Rights) -> tuple[Vector, Types]:
    """A larger task fails too, unless it is short of a guaranteed type on a node where this one is not."""
    shape, base = rights.unit.shape, rights.base
    uncovered = [
        at_least_zero(base.free(node))
        for node, room in rights.prices.freeable(rights.exposed, base).items()
        if shape.fits(room) and not rights.covers({node: shape.short(base.free(node))})
    ]
    return (reduce(smaller_of, uncovered), rights.claim.named) if rights.claim and uncovered else (0, 0)


def _combined(failures: list[NoVictims]) -> NoVictims:
    """Another unit is ruled out only if each of its rights fails, and a retry is due if any of them may now succeed."""
    first, *others = failures
    for other in others:
        one, two = first.member_at_least, other.member_at_least
        bounds = [each.task_at_most for each in (first, other) if each.task_at_most]
        first = NoVictims(
            first.retry_types | other.retry_types,
            member_at_least=None if one is None or two is None else larger_of(one, two),
            any_priority=first.any_priority and other.any_priority,
            task_at_most=max(bounds, key=itemgetter(1), default=None),  # Only a guarantee's names any type.
            is_local=first.is_local and other.is_local,
            budgets=None if first.budgets is None or other.budgets is None else first.budgets + other.budgets,
            volume=first.volume if first.volume == other.volume else None,
        )
    return first
