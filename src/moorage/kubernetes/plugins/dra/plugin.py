"""Turns resource claims into what the engine chooses devices by, and its choices into allocations."""

import asyncio
from collections.abc import Awaitable, Sequence

from msgspec.structs import replace

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.plugin import Plugin, PodMustWait
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.plugins.dra.demands import MAX_DEVICES_PER_POD, Demands
from moorage.kubernetes.plugins.dra.ledger import Intent, Ledger, as_booked
from moorage.kubernetes.plugins.dra.objects import FINALIZER, MAX_CONSUMERS, ResourceClaim, claim_keys
from moorage.kubernetes.plugins.dra.writes import Writes
from moorage.kubernetes.plugins.node_topology import with_units
from moorage.model.constraints import UNCONSTRAINED, AllowedNodes, selects_node
from moorage.model.decisions import Place
from moorage.model.errors import MoorageError
from moorage.model.events import SetForeign, SetNode, TaskGroup
from moorage.model.quantity import UNIT
from moorage.model.topology import Claim, ClaimRequest

ALIGNED = "moorage.io/numa-aligned"
HEAD_START_SECONDS = 10
"""How long the first pod of a shared claim has it to itself, before the others may try too."""
LINGER_SECONDS = 60
"""How long a pod that has ended stays booked while the controller has yet to free its devices."""


