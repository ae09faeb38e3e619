"""Makes sure that the engine knows of every allocated device exactly once.

A claim's devices are part of the task of one pod that uses it, its *carrier*. Without one they are foreign use. Both
hold from the moment that we choose an allocation until the watch shows that it has not been, or is no longer, made.
"""

from collections import Counter
from collections.abc import Callable

from msgspec import Struct

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.plugins.dra.inventory import Inventory
from moorage.kubernetes.plugins.dra.objects import API, Address, Allocation, ResourceClaim, device_id, resource_of
from moorage.model.errors import MoorageError
from moorage.model.events import RemoveForeign, SetForeign
from moorage.model.topology import Claim, ClaimRequest


class Intent(Struct, eq=False):
    """An allocation that we have chosen, and of whose fate the watch has yet to tell."""

    claim: ResourceClaim
    allocation: Allocation
    is_sent: bool = False
    earlier: set[str] = set()
    """Once its write is over, the claim's versions before that. Any other shows what became of it."""


def as_booked(addresses: list[Address], node: str) -> tuple[Claim, tuple[str, ...]]:
    """Allocated devices in the engine's terms: a claim that they meet, and their ids."""
    counts = Counter(resource_of(driver) for driver, _, _ in addresses)
    claim = Claim(tuple(ClaimRequest(resource, count) for resource, count in sorted(counts.items())))
    return claim, tuple(device_id(address, node) for address in addresses)


class Ledger:
    def __init__(self, cluster: Cluster, apply: Apply, inventory: Inventory, on_change: Callable[[str], None]) -> None:
        """`on_change` hears the key of each claim that has changed, in the cluster or here."""
        self.claims = claims = cluster.watch(f"{API}/resourceclaims", ResourceClaim, optional=True)
        self.intents: dict[str, Intent] = {}
        self.carriers: dict[str, Pod] = {}
        """Both are by the claim's key."""
        self._cluster = cluster
        self._apply = apply
        self._inventory = inventory
        self._on_change = on_change
        self._by_device = Index(claims, lambda each: each.status.allocation.addresses if each.status.allocation else ())
        self._by_node = Index(claims, lambda each: [each.status.allocation.node] if each.status.allocation else ())
        self._intended: set[Address] = set()
        self._foreign: set[str] = set()
        self._stale: dict[str, None] = {}
        claims.handlers.append(self._on_claim)
        cluster.nodes.handlers.append(self._on_node)
        inventory.slice_handlers.append(lambda old, new: self._doubt(None))

    def holding(self, key: str) -> tuple[str | None, list[Address]]:
        """The node and the devices of a claim. It may have both an intent and somebody else's allocation."""
        claim, intent = self.claims.items.get(key), self.intents.get(key)
        allocation = (claim and claim.status.allocation) or (intent and intent.allocation)
        if not allocation:
            return None, []
        addresses = allocation.addresses
        return allocation.node or next(filter(None, map(self._inventory.node_of, addresses)), None), addresses

    def demand_unallocated(self, allocation: Allocation) -> None:
        """The API server would give a device twice, and the engine hears of other schedulers' acts a moment late."""
        for address in allocation.addresses:
            for claim in self._by_device[address]:
                raise MoorageError(f"device {'/'.join(address)} has just been allocated to claim {claim.key}")

    def intend(self, claim: ResourceClaim, allocation: Allocation, pod: Pod) -> Intent:
        self.demand_unallocated(allocation)
        if not self._intended.isdisjoint(allocation.addresses):
            raise MoorageError("one of its devices is still being allocated to another claim")
        self._intended.update(allocation.addresses)
        intent = self.intents[claim.key] = Intent(claim, allocation)
        self.carriers[claim.key] = pod
        return intent

    def conclude(self, intent: Intent, earlier: set[str]) -> None:
        """Its write can no longer land. It lasts for as long as the cache has one of these versions."""
        intent.earlier = earlier
        known = self.claims.items.get(intent.claim.key)
        if not (known and known.metadata.resource_version in earlier):
            self._drop(intent)

    def carry(self, key: str, pod: Pod) -> bool:
        """Make the pod the claim's carrier, unless another is."""
        if self.carriers.setdefault(key, pod).metadata.uid != pod.metadata.uid:
            return False
        self._report(key)
        return True

    def put_down(self, key: str, pod: Pod) -> None:
        carrier, intent = self.carriers.get(key), self.intents.get(key)
        if carrier and carrier.metadata.uid == pod.metadata.uid:
            del self.carriers[key]
            if intent and not intent.is_sent:
                self._drop(intent)
            self._changed(key)

    def report(self) -> None:
        """Tell the engine of the devices that no task carries."""
        stale, self._stale = self._stale, {}
        for key in stale:
            self._report(key)

    def _report(self, key: str) -> None:
        name = f"resourceclaim/{key}"
        node, addresses = (None, []) if key in self.carriers else self.holding(key)
        if node and addresses and node in self._cluster.nodes.items:
            claim, devices = as_booked(addresses, node)
            self._foreign.add(key)
            self._apply(SetForeign(name, node, claim.resources, devices, at=0))
        elif key in self._foreign:
            self._foreign.remove(key)
            self._apply(RemoveForeign(name, at=0))

    def _drop(self, intent: Intent) -> None:
        del self.intents[intent.claim.key]
        self._intended.difference_update(intent.allocation.addresses)
        self._changed(intent.claim.key)

    def _changed(self, key: str) -> None:
        self._stale[key] = None
        self._cluster.changed.set()
        self._on_change(key)

    def _on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        claim = new or old
        assert claim
        if (intent := self.intents.get(claim.key)) and intent.earlier:
            self.conclude(intent, intent.earlier)
        if (old and old.status.allocation) != (new and new.status.allocation):
            self._changed(claim.key)
        else:
            self._on_change(claim.key)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        """The engine drops a node's foreign use with the node."""
        if new and not old:
            self._doubt(new.key)
            self._doubt(None)
            self._stale.update(dict.fromkeys(self.intents))

    def _doubt(self, node: str | None) -> None:
        """An allocation that names no node is found by its pool."""
        self._stale.update((claim.key, None) for claim in self._by_node[node])
