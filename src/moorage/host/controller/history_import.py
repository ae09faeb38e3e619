"""Gives the history what the store knows and it lacks: the last moments before a crash, or all of an older state."""

from moorage.accounting.history import Recovered
from moorage.accounting.rows import job_row
from moorage.accounting.schema import GapRow
from moorage.host.api.jobs import Job, Task, task_name
from moorage.host.controller.store import Store
from moorage.host.controller.submission import submission
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.model.events import Submit
from moorage.model.resources import NOTHING
from moorage.model.runs import Run
from moorage.model.views import JobView
from moorage.runtime.outcomes import JobResult

# The store may write an end a little after the history has.
_OVERLAP_SECONDS = 5


def ended_since(store: Store, machine: NodeMonitor, partition: str, last_written: float) -> Recovered:
    found, since, unknown = Recovered(), last_written - _OVERLAP_SECONDS, list[float]()
    for stored in store.not_ended_before(since):
        job = stored.job
        event = submission(job.id, job.request, stored.owner, machine.gpus.resource, stored.queued or job.submitted)
        for task in store.tasks(job.id).values():
            if task.starts and task.since >= since and task.state not in ("waiting", "running"):
                start = _start_of(job, task)
                wait = 0 if start is None or task.starts > 1 else max(0, start - event.at)
                found.runs.append(_run(job, task, event, machine.name, task.since if start is None else start, wait))
                if start is None or (task.starts > 1 and not last_written):
                    unknown += job.started or job.submitted, task.since
        if job.ended and job.state != "waiting" and job.state != "running":
            result = JobResult(job.state, job.exit_status or 0, job.reason)
            found.jobs.append(row := job_row(_view(job, event, partition), {}, result))
            row.started = job.started and round(job.started, 3)
    if unknown:
        found.gaps.append(GapRow(round(min(unknown), 3), round(max(unknown), 3)))
    return found


def _start_of(job: Job, task: Task) -> float | None:
    """The first format of the store kept only the job's start, which is a task's only if all started then."""
    started_with_job = task.starts == 1 and (job.request.count == 1 or job.request.gang)
    return task.started or (job.started if started_with_job else None)


def _run(job: Job, task: Task, event: Submit, node: str, start: float, wait: float) -> Run:
    assert task.state != "waiting" and task.state != "running"
    spec = event.tasks[0]
    return Run(
        job=event.id,
        task=task_name(job.id, task.index),
        attempt=task.starts,
        queue=job.queue,
        user=job.user,
        node=node,
        resources=spec.resources,
        devices=task.devices,
        wait=wait,
        start=start,
        spec=spec,
        gang=0 if job.request.gang else None,
        end=max(start, task.since),
        cause=task.state,
        exit_status=task.exit_status,
    )


def _view(job: Job, event: Submit, partition: str) -> JobView:
    return JobView(
        id=event.id,
        partition=partition,
        queue=job.queue,
        user=job.user,
        state="completed",
        submitted=event.at,
        started=job.started,
        ended=job.ended,
        running=0,
        waiting=0,
        used=NOTHING,
        pending=NOTHING,
        groups=event.groups,
        gang=job.request.gang,
        name=job.request.name,
        message=None,
    )
