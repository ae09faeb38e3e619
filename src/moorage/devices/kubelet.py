"""What a kubelet's topology manager will do with a pod.

The kubelet lists every set of NUMA nodes for every resource and merges all combinations. The outcome has a short form:
a merge is *preferred* exactly when each resource with an opinion has the same *width*, the fewest NUMA nodes that
could ever hold its request, and some set of that size has enough free of each. The lowest such set wins.
"""

from collections.abc import Sequence

from moorage.devices.allocator import Choice, span, width
from moorage.devices.layout import Layout, Zone, slots_in, slots_of
from moorage.devices.needs import Need, SlotRequest, needs_of, targets_now
from moorage.devices.picking import pick
from moorage.devices.search import QUICK, Search, Target, Zones
from moorage.model.topology import TopologyPolicy, TopologyScope


def predict(
    layout: Layout, in_use: Sequence[int], request: SlotRequest, policy: TopologyPolicy, scope: TopologyScope
) -> Choice | None:
    """What the pod will get, or None if it will be refused."""
    zones = sorted(layout.zones, key=lambda zone: zone.id not in request.numa) if request.numa else layout.zones
    # Named nodes come first among the admissible sets, and `best-effort` admits any.
    follows_names = policy == "best-effort" and not request.aligned
    named = slots_in(zone for zone in zones if zone.id in request.numa) if follows_names else 0
    if scope == "pod" or len(request.containers) < 2:
        return _admit(layout, in_use, needs_of(layout, in_use, request), zones, policy, named)

    in_use = list(in_use)
    held = inherited = 0
    for amounts, init in request.containers:
        needs = needs_of(layout, in_use, request, amounts)
        choice = _admit(layout, in_use, needs, zones, policy, named, inherited)
        if choice is None:
            return None
        held |= choice[0]
        if init:
            inherited |= choice[0]
            continue
        inherited &= ~choice[0]
        for need in needs:
            for slot in slots_of(choice[0] & need.suitable):
                in_use[slot] += need.each
    return held, span(layout, held)


def with_hints(layout: Layout, needs: Sequence[Need]) -> list[Need]:
    """A resource has no opinion if none of its devices says where it is."""
    return [need for need in needs if layout.pools[need.resource] & layout.with_numa]


def widths(layout: Layout, needs: Sequence[Need]) -> set[int]:
    """Busy, failed and reserved slots count too. 0 stands for a request that no set of NUMA nodes holds."""
    return {width(layout, ((layout.pools[need.resource], need.count),)) for need in needs}


def _admit(
    layout: Layout,
    in_use: Sequence[int],
    needs: list[Need],
    zones: Sequence[Zone],
    policy: TopologyPolicy,
    named: int,
    inherited: int = 0,
) -> Choice | None:
    """One merge of hints, and the allocation that follows it."""
    if not all(need.met for need in needs):
        return None
    hinted = with_hints(layout, needs)
    # A hint must reach all that the init containers left behind.
    kept: list[Target] = [(slots := need.free & inherited & layout.with_numa, slots.bit_count()) for need in hinted]
    affinity: Zones | None = ()
    if hinted:
        size, *others = widths(layout, hinted)
        affinity = None
        if size and not others and (size == 1 or policy != "single-numa-node"):
            affinity = next(Search(zones, [(need.free, need.count) for need in hinted] + kept).covers(size), None)
    if affinity is not None and not named:
        slots = pick(layout, in_use, needs, affinity, inherited)
        return slots, span(layout, slots) if inherited else affinity
    if policy != "best-effort":
        return None
    if affinity is None:
        # Kubelet versions differ in which unpreferred set they take, and all admit the pod. Assume the narrowest.
        search = Search(zones, targets_now(layout, hinted) + kept, QUICK)
        narrowest = search.narrowest() or ()
        affinity = next(search.covers(len(narrowest)), narrowest)
    slots = pick(layout, in_use, needs, affinity, inherited or named)
    return slots, span(layout, slots)
