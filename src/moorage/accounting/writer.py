"""Writes one batch of changes in one transaction, exactly once."""

from collections.abc import Iterable

from msgspec import Struct

from moorage.accounting.database import Database, encode_rows
from moorage.accounting.rows import to_json
from moorage.accounting.run_writer import RunWriter
from moorage.accounting.schema import DAY, HOUR, SPANS, EvictionRow, GapRow, JobRow, RunRow, SampleRow, State
from moorage.model.decisions import Preempt
from moorage.model.history import KEEP_DAYS
from moorage.model.runs import Run
from moorage.model.views import Sample

FAILURES = "('failed', 'timed-out', 'lost')"
"""SQL for the causes that count as a failed task, if the task did not run again."""

_IS_NEW = "jobs.ended IS NOT NULL AND excluded.submitted >= jobs.ended"
"""An id that is submitted again after its job has ended names a new job, which replaces the old one's row."""
_REPLACED = ("user_name", "queue", "partition_name", "name", "group_names", "tags", "search", "state", "ended")
_MERGE_JOB = f"""(id) DO UPDATE SET
    {", ".join(f"{name} = excluded.{name}" for name in (*_REPLACED, "outcome", "exit_status", "message"))},
    submitted = CASE WHEN {_IS_NEW} THEN excluded.submitted ELSE least(jobs.submitted, excluded.submitted) END,
    started = CASE WHEN {_IS_NEW} THEN excluded.started ELSE coalesce(jobs.started, excluded.started) END,
    gang = excluded.gang OR (jobs.gang AND NOT ({_IS_NEW})), completed = 0, failed = 0"""


class Batch(Struct):
    """A writer's first batch reports every live job and open run, and takes the database over from any other."""

    writer: str
    number: int
    since: float
    """When the writer began to record."""
    at: float = 0
    records: list[Run | Preempt] = []
    """In the order in which they happened."""
    jobs: list[JobRow] = []
    samples: list[tuple[str, float, Sample | None]] = []
    """By partition and time. None deletes one."""
    gaps: list[GapRow] = []
    keep_days: float | None = None
    is_last: bool = False
    insists: bool = False
    """Take over even from a writer that seems to be more recent."""


class _Id(Struct):
    id: str


def write_batch(database: Database, batch: Batch) -> bool:
    """False if another writer has taken over. Writing the same batch again changes nothing."""
    state = database.state()
    if state.writer == batch.writer and state.batch >= batch.number:
        return True
    is_outdated = not (state.closed or batch.insists) and (state.written or 0) > round(batch.at, 3)
    if state.writer != batch.writer and (batch.number > 1 or is_outdated):
        return False
    runs, gaps = RunWriter(database, batch.records), list(batch.gaps)
    last_known = state.written if batch.number == 1 else None
    if last_known is not None:
        runs.take_over(last_known)
    evictions = []
    for number, record in enumerate(batch.records):
        if isinstance(record, Run):
            runs.add(record, batch.since)
        else:
            runs.evicted(record)
            evictions.append(EvictionRow(round(record.at, 3), number, record.job, record.for_job, to_json(record)))
    if last_known is not None:
        lost_runs, lost_jobs = runs.end_unconfirmed(), _end_missing_jobs(database, batch, last_known)
        if lost_runs or lost_jobs or not state.closed:
            gaps.append(GapRow(last_known, round(max(last_known, batch.since), 3)))
    runs.write()
    _write_jobs(database, batch.jobs, runs.changed)
    database.insert(gaps)
    database.insert(evictions)
    _write_samples(database, batch)
    state.keep_days = batch.keep_days or state.keep_days
    database.execute(
        """UPDATE history SET writer = :writer, batch = :number, written = :at, closed = :closed,
            keep_days = :keep_days, expired_before = :expired_before""",
        writer=batch.writer,
        number=batch.number,
        at=round(batch.at, 3),
        closed=batch.is_last,
        keep_days=state.keep_days,
        expired_before=_expire(database, state, batch.at),
    )
    return True


