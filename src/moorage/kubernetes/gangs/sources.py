"""Finds the workload of a pod. If several sources apply, a PodGroup wins, and then the outermost owner."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.gangs import jobs, pod_groups, templates
from moorage.kubernetes.gangs import references as kinds
from moorage.kubernetes.gangs.catalog import Catalog
from moorage.kubernetes.gangs.jobs import request_of
from moorage.kubernetes.gangs.references import GANG, LWS, gang_request, lws_group_of, names_in, reference
from moorage.kubernetes.gangs.topology import level_in
from moorage.kubernetes.gangs.workload import Workload
from moorage.model.constraints import integer_in
from moorage.model.errors import quoted

VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
MAX_NAME_LENGTH = 253
# Higher priorities are the system's. ResourceQuotas guard them by the pod's class, which a PodGroup would get past.
MAX_USER_PRIORITY = 10**9

_POD_GROUP_READERS: dict[str, Callable[[bytes], Workload | None]] = {
    kinds.NATIVE: pod_groups.read_native,
    kinds.COSCHEDULING: pod_groups.read_coscheduling,
    kinds.VOLCANO: pod_groups.read_volcano,
}

Names = dict[str, str]


class WorkloadSources:
    def __init__(self, cluster: Cluster, catalog: Catalog) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._readers: dict[str, Callable[[Pod, Names], Workload | None]] = {
            **{kind: partial(self._pod_group, kind) for kind in kinds.POD_GROUPS},
            kinds.JOB_SET: self._job_set,
            kinds.LEADER_WORKER_SET: self._leader_worker_set,
            kinds.KUEUE_GROUP: lambda pod, names: jobs.read_kueue_group(pod),
            kinds.JOB: self._job,
            kinds.CONTROLLER: lambda pod, names: jobs.read_controlled(request_of(pod.metadata) or ""),
        }

    def workload_of(self, pod: Pod) -> Workload | None:
        """None for a pod of no gang, or of task groups. Raises PodMustWait for an unbound pod with an unread owner."""
        written = pod.metadata.annotations.get
        if self._cluster.settings.disable_gangs or written(labels.TASK_GROUP_NAME) or written(labels.TASK_GROUPS):
            return None
        names = names_in(pod)
        for kind, read in self._readers.items() if names else ():
            if kind not in names:
                continue
            try:
                workload = read(pod, names)
            except ValueError as error:
                workload = Workload(error=str(error))
            if workload:
                return self._completed(workload, pod, kind, names[kind])
        if request_of(pod.metadata) and not pod.spec.node_name:
            raise PodMustWait(f"it asks for a gang with {GANG}, but has no controller whose pods could be one")
        return None

    def pods_of(self, workload: Workload) -> list[Pod]:
        """Also those that are finished or cannot start."""
        assert workload.reference
        pods = self._catalog.pods[workload.reference]
        return [pod for pod in pods if not workload.roles or workload.role_of(pod) in workload.roles]

    def _completed(self, workload: Workload, pod: Pod, kind: str, name: str) -> Workload:
        """A reader's `id`, if any, tells apart the gangs of one object."""
        priority_class = self._cluster.priority_classes.items.get(workload.priority_class)
        priority = priority_class.value if priority_class else workload.priority
        label = pod.controller.kind if kind == kinds.CONTROLLER and pod.controller else kind
        parts = label.rpartition(" ")[2].lower()[:63], name[:MAX_NAME_LENGTH], workload.id
        return replace(
            workload,
            id="/".join(filter(None, parts)),
            title=f"{label} {quoted(name)}",
            reference=workload.reference or reference(pod, kind, name),
            queue=workload.queue or pod.metadata.annotations.get(VOLCANO_QUEUE) or None,
            priority=priority if priority is not None and priority <= MAX_USER_PRIORITY else None,
        )

    def _pod_group(self, kind: str, pod: Pod, names: Names) -> Workload | None:
        found = self._catalog.find(reference(pod, kind, names[kind]))
        if found is None:
            is_served = self._catalog.is_served(kind)
            raise ValueError(
                "it does not exist" if is_served else "its API is not installed, or Moorage may not read it"
            )
        group = _POD_GROUP_READERS[kind](bytes(found.spec))
        owner = self._templates_behind(group, pod, names) if group else None
        if not (group and owner):
            return group
        rules = replace(owner.rules, same=group.rules.same or owner.rules.same)
        return replace(
            owner, rules=rules, queue=group.queue, priority=group.priority, priority_class=group.priority_class
        )

    def _templates_behind(self, group: Workload, pod: Pod, names: Names) -> Workload | None:
        """The owner's own description of the gang, if it is the gang that the PodGroup counts."""
        try:
            if stages := self._stages(pod, names):
                is_whole = group.minimum == sum(_size(stage) for stage in stages)
                return _stage_of(pod, stages) if is_whole else None
            if owner := self._owner(pod, names, kinds.LEADER_WORKER_SET):
                gang = _leader_and_workers(pod, owner)
                return gang if group.minimum in (1, _size(gang)) else None
            if owner := self._owner(pod, names, kinds.MPI_JOB):
                gang = templates.read_mpi_job(bytes(owner.spec), group.minimum)
                return gang if group.minimum == _size(gang) else None
        except ValueError:
            return None  # The PodGroup says enough by itself.
        return None

    def _job_set(self, pod: Pod, names: Names) -> Workload | None:
        if not (request := self._request(pod, names, kinds.JOB_SET)):
            return None
        stage = _stage_of(pod, self._stages(pod, names))
        return _asking_roles(stage) if stage and request == "template" else stage

    def _leader_worker_set(self, pod: Pod, names: Names) -> Workload | None:
        if not (request := self._request(pod, names, kinds.LEADER_WORKER_SET)):
            return None
        kind, group = kinds.LEADER_WORKER_SET, lws_group_of(pod)
        gang = _leader_and_workers(pod, self._owner(pod, names, kind))
        gang = replace(gang, id=group, reference=reference(pod, kind, f"{names[kind]}/{group}"))
        return _asking_roles(gang) if request == "template" else gang

    def _job(self, pod: Pod, names: Names) -> Workload | None:
        job = self._owner(pod, names, kinds.JOB)
        request = request_of(pod.metadata) or (job and request_of(job.metadata))
        if request and not job:
            raise ValueError("it does not exist, or Moorage may not read it")
        return jobs.read_job(job, request) if request else None

    def _request(self, pod: Pod, names: Names, kind: str) -> str | None:
        """Whether the `owner` asks for a gang, or the pod's `template`."""
        owner = self._owner(pod, names, kind)
        by_owner = owner and request_of(owner.metadata)
        if not (request := by_owner or request_of(pod.metadata)):
            return None
        if request != "true":
            raise ValueError(f"{GANG} is {quoted(request)}; it must be `true` or `false`")
        if not owner:
            raise ValueError("it does not exist, or Moorage may not read it")
        return "owner" if by_owner else "template"

    def _stages(self, pod: Pod, names: Names) -> list[Workload]:
        owner = self._owner(pod, names, kinds.JOB_SET)
        if not owner:
            return []
        return templates.read_job_set(bytes(owner.spec), templates.JOB_SET_EXCLUSIVE in owner.metadata.annotations)

    def _owner(self, pod: Pod, names: Names, kind: str) -> Any:
        if kind not in names:
            return None
        named = reference(pod, kind, names[kind])
        found = self._catalog.find(named)
        if found is None and not pod.spec.node_name and self._catalog.may_be_on_its_way(named):
            raise PodMustWait(f"its {kind}, which may make it part of a gang, has not been read yet")
        return found


def _size(workload: Workload) -> int:
    return sum(role.min_member for role in workload.roles.values())


def _stage_of(pod: Pod, stages: list[Workload]) -> Workload | None:
    for number, stage in enumerate(stages):
        if stage.role_of(pod) in stage.roles:
            return replace(stage, id=next(iter(stage.roles)) if number else None)
    return None


def _leader_and_workers(pod: Pod, owner: Any) -> Workload:
    exclusive_level = level_in(owner.metadata.annotations, LWS + "exclusive-topology")
    size = integer_in(pod.metadata.annotations.get(LWS + "size"))
    return templates.read_leader_worker_set(bytes(owner.spec), exclusive_level, size)


def _asking_roles(workload: Workload) -> Workload:
    roles = {name: role for name, role in workload.roles.items() if gang_request(role.labels, role.annotations)}
    return replace(workload, roles=roles)
