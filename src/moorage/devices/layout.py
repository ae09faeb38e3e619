"""One machine's hardware, checked and numbered for fast choice.

Every device and every CPU is a *slot*, devices first. A set of slots is the bits of an integer, so that "how many
free GPUs do these NUMA nodes contain" is one `&` and one `bit_count`, and a device on two of them counts once.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import chain, compress, count, islice
from operator import or_

from msgspec import Struct

from moorage.devices.counters import Counters
from moorage.devices.links import closeness_table
from moorage.model.errors import MoorageError
from moorage.model.quantity import MEMORY, UNIT, VCORE, resource_name
from moorage.model.resources import Resources
from moorage.model.topology import Device, NumaNode

MAX_NUMA_NODES = 1024
MAX_CPUS = 16_384
MAX_DEVICES = 4096

_SLOT_BITS = 32  # Enough for four million whole grants on one slot.
_LOCAL, _REMOTE = 10, 20  # The distances that ACPI assumes where firmware gives none.


class TopologyError(MoorageError):
    """A machine's description contradicts itself, or cannot be read."""


class Zone(Struct, frozen=True, eq=False):
    """A NUMA node, with the slots that are local to it."""

    id: int
    socket: int
    slots: int
    cores: tuple[int, ...]
    distance: dict[int, int]

    def distance_to(self, other: "Zone") -> int:
        return self.distance.get(other.id, _LOCAL if other is self else _REMOTE)


