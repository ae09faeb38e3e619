"""Makes sure that the engine counts every allocated device exactly once on each node that lists it.

A claim's devices are part of the task of one pod that uses the claim, its *charged pod*. Without one, and on other
nodes than that pod's, they are foreign use. Both hold from the moment that we choose an allocation until the watch
shows that it has not been, or is no longer, made.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.plugins.dra.capacity import clamped_amount, part_consumed
from moorage.kubernetes.plugins.dra.inventory import Inventory
from moorage.kubernetes.plugins.dra.objects import API, Address, Allocation, PoolKey, ResourceClaim, Result, device_id
from moorage.model.events import RemoveForeign, SetForeign
from moorage.model.topology import Claim, ClaimRequest

Held = list[tuple[Address, ClaimRequest]]
"""Allocated devices, each with what is taken of it."""


class InFlight(Struct, eq=False):
    """An allocation that we have chosen, and whose outcome the watch has not shown yet."""

    claim: ResourceClaim
    allocation: Allocation
    pod: Pod
    node: str
    is_sent: bool = False
    earlier: set[str] = set()
    """Once the write is over, the claim's versions before it. Any other version shows the outcome."""


def engine_claim(held: Held, node: str) -> tuple[Claim, tuple[str, ...]]:
    """Allocated devices in the engine's terms: a claim that they meet, and their ids in its order."""
    needs = (replace(need, count=len(list(equal))) for need, equal in groupby(need for _, need in held))
    return Claim(tuple(needs)), tuple(device_id(address, node) for address, _ in held)


