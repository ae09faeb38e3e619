"""Sums usage over any period: whole days and hours from the usage table, and only the rest from the runs."""

from math import ceil, floor

from msgspec.structs import replace

from moorage.accounting.database import Database
from moorage.accounting.schema import AMOUNTS, DAY, HOUR, Amounts, ends_between
from moorage.model.history import Gap, Selection, Usage, UsageQuery, UsageReport

_COLUMNS = ", ".join(AMOUNTS)
_SUMS = ", ".join(f"sum({name}) AS {name}" for name in AMOUNTS)
_MAX_GAPS = 100


class _Sums(Amounts):
    job: str | None
    name: str | None
    user_name: str | None
    queue: str | None


def owned(selection: Selection) -> str:
    """SQL for the selection's user and queue. It needs the parameters `user` and `queue`."""
    user = "user_name = :user" if selection.user else "TRUE"
    return f"{user} AND strpos(queue || '.', :queue || '.') = 1" if selection.queue else user


def usage_report(database: Database, query: UsageQuery, now: float) -> UsageReport:
    expired_before = database.state().expired_before
    since, until = round(min(query.since, now), 3), round(min(query.until, now), 3)
    # What happened at this very instant counts too.
    end = until + 0.001 if query.until > now else until
    if since < expired_before:
        since = floor(since / HOUR) * HOUR
    if until < expired_before:
        until = end = ceil(until / HOUR) * HOUR
    query = replace(query, since=since, until=end)
    parameters = {"now": round(now, 3), "user": query.user, "queue": query.queue and query.queue.lower()}
    key = "queue" if query.by == "queue" else "user_name"
    others = ", ".join(f"NULL AS {name}" for name in ("job", "name", "user_name", "queue") if name != key)
    sql = f"SELECT {key}, {others}, {_SUMS} FROM ({_pieces(query)}) AS pieces GROUP BY {key}"
    found = database.select(_Sums, f"{sql} ORDER BY gpu DESC, cpu DESC, {key}", **parameters)
    total = _Sums(None, None, None, None, **{name: sum(getattr(row, name) for row in found) for name in AMOUNTS})
    if query.by == "job":
        found = database.select(_Sums, _by_job(query), **parameters)
    rows = [row for row in found if any(getattr(row, name) for name in AMOUNTS)]
    gaps = f"""SELECT started AS since, ended AS until FROM gaps WHERE started <= {until} AND ended >= {since}
        ORDER BY started DESC LIMIT {_MAX_GAPS}"""
    oldest = database.value(f"SELECT min(started) FROM usage WHERE seconds = {HOUR}")
    has_expired = oldest is not None and max(since, oldest) < expired_before
    return UsageReport(
        query.by,
        since,
        until,
        _in_hours(total),
        list(map(_in_hours, rows[query.offset : query.offset + query.limit])),
        len(rows) > query.offset + query.limit,
        database.select(Gap, gaps),
        expired_before if has_expired else None,
    )


def _pieces(query: UsageQuery) -> str:
    """SQL for rows of amounts, by user and queue, that add up to the period."""
    since, until, mine = query.since, query.until, owned(query)

    def ended_runs(start: float, end: float) -> str:
        return _runs(start, end, f"{ends_between(start, end)} AND {mine}" if start < end else "FALSE")

    def buckets(seconds: int, start: float, end: float) -> str:
        within = f"seconds = {seconds} AND started >= {start} AND started < {end}"
        return f"SELECT NULL AS job, user_name, queue, {_COLUMNS} FROM usage WHERE {within} AND {mine}"

    pieces = [_runs(since, until, f"span = 0 AND {mine}")]
    first_hour, last_hour = ceil(since / HOUR) * HOUR, floor(until / HOUR) * HOUR
    first_day, last_day = ceil(since / DAY) * DAY, floor(until / DAY) * DAY
    if first_hour >= last_hour:
        return " UNION ALL ".join([*pieces, ended_runs(since, until)])
    pieces += ended_runs(since, first_hour), ended_runs(last_hour, until)
    if first_day >= last_day:
        pieces.append(buckets(HOUR, first_hour, last_hour))
    else:
        pieces += buckets(HOUR, first_hour, first_day), buckets(DAY, first_day, last_day)
        pieces.append(buckets(HOUR, last_day, last_hour))
    return " UNION ALL ".join(pieces)


def _by_job(query: UsageQuery) -> str:
    """The totals of jobs within the period are read largest first. Only those across an end need their runs read."""
    since, until, mine, most = query.since, query.until, owned(query), query.offset + query.limit + 1
    order = "gpu DESC, cpu DESC, job, user_name, queue"
    within = f"""SELECT job, user_name, queue, {_COLUMNS} FROM job_usage
        WHERE started >= {since} AND ended < {until} AND {mine}"""
    across = " UNION ".join(
        f"""SELECT job AS its_job, user_name AS its_user, queue AS its_queue FROM job_usage
        WHERE {ends_between(edge, edge)} AND started < {edge} AND {mine}"""
        for edge in (since, until)
    )
    runs_across = "job = its_job AND user_name = its_user AND queue = its_queue AND span + 0 > 0"
    pieces = f"""
        SELECT * FROM ({within} ORDER BY {order} LIMIT {most}) AS largest
        UNION {within} AND job IN (SELECT job FROM runs WHERE span = 0)
        UNION ALL {_runs(since, until, f"span = 0 AND {mine}")}
        UNION ALL {_runs(since, until, runs_across, f"({across}) AS across CROSS JOIN runs")}"""
    sums = f"SELECT job, user_name, queue, {_SUMS} FROM ({pieces}) AS pieces GROUP BY job, user_name, queue"
    name = "SELECT name FROM jobs WHERE id = job"
    return f"SELECT *, ({name}) AS name FROM ({sums} ORDER BY {order} LIMIT {most}) AS sums ORDER BY {order}"


def _runs(since: float, until: float, condition: str, source: str = "runs") -> str:
    """SQL for what each run adds to a period."""
    seconds = f"greatest(0, least(coalesce(ended, :now), {until}) - greatest(started, {since}))"
    lost = f"CASE WHEN lost THEN {seconds} ELSE 0 END"
    starts = f"CASE WHEN part = 0 AND started >= {since} THEN 1 ELSE 0 END"
    return f"""SELECT job, user_name, queue,
        gpus * {seconds} AS gpu, cpus * {seconds} AS cpu, gib * {seconds} AS memory,
        gpus * {lost} AS lost_gpu, cpus * {lost} AS lost_cpu, {starts} AS starts, wait * {starts} AS waited,
        CASE WHEN cause = 'preempted' AND ended < {until} THEN 1 ELSE 0 END AS evictions
        FROM {source} WHERE {condition} AND started < {until} AND coalesce(ended, {since}) >= {since}"""


def _in_hours(sums: _Sums) -> Usage:
    return Usage(
        job=sums.job,
        name=sums.name,
        user=sums.user_name,
        queue=sums.queue,
        gpu_hours=sums.gpu / HOUR,
        cpu_hours=sums.cpu / HOUR,
        memory_gib_hours=sums.memory / HOUR,
        starts=round(sums.starts),
        wait_hours=sums.waited / HOUR,
        mean_wait_seconds=sums.waited / sums.starts if sums.starts else 0,
        evictions=round(sums.evictions),
        lost_gpu_hours=sums.lost_gpu / HOUR,
        lost_cpu_hours=sums.lost_cpu / HOUR,
    )
