"""Views of jobs and tasks."""

from collections.abc import Iterator, Mapping
from itertools import islice

from moorage.engine.engine import Engine
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import NOMINATED, RUNNING, TERMINATING, WAITING, Job, PastJob, Task
from moorage.model.resources import NOTHING
from moorage.model.views import JobView, TaskView

ENDED = ("completing", "completed", "failed", "rejected")
UNSTARTED = (WAITING, NOMINATED)
STARTED = (RUNNING, TERMINATING)


def all_jobs(partition: Partition) -> list[Job | PastJob]:
    """The live ones from the newest, then those that have ended."""
    return [*reversed(partition.jobs.values()), *reversed(partition.past.values())]


def queue_path(job: Job | PastJob) -> str | None:
    return job.queue.path if isinstance(job, Job) else job.queue


def given_name(job: Job | PastJob) -> str | None:
    return job.tags.get("name") if isinstance(job, Job) else None


def is_waiting(job: Job | PastJob) -> bool:
    """Whether it has anything in the pending queue, or is about to start in the place of its victims."""
    if not isinstance(job, Job) or not job.tasks:
        return False
    return bool(job.entries_by_class) or next(iter(job.tasks.values())).state is NOMINATED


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


def are_first_tasks(engine: Engine, job_id: str, names: list[str]) -> bool:
    """Whether these are the job's lowest-numbered tasks, in order, and so the ones that a `Finish` would end."""
    job = engine.job(job_id)
    return job is not None and names == list(islice(job.tasks, len(names)))


def next_task_number(engine: Engine, job_id: str) -> int:
    """The `<n>` in `<job>-<n>` of the job's next unnamed task."""
    job = engine.job(job_id)
    return job.next_number if job else 0


def job_view(partition: Partition, job: Job | PastJob) -> JobView:
    live = job if isinstance(job, Job) else None
    tasks = live.tasks.values() if live else ()
    needs = [task.shape.need for task in tasks if task.state in UNSTARTED]
    return JobView(
        id=job.id,
        partition=partition.policy.name,
        queue=queue_path(job),
        user=job.user,
        state=job.state,
        submitted=job.submitted,
        started=next((at for at, state in job.log if state == "running"), None),
        ended=_end_of(job),
        running=sum([task.state in STARTED for task in tasks]) if len(needs) < len(tasks) else 0,
        waiting=len(needs),
        used=partition.lanes.unpack(live.used) if live else NOTHING,
        pending=partition.lanes.unpack(sum(needs)),
        groups=job.groups,
        gang=bool(live and live.gangs),
        name=given_name(job),
        message=job.message,
    )


def _end_of(job: Job | PastJob) -> float | None:
    """When its last task ended, which is before it counts as completed."""
    ended = None
    for at, state in reversed(job.log):
        if state not in ENDED:
            break
        ended = at
    return ended


def task_view(task: Task) -> TaskView:
    grant = task.grant
    return TaskView(
        name=task.name,
        job=task.job.id,
        state=task.state,
        resources=task.shape.resources,
        priority=task.spec.priority,
        asked=task.since,
        started=task.started if task.state in STARTED else None,
        node=task.node.id if task.node else None,
        devices=grant.devices if grant else (),
        cpus=grant.cpus if grant else (),
        numa=grant.numa if grant else (),
        time_limit=task.spec.time_limit,
    )
