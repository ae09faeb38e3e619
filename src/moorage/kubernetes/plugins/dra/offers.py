"""The devices that ResourceSlices offer on one node, and where in the machine they are."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.plugins.dra.objects import Address, ListedDevice, ResourceSlice, device_id, resource_of
from moorage.model.topology import Device

STANDARD = "resource.kubernetes.io/"
_NUMA_NAMES = ("numaNode", "numaNodeID", "numa")
_LARGEST_NUMA_ID = 1023


class Offer(Struct, gc=False):
    driver: str
    pool: str
    listed: ListedDevice
    attributes: dict[str, tuple[str, Any]]
    """The type and value of each, by its name with the domain."""
    capacity: dict[str, str]
    lacking: str | None
    """The feature that we would need in order to give it out."""

    @property
    def address(self) -> Address:
        return self.driver, self.pool, self.listed.name

    def values(self, attribute: str) -> list[tuple[str, Any]]:
        """A list counts as each of its elements."""
        kind, value = self.attributes.get(attribute, ("", []))
        return [(kind.removesuffix("s"), each) for each in value] if isinstance(value, list) else [(kind, value)]

    def text(self, attribute: str) -> str:
        return next((value for kind, value in self.values(attribute) if kind == "string"), "")


class Stock(Struct):
    """One node's offers."""

    offers: list[Offer] = []
    unsettled: str | None = None
    """A pool of which the node may have more devices than these."""


def stock_of(node: str, pools: Iterable[Sequence[ResourceSlice]]) -> Stock:
    """Only a pool's newest generation counts. The node "" has the devices that are not tied to one."""
    stock = Stock()
    for slices in pools:
        newest = max(each.spec.pool.generation for each in slices)
        specs = [each.spec for each in slices if each.spec.pool.generation == newest]
        names = Counter(device.name for spec in specs for device in spec.listed)
        is_valid = len(names) == names.total()
        if not is_valid or len(specs) != specs[0].pool.resource_slice_count:
            stock.unsettled = "/".join(slices[0].pool)
        for spec in specs if is_valid else ():
            if spec.node_name == node:
                stock.offers += [_offer(spec.driver, spec.pool.name, device, node) for device in spec.listed]
    stock.offers.sort(key=lambda offer: offer.address)
    return stock


def _offer(driver: str, pool: str, device: ListedDevice, node: str) -> Offer:
    def qualified(name: str) -> str:
        return name if "/" in name else f"{driver}/{name}"

    attributes = {qualified(name): typed for name, value in device.attributes.items() for typed in value.items()}
    capacity = {qualified(name): size.value for name, size in device.capacity.items()}
    features = {
        "devices that are not tied to one node": not node,
        "partitionable devices (consumesCounters)": device.consumes_counters,
        "binding conditions": device.binding_conditions,
        "consumable capacity (allowMultipleAllocations)": device.allow_multiple_allocations,
    }
    return Offer(driver, pool, device, attributes, capacity, next((name for name in features if features[name]), None))


def devices_of(
    node: str, offers: Sequence[Offer], traits: Mapping[Address, list[str]], compared: Collection[str]
) -> tuple[Device, ...]:
    """For the engine. A device that names no NUMA node is on that of any other below the same PCIe root."""
    homes = [_numa_of(offer) for offer in offers]
    roots = [offer.text(STANDARD + "pcieRoot") for offer in offers]
    by_root = {
        root: home
        for offer, home in zip(offers, homes, strict=True)
        for _, root in offer.values(STANDARD + "pcieRoot")
        if home
    }
    return tuple(
        Device(
            id=device_id(offer.address, node),
            resource=resource_of(offer.driver),
            numa=home or by_root.get(root, ()),
            healthy=not any(taint.effect in ("NoSchedule", "NoExecute") for taint in offer.listed.taints),
            memory=max(0, min(int(quantity_value(offer.capacity.get(f"{offer.driver}/memory", "0"))), 2**62)),
            model=offer.text(f"{offer.driver}/productName"),
            address=offer.text(STANDARD + "pciBusID"),
            pcie=(root,) if root else (),
            claimable=True,
            traits=tuple(sorted(traits.get(offer.address, ()))),
            attributes=tuple(
                (name, f"{kind} {value}")
                for name in sorted(offer.attributes.keys() & compared)
                for kind, value in offer.values(name)
            ),
        )
        for offer, home, root in zip(offers, homes, roots, strict=True)
        if not offer.lacking
    )


def _numa_of(offer: Offer) -> tuple[int, ...]:
    """The standard name goes before a vendor's. A list starts with the home node, and -1 means unknown."""
    vendors = (name for name in offer.attributes if name.partition("/")[2] in _NUMA_NAMES)
    for name in (STANDARD + "numaNode", *vendors):
        for kind, value in offer.values(name)[:1]:
            if kind == "int" and 0 <= value <= _LARGEST_NUMA_ID:
                return (value,)
    return ()
