"""The objects of `resource.k8s.io/v1`, as far as a scheduler reads them."""

from typing import Any, Literal

from msgspec import Raw, Struct, field

from moorage.kubernetes.api.objects import ABSENT, Object, Part, Pod
from moorage.kubernetes.api.selectors import NodeSelector

API = "/apis/resource.k8s.io/v1"
FINALIZER = "resource.kubernetes.io/delete-protection"
MAX_DEVICES_PER_CLAIM = 32
MAX_CONSUMERS = 256

Address = tuple[str, str, str]
"""A device's driver, pool and name."""


class Capacity(Part):
    value: str


class DeviceTaint(Part):
    effect: str = ""


class ListedDevice(Part):
    name: str
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each has one entry, such as `{"int": 3}`."""
    capacity: dict[str, Capacity] = field(default_factory=dict)
    taints: tuple[DeviceTaint, ...] = ()
    consumes_counters: tuple[Any, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    allow_multiple_allocations: bool = False


class Pool(Part):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Part):
    driver: str
    pool: Pool
    node_name: str = ""
    devices: tuple[ListedDevice, ...] | None = None

    @property
    def listed(self) -> tuple[ListedDevice, ...]:
        return self.devices or ()


class ResourceSlice(Object):
    spec: SliceSpec

    @property
    def pool(self) -> tuple[str, str]:
        return self.spec.driver, self.spec.pool.name


class Strict(Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    """Part of what a claim asks for. A field that is not listed is a feature that we lack, so it is never skipped."""


class Expression(Strict):
    expression: str


class DeviceSelector(Strict):
    cel: Expression


class ExactRequest(Strict):
    device_class_name: str
    name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    count: int = 1
    admin_access: bool = False


class DeviceRequest(Strict):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()

    def choices(self) -> dict[str, ExactRequest]:
        """By the name that an allocation gives each, in order of preference."""
        if self.exactly:
            return {self.name: self.exactly}
        return {f"{self.name}/{choice.name}": choice for choice in self.first_available}


class DeviceConstraint(Strict):
    match_attribute: str
    requests: tuple[str, ...] = ()


class DeviceClaim(Strict):
    listed: tuple[DeviceRequest, ...] | None = field(default=None, name="requests")
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[dict[str, Any], ...] = ()

    @property
    def requests(self) -> tuple[DeviceRequest, ...]:
        return self.listed or ()


class ClaimSpec(Strict):
    devices: DeviceClaim = field(default_factory=DeviceClaim)


class ClassSpec(Part):
    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class DeviceClass(Object):
    spec: ClassSpec = field(default_factory=ClassSpec)


class Result(Part):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False


class AllocatedDevices(Part):
    results: tuple[Result, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class Allocation(Part):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)
    node_selector: NodeSelector | None = None

    @property
    def addresses(self) -> list[Address]:
        """Access for an administrator takes a device from nobody."""
        return [(one.driver, one.pool, one.device) for one in self.devices.results if not one.admin_access]

    @property
    def node(self) -> str | None:
        """The one node that it names."""
        terms = self.node_selector.node_selector_terms if self.node_selector else ()
        names = [name for term in terms for each in term.match_fields if each.operator == "In" for name in each.values]
        return names[0] if len(names) == 1 else None


class Consumer(Part):
    resource: str
    name: str
    uid: str
    api_group: str = ""


class ClaimStatus(Part):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(Object):
    """Claims of one template repeat their `spec`, so it stays JSON and is read once."""

    spec: Raw = ABSENT
    status: ClaimStatus = field(default_factory=ClaimStatus)

    def __post_init__(self) -> None:
        self.spec = self.spec.copy()  # A view would keep the whole page of its list alive.

    @property
    def path(self) -> str:
        return f"{API}/namespaces/{self.metadata.namespace}/resourceclaims/{self.metadata.name}"

    def is_reserved_for(self, pod: Pod) -> bool:
        return any(consumer.uid == pod.metadata.uid for consumer in self.status.reserved_for)


def claim_keys(pod: Pod) -> list[str]:
    """Its claims, each once. Those of templates are known only when the controller has made them."""
    if not pod.spec.resource_claims:
        return []
    names = (entry.resource_claim_name for entry in pod.spec.resource_claims + pod.status.resource_claim_statuses)
    return [f"{pod.metadata.namespace}/{name}" for name in dict.fromkeys(names) if name]


def resource_of(driver: str) -> str:
    """What a driver's devices count as: `gpu.nvidia.com` gives `nvidia.com/gpu`, and `dra.net` `dra.net/device`."""
    kind, _, vendor = driver.partition(".")
    return f"{vendor}/{kind}" if "." in vendor else f"{driver}/device"


def device_id(address: Address, node: str) -> str:
    """A pool is usually named after its node. Leaving that out makes equal nodes equal to the engine."""
    driver, pool, name = address
    return f"{driver}/{name}" if pool == node else f"{driver}/{pool}/{name}"
