"""Makes run records. That of a start is made only when it is read, so a burst of starts pays nothing for it."""

from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from moorage.engine.state.jobs import Task
from moorage.model.events import TaskGroup
from moorage.model.runs import EndCause, Run


class RunLog:
    """The runs that ended and started in the engine's latest call. No run starts and then ends within one call."""

    __slots__ = ("ended", "started_tasks")

    def __init__(self) -> None:
        self.ended: list[Run] = []
        self.started_tasks: list[Task] = []

    def __bool__(self) -> bool:
        return bool(self.ended or self.started_tasks)

    def __iter__(self) -> Iterator[Run]:
        """The runs that ended come before those that started."""
        return chain(self.ended, map(current_run, self.started_tasks))

    def starts(self) -> list[tuple[str, str, float, TaskGroup]]:
        """The job, task, start and request of each new attempt, for a reader that needs no more of its run."""
        return [
            (task.job.id, task.name, task.started, task.spec)
            for task in self.started_tasks
            if task.started is not None and not (task.run and task.run.continued)
        ]

    def clear(self) -> None:
        self.ended.clear()
        self.started_tasks.clear()


def current_run(task: Task, end: float | None = None, cause: EndCause | None = None) -> Run:
    """The run of a running or terminating task. A victim counts as preempted, unless it completed in time."""
    devices = () if task.grant is None else task.grant.devices
    if (run := task.run) is not None:
        cause = run.cause or cause
        if run.eviction and cause not in (None, "completed", "resized"):
            cause = "preempted"
        return replace(run, devices=devices, spec=task.spec, end=end if run.end is None else run.end, cause=cause)
    job, node, started = task.job, task.node, task.started
    assert node is not None and started is not None
    return Run(
        job.id,
        task.name,
        task.attempt,
        job.queue.path,
        job.user,
        node.id,
        task.shape.resources,
        devices,
        started - task.since if started > task.since else 0.0,
        started,
        task.spec,
        None if task.gang is None else task.gang.number,
        False,
        end,
        cause,
    )


def amend_run(task: Task, **fields: object) -> None:
    """Keep the run as it is now, but for `fields`, whatever happens to the task next."""
    task.run = replace(current_run(task), **fields)
