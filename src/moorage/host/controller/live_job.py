"""An unfinished job, and how the ends of its tasks become its own."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from moorage.host.api.jobs import CANCELLED, LOG_LOSS, LOST, TIMED_OUT, Task, task_name
from moorage.host.controller.store import StoredJob
from moorage.host.supervisor.messages import RunResult, Usage
from moorage.model.quantity import MEMORY, UNIT, round_quantity
from moorage.runtime.outcomes import JobResult

COMPLETED = JobResult("completed", 0)


class LiveJob:
    __slots__ = ("job", "running", "stored", "streams", "tasks", "terminal", "watchers")

    def __init__(self, stored: StoredJob, tasks: dict[int, Task]) -> None:
        self.stored = stored
        self.job = stored.job
        self.tasks = tasks
        """By index. A task without a record waits."""
        self.running = {index: task for index, task in tasks.items() if task.state == "running"}
        self.watchers: list[Callable[[], None]] = []
        """Called when a change to the job has been made."""
        self.streams: Sequence[int] = ()
        self.terminal = False

    def task(self, index: int) -> Task:
        """The task's record, which is made if it has none."""
        if index not in self.tasks:
            self.tasks[index] = Task(index, "waiting", self.stored.queued or self.job.submitted)
        return self.tasks[index]

    def waiting(self) -> list[int]:
        tasks = self.tasks
        return [index for index in self.job.request.indices() if index not in tasks or tasks[index].state == "waiting"]

    def has_ended(self, index: int) -> bool:
        return index in self.tasks and self.tasks[index].exit_status is not None

    def is_leaving(self) -> bool:
        """Whether all its running tasks are to stop, and none of the others may start until they have."""
        return self.stored.stopping or self.stored.restarting

    def must_stop(self, running: Task) -> bool:
        return self.is_leaving() or running.stopping is not None

    def run_name(self, task: Task) -> str:
        """Each start has a name of its own, so that nothing left by one is taken for another's."""
        return f"{task_name(self.job.id, task.index)}.{task.starts}"

    def is_done(self) -> bool:
        job = self.job
        ended = job.completed + job.failed + job.cancelled
        return not job.running and (self.stored.stopping or (ended == job.request.count and not self.stored.restarting))

    def recount(self) -> None:
        job, states = self.job, Counter(task.state for task in self.tasks.values())
        job.running, job.completed, cancelled = (
            states.pop(state, 0) for state in ("running", "completed", "cancelled")
        )
        job.failed = states.total() - states["waiting"]
        job.cancelled = job.cancelled if self.stored.stopping else cancelled

    def mark_stopping(self, result: JobResult) -> None:
        self.stored.result, self.stored.stopping, self.stored.restarting = result, True, False
        self.job.reason = result.reason

    def mark_ended(self, task: Task, result: JobResult, at: float) -> None:
        task.state, task.exit_status, task.reason, task.since = result.outcome, result.exit_status, result.reason, at
        if result.outcome == "completed":
            self.job.completed += 1
        elif result.outcome != "cancelled":
            self.job.failed += 1
        elif not self.stored.stopping:
            self.job.cancelled += 1

    def mark_waiting(self, tasks: Iterable[Task], at: float) -> None:
        """For tasks that do not run."""
        for task in tasks:
            task.state, task.since, task.out_of_memory = "waiting", at, False
            task.exit_status = task.reason = task.held_by = None
        self.recount()

    def add_usage(self, task: Task, usage: Usage) -> None:
        for total in task, self.job:
            total.peak_memory = max(total.peak_memory, usage.peak_memory)
            total.cpu_seconds = round(total.cpu_seconds + usage.cpu_seconds, 3)

    def result_of(self, task: Task, run: RunResult | None) -> JobResult:
        """How a start has ended, where None is one that never ran."""
        request = self.job.request
        if run is None or run.cause == "stopped":
            if task.stopping == "preempt" and not self.stored.stopping:
                return JobResult("preempted", CANCELLED, task.reason)
            return JobResult("cancelled", CANCELLED, task.reason if task.stopping == "cancel" else None)
        match run.cause:
            case "lost":
                return JobResult(
                    "lost", LOST, "the machine went down, or the task's supervisor was killed, while it ran"
                )
            case "time-limit":
                return JobResult("timed-out", TIMED_OUT, f"it reached its time limit of {request.time:g} s")
            case "memory-limit":
                limit = round_quantity(request.memory * UNIT, MEMORY)
                return JobResult("failed", run.status or 137, f"it used more than its {limit} of memory")
        return JobResult("failed", run.status, run.detail or None) if run.status else COMPLETED

    def may_retry(self, task: Task) -> bool:
        """A gang starts again whole, so its tasks share the retries."""
        request = self.job.request
        return (sum(each.retries for each in self.tasks.values()) if request.gang else task.retries) < request.retries

    def result(self) -> JobResult:
        """That of the first task to fail, or else of the first to be cancelled, or else to lose output."""
        if self.stored.stopping and self.stored.result:
            return self.stored.result
        notable = [task for task in self.tasks.values() if task.state != "completed" or LOG_LOSS in (task.reason or "")]
        if not notable:
            return COMPLETED
        return self.result_from(min(notable, key=lambda t: (t.state == "completed", t.state == "cancelled", t.since)))

    def result_from(self, task: Task) -> JobResult:
        """The job's result, if this ended task decides it."""
        assert task.state not in ("waiting", "running")
        reason = task.reason
        if self.job.request.count > 1:
            reason = f"task {task.index}: {reason or f'it exited with status {task.exit_status}'}"
        return JobResult(task.state, task.exit_status or 0, reason)

    def attach(self, streams: Sequence[int], *, terminal: bool) -> None:
        self.detach()
        self.streams, self.terminal = [os.dup(stream) for stream in streams], terminal

    def detach(self) -> None:
        for stream in self.streams:
            os.close(stream)
        self.streams = ()
