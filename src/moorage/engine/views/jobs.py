"""Reading jobs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import Struct

from moorage.engine.engine import Engine
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import NOMINATED, Job, PastJob
from moorage.engine.views.tasks import STARTED, UNSTARTED, TaskReader
from moorage.model.reasons import JobState
from moorage.model.resources import NOTHING, Resources
from moorage.model.views import JobView

ENDED = ("completing", "completed", "failed", "rejected")


class Placeholders(Struct, frozen=True):
    """A role of a gang that still has placeholders."""

    role: str | None
    members: int
    remaining: int
    resources: Resources


class JobReader(Struct, frozen=True, gc=False):
    partition: Partition
    record: Job | PastJob

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def user(self) -> str:
        return self.record.user

    @property
    def state(self) -> JobState:
        return self.record.state

    @property
    def queue(self) -> str | None:
        return self.record.queue.path if isinstance(self.record, Job) else self.record.queue

    @property
    def tags(self) -> Mapping[str, str]:
        return self.record.tags if isinstance(self.record, Job) else {}

    @property
    def is_live(self) -> bool:
        """A job stays live for a while after its last task, in case more are added."""
        return isinstance(self.record, Job)

    @property
    def is_waiting(self) -> bool:
        """Whether a task of it waits. Outside the pending queue, only its first and last tasks are looked at."""
        job = self.record
        if not isinstance(job, Job) or not job.tasks:
            return False
        first, last = next(iter(job.tasks.values())), next(reversed(job.tasks.values()))
        return bool(job.entries_by_class) or first.state in UNSTARTED or last.state in UNSTARTED

    @property
    def is_running(self) -> bool:
        """Whether a task of it runs now. Its state stays `running` while it waits again after an eviction."""
        job = self.record
        return isinstance(job, Job) and bool(job.used) and any(task.state in STARTED for task in job.tasks.values())

    @property
    def has_placeholders(self) -> bool:
        return isinstance(self.record, Job) and bool(self.record.placeholders)

    @property
    def priority(self) -> int | None:
        """The highest priority among its waiting tasks."""
        return self.record.priority if isinstance(self.record, Job) else None

    @property
    def state_log(self) -> list[tuple[float, JobState]]:
        return list(self.record.log)

    def tasks(self) -> list[TaskReader]:
        """The tasks that have not ended."""
        return list(map(TaskReader, self.record.tasks.values())) if isinstance(self.record, Job) else []

    def placeholders(self) -> list[Placeholders]:
        job = self.record
        if not isinstance(job, Job) or not job.placeholders:
            return []
        members = Counter(task.spec.role for task in job.tasks.values())
        return [
            Placeholders(role, members[role], len(tasks), next(iter(tasks)).shape.resources)
            for role, tasks in job.placeholders.items()
        ]

    def view(self, count_tasks: bool = True) -> JobView:
        """Without `count_tasks` it takes constant time, and shows no tasks or resources."""
        job, unpack = self.record, self.partition.lanes.unpack
        live = job if isinstance(job, Job) else None
        tasks = live.tasks.values() if live and count_tasks else ()
        unstarted = [task for task in tasks if task.state in UNSTARTED]
        # A task that was found running after a restart started before the job's log says.
        starts = [task.started or 0.0 for task in tasks if task.state in STARTED]
        running = len(starts)
        starts += [at for at, state in job.log if state == "running"]
        nominated = sum([task.shape.need for task in unstarted if task.state is NOMINATED])
        return JobView(
            id=job.id,
            partition=self.partition.policy.name,
            queue=self.queue,
            user=job.user,
            state="failed" if live and live.failed and not live.tasks else job.state,
            submitted=job.submitted,
            started=min(starts, default=None),
            ended=_end_of(job),
            running=running,
            waiting=len(unstarted),
            used=unpack(live.used - nominated) if live and tasks else NOTHING,
            pending=unpack(sum([task.shape.need for task in unstarted])) if unstarted else NOTHING,
            groups=job.groups,
            gang=bool(live and live.gangs),
            name=self.tags.get("name"),
            message=job.message,
        )


def find_job(engine: Engine, job_id: str) -> JobReader | None:
    """A live job, or else one that has lately ended."""
    for partition in engine.partitions.values():
        if job := partition.jobs.get(job_id):
            return JobReader(partition, job)
    for partition in engine.partitions.values():
        if past := partition.past.get(job_id):
            return JobReader(partition, past)
    return None


def cost_of_explaining(engine: Engine, job_id: str) -> int:
    """Roughly how many records `Engine.explain` reads."""
    reader = find_job(engine, job_id)
    if reader is None or not isinstance(reader.record, Job):
        return 0
    records = sum(
        len(each.jobs) + len(each.node_set.nodes) + each.deadline_count for each in engine.partitions.values()
    )
    return len(reader.record.tasks) + records * reader.is_waiting


def unstarted_tasks(engine: Engine, running: Mapping[str, int] = {}) -> Iterator[tuple[str, str, list[float]]]:
    """Each job with tasks that wait, its queue, and when each of those began to wait.

    `running` may give jobs' numbers of running tasks, so that jobs whose tasks all run are not searched.
    """
    for partition in engine.partitions.values():
        for job in partition.jobs.values():
            if len(job.tasks) > running.get(job.id, 0) and (
                since := [task.since for task in job.tasks.values() if task.state in UNSTARTED]
            ):
                yield job.id, job.queue.path, since


def has_tasks(engine: Engine, job_id: str) -> bool:
    job = engine.job(job_id)
    return bool(job and job.tasks)


def are_first_tasks(engine: Engine, job_id: str, names: list[str]) -> bool:
    """Whether these are the job's lowest-numbered tasks, in order, and so the ones that a `Finish` would end."""
    job = engine.job(job_id)
    return job is not None and names == list(islice(job.tasks, len(names)))


def time_limits_of_running_tasks(engine: Engine, job_id: str) -> Iterator[tuple[str, float, float | None]]:
    """Each one's name, its start and its limit."""
    job = engine.job(job_id)
    for task in job.tasks.values() if job else ():
        if task.state in STARTED and task.started is not None and not task.spec.hold:
            yield task.name, task.started, task.spec.time_limit


def next_task_number(engine: Engine, job_id: str) -> int:
    """The `<n>` in `<job>-<n>` of the job's next unnamed task."""
    job = engine.job(job_id)
    return job.next_number if job else 0


def _end_of(job: Job | PastJob) -> float | None:
    """When its last task ended, which is before it counts as completed."""
    ended = None
    for at, state in reversed(job.log):
        if state not in ENDED:
            break
        ended = at
    return ended