class Claims(Plugin):
    def __init__(self, cluster: Cluster, apply: Apply, writer: Writer, spawn: Spawn) -> None:
        super().__init__(cluster)
        self._demands = Demands(cluster, self._read_waiting_again)
        self._inventory = self._demands.inventory
        self._ledger = Ledger(cluster, apply, self._inventory, self._on_claim)
        self._claims = self._ledger.claims.items
        self._writes = Writes(writer, spawn, self._ledger, self._is_stranded)
        self._users = Index(cluster.pods, claim_keys)
        self._described: set[str] = set()
        """The nodes that have, or once had, claimable devices."""
        self._firsts: dict[str, tuple[str, float]] = {}
        """By shared claim, the uid of the pod that is to allocate it, and when its head start ends."""
        self._waiting: dict[str, str] = {}
        self._binding: dict[str, tuple[Claim, tuple[str, ...]]] = {}
        self._lingering: dict[str, float] = {}
        """These three are by the pod's uid."""

    def amend_node(self, node: Node, event: SetNode) -> SetNode:
        devices = self._inventory.devices(node.key)
        if not devices and node.key not in self._described:
            return event
        self._described.add(node.key)
        if event.numa:
            known = {zone.id for zone in event.numa}
            devices = tuple(each if known.issuperset(each.numa) else replace(each, numa=()) for each in devices)
        # A device plugin may count the same resource type here, and its units must not pass for claimable ones.
        event = with_units(event, {device.resource: [] for device in devices})
        return replace(event, devices=(*(event.devices or ()), *devices))

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        if task.hold:
            return self._as_hold(task)
        if not pod.spec.resource_claims:
            return task
        if pod.metadata.annotations.get(ALIGNED) == "true":
            task = replace(task, aligned=True)
        return self._as_placed(pod, task, task.node) if task.node else self._as_waiting(pod, task)

    def amend_foreign(self, pod: Pod, event: SetForeign) -> SetForeign:
        self._put_down(pod)
        return event

    def before_bind(self, pod: Pod, place: Place) -> Awaitable[None] | None:
        if not pod.spec.resource_claims:
            return None
        claims = self._usable_claims(pod)
        node = self.cluster.nodes.items.get(place.node)
        for claim in claims:
            reach = _reach_of(claim)
            if reach and not (node and selects_node(reach.nodes, node.key, node.metadata.labels)):
                raise MoorageError(f"claim {claim.key} has just been allocated on another node")
        unmet = [claim for claim in claims if not claim.status.allocation]
        chosen, allocations = self._demands.allocations(unmet, _names_a_claim(pod), place.node, place.devices)
        addresses = [address for allocation in allocations for address in allocation.addresses]
        self._binding[pod.metadata.uid] = chosen, as_booked(addresses, place.node)[1]
        self._waiting.pop(pod.metadata.uid, None)
        intents = [self._ledger.intend(claim, each, pod) for claim, each in zip(unmet, allocations, strict=True)]
        return self._write(pod, intents, [claim for claim in claims if claim.status.allocation])

    def bind_abandoned(self, pod: Pod) -> None:
        self._binding.pop(pod.metadata.uid, None)
        self._put_down(pod)

    def holds_resources_after_end(self, pod: Pod) -> bool:
        """Were its devices to turn foreign for that moment, a pod that has preempted it would look for more victims."""
        if not any(self._is_about_to_be_freed(key, pod) for key in claim_keys(pod)):
            return False
        loop = asyncio.get_running_loop()
        if pod.metadata.uid not in self._lingering:
            self._lingering[pod.metadata.uid] = loop.time() + LINGER_SECONDS
            loop.call_later(LINGER_SECONDS + 1, self.cluster.retranslate_pod, pod.key)
        return loop.time() < self._lingering[pod.metadata.uid]

    def forget(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        for by_uid in self._waiting, self._binding, self._lingering:
            by_uid.pop(uid, None)
        for key in claim_keys(pod):
            if key in self._firsts and self._firsts[key][0] == uid:
                del self._firsts[key]
            self._ledger.put_down(key, pod)
            self._on_claim(key)

    def caught_up(self) -> None:
        self._ledger.report()
        self._demands.tidy(self._claims.values())

    def unsure_until(self) -> float:
        return self._writes.unsure_until()

    def _as_hold(self, task: TaskGroup) -> TaskGroup:
        """A gang declares only counts. Where no device plugin offers a type, they stand for any claimable devices."""
        types = [name for name in task.resources if "/" in name and not self._is_counted(name)]
        picks = [ClaimRequest(name, task.resources[name] // UNIT) for name in types if self._inventory.has(name)]
        claim = Claim(tuple(pick for pick in picks if pick.count <= MAX_DEVICES_PER_POD))
        if not claim.needs:
            return task
        containers = tuple(replace(each, resources=each.resources - claim.resources) for each in task.containers)
        return replace(task, resources=task.resources - claim.resources, containers=containers, claims=(claim,))

    def _is_counted(self, resource: str) -> bool:
        return any(node.status.allocatable.get(resource, "0") != "0" for node in self.cluster.nodes.items.values())

    def _as_waiting(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        self._waiting[pod.metadata.uid] = pod.key
        self._put_down(pod)
        claims = self._usable_claims(pod)
        if reaches := tuple(filter(None, map(_reach_of, claims))):
            constraints = task.constraints or UNCONSTRAINED
            nodes = replace(constraints.nodes, storage=constraints.nodes.storage + reaches)
            task = replace(task, constraints=replace(constraints, nodes=nodes))
        unmet = [claim for claim in claims if not claim.status.allocation]
        if not unmet:
            return task
        ways = self._demands.ways(unmet, _names_a_claim(pod))
        if _names_a_claim(pod):
            self._take_turn(pod, unmet)
        return replace(task, claims=tuple(ways))

    def _as_placed(self, pod: Pod, task: TaskGroup, node: str) -> TaskGroup:
        uid = pod.metadata.uid
        if uid in self._binding and not pod.spec.node_name:
            claim, devices = self._binding[uid]
            return replace(task, claims=(claim,), devices=devices)
        self._binding.pop(uid, None)
        self._waiting.pop(uid, None)
        addresses = []
        for key in claim_keys(pod):
            where, held = self._ledger.holding(key)
            if where == node and self._ledger.carry(key, pod):
                addresses += held
            else:
                self._ledger.put_down(key, pod)
        claim, devices = as_booked(addresses, node)
        leaving = task.leaving or uid in self._lingering
        return replace(task, claims=(claim,) if devices else (), devices=devices, leaving=leaving)

    def _usable_claims(self, pod: Pod) -> list[ResourceClaim]:
        """Raises PodMustWait."""
        if not self._ledger.claims.is_served:
            raise PodMustWait("it has resource claims, but the API server does not offer us resource.k8s.io/v1")
        made = {entry.name: entry.resource_claim_name for entry in pod.status.resource_claim_statuses}
        for entry in pod.spec.resource_claims:
            if not entry.resource_claim_name and entry.name not in made:
                raise PodMustWait(f"no claim has been made from the template {entry.resource_claim_template_name} yet")
        claims = []
        for key in claim_keys(pod):
            claim = self._claims.get(key)
            if claim is None or claim.metadata.deletion_timestamp:
                raise PodMustWait(f"resource claim {key} {'is being deleted' if claim else 'does not exist'}")
            owners = (owner.uid for owner in claim.metadata.owner_references if owner.controller)
            if claim.metadata.name in made.values() and pod.metadata.uid not in owners:
                raise PodMustWait(f"resource claim {key} was not made for this pod")
            if key in self._ledger.intents:
                raise PodMustWait(f"resource claim {key} is being allocated")
            if self._is_stranded(claim):
                self._writes.release(key)
                raise PodMustWait(f"resource claim {key} is being released, after a bind that did not happen")
            if len(claim.status.reserved_for) >= MAX_CONSUMERS and not claim.is_reserved_for(pod):
                raise PodMustWait(f"resource claim {key} is used by {MAX_CONSUMERS} pods, which is the most allowed")
            claims.append(claim)
        return claims

    def _take_turn(self, pod: Pod, claims: Sequence[ResourceClaim]) -> None:
        """Devices that pods share are asked for by one of them. The others follow it to its node."""
        loop, uid = asyncio.get_running_loop(), pod.metadata.uid
        for claim in claims:
            first, until = self._firsts.get(claim.key, (uid, 0))
            if first != uid and first in self._waiting and loop.time() < until:
                raise PodMustWait(f"it shares resource claim {claim.key} with {self._waiting[first]}, which goes first")
        for claim in claims:
            if claim.key not in self._firsts:
                self._firsts[claim.key] = uid, loop.time() + HEAD_START_SECONDS
                loop.call_later(HEAD_START_SECONDS + 1, self._on_claim, claim.key)

    def _is_stranded(self, claim: ResourceClaim) -> bool:
        """It was allocated for pods of ours that were never bound. Choosing anew is simpler than finishing that."""
        consumers = claim.status.reserved_for
        all_wait = bool(consumers) and all(consumer.uid in self._waiting for consumer in consumers)
        return all_wait and FINALIZER in claim.metadata.finalizers

    def _is_about_to_be_freed(self, key: str, pod: Pod) -> bool:
        claim, carrier, uid = self._claims.get(key), self._ledger.carriers.get(key), pod.metadata.uid
        if not (claim and claim.status.allocation and carrier and carrier.metadata.uid == uid):
            return False
        others = {user.metadata.uid for user in self._users[key] if not user.is_finished} - {uid}
        is_used = any(each.uid in others or each.resource != "pods" for each in claim.status.reserved_for)
        return FINALIZER in claim.metadata.finalizers and not is_used

    async def _write(self, pod: Pod, intents: Sequence[Intent], allocated: Sequence[ResourceClaim]) -> None:
        for claim in allocated:
            await self._writes.reserve(claim, pod)
        for intent in intents:
            await self._writes.allocate(intent, pod)

    def _put_down(self, pod: Pod) -> None:
        for key in claim_keys(pod):
            self._ledger.put_down(key, pod)

    def _on_claim(self, key: str) -> None:
        claim = self._claims.get(key)
        if claim is None:
            self._writes.forget(key)
        if claim is None or claim.status.allocation:
            self._firsts.pop(key, None)
        for pod in filter(None, (*self._users[key], self._ledger.carriers.get(key))):
            if pod.metadata.uid not in self._binding:
                self.cluster.retranslate_pod(pod.key)

    def _read_waiting_again(self) -> None:
        for key in self._waiting.values():
            self.cluster.retranslate_pod(key)


def _names_a_claim(pod: Pod) -> bool:
    """Only a claim that is not made from a template can be shared."""
    return any(entry.resource_claim_name for entry in pod.spec.resource_claims)


def _reach_of(claim: ResourceClaim) -> AllowedNodes | None:
    selector = claim.status.allocation and claim.status.allocation.node_selector
    return AllowedNodes(selector.choice(), "a resource claim that is allocated elsewhere") if selector else None
