"""Why a machine refuses a claim although enough of its resource type is free in sum."""

from functools import lru_cache

from msgspec.structs import replace

from moorage.devices.allocator import span
from moorage.devices.claim_search import ClaimSearch
from moorage.devices.claims import claim_slots, idle_width
from moorage.devices.layout import Layout, slots_of, union
from moorage.model.reasons import Misalignment
from moorage.model.topology import Claim, ClaimRequest


@lru_cache(maxsize=4096)
def claim_misalignment(layout: Layout, usage: int, claim: Claim) -> Misalignment | None:
    """In terms of the claim's first request. None if the cause is neither NUMA alignment nor fragmentation."""
    need = claim.needs[0]
    if need.admin or need.resource not in layout.units:
        return None
    shares, in_use = layout.counters.shares(usage), layout.unpack(usage)
    slots = list(slots_of(layout.units[need.resource]))
    used = sum(shares.get(slot, 0) + layout.devices[slot].part * bool(in_use[slot]) for slot in slots)
    asked, free = need.count * need.part, layout.capacity[need.resource] - used
    if claim_slots(layout, usage, claim, 0):
        width = idle_width(layout, claim)
        most = _most_within(layout, usage, claim, width) * need.part
        return Misalignment(need.resource, asked, free, most, "NUMA node" if width == 1 else "NUMA set")
    if len(claim.needs) > 1 or need.count > 1:
        return None
    parts = sorted({layout.devices[slot].part for slot in slots})
    any_size = Claim(tuple(ClaimRequest(need.resource, part=part) for part in parts))
    room = [layout.devices[slot].part for slot in slots_of(union(ClaimSearch(layout, usage, any_size).candidates))]
    room += [layout.devices[slot].part - shares[slot] for slot in slots if slot in shares]
    most = max([0, *room])
    return Misalignment(need.resource, asked, free, most, "device") if 0 < most < asked <= free else None


def _most_within(layout: Layout, usage: int, claim: Claim, width: int) -> int:
    """How many devices the first request could get, together with the other requests, on `width` NUMA nodes."""
    first, *others = claim.needs
    for count in range(first.count - 1, 0, -1):
        found = ClaimSearch(layout, usage, replace(claim, needs=(replace(first, count=count), *others))).narrowest()
        if found and len(span(layout, union(found))) <= width:
            return count
    return 0
