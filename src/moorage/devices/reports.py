"""Bringing predicted places into line with what a kubelet reports as used in each NUMA node.

A report has counts and no names. A task keeps its predicted place if the report has room for it there, and otherwise
moves to where the report does. One that the report cannot account for came later, and its prediction stands.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from moorage.devices.layout import Layout, Zone, slots_of, union
from moorage.model.quantity import UNIT
from moorage.model.resources import Resources

Counts = Counter[tuple[Zone, str]]
"""Slots by NUMA node and resource type."""


def reconcile(
    layout: Layout, used: Mapping[int, Resources], seen: Sequence[int], unseen: Sequence[int]
) -> tuple[list[int], int]:
    """The slots of the tasks that had started by the time of the report, and those in use by nobody that we know."""
    left: Counts = Counter()
    for zone in layout.zones:
        for resource, amount in used.get(zone.id, {}).items():
            left[zone, resource] = min(amount // UNIT, _pool(layout, zone, resource).bit_count())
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


def _pool(layout: Layout, zone: Zone, resource: str) -> int:
    return layout.pools.get(resource, 0) & zone.slots & layout.usable


def _counts(layout: Layout, slots: int) -> Counts:
    pairs = [(zone, resource) for zone in layout.zones for resource in layout.pools]
    return +Counter({pair: (slots & _pool(layout, *pair)).bit_count() for pair in pairs})


def _elsewhere(layout: Layout, predicted: Counts, left: Counts) -> Counts | None:
    """As much in the one NUMA node that it fills best, or else spread over those with the most."""
    totals: Counter[str] = Counter()
    for (_, resource), count in predicted.items():
        totals[resource] += count
    zones = sorted(layout.zones, key=lambda zone: sum(left[zone, resource] for resource in totals))
    whole = [zone for zone in zones if all(left[zone, resource] >= count for resource, count in totals.items())]
    found: Counts = Counter()
    for zone in whole[:1] or reversed(zones):
        for resource, missing in totals.items():
            found[zone, resource] = min(missing, left[zone, resource])
            totals[resource] -= found[zone, resource]
    return None if totals.total() else found


def _take(layout: Layout, counts: Counts, taken: int) -> int:
    """Where predictions have filled a NUMA node, slots are used twice."""
    slots = 0
    for pair, count in counts.items():
        pool = _pool(layout, *pair)
        slots |= union(1 << slot for slot in [*slots_of(pool & ~taken), *slots_of(pool & taken)][:count])
    return slots
