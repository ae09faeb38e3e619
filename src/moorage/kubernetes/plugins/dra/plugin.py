"""Turns resource claims into what the engine chooses devices by, and its choices into allocations."""

import asyncio
from collections.abc import Awaitable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.labels import ALIGNED
from moorage.kubernetes.context.plugin import Plugin
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.plugins.dra.allocation import CHANGED, Assignment, allocation_of, assign
from moorage.kubernetes.plugins.dra.alternatives import Alternatives, Selection, spec_of
from moorage.kubernetes.plugins.dra.binding_conditions import wait_until_ready
from moorage.kubernetes.plugins.dra.conflicts import Conflicts
from moorage.kubernetes.plugins.dra.events import Events
from moorage.kubernetes.plugins.dra.extended import ExtendedClaim, ExtendedResources, with_claims, without_claimed
from moorage.kubernetes.plugins.dra.inventory import Inventory
from moorage.kubernetes.plugins.dra.objects import FINALIZER, ResourceClaim, claim_keys
from moorage.kubernetes.plugins.dra.pending_pods import PendingPods
from moorage.kubernetes.plugins.dra.placeholders import Placeholders
from moorage.kubernetes.plugins.dra.tracker import AllocationTracker, InFlight, engine_claim
from moorage.kubernetes.plugins.dra.writes import Writes
from moorage.kubernetes.plugins.node_topology import with_units
from moorage.model.constraints import UNCONSTRAINED, AllowedNodes, selects_node
from moorage.model.decisions import Place
from moorage.model.errors import MoorageError
from moorage.model.events import SetForeign, SetNode, TaskGroup
from moorage.model.topology import Claim

MAX_SECONDS_AFTER_END = 60
"""How long a pod that has ended stays charged while the controller has yet to free its devices."""


class _Binding(Struct):
    """The choice for a pod that is placed, but not bound yet."""

    claim: Claim
    devices: tuple[str, ...]
    keys: list[str]
    """Of the claims that are being allocated."""


