"""What the class index can be asked about: a column has an amount for each class, and a grouping has keys."""

from collections.abc import Callable, Hashable, Iterable
from functools import reduce

from moorage.engine.pending.classes import PendingClass
from moorage.engine.vectors import Vector, smaller_of

Column = Callable[[PendingClass], Vector]
Keys = Callable[[PendingClass], Iterable[Hashable]]

NO_LIMIT = 2**60
RESTRICTED, MIXED = "restricted", "mixed"
COUNTER_DIGITS = 10
"""Of the counters with which `loop/gang_capacity.py` counts each gang's places."""


def smallest_member(pending_class: PendingClass) -> Vector:
    """No node without this much free is of any use to the class."""
    shape = pending_class.shape
    return reduce(smaller_of, [member.need for member in shape.members]) if shape.members else shape.need


def total_need(pending_class: PendingClass) -> Vector:
    return pending_class.shape.need


def member_count(pending_class: PendingClass) -> Vector:
    return pending_class.shape.count


def whole_seconds(pending_class: PendingClass) -> Vector:
    return int(pending_class.time_limit) if pending_class.time_limit < NO_LIMIT else NO_LIMIT


def priority_above_lowest(pending_class: PendingClass) -> Vector:
    return pending_class.priority + 2**31


def by_quota(pending_class: PendingClass) -> Iterable[Hashable]:
    return pending_class.quotas


def by_shape(pending_class: PendingClass) -> Iterable[Hashable]:
    return (pending_class.shape,)


def by_types(pending_class: PendingClass) -> Iterable[Hashable]:
    return (pending_class.shape.types,)


def by_constraints(pending_class: PendingClass) -> Iterable[Hashable]:
    shape = pending_class.shape
    return (frozenset([member.constraints for member in shape.members or (shape,)]),)


def by_rights(pending_class: PendingClass) -> Iterable[Hashable]:
    shape = pending_class.shape
    return ((pending_class.leaf, pending_class.is_critical, shape.types, shape.required_node),)


def by_restriction(pending_class: PendingClass) -> Iterable[Hashable]:
    """Whether any rule can keep it off a node with room, and whether it has members of several kinds."""
    shape = pending_class.shape
    if len(shape.members) > 1:
        return RESTRICTED, MIXED
    member = next(iter(shape.members), shape)
    return (RESTRICTED,) if member.filter or member.constraints else ()


def by_gang_size(pending_class: PendingClass) -> Iterable[Hashable]:
    """The digits that are set in its counter at the start, and its required label."""
    shape = pending_class.shape
    if len(shape.members) != 1:
        return ()
    start = max(0, (1 << COUNTER_DIGITS) - shape.count)
    return {*(digit for digit in range(COUNTER_DIGITS) if start >> digit & 1), ("same", None), ("same", shape.same)}


COLUMNS: tuple[Column, ...] = smallest_member, total_need, member_count, whole_seconds, priority_above_lowest
GROUPINGS: tuple[Keys, ...] = by_shape, by_types, by_constraints, by_rights, by_restriction, by_gang_size