def _write_jobs(database: Database, rows: list[JobRow], runs: Iterable[RunRow]) -> None:
    jobs = {job.id: job for job in rows}
    for run in runs:
        if (job := jobs.get(run.job)) and (run.ended is None or run.ended >= job.submitted):
            job.started = run.started if job.started is None else min(job.started, run.started)
            job.gang |= run.gang
    database.insert(list(jobs.values()), _MERGE_JOB)
    _count_tasks(database, [job.id for job in jobs.values() if job.ended is not None])


def _count_tasks(database: Database, ended: list[str]) -> None:
    """Where a driver reports outcomes only for tasks, the job's follows from theirs."""
    if not ended:
        return
    these, rows = f"id IN (SELECT id FROM {database.given(JobRow, ['id'])})", encode_rows(list(map(_Id, ended)))
    tasks = "FROM runs WHERE job = jobs.id AND latest AND runs.ended >= jobs.submitted"
    completed, failed = (
        f"SELECT count(*) {tasks} AND cause = 'completed'",
        f"SELECT count(*) {tasks} AND cause IN {FAILURES}",
    )
    database.execute(f"UPDATE jobs SET completed = ({completed}), failed = ({failed}) WHERE {these}", rows=rows)
    stopped = f"SELECT max(cause) {tasks} AND cause IN ('cancelled', 'preempted')"
    outcome = f"CASE WHEN failed > 0 THEN 'failed' WHEN completed > 0 THEN 'completed' ELSE ({stopped}) END"
    database.execute(
        f"""UPDATE jobs SET outcome = {outcome}, state = CASE WHEN {outcome} <> 'completed' THEN 'failed' ELSE state END
        WHERE {these} AND outcome IS NULL AND state = 'completed'""",
        rows=rows,
    )


def _end_missing_jobs(database: Database, batch: Batch, at: float) -> bool:
    """Returns whether there were any."""
    known = {job.id for job in batch.jobs}
    missing = [job for job in database.select(_Id, "SELECT id FROM jobs WHERE ended IS NULL") if job.id not in known]
    database.execute(
        f"""UPDATE jobs SET state = 'completed', ended = greatest(submitted, :at),
            message = 'It ended while the history was not being recorded.'
        WHERE id IN (SELECT id FROM {database.given(JobRow, ["id"])})""",
        at=at,
        rows=encode_rows(missing),
    )
    return bool(missing)


def _write_samples(database: Database, batch: Batch) -> None:
    latest = {(partition, round(at, 3)): sample for partition, at, sample in batch.samples}
    rows = [SampleRow(*key, to_json(sample)) for key, sample in latest.items() if sample]
    database.insert(rows, "(partition_name, at) DO UPDATE SET sample = excluded.sample")
    if dropped := [SampleRow(*key, "") for key, sample in latest.items() if not sample]:
        given = f"SELECT partition_name, at FROM {database.given(SampleRow)}"
        database.execute(f"DELETE FROM samples WHERE (partition_name, at) IN ({given})", rows=encode_rows(dropped))


def _expire(database: Database, state: State, now: float) -> float:
    """Returns the time before which ended runs are gone. It moves by a day at most, which keeps a batch short."""
    due = (now - (state.keep_days or KEEP_DAYS) * DAY) // HOUR * HOUR
    if due <= state.expired_before:
        return state.expired_before
    oldest = database.value("SELECT min(started) FROM usage WHERE seconds = :hour", hour=HOUR)
    cutoff = min(due, max(state.expired_before, due if oldest is None else oldest) + DAY)
    spans = ", ".join(map(str, SPANS))
    for table in "runs", "job_usage":
        database.execute(f"DELETE FROM {table} WHERE span IN ({spans}) AND ended < :cutoff", cutoff=cutoff)
    database.execute("DELETE FROM jobs WHERE ended < :cutoff", cutoff=cutoff)
    for table in "evictions", "samples":
        database.execute(f"DELETE FROM {table} WHERE at < :cutoff", cutoff=cutoff)
    return cutoff
