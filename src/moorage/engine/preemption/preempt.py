"""Preemption for a preemptor: to restore a guarantee, or for a task that is tied to a node."""

from msgspec import Struct

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import evict
from moorage.engine.planning.commit import after_terminations, nominate
from moorage.engine.planning.planner import members_by_shape, plan_unit, required_domains
from moorage.engine.preemption.eligibility import GuaranteeVictimRules, VictimRules
from moorage.engine.preemption.victims import Eviction
from moorage.engine.state.jobs import TERMINATING, Gang, Unit, VictimClass
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import first_refusing
from moorage.engine.vectors import ALL, Types, Vector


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
    rules = victim_rules_for(partition, unit)
    if isinstance(rules, GuaranteeVictimRules) and not rules.fits_guarantee():
        return NoVictims(retry_queue=rules.guarantee_queue, total_at_least=(unit.shape.need,), any_priority=True)
    if rules is None or (eviction := plan_eviction(partition, rules)) is None:
        return NoVictims()
    carry_out(partition, rules, eviction)
    return None


def victim_rules_for(partition: Partition, unit: Unit) -> VictimRules | None:
    """None where the limit of a user or group, a cap on jobs, or for a tied task any quota, is in the way."""
    job, plan = unit.job, after_terminations(partition)
    if not job.counts_as_running and any(quota.has_no_slot() for quota in job.quotas):
        return None
    if unit.shape.required_node:
        return None if first_refusing(job.quotas, unit.shape, needs_slot=False) else VictimRules(unit, plan)
    personal = job.quotas[len(job.queue.path_to_root) :]
    return None if first_refusing(personal, unit.shape, needs_slot=False) else GuaranteeVictimRules(unit, plan)


def plan_eviction(partition: Partition, rules: VictimRules) -> Eviction | None:
    """A plan after which the whole unit fits. Reserved nodes are open to it, so free capacity may suffice."""
    unit, victim_classes = rules.unit, rules.victim_classes()
    if isinstance(unit, Gang):
        return _plan_gang(partition, rules, victim_classes, unit)
    eviction = Eviction(partition, rules, victim_classes, rules.plan.copy())
    placed = eviction.seat(unit, partition.node_set.candidates(unit.shape), set())
    return eviction if placed and eviction.complete() else None


def carry_out(partition: Partition, rules: VictimRules, eviction: Eviction) -> None:
    short = tuple(partition.lanes.names(eviction.short))
    tasks = [task for victim in eviction.victims for task in victim]
    evict(
        partition,
        tasks,
        rules.cause,
        rules.unit.job.id,
        rules.guarantee_queue.path if rules.guarantee_queue else None,
        short,
    )
    # Every victim is needed, but what a gang only holds or has been nominated is free at once.
    must_wait = any(task.state is TERMINATING and not (task.gang or task.elastic_gang) for task in tasks)
    nominate(partition, rules.unit, eviction.plan, must_wait)


def _plan_gang(
    partition: Partition, rules: VictimRules, victim_classes: dict[VictimClass, Vector], gang: Gang
) -> Eviction | None:
    if plan := plan_unit(partition, gang, rules.plan):
        eviction = Eviction(partition, rules, victim_classes, plan)
        return eviction if eviction.complete() else None
    if not victim_classes:
        return None
    members = [task for tasks in members_by_shape(partition.node_set, gang).values() for task in tasks]
    plans: list[Eviction] = []
    for nodes in required_domains(gang, partition.node_set):
        if nodes is None and plans:
            break
        eviction = Eviction(partition, rules, victim_classes, rules.plan.copy())
        eviction.plan.candidate_nodes = nodes
        placed = all(
            eviction.seat(task, partition.node_set.by_name() if nodes is None else nodes, set()) for task in members
        )
        if placed and eviction.complete():
            plans.append(eviction)
    return min(plans, key=Eviction.cost, default=None)
