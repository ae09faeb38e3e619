"""The statistics of a run."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, groupby, pairwise
from math import ceil
from operator import attrgetter, mul

from msgspec import Struct

from moorage.engine.views.jobs import unstarted_tasks
from moorage.engine.views.runs import counted_open_runs
from moorage.model.decisions import RejectConfig, RejectNode
from moorage.model.quantity import UNIT
from moorage.model.reasons import Cause
from moorage.model.resources import Resources
from moorage.model.runs import Run
from moorage.simulator.input.workload import Skipped
from moorage.simulator.simulation import Simulation


class Waits(Struct, frozen=True):
    """Seconds from submission, or from an eviction, to a start. Each start of a task or gang counts once."""

    mean: float
    p50: float
    p95: float
    max: float


class QueueSummary(Struct, frozen=True):
    jobs: int
    starts: int
    running: int
    waiting: int
    evictions: int
    dropped: int
    waits: Waits | None
    use: dict[str, float]
    """The mean amount held, in whole units; for a run of one instant, what is held at its end."""
    share: float
    """The largest fraction of the cluster that `use` is in any resource type."""


class Rejections(Struct, frozen=True):
    reason: str
    jobs: int
    example: str


class WaitingJob(Struct, frozen=True):
    job: str
    waited: float
    cause: Cause | None
    """Given if nothing runs at all, which usually means that the cluster or a quota is too small."""


class Summary(Struct, frozen=True):
    source: str
    begin: float
    end: float
    capacity: dict[str, float]
    """The mean size of the cluster, in whole units."""
    total: QueueSummary
    queues: dict[str, QueueSummary]
    longest_waiting: WaitingJob | None
    rejections: list[Rejections]
    refusals: list[RejectConfig | RejectNode]
    notes: tuple[str, ...]
    skipped: tuple[Skipped, ...]


class _QueueTotals:
    def __init__(self) -> None:
        self.jobs = self.starts = self.running = self.waiting = self.evictions = self.dropped = 0
        self.waiters_by_wait: defaultdict[float, int] = defaultdict(int)
        self.use: defaultdict[str, float] = defaultdict(float)

    def add(self, other: "_QueueTotals") -> None:
        self.jobs += other.jobs
        self.starts += other.starts
        self.running += other.running
        self.waiting += other.waiting
        self.evictions += other.evictions
        self.dropped += other.dropped
        for wait, waiters in other.waiters_by_wait.items():
            self.waiters_by_wait[wait] += waiters
        for resource, amount in other.use.items():
            self.use[resource] += amount

    def summary(self, capacity: dict[str, float]) -> QueueSummary:
        counts = self.jobs, self.starts, self.running, self.waiting, self.evictions, self.dropped
        share = max([self.use.get(resource, 0) / size for resource, size in capacity.items() if size], default=0.0)
        return QueueSummary(*counts, _waits(self.waiters_by_wait), dict(sorted(self.use.items())), share)


def summarise(simulation: Simulation) -> Summary:
    decided, workload = simulation.totals, simulation.workload
    begin, end = min(simulation.begin, simulation.end), simulation.end
    by_queue = {path: _QueueTotals() for path in sorted(decided.accepted)}
    still_open, running = list(counted_open_runs(simulation.engine)), defaultdict[str, int](int)
    for run, count in still_open:
        running[run.job] += count
    _add_runs(by_queue, chain(_counted(simulation.ended_runs), still_open), begin, end)
    waiting = list(unstarted_tasks(simulation.engine, running))
    for _, queue, since in waiting:
        by_queue[queue].waiting += len(since)
    for eviction in decided.evictions:
        by_queue[decided.queue_of[eviction.job]].evictions += 1
    capacity = _mean_capacity(simulation.capacities, begin, end)
    total, queues = _QueueTotals(), {}
    for path, totals in by_queue.items():
        totals.jobs, totals.dropped = decided.accepted[path], decided.dropped[path]
        total.add(totals)
        queues[path] = totals.summary(capacity)
    return Summary(
        source=workload.source,
        begin=begin,
        end=end,
        capacity=capacity,
        total=total.summary(capacity),
        queues=queues,
        longest_waiting=_longest_waiting(simulation, waiting, total.running) if waiting else None,
        rejections=_rejections(simulation),
        refusals=decided.refusals,
        notes=workload.notes,
        skipped=workload.skipped,
    )


def _counted(runs: list[Run]) -> Iterator[tuple[Run, int]]:
    """Of consecutive runs that add the same to the totals, one and their number."""
    for _, group in groupby(runs, attrgetter("job", "queue", "resources", "start", "end", "wait", "gang", "continued")):
        equal = list(group)
        yield equal[0], len(equal)


def _add_runs(by_queue: dict[str, _QueueTotals], runs: Iterable[tuple[Run, int]], begin: float, end: float) -> None:
    gang_starts: set[tuple[str, int, float]] = set()
    held: defaultdict[tuple[str, Resources], float] = defaultdict(float)
    for run, count in runs:
        totals = by_queue[run.queue]
        if run.end is None:
            totals.running += count
        if end > begin:
            seconds = (end if run.end is None else run.end) - (run.start if run.start > begin else begin)
            held[run.queue, run.resources] += count * seconds / (end - begin)
        elif run.end is None:
            held[run.queue, run.resources] += count
        if run.continued:
            continue
        totals.starts += count
        if run.gang is None:
            totals.waiters_by_wait[run.wait] += count
        elif (run.job, run.gang, run.start) not in gang_starts:
            gang_starts.add((run.job, run.gang, run.start))
            totals.waiters_by_wait[run.wait] += 1
    for (queue, resources), weight in held.items():
        _add_weighted(by_queue[queue].use, resources, weight)


def _add_weighted(units: defaultdict[str, float], resources: Resources, weight: float) -> None:
    for resource, amount in resources.items():
        units[resource] += amount * weight / UNIT


def _mean_capacity(capacities: list[tuple[float, Resources]], begin: float, end: float) -> dict[str, float]:
    mean: defaultdict[str, float] = defaultdict(float)
    if end == begin:
        _add_weighted(mean, capacities[-1][1], 1)
    else:
        for (at, size), (to, _) in pairwise([*capacities, (end, capacities[-1][1])]):
            _add_weighted(mean, size, max(0, to - max(at, begin)) / (end - begin))
    return dict(sorted(mean.items()))


def _waits(waiters_by_wait: dict[float, int]) -> Waits | None:
    if not waiters_by_wait:
        return None
    waits = sorted(waiters_by_wait)
    starts = [waiters_by_wait[wait] for wait in waits]
    ranks = list(accumulate(starts))
    p50, p95 = (waits[bisect_left(ranks, ceil(ranks[-1] * percent / 100))] for percent in (50, 95))
    return Waits(sum(map(mul, waits, starts)) / ranks[-1], p50, p95, waits[-1])


def _longest_waiting(simulation: Simulation, waiting: list[tuple[str, str, list[float]]], running: int) -> WaitingJob:
    job, _, since = min(waiting, key=lambda entry: min(entry[2]))
    explanation = None if running else simulation.engine.explain(job)
    cause = explanation.waits[0].cause if explanation and explanation.waits else None
    return WaitingJob(job, simulation.end - min(since), cause)


def _rejections(simulation: Simulation) -> list[Rejections]:
    jobs_by_reason = defaultdict(list)
    for job, rejection in simulation.totals.rejections.items():
        jobs_by_reason[rejection.reason].append(job)
    found = (Rejections(reason, len(jobs), jobs[0]) for reason, jobs in jobs_by_reason.items())
    return sorted(found, key=lambda rejections: -rejections.jobs)
