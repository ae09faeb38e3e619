"""Groups pods into jobs and gangs, and submits them in the order in which they were created."""

from collections import Counter, defaultdict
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
from moorage.kubernetes.sync.namespaces import NamespaceTags, Tags
from moorage.kubernetes.sync.records import MALFORMED, REJECTED, JobRecord, PodRecord
from moorage.kubernetes.sync.succeeded_members import SucceededMembers
from moorage.kubernetes.sync.task_groups import MalformedAnnotation, Role, declared_roles, gang_parameters
from moorage.kubernetes.sync.translator import Translator, is_owned_by
from moorage.kubernetes.sync.users import ANONYMOUS, Users
from moorage.model.decisions import Reject
from moorage.model.events import Cancel, Submit, TaskGroup

TASKS_PER_SUBMIT = 500
MAX_ID_PART = 400
# A declared member costs us memory and its author nothing, so no ResourceQuota bounds them.
MAX_DECLARED_PER_NAMESPACE = 200_000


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


def role_of(pod: Pod) -> str | None:
    return pod.metadata.annotations.get(labels.TASK_GROUP_NAME)


def started_at(pod: Pod) -> float:
    return (pod.status.start_time or pod.metadata.creation_timestamp).timestamp()


class JobGrouper:
    def __init__(
        self,
        cluster: Cluster,
        apply: Apply,
        now: Callable[[], float],
        translator: Translator,
        users: Users,
        events: EventRecorder,
    ) -> None:
        self.by_id: dict[str, JobRecord] = {}
        """In the order of submission."""
        self.changes = 0
        """How many jobs have been added or removed."""
        self.namespaces = NamespaceTags(cluster, self._retag)
        self._cluster = cluster
        self._apply = apply
        self._now = now
        self._translator = translator
        self._users = users
        self._events = events
        self._origins: dict[str, tuple[int, JobOrigin]] = {}
        self._origins_at = 0.0
        self._declared: Counter[str] = Counter()
        """Gang members by namespace."""
        self._succeeded_members = SucceededMembers(cluster)
        self._succeeded: dict[str, Counter[str]] | None = None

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
        role = role_of(record.pod) if job.roles else None
        if role in job.roles or task.name == job.originator:
            return replace(task, role=role if role in job.roles else None, originator=task.name == job.originator)
        return task

    def submit(self, arrivals: Iterable[PodRecord]) -> Iterator[None]:
        """Give the engine these records' tasks. It yields now and then, for the caller to let other work in."""
        self._succeeded = None
        batches: dict[str, list[PodRecord]] = {}
        for record in sorted(arrivals, key=lambda record: arrival_order(record.pod)):
            batches.setdefault(record.job.header.id if record.job else self._id_of(record.pod), []).append(record)
        origins = {job: self._origin_of(job, records[0].pod) for job, records in batches.items()}
        for job_id in sorted(batches, key=lambda job: origins[job][0]):
            yield from self._submit_batch(job_id, batches[job_id], origins[job_id][1])

    def leave(self, record: PodRecord) -> None:
        job, record.job = record.job, None
        if job is None:
            return
        del job.pods[task_name(record.pod)]
        if not job.pods:
            del self.by_id[job.header.id]
            self.changes += 1
            if job.roles:
                self._declared[record.pod.metadata.namespace] -= job.declared
                self._apply(Cancel(at=0, job=job.header.id))  # No pod is left to replace its placeholders.

    def resubmit(self, job: JobRecord) -> None:
        """Have a gang submitted again from its pods, as after a restart. The job keeps its queue position."""
        self._apply(Cancel(at=0, job=job.header.id))
        job.gang_is_submitted = False
        for record in job.pods.values():
            record.task = record.node = None
            self._cluster.retranslate_pod(record.pod.key)

    def _retag(self, namespace: str, tags: Tags) -> None:
        """A new quota cannot wait for a new job: pods without an id share one that may never end."""
        for job in self.by_id.values():
            if job.first_pod.metadata.namespace == namespace:
                job.header = replace(job.header, tags=tags)
                if any(record.task for record in job.pods.values()):
                    self._apply(job.header)

    def _id_of(self, pod: Pod) -> str:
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

    def _submit_batch(self, job_id: str, records: list[PodRecord], origin: JobOrigin | None) -> Iterator[None]:
        job = self.by_id.get(job_id)
        if job is None:
            first = min(records, key=lambda record: _originator_rank(record.pod, origin)).pod
            job = self.by_id[job_id] = self._open(job_id, first, origin)
            self._declared[first.metadata.namespace] += job.declared
            self.changes += 1
        for record in records:
            assert record.task and record.task.name
            if record.job is None:
                self._check_metadata(job, record.pod)
            record.job, job.pods[record.task.name] = job, record
            record.task = self.with_role(record, record.task)

        # Bound pods go first, because a job that already runs is never rejected.
        bound = [record for record in records if record.node]
        waiting = [record for record in records if not record.node]
        if job.roles and not job.gang_is_submitted:
            job.gang_is_submitted = True
            if not self._declare(job, bound, waiting):
                return
            bound = []
        for group in bound, waiting:
            for start in range(0, len(group), TASKS_PER_SUBMIT):
                self._submit_tasks(job.header, group[start : start + TASKS_PER_SUBMIT])
                yield

    def _open(self, job_id: str, first: Pod, origin: JobOrigin | None) -> JobRecord:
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
        return JobRecord(header, origin.originator, first, self._roles_of(first))

    def _roles_of(self, pod: Pod) -> dict[str, Role]:
        try:
            return {} if self._cluster.settings.disable_gangs else declared_roles(pod)
        except MalformedAnnotation:
            return {}  # Only a bound pod gets this far with one.

    def _declare(self, job: JobRecord, bound: list[PodRecord], waiting: list[PodRecord]) -> bool:
        """Submit the gang, with its bound members and a placeholder for each missing one. False if it is rejected."""
        gang, ignored = gang_parameters(job.first_pod)
        if ignored:
            self._warn(job.main_pod, "GangScheduling", f"ignoring `{' '.join(ignored)}` in {labels.GANG_PARAMETERS}")
        members = [record for record in bound if role_of(record.pod) in job.roles]
        missing = Counter({name: role.min_member for name, role in job.roles.items()})
        if members:
            missing -= Counter(role_of(record.pod) or "" for record in members) + self._finished(job.header.id)
            if min(started_at(record.pod) for record in members) + gang.timeout < self._now():
                missing &= Counter(role_of(record.pod) or "" for record in waiting)  # Unused placeholders expired.
        elif succeeded := self._succeeded_members.beside(job.first_pod):
            # The gang has run. Only members that failed and are now created again still start together.
            recreated = {role_of(record.pod) for record in waiting}
            missing = Counter({name: count for name, count in missing.items() if name in recreated}) - succeeded
        try:
            placeholders = self._placeholders(job, missing)
        except PodMustWait as error:
            self._reject(waiting, MALFORMED, f"the annotation {labels.TASK_GROUPS} cannot be used: {error}")
            self._submit_tasks(job.header, bound)
            return False
        self._submit_tasks(job.header, [record for record in bound if role_of(record.pod) not in job.roles])
        rejection = self._submit_tasks(replace(job.header, gang=gang, tasks=placeholders), members)
        if rejection:
            self._reject(waiting, REJECTED, rejection)
        return not rejection

    def _placeholders(self, job: JobRecord, missing: Counter[str]) -> list[TaskGroup]:
        first = job.first_pod
        if self._declared[first.metadata.namespace] > MAX_DECLARED_PER_NAMESPACE:
            raise PodMustWait(f"the gangs of one namespace may declare {MAX_DECLARED_PER_NAMESPACE:,} members in all")
        for _ in range(2):  # One role's rules may make another role's labels matter.
            placeholders = [
                self._translator.placeholder(job.roles[name], first, count) for name, count in missing.items()
            ]
        return placeholders

    def _finished(self, job_id: str) -> Counter[str]:
        """By role, the members that have succeeded, and so need no placeholder. One scan serves a whole rebuild."""
        if self._succeeded is None:
            self._succeeded = defaultdict(Counter)
            for pod in self._cluster.pods.items.values():
                if pod.status.phase == "Succeeded" and (role := role_of(pod)):
                    self._succeeded[self._id_of(pod)][role] += 1
        return self._succeeded[job_id]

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
        role = role_of(pod)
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
