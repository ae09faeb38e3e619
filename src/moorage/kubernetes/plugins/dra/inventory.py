"""The cluster's claimable devices by node, and which of them each filter in use matches.

A filter is evaluated here, once for each device. The engine only learns the outcome, as a trait of the device.
Changes to slices, classes, rules and nodes only mark pools and nodes dirty; `refresh` reads them again.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from hashlib import blake2b

from msgspec import Struct, field
from msgspec.structs import replace

from moorage.devices.layout import MAX_DEVICES
from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Node
from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.plugins.dra.devices import PoolDevice, engine_devices
from moorage.kubernetes.plugins.dra.matching import DeviceFilter, Terms, selects
from moorage.kubernetes.plugins.dra.objects import (
    API,
    Address,
    DeviceClass,
    PoolKey,
    ResourceSlice,
    SelectorError,
    TaintSelector,
)
from moorage.kubernetes.plugins.dra.pools import Pool, read_pool
from moorage.kubernetes.plugins.dra.taints import TaintRules, covers_pool
from moorage.model.topology import Device

MAX_DEVICES_PER_NODE = MAX_DEVICES * 3 // 4
"""The rest of the engine's limit is left to the units of device plugins."""
UNIT_TRAIT = "unit"
"""Marks a device that stands for no hardware, and only counts an extended resource."""

Profile = tuple[tuple[Terms, int], ...]
"""How many devices of one node match on each of the terms."""


class Matches(Struct):
    """The devices that one filter matches."""

    by_node: dict[str, dict[Address, Terms]] = {}
    obstacles: dict[str, str] = {}
    """By node, why a device that the selectors may match cannot be allocated."""
    profiles: Counter[Profile] = field(default_factory=Counter)
    """How many nodes have each."""


class _NodeDevices(Struct):
    pools: list[PoolKey] = []
    usable: dict[Address, PoolDevice] = {}
    remote: dict[Address, PoolDevice] = {}
    """Devices of other nodes that consume the same counters. The engine must know which of them are in use."""
    unusable: list[tuple[PoolDevice, str]] = []
    """Each with the cause."""
    incomplete: str | None = None
    """Why the node may have more devices than these."""
    described: tuple[Device, ...] | None = None


@lru_cache(maxsize=4096)
def trait_of(device_filter: DeviceFilter, terms: Terms | None, profile: Profile = ()) -> str:
    """With a filter for all devices, a trait is given only on the nodes that have one and the same `profile`."""
    text = repr((device_filter, terms, profile if device_filter.every else ()))
    return blake2b(text.encode(), digest_size=8).hexdigest()


