"""Turns storage into constraints on pods and limits on nodes, and has them read again when storage changes."""

from collections import Counter
from collections.abc import Awaitable, Iterator

from msgspec.structs import replace

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import Node, Object, Pod
from moorage.kubernetes.api.selectors import named
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import Plugin, PodMustWait
from moorage.kubernetes.plugins.volumes.binding import ClaimBinder
from moorage.kubernetes.plugins.volumes.disks import attached_as, driver_of, inline_volumes, reaches_of
from moorage.kubernetes.plugins.volumes.objects import (
    NO_PROVISIONER,
    Attachment,
    Claim,
    CsiDriver,
    CsiNode,
    PersistentVolume,
    StorageCapacity,
    StorageClass,
    storage_of,
)
from moorage.kubernetes.plugins.volumes.storage import HOSTNAME, Choice, Storage, claim_keys, hosts_of, is_free
from moorage.kubernetes.plugins.volumes.supply import Supply
from moorage.model.constraints import ATTACH_LIMIT, UNCONSTRAINED, AllowedNodes, Volume
from moorage.model.decisions import Place
from moorage.model.errors import MoorageError
from moorage.model.events import SetForeign, SetNode, TaskGroup

# A node's free local volumes of one class are a limit like a driver's, so that the engine never sends more claims to
# a node than it has volumes, not even within one gang.
FREE_VOLUMES = "free volumes of class "


