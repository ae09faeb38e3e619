"""Preemption for a waiting unit: by a guarantee, by priority, or for a task that is tied to a node."""

from functools import reduce

from msgspec.structs import replace

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import evict
from moorage.engine.planning.commit import after_terminations
from moorage.engine.planning.nominations import nominate
from moorage.engine.planning.planner import plan_unit
from moorage.engine.preemption.eligibility import Rights, is_limited, rights_of
from moorage.engine.preemption.guarantees import claim_of
from moorage.engine.preemption.no_victims import (
    NoVictims,
    combined,
    diagnose,
    guarantee_used,
)
from moorage.engine.preemption.selection import Eviction
from moorage.engine.preemption.victim_search import find_eviction
from moorage.engine.state.jobs import TERMINATING, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.preemption_rights import has_priority_rights


def try_preempt(partition: Partition, unit: Unit) -> NoVictims | None:
    """Evict for the unit. None means that it has started or is nominated."""
    if is_limited(unit):
        return NoVictims()
    base = after_terminations(partition)
    claim = None if unit.shape.required_node else claim_of(unit, base)
    failures, may_use_priority = [guarantee_used(claim, base)] if claim and claim.blocking else [], False
    room_on: tuple[Node, ...] = ()
    for rights in rights_of(partition, unit, base, claim):
        if (eviction := find_eviction(rights)) is None:
            failures.append(diagnose(rights))
        elif not (room_on := room_that_is_reserved(rights, eviction)):
            _carry_out(rights, eviction)
            return None
        may_use_priority = rights.cause == "priority"
    failure = reduce(combined, failures) if failures else NoVictims(retry_types=0, total_at_least=(0,))
    if room_on:
        limited = [queue for queue in unit.job.queue.path_to_root if queue.limited_mask]
        return replace(failure, room_on=room_on, retry_queues=(*failure.retry_queues, *limited))
    is_outranked = has_priority_rights(unit) and not (may_use_priority or unit.shape.required_node)
    return replace(failure, any_priority=False, is_outranked=True) if is_outranked else failure


def room_that_is_reserved(rights: Rights, eviction: Eviction) -> tuple[Node, ...]:
    """The nodes on which a unit with only its priority fits as they are.

    A priority is a right to evict, not to take reserved room, or small jobs would starve the large ones.
    """
    partition, unit = rights.partition, rights.unit
    if eviction.victims or rights.cause != "priority" or unit.spec.critical:
        return ()
    present = Plan(partition.node_set)
    if any(present.short(quota, unit.shape) for quota in unit.job.quotas):
        return ()
    plan = plan_unit(partition, unit, present)
    return tuple({node: None for node, _ in plan.placements.values()}) if plan else ()


def _carry_out(rights: Rights, eviction: Eviction) -> None:
    partition, unit = rights.partition, rights.unit
    tasks = [task for victim in eviction.victims for task in victim.all_tasks()]
    queue = rights.claim.queue.path if rights.claim else None
    evict(partition, tasks, rights.cause, unit.job.id, queue, tuple(partition.lanes.names(eviction.short)))
    # Every victim is needed, but a gang's placeholders and nominated members free their room at once.
    must_wait = any(task.state is TERMINATING and not (task.gang or task.elastic_gang) for task in tasks)
    nominate(partition, unit, eviction.placements, must_wait)
