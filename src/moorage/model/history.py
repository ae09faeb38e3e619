"""What is asked of the history, and what it answers. Times are seconds since the epoch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_USAGE_ROWS = 100_000
KEEP_DAYS = 400

Grouping = Literal["user", "queue", "job"]
Moment = Annotated[float, Meta(ge=0, le=1e12)]
Text = Annotated[str, Meta(max_length=8192)]


class Selection(Struct, frozen=True, kw_only=True):
    """A period, from `since` up to but not including `until`, and whose work in it."""

    since: Moment
    until: Moment
    user: Text | None = None
    queue: Text | None = None
    """This queue and those below it."""


class UsageQuery(Selection, frozen=True, kw_only=True):
    by: Grouping = "user"
    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_USAGE_ROWS)] = 50


class TraceCursor(Struct, frozen=True):
    submitted: Moment
    job: Text


class TraceQuery(Selection, frozen=True, kw_only=True):
    nodes: bool = True
    after: TraceCursor | None = None
    """The `next` of the previous part."""


class TracePart(Struct, frozen=True):
    lines: str
    next: TraceCursor | None


class Usage(Struct, frozen=True, kw_only=True, gc=False):
    """What was allocated, busy or not. Of `job`, `name`, `user` and `queue`, those that are not grouped by are null."""

    job: str | None = None
    name: str | None = None
    user: str | None = None
    queue: str | None = None
    gpu_hours: float = 0
    cpu_hours: float = 0
    memory_gib_hours: float = 0
    starts: int = 0
    wait_hours: float = 0
    """The sum of the waits that ended in those starts."""
    mean_wait_seconds: float = 0
    evictions: int = 0
    lost_gpu_hours: float = 0
    """The part of `gpu_hours` that belongs to attempts which were preempted."""
    lost_cpu_hours: float = 0


class Gap(Struct, frozen=True):
    """A time in which the history may lack runs, because nothing was recording."""

    since: float
    until: float


class UsageReport(Struct, frozen=True):
    by: Grouping
    since: float
    until: float
    total: Usage
    rows: list[Usage]
    """The most GPU-hours first, then the most CPU-hours."""
    more: bool
    """Whether more rows follow these."""
    gaps: list[Gap]
    expired_before: float | None
    """Given if the period begins before the oldest runs that are kept. Jobs that ended earlier are not listed."""
