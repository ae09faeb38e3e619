"""The objects of `resource.k8s.io`, as far as a scheduler reads and writes them."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from msgspec import Raw, Struct, field

from moorage.kubernetes.api.objects import ABSENT, Condition, Object, Part, Pod
from moorage.kubernetes.api.selectors import NodeSelector
from moorage.model.errors import MoorageError

GROUP = "resource.k8s.io"
API = f"/apis/{GROUP}/v1"
FINALIZER = "resource.kubernetes.io/delete-protection"
IMPLICIT_PREFIX = "deviceclass.resource.kubernetes.io/"
"""Followed by a class's name, an extended resource that the class always serves."""
MAX_DEVICES_PER_CLAIM = 32
MAX_CONSUMERS = 256

Address = tuple[str, str, str]
"""A device's driver, pool and name."""
PoolKey = tuple[str, str]
"""A pool's driver and name."""


class SelectorError(MoorageError):
    """A CEL selector does not compile, or fails on a device."""


class ValidRange(Part):
    min: str | None = None
    max: str | None = None
    step: str | None = None


class RequestPolicy(Part):
    default: str | None = None
    valid_values: tuple[str, ...] = ()
    valid_range: ValidRange | None = None


class Capacity(Part):
    value: str
    request_policy: RequestPolicy | None = None


class Counter(Part):
    value: str


class CounterSet(Part):
    name: str
    counters: dict[str, Counter] = field(default_factory=dict)


class CounterConsumption(Part):
    counter_set: str
    counters: dict[str, Counter] = field(default_factory=dict)
    compatibility_groups: tuple[str, ...] = ()


class DeviceTaint(Part):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSelection(Part, kw_only=True):
    """The nodes from which a slice's devices, or one device, can be used."""

    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False


