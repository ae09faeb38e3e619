"""An unfinished job: how the ends of its tasks become its own, and how the engine is told of it."""

import os
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from moorage.host.api.jobs import CANCELLED, LOST, TIMED_OUT, Owner, Request, Task, task_name
from moorage.host.controller.store import StoredJob
from moorage.host.supervisor.messages import RunResult
from moorage.model.events import Submit, TaskGroup
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE, round_quantity
from moorage.model.resources import Resources
from moorage.runtime.outcomes import JobResult

COMPLETED = JobResult("completed", 0)


class LiveJob:
    __slots__ = ("awaits", "job", "stored", "streams", "tasks", "terminal", "watchers")

    def __init__(self, stored: StoredJob, tasks: dict[int, Task]) -> None:
        self.stored = stored
        self.job = stored.job
        self.tasks = tasks
        """The unfinished and finished ones that have ever been placed, by index."""
        self.awaits: set[int] = set()
        self.watchers: list[Callable[[], None]] = []
        """Called when a change to the job has been made."""
        self.streams: Sequence[int] = ()
        self.terminal = False

    def running(self) -> list[Task]:
        return [task for task in self.tasks.values() if task.state == "running"]

    def waiting(self) -> list[int]:
        begun = self.tasks
        return [
            index for index in range(self.job.request.count) if index not in begun or begun[index].state == "waiting"
        ]

    def has_ended(self, index: int) -> bool:
        return index in self.tasks and self.tasks[index].exit_status is not None

    def must_stop(self, running: Task) -> bool:
        """Only a preemption gives a running task a reason."""
        return self.stored.stopping or running.reason is not None

    def run_name(self, task: Task) -> str:
        """Each start has a name of its own, so that nothing left by one is taken for another's."""
        return f"{task_name(self.job.id, task.index)}.{task.starts}"

    def is_done(self) -> bool:
        job = self.job
        return not job.running and (self.stored.stopping or job.completed + job.failed == job.request.count)

    def result_of(self, outcome: RunResult) -> JobResult | None:
        """How a task has ended, or None if it waits again."""
        request = self.job.request
        match outcome.cause:
            case "stopped":
                return JobResult("cancelled", CANCELLED) if self.stored.stopping else None
            case "lost":
                return JobResult(
                    "lost", LOST, "the machine went down, or the task's supervisor was killed, while it ran"
                )
            case "time-limit":
                return JobResult("timed-out", TIMED_OUT, f"it reached its time limit of {request.time:g} s")
            case "memory-limit":
                limit = round_quantity(request.memory * UNIT, MEMORY)
                return JobResult("failed", outcome.status or 137, f"it used more than its {limit} of memory")
        return JobResult("failed", outcome.status, outcome.detail or None) if outcome.status else COMPLETED

    def note_log_loss(self, task: Task, loss: str) -> None:
        """It becomes the job's reason unless that already has one."""
        result = self.stored.result or COMPLETED
        task.reason = f"{task.reason}; {loss}" if task.reason else loss
        reason = loss if self.job.request.count == 1 else f"task {task.index}: {loss}"
        self.stored.result = replace(result, reason=result.reason or reason)

    def attach(self, streams: Sequence[int], *, terminal: bool) -> None:
        self.detach()
        self.streams, self.terminal = [os.dup(stream) for stream in streams], terminal

    def detach(self) -> None:
        for stream in self.streams:
            os.close(stream)
        self.streams = ()

    def as_event(self, node: str, at: float) -> Submit:
        """The job as it stands. After a restart some tasks run already, and others have ended."""
        job, queued = self.job, self.stored.queued
        event = submission(str(job.id), job.request, self.stored.owner, at)
        equal = replace(event.tasks[0], since=queued)
        # The engine numbers a group on from the last name that it was given, so the untouched rest stays one group.
        named = min(max(self.tasks) + 2, equal.count) if self.tasks else 0
        groups = [group for index in range(named) if (group := self._as_group(index, equal, node))]
        if named < equal.count and not self.stored.stopping:
            groups.append(replace(equal, count=equal.count - named))
        return replace(event, tasks=groups, submitted=queued)

    def _as_group(self, index: int, equal: TaskGroup, node: str) -> TaskGroup | None:
        if self.has_ended(index):
            return None
        task = self.tasks.get(index)
        group = replace(equal, count=1, name=task_name(self.job.id, index), since=task.since if task else equal.since)
        if task and task.state == "running":
            return replace(group, node=node, devices=task.devices, cpus=task.cpus, leaving=self.must_stop(task))
        return None if self.stored.stopping else group


def submission(job: str, request: Request, owner: Owner, at: float) -> Submit:
    amounts = {VCORE: round(request.cpus * UNIT), MEMORY: request.memory * UNIT, GPU: round(request.gpus * UNIT)}
    tasks = TaskGroup(
        Resources(amounts),
        count=request.count,
        priority=request.priority,
        time_limit=request.time,
        aligned=request.aligned,
        gpu_memory=request.gpu_memory,
    )
    # A name that defaults to the program's is part of the command, which HTTP never shows.
    tags = {"name": request.name} if request.name else {}
    return Submit(job, [tasks], request.queue, owner.name, owner.groups, tags, request.gang, at=at)
