"""Devices for a claim, on the fewest NUMA nodes.

A claim for whole, independent devices is a bipartite matching, which is solved here. Any other goes to `claim_search`.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice

from moorage.devices.allocator import closest, is_aligned, span
from moorage.devices.claim_filters import Masks, slots_by_value, suitable_slots
from moorage.devices.claim_search import MAX_STEPS, ClaimSearch
from moorage.devices.layout import Layout, slots_in, union
from moorage.devices.needs import Need
from moorage.model.quantity import UNIT
from moorage.model.topology import Claim

_VALUES_COMPARED = 8


def claim_slots(layout: Layout, usage: int, claim: Claim, preferred: int) -> tuple[Masks, bool] | None:
    """The slots for each request, and whether they span no more NUMA nodes than on an idle machine."""
    suitable = suitable_slots(layout, claim)
    is_matching = not claim.distinct and not any(need.admin for need in claim.needs)
    if is_matching and not union(suitable) & layout.counters.devices:
        return _match(layout, layout.unpack(usage), claim, suitable, preferred)
    found = ClaimSearch(layout, usage, claim).narrowest(preferred)
    if found is None:
        return None
    width = len(span(layout, union(found)))
    return found, width <= 1 or width <= idle_width(layout, claim)


@lru_cache(maxsize=4096)
def idle_width(layout: Layout, claim: Claim) -> int:
    """The number of NUMA nodes that the claim spans on an idle machine."""
    return len(span(layout, union(ClaimSearch(layout, 0, claim).narrowest() or ())))


def _match(
    layout: Layout, in_use: Sequence[int], claim: Claim, suitable: Masks, preferred: int
) -> tuple[Masks, bool] | None:
    free, found = layout.free(in_use), []
    for masks in islice(_candidates_by_value(layout, claim, suitable, free), _VALUES_COMPARED):
        needs = _needs(claim, suitable, masks)
        closest_slots, zones = closest(layout, in_use, needs, preferred)
        # `closest` may have given the same device to two requests, so its choice is only the first tier.
        assigned = _assign(claim, masks, (closest_slots, slots_in(zones), -1)) or []
        slots = union(assigned)
        zones = span(layout, slots)
        aligned = not layout.with_numa or is_aligned(layout, needs, (slots, zones))
        spare = (free & slots_in(zones) & layout.claimable).bit_count()
        found.append((not aligned, (slots & ~preferred).bit_count(), len(zones), spare, slots, assigned))
    best = min(found, default=None)
    return best and (best[-1], not best[0])


def _candidates_by_value(layout: Layout, claim: Claim, suitable: Masks, free: int) -> Iterator[Masks]:
    """For each choice of the matched values with which the claim can be met, the slots that each request may take."""
    values = [slots_by_value(layout, match.attribute) for match in claim.matches]
    stack = [(0, [mask & free for mask in suitable])]
    for _ in range(MAX_STEPS):
        if not stack:
            return
        decided, masks = stack.pop()
        if _assign(claim, masks, (-1,)) is None:
            continue
        if decided == len(values):
            yield masks
            continue
        bound = claim.matches[decided].needs
        for having in reversed(values[decided]):
            stack.append((decided + 1, [mask & having if at in bound else mask for at, mask in enumerate(masks)]))


def _assign(claim: Claim, masks: Masks, tiers: Sequence[int]) -> Masks | None:
    """Slots of its own for each request, from the earliest tiers that have enough."""
    if any(mask.bit_count() < need.count for need, mask in zip(claim.needs, masks, strict=True)):
        return None
    assigned = [0] * len(masks)

    def augment(position: int, within: int, visited: set[int]) -> bool:
        """Give a request one more slot, if necessary from another request that can then find a different one."""
        visited.add(position)
        if spare := masks[position] & within & ~union(assigned):
            assigned[position] |= spare & -spare
            return True
        for other in range(len(assigned)):
            if other not in visited and assigned[other] & masks[position] and augment(other, within, visited):
                shared = assigned[other] & masks[position]
                assigned[other] ^= shared & -shared
                assigned[position] |= shared & -shared
                return True
        return False

    for position, need in enumerate(claim.needs):
        for _ in range(need.count):
            if not any(augment(position, tier, set()) for tier in tiers):
                return None
    return assigned


def _needs(claim: Claim, suitable: Masks, masks: Masks) -> list[Need]:
    """Requests that draw on the same devices are merged, so that the NUMA search looks for their sum."""
    counts: dict[tuple[str, int, int], int] = {}
    for need, ever, now in zip(claim.needs, suitable, masks, strict=True):
        counts[need.resource, ever, now] = counts.get((need.resource, ever, now), 0) + need.count
    return [Need(resource, count, UNIT, ever, now) for (resource, ever, now), count in counts.items() if count]
