"""The gang that a pod declares in its annotations."""

from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.pod_requests import PODS
from moorage.kubernetes.api.quantity import amounts_of
from moorage.kubernetes.context import labels
from moorage.model.errors import MoorageError
from moorage.model.events import GangSpec
from moorage.model.quantity import largest_amount

# A gang is planned in one step, which must stay far shorter than the Lease.
MAX_MEMBERS = 20_000
MAX_TIMEOUT_SECONDS = 10**9

# Where the keys are the user's own, and keep their letter case.
_FREE_MAPS = {"minResource", "labels", "annotations", "nodeSelector", "matchLabels"}
_FIELDS = {
    name.lower(): name
    for name in _FREE_MAPS.union(
        ("name", "minMember", "tolerations", "tolerationSeconds", "key", "operator", "value", "values", "effect"),
        ("affinity", "nodeAffinity", "podAffinity", "podAntiAffinity", "weight", "preference", "podAffinityTerm"),
        ("requiredDuringSchedulingIgnoredDuringExecution", "preferredDuringSchedulingIgnoredDuringExecution"),
        ("nodeSelectorTerms", "matchExpressions", "matchFields", "labelSelector", "namespaces", "namespaceSelector"),
        ("topologySpreadConstraints", "topologyKey", "maxSkew", "minDomains", "whenUnsatisfiable"),
        ("matchLabelKeys", "mismatchLabelKeys", "nodeAffinityPolicy", "nodeTaintsPolicy"),
    )
}


class MalformedAnnotation(MoorageError):
    def __init__(self, key: str, cause: object) -> None:
        super().__init__(f"the annotation {key} is malformed: {cause}")


class Role(Struct, frozen=True, rename="camel"):
    """One task group."""

    name: Annotated[str, Meta(min_length=1, max_length=253)]
    min_member: Annotated[int, Meta(ge=0, le=MAX_MEMBERS)]
    min_resource: dict[str, str | int | float]
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []
    affinity: dict[str, Any] = {}
    topology_spread_constraints: list[dict[str, Any]] = []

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
        }
        return {name: value for name, value in fields.items() if value}


def declared_roles(pod: Pod) -> dict[str, Role]:
    """The task groups by name; none if the pod declares no gang. Raises MalformedAnnotation."""
    text = pod.metadata.annotations.get(labels.TASK_GROUPS)
    return _read_roles(text) if text else {}


def gang_parameters(pod: Pod) -> tuple[GangSpec, list[str]]:
    """The gang's style and timeout, and the words that were not understood, for which the defaults stand."""
    gang, ignored = GangSpec(style="soft"), []
    evict = None
    for word in pod.metadata.annotations.get(labels.GANG_PARAMETERS, "").split():
        match word.split("="):
            case ["gangSchedulingStyle", "Hard" | "Soft" as style]:
                gang = msgspec.structs.replace(gang, style=style.lower())
            case ["placeholderTimeoutInSeconds", seconds] if seconds.isdecimal() and len(seconds) < 20:
                gang = msgspec.structs.replace(gang, timeout=min(int(seconds), MAX_TIMEOUT_SECONDS) or gang.timeout)
            case ["evictIfBroken", "true" | "false" as choice]:
                evict = choice == "true"
            case _:
                ignored.append(word)
    return msgspec.structs.replace(gang, evict_if_broken=gang.style == "hard" if evict is None else evict), ignored


@lru_cache(maxsize=256)
def _read_roles(text: str) -> dict[str, Role]:
    try:
        roles = msgspec.convert(_canonical_fields(msgspec.json.decode(text)), list[Role])
        _check(roles)
    except (ValueError, msgspec.DecodeError) as error:
        raise MalformedAnnotation(labels.TASK_GROUPS, error) from None
    except RecursionError:
        raise MalformedAnnotation(labels.TASK_GROUPS, "it is nested too deeply") from None
    # KubeRay writes a worker group that scales from zero as a group without members.
    return {role.name: role for role in roles if role.min_member}


def _canonical_fields(value: Any) -> Any:
    """YuniKorn takes field names in any letter case, null for absent, and fields that it does not know."""
    if isinstance(value, list):
        return [_canonical_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {_FIELDS.get(name.lower()): inner for name, inner in value.items() if inner is not None}
    return {name: inner if name in _FREE_MAPS else _canonical_fields(inner) for name, inner in fields.items() if name}


def _check(roles: list[Role]) -> None:
    names: set[str] = set()
    totals: dict[str, int] = {}
    for role in roles:
        if role.name in names:
            raise ValueError(f"two groups are called `{role.name}`")
        names.add(role.name)
        if PODS in role.min_resource:
            raise ValueError(f"group `{role.name}`: minResource may not name `pods`")
        for resource, size in amounts_of({name: str(size) for name, size in role.min_resource.items()}).items():
            totals[resource] = totals.get(resource, 0) + size * role.min_member
            if totals[resource] > largest_amount(resource):
                raise ValueError(f"group `{role.name}`: the gang's total of {resource} does not fit in 63 bits")
    if sum(role.min_member for role in roles) > MAX_MEMBERS:
        raise ValueError(f"a gang may declare at most {MAX_MEMBERS:,} members")
