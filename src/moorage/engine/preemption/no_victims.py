"""What a failed preemption shows: when to try again, and which other units would fail too."""

from functools import reduce
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from moorage.engine.preemption.blockers import has_wide_rules, node_of_volume, withheld_volume
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.preemption.guarantees import Claim, devices_among
from moorage.engine.preemption.victim_search import could_hold_all, unrelieved_maximum
from moorage.engine.state.jobs import Task
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import (
    ALL,
    Types,
    Vector,
    at_least_zero,
    each_type,
    lanes_of,
    larger_of,
    largest_of,
    smaller_of,
)
from moorage.model.constraints import Volume

MAX_BUDGETS = 16


AnyOf = tuple[Vector, ...]
"""It stands for the units whose total need is at least one of these."""


class NoVictims(Struct, frozen=True, kw_only=True):
    # When to try again. A change of a node or of the configuration is always worth that.
    retry_types: Types = ALL
    """After a task with one of these comes, goes or starts terminating. `ALL` also covers tasks that hold nothing."""
    spent_guarantee: Queue | None = None
    """If set, only once this queue uses less."""
    is_local: bool = False
    """If true, only after a change to a node that could then hold a member, more borrowing by a victim's queue, or the
    start or end of a task that one of the unit's own rules counts."""
    lacks_volume: bool = False
    """If true, the only such node is that of the task with the unit's exclusive volume."""
    retry_queues: tuple[Queue, ...] = ()
    """Whatever the above say, after a task under one of these comes, goes or starts terminating."""
    is_outranked: bool = False
    """No task has a priority that the unit could evict. Whatever the above say, once one does."""
    room_on: tuple[Node, ...] = ()
    """It fits on these nodes, so its priority gives it no right. Whatever the above say, once it may not fit."""

    # Which other units of the same leaf, `critical`, resource types and required node fail too.
    total_at_least: AnyOf = ()
    member_at_least: Vector | None = None
    """Those of its pool with the same inter-task constraints whose members all need at least this."""
    any_rules: bool = False
    """If true, `member_at_least` also holds with other constraints."""
    task_at_most: tuple[Vector, Types] | None = None
    """If set, `member_at_least` holds only for lone tasks, and only those with no more than this of these types."""
    budgets: list[Vector] | None = None
    """Those of its pool that fit no node as it is, and of which no member fits in one of these."""
    any_pool: bool = False
    """If true, `budgets` also holds in other pools."""
    has_no_victims: bool = False
    """Those that cannot start as things are, whatever is reserved."""
    volume: Volume | None = None
    """Those that need this exclusive volume, which a task has that they may not evict."""
    only_among: tuple[AnyOf, ...] = ()
    """None that is not in each of these sets."""
    any_priority: bool = False
    """If false, none of higher priority."""


def guarantee_used(claim: Claim, base: Plan) -> NoVictims:
    too_much = _more_than(claim.queue.guarantee - base.used(claim.queue), claim.devices or claim.named)
    return NoVictims(spent_guarantee=claim.queue, total_at_least=too_much, any_priority=True)


def _more_than(left: Vector, types: Types) -> AnyOf:
    """For each type, the least amount that does not fit."""
    return tuple([(at_least_zero(left) & lane) + (lane & -lane) for lane in map(lanes_of, each_type(types))])


def diagnose(rights: Rights) -> NoVictims:
    failure = _diagnose(rights)
    if rights.has_filter and not (rights.exposed or rights.blocking_queues or rights.partition.terminating):
        return replace(
            failure, has_no_victims=True, any_priority=failure.any_priority and not rights.spares_by_priority
        )
    return failure


def _diagnose(rights: Rights) -> NoVictims:
    shape, any_priority = rights.unit.shape, not rights.spares_by_priority
    if unrelieved := unrelieved_maximum(rights):
        queue, used = unrelieved
        too_much = _more_than(queue.max_vector - used, queue.limited_mask & shape.types)
        return NoVictims(retry_types=0, retry_queues=(queue,), total_at_least=too_much, any_priority=any_priority)
    if rights.has_filter and not rights.blocking_queues and (volume := withheld_volume(rights)):
        return NoVictims(is_local=True, lacks_volume=True, volume=volume, any_priority=any_priority)
    is_local = not (rights.claim and rights.claim.exceeded)
    if rights.has_filter and is_local and node_of_volume(rights) and not _limited_queues(rights):
        return NoVictims(is_local=True, lacks_volume=True)
    watched = ALL if rights.has_filter else rights.watched | rights.prices.index.shielding_types
    if not could_hold_all(rights):
        return _without_places(rights, watched)
    partition, is_task, queues = rights.partition, isinstance(rights.unit, Task), rights.blocking_queues
    # A start elsewhere can make a guaranteed type short: under a maximum, or for a gang on a node that it would take.
    if rights.claim and shape.types & ~rights.claim.named:
        is_local, queues = is_local and is_task, [*queues, *_limited_queues(rights)]
    failure = NoVictims(retry_types=shape.types | watched, is_local=is_local, retry_queues=tuple(queues))
    if rights.has_filter and has_wide_rules(rights):
        # Only a gang evicts on nodes that it does not use, and the ends of others' rules are not followed.
        is_barred = partition.node_set.inter_task.is_barred_by_others(shape.constraints)
        return replace(failure, is_local=is_local and is_task and not is_barred)
    # A kubelet may admit a larger task, and a victim keeps its devices' share only of what a small one lacks.
    has_devices = devices_among(rights.watched, partition.lanes) or any(n.machine for n in partition.node_set.by_name())
    if has_devices or rights.blocking_queues or not is_task:
        return failure
    return replace(
        failure, member_at_least=shape.need, task_at_most=_still_uncovered(rights), any_priority=any_priority
    )