class ListedDevice(NodeSelection):
    name: str
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each has one entry, such as `{"int": 3}`."""
    capacity: dict[str, Capacity] = field(default_factory=dict)
    taints: tuple[DeviceTaint, ...] = ()
    consumes_counters: tuple[CounterConsumption, ...] = ()
    allow_multiple_allocations: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    node_allocatable_resource_mappings: dict[str, Any] = field(default_factory=dict)
    node_allocatable_resources: dict[str, Any] = field(default_factory=dict)


class PoolInfo(Part):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(NodeSelection):
    driver: str
    pool: PoolInfo
    per_device_node_selection: bool = False
    shared_counters: tuple[CounterSet, ...] = ()
    devices: tuple[ListedDevice, ...] | None = None

    @property
    def listed(self) -> tuple[ListedDevice, ...]:
        return self.devices or ()


class ResourceSlice(Object):
    spec: SliceSpec
    api_version: ClassVar[str] = f"{GROUP}/v1"

    @property
    def pool(self) -> PoolKey:
        return self.spec.driver, self.spec.pool.name


class Strict(Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True, frozen=True, gc=False):
    """Part of what a claim asks for. A field that is not listed is an unsupported feature, so it is never skipped."""


class Expression(Strict, frozen=True):
    expression: str


class DeviceSelector(Strict, frozen=True):
    cel: Expression


class DeviceToleration(Struct, rename="camel", omit_defaults=True, frozen=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None

    def tolerates(self, taint: DeviceTaint) -> bool:
        has_value = self.operator == "Exists" or (self.operator == "Equal" and self.value == taint.value)
        return has_value and self.key in ("", taint.key) and self.effect in ("", taint.effect)


class CapacityRequests(Strict, frozen=True):
    requests: dict[str, str] | None = None


class ExactRequest(Strict, frozen=True):
    device_class_name: str
    name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: CapacityRequests = CapacityRequests()


class DeviceRequest(Strict, frozen=True):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()

    def choices(self) -> dict[str, ExactRequest]:
        """By the name that an allocation gives each, in order of preference."""
        if self.exactly:
            return {self.name: self.exactly}
        return {f"{self.name}/{choice.name}": choice for choice in self.first_available}


class DeviceConstraint(Strict, frozen=True):
    match_attribute: str = ""
    distinct_attribute: str = ""
    requests: tuple[str, ...] = ()

    @property
    def attribute(self) -> str:
        return self.match_attribute or self.distinct_attribute


class DeviceClaim(Strict, frozen=True):
    listed: tuple[DeviceRequest, ...] | None = field(default=None, name="requests")
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[dict[str, Any], ...] = ()

    @property
    def requests(self) -> tuple[DeviceRequest, ...]:
        return self.listed or ()


class ClaimSpec(Strict, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class ClassSpec(Part):
    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[dict[str, Any], ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Object):
    spec: ClassSpec = field(default_factory=ClassSpec)


class TaintSelector(Part):
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class_name: str | None = None
    selectors: tuple[DeviceSelector, ...] = ()


class TaintRuleSpec(Part):
    taint: DeviceTaint
    device_selector: TaintSelector = field(default_factory=TaintSelector)


class DeviceTaintRule(Object):
    spec: TaintRuleSpec


class Result(Part):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    share_id: str = field(default="", name="shareID")
    consumed_capacity: dict[str, str] = field(default_factory=dict)
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()

    @property
    def address(self) -> Address:
        return self.driver, self.pool, self.device


class AllocatedDevices(Part):
    results: tuple[Result, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class Allocation(Part):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)
    node_selector: NodeSelector | None = None
    allocation_timestamp: datetime | None = None

    @property
    def occupying(self) -> list[Result]:
        """The results that take a device or a share of one. Those with admin access take nothing."""
        return [result for result in self.devices.results if not result.admin_access]

    @property
    def addresses(self) -> set[Address]:
        return {result.address for result in self.occupying}

    @property
    def node(self) -> str | None:
        """The node that the selector names, if it names exactly one."""
        terms = self.node_selector.node_selector_terms if self.node_selector else ()
        names = [name for term in terms for each in term.match_fields if each.operator == "In" for name in each.values]
        return names[0] if len(names) == 1 else None


class Consumer(Part):
    resource: str
    name: str
    uid: str
    api_group: str = ""


class DeviceStatus(Part):
    driver: str
    pool: str
    device: str
    share_id: str = field(default="", name="shareID")
    conditions: tuple[Condition, ...] | None = None


class ClaimStatus(Part):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()
    devices: tuple[DeviceStatus, ...] = ()


class ResourceClaim(Object):
    """Claims of one template repeat their `spec`, so it stays JSON and is decoded once."""

    spec: Raw = ABSENT
    status: ClaimStatus = field(default_factory=ClaimStatus)

    def __post_init__(self) -> None:
        self.spec = self.spec.copy()  # A view would keep the whole page of its list alive.

    @property
    def path(self) -> str:
        return f"{API}/namespaces/{self.metadata.namespace}/resourceclaims/{self.metadata.name}"

    def is_reserved_for(self, pod: Pod) -> bool:
        return any(consumer.uid == pod.metadata.uid for consumer in self.status.reserved_for)


class TemplateSpec(Part):
    spec: Raw = ABSENT

    def __post_init__(self) -> None:
        self.spec = self.spec.copy()


class ResourceClaimTemplate(Object):
    spec: TemplateSpec = field(default_factory=TemplateSpec)


def listed_claim_keys(pod: Pod) -> list[str]:
    """The claims in the pod's spec, each once. Those of templates are known only when the controller has made them."""
    if not pod.spec.resource_claims:
        return []
    names = (entry.resource_claim_name for entry in pod.spec.resource_claims + pod.status.resource_claim_statuses)
    return [f"{pod.metadata.namespace}/{name}" for name in dict.fromkeys(names) if name]


def claim_keys(pod: Pod) -> list[str]:
    """The listed claims, and the one that a scheduler has made for the pod's extended resources."""
    keys, extended = listed_claim_keys(pod), pod.status.extended_resource_claim_status
    return [*keys, f"{pod.metadata.namespace}/{extended.resource_claim_name}"] if extended else keys


def qualified(name: str, driver: str) -> str:
    """The name of an attribute or a capacity with its domain, which is the driver's name unless another is given."""
    return name if "/" in name else f"{driver}/{name}"


def device_id(address: Address, node: str) -> str:
    """A pool is usually named after its node. Leaving that out makes equal nodes equal to the engine."""
    driver, pool, name = address
    return f"{driver}/{name}" if pool == node else f"{driver}/{pool}/{name}"
