"""Owners whose pod templates describe every member: JobSet, LeaderWorkerSet and MPIJob. Readers raise ValueError."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from moorage.kubernetes.api.objects import Container, Metadata, Part, Pod, PodSpec, Requirements
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.gangs.jobs import JobSize
from moorage.kubernetes.gangs.pod_groups import decode_spec
from moorage.kubernetes.gangs.references import KUBEFLOW, LWS
from moorage.kubernetes.gangs.workload import (
    DEFAULT_RULES,
    MAX_MEMBERS,
    MAX_TIMEOUT_SECONDS,
    Count,
    Role,
    Workload,
    as_min_resource,
)

JOB_SET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
LEADER, WORKER = "leader", "worker"

# These owners always create their missing pods or else end the workload, so a placeholder need never expire.
_RULES = replace(DEFAULT_RULES, timeout=MAX_TIMEOUT_SECONDS)
_PLACEMENT_FIELDS = "nodeSelector", "tolerations", "affinity", "topologySpreadConstraints", "resourceClaims"


class _Marks(Part):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _PodTemplate(Part):
    metadata: _Marks = field(default_factory=_Marks)
    spec: dict[str, Any] = {}


class _Requirements(Part):
    """In a custom resource, a quantity may be a bare number."""

    requests: dict[str, str | int | float] = {}
    limits: dict[str, str | int | float] = {}

    def completed(self) -> Requirements:
        """As the API server completes a pod's: a limit stands for a missing request."""
        return Requirements({name: str(size) for name, size in (self.limits | self.requests).items()})


class _Container(Part):
    resources: _Requirements = field(default_factory=_Requirements)
    restart_policy: str = ""

    def completed(self) -> Container:
        return Container(resources=self.resources.completed(), restart_policy=self.restart_policy)


class _Sizes(Part):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    resources: _Requirements | None = None


class _JobSpec(JobSize):
    template: _PodTemplate = field(default_factory=_PodTemplate)


class _JobTemplate(Part):
    spec: _JobSpec
    metadata: _Marks = field(default_factory=_Marks)


class _Dependency(Part):
    name: str
    status: str


class _ReplicatedJob(Part):
    name: str
    template: _JobTemplate
    replicas: Count = 1
    depends_on: list[_Dependency] = []


class _StartupPolicy(Part):
    startup_policy_order: str = ""


class _JobSetSpec(Part):
    replicated_jobs: list[_ReplicatedJob] = []
    startup_policy: _StartupPolicy = field(default_factory=_StartupPolicy)


class _LeaderWorkerTemplate(Part):
    worker_template: _PodTemplate
    leader_template: _PodTemplate | None = None
    size: Count = 1


class _LeaderWorkerSetSpec(Part):
    leader_worker_template: _LeaderWorkerTemplate
    startup_policy: str = ""


class _Replicas(Part):
    template: _PodTemplate
    replicas: Count | None = None


class _MpiJobSpec(Part):
    mpi_replica_specs: dict[str, _Replicas]
    launcher_creation_policy: str = ""


def replicated_job_of(pod: Pod) -> str | None:
    return pod.metadata.labels.get("jobset.sigs.k8s.io/replicatedjob-name")


def leader_or_worker(pod: Pod) -> str:
    return LEADER if pod.metadata.labels.get(LWS + "worker-index") == "0" else WORKER


def mpi_role_of(pod: Pod) -> str | None:
    return pod.metadata.labels.get(KUBEFLOW + "job-role")


@lru_cache(maxsize=256)
def read_job_set(spec: bytes, is_exclusive: bool) -> list[Workload]:
    """One gang for each stage. A replicated job that waits for another to complete is in a later stage."""
    job_set = decode_spec(spec, _JobSetSpec)
    stage_of: dict[str, int] = {}
    stages: dict[int, list[_ReplicatedJob]] = {}
    for job in job_set.replicated_jobs:
        after = (stage_of.get(each.name, 0) + (each.status == "Complete") for each in job.depends_on)
        stage_of[job.name] = max(after, default=0)
        stages.setdefault(stage_of[job.name], []).append(job)
    is_in_order = job_set.startup_policy.startup_policy_order == "InOrder"
    workloads = []
    for jobs in stages.values():
        roles = (
            _role(job.name, job.replicas * job.template.spec.pods_at_once, job.template.spec.template) for job in jobs
        )
        waits_for_ready = any(each.status != "Complete" for job in jobs for each in job.depends_on)
        # With exclusive placement, a Job's other pods are admitted only once its first is bound.
        has_exclusive = is_exclusive or any(JOB_SET_EXCLUSIVE in job.template.metadata.annotations for job in jobs)
        is_late = is_in_order or waits_for_ready or has_exclusive
        workloads.append(
            Workload(roles=_by_name(roles), role_of=replicated_job_of, has_late_members=is_late, rules=_RULES)
        )
    return workloads


@lru_cache(maxsize=256)
def read_leader_worker_set(spec: bytes, exclusive_level: str | None, size: int | None) -> Workload:
    """The gang of each of its groups. With an exclusive level, workers are created once the leader is bound.

    In a rolling update, a group may have another `size` than the spec.
    """
    owner = decode_spec(spec, _LeaderWorkerSetSpec)
    group = owner.leader_worker_template
    leader = _role(LEADER, 1, group.leader_template or group.worker_template)
    return Workload(
        roles=_by_name([leader, _role(WORKER, max((size or group.size) - 1, 0), group.worker_template)]),
        role_of=leader_or_worker,
        has_late_members=owner.startup_policy == "LeaderReady" or bool(exclusive_level),
        rules=replace(_RULES, same=exclusive_level),
    )


@lru_cache(maxsize=256)
def read_mpi_job(spec: bytes, minimum: int) -> Workload:
    """Its PodGroup's `minimum` counts the launcher and the first workers."""
    owner = decode_spec(spec, _MpiJobSpec)
    roles = []
    for name, each in owner.mpi_replica_specs.items():
        count = 1 if name == "Launcher" else min(each.replicas or 0, max(minimum - 1, 0))
        roles.append(_role(name.lower(), count, each.template))
    is_late = owner.launcher_creation_policy == "WaitForWorkersReady"
    return Workload(roles=_by_name(roles), role_of=mpi_role_of, has_late_members=is_late, rules=_RULES)


def _by_name(roles: Iterable[Role]) -> dict[str, Role]:
    by_name = {role.name: role for role in roles if role.min_member}
    if sum(role.min_member for role in by_name.values()) > MAX_MEMBERS:
        raise ValueError(f"a gang may have at most {MAX_MEMBERS:,} members")
    return by_name


def _role(name: str, count: int, template: _PodTemplate) -> Role:
    try:
        fields = {key: template.spec[key] for key in _PLACEMENT_FIELDS if template.spec.get(key)}
        fields |= {"name": name, "minMember": count, "minResource": as_min_resource(pod_request(_pod_from(template)))}
        return msgspec.convert(fields | msgspec.to_builtins(template.metadata), Role)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"the template of `{name}`: {error}") from None


def _pod_from(template: _PodTemplate) -> Pod:
    sizes = msgspec.convert(template.spec, _Sizes)
    spec = PodSpec(
        containers=tuple(each.completed() for each in sizes.containers),
        init_containers=tuple(each.completed() for each in sizes.init_containers),
        resources=sizes.resources.completed() if sizes.resources else None,
    )
    return Pod(Metadata(), spec)
