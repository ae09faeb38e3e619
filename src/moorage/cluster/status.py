"""A Job and its pods in the terms that the client has for a job on one machine."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime

from msgspec.structs import replace

from moorage.cluster.objects import BatchJob, Submission, TaskPod
from moorage.host.api.jobs import CANCELLED, LOST, TIMED_OUT, Job, Request, State, Task
from moorage.host.client.options import queue_path

_NORMAL_WAITS = "ContainerCreating", "PodInitializing"
_GONE = "its pod was deleted"


def new_job(submission: Submission, submitted: float) -> Job:
    """Its queue is the one that it asked for. Only the scheduler knows what the placement rules made of that."""
    request = submission.request
    queue = queue_path(request.queue) if request.queue else ""
    return Job(submission.id, submission.name, submission.user, queue, request, submitted)


def as_cancelled(job: Job, reason: str) -> Job:
    ended = time.time()
    return replace(job, state="cancelled", ended=ended, exit_status=CANCELLED, running=0, held_by=None, reason=reason)


def in_order(pods: Iterable[TaskPod]) -> list[TaskPod]:
    return sorted(pods, key=lambda pod: (pod.restarts, pod.metadata.creation_timestamp))


def describe(batch: BatchJob, pods: Iterable[TaskPod]) -> tuple[Job, list[Task]]:
    """The job, and those of its tasks that have or had a pod."""
    job = new_job(batch.submission(), batch.metadata.creation_timestamp.timestamp())
    pods = in_order(
        pod for pod in pods if any(owner.uid == batch.metadata.uid for owner in pod.metadata.owner_references)
    )
    tasks = _tasks(batch, job, {pod.position: pod for pod in pods})
    starts = [start for pod in pods if (start := _start_of(pod))]
    job.started, job.last_started = min(starts, default=None), max(starts, default=None)
    counts = Counter(task.state for task in tasks)
    failures = sorted((task for task in tasks if task.exit_status and task.state != "cancelled"), key=lambda t: t.since)
    job.running, job.completed, job.failed = counts["running"], counts["completed"], len(failures)
    job.out_of_memory = any(task.out_of_memory for task in tasks)

    end = batch.end()
    if batch.metadata.deletion_timestamp and not (end or job.running):
        return as_cancelled(job, "its Job was deleted"), tasks
    if not end:
        # The Job's end follows that of its last pod by a second.
        is_ending = job.completed + job.failed == job.request.count or (job.request.gang and failures)
        job.state = "running" if job.running or (job.started and is_ending) else "waiting"
        job.held_by = job.user if batch.spec.suspend else None
        job.reason = next((task.reason for task in tasks if task.state == "waiting" and task.reason), None)
        return job, tasks
    job.ended = max(end.last_transition_time.timestamp(), job.submitted)
    if end.type == "Complete":
        job.state, job.exit_status = "completed", 0
    elif failures:
        job.state, job.exit_status, job.reason = failures[0].state, failures[0].exit_status, failures[0].reason
        if job.request.count > 1:
            job.reason = f"task {failures[0].index}: {job.reason or f'it exited with {job.exit_status}'}"
    else:
        job.state, job.exit_status, job.reason = "lost", LOST, end.message or _GONE
    return job, tasks


def _tasks(batch: BatchJob, job: Job, latest: dict[int, TaskPod]) -> list[Task]:
    """The Job's lists of indices decide what has ended: a failed pod may be replaced, and any may be deleted."""
    completed, failed = set(_positions(batch.status.completed_indexes)), set(_positions(batch.status.failed_indexes))
    is_over = batch.end() or batch.metadata.deletion_timestamp
    tasks = []
    for position, index in enumerate(job.request.indices()):
        pod = latest.get(position)
        if not (pod or position in completed or position in failed):
            continue
        task = _task_of(pod, index) if pod else Task(index, "waiting", job.submitted)
        if position in completed:
            task.state, task.exit_status, task.reason = "completed", 0, None
        elif task.exit_status and not (position in failed or is_over) and _starts_again(task, job.request):
            task.reason = f"it starts again: {task.reason or f'it exited with {task.exit_status}'}"
            task.state, task.exit_status = "waiting", None
        elif position in failed and task.exit_status is None:
            task.state, task.exit_status, task.reason = "lost", LOST, _GONE
        tasks.append(task)
    return tasks


def _starts_again(task: Task, request: Request) -> bool:
    return request.requeue if task.state == "preempted" else task.retries < request.retries


def _task_of(pod: TaskPod, index: int) -> Task:
    started, ended = _start_of(pod), pod.main.state.terminated
    since = started or pod.metadata.creation_timestamp.timestamp()
    task = Task(index, "waiting", since, pod.restarts + bool(started), started=started, retries=pod.retries)
    if pod.is_finished:
        task.since = _seconds(ended.finished_at if ended else None) or since
        task.state, task.exit_status, task.reason = _outcome(pod)
        task.out_of_memory = bool(ended and ended.reason == "OOMKilled")
    elif started:
        task.state = "running"
    else:
        task.reason = _obstacle(pod)
    return task


def _outcome(pod: TaskPod) -> tuple[State, int, str | None]:
    ended = pod.main.state.terminated
    if pod.status.reason == "DeadlineExceeded":
        return "timed-out", TIMED_OUT, "it reached its time limit"
    if pod.status.phase == "Succeeded":
        return "completed", 0, None
    if disruption := pod.condition("DisruptionTarget", "True"):
        return "preempted", CANCELLED, disruption.message
    if pod.metadata.deletion_timestamp:
        return "cancelled", CANCELLED, _GONE
    if not (ended and ended.exit_code):
        return "failed", LOST, pod.status.message or _obstacle(pod) or "another container of its pod failed"
    reasons = {"OOMKilled": "it used more than its memory", "Error": None}
    return "failed", ended.exit_code, reasons.get(ended.reason, ended.message or pod.status.message or ended.reason)


def _obstacle(pod: TaskPod) -> str | None:
    """Why a pod's command does not run yet, unless that is only a matter of time."""
    if unscheduled := pod.condition("PodScheduled", "False"):
        return unscheduled.message
    for container in pod.status.init_container_statuses + pod.status.container_statuses:
        waiting, ended = container.state.waiting, container.state.terminated
        if waiting and waiting.reason not in _NORMAL_WAITS:
            return f"{waiting.reason}: {waiting.message}"
        if ended and ended.exit_code:
            return f"container {container.name} exited with {ended.exit_code}"
    return None


def _start_of(pod: TaskPod) -> float | None:
    state = pod.main.state.running or pod.main.state.terminated
    return _seconds(state.started_at) if state else None


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _positions(text: str) -> Iterator[int]:
    """From a list such as `1,3-5`."""
    for first, _, last in (span.partition("-") for span in text.split(",") if span):
        yield from range(int(first), int(last or first) + 1)
