"""Packing a gang's members onto nodes in any way that fits, where the node order would spread them too thin."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from heapq import nsmallest
from itertools import accumulate
from math import inf
from operator import add, gt, itemgetter, mul, sub

from moorage.engine.placement.member_room import Allows, Counts, MemberRoom, Patterns, Room, room_after
from moorage.engine.placement.member_room import allocatable as allocatable
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, Vector, at_least_zero, split

MAX_STEPS = 40_000
"""For listing the combinations that fit on nodes, and again for choosing among them. About 0.1 s each."""

Packing = list[tuple[Shape, Fit]]
_Trail = tuple["_Trail", int, Counts] | None
"""The choices so far as a linked list: those before, the position of a node, and the members that it takes."""


def pack(
    members: Sequence[tuple[Shape, int]],
    nodes: Sequence[Node],
    room_of: Callable[[Node], Room],
    allows: Allows | None = None,
) -> Packing | None:
    """A node for each member, by capacity, devices, node rules and what keeps two members off one node.

    It is exact for one kind of member, and for several kinds as far as `MAX_STEPS` goes.
    """
    gang = MemberRoom(members, allows)
    return _first_fit(gang, nodes, room_of) or (_by_patterns(gang, nodes, room_of) if len(members) > 1 else None)


def _first_fit(gang: MemberRoom, nodes: Sequence[Node], room_of: Callable[[Node], Room]) -> Packing | None:
    packing: Packing = []
    taken: dict[Node, tuple[Room, set[int]]] = {}
    for kind, (shape, missing) in enumerate(zip(gang.shapes, gang.counts, strict=True)):
        for node in nodes:
            room, kinds = taken.get(node) or (room_of(node), set())
            if not (shape.fits(room[0]) and gang.may_use(kind, node)):
                continue
            while missing and not any(gang.conflict(kind, other, node) for other in kinds):
                if (fit := node.fit(shape, *room)) is None:
                    break
                room, kinds, missing = room_after(room, shape, fit), kinds | {kind}, missing - 1
                taken[node] = room, kinds
                packing.append((shape, fit))
            if not missing:
                break
        if missing:
            return None
    return packing


def _by_patterns(gang: MemberRoom, nodes: Sequence[Node], room_of: Callable[[Node], Room]) -> Packing | None:
    rooms = {node: room for node in nodes if (room := room_of(node)) and any(s.fits(room[0]) for s in gang.shapes)}
    if not _may_hold(gang, rooms):
        return None
    options: list[tuple[Node, Patterns]] = []
    alike, size = Counter[Patterns](), sum(gang.counts)
    for node, room in rooms.items():
        patterns = gang.patterns(node, room, MAX_STEPS)
        if len(patterns.orders) > 1 and alike[patterns] < size:
            alike[patterns] += 1
            options.append((node, patterns))
    choices = [patterns.maximal for _, patterns in options]
    needs = [shape.need for shape in gang.shapes]
    widths = 1, MAX_STEPS // sum(map(len, choices), 1)
    trail = next(filter(None, (_choose(gang.counts, needs, choices, width) for width in widths)), None)
    packing: Packing = []
    while trail:
        trail, position, counts = trail
        node, patterns = options[position]
        room = rooms[node]
        for kind in patterns.orders.get(counts, ()):
            fit = node.fit(gang.shapes[kind], *room)
            assert fit
            room = room_after(room, gang.shapes[kind], fit)
            packing.append((gang.shapes[kind], fit))
    return packing if len(packing) == size else None


def _may_hold(gang: MemberRoom, rooms: dict[Node, Room]) -> bool:
    """A quick test that most hopeless gangs fail: there is room for the total, and for each kind alone."""
    total = Demand(sum(shape.need * count for shape, count in zip(gang.shapes, gang.counts, strict=True)))
    return total.fits(sum(at_least_zero(free) for free, _ in rooms.values())) and all(
        any(copies >= count for copies in accumulate(gang.copies(kind, *each) for each in rooms.items()))
        for kind, count in enumerate(gang.counts)
    )


def _choose(counts: Counts, needs: list[Vector], choices: list[list[Counts]], width: int) -> _Trail:
    """One combination for each node, so that they add up to `counts`.

    This is dynamic programming over the members that are left after each node. Of those states it keeps the `width`
    that ask the least of the nodes still to come.
    """
    lanes = max(len(list(split(need))) for need in needs)
    by_type = list(zip(*[[*split(need), *[0] * lanes][:lanes] for need in needs], strict=True))

    @cache
    def load(members: Counts) -> Counts:
        """The number of each kind, then the total of each resource type."""
        return *members, *[sum(map(mul, members, amounts)) for amounts in by_type]

    ahead = [load((0,) * len(counts))]
    for combinations in reversed(choices[1:]):
        ahead.append(tuple(map(add, ahead[-1], map(max, zip(*map(load, combinations), strict=True)))))
    # Among states that differ only in the most numerous kind, only the one with the fewest of it left matters.
    main = counts.index(max(counts))
    states: list[tuple[Counts, _Trail]] = [(counts, None)]
    for position, combinations in enumerate(choices):
        reached: dict[Counts, tuple[Counts, _Trail]] = {}
        for before, trail in states:
            for combination in combinations:
                taken = tuple(map(min, before, combination))
                left = tuple(map(sub, before, taken))
                if not any(left):
                    return trail, position, taken
                others = left[:main] + left[main + 1 :]
                if others not in reached or left < reached[others][0]:
                    reached[others] = left, (trail, position, taken)
        capacity = ahead.pop()
        strains = [(_strain(load(state[0]), capacity), state) for state in reached.values()]
        states = [state for strain, state in nsmallest(width, strains, key=itemgetter(0)) if strain < inf]
    return None


def _strain(load: Counts, capacity: Counts) -> float:
    if any(map(gt, load, capacity)):
        return inf
    return sum([(amount / most) ** 2 for amount, most in zip(load, capacity, strict=True) if amount])
