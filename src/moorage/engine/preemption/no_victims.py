"""What a failed preemption shows: when to try again, and which other units would fail too."""

from collections.abc import Iterable
from functools import reduce
from itertools import chain, islice
from operator import itemgetter

from msgspec import Struct

from moorage.engine.preemption.blockers import has_wide_rules, node_of_volume, withheld_volume
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.preemption.guarantees import Claim, devices_among
from moorage.engine.preemption.victim_search import could_hold_all
from moorage.engine.state.jobs import Task
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import ALL, Types, Vector, at_least_zero, each_type, lanes_of, larger_of, smaller_of
from moorage.model.constraints import Volume

MAX_BUDGETS = 16


class NoVictims(Struct, frozen=True):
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
    rooms: tuple[Vector, ...] = ()
    """Lone tasks without inter-task constraints fail too if they fit in one of these: they need no victim."""
    lacks_volume: bool = False
    """Only a change to the task that has the unit's exclusive volume, or to that task's node or queue, can help."""
    any_rules: bool = False
    """If true, `member_at_least` also rules out units with other inter-task constraints."""
    is_outranked: bool = False
    """No task has a priority that the unit could evict. All else here holds only until one does."""


def guarantee_used(claim: Claim, base: Plan) -> NoVictims:
    left = at_least_zero(claim.queue.guarantee - base.used(claim.queue))
    lanes = map(lanes_of, each_type(claim.devices or claim.named))
    too_much = tuple([(left & lane) + (lane & -lane) for lane in lanes])
    return NoVictims(claim.named, claim.queue, too_much, any_priority=True)


def needs_no_victim(rights: Rights, nodes: Iterable[Node]) -> NoVictims:
    """The unit would fit on these nodes as they are, but for a reservation. So it may on the other reserved ones."""
    partition, shape = rights.partition, rights.unit.shape
    if partition.node_set.inter_task.filter_for(None):
        return NoVictims()
    reserved = (node for each in partition.reservations.values() for node in each.shares)
    usable = (node for node in chain(nodes, reserved) if not (node.machine or node.refused))
    rooms = {at_least_zero(node.free) for node in islice(usable, MAX_BUDGETS) if node.penalty(shape) is not None}
    for queue in rights.unit.job.queue.path_to_root:
        if lanes := lanes_of(queue.limited_mask):
            left = at_least_zero(queue.max_vector - queue.used)
            rooms = {room & ~lanes | smaller_of(room, left) & lanes for room in rooms}
    return NoVictims(rooms=() if shape.members else tuple(rooms))


def diagnose(rights: Rights) -> NoVictims:
    shape, is_task, partition = rights.unit.shape, isinstance(rights.unit, Task), rights.partition
    watched, any_priority = rights.watched | rights.prices.index.shielding_types, not rights.spares_by_priority
    is_local = not (rights.blocking_queues or (rights.claim and rights.claim.exceeded))
    if rights.has_filter:
        watched = ALL
        if not rights.blocking_queues and (volume := withheld_volume(rights)):
            return NoVictims(any_priority=any_priority, is_local=True, volume=volume, lacks_volume=True)
        if is_local and node_of_volume(rights) and not _may_come_to_evict_for_quota(rights):
            return NoVictims(is_local=True, lacks_volume=True)
    if could_hold_all(rights):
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
    any_rules = not (rights.has_filter and could_hold_all(rights, with_rules=False))
    # If one type alone is too scarce, nothing about the others matters.
    devices = each_type(devices_among(shape.types, partition.lanes))
    scarce = next((types for types in devices if not could_hold_all(rights, types, not any_rules)), shape.types)
    # A maximum that is in the way leaves a guarantee only the victims below it.
    is_narrowed = bool(rights.blocking_queues) and rights.cause == "guarantee"
    budgets = None if is_narrowed or partition.terminating else _budgets(rights)
    return NoVictims(
        (scarce if budgets is None else shape.types) | watched,
        member_at_least=shape.need & lanes_of(scarce) if is_task else None,
        any_priority=any_priority,
        is_local=not is_narrowed,
        budgets=budgets,
        any_rules=any_rules,
    )


def _may_come_to_evict_for_quota(rights: Rights) -> bool:
    """That is the only way for a lone task to evict on a node that it does not take."""
    path = rights.unit.job.queue.path_to_root
    return any(queue.limited_mask for queue in (path[1:] if rights.cause == "guarantee" else path))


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


def combined(failures: list[NoVictims]) -> NoVictims:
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
            lacks_volume=first.lacks_volume and other.lacks_volume,
            any_rules=first.any_rules and other.any_rules,
        )
    return first
