"""One device of a pool, and its description for the engine."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct

from moorage.kubernetes.api.objects import Node
from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.plugins.dra.capacity import SharedCapacity
from moorage.kubernetes.plugins.dra.objects import (
    Address,
    DeviceTaint,
    ListedDevice,
    NodeSelection,
    SliceSpec,
    device_id,
    qualified,
)
from moorage.model.constraints import selects_node
from moorage.model.quantity import UNIT
from moorage.model.topology import CounterUse, Device

STANDARD = "resource.kubernetes.io/"
_NUMA_NAMES = ("numaNode", "numaNodeID", "numa")
_LARGEST_NUMA_ID = 1023


class PoolDevice(Struct, gc=False):
    driver: str
    pool: str
    listed: ListedDevice
    nodes: NodeSelection
    attributes: dict[str, tuple[str, Any]]
    """The type and value of each, by its qualified name."""
    capacity: dict[str, str]
    """By qualified name."""
    resource: str = ""
    """The resource type that it is charged as."""
    part: int = UNIT
    """The thousandths of a physical device that it is."""
    counters: tuple[CounterUse, ...] = ()
    shared: dict[str, SharedCapacity] | None = None
    """The capacities of a device that allows several allocations."""
    taints: tuple[DeviceTaint, ...] = ()
    """Those that prevent an allocation, from its slice and from DeviceTaintRules."""

    @classmethod
    def of(cls, spec: SliceSpec, listed: ListedDevice) -> "PoolDevice":
        driver = spec.driver
        attributes = {qualified(name, driver): typed for name, of in listed.attributes.items() for typed in of.items()}
        capacity = {qualified(name, driver): size.value for name, size in listed.capacity.items()}
        nodes = listed if spec.per_device_node_selection else spec
        return cls(driver, spec.pool.name, listed, nodes, attributes, capacity)

    @property
    def address(self) -> Address:
        return self.driver, self.pool, self.listed.name

    @property
    def unsupported(self) -> str | None:
        """The field that a scheduler must understand in order to allocate the device, and that Moorage does not."""
        listed = self.listed
        if listed.node_allocatable_resource_mappings or listed.node_allocatable_resources:
            return "nodeAllocatableResources"
        return "compatibilityGroups" if any(each.compatibility_groups for each in listed.consumes_counters) else None

    def is_reachable_from(self, name: str, node: Node | None) -> bool:
        nodes = self.nodes
        if nodes.node_name or node is None:
            return nodes.node_name == name
        if nodes.node_selector:
            return selects_node(nodes.node_selector.choice(), name, node.metadata.labels)
        return nodes.all_nodes

    def values(self, attribute: str) -> list[tuple[str, Any]]:
        """A list counts as each of its elements."""
        kind, value = self.attributes.get(attribute, ("", []))
        return [(kind.removesuffix("s"), each) for each in value] if isinstance(value, list) else [(kind, value)]

    def text(self, attribute: str) -> str:
        return next((value for kind, value in self.values(attribute) if kind == "string"), "")


def engine_devices(
    node: str, devices: Sequence[PoolDevice], traits: Mapping[Address, list[str]], compared: Collection[str]
) -> tuple[Device, ...]:
    """A device that names no NUMA node is on that of any other below the same PCIe root.

    A tainted device is unhealthy unless some request tolerates it, which it then has a trait for.
    """
    numa_nodes = [_numa_of(device) for device in devices]
    roots = [device.text(STANDARD + "pcieRoot") for device in devices]
    by_root = {
        root: numa
        for device, numa in zip(devices, numa_nodes, strict=True)
        for _, root in device.values(STANDARD + "pcieRoot")
        if numa
    }
    return tuple(
        Device(
            id=device_id(device.address, node),
            resource=device.resource,
            numa=numa or by_root.get(root, ()),
            healthy=not device.taints or device.address in traits,
            memory=max(0, min(int(quantity_value(device.capacity.get(f"{device.driver}/memory", "0"))), 2**62)),
            model=device.text(f"{device.driver}/productName"),
            address=device.text(STANDARD + "pciBusID"),
            pcie=(root,) if root else (),
            claimable=True,
            traits=tuple(sorted(traits.get(device.address, ()))),
            attributes=tuple(
                (name, f"{kind} {value}")
                for name in sorted(device.attributes.keys() & compared)
                for kind, value in device.values(name)
            ),
            part=device.part,
            counters=device.counters,
            capacity=None if device.shared is None else tuple((n, each.total) for n, each in device.shared.items()),
        )
        for device, numa, root in zip(devices, numa_nodes, roots, strict=True)
    )


def _numa_of(device: PoolDevice) -> tuple[int, ...]:
    """The standard name goes before a vendor's. A list starts with the closest node, and -1 means unknown."""
    vendors = (name for name in device.attributes if name.partition("/")[2] in _NUMA_NAMES)
    for name in (STANDARD + "numaNode", *vendors):
        for kind, value in device.values(name)[:1]:
            if kind == "int" and 0 <= value <= _LARGEST_NUMA_ID:
                return (value,)
    return ()
