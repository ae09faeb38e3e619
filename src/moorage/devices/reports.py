"""Bringing predicted places into line with what a kubelet reports as used in each NUMA node.

A report has counts and no names. A task keeps its predicted place if the report has room for it there, and otherwise
moves to where the report does. One that the report cannot account for came later, and its prediction stands.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from moorage.devices.layout import Layout, slots_of, union
from moorage.model.quantity import UNIT
from moorage.model.resources import NOTHING, Resources

Counts = Counter[tuple[int, str]]
"""Slots by location and resource type. A location is all the slots that are on the same NUMA nodes."""


def reconcile(
    layout: Layout, used: Mapping[int, Resources], seen: Sequence[int], unseen: Sequence[int]
) -> tuple[list[int], int]:
    """The slots of the tasks that had started by the time of the report, and those in use by nobody that we know."""
    left = _by_location(layout, used, union(seen))
    moves: dict[int, Counts] = {}
    for position in sorted(range(len(seen)), key=lambda position: -seen[position].bit_count()):
        predicted = _counts(layout, seen[position])
        if predicted <= left:
            left -= predicted
        elif found := _elsewhere(layout, predicted, left):
            left -= found
            moves[position] = found
    for slots in unseen:
        if (predicted := _counts(layout, slots)) <= left:
            left -= predicted

    places = [
        slots & (layout.claimable | ~layout.with_numa) if position in moves else slots
        for position, slots in enumerate(seen)
    ]
    for position, counts in moves.items():
        places[position] |= _take(layout, counts, union([*places, *unseen]))
    return places, _take(layout, left, union([*places, *unseen]))


def _by_location(layout: Layout, used: Mapping[int, Resources], known: int) -> Counts:
    """A device on several NUMA nodes is reported in each, just as one device in each of them would be.

    Of the readings that leave enough for the `known` slots, take the one with the fewest devices.
    """
    found: Counts = Counter()
    for resource, pool in layout.pools.items():
        left = {zone: used.get(zone.id, NOTHING).get(resource, 0) // UNIT for zone in layout.zones}
        own = {zone: _pool(layout, zone.slots & ~layout.spanning, resource).bit_count() for zone in layout.zones}
        surplus = sum(left.values()) - (known & pool).bit_count()
        for slot in slots_of(_pool(layout, layout.spanning, resource)):
            zones = [zone for zone in layout.zones if zone.slots >> slot & 1]
            is_likely = surplus >= len(zones) - 1 or any(left[zone] > own[zone] for zone in zones)
            if is_likely and all(left[zone] for zone in zones):
                found += _counts(layout, 1 << slot)
                left |= {zone: left[zone] - 1 for zone in zones}
                surplus -= len(zones) - 1
        found += Counter({(zone.slots & ~layout.spanning, resource): min(left[zone], own[zone]) for zone in left})
    return found


@lru_cache(maxsize=256)
def _locations(layout: Layout) -> list[int]:
    shared: dict[frozenset[int], int] = {}
    for slot in slots_of(layout.spanning):
        numa = frozenset(layout.devices[slot].numa)
        shared[numa] = shared.get(numa, 0) | 1 << slot
    return [*(zone.slots & ~layout.spanning for zone in layout.zones), *shared.values()]


def _pool(layout: Layout, location: int, resource: str) -> int:
    return layout.pools.get(resource, 0) & location & layout.usable


def _counts(layout: Layout, slots: int) -> Counts:
    pairs = [(location, resource) for location in _locations(layout) for resource in layout.pools]
    return +Counter({pair: (slots & _pool(layout, *pair)).bit_count() for pair in pairs})


def _elsewhere(layout: Layout, predicted: Counts, left: Counts) -> Counts | None:
    """As much in the one location that it fills best, or else spread over those with the most."""
    totals: Counter[str] = Counter()
    for (_, resource), count in predicted.items():
        totals[resource] += count
    locations = sorted(_locations(layout), key=lambda location: sum(left[location, resource] for resource in totals))
    whole = [each for each in locations if all(left[each, resource] >= count for resource, count in totals.items())]
    found: Counts = Counter()
    for location in whole[:1] or reversed(locations):
        for resource, missing in totals.items():
            found[location, resource] = min(missing, left[location, resource])
            totals[resource] -= found[location, resource]
    return None if totals.total() else found


def _take(layout: Layout, counts: Counts, taken: int) -> int:
    """Where predictions have filled a NUMA node, slots are used twice."""
    slots = 0
    for pair, count in counts.items():
        pool = _pool(layout, *pair)
        slots |= union(1 << slot for slot in [*slots_of(pool & ~taken), *slots_of(pool & taken)][:count])
    return slots
