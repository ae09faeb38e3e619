"""Who ran what, and when. The simulator needs it to end tasks on time and to sum a run up."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import groupby, islice
from math import inf
from typing import Any, Literal

from moorage.engine.engine import Engine
from moorage.engine.records import PROMISED, WAITING, Gang, Task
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

_NOT_STARTED = WAITING, PROMISED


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

    __slots__ = (
        "account",
        "at",
        "counts",
        "end",
        "gang",
        "job",
        "resources",
        "seconds",
        "since",
        "spec",
        "stopped",
        "tasks",
        "wait",
    )

    def __init__(self, job: str, account: Account, task: Task, at: float, since: float, wait: float) -> None:
        self.job = job
        self.account = account
        self.spec = task.spec
        self.resources = task.shape.resources
        """What each is charged, with the devices that it has claimed."""
        self.at = at
        self.since = since
        self.wait = wait
        self.tasks: list[str] = []
        self.stopped = 0
        self.seconds = 0.0
        """The run time of the tasks that have stopped."""
        self.end = inf
        self.gang: Gang | None = None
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


class _ActiveJob:
    __slots__ = ("account", "latest", "running", "tasks")

    def __init__(self, engine: Engine, job_id: str, accounts: defaultdict[str, Account]) -> None:
        job = engine.job(job_id)
        assert job
        self.tasks = job.tasks
        self.account = accounts[job.queue.path]
        self.running: dict[str, Batch] = {}
        self.latest: Batch | None = None


class Ledger:
    """Follows an engine's decisions. It must hear them before the engine hears anything else."""

    def __init__(self, engine: Engine) -> None:
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self.queue_of: dict[str, str] = {}
        self.rejections: dict[str, Reject] = {}
        self.refusals: list[RejectConfig | RejectNode] = []
        self._engine = engine
        self._active: dict[str, _ActiveJob] = {}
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
        job = self._active.get(job_id)
        if not job or not (old := job.running.get(name)) or job.tasks[name].shape.resources == old.resources:
            return
        self._stop([Lost(at, job_id, name, "")])
        self._active[job_id] = job
        batch = job.running[name] = Batch(job_id, job.account, job.tasks[name], at, old.since, old.wait)
        batch.tasks, batch.counts = [name], "nothing"
        self._plan_end(batch, old.end)

    def next_end(self) -> float:
        """When the next running task is due to end; infinite if none is."""
        ends = self._ends
        while ends and not ends[0][2].running:
            heappop(ends)
        return ends[0][0] if ends else inf

    def ending(self, now: float) -> list[End | Finish]:
        """For the tasks that are due, in the order of their starts."""
        ends: list[End | Finish] = []
        while self._ends and self._ends[0][0] <= now:
            batch = heappop(self._ends)[2]
            if (job := self._active.get(batch.job)) is None:
                continue
            if not batch.stopped and batch.tasks == list(islice(job.tasks, len(batch.tasks))):
                ends.append(Finish(batch.job, len(batch.tasks), at=now))
            else:
                ends += [End(batch.job, task, at=now) for task in batch.tasks if job.running.get(task) is batch]
        return ends

    def running(self) -> list[Batch]:
        return [batch for job in self._active.values() for batch in dict.fromkeys(job.running.values())]

    def waiting(self) -> Iterator[tuple[str, str, list[float]]]:
        """Each job with waiting tasks, its queue, and when each of those began to wait."""
        for job_id, queue in self.queue_of.items():
            job, active = self._engine.job(job_id), self._active.get(job_id)
            if job and active and len(job.tasks) == len(active.running):
                continue
            if job and (since := [task.since for task in job.tasks.values() if task.state in _NOT_STARTED]):
                yield job_id, queue, since

    def _start(self, places: Iterable[Place]) -> None:
        names_by_job: defaultdict[str, list[str]] = defaultdict(list)
        for place in places:
            names_by_job[place.job].append(place.task)
        at = self._engine.now
        for job_id, names in names_by_job.items():
            if (job := self._active.get(job_id)) and not job.running.keys().isdisjoint(names):
                self._stop([Lost(at, job_id, name, "") for name in names])  # Somebody else has moved or resized it.
                job = self._active.get(job_id)
            if job is None:
                job = self._active[job_id] = _ActiveJob(self._engine, job_id, self.accounts)
            tasks, running = job.tasks, job.running
            spec = shape = since = None
            for name in names:
                task = tasks[name]
                if task.spec is not spec or task.shape is not shape or task.since != since:
                    spec, shape, since = task.spec, task.shape, task.since
                    batch = job.latest = self._batch_for(task, job, at)
                batch.tasks.append(name)
                running[name] = batch

    def _batch_for(self, task: Task, job: _ActiveJob, at: float) -> Batch:
        latest, spec = job.latest, task.spec
        if latest and latest.at != at:
            latest = None
        if latest and latest.spec is spec and latest.resources is task.shape.resources and latest.since == task.since:
            return latest
        batch = Batch(task.job.id, job.account, task, at, task.since, wait_of(task))
        if task.gang:
            batch.gang = task.gang
            batch.counts = "no wait" if latest and latest.gang is task.gang else "once"
        if spec.duration is not None or spec.time_limit is not None:
            duration, limit = spec.duration, spec.time_limit
            run_time = min(inf if duration is None else duration, inf if limit is None else limit)
            self._plan_end(batch, max(at, (task.started or 0.0) + run_time))
        return batch

    def _plan_end(self, batch: Batch, end: float) -> None:
        batch.end = end
        if end < inf:
            self._batches += 1
            heappush(self._ends, (end, self._batches, batch))

    def _stop(self, stops: Iterable[Finished | Lost | Preempt]) -> None:
        for stop in stops:
            job = self._active.get(stop.job)
            # An evicted task has been counted already, when its driver reports it gone.
            if job and (batch := job.running.pop(stop.task, None)):
                batch.stopped += 1
                batch.seconds += stop.at - batch.at
                if batch.stopped == len(batch.tasks):
                    self._close(job, batch)

    def _close(self, job: _ActiveJob, batch: Batch) -> None:
        account = batch.account
        account.waits.append(batch.wait)
        account.waiters.append(batch.waiters)
        account.starts += batch.starts
        account.seconds[batch.resources] += batch.seconds
        if job.latest is batch:
            job.latest = None
        if not job.running:
            del self._active[batch.job]
