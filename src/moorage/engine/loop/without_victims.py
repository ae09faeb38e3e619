"""Which other classes would find no victims either, by what one failed preemption has shown."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.bitmaps.vector_index import VectorIndex
from moorage.engine.loop.candidates import Candidates
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import by_constraints, by_rights, smallest_member, total_need
from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.reservation import NOTHING_RESERVED, ReservedNodes
from moorage.engine.vectors import Vector

if TYPE_CHECKING:
    from moorage.engine.preemption.no_victims import NoVictims


def without_victims(
    partition: Partition,
    candidates: Candidates,
    pending_class: PendingClass,
    failure: "NoVictims",
    reserved: ReservedNodes,
) -> Bitmap:
    index, failing = partition.pending.index, 0
    pool = index.pools[pending_class.shape]
    for need in failure.total_at_least:
        failing |= index.column(total_need).at_least(need)
    if failure.volume:
        failing |= index.rules[failure.volume]
    if failure.budgets is not None:
        roomless = _beyond(failure.budgets, candidates.roomless(reserved), index.column(smallest_member))
        roomless |= _short_of_places(candidates, pending_class, failure.budgets, index.may_preempt)
        failing |= roomless if failure.any_pool else roomless & pool
    if failure.has_no_victims and not failure.lacks_volume:
        failing |= candidates.unable_to_start(reserved)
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


def _short_of_places(candidates: Candidates, gang: PendingClass, budgets: list[Vector], among: Bitmap) -> Bitmap:
    """The gangs that lack places of a size that no eviction makes, if the failed class is a gang."""
    assert gang.slot is not None
    capacity, shape, bit, short = candidates.gang_capacity, gang.shape, 1 << gang.slot, 0
    for position, (size, _) in shape.places.items():
        if size and not short & bit:
            places = capacity.for_gang(shape, position, bit)
            short |= places.short(shape.same, NOTHING_RESERVED, _beyond(budgets, among, places.sizes))
    return short


def _beyond(budgets: list[Vector], among: Bitmap, sizes: VectorIndex[PendingClass]) -> Bitmap:
    return except_for(among, reduce(or_, map(sizes.fitting, budgets), 0))
