"""The three kinds of PodGroup: scheduler-plugins', Volcano's and Kubernetes' own. Each reader raises ValueError."""

from functools import lru_cache
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from moorage.kubernetes.api.objects import Part
from moorage.kubernetes.api.pod_requests import PODS
from moorage.kubernetes.api.quantity import amounts_of, capped
from moorage.kubernetes.gangs.workload import DEFAULT_RULES, MAX_MEMBERS, Count, Workload
from moorage.model.events import Priority
from moorage.model.resources import Resources

T = TypeVar("T")


class _CoschedulingSpec(Part):
    min_member: Count = 0
    min_resources: dict[str, str | int | float] = {}


class _NetworkTopology(Part):
    mode: str = "hard"


class _SubGroup(Part):
    sub_group_size: Count = 1
    min_sub_groups: Count = 0
    network_topology: _NetworkTopology | None = None


class _VolcanoSpec(_CoschedulingSpec):
    min_task_member: dict[str, Count] = {}
    queue: str = ""
    priority_class_name: str = ""
    network_topology: _NetworkTopology | None = None
    sub_group_policy: list[_SubGroup] = []


class _Gang(Part):
    min_count: Count


class _Policy(Part):
    gang: _Gang | None = None


class _Level(Part):
    key: Annotated[str, Meta(min_length=1, max_length=317)]


class _Constraints(Part):
    topology: Annotated[list[_Level], Meta(max_length=1)] = []


class _NativeSpec(Part):
    scheduling_policy: _Policy
    scheduling_constraints: _Constraints = field(default_factory=_Constraints)
    parent_composite_pod_group_name: str = ""
    priority: Priority | None = None


def decode_spec(spec: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(spec or b"{}", type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error).replace("`$", "`spec")) from None


@lru_cache(maxsize=1024)
def read_coscheduling(spec: bytes) -> Workload:
    group = decode_spec(spec, _CoschedulingSpec)
    return Workload(minimum=group.min_member, min_resources=_total(group))


@lru_cache(maxsize=1024)
def read_volcano(spec: bytes) -> Workload:
    group = decode_spec(spec, _VolcanoSpec)
    topologies = group.network_topology, *(each.network_topology for each in group.sub_group_policy)
    if any(topology and topology.mode != "soft" for topology in topologies):
        raise ValueError(
            "a hard `networkTopology` refers to HyperNodes, which Moorage does not read; "
            "annotate the pods with kueue.x-k8s.io/podset-required-topology instead"
        )
    minimum = max(group.min_member, sum(each.sub_group_size * each.min_sub_groups for each in group.sub_group_policy))
    if minimum > MAX_MEMBERS:
        raise ValueError(f"a gang may have at most {MAX_MEMBERS:,} members")
    return Workload(
        minimum=minimum,
        task_minimums=group.min_task_member if sum(group.min_task_member.values()) <= minimum else {},
        min_resources=_total(group),
        # The CRD fills in `default`, so that name is no choice of the user's.
        queue=group.queue if group.queue not in ("", "default") else None,
        priority_class=group.priority_class_name,
    )


@lru_cache(maxsize=1024)
def read_native(spec: bytes) -> Workload | None:
    """None if its pods are scheduled like any others."""
    group = decode_spec(spec, _NativeSpec)
    if group.parent_composite_pod_group_name:
        raise ValueError("it is part of a CompositePodGroup, which Moorage does not read")
    gang, levels = group.scheduling_policy.gang, group.scheduling_constraints.topology
    if not (gang or levels):
        return None
    rules = replace(DEFAULT_RULES, same=levels[0].key if levels else None)
    return Workload(minimum=gang.min_count if gang else 1, rules=rules, priority=group.priority or None)


def _total(group: _CoschedulingSpec) -> Resources:
    # Volcano's controllers write the total as a ResourceQuota would have it, with a second name for each type.
    sizes = {
        name.removeprefix("requests."): str(size)
        for name, size in group.min_resources.items()
        if not name.startswith(("limits.", "count/")) and name != PODS
    }
    try:
        return capped(amounts_of(sizes))
    except ValueError as error:
        raise ValueError(f"`spec.minResources`: {error}") from None
