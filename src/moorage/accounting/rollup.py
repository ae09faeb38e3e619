"""Adds ended runs to the usage tables, from which a long period is summed without reading its runs."""

from collections import defaultdict
from collections.abc import Sequence
from operator import add
from typing import TypeVar

from moorage.accounting.database import Database
from moorage.accounting.schema import AMOUNTS, DAY, HOUR, SPANS, JobUsageRow, RunRow, UsageRow, span_of

K = TypeVar("K")
Sums = Sequence[float]
"""In the order of `AMOUNTS`."""

# Each hour of a run is a row, so a start that is absurdly early must not be believed.
_LONGEST_RUN = 3650 * DAY
_ZERO: Sums = (0,) * len(AMOUNTS)


class Rollup:
    """The additions of one transaction."""

    def __init__(self) -> None:
        self._hours: dict[tuple[int, str, str], Sums] = {}
        self._whole_hours: dict[tuple[int, int, str, str], Sums] = {}
        """What to add to each hour of a range. Long runs that end together mostly share theirs."""
        self._jobs: dict[tuple[str, str, str], Sums] = {}
        self._job_times: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)

    def add(self, run: RunRow) -> None:
        is_start, lost = run.part == 0, run.lost
        rates = run.gpus, run.cpus, run.gib, run.gpus * lost, run.cpus * lost
        self._add(run, rates, is_start, run.wait, run.cause == "preempted")

    def add_as_lost(self, run: RunRow) -> None:
        """For an earlier part, already added, of an attempt that has now been preempted."""
        self._add(run, (0, 0, 0, run.gpus, run.cpus), 0, 0, 0)

    def write(self, database: Database) -> None:
        for (first, last, user, queue), sums in self._whole_hours.items():
            for hour in range(first, last, HOUR):
                _add_to(self._hours, (hour, user, queue), sums)
        days: dict[tuple[int, str, str], Sums] = {}
        for (hour, user, queue), sums in self._hours.items():
            _add_to(days, (hour // DAY * DAY, user, queue), sums)
        buckets = [
            UsageRow(seconds, hour, user, queue, **dict(zip(AMOUNTS, sums, strict=True)))
            for seconds, table in ((HOUR, self._hours), (DAY, days))
            for (hour, user, queue), sums in table.items()
        ]
        database.insert(buckets, f"(seconds, started, user_name, queue) DO UPDATE SET {_added('usage')}")

        jobs = []
        for key, sums in self._jobs.items():
            job, user, queue = key
            started, ended = min(self._job_times[key]), max(self._job_times[key])
            amounts = dict(zip(AMOUNTS, sums, strict=True))
            jobs.append(JobUsageRow(job, user, queue, started, ended, span_of(ended - started), **amounts))
        start, end = "least(job_usage.started, excluded.started)", "greatest(job_usage.ended, excluded.ended)"
        span = " ".join(f"WHEN {end} - {start} <= {span} THEN {span}" for span in SPANS)
        changes = f"started = {start}, ended = {end}, span = CASE {span} END, {_added('job_usage')}"
        database.insert(jobs, f"(job, user_name, queue) DO UPDATE SET {changes}")

    def _add(self, run: RunRow, rates: Sums, starts: int, waited: float, evictions: int) -> None:
        assert run.ended is not None
        user, queue, ended = run.user_name, run.queue, run.ended
        started = max(run.started, ended - _LONGEST_RUN)
        first, last = int(started // HOUR) * HOUR, int(ended // HOUR) * HOUR
        whole = [*_times(rates, ended - started), starts, waited, evictions]
        if first == last:
            _add_to(self._hours, (first, user, queue), whole)
        else:
            _add_to(self._hours, (first, user, queue), [*_times(rates, first + HOUR - started), starts, waited, 0])
            _add_to(self._whole_hours, (first + HOUR, last, user, queue), [*_times(rates, HOUR), 0, 0, 0])
            _add_to(self._hours, (last, user, queue), [*_times(rates, ended - last), 0, 0, evictions])
        _add_to(self._jobs, (run.job, user, queue), whole)
        self._job_times[run.job, user, queue] += started, ended


def _times(rates: Sums, seconds: float) -> list[float]:
    return [rate * seconds for rate in rates]


def _add_to(table: dict[K, Sums], key: K, sums: Sums) -> None:
    table[key] = list(map(add, table.get(key, _ZERO), sums))


def _added(table: str) -> str:
    return ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in AMOUNTS)
