"""Choosing the victims that make room for one task on one node."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate
from math import inf
from operator import attrgetter

from moorage.engine.placement.member_room import Room
from moorage.engine.state.node import Node
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import LANE
from moorage.engine.victims.victim import Cost, Exposed, Holding, Victim

_in_order = attrgetter("victim.order")


def exposed_among(holdings: Iterable[Holding], exposed: Exposed) -> list[Holding]:
    """In the order in which they go."""
    highest = exposed.get
    return sorted(
        [each for each in holdings if each.victim.priority <= highest(each.victim.group, -inf)], key=_in_order
    )


def least_cost(holdings: list[Holding], shift: int, missing: int) -> Cost | None:
    """No set of these victims, which are in order, costs less if it frees so much of one type."""
    amounts: list[int] = []
    sizes: list[int] = []
    level, freed = None, 0
    for holding in holdings:
        protection, priority, size, _, _ = holding.victim.order
        if level and level != (protection, priority):
            break
        amounts.append(amount := holding.need >> shift & LANE)
        sizes.append(size)
        if (freed := freed + amount) >= missing:
            level = protection, priority
    if level is None:
        return None
    count = bisect_left(list(accumulate(sorted(amounts, reverse=True))), missing) + 1
    return *level, sum(sorted(sizes)[:count])


def victims_on(
    node: Node, shape: Shape, room: Room, holdings: Iterable[Holding], may_take: Callable[[Victim], bool] | None = None
) -> list[Victim] | None:
    """Takes victims in the given order until the shape fits, then puts back, last first, each that was not needed."""
    (free, usage), machine, request = room, node.machine, shape.request
    short = shape.short(free)
    lacks_devices = machine is not None and not machine.choose(usage, request)
    taken: list[tuple[Holding, int]] = []
    for holding in holdings:
        if not (short or lacks_devices):
            break
        load = holding.load() if machine else 0
        helps = holding.victim.demand.types & short or (lacks_devices and load)
        if helps and (may_take is None or may_take(holding.victim)):
            taken.append((holding, load))
            free, usage = free + holding.need, usage - load
            short = shape.short(free)
            # While something is plainly short, the costly question of devices can wait.
            lacks_devices = machine is not None and (lacks_devices if short else not machine.choose(usage, request))
    if short or lacks_devices:
        return None
    needed = []
    for holding, load in reversed(taken):
        if shape.fits(free - holding.need) and (machine is None or machine.choose(usage + load, request)):
            free, usage = free - holding.need, usage + load
        else:
            needed.append(holding.victim)
    return needed[::-1]
