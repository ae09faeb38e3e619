"""Who ran what, and when. The simulator needs it to end tasks on time and to sum a run up."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import groupby, islice
from math import inf
from typing import Any, Literal

from moorage.engine.engine import Engine
from moorage.engine.state.jobs import NOMINATED, WAITING, Gang, Job, Task
from moorage.model.decisions import (
    Accept,
    Decision,
    Drop,
    Finished,
    Lost,
    Place,
    Preempt,
    Reject,
    RejectConfig,
    RejectNode,
)
from moorage.model.events import End, Finish
from moorage.model.resources import Resources

_NOT_STARTED = WAITING, NOMINATED


def wait_of(task: Task) -> float:
    """How long a task that has just been placed had waited."""
    return max(0.0, (task.started or 0.0) - task.since)


class Account:
    """The history of one leaf queue."""

    def __init__(self) -> None:
        self.jobs = 0
        self.starts = 0
        self.waits = array("d")
        self.waiters = array("q")
        """How many tasks or gangs started after each of the `waits`."""
        self.seconds: defaultdict[Resources, float] = defaultdict(float)
        """For how long each request was held, summed over tasks."""
        self.evictions = 0
        self.dropped = 0


class Batch:
    """Equal tasks of one job that started at one instant after the same wait. A burst costs per batch, not per task."""

    __slots__ = ("account", "at", "counts", "end", "job", "resources", "seconds", "stopped", "tasks", "wait")

    def __init__(self, task: Task, account: Account, at: float, wait: float, end: float) -> None:
        self.job = task.job
        self.account = account
        self.resources = task.shape.resources
        """What each is charged, with the devices that it has claimed."""
        self.at = at
        self.wait = wait
        self.tasks: list[str] = []
        self.stopped = 0
        self.seconds = 0.0
        """The run time of the tasks that have stopped."""
        self.end = end
        self.counts: Literal["each", "once", "no wait", "nothing"] = "each"
        """A gang waits once, however many batches it makes. A task that is only resized has not started again."""

    @property
    def running(self) -> int:
        return len(self.tasks) - self.stopped

    @property
    def starts(self) -> int:
        return 0 if self.counts == "nothing" else len(self.tasks)

    @property
    def waiters(self) -> int:
        return len(self.tasks) if self.counts == "each" else int(self.counts == "once")


class Ledger:
    """Follows an engine's decisions. It must hear them before the engine hears anything else."""

    def __init__(self, engine: Engine) -> None:
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self.queue_of: dict[str, str] = {}
        self.rejections: dict[str, Reject] = {}
        self.refusals: list[RejectConfig | RejectNode] = []
        self.running: dict[Batch, None] = {}
        """The batches of which any task still runs."""
        self._engine = engine
        self._gangs: set[Gang] = set()
        """Those that have started at the instant `_gangs_at`."""
        self._gangs_at = 0.0
        self._unlisted: list[Batch] = []
        """Their tasks go into `_batch_of` only when something stops."""
        self._batch_of: dict[str, dict[str, Batch]] = {}
        """By job and running task."""
        self._ends: list[tuple[float, int, Batch]] = []
        self._batches = 0

    def book(self, decisions: Sequence[Decision]) -> list[Preempt]:
        """Returns the evictions among the decisions."""
        evictions: list[Preempt] = []
        runs: Iterator[tuple[type, Iterator[Any]]] = groupby(decisions, type)
        for kind, run in runs:
            if kind is Place:
                self._start(run)
            elif kind is Finished or kind is Lost:
                self._stop(run)
            elif kind is Accept:
                for accept in run:
                    self.queue_of[accept.job] = accept.queue
                    self.accounts[accept.queue].jobs += 1
            elif kind is Preempt:
                evictions += (victims := list(run))
                self._stop(victims)
                for victim in victims:
                    self.accounts[self.queue_of[victim.job]].evictions += 1
            elif kind is Drop:
                for drop in run:
                    self.accounts[self.queue_of[drop.job]].dropped += 1
            elif kind is Reject:
                self.rejections.update((reject.job, reject) for reject in run)
            elif kind is RejectConfig or kind is RejectNode:
                self.refusals += run
        return evictions

    def resize(self, job_id: str, name: str, at: float) -> None:
        """An update causes no decision. From now on the task counts at its new size, and it ends when it would have."""
        self._list_tasks()
        old = self._batch_of.get(job_id, {}).get(name)
        if old and (task := old.job.tasks[name]).shape.resources != old.resources:
            self._stop([Lost(at, job_id, name, "")])
            batch = self._open(task, at, old.wait, old.end)
            batch.tasks, batch.counts = [name], "nothing"

    def next_end(self) -> float:
        """When the next running task is due to end; infinite if none is."""
        ends = self._ends
        while ends and ends[0][2] not in self.running:
            heappop(ends)
        return ends[0][0] if ends else inf

    def ending(self, now: float) -> list[End | Finish]:
        """For the tasks that are due, in the order of their starts."""
        self._list_tasks()
        ends: list[End | Finish] = []
        while self._ends and self._ends[0][0] <= now:
            batch = heappop(self._ends)[2]
            job, names = batch.job, batch.tasks
            if not batch.stopped and names == list(islice(job.tasks, len(names))):
                ends.append(Finish(job.id, len(names), at=now))
            elif batch_of := self._batch_of.get(job.id):
                ends += [End(job.id, name, at=now) for name in names if batch_of.get(name) is batch]
        return ends

    def waiting(self) -> Iterator[tuple[str, str, list[float]]]:
        """Each job with waiting tasks, its queue, and when each of those began to wait."""
        running: defaultdict[Job, int] = defaultdict(int)
        for batch in self.running:
            running[batch.job] += batch.running
        for partition in self._engine.partitions.values():
            for job in partition.jobs.values():
                if len(job.tasks) > running[job] and (
                    since := [task.since for task in job.tasks.values() if task.state in _NOT_STARTED]
                ):
                    yield job.id, job.queue.path, since

    def _start(self, places: Iterable[Place]) -> None:
        # Job by job, because in the order of the starts each task would miss the processor's cache.
        names_by_job: defaultdict[str, list[str]] = defaultdict(list)
        for place in places:
            names_by_job[place.job].append(place.task)
        for job_id, names in names_by_job.items():
            job = self._engine.job(job_id)
            assert job
            spec = shape = since = gang = None
            for task in map(job.tasks.__getitem__, names):
                if task.spec is not spec or task.shape is not shape or task.since != since or task.gang is not gang:
                    spec, shape, since, gang = task.spec, task.shape, task.since, task.gang
                    members = self._batch_for(task).tasks
                members.append(task.name)

    def _batch_for(self, task: Task) -> Batch:
        at = self._engine.now
        run_time = inf if task.spec.duration is None else task.spec.duration
        if task.spec.time_limit is not None and task.spec.time_limit < run_time:
            run_time = task.spec.time_limit
        batch = self._open(task, at, wait_of(task), max(at, (task.started or 0.0) + run_time))
        if task.gang:
            if self._gangs_at != at:
                self._gangs_at, self._gangs = at, set()
            batch.counts = "no wait" if task.gang in self._gangs else "once"
            self._gangs.add(task.gang)
        return batch

    def _open(self, task: Task, at: float, wait: float, end: float) -> Batch:
        batch = Batch(task, self.accounts[task.job.queue.path], at, wait, end)
        self.running[batch] = None
        self._unlisted.append(batch)
        if end < inf:
            self._batches += 1
            heappush(self._ends, (end, self._batches, batch))
        return batch

    def _list_tasks(self) -> None:
        for batch in self._unlisted:
            self._batch_of.setdefault(batch.job.id, {}).update(dict.fromkeys(batch.tasks, batch))
        self._unlisted.clear()

    def _stop(self, stops: Iterable[Finished | Lost | Preempt]) -> None:
        self._list_tasks()
        for stop in stops:
            # An evicted task has been counted already, when its driver reports it gone.
            if (batch_of := self._batch_of.get(stop.job)) and (batch := batch_of.pop(stop.task, None)):
                batch.stopped += 1
                batch.seconds += stop.at - batch.at
                if batch.stopped == len(batch.tasks):
                    self._close(batch)

    def _close(self, batch: Batch) -> None:
        account = batch.account
        account.waits.append(batch.wait)
        account.waiters.append(batch.waiters)
        account.starts += batch.starts
        account.seconds[batch.resources] += batch.seconds
        del self.running[batch]
        if not self._batch_of[batch.job.id]:
            del self._batch_of[batch.job.id]
