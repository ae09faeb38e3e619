"""Which devices and CPUs to take, once the NUMA nodes are chosen."""

from collections.abc import Sequence
from itertools import islice
from operator import add

from moorage.devices.layout import Layout, Zone, slots_in, slots_of, union
from moorage.devices.needs import Need
from moorage.model.quantity import UNIT, VCORE

# A device's score, from the most significant part down: links to the devices taken, being on one NUMA node, and
# having few links to the devices left free, which keeps islands whole.
_LINK_WEIGHT = 1 << 64
_SPANNING_COST = 1 << 48
_GROWTH_STEPS = 48

Tie = tuple[list[int], int]
"""Devices of equal rank, and how many of them to take."""


def pick(layout: Layout, in_use: Sequence[int], needs: Sequence[Need], zones: Sequence[Zone], first: int = 0) -> int:
    """Slots for needs that can be met: those in `first`, those in `zones`, the nearest others, the rest."""
    reach = slots_in(zones)
    tiers = [first & reach, first, reach]
    if zones and any((need.free & (first | reach)).bit_count() < need.count for need in needs):
        tiers += [zone.slots for zone in sorted(layout.zones, key=lambda zone: min(map(zone.distance_to, zones)))]
    tiers += [layout.with_numa, -1]

    taken = 0
    ties: list[Tie] = []
    for need in needs:
        free, count = need.free, need.count
        for tier in tiers:
            offered = free & tier
            if offered.bit_count() > count:
                if need.resource == VCORE:
                    taken |= _pack_cpus(layout, offered, count)
                else:
                    ties.append((list(slots_of(fullest(in_use, offered) if need.each < UNIT else offered)), count))
                break
            taken |= offered
            free ^= offered
            count -= offered.bit_count()
            if not count:
                break
    return taken | _break_ties(layout, ties, taken, union([need.free for need in needs])) if ties else taken


def fullest(in_use: Sequence[int], devices: int) -> int:
    most = max([in_use[slot] for slot in slots_of(devices)])
    return union([1 << slot for slot in slots_of(devices) if in_use[slot] == most])


def link_score(layout: Layout, slots: int) -> int:
    if not layout.closeness:
        return 0
    devices = list(slots_of(slots & layout.all_devices))
    return sum([sum(map(layout.closeness[device].__getitem__, devices)) for device in devices])


def _break_ties(layout: Layout, ties: list[Tie], taken: int, free: int) -> int:
    """Grow a well-linked set, over all resource types at once, from each of a few starts; keep the best."""
    spanning, table = layout.spanning, layout.closeness
    if not table:
        ranked = (sorted(slots, key=lambda slot: spanning >> slot & 1)[:count] for slots, count in ties)
        return union([1 << slot for slots in ranked for slot in slots])

    slots = [slot for tied, _ in ties for slot in tied]
    certain = list(slots_of(taken & layout.all_devices))
    left_free = list(slots_of(free & ~taken & layout.all_devices))
    scores = [
        _LINK_WEIGHT * sum(map(table[slot].__getitem__, certain))
        - _SPANNING_COST * (spanning >> slot & 1)
        - sum(map(table[slot].__getitem__, left_free))
        for slot in slots
    ]
    link_bonus: dict[int, list[int]] = {}
    counts = [count for _, count in ties]
    tie_of = [number for number, (tied, _) in enumerate(ties) for _ in tied]

    def grow(member: int) -> tuple[int, int]:
        score, missing, total, chosen = scores, counts.copy(), 0, 0
        remaining = list(range(len(slots)))
        while True:
            total += score[member]
            chosen |= 1 << slots[member]
            remaining.remove(member)
            missing[tie_of[member]] -= 1
            if not missing[tie_of[member]]:
                remaining = [other for other in remaining if missing[tie_of[other]]]
            if not remaining:
                return total, chosen
            if member not in link_bonus:
                link_bonus[member] = [_LINK_WEIGHT * table[slots[member]][slot] for slot in slots]
            score = list(map(add, score, link_bonus[member]))
            member = max(remaining, key=score.__getitem__)

    starts = sorted(range(len(ties[0][0])), key=scores.__getitem__, reverse=True)
    return max(map(grow, starts[: max(1, _GROWTH_STEPS // sum(counts))]), key=lambda grown: grown[0])[1]


def _pack_cpus(layout: Layout, free: int, count: int) -> int:
    """Whole cores first, and single threads from cores already split, starting where the fewest CPUs are free."""
    taken = 0
    zones = sorted([zone for zone in layout.zones if zone.slots & free], key=lambda z: (z.slots & free).bit_count())
    for zone in [zone for zone in zones if (zone.slots & free).bit_count() >= count][:1] or zones:
        split, whole = [], []
        for core in zone.cores:
            if core & free == core and core.bit_count() <= count:
                taken |= core
                count -= core.bit_count()
                if not count:
                    return taken
            elif core & free == core:
                whole.append(core)
            elif core & free:
                split.append(core & free)
        for slot in islice((slot for core in split + whole for slot in slots_of(core)), count):
            taken |= 1 << slot
            count -= 1
        if not count:
            break
    return taken
