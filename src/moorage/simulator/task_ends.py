"""When simulated tasks end: after their `duration`, or at their time limit if that is sooner."""

from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf

from moorage.config.policy import Policy
from moorage.engine.engine import Engine
from moorage.engine.views.jobs import are_first_tasks, time_limits_of_running_tasks
from moorage.model.events import Configure, End, Event, Finish, Outcome, Submit, Update, UpdateJob

_Batch = tuple[float, int, str, dict[str, float], Outcome | None]
"""The end, a serial number, the job, its tasks that still run with their ends if no limit applied, and the outcome."""
_TIMED_OUT: Outcome = "timed-out"


def tasks_may_end(policy: Policy | None, events: Iterable[Event]) -> bool:
    """If none can, a burst of starts need not be recorded."""
    return bool(policy and _may_set_time_limits(policy.text)) or any(map(_gives_run_times, events))


def _gives_run_times(event: Event) -> bool:
    if type(event) is Configure:
        return _may_set_time_limits(event.yaml)
    if type(event) is UpdateJob:
        return event.time_limit is not None
    groups = event.tasks if type(event) is Submit else (event.task,) if type(event) is Update else ()
    return any(group.duration is not None or group.time_limit is not None for group in groups)


def _may_set_time_limits(config: str) -> bool:
    return "timelimit." in config.lower()


class TaskEnds:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._heap: list[_Batch] = []
        self._batches = 0
        self._running: dict[tuple[str, str], _Batch] = {}
        """By job and task, for those that have an end."""

    def record(self) -> None:
        """Follow the runs that ended and started in the engine's latest call."""
        runs = self._engine.runs
        for run in runs.ended:
            if run.cause != "resized" and (batch := self._running.pop((run.job, run.task), None)):
                del batch[3][run.task]
        latest: dict[str, _Batch | None] = {}
        for job, task, start, spec in runs.starts():
            done = inf if spec.duration is None else start + spec.duration
            latest[job] = self._add(job, task, done, start, spec.time_limit, latest.get(job))

    def follow_time_limits(self, job: str) -> None:
        """Move the ends of the job's running tasks after a change of their time limit."""
        batch = None
        for task, start, limit in time_limits_of_running_tasks(self._engine, job):
            before = self._running.pop((job, task), None)
            batch = self._add(job, task, before[3].pop(task) if before else inf, start, limit, batch)

    def _add(
        self, job: str, task: str, done: float, start: float, limit: float | None, batch: _Batch | None
    ) -> _Batch | None:
        """The task joins `batch`, that of the task before it, if they end alike. Returns the batch for the next."""
        end, outcome = (start + limit, _TIMED_OUT) if limit is not None and start + limit < done else (done, None)
        if end == inf:
            return batch
        if end < self._engine.now:
            end = self._engine.now
        if batch is None or end != batch[0] or outcome != batch[4]:
            self._batches += 1
            batch = end, self._batches, job, {}, outcome
            heappush(self._heap, batch)
        batch[3][task] = done
        self._running[job, task] = batch
        return batch

    def next_end(self) -> float:
        """Infinite if no running task has an end."""
        heap = self._heap
        while heap and not heap[0][3]:
            heappop(heap)
        return heap[0][0] if heap else inf

    def due(self, now: float) -> list[End | Finish]:
        """The events that end the tasks that are due, in the order of their starts. Their ends need no `record`."""
        heap = self._heap
        ends: list[End | Finish] = []
        while heap and heap[0][0] <= now:
            _, _, job, tasks, outcome = heappop(heap)
            is_whole = len(tasks) > 1 and not outcome and are_first_tasks(self._engine, job, list(tasks))
            if is_whole:
                ends.append(Finish(job, len(tasks), at=now))
            for task in tasks:
                del self._running[job, task]
                if not is_whole:
                    ends.append(End(job, task, outcome=outcome, at=now))
        return ends
