"""Where claims that wait for their first consumer can be met, by a free volume or by a new one."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from moorage.kubernetes.api.objects import Node
from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.api.selectors import named
from moorage.kubernetes.plugins.volumes.disks import EVERYWHERE, nodes_reaching
from moorage.kubernetes.plugins.volumes.objects import NO_PROVISIONER, Claim, PersistentVolume
from moorage.kubernetes.plugins.volumes.storage import HOSTNAME, Choice, Storage, hosts_of, satisfies
from moorage.model.constraints import AllowedNodes, AnyOf, Requirement, Selector, selects, selects_node


class Offer(Struct):
    """The free volumes and provisioners for one kind of claim."""

    free: dict[str | None, dict[AnyOf, list[PersistentVolume]]]
    """By host (None if not local) and by the nodes that reach them, the smallest first."""
    provisioning: tuple[AllowedNodes, ...]

    def smallest(self, node: Node, taken: set[str]) -> PersistentVolume | None:
        labels = node.metadata.labels
        firsts = [
            next((volume for volume in volumes if volume.key not in taken), None)
            for host in {labels.get(HOSTNAME), None}
            for nodes, volumes in self.free.get(host, {}).items()
            if selects_node(nodes, node.key, labels)
        ]
        return min(filter(None, firsts), key=_by_size, default=None)

    def can_provision(self, node: Node) -> bool:
        return all(selects_node(reach.nodes, node.key, node.metadata.labels) for reach in self.provisioning)


class Supply:
    """Answers are kept until `forget`, because the claims of one workload are all alike."""

    def __init__(self, storage: Storage, nodes: dict[str, Node]) -> None:
        self._storage = storage
        self._nodes = nodes
        self._offers: dict[bytes, Offer] = {}
        self._reaches: dict[tuple[bytes, ...], AllowedNodes] = {}

    def forget(self) -> None:
        self._offers.clear()
        self.forget_reaches()

    def forget_reaches(self) -> None:
        """Nodes or assumptions have changed, but no storage object has."""
        self._reaches.clear()

    def offer(self, claim: Claim) -> Offer:
        kind = _kind_of(claim)
        if kind not in self._offers:
            offer = self._offers[kind] = Offer({}, self._provisioning(claim))
            selector = claim.spec.selector.selector() if claim.spec.selector else ()
            for volume in sorted(self._storage.free_by_class[claim.class_name], key=_by_size):
                modes_suit = claim.spec.access_modes <= volume.spec.access_modes
                if modes_suit and satisfies(volume, claim) and selects(selector, volume.metadata.labels):
                    for host in hosts_of(volume) or [None]:
                        offer.free.setdefault(host, {}).setdefault(nodes_reaching(volume), []).append(volume)
        return self._offers[kind]

    def choose(self, claims: Sequence[Claim], node: Node) -> list[Choice] | None:
        """How to meet all of a pod's open claims on the node."""
        return _choose(self._with_offers(claims), node, self._taken())

    def reaches(self, claims: Sequence[Claim]) -> tuple[AllowedNodes, ...]:
        """Where all of a pod's open claims can be met."""
        offers = self._with_offers(claims)
        if not any(offer.free for _, offer in offers):
            return tuple(reach for _, offer in offers for reach in offer.provisioning)
        # No two claims may have the same free volume, and no selector can say that.
        kinds = tuple(map(_kind_of, claims))
        if kinds not in self._reaches:
            taken = self._taken()
            names = [name for name, node in self._nodes.items() if _choose(offers, node, taken)]
            self._reaches[kinds] = AllowedNodes(named(names), "no free persistent volume")
        return (self._reaches[kinds],)

    def _with_offers(self, claims: Sequence[Claim]) -> list[tuple[Claim, Offer]]:
        return [(claim, self.offer(claim)) for claim in sorted(claims, key=lambda claim: claim.size)]

    def _taken(self) -> set[str]:
        return {choice.volume.key for choice in self._storage.assumed.values() if choice.volume}

    def _provisioning(self, claim: Claim) -> tuple[AllowedNodes, ...]:
        storage_class = self._storage.classes.items[claim.class_name]
        if storage_class.provisioner == NO_PROVISIONER:
            return (AllowedNodes((), "no free persistent volume"),)
        terms = storage_class.allowed_topologies
        allowed = tuple(tuple(each.requirement() for each in term.match_label_expressions) for term in terms)
        reaches = [AllowedNodes(tuple(filter(None, allowed)) if terms else EVERYWHERE, "storage class topology")]
        driver = self._storage.drivers.items.get(storage_class.provisioner)
        if driver and driver.spec.storage_capacity:
            large_enough = [
                pool.node_topology.selector()
                for pool in self._storage.capacities_by_class[claim.class_name]
                if pool.node_topology and quantity_value(pool.maximum_volume_size or pool.capacity or "0") >= claim.size
            ]
            reaches.append(AllowedNodes(_merged(large_enough), "storage capacity"))
        return tuple(reach for reach in reaches if reach.nodes != EVERYWHERE)


def _choose(offers: list[tuple[Claim, Offer]], node: Node, taken: set[str]) -> list[Choice] | None:
    choices = []
    for claim, offer in offers:
        if volume := offer.smallest(node, taken):
            taken = taken | {volume.key} if len(offers) > 1 else taken
        elif not offer.can_provision(node):
            return None
        choices.append(Choice(claim, node.key, volume))
    return choices


def _merged(selectors: list[Selector]) -> AnyOf:
    """Drivers of local storage report one pool for each node, which makes one requirement with many values."""
    values: dict[str, set[str]] = {}
    others: dict[Selector, None] = {}
    for selector in selectors:
        if len(selector) == 1 and selector[0].operator == "In":
            values.setdefault(selector[0].key, set()).update(selector[0].values)
        else:
            others[selector] = None
    return (*((Requirement(key, "In", frozenset(values[key])),) for key in sorted(values)), *others)


def _kind_of(claim: Claim) -> bytes:
    return msgspec.json.encode([claim.class_name, claim.spec])


def _by_size(volume: PersistentVolume) -> tuple[object, str]:
    return volume.size, volume.key
