"""A job as the engine's `Submit` event."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from moorage.host.api.jobs import Owner, Request, task_name
from moorage.host.controller.live_job import LiveJob
from moorage.model.events import Submit, TaskGroup
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import Resources


def submission(job: int, request: Request, owner: Owner, gpu_resource: str, at: float) -> Submit:
    """Without its gates."""
    cpus, gpus = round(request.cpus * UNIT), round(request.gpus * UNIT)
    tasks = TaskGroup(
        Resources({VCORE: cpus, MEMORY: request.memory * UNIT, gpu_resource: gpus}),
        count=request.count,
        priority=request.priority,
        time_limit=request.time,
        aligned=request.aligned,
        gpu_memory=request.gpu_memory,
    )
    # A name that defaults to the program's is part of the command, which HTTP never shows.
    tags = {"name": request.name} if request.name else {}
    return Submit(str(job), [tasks], request.queue, owner.name, owner.groups, tags, request.gang, at=at)


def submission_of(live: LiveJob, node: str, gpu_resource: str, at: float, again: Iterable[int] | None) -> Submit:
    """The job as it stands, for an engine that does not know it. With `again`, only those tasks, for one that may."""
    job, queued = live.job, live.stored.queued
    event = submission(job.id, job.request, live.stored.owner, gpu_resource, at)
    # An attached job cannot start again, so it is among the last to be preempted.
    equal = replace(event.tasks[0], since=queued, preemptible=not job.attached)
    groups = _groups(live, equal, node) if again is None else (_named(live, index, equal, node) for index in again)
    return replace(
        event,
        tasks=list(groups),
        submitted=queued,
        held=job.held_by is not None,
        max_running=job.request.max_running,
        as_requested=True,
    )


def _groups(live: LiveJob, equal: TaskGroup, node: str) -> Iterator[TaskGroup]:
    """The engine numbers a group on from the last name that it was given, so untouched tasks stay together."""
    if not (live.tasks or live.job.request.index_ranges):
        yield equal
        return
    following = next_number = 0
    for index in sorted(live.running) if live.is_leaving() else live.job.request.indices():
        if index == next_number and index not in live.tasks:
            following, next_number = following + 1, index + 1
        elif not live.has_ended(index):
            if following:
                yield replace(equal, count=following)
            yield _named(live, index, equal, node)
            following, next_number = 0, index + 1
    if following:
        yield replace(equal, count=following)


def _named(live: LiveJob, index: int, equal: TaskGroup, node: str) -> TaskGroup:
    task = live.tasks.get(index)
    group = replace(equal, count=1, name=task_name(live.job.id, index), since=task.since if task else equal.since)
    if task and task.state == "running":
        return replace(group, node=node, devices=task.devices, cpus=task.cpus, leaving=live.must_stop(task))
    return group
