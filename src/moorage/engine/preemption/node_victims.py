"""Choosing the victims that make room for one task on one node."""

from collections.abc import Callable, Iterable
from math import inf
from operator import attrgetter

from moorage.engine.placement.member_room import Room
from moorage.engine.preemption.victims import Exposed, Holding, Victim
from moorage.engine.state.node import Node
from moorage.engine.state.shapes import Shape

_in_order = attrgetter("victim.order")


def exposed_among(holdings: Iterable[Holding], exposed: Exposed) -> list[Holding]:
    """In the order in which they go."""
    highest = exposed.get
    return sorted(
        [each for each in holdings if each.victim.priority <= highest(each.victim.group, -inf)], key=_in_order
    )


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
