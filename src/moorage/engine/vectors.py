"""Resource vectors packed into one Python integer, so that adding or comparing them is a single operation.

Each resource type has a lane of `WIDTH` bits. Vectors add, subtract and scale as plain integers, and a lane may go
negative. To compare, a `Demand` lifts every lane by its guard bit and subtracts what it needs: the guard survives
exactly in the lanes that had enough.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import cache, lru_cache

from moorage.model.errors import MoorageError
from moorage.model.quantity import UNIT
from moorage.model.resources import Amounts, Limit, Resources

Vector = int
Types = int
"""A set of resource types, as the guard bits of their lanes."""

# An amount has at most 73 bits, which leaves room to sum 2**44 of them below the guard.
WIDTH = 120
LANE = (1 << WIDTH) - 1
GUARD = 1 << (WIDTH - 2)
ALL = -1
"""Every type, and as a mask every lane."""
MAX_TYPES = 1024
MAX_BOUNDS_KEPT = 1024


class Lanes:
    """Which lane each resource type has. Lanes are only ever added, so a vector stays valid."""

    def __init__(self) -> None:
        self.shifts: dict[str, int] = {}
        self._bounds: dict[Limit, tuple[Vector, Types, Vector]] = {}

    def shift(self, name: str) -> int:
        if name not in self.shifts:
            if len(self.shifts) == MAX_TYPES:
                raise MoorageError(f"`{name}` would be one resource type more than the limit of {MAX_TYPES}")
            self.shifts[name] = len(self.shifts) * WIDTH
        return self.shifts[name]

    def has_room_for(self, names: Collection[str], limit: int = MAX_TYPES) -> bool:
        return len(self.shifts) + len(names) <= limit or len({*self.shifts, *names}) <= max(limit, len(self.shifts))

    def pack(self, amounts: Amounts) -> Vector:
        vector = 0
        for name, amount in amounts.items():
            vector += amount << self.shift(name)
        return vector

    def bound(self, limit: Limit) -> tuple[Vector, Types, Vector]:
        """Returns the packed limit, the mask of limited types and the overflow bias.

        Added to a usage, the bias sets the guard bit of each limited type in which the usage is above the limit.
        """
        if (known := self._bounds.get(limit)) is None:
            if len(self._bounds) >= MAX_BOUNDS_KEPT:
                self._bounds.clear()
            vector, types = self.pack(limit), self.types(limit)
            known = self._bounds[limit] = vector, types, types - (types >> (WIDTH - 2)) - vector
        return known

    def unpack(self, vector: Vector) -> Resources:
        return Resources(dict(zip(self.shifts, split(vector), strict=False)))

    def types(self, names: Iterable[str]) -> Types:
        return sum(GUARD << self.shift(name) for name in names)

    def names(self, types: Types) -> list[str]:
        return sorted(name for name, shift in self.shifts.items() if types >> shift & GUARD)


class Demand:
    """A vector with no negative lane, prepared for comparison."""

    __slots__ = ("_probe", "need", "types")

    def __init__(self, need: Vector) -> None:
        # Lanes that it does not ask for are lifted too, or a negative one would borrow from the next.
        guards = _guards(-(-need.bit_length() // WIDTH))
        self.need = need
        self._probe = guards - need
        self.types = guards & ~self._probe

    def fits(self, room: Vector) -> bool:
        return (room + self._probe) & self.types == self.types

    def short(self, room: Vector) -> Types:
        """The types of which `room` has less than this needs."""
        return ~(room + self._probe) & self.types

    def overdrawn(self, room: Vector) -> Types:
        """The types that this needs and in which `room` is below zero."""
        return self.short(room + self.need)


@cache
def _guards(lanes: int) -> Types:
    return join([GUARD] * lanes)


def split(vector: Vector) -> Iterator[int]:
    """The signed amount in each lane, up to the last that is not zero."""
    while vector:
        amount = ((vector + GUARD) & LANE) - GUARD
        yield amount
        vector = (vector - amount) >> WIDTH


def join(amounts: Iterable[int]) -> Vector:
    return sum(amount << lane * WIDTH for lane, amount in enumerate(amounts))


def amount_in(vector: Vector, shift: int) -> int:
    """One signed lane. The half that is added cancels what negative lanes below have borrowed."""
    return ((((vector + (1 << shift >> 1)) >> shift) + GUARD) & LANE) - GUARD


def copies_in(room: Vector, need: Vector, most: int) -> int:
    """How many times `need` fits in `room`, up to `most`."""
    shift = 0
    while need >> shift:
        if amount := need >> shift & LANE:
            most = min(most, amount_in(room, shift) // amount)
        shift += WIDTH
    return max(most, 0)


def at_least_zero(vector: Vector) -> Vector:
    guards = _guards(vector.bit_length() // WIDTH + 1)
    lifted = vector + guards
    kept = lifted & guards
    return (lifted & lanes_of(kept)) - kept


def larger_of(first: Vector, second: Vector) -> Vector:
    """The maximum in each lane."""
    return first + at_least_zero(second - first)


def each_type(types: Types) -> Iterator[Types]:
    while types:
        yield (lowest := types & -types)
        types ^= lowest


def smaller_of(first: Vector, second: Vector) -> Vector:
    """The minimum in each lane."""
    return first - at_least_zero(first - second)


class LargestRooms:
    """Rooms that no earlier one equals or exceeds in every type."""

    def __init__(self) -> None:
        self.rooms: list[Vector] = []
        """The latest first, as that is the likeliest to outdo the next."""
        self._guards = GUARD

    def add(self, room: Vector) -> bool:
        """Says whether it has been kept. What is below zero counts as zero."""
        if not 0 <= room < self._guards or room & self._guards:
            room = at_least_zero(room)
            self._guards |= _guards(room.bit_length() // WIDTH + 1)
        guards = self._guards
        probe = guards - room
        for other in self.rooms:
            if (other + probe) & guards == guards:
                return False
        self.rooms.insert(0, room)
        return True


def largest_of(rooms: Iterable[Vector], most: int) -> list[Vector] | None:
    """Those that no other equals or exceeds in every type. None if they are more than `most`."""
    largest = LargestRooms()
    for room in sorted(set(rooms), reverse=True):
        if largest.add(room) and len(largest.rooms) > most:
            return None
    return largest.rooms


def one_of_each(need: Vector) -> Vector:
    """The least amount of each type that is in `need`."""
    return join(map(bool, split(need)))


@lru_cache(maxsize=1024)
def rounded_down(need: Vector) -> Vector:
    """Each amount to a power of two, in whole units where there are any, as most requests are exactly that."""
    rounded = 0
    for shift in range(0, need.bit_length(), WIDTH):
        amount = need >> shift & LANE
        unit = UNIT if amount >= UNIT else 1
        rounded |= unit * (1 << (amount // unit).bit_length() >> 1) << shift
    return rounded


def lanes_of(types: Types) -> Vector:
    """A mask that keeps these types of a vector in which no lane is negative."""
    return (types >> (WIDTH - 2)) * LANE
