"""Groups pods into jobs, and submits them in the order in which they were created."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.labels import task_name
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.gangs.catalog import Catalog
from moorage.kubernetes.gangs.task_groups import (
    MalformedAnnotation,
    gang_parameters,
    read_task_groups,
    task_group_of,
)
from moorage.kubernetes.gangs.workload import Workload
from moorage.kubernetes.sync.gang_declarer import GangDeclarer
from moorage.kubernetes.sync.namespaces import NamespaceTags, Tags
from moorage.kubernetes.sync.records import MALFORMED, JobRecord, PodRecord
from moorage.kubernetes.sync.task_submitter import TaskSubmitter
from moorage.kubernetes.sync.translator import Translator, is_owned_by
from moorage.kubernetes.sync.users import ANONYMOUS, Users
from moorage.model.events import Submit, TaskGroup

MAX_ID_PART = 400


class JobOrigin(Struct, frozen=True, array_like=True):
    """A job's submission. It is saved because the first pod may be deleted, and pods' times are whole seconds."""

    id: str
    submitted: float
    originator: str
    queue: str | None
    user: str
    groups: tuple[str, ...]


def arrival_order(pod: Pod) -> tuple[object, ...]:
    """Within a second: a driver before the pods that it owns, and then the order of the server's writes."""
    metadata = pod.metadata
    version = metadata.resource_version
    return metadata.creation_timestamp, is_owned_by(pod, "Pod"), len(version), version


