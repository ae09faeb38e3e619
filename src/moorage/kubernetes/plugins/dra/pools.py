"""Reads the ResourceSlices of one pool into devices, and finds what makes a pool unusable."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

from msgspec import Struct

from moorage.kubernetes.api.objects import Node
from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.plugins.dra.capacity import SharedCapacity, amount_of
from moorage.kubernetes.plugins.dra.devices import PoolDevice
from moorage.kubernetes.plugins.dra.objects import CounterSet, ResourceSlice, SliceSpec, device_id
from moorage.model.errors import quoted
from moorage.model.quantity import MEMORY, UNIT
from moorage.model.topology import CounterUse

NVIDIA = "gpu.nvidia.com"

_Totals = dict[str, int]
"""Of each counter of one set."""


class Pool(Struct):
    """The newest generation of a pool."""

    name: str
    slices: list[ResourceSlice]
    devices: list[PoolDevice]
    is_complete: bool
    error: str | None = None
    """What is malformed."""

    @property
    def node_names(self) -> set[str]:
        return {device.nodes.node_name for device in self.devices} - {""}

    @property
    def has_network_devices(self) -> bool:
        """Whether it has devices that are not tied to one node."""
        return not all(device.nodes.node_name for device in self.devices)

    @property
    def unusable(self) -> str | None:
        """Why none of the pool's devices may be allocated. The use of counters is unknown while a slice is missing."""
        if self.error:
            return f"pool {self.name} is malformed: {self.error}"
        if not self.is_complete and any(device.listed.consumes_counters for device in self.devices):
            return f"pool {self.name} is incomplete"
        return None

    def devices_for(self, name: str, node: Node | None) -> tuple[list[PoolDevice], list[PoolDevice]]:
        """The devices that a node can use, and those of other nodes that consume the same counters."""
        own, others = list[PoolDevice](), list[PoolDevice]()
        for device in self.devices:
            (own if device.is_reachable_from(name, node) else others).append(device)
        sets = {use.counter_set for device in own for use in device.counters} if others else set()
        return own, [device for device in others if any(use.counter_set in sets for use in device.counters)]


def read_pool(slices: Sequence[ResourceSlice]) -> Pool:
    newest = max(each.spec.pool.generation for each in slices)
    current = sorted((each for each in slices if each.spec.pool.generation == newest), key=lambda each: each.key)
    by_slice = [[PoolDevice.of(each.spec, listed) for listed in each.spec.listed] for each in current]
    devices = sorted((device for listed in by_slice for device in listed), key=lambda device: device.address)
    pool = Pool("/".join(slices[0].pool), current, devices, len(current) == current[0].spec.pool.resource_slice_count)
    try:
        _reject_duplicates([device.listed.name for device in devices], "device")
        if not pool.unusable:
            _read_counters([each.spec for each in current], by_slice)
            for device in devices:
                _read_capacity(device)
    except ValueError as error:
        pool.error = str(error)
    return pool


def _reject_duplicates(names: Collection[str], what: str) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"it lists the {what} {quoted(Counter(names).most_common(1)[0][0])} twice")


def _read_counters(specs: Sequence[SliceSpec], by_slice: Sequence[Sequence[PoolDevice]]) -> None:
    """In 1.34 a counter set belongs to the slice of its devices. From 1.35 it has a slice without devices."""
    pool_wide = [each for spec in specs if not spec.listed for each in spec.shared_counters]
    _reject_duplicates([each.name for each in pool_wide], "counter set")
    nodes = {device.nodes.node_name for devices in by_slice for device in devices}
    only_node = min(nodes) if len(nodes) == 1 else ""
    totals: dict[str, _Totals] = {}

    def add(counter_set: CounterSet) -> str:
        id = device_id((specs[0].driver, specs[0].pool.name, counter_set.name), only_node)
        id = f"{id}#{len(totals)}" if id in totals else id
        totals[id] = {name: amount_of(counter.value) for name, counter in counter_set.counters.items()}
        return id

    common = {each.name: add(each) for each in pool_wide}
    for spec, devices in zip(specs, by_slice, strict=True):
        _reject_duplicates([each.name for each in spec.shared_counters], "counter set")
        ids = common | {each.name: add(each) for each in spec.shared_counters if devices}
        for device in devices:
            device.counters = _counter_uses(device, ids, totals)
    _set_parts([device for devices in by_slice for device in devices if device.counters], totals)


def _counter_uses(device: PoolDevice, ids: Mapping[str, str], totals: Mapping[str, _Totals]) -> tuple[CounterUse, ...]:
    uses, consumer = [], f"device {quoted(device.listed.name)}"
    _reject_duplicates([each.counter_set for each in device.listed.consumes_counters], f"use by {consumer} of")
    for consumption in device.listed.consumes_counters:
        set_name = quoted(consumption.counter_set)
        id = ids.get(consumption.counter_set)
        if id is None:
            raise ValueError(f"{consumer} consumes from the counter set {set_name}, which the pool does not have")
        for name, counter in consumption.counters.items():
            if name not in totals[id]:
                raise ValueError(f"{consumer} consumes the counter {quoted(name)}, which set {set_name} does not have")
            if amount := amount_of(counter.value):
                uses.append(CounterUse(id, name, amount, totals[id][name]))
    return tuple(uses)


def _set_parts(partitions: Sequence[PoolDevice], totals: Mapping[str, _Totals]) -> None:
    """A partition is its fraction of the set's `memory`, or its mean fraction of all counters unless all use memory.

    Either is linear, so partitions that fit a set together never add up to more than one device.
    """
    without_memory: set[str] = set()
    for device in partitions:
        with_memory = {use.counter_set for use in device.counters if use.name == MEMORY}
        without_memory |= {use.counter_set for use in device.counters} - with_memory
    for device in partitions:
        part = Fraction()
        for use in (use for use in device.counters if use.total):
            if use.counter_set in without_memory:
                sized = sum(map(bool, totals[use.counter_set].values()))
                part += Fraction(min(use.amount, use.total), use.total * sized)
            elif use.name == MEMORY:
                part += Fraction(min(use.amount, use.total), use.total)
        device.part = max(1, int(part * UNIT))


def _read_capacity(device: PoolDevice) -> None:
    for text in device.capacity.values():
        quantity_value(text)
    if device.listed.allow_multiple_allocations:
        device.shared = {name: SharedCapacity.read(each) for name, each in sorted(device.listed.capacity.items())}
    if device.driver == NVIDIA and not device.counters:
        device.part = _static_mig_part(device)


def _static_mig_part(device: PoolDevice) -> int:
    """NVIDIA lists existing MIG instances without counters. A profile such as `3g.40gb` names its compute slices."""
    profile = re.match(r"([1-7])g\.", device.text(f"{NVIDIA}/profile"))
    slices = 4 if "A30" in device.text(f"{NVIDIA}/productName").split() else 7
    return min(UNIT, int(profile[1]) * UNIT // slices) if profile else UNIT
