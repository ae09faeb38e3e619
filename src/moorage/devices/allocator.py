"""Allocates devices and CPUs together: on the fewest NUMA nodes, then the closest, best linked and fullest."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, islice

from msgspec.structs import replace

from moorage.devices.layout import Layout, Zone, slots_in, slots_of
from moorage.devices.needs import Need, SlotRequest, needs_of, targets_now, targets_when_idle
from moorage.devices.picking import fullest, link_score, pick
from moorage.devices.search import QUICK, THOROUGH, Search, Target, Zones, satisfies
from moorage.model.quantity import UNIT, VCORE

Choice = tuple[int, Zones]
"""The slots taken, and the NUMA nodes that they span."""

_SETS_COMPARED = 16
_SETS_LINK_SCORED = 4


def allocate(layout: Layout, in_use: Sequence[int], request: SlotRequest) -> Choice | None:
    needs = needs_of(layout, in_use, request)
    if needs and needs[-1].resource == VCORE and not needs[-1].met:
        if must_pin(request, needs[-1]):
            return None
        needs.pop()
    if not all(need.met for need in needs):
        return None
    if not layout.with_numa:
        return pick(layout, in_use, needs, ()), ()

    named = slots_in(zone for zone in layout.zones if zone.id in request.numa)
    choice = closest(layout, in_use, [_on_fullest_device(in_use, need, named) for need in needs], named)
    if not request.aligned or is_aligned(layout, needs, choice):
        return choice
    # Alignment is required, so the preferences for named NUMA nodes and full devices are dropped.
    zones = next(Search(layout.useful_zones, aligned_targets(layout, needs)).covers(idle_width(layout, needs)), None)
    return None if zones is None else (pick(layout, in_use, needs, zones), zones)


def must_pin(request: SlotRequest, cpus: Need) -> bool:
    """Whether the task has to wait for CPUs of its own."""
    return not request.may_run_unpinned or (request.aligned and cpus.suitable.bit_count() >= cpus.count)


def aligned_targets(layout: Layout, needs: Sequence[Need]) -> list[Target]:
    """As many slots with NUMA affinity as an idle machine would give, from those that are free now."""
    return [(need.free, count) for need, (_, count) in zip(needs, targets_when_idle(layout, needs), strict=True)]


def idle_width(layout: Layout, needs: Sequence[Need]) -> int:
    return width(layout, tuple(targets_when_idle(layout, needs)))


@lru_cache(maxsize=4096)
def width(layout: Layout, targets: tuple[Target, ...]) -> int:
    """The fewest NUMA nodes that cover all of `targets`, or 0 if none do."""
    return len(Search(layout.useful_zones, targets, THOROUGH).narrowest() or ())


def is_aligned(layout: Layout, needs: Sequence[Need], choice: Choice) -> bool:
    slots, zones = choice
    idle = targets_when_idle(layout, needs)
    return satisfies(slots, idle) and (len(zones) <= 1 or len(zones) <= width(layout, tuple(idle)))


def span(layout: Layout, slots: int) -> Zones:
    """The fewest NUMA nodes that contain all of these slots that have NUMA affinity."""
    slots &= layout.with_numa
    if not slots & layout.spanning:
        return tuple([zone for zone in layout.useful_zones if zone.slots & slots])
    return Search(layout.useful_zones, [(slots, slots.bit_count())], QUICK).narrowest() or ()


def _on_fullest_device(in_use: Sequence[int], need: Need, named: int) -> Need:
    return need if need.each == UNIT else replace(need, free=fullest(in_use, need.free & named or need.free))


def closest(layout: Layout, in_use: Sequence[int], needs: list[Need], named: int) -> Choice:
    """The best slots and NUMA nodes for the needs, each of which must have enough free slots."""
    if len(layout.useful_zones) <= 1:
        slots = pick(layout, in_use, needs, layout.useful_zones, named)
        return slots, tuple(layout.useful_zones) if slots & layout.with_numa else ()
    targets = targets_now(layout, needs)
    if named:
        targets += [(slots & named, min(count, (slots & named).bit_count())) for slots, count in targets]
    room = _free_by_zone(layout, in_use, needs)
    search = Search(sorted(layout.useful_zones, key=room.__getitem__), targets, QUICK)
    narrowest = search.narrowest() or ()
    sets = list(islice(search.covers(len(narrowest)), _SETS_COMPARED)) or [narrowest]
    if len(sets) > 1:
        spreads = list(map(_spread, sets))
        sets = [zones for zones, spread in zip(sets, spreads, strict=True) if spread == min(spreads)]
    if not (layout.closeness or layout.spanning):
        return pick(layout, in_use, needs, sets[0], named), sets[0]
    choices = [(pick(layout, in_use, needs, zones, named), zones) for zones in sets[:_SETS_LINK_SCORED]]
    if len(choices) == 1:
        return choices[0]
    return min(choices, key=lambda choice: (-link_score(layout, choice[0]), (choice[0] & layout.spanning).bit_count()))


def _free_by_zone(layout: Layout, in_use: Sequence[int], needs: list[Need]) -> dict[Zone, tuple[int, ...]]:
    """What each zone's socket, and then the zone, has free. Taking the least keeps whole sockets free.

    Devices count before CPUs even for a task that wants none, so that it spares the CPUs beside free GPUs.
    """
    free = layout.free(in_use)
    devices = free & layout.all_devices
    asked = devices & needs[0].suitable if needs else 0
    sockets: dict[int, int] = {}
    for zone in layout.useful_zones:
        sockets[zone.socket] = sockets.get(zone.socket, 0) | zone.slots

    def amounts(reach: int) -> tuple[int, int, int]:
        return (reach & asked).bit_count(), (reach & devices).bit_count(), (reach & free).bit_count()

    order = {socket: (*amounts(reach), position) for position, (socket, reach) in enumerate(sockets.items())}
    if len(sockets) == len(layout.useful_zones):
        return {zone: order[zone.socket] for zone in layout.useful_zones}
    return {zone: order[zone.socket] + amounts(zone.slots) for zone in layout.useful_zones}


def _spread(zones: Zones) -> tuple[int, int]:
    return len({zone.socket for zone in zones}), sum([one.distance_to(other) for one, other in combinations(zones, 2)])


def overcommit(layout: Layout, in_use: Sequence[int], request: SlotRequest, besides: int) -> int:
    """Slots for a task that runs although it does not fit: the least used ones, and usable ones before others."""
    taken = 0
    for need in needs_of(layout, in_use, request):
        slots = slots_of(layout.pools[need.resource] & ~besides)
        for slot in sorted(slots, key=lambda slot: (in_use[slot], ~need.suitable >> slot & 1))[: need.count]:
            taken |= 1 << slot
    return taken
