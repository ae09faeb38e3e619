"""The cluster's storage objects, indexed, together with the choices of ours that the API server has yet to confirm."""

from msgspec import Struct

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.plugins.volumes.disks import nodes_reaching
from moorage.kubernetes.plugins.volumes.objects import (
    SELECTED_NODE,
    Attachment,
    Claim,
    CsiDriver,
    CsiNode,
    PersistentVolume,
    StorageCapacity,
    StorageClass,
    storage_of,
)

STORAGE_API = "/apis/storage.k8s.io/v1"
HOSTNAME = "kubernetes.io/hostname"


class Choice(Struct, frozen=True):
    """How a claim is to be met: by this volume, or else by a new one for the node."""

    claim: Claim
    node: str
    volume: PersistentVolume | None = None

    @property
    def subject(self) -> Claim | PersistentVolume:
        """The object that the choice is written to."""
        return self.volume or self.claim


class Storage:
    def __init__(self, cluster: Cluster) -> None:
        self.claims = cluster.watch("/api/v1/persistentvolumeclaims", Claim)
        self.volumes = cluster.watch("/api/v1/persistentvolumes", PersistentVolume)
        self.classes = cluster.watch(f"{STORAGE_API}/storageclasses", StorageClass)
        self.drivers = cluster.watch(f"{STORAGE_API}/csidrivers", CsiDriver)
        self.csi_nodes = cluster.watch(f"{STORAGE_API}/csinodes", CsiNode)
        self.capacities = cluster.watch(f"{STORAGE_API}/csistoragecapacities", StorageCapacity)
        self.attachments = cluster.watch(f"{STORAGE_API}/volumeattachments", Attachment)

        self.pods_by_claim = Index(cluster.pods, claim_keys)
        self.nodes_by_host = Index(cluster.nodes, lambda node: [node.metadata.labels.get(HOSTNAME)])
        self.claims_by_volume = Index(self.claims, lambda claim: [claim.spec.volume_name])
        self.unbound_by_class = Index(self.claims, lambda claim: [] if claim.is_bound else [claim.class_name])
        self.volumes_by_claim = Index(self.volumes, lambda each: [ref.key] if (ref := each.spec.claim_ref) else [])
        self.free_by_class = Index(self.volumes, lambda volume: [volume.class_name] if is_free(volume) else [])
        self.free_by_host = Index(self.volumes, lambda volume: hosts_of(volume) if is_free(volume) else [])
        self.capacities_by_class = Index(self.capacities, lambda capacity: [capacity.storage_class_name])
        self.attachments_by_node = Index(self.attachments, lambda attachment: [attachment.spec.node_name])

        self.assumed: dict[str, Choice] = {}
        """By claim, from the moment of a choice until its subject next changes."""

    def usable_claim(self, key: str) -> Claim:
        """A claim that is bound, or that waits for its first consumer."""
        claim = self.claims.items.get(key)
        if claim is None:
            raise PodMustWait(f"persistent volume claim {key} does not exist")
        if claim.metadata.deletion_timestamp:
            raise PodMustWait(f"persistent volume claim {key} is being deleted")
        if claim.status.phase == "Lost":
            raise PodMustWait(f"persistent volume claim {key} has lost its volume {claim.spec.volume_name}")
        if not claim.is_bound:
            storage_class = self.classes.items.get(claim.class_name)
            if claim.class_name and not storage_class:
                raise PodMustWait(f"storage class {claim.class_name} of claim {key} does not exist")
            if not storage_class or storage_class.volume_binding_mode != "WaitForFirstConsumer":
                raise PodMustWait(f"persistent volume claim {key} is not bound yet")
        return claim

    def pending_volume(self, claim: Claim) -> PersistentVolume | None:
        """The volume that an unbound claim is about to get."""
        if claim.spec.volume_name:
            return self.volumes.items.get(claim.spec.volume_name)
        if choice := self.assumed.get(claim.key):
            return choice.volume
        for volume in self.volumes_by_claim[claim.key]:
            if (
                volume.spec.claim_ref
                and volume.spec.claim_ref.uid in ("", claim.metadata.uid)
                and satisfies(volume, claim)
            ):
                return volume
        return None

    def selected_node(self, claim: Claim) -> str | None:
        """The node for which a volume is being made."""
        choice = self.assumed.get(claim.key)
        return choice.node if choice and not choice.volume else claim.metadata.annotations.get(SELECTED_NODE)

    def is_open(self, claim: Claim) -> bool:
        """Whether the scheduler has yet to choose a volume or a node for the claim."""
        return not (claim.spec.volume_name or self.pending_volume(claim) or self.selected_node(claim))


def claim_keys(pod: Pod) -> list[str]:
    volumes = storage_of(pod)
    return list(dict.fromkeys(key for volume in volumes if (key := volume.claim_key(pod)))) if volumes else []


def is_free(volume: PersistentVolume) -> bool:
    return volume.status.phase == "Available" and not volume.spec.claim_ref and not volume.metadata.deletion_timestamp


def satisfies(volume: PersistentVolume, claim: Claim) -> bool:
    return (
        volume.size >= claim.size
        and volume.spec.volume_mode == claim.spec.volume_mode
        and volume.spec.volume_attributes_class_name == claim.spec.volume_attributes_class_name
        and not volume.metadata.deletion_timestamp
    )


def hosts_of(volume: PersistentVolume) -> frozenset[str]:
    """The hosts that a local volume is tied to, and none for any other volume."""
    hosts = [
        next((each.values for each in term if each.key == HOSTNAME and each.operator == "In"), frozenset())
        for term in nodes_reaching(volume)
    ]
    return frozenset().union(*hosts) if all(hosts) else frozenset()