class JobGrouper:
    def __init__(
        self,
        cluster: Cluster,
        apply: Apply,
        now: Callable[[], float],
        translator: Translator,
        users: Users,
        events: EventRecorder,
        catalog: Catalog,
    ) -> None:
        self.by_id: dict[str, JobRecord] = {}
        """In the order of submission."""
        self.changes = 0
        """How many jobs have been added or removed."""
        self.namespaces = NamespaceTags(cluster, self._retag)
        self._cluster = cluster
        self._apply = apply
        self._now = now
        self._users = users
        self._events = events
        self._origins: dict[str, tuple[int, JobOrigin]] = {}
        self._origins_at = 0.0
        self._gangs = GangDeclarer(cluster, catalog, translator, now, self._app_job_id)
        self._submitter = TaskSubmitter(cluster, apply, self._gangs, self.leave)
        self._changed_gangs: dict[str, None] = {}
        """The jobs whose gang may have to be declared anew, although no pod of theirs arrives."""

    def find(self, job: str, task: str) -> PodRecord | None:
        record = self.by_id.get(job)
        return record.pods.get(task) if record else None

    def origins(self) -> list[JobOrigin]:
        headers = ((job.header, job.originator) for job in self.by_id.values())
        return [JobOrigin(job.id, job.submitted or 0, first, job.queue, job.user, job.groups) for job, first in headers]

    def restore(self, origins: Iterable[JobOrigin], at: float) -> None:
        """Restore the origins from an earlier leader's checkpoint, which was taken at the time `at`."""
        self._origins = {origin.id: (rank, origin) for rank, origin in enumerate(origins)}
        self._origins_at = at

    def with_role(self, record: PodRecord, task: TaskGroup) -> TaskGroup:
        """The task with its gang role, and marked if it is the originator of its job."""
        job = record.job
        assert job
        if job.workload:
            task = self._gangs.as_member(job, record.pod, task)
        return replace(task, originator=True) if task.name == job.originator else task

    def read_workload(self, record: PodRecord) -> bool:
        """Update a waiting pod's workload. True if that puts it in another job. Raises PodMustWait."""
        old, new = record.workload, self._gangs.sources.workload_of(record.pod)
        record.workload, job = new, record.job
        if job is None or old == new:
            return False
        self._changed_gangs[job.header.id] = None
        if not (old and new and old.id == new.id):
            return True
        job.workload = new
        return False

    def withdrawn(self, record: PodRecord) -> None:
        """The pod is going or cannot start, which may decide whether its gang is complete."""
        if record.workload:
            self._changed_gangs[self._id_of(record)] = None
        if record.job:
            record.job.parked.pop(record, None)

    def submit(self, arrivals: Iterable[PodRecord]) -> Iterator[None]:
        """Give the engine these records' tasks. It yields now and then, for the caller to let other work in."""
        self._gangs.begin_batch()
        if self._cluster.has_dirty_placeholders:
            self._cluster.has_dirty_placeholders = False
            self._recheck_placeholders()
        batches: dict[str, list[PodRecord]] = {}
        for record in sorted(arrivals, key=lambda record: arrival_order(record.pod)):
            if record.node and not record.job:
                record.workload = self._gangs.sources.workload_of(record.pod)
            batches.setdefault(record.job.header.id if record.job else self._id_of(record), []).append(record)
        origins = {job: self._origin_of(job, records[0].pod) for job, records in batches.items()}
        changed, self._changed_gangs = self._changed_gangs, {}
        for job_id in changed:
            if job_id not in batches and (job := self.by_id.get(job_id)):
                yield from self._submitter.offer(job, [])
        for job_id in sorted(batches, key=lambda job: origins[job][0]):
            yield from self._submitter.offer(self._join(job_id, batches[job_id], origins[job_id][1]), batches[job_id])

    def leave(self, record: PodRecord) -> None:
        job, record.job = record.job, None
        if job is None:
            return
        del job.pods[task_name(record.pod)]
        job.parked.pop(record, None)
        if not job.pods:
            del self.by_id[job.header.id]
            self.changes += 1
            self._submitter.cancel_gang(job)  # No pod is left to replace its placeholders.

    def resubmit(self, job: JobRecord) -> None:
        """Have a gang submitted again from its pods, as after a restart. The job keeps its queue position."""
        self._submitter.cancel_gang(job)
        job.parked.clear()
        for record in job.pods.values():
            record.task = record.node = None
            self._cluster.retranslate_pod(record.pod.key)

    def _recheck_placeholders(self) -> None:
        for job in self.by_id.values():
            if job.parked:
                self._changed_gangs[job.header.id] = None
            elif job.declaration and job.placeholders and not any(record.node for record in job.pods.values()):
                try:
                    claims = [each.claims for each in self._gangs.placeholders(job)]
                except PodMustWait:
                    claims = []
                if claims != [each.claims for each in job.placeholders]:
                    self.resubmit(job)

    def _retag(self, namespace: str, tags: Tags) -> None:
        """A new quota cannot wait for a new job: pods without an id share one that may never end."""
        for job in self.by_id.values():
            if job.first_pod.metadata.namespace == namespace:
                job.header = replace(job.header, tags=tags)
                if any(record.task for record in job.pods.values()):
                    self._apply(job.header)

    def _id_of(self, record: PodRecord) -> str:
        workload = record.workload
        return f"{record.pod.metadata.namespace}/{workload.id}" if workload else self._app_job_id(record.pod)

    def _app_job_id(self, pod: Pod) -> str:
        metadata = pod.metadata
        parts = [metadata.namespace, labels.app_id(metadata, self._cluster.settings.unique_job_ids)]
        if parts[1] == labels.generated_app_id(metadata.namespace, unique=False):
            # Nobody chose to share this id, so no pod may get another's user or queue by it.
            user, queues = self._users.owner(pod), labels.written_queues(metadata)
            parts += [user.name[:MAX_ID_PART]] * (user.name != ANONYMOUS.name)
            parts += [f"queue={queue[:MAX_ID_PART]}" for queue in queues[:1]]
        return "/".join(parts)

    def _origin_of(self, job_id: str, oldest: Pod) -> tuple[int, JobOrigin | None]:
        """The remembered rank and origin, unless they are those of an earlier job with this id."""
        known = self._origins.get(job_id)
        if known and oldest.metadata.creation_timestamp.timestamp() <= self._origins_at:
            return known
        return len(self._origins), None

    def _join(self, job_id: str, records: list[PodRecord], origin: JobOrigin | None) -> JobRecord:
        job = self.by_id.get(job_id)
        if job is None:
            first = min(records, key=lambda record: _originator_rank(record.pod, origin))
            job = self.by_id[job_id] = self._open(job_id, first.pod, first.workload, origin)
            self.changes += 1
        for record in records:
            assert record.task and record.task.name
            if record.job is None:
                job.last_arrival = self._now()
                self._check_metadata(job, record.pod)
            if record.workload and not record.workload.error:
                job.workload = record.workload
            record.job, job.pods[record.task.name] = job, record
            record.task = self.with_role(record, record.task)
            job.parked.pop(record, None)
        return job

    def _open(self, job_id: str, first: Pod, workload: Workload | None, origin: JobOrigin | None) -> JobRecord:
        tags, errors = self.namespaces.of(first.metadata.namespace)
        for error in errors:
            self._warn(first, MALFORMED, error)
        if origin is None:
            user, queues = self._users.owner(first), labels.written_queues(first.metadata)
            created = first.metadata.creation_timestamp.timestamp()
            origin = JobOrigin(job_id, created, task_name(first), queues[0] if queues else None, user.name, user.groups)
        header = Submit(
            at=0,
            id=job_id,
            queue=origin.queue,
            user=origin.user,
            groups=origin.groups,
            tags=tags,
            submitted=origin.submitted,
            # A pod's requests and deadline are what the kubelet enforces, so a queue's defaults cannot replace them.
            as_requested=True,
        )
        return JobRecord(header, origin.originator, first, workload or self._task_groups_of(first))

    def _task_groups_of(self, first: Pod) -> Workload | None:
        try:
            workload = None if self._cluster.settings.disable_gangs else read_task_groups(first)
        except MalformedAnnotation:
            return None  # Only a bound pod gets this far with one.
        if workload and (ignored := gang_parameters(first)[1]):
            self._warn(first, "GangScheduling", f"ignoring `{' '.join(ignored)}` in {labels.GANG_PARAMETERS}")
        return workload

    def _check_metadata(self, job: JobRecord, pod: Pod) -> None:
        for what, values in (
            ("id", labels.written_app_ids(pod.metadata)),
            ("queue", labels.written_queues(pod.metadata)),
        ):
            if len(set(values)) > 1:
                self._warn(pod, "Scheduling", f"labels and annotations disagree on the {what}; `{values[0]}` wins")
        role = task_group_of(pod)
        if role and role not in job.roles and not self._cluster.settings.disable_gangs:
            message = f"the first pod of {job.header.id} declares no members of task group `{role}`"
            self._events.note(pod, "GangScheduling", f"{message}, so this pod is scheduled alone")

    def _warn(self, pod: Pod, reason: str, message: str) -> None:
        if not pod.spec.node_name:  # The leader that bound a pod has already written its warnings.
            self._events.warn(pod, reason, message)


def _originator_rank(pod: Pod, origin: JobOrigin | None) -> tuple[object, ...]:
    is_originator = origin is not None and task_name(pod) == origin.originator
    return not is_originator, pod.metadata.creation_timestamp, labels.TASK_GROUPS not in pod.metadata.annotations
