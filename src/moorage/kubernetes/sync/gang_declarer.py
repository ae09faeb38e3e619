"""Decides when a job's gang is given to the engine, with which pods as members and with which holds."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.pod_requests import PODS
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.labels import written_queues
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.gangs.catalog import Catalog
from moorage.kubernetes.gangs.roster import Roster, draw_up
from moorage.kubernetes.gangs.sources import WorkloadSources
from moorage.kubernetes.gangs.succeeded_members import SucceededMembers
from moorage.kubernetes.gangs.task_groups import task_group_of
from moorage.kubernetes.gangs.topology import Levels, PoolTaints, confined
from moorage.kubernetes.gangs.workload import Role, Workload
from moorage.kubernetes.sync.records import Declaration, JobRecord, PodRecord
from moorage.kubernetes.sync.translator import Translator
from moorage.model.events import ANY_ROLE, TaskGroup
from moorage.model.resources import Resources

# A declared member costs us memory and its author nothing, so no ResourceQuota bounds them.
MAX_DECLARED_PER_NAMESPACE = 200_000


def started_at(pod: Pod) -> float:
    return (pod.status.start_time or pod.metadata.creation_timestamp).timestamp()


def is_running(record: PodRecord) -> bool:
    """Placed, and not on its way out."""
    return bool(record.node) and not (record.evicted or record.pod.metadata.deletion_timestamp)


def _queue_of(job: JobRecord, workload: Workload, records: Sequence[PodRecord]) -> str | None:
    """Until the gang of a PodGroup or a controller has started, its queue can be corrected."""
    if not workload.id or (job.header.queue and any(record.node for record in records)):
        return job.header.queue
    return next((queue for record in records for queue in written_queues(record.pod.metadata)), workload.queue)


class GangDeclarer:
    def __init__(
        self,
        cluster: Cluster,
        catalog: Catalog,
        translator: Translator,
        now: Callable[[], float],
        job_id_of: Callable[[Pod], str],
    ) -> None:
        self.sources = WorkloadSources(cluster, catalog)
        self._cluster = cluster
        self._translator = translator
        self._now = now
        self._job_id_of = job_id_of
        self._levels = Levels(cluster)
        self._pool_taints = PoolTaints(cluster)
        self._declared: Counter[str] = Counter()
        """Declared members by namespace."""
        self._succeeded_members = SucceededMembers(cluster)
        self._succeeded: dict[str, Counter[str]] | None = None

    def begin_batch(self) -> None:
        self._succeeded = None

    def declare(self, job: JobRecord, records: Sequence[PodRecord]) -> Declaration:
        """`records` are the job's pods that are bound or can start. Raises PodMustWait if the gang is not ready."""
        workload = job.workload
        assert workload
        members, holds = (
            self._from_object(job, workload, records) if workload.id else self._from_task_groups(job, workload, records)
        )
        pod_sets = [(record.role or "", record.pod.metadata.annotations) for record in members or records]
        pod_sets += [(role.name, role.annotations) for role in holds if role.name != ANY_ROLE and workload.id]
        rules = self._levels.rules_for(workload.rules, pod_sets)
        return Declaration(rules, members, holds, _queue_of(job, workload, records), workload.priority)

    def record(self, job: JobRecord, declaration: Declaration | None) -> None:
        """Note what the engine now has of the job's gang."""
        before, job.declaration = job.declaration, declaration
        for each, sign in (before, -1), (declaration, 1):
            if each:
                self._declared[job.first_pod.metadata.namespace] += sign * sum(role.min_member for role in each.holds)

    def as_member(self, job: JobRecord, pod: Pod, task: TaskGroup) -> TaskGroup:
        workload = job.workload
        assert workload
        role = workload.role_of(pod)
        if not workload.id and role not in workload.roles:
            return task
        task = replace(task, role=role, priority=task.priority if workload.priority is None else workload.priority)
        if job.declaration is None:
            return task
        return confined(task, job.header.id, job.declaration.rules, pod.metadata.annotations, pod)

    def placeholders(self, job: JobRecord) -> list[TaskGroup]:
        """The holds of the job's declaration. Raises PodMustWait."""
        declaration = job.declaration
        assert declaration
        if declaration.holds and self._declared[job.first_pod.metadata.namespace] > MAX_DECLARED_PER_NAMESPACE:
            raise PodMustWait(f"the gangs of one namespace may declare {MAX_DECLARED_PER_NAMESPACE:,} members in all")
        for _ in range(2):  # One role's rules may make another role's labels matter.
            placeholders = [self._placeholder(job, declaration, role) for role in declaration.holds]
        return placeholders

    def _placeholder(self, job: JobRecord, declaration: Declaration, role: Role) -> TaskGroup:
        task = self._translator.placeholder(role, job.first_pod)
        if declaration.priority is not None:
            task = replace(task, priority=declaration.priority)
        if role.name == ANY_ROLE:
            # A share of a total is no pod, so it takes no pod slot and no exclusive CPUs.
            return replace(task, resources=Resources({**task.resources, PODS: 0}), containers=())
        return confined(task, job.header.id, declaration.rules, role.annotations, None)

    def _from_task_groups(
        self, job: JobRecord, workload: Workload, records: Sequence[PodRecord]
    ) -> tuple[list[PodRecord], list[Role]]:
        """The bound pods are members. All others are holds, which the waiting pods then replace."""
        members = [record for record in records if record.node and task_group_of(record.pod) in workload.roles]
        waiting = Counter(task_group_of(record.pod) or "" for record in records if not record.node)
        missing = Counter({name: role.min_member for name, role in workload.roles.items()})
        if members:
            missing -= Counter(task_group_of(record.pod) or "" for record in members) + self._finished(job.header.id)
            if self._holds_have_expired(workload, members):
                missing &= waiting
        elif succeeded := self._succeeded_members.beside(job.first_pod):
            # The gang has run. Only members that failed and are now created again still start together.
            missing = Counter({name: count for name, count in missing.items() if name in waiting}) - succeeded
        return members, [replace(workload.roles[name], min_member=count) for name, count in missing.items()]

    def _finished(self, job_id: str) -> Counter[str]:
        """By role, the members that have succeeded, and so need no placeholder. One scan serves a whole rebuild."""
        if self._succeeded is None:
            self._succeeded = defaultdict(Counter)
            for pod in self._cluster.pods.items.values():
                if pod.status.phase == "Succeeded" and (role := task_group_of(pod)):
                    self._succeeded[self._job_id_of(pod)][role] += 1
        return self._succeeded[job_id]

    def _holds_have_expired(self, workload: Workload, bound: Sequence[PodRecord]) -> bool:
        return min(started_at(record.pod) for record in bound) + workload.rules.timeout < self._now()

    def _from_object(
        self, job: JobRecord, workload: Workload, records: Sequence[PodRecord]
    ) -> tuple[list[PodRecord], list[Role]]:
        running = list(filter(is_running, records))
        if not running and any(record.node for record in records):
            raise PodMustWait(f"the earlier pods of {workload.title} are still terminating")
        related = self.sources.pods_of(workload)
        succeeded = [pod for pod in related if pod.status.phase == "Succeeded"]
        roster = draw_up(workload, [*running, *(record for record in records if not record.node)], succeeded)
        if not running and roster.missing:
            offered = {record.pod.metadata.uid for record in records}
            self._check_missing(job, workload, roster, [pod for pod in related if pod.metadata.uid not in offered])
        is_over = running and (roster.hold_after == math.inf or self._holds_have_expired(workload, running))
        holds = [
            replace(role, tolerations=self._pool_taints.tolerations()) if role.name == ANY_ROLE else role
            for role in (() if is_over else roster.holds)
        ]
        return roster.members, holds

    def _check_missing(self, job: JobRecord, workload: Workload, roster: Roster[PodRecord], others: list[Pod]) -> None:
        """Raises PodMustWait, unless the missing members are of those that come only once others run."""
        for pod in others:
            if not (
                pod.spec.node_name or pod.is_finished or pod.metadata.deletion_timestamp or pod.spec.scheduling_gates
            ):
                blocked = f"pod {pod.metadata.name} of {workload.title}"
                raise PodMustWait(f"it starts together with {blocked}, which cannot be scheduled yet")
        left = job.last_arrival + roster.hold_after - self._now()
        if left <= 0:
            return
        if left < math.inf:
            self.retry_later(job, left)
        lacking = f"; `{roster.lacking}` lacks pods" if roster.lacking else ""
        count = f"{roster.size - roster.missing} of the {roster.size}"
        raise PodMustWait(f"{workload.title} has {count} pods that must start together{lacking}")

    def retry_later(self, job: JobRecord, seconds: float) -> None:
        """Have the job's parked pods offered again."""
        if job.retry:
            job.retry.cancel()
        job.retry = asyncio.get_running_loop().call_later(seconds, self._retranslate_parked, job)

    def _retranslate_parked(self, job: JobRecord) -> None:
        if job.parked:
            self._cluster.retranslate_pod(next(iter(job.parked)).pod.key)
