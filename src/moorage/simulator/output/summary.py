"""The statistics of a run."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise, repeat

from msgspec import Struct

from moorage.engine.views.jobs import unstarted_tasks
from moorage.engine.views.runs import counted_open_runs, open_runs
from moorage.model.decisions import RejectConfig, RejectNode
from moorage.model.quantity import UNIT
from moorage.model.reasons import Cause
from moorage.model.resources import Resources
from moorage.model.runs import Run
from moorage.simulator.input.workload import Skipped
from moorage.simulator.output.waits import (
    INTERRUPTIONS,
    JobWaits,
    Waits,
    job_statistics,
    start_statistics,
    waits_by_queue,
)
from moorage.simulator.simulation import Simulation

_COUNTS = ("jobs", "starts", "running", "waiting", "evictions", "dropped", "rejected")
_LOSSES = ("preempted", "lost")


class QueueSummary(Struct, frozen=True):
    jobs: int
    """Those that were accepted."""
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
    lost: dict[str, float]
    """The part of `use` that went to runs that were evicted or lost their node."""
    rejected: int
    """Jobs that asked for this queue."""
    job_waits: JobWaits | None
    real_waits: JobWaits | None
    """Of the same jobs on the cluster that wrote the trace, as far as it tells."""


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
    is_cut_short: bool
    """Whether tasks that still wait might have started later."""
    name: str = ""
    """In a comparison, its configuration or cluster."""


class _QueueTotals:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.starts_by_wait = Counter[float]()
        self.use = defaultdict[str, float](float)
        self.lost = defaultdict[str, float](float)
        self.job_waits: list[float] = []
        self.real_waits: list[float] = []

    def add(self, other: "_QueueTotals") -> None:
        self.counts.update(other.counts)
        self.starts_by_wait.update(other.starts_by_wait)
        for mine, theirs in (self.use, other.use), (self.lost, other.lost):
            for resource, amount in theirs.items():
                mine[resource] += amount
        self.job_waits += other.job_waits
        self.real_waits += other.real_waits

    def summary(self, capacity: dict[str, float]) -> QueueSummary:
        return QueueSummary(
            **{name: self.counts[name] for name in _COUNTS},
            waits=start_statistics(self.starts_by_wait),
            use=dict(sorted(self.use.items())),
            share=max([self.use.get(resource, 0) / size for resource, size in capacity.items() if size], default=0.0),
            lost=dict(sorted(self.lost.items())),
            job_waits=job_statistics(self.job_waits),
            real_waits=job_statistics(self.real_waits),
        )


def summarise(simulation: Simulation, name: str = "") -> Summary:
    return summarise_with_waits(simulation, name)[0]


def summarise_with_waits(simulation: Simulation, name: str = "") -> tuple[Summary, dict[str, dict[str, float]]]:
    """Also gives each job's wait, by queue."""
    decided, workload = simulation.totals, simulation.workload
    begin, end = min(simulation.begin, simulation.end), simulation.end
    by_queue = defaultdict(_QueueTotals, {path: _QueueTotals() for path in decided.accepted})
    still_open, running = list(counted_open_runs(simulation.engine)), Counter[str]()
    for run, count in still_open:
        running[run.job] += count
        by_queue[run.queue].counts["running"] += count
    _add_runs(by_queue, chain(zip(simulation.ended_runs, repeat(1)), still_open), begin, end)
    waiting = list(unstarted_tasks(simulation.engine, running))
    for _, queue, since in waiting:
        by_queue[queue].counts["waiting"] += len(since)
    for eviction in decided.evictions:
        by_queue[decided.queue_of[eviction.job]].counts["evictions"] += 1
    # Counting merges tasks, but a task that was interrupted must be followed through its attempts.
    was_interrupted = any(run.cause in INTERRUPTIONS for run in simulation.ended_runs)
    open_now = open_runs(simulation.engine) if was_interrupted else (run for run, _ in still_open)
    job_waits = waits_by_queue(simulation, chain(simulation.ended_runs, open_now), (job for job, _, _ in waiting))
    for path, waits in job_waits.items():
        totals = by_queue[path]
        totals.job_waits = list(waits.values())
        totals.real_waits = [wait for wait in map(workload.real_waits.get, waits) if wait is not None]
        totals.counts["rejected"] = len(waits.keys() - decided.queue_of.keys()) if decided.rejections else 0
    capacity = _mean_capacity(simulation.capacities, begin, end)
    total, queues = _QueueTotals(), {}
    for path, totals in sorted(by_queue.items()):
        totals.counts.update(jobs=decided.accepted[path], dropped=decided.dropped[path])
        total.add(totals)
        queues[path] = totals.summary(capacity)
    summary = Summary(
        source=workload.source,
        begin=begin,
        end=end,
        capacity=capacity,
        total=total.summary(capacity),
        queues=queues,
        longest_waiting=_longest_waiting(simulation, waiting, len(running)) if waiting else None,
        rejections=_rejections(simulation),
        refusals=decided.refusals,
        notes=workload.notes,
        skipped=workload.skipped,
        is_cut_short=simulation.is_cut_short,
        name=name,
    )
    return summary, job_waits


def _add_runs(by_queue: dict[str, _QueueTotals], runs: Iterable[tuple[Run, int]], begin: float, end: float) -> None:
    gang_starts: set[tuple[str, int, float]] = set()
    starts = defaultdict[tuple[str, float, bool], int](int)
    held = defaultdict[tuple[str, Resources, bool], float](float)
    for run, count in runs:
        if end > begin:
            seconds = (end if run.end is None else run.end) - (run.start if run.start > begin else begin)
            held[run.queue, run.resources, run.cause in _LOSSES] += count * seconds
        elif run.end is None:
            held[run.queue, run.resources, False] += count
        if run.continued:
            continue
        if run.gang is not None and (run.job, run.gang, run.start) not in gang_starts:
            gang_starts.add((run.job, run.gang, run.start))
            by_queue[run.queue].starts_by_wait[run.wait] += 1
        starts[run.queue, run.wait, run.gang is None] += count
    for (queue, wait, is_single), count in starts.items():
        by_queue[queue].counts["starts"] += count
        if is_single:
            by_queue[queue].starts_by_wait[wait] += count
    for (queue, resources, is_lost), amount in held.items():
        weight = amount / (end - begin or 1)
        _add_weighted(by_queue[queue].use, resources, weight)
        if is_lost:
            _add_weighted(by_queue[queue].lost, resources, weight)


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


def _longest_waiting(simulation: Simulation, waiting: list[tuple[str, str, list[float]]], running: int) -> WaitingJob:
    job, _, since = min(waiting, key=lambda entry: min(entry[2]))
    explanation = None if running else simulation.engine.explain(job, look_ahead=False)
    cause = explanation.waits[0].cause if explanation and explanation.waits else None
    return WaitingJob(job, simulation.end - min(since), cause)


def _rejections(simulation: Simulation) -> list[Rejections]:
    jobs_by_reason = defaultdict(list)
    for job, rejection in simulation.totals.rejections.items():
        jobs_by_reason[rejection.reason].append(job)
    found = (Rejections(reason, len(jobs), jobs[0]) for reason, jobs in jobs_by_reason.items())
    return sorted(found, key=lambda rejections: -rejections.jobs)
