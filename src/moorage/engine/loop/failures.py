"""What one failure says about other classes, so that thousands of unlike ones are ruled out by a few visits."""

from collections.abc import Hashable, Iterator
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.constraints.filters import Filter
from moorage.engine.loop.candidates import Candidates
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import (
    by_constraints,
    by_rights,
    by_shape,
    smallest_member,
    total_need,
)
from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.model.constraints import Constraints

if TYPE_CHECKING:
    from moorage.engine.preemption.no_victims import NoVictims


def tasks_without_capacity(partition: Partition, shape: Shape, plan: Plan) -> Bitmap:
    """If no node has enough free for the task, whatever else they lack: the classes of its pool that need no less.

    If no node of any pool has, those of all pools.
    """
    index, node_set = partition.pending.index, partition.node_set
    pool, has_room_elsewhere = node_set.pool_of(shape), False

    def has_room(node: Node) -> bool:
        nonlocal has_room_elsewhere
        has_room_elsewhere |= (fits := shape.fits(plan.free(node)))
        return fits and node in pool

    if node_set.any_with_room(shape, has_room):
        return 0
    larger = index.column(smallest_member).at_least(shape.need)
    return larger & index.pools[shape] if has_room_elsewhere else larger & index.all


def with_same_shape(partition: Partition, shape: Shape) -> Bitmap:
    return partition.pending.index.grouping(by_shape)[shape]


def kept_out_by_a_rule(partition: Partition, candidates: Candidates, pending_class: PendingClass) -> Bitmap:
    """Rule out the classes that share a rule with a task, wherever that rule closes nodes.

    Returns those for which it closes every node that has capacity.
    """
    index, node_set, shape, spec = (
        partition.pending.index,
        partition.node_set,
        pending_class.shape,
        pending_class.first().spec,
    )
    if shape.constraints is None or spec.claims or node_set.inter_task.filter_for(None):
        return 0
    assert pending_class.slot is not None
    bit, where_free = 1 << pending_class.slot, 0
    for key, rule in _single_rules(shape.constraints):
        sharing = except_for(index.rules[key], index.gangs)
        if node_set.inter_task.lacks_a_volume(rule):
            candidates.no_node |= sharing
            continue
        if not except_for(sharing & candidates.startable, bit) or not (
            excludes := node_set.inter_task.filter_for(rule)
        ):
            continue
        for node in filter(excludes, candidates.open_nodes):
            candidates.exclude(sharing, node)
        pool, sharing = node_set.pool_of(shape), sharing & index.pools[shape]
        if not (candidates.no_room & bit or node_set.any_with_room(shape, partial(_is_open, pool, excludes))):
            where_free |= sharing & index.column(smallest_member).at_least(shape.need)
            if all(map(excludes, pool)):
                candidates.no_node |= sharing
    return where_free


def _is_open(pool: dict[Node, None], excludes: Filter, node: Node) -> bool:
    return node in pool and not excludes(node)


def _single_rules(rules: Constraints) -> Iterator[tuple[Hashable, Constraints]]:
    """The rules that do not depend on who asks, each with its key in the rule index."""
    for peers in rules.anti_affinity:
        yield ("avoids", peers), Constraints(nodes=rules.nodes, anti_affinity=(peers,))
    for port in rules.ports:
        yield port, Constraints(nodes=rules.nodes, ports=(port,))
    for volume in rules.volumes:
        if volume.exclusive:
            yield volume, Constraints(nodes=rules.nodes, volumes=(volume,))


def without_victims(
    partition: Partition, pending_class: PendingClass, failure: "NoVictims", roomless: Bitmap
) -> Bitmap:
    """`roomless` is the classes that are known to fit no node, reserved or not."""
    index, failing = partition.pending.index, 0
    pool = index.pools[pending_class.shape]
    for need in failure.total_at_least:
        failing |= index.column(total_need).at_least(need)
    if failure.volume:
        failing |= index.rules[failure.volume]
    if failure.budgets is not None:
        roomless = roomless if failure.any_pool else roomless & pool
        failing |= except_for(roomless, reduce(or_, map(index.column(smallest_member).fitting, failure.budgets), 0))
    if failure.member_at_least is not None:
        alike = pool & index.column(smallest_member).at_least(failure.member_at_least)
        if failure.task_at_most:
            alike &= index.column(smallest_member).fitting_in(*failure.task_at_most)
            alike = except_for(alike, index.gangs)
        (constraints,) = by_constraints(pending_class)
        failing |= alike if failure.any_rules else alike & index.grouping(by_constraints)[constraints]
    for needs in failure.only_among if failing else ():
        failing &= reduce(or_, map(index.column(total_need).at_least, needs))
    if failing:
        (rights,) = by_rights(pending_class)
        failing &= index.grouping(by_rights)[rights]
    return (
        failing if failure.any_priority or not failing else failing & index.of_priority_at_most(pending_class.priority)
    )
