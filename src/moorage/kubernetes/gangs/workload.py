"""A workload: pods that start together or not at all, whichever API says so."""

import zlib
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct

from moorage.kubernetes.api.objects import Pod, PodClaim
from moorage.kubernetes.api.pod_requests import PODS, pod_request
from moorage.kubernetes.context import labels
from moorage.model.events import GangSpec
from moorage.model.resources import NOTHING, Resources

# A gang is planned in one step, which must stay far shorter than the Lease.
MAX_MEMBERS = 20_000
MAX_TIMEOUT_SECONDS = 10**9

VOLCANO_TASK = "volcano.sh/task-spec"

Count = Annotated[int, Meta(ge=0, le=MAX_MEMBERS)]
Reference = tuple[str, str]
"""An object that a pod names: the name of its kind, and its key."""

# Pods beyond the minimum join the gang, and a lost member does not get the others evicted.
DEFAULT_RULES = GangSpec(open=True, evict_if_broken=False)


class Role(Struct, frozen=True, rename="camel"):
    """Equal members of a gang, as a task group or a pod template describes them."""

    name: Annotated[str, Meta(min_length=1, max_length=253)]
    min_member: Count
    min_resource: dict[str, str | int | float]
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []
    affinity: dict[str, Any] = {}
    topology_spread_constraints: list[dict[str, Any]] = []
    resource_claims: list[PodClaim] = []

    @property
    def requests(self) -> dict[str, str]:
        return {"cpu" if name == "vcore" else name: str(size) for name, size in self.min_resource.items()}

    def labels_under(self, declarer: Pod) -> dict[str, str]:
        """A member's labels: the group's own, and those that name its job and queue."""
        shared = (labels.APP_ID, labels.QUEUE, labels.PLAIN_APP_ID, labels.PLAIN_QUEUE, labels.SPARK_APP_ID)
        return self.labels | {key: value for key, value in declarer.metadata.labels.items() if key in shared}

    def pod_spec(self) -> dict[str, Any]:
        """The part of a member's spec that decides where it fits."""
        fields = {
            "containers": [{"name": "pause", "resources": {"requests": self.requests, "limits": self.requests}}],
            "nodeSelector": self.node_selector,
            "tolerations": self.tolerations,
            "affinity": self.affinity,
            "topologySpreadConstraints": self.topology_spread_constraints,
            "resourceClaims": self.resource_claims,
        }
        return {name: value for name, value in fields.items() if value}


def as_min_resource(resources: Resources) -> dict[str, str | int | float]:
    return {name: f"{amount}m" for name, amount in resources.items() if name != PODS}


def volcano_task_of(pod: Pod) -> str:
    return pod.metadata.annotations.get(VOLCANO_TASK) or pod.metadata.labels.get(VOLCANO_TASK, "")


def role_by_size(pod: Pod) -> str:
    """Without templates, pods of one size make a role, so that a replacement finds a placeholder of its own size."""
    size = zlib.crc32(repr(list(pod_request(pod).items())).encode())
    return f"{volcano_task_of(pod)[:63] or 'member'}-{size:08x}"


class Workload(Struct, frozen=True, kw_only=True):
    id: str | None = None
    """The job's id within its namespace. None for task groups, whose job is named by the app id."""
    title: str = ""
    """What messages call it, such as `PodGroup train`."""
    reference: Reference | None = None
    """What all of its pods name."""
    error: str | None = None
    """Why it cannot be read. Its pods wait."""

    roles: dict[str, Role] = {}
    """The members, if templates or task groups describe them."""
    role_of: Callable[[Pod], str | None] = role_by_size
    has_late_members: bool = False
    """Some pods of `roles` are created only once others run, so capacity is held for those that do not exist."""

    minimum: int = 0
    """Without `roles`: so many pods start together."""
    task_minimums: dict[str, int] = {}
    """Of those, so many of each Volcano task."""
    counts_succeeded: bool = True
    """Pods that have succeeded count towards the minimum."""
    min_resources: Resources = NOTHING
    """The total of the gang, with any members that do not exist yet."""

    rules: GangSpec = DEFAULT_RULES
    queue: str | None = None
    priority: int | None = None
    priority_class: str = ""
    """The PriorityClass that gives `priority`."""