def _without_places(rights: Rights, watched: Types) -> NoVictims:
    """The nodes could not hold the unit even without all the exposed victims."""
    shape, partition = rights.unit.shape, rights.partition
    any_rules = not (rights.has_filter and could_hold_all(rights, with_rules=False))
    # If one type alone is too scarce, nothing about the others matters.
    devices = each_type(devices_among(shape.types, partition.lanes))
    scarce = next((types for types in devices if not could_hold_all(rights, types, not any_rules)), shape.types)
    budgets = None if partition.terminating else _budgets(rights)
    # A maximum that is in the way leaves a guarantee only the victims below it.
    narrowing = rights.blocking_queues[:1] if rights.cause == "guarantee" else ()
    return NoVictims(
        retry_types=(scarce if budgets is None else shape.types) | watched,
        is_local=True,
        retry_queues=tuple(narrowing),
        member_at_least=shape.need & lanes_of(scarce) if isinstance(rights.unit, Task) else None,
        any_rules=any_rules,
        budgets=budgets,
        any_pool=not rights.exposed,
        only_among=tuple(
            _more_than(q.max_vector - rights.base.used(q), q.limited_mask & shape.types) for q in narrowing
        ),
        any_priority=not rights.spares_by_priority,
    )


def _limited_queues(rights: Rights) -> list[Queue]:
    """It may come to evict for their maxima. Only so does a lone task evict on a node that it does not take."""
    path = rights.unit.job.queue.path_to_root
    return [queue for queue in (path[1:] if rights.cause == "guarantee" else path) if queue.limited_mask]


def _budgets(rights: Rights) -> list[Vector] | None:
    """The most that the nodes of the unit's pool can be freed to. None if that takes too many vectors."""
    pool = rights.partition.node_set.pool_of(rights.unit.shape)
    freeable = rights.prices.freeable(rights.exposed, rights.base)
    return largest_of((room for node, room in freeable.items() if node in pool), MAX_BUDGETS)


def _still_uncovered(rights: Rights) -> tuple[Vector, Types]:
    """A larger task fails too, unless it is short of a guaranteed type, on a node or a queue, where this one is not."""
    shape, base = rights.unit.shape, rights.base
    uncovered = [
        at_least_zero(base.free(node))
        for node, room in rights.prices.freeable(rights.exposed, base).items()
        if shape.fits(room) and not rights.covers({node: shape.short(base.free(node))})
    ]
    if not (rights.claim and uncovered):
        return 0, 0
    most = reduce(smaller_of, uncovered)
    for queue in _limited_queues(rights):
        most -= at_least_zero(most + base.used(queue) - queue.max_vector) & lanes_of(queue.limited_mask)
    return most, rights.claim.named


def combined(first: NoVictims, other: NoVictims) -> NoVictims:
    """Another unit is ruled out only if both its rights fail, and a retry is due if either may now succeed."""
    if other.total_at_least:
        first, other = other, first
    queues, only_among = first.retry_queues + other.retry_queues, first.only_among + other.only_among
    any_priority = first.any_priority and other.any_priority
    if first.total_at_least:  # That failure depends on one queue alone.
        queues += (first.spent_guarantee,) if first.spent_guarantee else ()
        only_among += (first.total_at_least,)
        return replace(other, retry_queues=queues, only_among=only_among, any_priority=any_priority)
    one, two = first.member_at_least, other.member_at_least
    bounds = [each.task_at_most for each in (first, other) if each.task_at_most]
    return NoVictims(
        retry_types=first.retry_types | other.retry_types,
        is_local=first.is_local and other.is_local,
        lacks_volume=first.lacks_volume and other.lacks_volume,
        retry_queues=queues,
        member_at_least=None if one is None or two is None else larger_of(one, two),
        any_rules=first.any_rules and other.any_rules,
        task_at_most=max(bounds, key=itemgetter(1), default=None),  # Only a guarantee's names any type.
        budgets=None if first.budgets is None or other.budgets is None else first.budgets + other.budgets,
        any_pool=first.any_pool and other.any_pool,
        has_no_victims=first.has_no_victims and other.has_no_victims,
        volume=first.volume if first.volume == other.volume else None,
        only_among=only_among,
        any_priority=any_priority,
    )
