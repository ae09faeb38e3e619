"""What all trace formats have in common."""

from collections import Counter
from datetime import UTC, datetime
from operator import attrgetter

from msgspec import Struct

from moorage.model.errors import MoorageError
from moorage.model.quantity import GPU, UNIT
from moorage.model.resources import Resources
from moorage.simulator.input.workload import Skipped

EXAMPLE_LINES = 3
MAX_ID_LENGTH = 200
UNIX_TIME_FROM = 3e8  # Ten years: no log counts this many seconds from its own start.
# The machine of the public GPU traces that do not describe their own.
EIGHT_GPUS = Resources({GPU: 8 * UNIT})


class BadRow(Exception):
    """A row cannot be used. The message names the cause and not the value, so that rows can be counted by it."""


class TraceJob(Struct, gc=False):
    """Amounts are in thousandths, and are totals over the job's `nodes`."""

    id: str
    submit: float
    duration: float | None
    time_limit: float | None = None
    queue: str = ""
    user: str = ""
    group: str = ""
    cpus: int = 0
    memory: int = 0
    gpus: int = 0
    nodes: int | None = 1
    """None if it runs on as few as can hold it."""
    copies: int = 1
    is_gang: bool = False
    """Whether its copies start together. The parts of a job on several nodes always do."""
    priority: int = 0
    gpu_models: tuple[str, ...] = ()
    wait: float | None = None
    """On the cluster that wrote the trace."""


class Trace:
    def __init__(self, source: str) -> None:
        self.source = source
        self.jobs: list[TraceJob] = []
        self.notes: list[str] = []
        self.skipped: dict[str, Skipped] = {}
        self.machine: Resources | None = None
        """The size of a node, where the format implies one."""
        self.is_single_pool = False

    def skip(self, line: int, cause: object) -> None:
        skipped = self.skipped.setdefault(str(cause), Skipped(str(cause)))
        skipped.rows += 1
        if len(skipped.lines) < EXAMPLE_LINES:
            skipped.lines.append(line)

    def skipped_rows(self) -> tuple[Skipped, ...]:
        return tuple(sorted(self.skipped.values(), key=lambda rows: -rows.rows))

    def finish(self) -> None:
        """Sort the jobs that a reader has added, and make their times and ids fit for a workload."""
        if not self.jobs:
            causes = (
                f"\nline {rows.lines[0]} ({rows.rows:,} in all): {rows.cause}" for rows in self.skipped_rows()[:5]
            )
            raise MoorageError(f"{self.source} holds no job that can be replayed{''.join(causes)}")
        self.jobs.sort(key=attrgetter("submit"))
        self._shift_to_zero()
        self._make_ids_unique()
        if overruns := sum(job.duration > job.time_limit for job in self.jobs if job.duration and job.time_limit):
            self.notes.append(f"Jobs that outran their time limit end at it here: {overruns:,}.")

    def _shift_to_zero(self) -> None:
        first, last = self.jobs[0].submit, self.jobs[-1].submit
        if last - first > 5 * UNIX_TIME_FROM:
            raise MoorageError(
                f"{self.source}: jobs {self.jobs[0].id[:60]} and {self.jobs[-1].id[:60]} are submitted decades "
                "apart; give all submit times as dates or all as seconds"
            )
        if first > UNIX_TIME_FROM:
            moment = datetime.fromtimestamp(first, UTC)
            self.notes.append(f"Second 0 is the first submission, {moment:%Y-%m-%d %H:%M:%S}.")
            for job in self.jobs:
                job.submit -= first

    def _make_ids_unique(self) -> None:
        for job in self.jobs:
            job.id = job.id[:MAX_ID_LENGTH]
        taken = {job.id for job in self.jobs}
        if len(taken) == len(self.jobs):
            return
        self.notes.append(f"Jobs that repeat an id get .2, .3 and so on after it: {len(self.jobs) - len(taken):,}.")
        seen: Counter[str] = Counter()
        for job in self.jobs:
            written = job.id
            seen[written] += 1
            if seen[written] > 1:
                while f"{written}.{seen[written]}" in taken:
                    seen[written] += 1
                job.id = f"{written}.{seen[written]}"


def truncated_error(source: str, line: int) -> MoorageError:
    return MoorageError(
        f"{source}, line {line}: the file ends in the middle of a row; copy it again, or delete the row"
    )
