"""Why a machine refuses a request: for explanations, and for choosing whom to evict."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice

from moorage.devices.allocator import aligned_targets, idle_width, must_pin
from moorage.devices.kubelet import widths, with_hints
from moorage.devices.layout import Layout, slots_in, slots_of
from moorage.devices.needs import Need, SlotRequest, needs_of
from moorage.devices.search import Search, Target
from moorage.model.quantity import UNIT, VCORE
from moorage.model.reasons import Misalignment
from moorage.model.topology import TopologyPolicy

_SETS_EXAMINED = 64


class Diagnosis:
    def __init__(self, layout: Layout, in_use: Sequence[int], request: SlotRequest, policy: TopologyPolicy) -> None:
        self._layout, self._booked = layout, in_use
        self._needs = needs_of(layout, in_use, request)
        if policy == "none":
            self._needs = [need for need in self._needs if need.resource != VCORE or must_pin(request, need)]
        # What must lie together, and on how many NUMA nodes.
        self._together: list[Need] = []
        self._targets: list[Target] = []
        self._width = 1
        if policy in ("restricted", "single-numa-node"):
            self._together = with_hints(layout, self._needs)
            self._targets = [(need.free, need.count) for need in self._together]
            if policy == "restricted":
                self._width = min(widths(layout, self._together) - {0}, default=len(layout.useful_zones))
        elif request.aligned:
            self._together = with_hints(layout, self._needs)
            self._targets = aligned_targets(layout, self._together)
            self._width = idle_width(layout, self._together)

    def short_types(self) -> frozenset[str]:
        """The resource types with too few free slots, on the machine or on a NUMA set that could hold the task."""
        short = {need.resource for need in self._needs if not need.met}
        idle = [(need.suitable, count) for need, (_, count) in zip(self._together, self._targets, strict=True)]
        for zones in islice(Search(self._layout.useful_zones, idle).covers(self._width), _SETS_EXAMINED):
            reach = slots_in(zones)
            for need, (slots, count) in zip(self._together, self._targets, strict=True):
                if (slots & reach).bit_count() < count:
                    short.add(need.resource)
        return frozenset(short or (need.resource for need in self._needs))

    def misalignment(self) -> Misalignment | None:
        unmet = [need for need in self._needs if not need.met]
        if unmet:
            return self._scattered_share(unmet[0]) if len(unmet) == 1 else None
        # Report a type that is itself fragmented before one that is only on other NUMA nodes than the rest.
        for alone in (True, False):
            for position, need in enumerate(self._together):
                others = [] if alone else self._targets[:position] + self._targets[position + 1 :]
                most = self._most_beside(need, others)
                if most < self._targets[position][1]:
                    return self._misaligned(need, most)
        # Each type would fit, and so would all together: the kubelet's widths differ, or its containers collide.
        return None

    def _most_beside(self, need: Need, others: list[Target]) -> int:
        def impossible(count: int) -> bool:
            search = Search(self._layout.useful_zones, [*others, (need.free, count)])
            return next(search.covers(self._width), None) is None

        return bisect_left(range(1, need.count + 1), True, key=impossible)

    def _misaligned(self, need: Need, most: int) -> Misalignment:
        amounts = need.resource, need.count * need.each, self._free(need), most * need.each
        if self._width > 1:
            return Misalignment(*amounts, "NUMA set")
        zones = self._layout.useful_zones
        return Misalignment(*amounts, "socket" if len({zone.socket for zone in zones}) == len(zones) else "NUMA node")

    def _scattered_share(self, need: Need) -> Misalignment | None:
        """Enough is free in sum, but in parts of devices."""
        asked, free = need.count * need.each, self._free(need)
        if free < asked:
            return None
        if need.count > 1:
            return Misalignment(need.resource, asked, free, need.free.bit_count() * UNIT, "device")
        most = max(UNIT - self._booked[slot] for slot in slots_of(need.suitable))
        return Misalignment(need.resource, asked, free, most, "device")

    def _free(self, need: Need) -> int:
        return sum(max(0, UNIT - self._booked[slot]) for slot in slots_of(need.suitable))
