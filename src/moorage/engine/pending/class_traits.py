"""What the class index can be asked about: a column has an amount for each class, and a grouping has keys."""

from collections.abc import Callable, Hashable, Iterable

from msgspec import Struct

from moorage.engine.pending.classes import PendingClass
from moorage.engine.vectors import Vector

Column = Callable[[PendingClass], Vector]
Keys = Callable[[PendingClass], Iterable[Hashable]]

NO_LIMIT = 2**60
RESTRICTED, MIXED, LIMITED = "restricted", "mixed", "limited"
COUNTER_DIGITS = 10
"""Of the counters with which `loop/gang_capacity.py` counts each gang's places."""


def smallest_member(pending_class: PendingClass) -> Vector:
    """No node without this much free is of any use to the class."""
    shape = pending_class.shape
    return shape.places[max(shape.places)][0] if shape.places else shape.need


def total_need(pending_class: PendingClass) -> Vector:
    return pending_class.shape.need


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
    """Whether a rule can keep it off a node with room, it has members of several kinds, and a quota can refuse it."""
    shape, limited = pending_class.shape, (LIMITED,) if pending_class.quotas else ()
    if len(shape.members) > 1:
        return RESTRICTED, MIXED, *limited
    member = next(iter(shape.members), shape)
    return (RESTRICTED, *limited) if member.filter or member.constraints else limited


class PlaceSize(Struct, frozen=True):
    """A column of one of each gang's `Shape.places`."""

    position: int

    def __call__(self, pending_class: PendingClass) -> Vector:
        return pending_class.shape.places[self.position][0]


class PlaceCount(Struct, frozen=True):
    position: int

    def __call__(self, pending_class: PendingClass) -> Vector:
        places = pending_class.shape.places
        return places[self.position][1] if self.position in places else 1


def by_places(pending_class: PendingClass) -> Iterable[Hashable]:
    """For each of a gang's `places`: its position, and the digits that are set in its counter at the start."""
    shape, keys = pending_class.shape, list[Hashable]()
    for position, (_, count) in shape.places.items():
        start = max(0, (1 << COUNTER_DIGITS) - count)
        keys += position, *[(position, digit) for digit in range(COUNTER_DIGITS) if start >> digit & 1]
    return [*keys, ("same", shape.same)] if shape.same else keys


COLUMNS: tuple[Column, ...] = smallest_member, total_need, PlaceCount(0), whole_seconds, priority_above_lowest
MIXED_GANG_COLUMNS: tuple[Column, ...] = tuple(kind(n) for n in (1, 2, 3) for kind in (PlaceSize, PlaceCount))
GROUPINGS: tuple[Keys, ...] = by_shape, by_types, by_constraints, by_rights, by_restriction, by_places
