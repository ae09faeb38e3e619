"""Groups pods into jobs and gangs, and submits them in the order in which they were created."""

from collections.abc import Callable, Iterable, Iterator, Sequence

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
from moorage.kubernetes.sync.gang_declarer import GangDeclarer, is_running, started_at
from moorage.kubernetes.sync.namespaces import NamespaceTags, Tags
from moorage.kubernetes.sync.records import MALFORMED, REJECTED, SKIPPED, Declaration, Explanation, JobRecord, PodRecord
from moorage.kubernetes.sync.translator import Translator, is_owned_by
from moorage.kubernetes.sync.users import ANONYMOUS, Users
from moorage.model.decisions import Reject
from moorage.model.events import Cancel, End, Submit, TaskGroup

TASKS_PER_SUBMIT = 500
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
        batches: dict[str, list[PodRecord]] = {}
        for record in sorted(arrivals, key=lambda record: arrival_order(record.pod)):
            if record.node and not record.job:
                record.workload = self._gangs.sources.workload_of(record.pod)
            batches.setdefault(record.job.header.id if record.job else self._id_of(record), []).append(record)
        origins = {job: self._origin_of(job, records[0].pod) for job, records in batches.items()}
        changed, self._changed_gangs = self._changed_gangs, {}
        for job_id in changed:
            if job_id not in batches and (job := self.by_id.get(job_id)):
                yield from self._offer(job, [])
        for job_id in sorted(batches, key=lambda job: origins[job][0]):
            yield from self._offer(self._join(job_id, batches[job_id], origins[job_id][1]), batches[job_id])

    def leave(self, record: PodRecord) -> None:
        job, record.job = record.job, None
        if job is None:
            return
        del job.pods[task_name(record.pod)]
        job.parked.pop(record, None)
        if not job.pods:
            del self.by_id[job.header.id]
            self.changes += 1
            self._cancel_gang(job)  # No pod is left to replace its placeholders.

    def resubmit(self, job: JobRecord) -> None:
        """Have a gang submitted again from its pods, as after a restart. The job keeps its queue position."""
        self._cancel_gang(job)
        job.parked.clear()
        for record in job.pods.values():
            record.task = record.node = None
            self._cluster.retranslate_pod(record.pod.key)

    def _cancel_gang(self, job: JobRecord) -> None:
        if job.declaration:
            self._gangs.record(job, None)
            self._apply(Cancel(at=0, job=job.header.id))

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

    def _offer(self, job: JobRecord, records: list[PodRecord]) -> Iterator[None]:
        """Submit the job's new tasks. Until a gang has started, its declaration follows its pods."""
        for record, task in job.parked.items():
            record.task, record.wait_reason = task, None
        workload, records, job.parked = job.workload, [*job.parked, *records], {}
        if workload and (not job.declaration or (workload.id and not any(map(is_running, job.pods.values())))):
            records = self._declare(job, records)
        # Bound pods go first, because a job that already runs is never rejected.
        for group in [record for record in records if record.node], [record for record in records if not record.node]:
            for start in range(0, len(group), TASKS_PER_SUBMIT):
                self._submit_tasks(job.header, group[start : start + TASKS_PER_SUBMIT])
                yield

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

    def _declare(self, job: JobRecord, arrivals: list[PodRecord]) -> list[PodRecord]:
        """Submit the gang if it is ready and has changed. Returns the pods that are still to be submitted."""
        records = [record for record in job.pods.values() if record.task]
        try:
            declaration = self._gangs.declare(job, records)
        except PodMustWait as error:
            if not any(record.node for record in records):
                self._cancel_gang(job)
            else:
                new = set(arrivals)
                for record in records:
                    if not (record.node or record in new):
                        self._apply(End(at=0, job=job.header.id, task=task_name(record.pod)))
            self._park(job, records, str(error))
            return [record for record in arrivals if record.node]
        if declaration == job.declaration and set(declaration.members).isdisjoint(arrivals):
            return arrivals
        self._cancel_gang(job)
        return self._submit_gang(job, declaration, records) if records else []

    def _park(self, job: JobRecord, records: list[PodRecord], message: str) -> None:
        """Keep the waiting pods from the engine."""
        explanation = Explanation(SKIPPED, "incomplete gang", message)
        for record in records:
            if record.task and not record.node:
                job.parked[record], record.task, record.wait_reason = record.task, None, explanation

    def _submit_gang(self, job: JobRecord, declaration: Declaration, records: list[PodRecord]) -> list[PodRecord]:
        assert job.workload
        job.header = replace(job.header, queue=job.header.queue or job.workload.queue)
        self._gangs.record(job, declaration)
        for record in records:
            record.task = record.task and self.with_role(record, record.task)
        members = set(declaration.members)
        others = [record for record in records if record not in members]
        try:
            placeholders = self._gangs.placeholders(job)
        except PodMustWait as error:
            if job.workload.id:
                self._gangs.record(job, None)
                self._park(job, records, f"{job.workload.title} cannot be used: {error}")
            else:
                message = f"the annotation {labels.TASK_GROUPS} cannot be used: {error}"
                self._reject([record for record in records if not record.node], MALFORMED, message)
            return [record for record in records if record.node]
        if not declaration.rules.open:
            self._submit_tasks(job.header, [record for record in others if record.node])
            others = [record for record in others if not record.node]
        header = replace(job.header, gang=declaration.rules, tasks=placeholders)
        if rejection := self._submit_tasks(header, declaration.members):
            self._reject([record for record in others if not record.node], REJECTED, rejection)
        return [record for record in others if record.task]

    def _submit_tasks(self, header: Submit, records: Sequence[PodRecord]) -> str | None:
        """Submit the records' tasks along with the header's. Returns the reason if they are rejected."""
        tasks = [*(as_reported(record) for record in records), *header.tasks]
        for decision in self._apply(replace(header, tasks=tasks)) if tasks else ():
            if not isinstance(decision, Reject):
                continue
            if header.gang or len({frozenset(task.resources) for task in tasks}) == 1:
                self._reject(records, REJECTED, decision.reason)
                return decision.reason
            for record in records:  # One pod's odd resource type must not fail the others.
                self._submit_tasks(header, [record])
        return None

    def _reject(self, records: Iterable[PodRecord], reason: str, message: str) -> None:
        for record in records:
            if record.node:
                record.has_no_queue = True
                self._cluster.retranslate_pod(record.pod.key)
            record.task = record.node = None
            record.reject(reason, message)
            self.leave(record)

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


def as_reported(record: PodRecord) -> TaskGroup:
    """The record's task, with the place where it runs or is being bound."""
    task = record.task
    assert task
    if not record.node:
        return task
    if record.bind and not task.devices:
        task = replace(task, devices=record.bind.place.devices, cpus=record.bind.place.cpus)
    return replace(task, node=record.node, since=started_at(record.pod))


def _originator_rank(pod: Pod, origin: JobOrigin | None) -> tuple[object, ...]:
    is_originator = origin is not None and task_name(pod) == origin.originator
    return not is_originator, pod.metadata.creation_timestamp, labels.TASK_GROUPS not in pod.metadata.annotations