class Inventory:
    def __init__(self, cluster: Cluster) -> None:
        self.match_handlers: list[Callable[[], None]] = []
        """Called when a class, the set of drivers, or the profiles or obstacles of any filter, have changed."""
        self.pool_handlers: list[Callable[[PoolKey], None]] = []
        """Called when a pool's devices, or the nodes that list them, may have changed."""
        self.error_handlers: list[Callable[[PoolKey], None]] = []
        """Called when a pool has become malformed."""
        self._cluster = cluster
        slices = cluster.watch(f"{API}/resourceslices", ResourceSlice, optional=True)
        self.classes = cluster.watch(f"{API}/deviceclasses", DeviceClass, optional=True)
        self._rules = TaintRules(cluster, self.classes.items, self._on_rule)
        self._slices = Index(slices, lambda each: [each.pool])
        self.pools: dict[PoolKey, Pool] = {}
        self._local_pools: dict[str, set[PoolKey]] = {}
        self._network_pools: set[PoolKey] = set()
        self._nodes: dict[str, _NodeDevices] = {}
        self._listing: dict[Address, set[str]] = {}
        self._matches: dict[DeviceFilter, Matches] = {}
        self._compared: set[str] = set()
        self._dirty_pools: set[PoolKey] = set()
        self._dirty_nodes: set[str] = set()
        slices.handlers.append(lambda old, new: self._mark_pools(each.pool for each in (old, new) if each))
        self.classes.handlers.append(self._on_class)
        cluster.nodes.handlers.append(self._on_node)

    def __len__(self) -> int:
        """How many filters and attributes it keeps track of."""
        return len(self._matches) + len(self._compared)

    def resource_of(self, driver: str) -> str:
        """What a driver's devices count as: the extended resource of the class of that name, if there is one.

        Otherwise `gpu.nvidia.com` gives `nvidia.com/gpu`, and `dra.net` gives `dra.net/device`.
        """
        if (device_class := self.classes.items.get(driver)) and device_class.spec.extended_resource_name:
            return device_class.spec.extended_resource_name
        kind, _, vendor = driver.partition(".")
        return f"{vendor}/{kind}" if "." in vendor else f"{driver}/device"

    def has(self, resource: str) -> bool:
        return any(self.resource_of(driver) == resource for driver in self._drivers())

    def usable(self, node: str) -> dict[Address, PoolDevice]:
        return self._nodes[node].usable if node in self._nodes else {}

    def listed(self, node: str) -> dict[Address, PoolDevice]:
        """The devices that the engine knows on the node."""
        return self._nodes[node].usable | self._nodes[node].remote if node in self._nodes else {}

    def nodes_listing(self, address: Address) -> Collection[str]:
        return self._listing.get(address, ())

    def find(self, address: Address) -> PoolDevice | None:
        for node in self.nodes_listing(address):
            return self._nodes[node].usable.get(address) or self._nodes[node].remote[address]
        return None

    def devices(self, node: str) -> tuple[Device, ...]:
        """The node's devices in the engine's terms."""
        known = self._nodes.get(node)
        if known is None:
            return ()
        if known.described is None:
            traits: dict[Address, list[str]] = {}
            units: list[Device] = []
            for device_filter, matches in self._matches.items():
                found = matches.by_node.get(node, {})
                profile = _profile(found) if device_filter.every else ()
                for address, terms in found.items():
                    traits.setdefault(address, []).append(trait_of(device_filter, terms, profile))
                # A queue may limit the extended resource by its own name, so the node must have units of that.
                name, count = device_filter.extended_resource, sum(map(device_filter.is_also_counted, found.values()))
                units += [Device(f"{name}#{n}", name, claimable=True, traits=(UNIT_TRAIT,)) for n in range(count)]
            own = engine_devices(node, list(known.usable.values()), traits, self._compared)
            remote = engine_devices(node, list(known.remote.values()), {}, ())
            spare = MAX_DEVICES_PER_NODE - len(own) - len(remote)
            known.described = (
                *own,
                *list(dict.fromkeys(units))[:spare],
                *(replace(device, healthy=False, numa=()) for device in remote),
            )
        return known.described

    def trait_sets(self) -> set[frozenset[str]]:
        """The traits that occur together on a node. The empty set stands for the nodes without claimable devices."""
        by_node = (frozenset(trait for each in self.devices(node) for trait in each.traits) for node in self._nodes)
        return {frozenset(), *by_node}

    def matches(self, device_filter: DeviceFilter) -> Matches:
        if device_filter not in self._matches:
            matches = Matches()
            for node in self._nodes:
                self._evaluate(device_filter, matches, node)
            self._matches[device_filter] = matches
        return self._matches[device_filter]

    def compare(self, attribute: str) -> None:
        """Include this attribute's values in the engine's devices."""
        if attribute not in self._compared:
            self._compared.add(attribute)
            for node, known in self._nodes.items():
                if any(attribute in device.attributes for device in known.usable.values()):
                    self._describe_again(node)

    def keep_only(self, filters: Collection[DeviceFilter], attributes: set[str]) -> None:
        self._matches = {each: matches for each, matches in self._matches.items() if each in filters}
        self._compared &= attributes
        for node in self._nodes:
            self._describe_again(node)

    def refresh(self) -> None:
        """Read the dirty pools and nodes again."""
        if not (self._dirty_pools or self._dirty_nodes):
            return
        before = self._summary()
        changed, self._dirty_pools = self._dirty_pools, set()
        for key in sorted(changed):
            self._read_pool(key)
        nodes, self._dirty_nodes = self._dirty_nodes, set()
        for node in sorted(nodes):
            changed.update(self._read_node(node))
        for key in sorted(changed):
            for handler in self.pool_handlers:
                handler(key)
        if self._summary() != before:
            self._matches_changed()

    def _matches_changed(self) -> None:
        for handler in self.match_handlers:
            handler()

    def _mark_pools(self, keys: Iterable[PoolKey]) -> None:
        self._dirty_pools.update(keys)
        self._cluster.changed.set()

    def _on_rule(self, selector: TaintSelector) -> None:
        self._mark_pools(key for key in self.pools if covers_pool(selector, key))

    def _on_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        """A class names the resource type of devices, and a taint rule may select by it."""
        if not (old and new and old.spec == new.spec):
            self._mark_pools(self.pools)
            self._matches_changed()

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        if node and (self._network_pools or node.key in self._nodes):
            before, after = (each and (each.metadata.labels, each.status.allocatable) for each in (old, new))
            if before != after:
                self._dirty_nodes.add(node.key)

    def _read_pool(self, key: PoolKey) -> None:
        old = self.pools.pop(key, None)
        for node in old.node_names if old else ():
            self._local_pools[node].remove(key)
            self._dirty_nodes.add(node)
        if key in self._network_pools:
            self._network_pools.remove(key)
            self._dirty_nodes.update(self._nodes)
        if not (slices := self._slices[key]):
            return
        pool = self.pools[key] = read_pool(slices)
        resource = self.resource_of(key[0])
        for device in pool.devices:
            device.resource = resource
        self._rules.set_taints(key, pool.devices)
        for node in pool.node_names:
            self._local_pools.setdefault(node, set()).add(key)
            self._dirty_nodes.add(node)
        if pool.has_network_devices:
            self._network_pools.add(key)
            self._dirty_nodes.update(self._cluster.nodes.items)
        if pool.error and pool.error != (old and old.error):
            for handler in self.error_handlers:
                handler(key)

    def _read_node(self, node: str) -> list[PoolKey]:
        """Returns the pools that the node has, or had."""
        for address in self.listed(node):
            self._listing[address].remove(node)
            if not self._listing[address]:
                del self._listing[address]
        if not self._local_pools.get(node):
            self._local_pools.pop(node, None)
        old, new = self._nodes.pop(node, _NodeDevices()), _NodeDevices()
        # A node's own pools come first, so that its limit of devices cuts off the others.
        for key in dict.fromkeys([*sorted(self._local_pools.get(node, ())), *sorted(self._network_pools)]):
            self._add_pool(new, key, node)
        if new.pools:
            self._nodes[node] = new
        for address in self.listed(node):
            self._listing.setdefault(address, set()).add(node)
        if old.pools or new.pools:
            self._describe_again(node)
            for device_filter, matches in self._matches.items():
                self._evaluate(device_filter, matches, node)
        return old.pools + new.pools

    def _add_pool(self, known: _NodeDevices, key: PoolKey, node: str) -> None:
        pool = self.pools[key]
        own, remote = pool.devices_for(node, self._cluster.nodes.items.get(node))
        if not own:
            return
        known.pools.append(key)
        cause = pool.unusable
        if len(known.usable) + len(known.remote) + len(own) + len(remote) > MAX_DEVICES_PER_NODE:
            cause = f"pool {pool.name} takes node {node} past Moorage's limit of {MAX_DEVICES_PER_NODE:,} devices"
        if cause or not pool.is_complete:
            known.incomplete = cause or f"pool {pool.name} is incomplete"
        if cause:
            known.unusable += [(device, cause) for device in own]
        else:
            known.usable |= {device.address: device for device in own}
            known.remote |= {device.address: device for device in remote}

    def _describe_again(self, node: str) -> None:
        if node in self._nodes:
            self._nodes[node].described = None
        self._cluster.retranslate_node(node)

    def _summary(self) -> list[object]:
        found = [(set(each.profiles), min(each.obstacles.items(), default=None)) for each in self._matches.values()]
        return [self._drivers(), *found]

    def _drivers(self) -> set[str]:
        return {driver for driver, _ in self.pools}

    def _evaluate(self, device_filter: DeviceFilter, matches: Matches, node: str) -> None:
        matches.obstacles.pop(node, None)
        if known := matches.by_node.pop(node, None):
            matches.profiles -= Counter([_profile(known)])
        if node not in self._nodes or self.has_device_plugin(node, device_filter.extended_resource):
            return
        found, obstacle = _matching(device_filter, self._nodes[node])
        if obstacle:
            matches.obstacles[node] = obstacle
        if found and not (device_filter.every and obstacle):
            matches.by_node[node] = found
            matches.profiles[_profile(found)] += 1
            self._describe_again(node)

    def has_device_plugin(self, name: str, resource: str) -> bool:
        node = self._cluster.nodes.items.get(name)
        return node is not None and quantity_value(node.status.allocatable.get(resource, "0")) > 0


def _profile(found: dict[Address, Terms]) -> Profile:
    return tuple(sorted(Counter(found.values()).items()))


def _matching(device_filter: DeviceFilter, known: _NodeDevices) -> tuple[dict[Address, Terms], str | None]:
    found, obstacle = {}, None
    for device, cause in (*((device, None) for device in known.usable.values()), *known.unusable):
        try:
            if not selects(device_filter.selectors, device):
                continue
        except SelectorError as error:
            obstacle = cause or f"a selector cannot be evaluated for device {'/'.join(device.address)}: {error}"
            continue
        if cause:
            obstacle = cause
        elif (terms := device_filter.terms(device)) is None:
            continue
        elif device.unsupported:
            obstacle = f"device {'/'.join(device.address)} uses a feature that Moorage lacks: {device.unsupported}"
        elif taint := device_filter.untolerated_taint(device):
            obstacle = f"device {'/'.join(device.address)} has the taint {taint}, which the request does not tolerate"
        else:
            found[device.address] = terms
    if device_filter.every and known.incomplete:
        obstacle = f"it asks for all devices, and {known.incomplete}"
    return found, obstacle