def slots_of(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def slots_in(zones: Iterable[Zone]) -> int:
    return union([zone.slots for zone in zones])


def load_of(mask: int, thousandths: int) -> int:
    """The usage that allocates this amount on each of these slots."""
    return sum([thousandths << slot * _SLOT_BITS for slot in slots_of(mask)])


def _reject_duplicates(values: Iterable[object], what: str) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise TopologyError(f"{what} {value} is listed {times} times")


def cpu_count(node: NumaNode) -> int:
    return sum(map(len, node.cores)) or node.cpus


def _check_numa(numa: Sequence[NumaNode]) -> None:
    _reject_duplicates((node.id for node in numa), "NUMA node")
    _reject_duplicates((cpu for node in numa for core in node.cores for cpu in core), "CPU")
    for node in numa:
        cpus = cpu_count(node)
        if node.cpus not in (0, cpus):
            raise TopologyError(f"NUMA node {node.id} has {node.cpus} CPUs, but its cores list {cpus}")
        if node.reserved > cpus:
            raise TopologyError(f"NUMA node {node.id} reserves {node.reserved} of its {cpus} CPUs")
        if len(node.distances) not in (0, len(numa)):
            raise TopologyError(f"NUMA node {node.id} has {len(node.distances)} distances for {len(numa)} nodes")


def _check_devices(devices: Sequence[Device], numa_ids: set[int]) -> None:
    _reject_duplicates((device.id for device in devices), "device")
    ids = {device.id for device in devices}
    stated: dict[frozenset[str], int] = {}
    totals: dict[tuple[str, str], int] = {}
    for device in devices:
        if resource_name(device.resource) in (VCORE, MEMORY):
            raise TopologyError(f"device {device.id} cannot be a unit of {device.resource}")
        if missing := set(device.numa) - numa_ids:
            raise TopologyError(f"device {device.id} is on NUMA node {min(missing)}, which the machine does not have")
        if not device.claimable and (device.part != UNIT or device.counters or device.capacity is not None):
            raise TopologyError(f"device {device.id} is a partition or is shared, so it must be claimable")
        _reject_duplicates((name for name, _ in device.capacity or ()), f"device {device.id}: capacity")
        _reject_duplicates((f"{use.counter_set}/{use.name}" for use in device.counters), f"device {device.id}: counter")
        for use in device.counters:
            if totals.setdefault((use.counter_set, use.name), use.total) != use.total:
                raise TopologyError(f"device {device.id} gives another total for {use.counter_set}/{use.name}")
        for peer, links in device.links:
            if peer == device.id or peer not in ids:
                raise TopologyError(f"device {device.id} has a link to {peer}, which is no other device of the machine")
            if stated.setdefault(frozenset((device.id, peer)), links) != links:
                raise TopologyError(f"device {device.id} and {peer} disagree on the number of links between them")


def check(numa: Sequence[NumaNode], devices: Sequence[Device]) -> None:
    """Raise TopologyError if the description contradicts itself or is too large."""
    sizes = (
        (len(numa), MAX_NUMA_NODES, "NUMA nodes"),
        (sum(map(cpu_count, numa)), MAX_CPUS, "CPUs"),
        (len(devices), MAX_DEVICES, "devices"),
    )
    for size, limit, what in sizes:
        if size > limit:
            raise TopologyError(f"a machine may have at most {limit:,} {what}, not {size:,}")
    _check_numa(numa)
    _check_devices(devices, {node.id for node in numa})


def _physical_devices(devices: Sequence[Device]) -> Resources:
    """Partitions overlap, so their counter sets are counted instead. A remainder is rounded up to a whole device."""
    amounts: Counter[str] = Counter()
    for device in devices:
        amounts[device.resource] += 0 if device.counters else device.part
    for resource, _ in {(device.resource, use.counter_set) for device in devices for use in device.counters}:
        amounts[resource] += UNIT
    return Resources({resource: -(-amount // UNIT) * UNIT for resource, amount in amounts.items()})


class Layout:
    def __init__(self, numa: Sequence[NumaNode], devices: Sequence[Device]) -> None:
        numa = numa or [NumaNode(id) for id in {id for device in devices for id in device.numa}]
        check(numa, devices)
        # Slots are sorted, so the order in which a machine lists its parts never shows in a choice.
        self.numa = sorted(numa, key=lambda node: node.id)
        self.devices = sorted(devices, key=lambda device: (device.resource, device.address, len(device.id), device.id))
        self.device_slots = {device.id: slot for slot, device in enumerate(self.devices)}
        self.all_devices = (1 << len(devices)) - 1
        self.cpu_slots: dict[int, int] = {}
        self.pools: dict[str, int] = {}
        """Every slot of each resource type, whether or not it can be used. Claimable ones are left out."""
        self.units: dict[str, int] = {}
        """Every device of each resource type."""
        self.claimable = 0
        self.usable = 0

        reach = dict.fromkeys((node.id for node in self.numa), 0)
        for slot, device in enumerate(self.devices):
            self.units[device.resource] = self.units.get(device.resource, 0) | 1 << slot
            self.pools[device.resource] = self.pools.get(device.resource, 0) | (not device.claimable) << slot
            self.claimable |= device.claimable << slot
            self.usable |= device.healthy << slot
            for id in device.numa:
                reach[id] |= 1 << slot
        named = {cpu for node in numa for core in node.cores for cpu in core}
        spare_ids = (cpu for cpu in count() if cpu not in named)
        self.zones = [self._add_zone(node, reach[node.id], spare_ids) for node in self.numa]
        self.with_numa = slots_in(self.zones)
        self.cpu_ids = {slot: cpu for cpu, slot in self.cpu_slots.items()}
        self._bits = [1 << slot for slot in range(len(devices) + len(self.cpu_slots))]
        self._packing = struct.Struct(f"<{len(self._bits)}I")
        self._slot_fields = (1 << len(self._bits) * _SLOT_BITS) - 1
        self.counters = Counters(self.devices, len(self._bits) * _SLOT_BITS)
        self.capacity = _physical_devices(self.devices)

    def _add_zone(self, node: NumaNode, devices: int, spare_ids: Iterator[int]) -> Zone:
        cores = sorted(filter(None, node.cores)) or [(cpu,) for cpu in islice(spare_ids, node.cpus)]
        for position, cpu in enumerate(chain(*cores)):
            slot = self.cpu_slots[cpu] = len(self.devices) + len(self.cpu_slots)
            self.pools[VCORE] = self.pools.get(VCORE, 0) | 1 << slot
            self.usable |= (position >= node.reserved) << slot
        masks = tuple(union(1 << self.cpu_slots[cpu] for cpu in core) for core in cores)
        socket = -1 - node.id if node.socket is None else node.socket
        distance = {other.id: far for other, far in zip(self.numa, node.distances, strict=False)}
        return Zone(node.id, socket, devices | union(masks), masks, distance)

    @cached_property
    def useful_zones(self) -> list[Zone]:
        """All zones but those whose slots another zone has too, as the NUMA nodes of GPU memory do."""
        zones: list[Zone] = []
        for zone in sorted(self.zones, key=lambda zone: -zone.slots.bit_count()):
            if zone.slots and all(zone.slots & ~other.slots for other in zones):
                zones.append(zone)
        return sorted(zones, key=lambda zone: zone.id)

    @cached_property
    def spanning(self) -> int:
        """The devices on more than one NUMA node."""
        return union(1 << slot for slot, device in enumerate(self.devices) if len(set(device.numa)) > 1)

    @cached_property
    def closeness(self) -> list[list[int]]:
        """By device slot; empty if the machine describes no links."""
        return closeness_table(self.devices)

    def unpack(self, usage: int) -> tuple[int, ...]:
        """Thousandths in use, by slot. The shares of claims are kept by `counters` instead."""
        return self._packing.unpack((usage & self._slot_fields).to_bytes(self._packing.size, "little"))

    def claimed_part(self, usage: int) -> int:
        """What the usage has of claimable devices."""
        return usage & (~self._slot_fields | load_of(self.claimable, (1 << _SLOT_BITS) - 1))

    def active(self, usage: int) -> int:
        """The slots that are allocated, or of which a share is."""
        return sum(compress(self._bits, self.unpack(usage))) | union([1 << s for s in self.counters.shares(usage)])

    def free(self, in_use: Sequence[int]) -> int:
        """The usable slots on which nothing is allocated."""
        return self.usable & ~sum(compress(self._bits, in_use))
