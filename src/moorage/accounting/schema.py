"""The history's tables, and a class for a row of each. The SQL is valid for both SQLite and PostgreSQL.

Times are seconds since the epoch, rounded to milliseconds. Text that holds JSON is named so in the row's class.
"""

from typing import ClassVar

from msgspec import Struct

FORMAT_VERSION = 1
HOUR, DAY = 3600, 86_400

# A B-tree cannot find the rows that overlap a period, so rows are classed by length: one that is no longer than its
# `span` and begins before a time must end within `span` of that time. Span 0 is a run that has not ended.
SPANS: tuple[int, ...] = tuple(4**power for power in range(2, 21))

AMOUNTS = ("gpu", "cpu", "memory", "lost_gpu", "lost_cpu", "starts", "waited", "evictions")
"""The columns of the two usage tables. Resources are in unit-seconds, with GiB as the unit of memory."""
_AMOUNTS = ", ".join(f"{name} FLOAT NOT NULL" for name in AMOUNTS)

TABLES = (
    """CREATE TABLE history (
        version INTEGER NOT NULL, writer TEXT NOT NULL, batch BIGINT NOT NULL, written FLOAT, closed BOOLEAN NOT NULL,
        keep_days FLOAT, expired_before FLOAT NOT NULL)""",
    f"INSERT INTO history VALUES ({FORMAT_VERSION}, '', 0, NULL, TRUE, NULL, 0)",
    """CREATE TABLE jobs (
        id TEXT PRIMARY KEY, user_name TEXT NOT NULL, queue TEXT, partition_name TEXT NOT NULL, name TEXT,
        group_names TEXT NOT NULL, tags TEXT NOT NULL, search TEXT NOT NULL, state TEXT NOT NULL,
        submitted FLOAT NOT NULL, started FLOAT, ended FLOAT, outcome TEXT, exit_status BIGINT, message TEXT,
        gang BOOLEAN NOT NULL, completed BIGINT NOT NULL, failed BIGINT NOT NULL)""",
    "CREATE INDEX jobs_by_end ON jobs (ended, id, state, outcome, user_name, queue, partition_name, search)",
    "CREATE INDEX jobs_by_submission ON jobs (submitted)",
    """CREATE TABLE runs (
        job TEXT NOT NULL, task TEXT NOT NULL, attempt INTEGER NOT NULL, part INTEGER NOT NULL,
        user_name TEXT NOT NULL, queue TEXT NOT NULL, node TEXT NOT NULL, resources TEXT NOT NULL,
        devices TEXT NOT NULL, gpus FLOAT NOT NULL, cpus FLOAT NOT NULL, gib FLOAT NOT NULL, priority BIGINT NOT NULL,
        time_limit FLOAT, gang BOOLEAN NOT NULL, wait FLOAT NOT NULL, started FLOAT NOT NULL, ended FLOAT,
        span BIGINT NOT NULL, cause TEXT, exit_status BIGINT, evicted BOOLEAN NOT NULL, lost BOOLEAN NOT NULL,
        latest BOOLEAN NOT NULL, PRIMARY KEY (job, task, attempt, part))""",
    "CREATE INDEX runs_by_end ON runs (span, ended)",
    """CREATE TABLE evictions (
        at FLOAT NOT NULL, number BIGINT NOT NULL, job TEXT NOT NULL, for_job TEXT, decision TEXT NOT NULL)""",
    "CREATE INDEX evictions_by_time ON evictions (at, number)",
    "CREATE INDEX evictions_by_job ON evictions (job)",
    "CREATE INDEX evictions_by_preemptor ON evictions (for_job)",
    f"""CREATE TABLE usage (
        seconds INTEGER NOT NULL, started BIGINT NOT NULL, user_name TEXT NOT NULL, queue TEXT NOT NULL, {_AMOUNTS},
        PRIMARY KEY (seconds, started, user_name, queue)) WITHOUT ROWID""",
    f"""CREATE TABLE job_usage (
        job TEXT NOT NULL, user_name TEXT NOT NULL, queue TEXT NOT NULL, started FLOAT NOT NULL, ended FLOAT NOT NULL,
        span BIGINT NOT NULL, {_AMOUNTS}, PRIMARY KEY (job, user_name, queue))""",
    "CREATE INDEX job_usage_by_end ON job_usage (span, ended)",
    "CREATE INDEX job_usage_by_size ON job_usage (gpu DESC, cpu DESC, job, user_name, queue, started, ended)",
    """CREATE TABLE samples (
        partition_name TEXT NOT NULL, at FLOAT NOT NULL, sample TEXT NOT NULL, PRIMARY KEY (partition_name, at))""",
    "CREATE TABLE gaps (started FLOAT NOT NULL, ended FLOAT NOT NULL)",
)


class Row(Struct, gc=False):
    table: ClassVar[str]


class State(Row):
    """The one row that says who writes, and how far it has got."""

    table = "history"
    version: int
    writer: str
    batch: int
    written: float | None
    closed: bool
    """The writer stopped in good order, having written everything."""
    keep_days: float | None
    expired_before: float


class JobRow(Row):
    table = "jobs"
    id: str
    user_name: str
    queue: str | None
    partition_name: str
    name: str | None
    group_names: str
    tags: str
    """These two are JSON."""
    search: str
    state: str
    submitted: float
    started: float | None = None
    ended: float | None = None
    outcome: str | None = None
    exit_status: int | None = None
    message: str | None = None
    gang: bool = False
    completed: int = 0
    failed: int = 0
    """These two count tasks, once the job has ended."""


class RunRow(Row):
    table = "runs"
    job: str
    task: str
    attempt: int
    part: int
    """From 0. Each resize adds a part to the attempt."""
    user_name: str
    queue: str
    node: str
    resources: str
    devices: str
    """These two are JSON."""
    gpus: float
    cpus: float
    gib: float
    priority: int
    time_limit: float | None
    gang: bool
    wait: float
    started: float
    ended: float | None = None
    span: int = 0
    cause: str | None = None
    exit_status: int | None = None
    evicted: bool = False
    """It has been told to stop."""
    lost: bool = False
    """Its attempt ended by preemption."""
    latest: bool = True
    """Its task has no later run."""


class EvictionRow(Row):
    table = "evictions"
    at: float
    number: int
    job: str
    for_job: str | None
    decision: str
    """JSON."""


class Amounts(Row, kw_only=True):
    gpu: float
    cpu: float
    memory: float
    lost_gpu: float
    lost_cpu: float
    starts: float
    waited: float
    evictions: float


class UsageRow(Amounts):
    """What ended runs used in one hour or one UTC day. These rows never expire."""

    table = "usage"
    seconds: int
    started: int
    user_name: str
    queue: str


class JobUsageRow(Amounts):
    """What a job's ended runs used."""

    table = "job_usage"
    job: str
    user_name: str
    queue: str
    started: float
    ended: float
    span: int


class SampleRow(Row):
    table = "samples"
    partition_name: str
    at: float
    sample: str
    """JSON."""


class GapRow(Row):
    table = "gaps"
    started: float
    ended: float


def span_of(seconds: float) -> int:
    return next(span for span in SPANS if seconds <= span)


def ends_between(since: float, until: float) -> str:
    """SQL that narrows a table to about the ended rows that overlap a period."""
    return " OR ".join(f"span = {span} AND ended BETWEEN {since} AND {until + span}" for span in SPANS).join("()")
