"""The fields of Kubernetes objects that a scheduler reads. Decoding skips all the others."""

from datetime import UTC, datetime
from typing import ClassVar

from msgspec import Raw, Struct, field

Quantities = dict[str, str]

ABSENT = Raw()
MIRROR = "kubernetes.io/config.mirror"


def micro_time(moment: datetime) -> str:
    """A time in UTC with exactly six decimals, which Leases and Events demand."""
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Part(Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class Owner(Part):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Part):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime = datetime.fromtimestamp(0, UTC)
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()


class Object(Part):
    api_version: ClassVar[str] = "v1"
    metadata: Metadata

    @property
    def key(self) -> str:
        """`namespace/name`, or the name of an object that has no namespace."""
        metadata = self.metadata
        return f"{metadata.namespace}/{metadata.name}" if metadata.namespace else metadata.name


class Condition(Part):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""


class Requirements(Part):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(Part):
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(Part):
    name: str = ""
    resources: Requirements = field(default_factory=Requirements)
    restart_policy: str = ""
    ports: tuple[Port, ...] = ()


class Named(Part):
    name: str = ""


class PodClaim(Part):
    """An entry of `spec.resourceClaims` or of `status.resourceClaimStatuses`."""

    name: str
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class SchedulingGroup(Part):
    pod_group_name: str = ""


class PodSpec(Part):
    """The `Raw` fields stay JSON, empty when absent. Pods of one workload repeat them, so readers cache by the text."""

    scheduler_name: str = ""
    node_name: str = ""
    service_account_name: str = ""
    restart_policy: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Requirements | None = None
    overhead: Quantities | None = None
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    scheduling_gates: tuple[Named, ...] = ()
    scheduling_group: SchedulingGroup | None = None
    image_pull_secrets: tuple[Named, ...] = ()
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int = 30
    resource_claims: tuple[PodClaim, ...] = ()
    node_selector: dict[str, str] = {}
    affinity: Raw = ABSENT
    tolerations: Raw = ABSENT
    topology_spread_constraints: Raw = ABSENT
    volumes: Raw = ABSENT

    def __post_init__(self) -> None:
        # A Raw is a view, and would keep alive the whole page of the list that it came in.
        self.affinity = self.affinity.copy()
        self.tolerations = self.tolerations.copy()
        self.topology_spread_constraints = self.topology_spread_constraints.copy()
        self.volumes = self.volumes.copy()


class ContainerStatus(Part):
    name: str = ""
    allocated_resources: Quantities | None = None
    resources: Requirements | None = None


class RequestMapping(Part):
    container_name: str
    resource_name: str
    request_name: str


class ExtendedClaimStatus(Part):
    """Which requests of which resource claim serve the containers' extended resources."""

    resource_claim_name: str
    request_mappings: tuple[RequestMapping, ...] = ()


class PodStatus(Part):
    phase: str = ""
    reason: str = ""
    message: str = ""
    resize: str = ""
    qos_class: str = ""
    nominated_node_name: str = ""
    start_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: ExtendedClaimStatus | None = None


class Pod(Object):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"

    @property
    def is_finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.metadata.owner_references if owner.controller), None)

    @property
    def is_mirror(self) -> bool:
        """It only shows a static pod, which its kubelet runs from a file. Deleting it frees nothing."""
        return MIRROR in self.metadata.annotations

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.status.conditions if condition.type == kind), None)


class NodeTaint(Part):
    key: str
    value: str = ""
    effect: str = ""


class NodeSpec(Part):
    unschedulable: bool = False
    taints: tuple[NodeTaint, ...] = ()


class NodeStatus(Part):
    capacity: Quantities = {}
    allocatable: Quantities = {}


class Node(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def placement_fields(self) -> object:
        """What decides whether a pod may run here, to compare two versions of the node by."""
        return self.spec, self.status.allocatable, self.metadata.labels


class Namespace(Object):
    pass


class PriorityClass(Object):
    value: int = 0


class ConfigMap(Object):
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}
