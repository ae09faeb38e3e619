"""Gives a job's tasks to the engine: singly, or as a gang once that is complete."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from moorage.kubernetes.context import labels
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.labels import task_name
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.sync.gang_declarer import GangDeclarer, is_running, started_at
from moorage.kubernetes.sync.records import MALFORMED, REJECTED, SKIPPED, Declaration, Explanation, JobRecord, PodRecord
from moorage.model.decisions import Reject
from moorage.model.events import Cancel, End, Submit, TaskGroup

TASKS_PER_SUBMIT = 500
RETRY_SECONDS = 30


class TaskSubmitter:
    """`leave` takes a rejected pod out of its job."""

    def __init__(self, cluster: Cluster, apply: Apply, gangs: GangDeclarer, leave: Callable[[PodRecord], None]) -> None:
        self._cluster = cluster
        self._apply = apply
        self._gangs = gangs
        self._leave = leave

    def offer(self, job: JobRecord, records: list[PodRecord]) -> Iterator[None]:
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

    def cancel_gang(self, job: JobRecord) -> None:
        if job.declaration:
            self._gangs.record(job, None)
            self._apply(Cancel(at=0, job=job.header.id))

    def _declare(self, job: JobRecord, arrivals: list[PodRecord]) -> list[PodRecord]:
        """Submit the gang if it is ready and has changed. Returns the pods that are still to be submitted."""
        records = [record for record in job.pods.values() if record.task]
        try:
            declaration = self._gangs.declare(job, records)
        except PodMustWait as error:
            if not any(record.node for record in records):
                self.cancel_gang(job)
            else:
                new = set(arrivals)
                for record in records:
                    if not (record.node or record in new):
                        self._apply(End(at=0, job=job.header.id, task=task_name(record.pod)))
            self._park(job, records, str(error))
            return [record for record in arrivals if record.node]
        if declaration == job.declaration and set(declaration.members).isdisjoint(arrivals):
            return arrivals
        self.cancel_gang(job)
        return self._submit_gang(job, declaration, records) if records else []

    def _park(self, job: JobRecord, records: list[PodRecord], message: str) -> None:
        """Keep the waiting pods from the engine."""
        explanation = Explanation(SKIPPED, "incomplete gang", message)
        for record in records:
            if record.task and not record.node:
                job.parked[record], record.task, record.wait_reason = record.task, None, explanation

    def _submit_gang(self, job: JobRecord, declaration: Declaration, records: list[PodRecord]) -> list[PodRecord]:
        assert job.workload
        job.header = replace(job.header, queue=declaration.queue)
        self._gangs.record(job, declaration)
        for record in records:
            record.task = record.task and self._gangs.as_member(job, record.pod, record.task)
        members = set(declaration.members)
        others = [record for record in records if record not in members]
        try:
            job.placeholders = placeholders = self._gangs.placeholders(job)
        except PodMustWait as error:
            if job.workload.id:
                self._gangs.record(job, None)
                self._park(job, records, f"{job.workload.title} cannot be used: {error}")
                self._gangs.retry_later(job, RETRY_SECONDS)  # Other gangs of its namespace may end.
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
            if job.parked:
                self._gangs.record(job, None)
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
            task, job = record.task, record.job
            record.task = record.node = None
            record.reject(reason, message)
            if task and job and record.workload and not (record.fatal_reason or record.has_no_queue):
                job.parked[record] = task  # Tried again one by one, the pods would only say that their gang lacks some.
            else:
                self._leave(record)


def as_reported(record: PodRecord) -> TaskGroup:
    """The record's task, with the place where it runs or is being bound."""
    task = record.task
    assert task
    if not record.node:
        return task
    if record.bind and not task.devices:
        task = replace(task, devices=record.bind.place.devices, cpus=record.bind.place.cpus)
    return replace(task, node=record.node, since=started_at(record.pod))
