"""How long jobs waited. A job that did not start has waited for ever, so leaving jobs out improves no figure."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import ceil, inf
from operator import mul

from msgspec import Struct

from moorage.model.events import Submit
from moorage.model.runs import Run
from moorage.simulator.simulation import Simulation

NO_QUEUE = "(no queue)"
INTERRUPTIONS = frozenset(("preempted", "lost", "requeued", "resized"))
"""The causes of an end after which the task may run again."""


class Waits(Struct, frozen=True):
    """Seconds from submission, or from an eviction, to a start. Each start of a task or gang counts once."""

    mean: float
    p50: float
    p95: float
    max: float


class JobWaits(Struct, frozen=True):
    """Each job counts once. A figure is None if a job that did not start decides it."""

    jobs: int
    not_started: int
    mean: float | None
    p50: float | None
    p95: float | None
    max: float | None
    mean_of_started: float | None


def start_statistics(starts_by_wait: Mapping[float, int]) -> Waits | None:
    if not starts_by_wait:
        return None
    waits = sorted(starts_by_wait)
    starts = [starts_by_wait[wait] for wait in waits]
    ranks = list(accumulate(starts))
    p50, p95 = (waits[bisect_left(ranks, _rank(ranks[-1], percent))] for percent in (50, 95))
    return Waits(sum(map(mul, waits, starts)) / ranks[-1], p50, p95, waits[-1])


def job_statistics(waits: Iterable[float]) -> JobWaits | None:
    ordered = sorted(waits)
    if not ordered:
        return None
    jobs, started = len(ordered), bisect_left(ordered, inf)
    mean = sum(ordered[:started]) / started if started else None
    p50, p95, longest = (ordered[rank - 1] if (rank := _rank(jobs, p)) <= started else None for p in (50, 95, 100))
    return JobWaits(jobs, jobs - started, mean if started == jobs else None, p50, p95, longest, mean)


def _rank(count: int, percent: int) -> int:
    return ceil(count * percent / 100)


def waits_by_queue(
    simulation: Simulation, runs: Iterable[Run], waiting_jobs: Iterable[str]
) -> dict[str, dict[str, float]]:
    """By queue and job, the longest that any of the job's tasks waited, with its waits after evictions added up."""
    decided, longest, restarted = simulation.totals, dict[str, float](), defaultdict[tuple[str, str], float](float)
    for run in runs:
        if not run.continued:
            wait = run.wait
            if run.attempt > 1 or run.cause in INTERRUPTIONS:
                wait = restarted[run.job, run.task] = restarted[run.job, run.task] + wait
            if wait > longest.get(run.job, -1):
                longest[run.job] = wait
    for job in (*waiting_jobs, *decided.jobs_with_drops, *decided.rejections):
        longest[job] = inf
    queue_of = dict(decided.queue_of)
    if len(longest) != len(queue_of) or decided.rejections:
        for event in simulation.workload.events:
            if type(event) is Submit and event.id in queue_of and any(group.count for group in event.tasks):
                longest.setdefault(event.id, inf)  # It was cancelled while it waited.
            elif type(event) is Submit and event.id in decided.rejections:
                queue_of.setdefault(event.id, _asked_queue(event))
    by_queue = defaultdict[str, dict[str, float]](dict)
    for job, wait in longest.items():
        by_queue[queue_of.get(job, NO_QUEUE)][job] = wait
    return dict(by_queue)


def _asked_queue(job: Submit) -> str:
    name = (job.queue or "").lower()[:200]
    return NO_QUEUE if not name else name if name.startswith("root.") else f"root.{name}"
