"""Which NUMA nodes devices are on, from a report that counts a device once in each of its NUMA nodes."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import combinations

MAX_NUMA_NODES = 64
"""A kubelet's topology manager handles no more."""

Location = tuple[int, ...]


def locate_devices(counts: Mapping[int, int], surplus: int, distance: Callable[[int, int], int]) -> list[Location]:
    """The NUMA nodes of each device. The counts add up to `surplus` more than there are devices.

    With two NUMA nodes there is only one answer. With more, a device is taken to join the closest ones.
    """
    devices = +Counter[Location]({(numa,): count for numa, count in counts.items()})

    def cost(pair: tuple[Location, Location]) -> tuple[int, int, list[int]]:
        both = sorted(pair[0] + pair[1])
        return max(distance(one, other) for one in pair[0] for other in pair[1]), len(both), both

    while surplus > 0 and len(counts) <= MAX_NUMA_NODES:
        pairs = [(one, other) for one, other in combinations(devices, 2) if set(one).isdisjoint(other)]
        if not pairs:
            break
        one, other = min(pairs, key=cost)
        joined = min(surplus, devices[one], devices[other])
        devices += Counter({tuple(sorted(one + other)): joined, one: -joined, other: -joined})
        surplus -= joined
    return sorted(devices.elements())