class Volumes(Plugin):
    def __init__(self, cluster: Cluster, client: Client) -> None:
        super().__init__(cluster)
        self._storage = storage = Storage(cluster)
        self._supply = Supply(storage, cluster.nodes.items)
        self._binder = ClaimBinder(cluster, client, storage, self._supply, self._on_choice)
        self._pods_by_class: dict[str, set[str]] = {}
        """By storage class, the pods whose last translation depends on its supply."""
        storage.claims.handlers.append(self._on_claim)
        storage.volumes.handlers.append(self._on_volume)
        storage.classes.handlers.append(self._on_class)
        storage.drivers.handlers.append(self._on_driver)
        storage.capacities.handlers.append(self._on_capacity)
        storage.csi_nodes.handlers.append(self._on_csi_node)
        storage.attachments.handlers.append(self._on_attachment)
        cluster.nodes.handlers.append(self._on_node)
        cluster.pods.handlers.append(self._on_pod)

    def amend_node(self, node: Node, event: SetNode) -> SetNode:
        free = self._storage.free_by_host[node.metadata.labels.get(HOSTNAME)]
        limits = dict(Counter(FREE_VOLUMES + volume.class_name for volume in free))
        csi_node = self._storage.csi_nodes.items.get(node.key)
        for driver in (csi_node and csi_node.spec.drivers) or ():
            if driver.allocatable.count is not None:
                limits[driver.name] = driver.allocatable.count - self._unused_attachments(node.key, driver.name)
        labels = {ATTACH_LIMIT + driver: str(limit) for driver, limit in limits.items()}
        return replace(event, labels=(event.labels or {}) | labels) if labels else event

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        if not storage_of(pod):
            return task
        constraints = task.constraints or UNCONSTRAINED
        try:
            reaches, local_claims = self._needs(pod)
        except PodMustWait:
            if task.node is None:
                raise
            reaches, local_claims = (), ()
        nodes = replace(constraints.nodes, storage=reaches)
        return replace(task, constraints=replace(constraints, nodes=nodes, volumes=(*self._used(pod), *local_claims)))

    def amend_foreign(self, pod: Pod, event: SetForeign) -> SetForeign:
        volumes = tuple(self._used(pod))
        if not volumes:
            return event
        return replace(event, constraints=replace(event.constraints or UNCONSTRAINED, volumes=volumes))

    def before_bind(self, pod: Pod, place: Place) -> Awaitable[None] | None:
        if not claim_keys(pod):
            return None
        if place.node not in self.cluster.nodes.items:
            raise MoorageError(f"node {place.node} is gone")
        return self._binder.begin(pod, self.cluster.nodes.items[place.node])

    def bind_abandoned(self, pod: Pod) -> None:
        self._binder.withdraw(pod)

    def forget(self, pod: Pod) -> None:
        self._binder.withdraw(pod)

    def _used(self, pod: Pod) -> Iterator[Volume]:
        """What the pod takes from others, wherever it runs."""
        for source in storage_of(pod):
            yield from inline_volumes(source)
            claim = self._storage.claims.items.get(source.claim_key(pod) or "")
            if claim is None:
                continue
            if "ReadWriteOncePod" in claim.spec.access_modes:
                yield Volume(claim.key, exclusive="cluster")
            if volume := self._storage.volumes.items.get(claim.spec.volume_name):
                yield from filter(None, [attached_as(volume)])
            elif (known := self._storage.classes.items.get(claim.class_name)) and known.provisioner != NO_PROVISIONER:
                yield Volume(claim.key, driver_of(known))

    def _needs(self, pod: Pod) -> tuple[tuple[AllowedNodes, ...], tuple[Volume, ...]]:
        """Where the pod's claims can be met, and those of them that will use up a free local volume."""
        claims = [self._storage.usable_claim(key) for key in claim_keys(pod)]
        self._check_ephemeral_owners(pod)
        open_claims = [claim for claim in claims if self._storage.is_open(claim)]
        for claim in open_claims:
            self._pods_by_class.setdefault(claim.class_name, set()).add(pod.key)
        settled = [reach for claim in claims if claim not in open_claims for reach in self._settled_reaches(claim)]
        # Nobody will bind the claims of a pod that got its node without a scheduler.
        local = [] if pod.spec.node_name else filter(self._takes_local, claims)
        return (
            tuple(dict.fromkeys([*settled, *self._supply.reaches(open_claims)])),
            tuple(Volume(claim.key, FREE_VOLUMES + claim.class_name) for claim in local),
        )

    def _check_ephemeral_owners(self, pod: Pod) -> None:
        for source in storage_of(pod):
            if source.ephemeral and (key := source.claim_key(pod)):
                owners = self._storage.claims.items[key].metadata.owner_references
                if not any(owner.controller and owner.uid == pod.metadata.uid for owner in owners):
                    raise PodMustWait(f"persistent volume claim {key} was not made for this pod")

    def _settled_reaches(self, claim: Claim) -> list[AllowedNodes]:
        if volume := self._storage.pending_volume(claim):
            return list(reaches_of(volume))
        if claim.spec.volume_name:
            raise PodMustWait(f"persistent volume {claim.spec.volume_name} of claim {claim.key} does not exist")
        selected = AllowedNodes(named([self._storage.selected_node(claim) or ""]), "volume being made for another node")
        return [selected, *self._supply.offer(claim).provisioning]

    def _takes_local(self, claim: Claim) -> bool:
        """An assumed volume still counts as free on its node, so its claim still counts against that."""
        if choice := self._storage.assumed.get(claim.key):
            return bool(choice.volume and hosts_of(choice.volume))
        if not self._storage.is_open(claim):
            return False
        is_static = self._storage.classes.items[claim.class_name].provisioner == NO_PROVISIONER
        return is_static and None not in self._supply.offer(claim).free

    def _unused_attachments(self, node: str, driver: str) -> int:
        """How many volumes are still attached to the node although no pod there uses them."""
        storage, count = self._storage, 0
        for attachment in storage.attachments_by_node[node]:
            name = attachment.spec.source.persistent_volume_name
            volume = storage.volumes.items.get(name)
            if attachment.spec.attacher == driver and volume and volume.spec.csi:
                users = [pod for claim in storage.claims_by_volume[name] for pod in storage.pods_by_claim[claim.key]]
                count += not any(pod.spec.node_name == node and not pod.is_finished for pod in users)
        return count

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        key = _either(old, new).key
        choice = self._storage.assumed.get(key)
        if choice and not (choice.volume and new):
            del self._storage.assumed[key]
            if choice.volume:
                self._supply_changed(choice.volume.class_name)
        self._claim_changed(key)

    def _on_volume(self, old: PersistentVolume | None, new: PersistentVolume | None) -> None:
        storage, name = self._storage, _either(old, new).key
        keys = {claim.key for claim in storage.claims_by_volume[name]}
        for volume in filter(None, (old, new)):
            if volume.spec.claim_ref:
                keys.add(volume.spec.claim_ref.key)
            if is_free(volume):
                self._supply_changed(volume.class_name)
                for node in (node for host in hosts_of(volume) for node in storage.nodes_by_host[host]):
                    self.cluster.retranslate_node(node.key)
        if old and is_free(old):
            for key in [key for key, choice in storage.assumed.items() if choice.volume is old]:
                del storage.assumed[key]
                keys.add(key)
        for key in sorted(keys):
            self._claim_changed(key)

    def _on_choice(self, choice: Choice) -> None:
        if choice.volume:
            self._supply_changed(choice.claim.class_name, keep_offers=True)
        self._claim_changed(choice.claim.key)

    def _on_class(self, old: StorageClass | None, new: StorageClass | None) -> None:
        self._class_changed(_either(old, new).key)

    def _on_driver(self, old: CsiDriver | None, new: CsiDriver | None) -> None:
        for name, storage_class in self._storage.classes.items.items():
            if storage_class.provisioner == _either(old, new).key:
                self._class_changed(name)

    def _on_capacity(self, old: StorageCapacity | None, new: StorageCapacity | None) -> None:
        for capacity in filter(None, (old, new)):
            self._supply_changed(capacity.storage_class_name)

    def _on_csi_node(self, old: CsiNode | None, new: CsiNode | None) -> None:
        self.cluster.retranslate_node(_either(old, new).key)

    def _on_attachment(self, old: Attachment | None, new: Attachment | None) -> None:
        for attachment in filter(None, (old, new)):
            self.cluster.retranslate_node(attachment.spec.node_name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if not (old and new and old.metadata.labels == new.metadata.labels):
            self._supply.forget_reaches()
            for name in list(self._pods_by_class):
                self._supply_changed(name, keep_offers=True)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod and pod.spec.node_name and self._storage.attachments.items and claim_keys(pod):
            self.cluster.retranslate_node(pod.spec.node_name)
        if old and not new:
            for pods in self._pods_by_class.values():
                pods.discard(old.key)

    def _class_changed(self, name: str) -> None:
        self._supply.forget()
        for claim in self._storage.unbound_by_class[name]:
            self._claim_changed(claim.key)

    def _supply_changed(self, class_name: str, *, keep_offers: bool = False) -> None:
        (self._supply.forget_reaches if keep_offers else self._supply.forget)()
        for key in sorted(self._pods_by_class.pop(class_name, ())):
            self.cluster.retranslate_pod(key)

    def _claim_changed(self, key: str) -> None:
        for pod in self._storage.pods_by_claim[key]:
            self.cluster.retranslate_pod(pod.key)
            self._binder.claim_changed(pod)


def _either(old: Object | None, new: Object | None) -> Object:
    changed = new or old
    assert changed
    return changed