class Claims(Plugin):
    def __init__(self, cluster: Cluster, apply: Apply, writer: Writer, spawn: Spawn) -> None:
        super().__init__(cluster)
        self._inventory = inventory = Inventory(cluster)
        self._tracker = tracker = AllocationTracker(cluster, apply, inventory, self._on_claim)
        self._claims = tracker.claims.items
        self._conflicts = Conflicts(inventory, tracker)
        self._events = Events(writer, spawn, inventory)
        self._pending = PendingPods(cluster, tracker, lambda key: self._writes.release(key), self._on_claim)
        self._writes: Writes = Writes(writer, spawn, tracker, self._conflicts, self._pending.is_left_over)
        self._alternatives = Alternatives(inventory, self._on_alternatives)
        self._placeholders = Placeholders(cluster, inventory, self._alternatives)
        self._extended = ExtendedResources(cluster, inventory.classes)
        self._users = Index(cluster.pods, claim_keys)
        self._described: set[str] = set()
        """The nodes that have, or once had, claimable devices."""
        self._binding: dict[str, _Binding] = {}
        self._ended: dict[str, float] = {}
        """Until when a pod that has ended stays charged. Both maps are by the pod's uid."""

    def amend_node(self, node: Node, event: SetNode) -> SetNode:
        devices = self._inventory.devices(node.key)
        if not devices and node.key not in self._described:
            return event
        self._described.add(node.key)
        if event.numa:
            known = {zone.id for zone in event.numa}
            devices = tuple(each if known.issuperset(each.numa) else replace(each, numa=()) for each in devices)
        # A device plugin may count the same resource type here, and its units must not be taken for claimable ones.
        event = with_units(event, {device.resource: [] for device in devices})
        return replace(event, devices=(*(event.devices or ()), *devices))

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        extended = None if pod.spec.node_name else self._extended.claim_for(pod)
        if task.hold:
            return self._placeholders.amend(pod, task, extended)
        if not (extended or self._pending.has_claims(pod) or pod.metadata.uid in self._binding):
            return task
        if pod.metadata.annotations.get(ALIGNED) == "true":
            task = replace(task, aligned=True)
        if not task.node:
            return self._as_waiting(pod, task, extended)
        if not pod.spec.node_name and (binding := self._binding.get(pod.metadata.uid)):
            return replace(with_claims(task, [binding.claim], extended), devices=binding.devices)
        return self._as_bound(pod, task, task.node)

    def amend_foreign(self, pod: Pod, event: SetForeign) -> SetForeign:
        self._uncharge(pod)
        return without_claimed(pod, event)

    def before_bind(self, pod: Pod, place: Place) -> Awaitable[None] | None:
        extended = self._extended.claim_for(pod)
        if not (extended or self._pending.has_claims(pod)):
            return None
        self._inventory.refresh()
        claims = self._pending.usable_claims(pod)
        self._check_node(claims, place.node)
        unallocated = [claim for claim in claims if not claim.status.allocation]
        claim, selection = _chosen(self._alternatives.of(unallocated, extended, _may_share(pod)), place)
        devices = self._conflicts.replace_network_devices(claim, place.devices, place.node)
        assignment = assign(self._inventory, place.node, claim, selection, devices)
        parts: list[Assignment] = [[] for _ in range(len(unallocated) + 1)]
        for option, need, device in assignment:
            parts[option.claim].append((option, need, device))
        # On this node, device plugins may serve some or all of the extended resources.
        extended = extended.only({option.name for option, _, _ in parts[-1]}) if extended and parts[-1] else None
        to_allocate = [*unallocated, extended.claim()] if extended else unallocated

        self._pending.remove(pod)
        claimable = {device.id for device in self._inventory.devices(place.node)}
        claimed = tuple(id for id in devices if id in claimable)
        self._binding[pod.metadata.uid] = _Binding(claim, claimed, [each.key for each in to_allocate])
        if devices != place.devices:
            self.cluster.retranslate_pod(pod.key)
        in_flight = [
            self._tracker.begin(each, allocation_of(spec_of(each), part, place.node), pod, place.node)
            for each, part in zip(to_allocate, parts, strict=False)
        ]
        for each in in_flight:
            self._conflicts.check(each)
        return self._write(pod, in_flight, [each for each in claims if each.status.allocation], extended)

    def bind_abandoned(self, pod: Pod) -> None:
        self._uncharge(pod)

    def holds_resources_after_end(self, pod: Pod) -> bool:
        """If its devices became foreign use for that moment, a pod that has preempted it would evict more victims."""
        if not any(self._is_about_to_be_freed(key, pod) for key in claim_keys(pod)):
            return False
        loop = asyncio.get_running_loop()
        if pod.metadata.uid not in self._ended:
            self._ended[pod.metadata.uid] = loop.time() + MAX_SECONDS_AFTER_END
            loop.call_later(MAX_SECONDS_AFTER_END + 1, self.cluster.retranslate_pod, pod.key)
        return loop.time() < self._ended[pod.metadata.uid]

    def forget(self, pod: Pod) -> None:
        self._ended.pop(pod.metadata.uid, None)
        self._pending.forget(pod)
        self._uncharge(pod)
        for key in claim_keys(pod):
            self._on_claim(key)

    def before_sync(self) -> None:
        self._inventory.refresh()

    def caught_up(self) -> None:
        self._tracker.report()
        self._alternatives.prune(self._claims.values())

    def unsure_until(self) -> float:
        return self._writes.unsure_until()

    def _as_waiting(self, pod: Pod, task: TaskGroup, extended: ExtendedClaim | None) -> TaskGroup:
        self._pending.add(pod)
        self._uncharge(pod)
        claims = self._pending.usable_claims(pod)
        if allowed := tuple(filter(None, map(_allowed_nodes, claims))):
            constraints = task.constraints or UNCONSTRAINED
            nodes = replace(constraints.nodes, storage=constraints.nodes.storage + allowed)
            task = replace(task, constraints=replace(constraints, nodes=nodes))
        unallocated = [claim for claim in claims if not claim.status.allocation]
        if not (unallocated or extended):
            return task
        alternatives = self._alternatives.of(unallocated, extended, _may_share(pod))
        if _may_share(pod):
            self._pending.take_turn(pod, unallocated)
        return with_claims(task, alternatives, extended)

    def _as_bound(self, pod: Pod, task: TaskGroup, node: str) -> TaskGroup:
        self._binding.pop(pod.metadata.uid, None)
        self._pending.remove(pod)
        held = []
        for key in claim_keys(pod):
            allocation = self._tracker.allocation(key)
            if allocation and allocation.node in (None, node) and self._tracker.charge(key, pod, node):
                held += self._tracker.held(key)
            else:
                self._tracker.uncharge(key, pod)
        claim, devices = engine_claim(held, node)
        leaving = task.leaving or pod.metadata.uid in self._ended
        task = without_claimed(pod, task, claim.resources if held else None)
        return replace(task, claims=(claim,) if held else (), devices=devices, leaving=leaving)

    def _check_node(self, claims: Sequence[ResourceClaim], name: str) -> None:
        node = self.cluster.nodes.items.get(name)
        for claim in claims:
            allowed = _allowed_nodes(claim)
            if allowed and not (node and selects_node(allowed.nodes, name, node.metadata.labels)):
                raise MoorageError(f"claim {claim.key} has just been allocated on another node")

    def _is_about_to_be_freed(self, key: str, pod: Pod) -> bool:
        claim, charged, uid = self._claims.get(key), self._tracker.charged.get(key), pod.metadata.uid
        if not (claim and claim.status.allocation and charged and charged[0].metadata.uid == uid):
            return False
        others = {user.metadata.uid for user in self._users[key] if not user.is_finished} - {uid}
        is_used = any(each.uid in others or each.resource != "pods" for each in claim.status.reserved_for)
        return FINALIZER in claim.metadata.finalizers and not is_used

    async def _write(
        self, pod: Pod, in_flight: list[InFlight], allocated: list[ResourceClaim], extended: ExtendedClaim | None
    ) -> None:
        for claim in allocated:
            await self._writes.reserve(claim, pod)
        if extended:
            await self._writes.create(in_flight[-1])
        for each in in_flight:
            await self._writes.allocate(each)
        if extended or pod.status.extended_resource_claim_status:
            try:
                await self._writes.set_extended_status(pod, extended.status if extended else None)
            except ApiError as error:
                self._extended.note_refusal(error)
                raise
        for key in (*(claim.key for claim in allocated), *(each.claim.key for each in in_flight)):
            await wait_until_ready(self._tracker, key, lambda text: self._events.waits_for_devices(pod, text))

    def _uncharge(self, pod: Pod) -> None:
        binding = self._binding.pop(pod.metadata.uid, None)
        for key in (*claim_keys(pod), *(binding.keys if binding else ())):
            self._tracker.uncharge(key, pod)

    def _on_alternatives(self) -> None:
        self._pending.retranslate()
        self.cluster.has_dirty_placeholders = True

    def _on_claim(self, key: str) -> None:
        self._pending.on_claim(key)
        if key not in self._claims:
            self._writes.forget(key)
        charged = self._tracker.charged.get(key)
        for pod in (*self._users[key], *(charged[:1] if charged else ())):
            if pod.metadata.uid not in self._binding:
                self.cluster.retranslate_pod(pod.key)


def _chosen(alternatives: dict[Claim, Selection], place: Place) -> tuple[Claim, Selection]:
    """A placement names no claim where the task needs no claimable device."""
    claim = place.claim or next((each for each in alternatives if each.is_optional), None)
    if claim is None or claim not in alternatives:
        raise MoorageError(CHANGED)
    return claim, alternatives[claim]


def _may_share(pod: Pod) -> bool:
    """Only a claim that is not made from a template can be shared."""
    return any(entry.resource_claim_name for entry in pod.spec.resource_claims)


def _allowed_nodes(claim: ResourceClaim) -> AllowedNodes | None:
    selector = claim.status.allocation and claim.status.allocation.node_selector
    return AllowedNodes(selector.choice(), "a resource claim that is allocated elsewhere") if selector else None
