"""When simulated tasks end: after their `duration`, or at their time limit if that is sooner."""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf

from moorage.engine.engine import Engine
from moorage.engine.views.jobs import are_first_tasks
from moorage.model.events import End, Event, Finish, Submit, Update
from moorage.model.runs import Run

_Batch = dict[str, None]
"""The names of one job's tasks that started together, end together and still run."""


def has_timed_tasks(event: Event) -> bool:
    groups = event.tasks if type(event) is Submit else (event.task,) if type(event) is Update else ()
    return any(group.duration is not None or group.time_limit is not None for group in groups)


class TaskEnds:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._heap: list[tuple[float, int, str, _Batch]] = []
        self._batches = 0
        self._running: dict[tuple[str, str], tuple[float, _Batch]] = {}
        """By job and task, for those that have an end."""

    def record(self, runs: Iterable[Run]) -> None:
        started: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
        for run in runs:
            spec = run.spec
            if run.end is not None:
                if known := self._running.pop((run.job, run.task), None):
                    known[1].pop(run.task, None)
                    if run.cause == "resized":
                        started[run.job].append((known[0], run.task))
            elif (spec.duration is not None or spec.time_limit is not None) and not run.continued:
                seconds = inf if spec.duration is None else spec.duration
                if spec.time_limit is not None and spec.time_limit < seconds:
                    seconds = spec.time_limit
                started[run.job].append((run.start + seconds, run.task))
            elif run.job not in started:
                started[run.job] = []
        for job, tasks in started.items():
            self._add(job, tasks)

    def next_end(self) -> float:
        """Infinite if no running task has an end."""
        heap = self._heap
        while heap and not heap[0][3]:
            heappop(heap)
        return heap[0][0] if heap else inf

    def due(self, now: float) -> list[End | Finish]:
        """The events that end the tasks that are due, in the order of their starts. Their ends need no `record`."""
        ends: list[End | Finish] = []
        while self._heap and self._heap[0][0] <= now:
            _, _, job, batch = heappop(self._heap)
            for task in batch:
                del self._running[job, task]
            if len(batch) > 1 and are_first_tasks(self._engine, job, list(batch)):
                ends.append(Finish(job, len(batch), at=now))
            else:
                ends += [End(job, task, at=now) for task in batch]
        return ends

    def _add(self, job: str, tasks: list[tuple[float, str]]) -> None:
        entry: tuple[float, _Batch] = -1, {}
        for end, task in tasks:
            if end != entry[0]:
                entry = end, {}
                self._batches += 1
                heappush(self._heap, (max(end, self._engine.now), self._batches, job, entry[1]))
            entry[1][task] = None
            self._running[job, task] = entry
