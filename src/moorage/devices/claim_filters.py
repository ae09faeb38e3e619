"""Which of a machine's devices a claim's requests and attribute rules accept, whatever is in use."""

from functools import lru_cache

from moorage.devices.layout import Layout, slots_of, union
from moorage.model.topology import Claim, ClaimRequest

Masks = list[int]
"""A set of slots for each request of a claim."""


@lru_cache(maxsize=4096)
def suitable_slots(layout: Layout, claim: Claim) -> Masks:
    masks = []
    for need in claim.needs:
        slots = [
            slot
            for slot in slots_of(layout.claimable)
            if need.trait is None or need.trait in layout.devices[slot].traits
        ]
        if need.every and len(slots) != sum(n.count for n in claim.needs if n.every and n.trait == need.trait):
            slots = []
        masks.append(union([1 << slot for slot in slots if _suits(layout, slot, need)]))
    return masks


def _suits(layout: Layout, slot: int, need: ClaimRequest) -> bool:
    device = layout.devices[slot]
    if device.resource != need.resource or not device.healthy:
        return False
    if need.capacity is not None:
        return layout.counters.can_share(slot, need)
    return need.admin or device.part == need.part


@lru_cache(maxsize=4096)
def slots_by_value(layout: Layout, attribute: str | None) -> list[int]:
    """The devices that have each value of the attribute. Without an attribute, each device is a value of its own."""
    if attribute is None:
        return [1 << slot for slot in slots_of(layout.claimable)]
    slots: dict[str, int] = {}
    for slot, device in enumerate(layout.devices):
        for name, value in device.attributes:
            if name == attribute:
                slots[value] = slots.get(value, 0) | 1 << slot
    return list(slots.values())
