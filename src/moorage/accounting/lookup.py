"""Finds jobs, attempts, evictions and samples in the history."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from moorage.accounting.database import Database
from moorage.accounting.schema import EvictionRow, JobRow, RunRow, SampleRow
from moorage.accounting.writer import FAILURES
from moorage.model.codec import decoder
from moorage.model.decisions import Preempt
from moorage.model.resources import NOTHING, Resources
from moorage.model.views import Attempt, JobPage, JobReport, Page, Sample

R = TypeVar("R", bound=Struct)

MAX_COUNTED = 10_000
"""Matches are counted only this far past a page's offset, so that a page costs little however long the history is."""
MAX_SEARCHED = 1_000_000
"""No index finds a part of a word, so one search reads only so many jobs, and says where the next should begin."""
_MAX_SAMPLES = 20_000

decode_resources = decoder(Resources).decode
_decode_eviction, _decode_sample = decoder(Preempt).decode, decoder(Sample).decode


class JobFilter(Struct, frozen=True, kw_only=True):
    partition: str | None = None
    queue: str | None = None
    user: str | None = None
    state: str | None = None
    outcome: str | None = None
    words: tuple[str, ...] = ()
    """In lower case."""
    ended_before: float | None = None


class _Key(Struct):
    id: str


class _Counts(Struct):
    completed: int | None
    failed: int | None


def ended_jobs(database: Database, wanted: JobFilter, offset: int, limit: int) -> JobPage:
    """From the latest to end."""
    equal = {
        "partition_name": wanted.partition,
        "user_name": wanted.user,
        "state": wanted.state,
        "outcome": wanted.outcome,
    }
    parts = {f"word{number}": word for number, word in enumerate(wanted.words)}
    conditions = [f"{column} = :{column}" for column, value in equal.items() if value]
    conditions += [f"strpos(search, :{name}) > 0" for name in parts]
    if wanted.queue:
        conditions.append("strpos(queue || '.', :queue || '.') = 1")
    period = "ended IS NOT NULL" if wanted.ended_before is None else f"ended < {wanted.ended_before}"
    since = _search_ends_at(database, period) if conditions else None
    conditions.append(period if since is None else f"{period} AND ended >= {since}")
    matching = f"SELECT id FROM jobs WHERE {' AND '.join(conditions)} ORDER BY ended DESC, id DESC"
    # One scan both finds and counts, since a rare word makes it read all of the period.
    found = database.select(
        _Key, f"{matching} LIMIT {MAX_COUNTED + 1} OFFSET {offset}", queue=wanted.queue, **equal, **parts
    )
    total = offset + len(found)
    if offset and not found:
        total = database.value(f"SELECT count(*) FROM ({matching}) AS found", queue=wanted.queue, **equal, **parts)
    rows = _rows_of(database, found[:limit])
    exact = len(found) <= MAX_COUNTED and since is None
    return JobPage([_report(rows[key.id]) for key in found[:limit]], total, offset, exact, since)


def _search_ends_at(database: Database, period: str) -> float | None:
    """The end of the oldest job that one search reads, if the period has more."""
    sql = f"SELECT ended FROM jobs WHERE {period} ORDER BY ended DESC LIMIT 2 OFFSET {MAX_SEARCHED - 1}"
    ends: list[float] = [ended for (ended,) in database.execute(sql).fetchall()]
    return ends[0] if len(ends) == 2 else None


def job(database: Database, job_id: str) -> JobReport | None:
    """For a job that has not ended, only what does not change from moment to moment."""
    row = _rows_of(database, [_Key(job_id)]).get(job_id)
    if row and row.ended is None:
        sql = f"""SELECT sum(CASE WHEN cause = 'completed' THEN 1 END) AS completed,
            sum(CASE WHEN cause IN {FAILURES} THEN 1 END) AS failed
            FROM runs WHERE job = :job AND latest AND ended + 0 >= :submitted"""
        (counts,) = database.select(_Counts, sql, job=job_id, submitted=row.submitted)
        row.completed, row.failed = counts.completed or 0, counts.failed or 0
    return _report(row) if row else None


def attempts(database: Database, job_id: str, offset: int, limit: int) -> Page[Attempt]:
    """Failures first, then from the latest to start."""
    sql = f"""SELECT * FROM runs WHERE job = :job ORDER BY CASE WHEN cause IN {FAILURES} THEN 0 ELSE 1 END,
        started DESC, length(task), task, attempt DESC, part DESC"""
    page = _page(database, RunRow, sql, "runs WHERE job = :job", offset, limit, {"job": job_id})
    return Page(list(map(_attempt, page.items)), page.total, offset, page.exact)


def evictions(database: Database, job_id: str | None, offset: int, limit: int) -> Page[Preempt]:
    """From the latest: all, or those of the job's tasks and those made for it."""
    source = "evictions WHERE job = :job OR for_job = :job" if job_id else "evictions"
    sql = f"SELECT * FROM {source} ORDER BY at DESC, number DESC"
    page = _page(database, EvictionRow, sql, source, offset, limit, {"job": job_id})
    return Page([_decode_eviction(row.decision) for row in page.items], page.total, offset, page.exact)


def samples(database: Database, partition: str) -> list[Sample]:
    """Oldest first."""
    sql = f"SELECT * FROM samples WHERE partition_name = :name ORDER BY at DESC LIMIT {_MAX_SAMPLES}"
    return [_decode_sample(row.sample) for row in reversed(database.select(SampleRow, sql, name=partition))]


def last_written(database: Database) -> float:
    return database.state().written or 0


def _page(
    database: Database, kind: type[R], sql: str, source: str, offset: int, limit: int, parameters: Mapping[str, object]
) -> Page[R]:
    most = offset + MAX_COUNTED
    total = database.value(f"SELECT count(*) FROM (SELECT 1 FROM {source} LIMIT {most + 1}) AS found", **parameters)
    return Page(
        database.select(kind, f"{sql} LIMIT {limit} OFFSET {offset}", **parameters), total, offset, total <= most
    )


def _rows_of(database: Database, keys: list[_Key]) -> dict[str, JobRow]:
    return {row.id: row for row in database.join(JobRow, keys, ["id"])}


def _report(row: JobRow) -> JobReport:
    fields = msgspec.structs.asdict(row) | {
        "partition": row.partition_name,
        "user": row.user_name,
        "groups": msgspec.json.decode(row.group_names),
        "running": 0,
        "waiting": 0,
        "used": NOTHING,
        "pending": NOTHING,
    }
    return msgspec.convert(fields, JobReport)


def _attempt(row: RunRow) -> Attempt:
    fields = msgspec.structs.asdict(row) | {
        "resources": decode_resources(row.resources),
        "devices": msgspec.json.decode(row.devices),
        "start": row.started,
        "end": row.ended,
    }
    return msgspec.convert(fields, Attempt)
