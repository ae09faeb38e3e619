"""YuniKorn's task groups: the gang that a pod declares in its annotations."""

from functools import lru_cache
from typing import Any

import msgspec

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.pod_requests import PODS
from moorage.kubernetes.api.quantity import amounts_of
from moorage.kubernetes.context import labels
from moorage.kubernetes.gangs.workload import MAX_MEMBERS, MAX_TIMEOUT_SECONDS, Role, Workload
from moorage.model.errors import MoorageError
from moorage.model.events import GangSpec
from moorage.model.quantity import largest_amount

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


def read_task_groups(pod: Pod) -> Workload | None:
    """Raises MalformedAnnotation."""
    roles = declared_roles(pod)
    if not roles:
        return None
    return Workload(roles=roles, role_of=task_group_of, has_late_members=True, rules=gang_parameters(pod)[0])


def task_group_of(pod: Pod) -> str | None:
    return pod.metadata.annotations.get(labels.TASK_GROUP_NAME)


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
