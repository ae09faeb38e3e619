"""The fields of Kubernetes' storage objects that a scheduler reads."""

from fractions import Fraction

import msgspec
from msgspec import field

from moorage.kubernetes.api.objects import Object, Part, Pod, Quantities, Requirements
from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.api.selectors import Expression, LabelSelector, NodeSelector

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
BETA_CLASS = "volume.beta.kubernetes.io/storage-class"
NO_PROVISIONER = "kubernetes.io/no-provisioner"


class Disk(Part):
    """The fields by which the built-in kinds of disk are told apart."""

    volume_id: str = field(default="", name="volumeID")
    pd_name: str = ""
    disk_uri: str = field(default="", name="diskURI")
    iqn: str = ""
    monitors: tuple[str, ...] = ()
    pool: str = ""
    image: str = ""
    read_only: bool = False

    @property
    def handle(self) -> str:
        return self.volume_id or self.pd_name or self.disk_uri or self.iqn


class Source(Part):
    """What both a pod's own volume and a persistent volume may be."""

    aws_elastic_block_store: Disk | None = None
    gce_persistent_disk: Disk | None = None
    azure_disk: Disk | None = None
    cinder: Disk | None = None
    portworx_volume: Disk | None = None
    iscsi: Disk | None = None
    rbd: Disk | None = None


class ClaimSource(Part):
    claim_name: str


class PodVolume(Source):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Part | None = None

    def claim_key(self, pod: Pod) -> str | None:
        if self.persistent_volume_claim:
            return f"{pod.metadata.namespace}/{self.persistent_volume_claim.claim_name}"
        return f"{pod.key}-{self.name}" if self.ephemeral else None


_decode_volumes = msgspec.json.Decoder(list[PodVolume]).decode


def storage_of(pod: Pod) -> list[PodVolume]:
    """The pod's claims and disks, without its tokens, ConfigMaps and the like."""
    volumes = _decode_volumes(pod.spec.volumes) if pod.spec.volumes else ()
    return [volume for volume in volumes if volume != PodVolume(name=volume.name)]


class ClaimSpec(Part):
    access_modes: frozenset[str] = frozenset()
    selector: LabelSelector | None = None
    resources: Requirements = field(default_factory=Requirements)
    volume_name: str = ""
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""


class Phase(Part):
    phase: str = ""


class Claim(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/persistentvolumeclaims/{self.metadata.name}"

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(BETA_CLASS, self.spec.storage_class_name)

    @property
    def size(self) -> Fraction:
        return quantity_value(self.spec.resources.requests.get("storage", "0"))

    @property
    def is_bound(self) -> bool:
        return bool(self.spec.volume_name) and BIND_COMPLETED in self.metadata.annotations


class ClaimReference(Part):
    namespace: str = ""
    name: str = ""
    uid: str = ""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class CsiSource(Part):
    driver: str
    volume_handle: str


class VolumeAffinity(Part):
    required: NodeSelector | None = None


class VolumeSpec(Source):
    csi: CsiSource | None = None
    capacity: Quantities = field(default_factory=dict)
    access_modes: frozenset[str] = frozenset()
    claim_ref: ClaimReference | None = None
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""
    node_affinity: VolumeAffinity = field(default_factory=VolumeAffinity)


class PersistentVolume(Object):
    spec: VolumeSpec = field(default_factory=VolumeSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def path(self) -> str:
        return f"/api/v1/persistentvolumes/{self.metadata.name}"

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(BETA_CLASS, self.spec.storage_class_name)

    @property
    def size(self) -> Fraction:
        return quantity_value(self.spec.capacity.get("storage", "0"))


class TopologyTerm(Part):
    match_label_expressions: tuple[Expression, ...] = ()


class StorageClass(Object):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class DriverSpec(Part):
    storage_capacity: bool = False


class CsiDriver(Object):
    spec: DriverSpec = field(default_factory=DriverSpec)


class StorageCapacity(Object):
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: str | None = None
    maximum_volume_size: str | None = None


class Allocatable(Part):
    count: int | None = None


class NodeDriver(Part):
    name: str
    allocatable: Allocatable = field(default_factory=Allocatable)


class CsiNodeSpec(Part):
    drivers: tuple[NodeDriver, ...] | None = None


class CsiNode(Object):
    spec: CsiNodeSpec = field(default_factory=CsiNodeSpec)


class AttachmentSource(Part):
    persistent_volume_name: str = ""


class AttachmentSpec(Part):
    attacher: str = ""
    node_name: str = ""
    source: AttachmentSource = field(default_factory=AttachmentSource)


class Attachment(Object):
    spec: AttachmentSpec = field(default_factory=AttachmentSpec)
