"""Scores the interconnect between two devices of one machine."""

from collections.abc import Sequence
from itertools import combinations, takewhile

from moorage.model.topology import Device

# One NVLink outweighs any PCIe path, and among PCIe paths each shared bridge counts.
_NVLINK = 100
_SAME_NUMA_NODE = 10
_SHARED_BRIDGE = 10
_BRIDGES_THAT_COUNT = 8
# The table grows with the square. Larger sets are virtual functions or time slices, which have no links to tell apart.
_MOST_DEVICES = 256


def nvlinks(one: Device, other: Device) -> int:
    """Direct links, plus those that both have into the switch fabric."""
    direct = dict(one.links).get(other.id) or dict(other.links).get(one.id, 0)
    return direct + min(one.switch_links, other.switch_links)


def shared_bridges(one: Device, other: Device) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one.pcie, other.pcie, strict=False))))


def closeness(one: Device, other: Device) -> int:
    return (
        _NVLINK * nvlinks(one, other)
        + _SHARED_BRIDGE * min(shared_bridges(one, other), _BRIDGES_THAT_COUNT)
        + _SAME_NUMA_NODE * (not set(one.numa).isdisjoint(other.numa))
    )


def closeness_table(devices: Sequence[Device]) -> list[list[int]]:
    wired = [
        (slot, device) for slot, device in enumerate(devices) if device.pcie or device.links or device.switch_links
    ]
    if not wired:
        return []
    peers = {peer for _, device in wired for peer, _ in device.links}
    wired += [(slot, device) for slot, device in enumerate(devices) if device.id in peers]
    nothing = [0] * len(devices)
    table = [nothing] * len(devices)
    fastest = sorted(dict(wired).items(), key=lambda item: not (item[1].links or item[1].switch_links))[:_MOST_DEVICES]
    for slot, _ in fastest:
        table[slot] = nothing.copy()
    for (slot, device), (other_slot, other) in combinations(fastest, 2):
        table[slot][other_slot] = table[other_slot][slot] = closeness(device, other)
    return table
