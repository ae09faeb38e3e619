"""Devices for a claim: those that have its traits and agree in its attributes, on the fewest NUMA nodes."""

from collections.abc import Iterator, Sequence
from itertools import islice

from moorage.devices.allocator import closest, is_aligned, span
from moorage.devices.layout import Layout, slots_in, slots_of, union
from moorage.devices.needs import Need
from moorage.model.quantity import UNIT
from moorage.model.topology import Claim, Device, MatchAttribute

MAX_STEPS = 10_000
"""Values to try for a claim's matches. Only a contrived claim has so many."""
_VALUES_COMPARED = 8

Masks = list[int]
"""A set of slots for each need of a claim."""


def claim_slots(layout: Layout, in_use: Sequence[int], claim: Claim, named: int) -> tuple[int, bool] | None:
    """The slots, with those in `named` preferred, and whether they lie as close as on an idle machine."""
    suitable = _suitable(layout.devices, claim)
    found = []
    for masks in islice(_ways(layout.devices, claim, suitable, layout.free(in_use)), _VALUES_COMPARED):
        needs = _needs(claim, suitable, masks)
        wished, zones = closest(layout, in_use, needs, named)
        # Needs that compete for the same devices may have been wished the same ones.
        slots = union(_seats(claim, masks, (wished, slots_in(zones), -1)) or ())
        zones = span(layout, slots)
        aligned = not layout.with_numa or is_aligned(layout, needs, (slots, zones))
        room = (layout.free(in_use) & slots_in(zones) & layout.claimable).bit_count()
        found.append((not aligned, (slots & ~named).bit_count(), len(zones), room, slots))
    best = min(found, default=None)
    return best and (best[-1], not best[0])


def shares_of(devices: Sequence[Device], claim: Claim, granted: Sequence[str]) -> list[list[Device]] | None:
    """Which of a machine's granted devices meet each need. None if they are not exactly what the claim asks for."""
    free = union([1 << slot for slot, device in enumerate(devices) if device.claimable and device.id in granted])
    if free.bit_count() != sum(need.count for need in claim.needs):
        return None
    masks = next(_ways(devices, claim, _suitable(devices, claim), free), None)
    seats = masks and _seats(claim, masks, (-1,))
    return [[devices[slot] for slot in slots_of(seat)] for seat in seats] if seats else None


def _suitable(devices: Sequence[Device], claim: Claim) -> Masks:
    masks = []
    for need in claim.needs:
        having = [
            (slot, device)
            for slot, device in enumerate(devices)
            if device.claimable and (need.trait is None or need.trait in device.traits)
        ]
        if need.every and len(having) != sum(n.count for n in claim.needs if n.every and n.trait == need.trait):
            having = []
        masks.append(union([1 << slot for slot, one in having if one.resource == need.resource and one.healthy]))
    return masks


def _ways(devices: Sequence[Device], claim: Claim, suitable: Masks, free: int) -> Iterator[Masks]:
    """For each choice of the matched values with which the claim can be met, the slots that each need may take."""
    values = [_by_value(devices, match) for match in claim.matches]
    stack = [(0, [mask & free for mask in suitable])]
    for _ in range(MAX_STEPS):
        if not stack:
            return
        settled, masks = stack.pop()
        if _seats(claim, masks, (-1,)) is None:
            continue
        if settled == len(values):
            yield masks
            continue
        tied = claim.matches[settled].needs
        for having in reversed(values[settled]):
            stack.append((settled + 1, [mask & having if at in tied else mask for at, mask in enumerate(masks)]))


def _by_value(devices: Sequence[Device], match: MatchAttribute) -> list[int]:
    slots: dict[str, int] = {}
    for slot, device in enumerate(devices):
        for name, value in device.attributes:
            if name == match.attribute:
                slots[value] = slots.get(value, 0) | 1 << slot
    return list(slots.values())


def _seats(claim: Claim, masks: Masks, tiers: Sequence[int]) -> Masks | None:
    """Slots of its own for each need, from the earliest tiers that will do: a bipartite matching."""
    if any(mask.bit_count() < need.count for need, mask in zip(claim.needs, masks, strict=True)):
        return None
    seats = [0] * len(masks)

    def widen(position: int, within: int, asked: set[int]) -> bool:
        """Give a need one more slot, if need be from another that can then find a different one."""
        asked.add(position)
        if spare := masks[position] & within & ~union(seats):
            seats[position] |= spare & -spare
            return True
        for other in range(len(seats)):
            if other not in asked and seats[other] & masks[position] and widen(other, within, asked):
                shared = seats[other] & masks[position]
                seats[other] ^= shared & -shared
                seats[position] |= shared & -shared
                return True
        return False

    for position, need in enumerate(claim.needs):
        for _ in range(need.count):
            if not any(widen(position, tier, set()) for tier in tiers):
                return None
    return seats


def _needs(claim: Claim, suitable: Masks, masks: Masks) -> list[Need]:
    """Needs that draw on the same devices count as one, so that NUMA nodes are sought that hold their sum."""
    counts: dict[tuple[str, int, int], int] = {}
    for need, ever, now in zip(claim.needs, suitable, masks, strict=True):
        counts[need.resource, ever, now] = counts.get((need.resource, ever, now), 0) + need.count
    return [Need(resource, count, UNIT, ever, now) for (resource, ever, now), count in counts.items()]