class AllocationTracker:
    def __init__(self, cluster: Cluster, apply: Apply, inventory: Inventory, on_change: Callable[[str], None]) -> None:
        """`on_change` gets the key of each claim that has changed, in the cluster or here."""
        self.claims = claims = cluster.watch(f"{API}/resourceclaims", ResourceClaim, optional=True)
        self.in_flight: dict[str, InFlight] = {}
        self.charged: dict[str, tuple[Pod, str]] = {}
        """The charged pod and its node. Both maps are by the claim's key."""
        self._cluster = cluster
        self._apply = apply
        self._inventory = inventory
        self._on_change = on_change
        self._by_device = Index(claims, _addresses)
        self._by_pool = Index(claims, lambda each: {address[:2] for address in _addresses(each)})
        self._by_node = Index(claims, lambda each: [each.status.allocation.node] if each.status.allocation else ())
        self._in_flight_by_device: dict[Address, set[str]] = {}
        self._last_known: dict[str, dict[tuple[str, ...], ClaimRequest]] = {}
        """By claim, what each result was charged. A driver that restarts withdraws its slices for a moment."""
        self._foreign: dict[str, set[str]] = {}
        """By claim, the nodes on which it is reported as foreign use."""
        self._dirty: dict[str, None] = {}
        self._changes: dict[str, asyncio.Event] = {}
        claims.handlers.append(self._on_claim)
        cluster.nodes.handlers.append(self._on_node)
        inventory.pool_handlers.append(self._on_pool)

    def allocation(self, key: str) -> Allocation | None:
        """A claim may have both somebody else's allocation and one of ours in flight, which is then bound to fail."""
        claim, in_flight = self.claims.items.get(key), self.in_flight.get(key)
        return (claim and claim.status.allocation) or (in_flight.allocation if in_flight else None)

    def held(self, key: str) -> Held:
        allocation, last_known = self.allocation(key), self._last_known.pop(key, {})
        if allocation is None:
            return []
        results = allocation.devices.results
        held = [(each.address, self.taken(each, last_known.get(_identity(each)))) for each in results]
        self._last_known[key] = {_identity(result): need for result, (_, need) in zip(results, held, strict=True)}
        return held

    def taken(self, result: Result, last_known: ClaimRequest | None = None) -> ClaimRequest:
        """What one result takes of its device. One without a share ID takes all of it."""
        device = self._inventory.find(result.address)
        if device is None or result.admin_access:
            return last_known or ClaimRequest(self._inventory.resource_of(result.driver), admin=result.admin_access)
        if not result.share_id or device.shared is None:
            return ClaimRequest(device.resource, part=device.part)
        consumed = {name: clamped_amount(text) for name, text in sorted(result.consumed_capacity.items())}
        part = part_consumed(device.shared, consumed, device.part)
        return ClaimRequest(device.resource, part=part, capacity=tuple(consumed.items()))

    def claims_using(self, addresses: Iterable[Address]) -> set[str]:
        """The keys of the claims that have any of these devices, or have them in flight."""
        keys: set[str] = set()
        for address in addresses:
            keys.update(self._in_flight_by_device.get(address, ()), (claim.key for claim in self._by_device[address]))
        return keys

    def begin(self, claim: ResourceClaim, allocation: Allocation, pod: Pod, node: str) -> InFlight:
        in_flight = self.in_flight[claim.key] = InFlight(claim, allocation, pod, node)
        for address in allocation.addresses:
            self._in_flight_by_device.setdefault(address, set()).add(claim.key)
        self.charge(claim.key, pod, node)
        return in_flight

    def conclude(self, in_flight: InFlight, earlier: set[str]) -> None:
        """The write can no longer take effect. It counts for as long as the cache has one of these versions."""
        in_flight.earlier = earlier
        known = self.claims.items.get(in_flight.claim.key)
        if not (known and known.metadata.resource_version in earlier):
            self._drop(in_flight)

    def charge(self, key: str, pod: Pod, node: str) -> bool:
        """Make the pod the claim's charged pod, unless another is."""
        known_pod, known_node = self.charged.get(key, (pod, None))
        if known_pod.metadata.uid != pod.metadata.uid:
            return False
        if known_node != node:
            self.charged[key] = pod, node
            self._report(key)
        return True

    def uncharge(self, key: str, pod: Pod) -> None:
        if key in self.charged and self.charged[key][0].metadata.uid == pod.metadata.uid:
            del self.charged[key]
            if (in_flight := self.in_flight.get(key)) and not in_flight.is_sent:
                self._drop(in_flight)
            self._changed(key)

    def next_change(self, key: str) -> Awaitable[bool]:
        """Completes at the first change after this call to the claim, or to its allocation in flight."""
        return self._changes.setdefault(key, asyncio.Event()).wait()

    def report(self) -> None:
        """Tell the engine of the foreign use that has changed."""
        dirty, self._dirty = self._dirty, {}
        for key in dirty:
            self._report(key)

    def _report(self, key: str) -> None:
        allocation, held = self.allocation(key), self.held(key)
        by_node: dict[str, Held] = {}
        own_node = [allocation.node] if allocation and allocation.node else []
        for address, need in held:
            for node in () if need.admin else self._inventory.nodes_listing(address) or own_node:
                by_node.setdefault(node, []).append((address, need))
        charged_node = self.charged[key][1] if key in self.charged else None
        nodes = {node for node in by_node if node != charged_node and node in self._cluster.nodes.items}
        for node in sorted(self._foreign.pop(key, set()) - nodes):
            self._apply(RemoveForeign(_foreign_id(key, node), at=0))
        for node in sorted(nodes):
            self._foreign[key] = nodes
            claim, devices = engine_claim(by_node[node], node)
            self._apply(SetForeign(_foreign_id(key, node), node, claim.resources, devices, claim=claim, at=0))

    def _drop(self, in_flight: InFlight) -> None:
        key = in_flight.claim.key
        del self.in_flight[key]
        for address in in_flight.allocation.addresses:
            self._in_flight_by_device[address].remove(key)
            if not self._in_flight_by_device[address]:
                del self._in_flight_by_device[address]
        self._cluster.retranslate_pod(in_flight.pod.key)
        self._changed(key)

    def _changed(self, key: str) -> None:
        self._dirty[key] = None
        self._cluster.changed.set()
        self._notify(key)

    def _notify(self, key: str) -> None:
        if change := self._changes.pop(key, None):
            change.set()
        self._on_change(key)

    def _on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        claim = new or old
        assert claim
        if (in_flight := self.in_flight.get(claim.key)) and in_flight.earlier:
            self.conclude(in_flight, in_flight.earlier)
        if (old and old.status.allocation) != (new and new.status.allocation):
            self._changed(claim.key)
        else:
            self._notify(claim.key)

    def _on_pool(self, pool: PoolKey) -> None:
        for claim in self._by_pool[pool]:
            self._changed(claim.key)
        self._dirty.update(dict.fromkeys(self.in_flight))

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        """The engine drops a node's foreign use with the node."""
        if new and not old:
            self._dirty.update((claim.key, None) for claim in self._by_node[new.key])
            self._dirty.update(dict.fromkeys(self.in_flight))


def _addresses(claim: ResourceClaim) -> set[Address]:
    return claim.status.allocation.addresses if claim.status.allocation else set()


def _identity(result: Result) -> tuple[str, ...]:
    return result.request, *result.address, result.share_id


def _foreign_id(key: str, node: str) -> str:
    return f"resourceclaim/{key}@{node}"
