"""Playing an engine's future, for dry runs, previews and expected starts. It changes the engine, so give it a copy.

The future that it plays is the one that can be known: nothing new arrives, a victim leaves at once and waits again,
and a task runs until its time limit, or for ever.
"""

from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from math import inf
from typing import Protocol

from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import RUNNING, TERMINATING, Job, Task
from moorage.model.decisions import Decision, Place, Preempt
from moorage.model.events import End, Event, Requeue
from moorage.model.reasons import Explanation, Wait

MAX_DECISIONS = 500_000
MAX_DECISIONS_EXPLAINED = 100_000
_LAST_INSTANT = 1e12


class Playable(Protocol):
    partitions: dict[str, Partition]

    def apply(self, event: Event) -> list[Decision]: ...
    def schedule(self, now: float) -> list[Decision]: ...
    def next_wakeup(self) -> float | None: ...
    def job(self, job_id: str) -> Job | None: ...


class Playback:
    def __init__(self, engine: Playable, now: float, until: float) -> None:
        self.engine = engine
        self.now = now
        self.until = until
        """When to stop. It is brought forward if too many decisions come before it."""
        allocated = [
            task for part in engine.partitions.values() for node in part.node_set.nodes.values() for task in node.tasks
        ]
        self._ends = [_end_of(task) for task in allocated if task.state is RUNNING and task.deadline < inf]
        heapify(self._ends)
        for task in allocated:
            if task.state is TERMINATING:
                engine.apply(Requeue(at=now, job=task.job.id, task=task.name))

    def instants(self, max_decisions: int) -> Iterator[list[Decision]]:
        """All that is decided at each instant at which anything can be."""
        decided = 0
        while self.now <= self.until:
            decisions = self._settle()
            yield decisions
            decided += len(decisions) + 1
            if decided > max_decisions:
                self.until = self.now
            wakeup = self.engine.next_wakeup()
            self.now = min(self._ends[0][0] if self._ends else inf, inf if wakeup is None else wakeup)

    def _settle(self) -> list[Decision]:
        engine, now = self.engine, self.now
        unanswered: list[Decision] = []
        while self._ends and self._ends[0][0] <= now:
            deadline, job, name = heappop(self._ends)
            task = self._task(job, name)
            if task and task.state is RUNNING and task.deadline == deadline:
                unanswered += engine.apply(End(at=now, job=job, task=name))
        decisions: list[Decision] = []
        while True:
            unanswered += engine.schedule(now)
            while unanswered:
                decisions += unanswered
                unanswered = [answer for decision in unanswered for answer in self._act_on(decision)]
            wakeup = engine.next_wakeup()
            if wakeup is None or wakeup > now:
                return decisions

    def _act_on(self, decision: Decision) -> Sequence[Decision]:
        if type(decision) is Preempt:
            return self.engine.apply(Requeue(at=self.now, job=decision.job, task=decision.task))
        if type(decision) is Place and (task := self._task(decision.job, decision.task)) and task.deadline < inf:
            heappush(self._ends, _end_of(task))
        return ()

    def _task(self, job_id: str, name: str) -> Task | None:
        job = self.engine.job(job_id)
        return job.tasks.get(name) if job else None


def _end_of(task: Task) -> tuple[float, str, str]:
    return task.deadline, task.job.id, task.name


def may_have_expected_start(engine: Playable, explanation: Explanation) -> bool:
    """Whether playing the future could tell when the job starts: only a deadline or a timer can make that happen."""
    is_timed = any(each.deadline_count or each.timers for each in engine.partitions.values())
    return is_timed and any(map(_could_start, explanation.waits))


def with_expected_starts(engine: Playable, explanation: Explanation) -> Explanation:
    """Play on until the first task of each of the job's waits has started, which must be later than now."""
    now, job_id = explanation.at, explanation.job
    unstarted = {wait.tasks[0] for wait in explanation.waits if _could_start(wait)}
    starts: dict[str, float] = {}
    for decisions in Playback(engine, now, _LAST_INSTANT).instants(MAX_DECISIONS_EXPLAINED):
        for place in decisions:
            if type(place) is Place and place.job == job_id and place.task in unstarted:
                unstarted.remove(place.task)
                starts[place.task] = place.at
        if not unstarted:
            break
    return explanation.with_starts(starts)


def _could_start(wait: Wait) -> bool:
    return bool(wait.tasks) and not getattr(wait.cause, "never", False)
