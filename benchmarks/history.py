"""How fast the history answers when it is long, and what recording costs.

    python benchmarks/history.py [--runs 1000000] [--runs-per-job 5] [--database FILE_OR_URL] [--pods 20000]

The database is filled with a year of runs by 200 users in 20 queues, unless it is filled already.
Filling is done in SQL and credits each run to the hour of its start, so the sums are only roughly right.
CPU time is that of the whole process, so with PostgreSQL it leaves out the server's.
"""

import argparse
import asyncio
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from moorage.accounting.database import open_database
from moorage.accounting.history import History
from moorage.accounting.schema import DAY, HOUR
from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.events import End, Slice
from moorage.runtime.loop import Runtime
from moorage.server.app import serving
from moorage.server.http.settings import Listen

NOW = 1_800_000_000.5
YEAR = 365 * DAY
RESOURCES = {"vcore": 4, "memory": "16Gi", "nvidia.com/gpu": 1}
PATHS = (
    *(f"/usage?by={by}" for by in ("user", "queue", "job")),
    *("/usage?period=last-month", "/usage?period=all", "/usage?by=job&user=user7", "/usage?by=job&period=today"),
    *("/", "/jobs", "/jobs?state=failed", "/jobs?user=user7", "/jobs?search=sweep-4242", "/jobs?search=nothing"),
    *("/jobs/team%2Fjob-100000007", "/evictions", "/evictions?job=team%2Fjob-100000007", "/nodes"),
)


def remainder(number, divisor):
    return f"({number} - ({number}) / {divisor} * {divisor})"


def fill(location, runs, runs_per_job):
    jobs, seconds = runs // runs_per_job, "(ended - started)"
    sums = f"sum(gpus * {seconds}), sum(cpus * {seconds}), sum(gib * {seconds}), 0, 0, count(*), sum(wait), 0"
    rolled_up = "sum(gpu), sum(cpu), sum(memory), 0, 0, sum(starts), sum(waited), 0"
    statements = (
        f"""WITH RECURSIVE numbers(n) AS
            (SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < {jobs - 1})
        INSERT INTO jobs SELECT id, u, q, 'default', name, '[]', '{{}}', id || ' ' || u || ' ' || q || ' ' || name,
            outcome, at, at + 30, at + 90 + {remainder("n * 7919", 14_000)}, outcome, 0, NULL, FALSE, {runs_per_job}, 0
        FROM (SELECT n, 'team/job-' || (100000000 + n) AS id, 'user' || {remainder("n", 200)} AS u,
            'root.team' || {remainder(f"n + {remainder('n / 200', 5)}", 20)} AS q, 'sweep-' || n AS name,
            CASE WHEN {remainder("n", 19)} = 0 THEN 'failed' ELSE 'completed' END AS outcome,
            {int(NOW) - YEAR - 15_000} + n * {YEAR} / {jobs} AS at FROM numbers) AS made""",
        f"""WITH tasks(n) AS (VALUES {", ".join(f"({n})" for n in range(runs_per_job))})
        INSERT INTO runs SELECT id, 'task-' || n, 1, 0, user_name, queue, 'node1', '{{"vcore": 4}}', '[]', 1, 4, 16, 0,
            NULL, FALSE, 30, started, ended, 16384, outcome, 0, FALSE, FALSE, TRUE FROM jobs CROSS JOIN tasks""",
        f"""INSERT INTO job_usage SELECT job, min(user_name), min(queue), min(started), max(ended), 16384, {sums}
        FROM runs GROUP BY job""",
        f"""INSERT INTO usage SELECT {HOUR}, CAST(started AS BIGINT) / {HOUR} * {HOUR} AS bucket, user_name, queue,
            {rolled_up} FROM job_usage GROUP BY bucket, user_name, queue""",
        f"""INSERT INTO usage SELECT {DAY}, started / {DAY} * {DAY} AS bucket, user_name, queue, {rolled_up}
        FROM usage GROUP BY bucket, user_name, queue""",
        """INSERT INTO evictions SELECT ended, 0, id, id, '{"type": "preempt", "at": ' || ended || ', "job": "' || id
            || '", "task": "task-0", "node": "node1", "cause": "guarantee"}' FROM jobs WHERE outcome = 'failed'""",
    )
    database = open_database(location)
    with database.transaction(write=True):
        for statement in (
            () if database.value("SELECT count(*) FROM (SELECT 1 FROM jobs LIMIT 1) AS one") else statements
        ):
            database.execute(statement)
    if isinstance(location, str):
        database.execute("VACUUM ANALYZE")  # As autovacuum would have done over the year.
    database.close()


async def time_pages(location):
    runtime = Runtime(Engine(), lambda: NOW)
    history = History(runtime, location)
    async with history.running(), serving(runtime, history, Listen(port=0)) as url, aiohttp.ClientSession() as client:
        print(f"{'':44}{'clock ms':>10}{'CPU ms':>8}")
        for path in PATHS:
            trials = []
            for _ in range(3):
                began = time.perf_counter(), time.process_time()
                async with client.get(url + path, raise_for_status=True) as reply:
                    await reply.read()
                trials.append((time.perf_counter() - began[0], time.process_time() - began[1]))
            wall, cpu = (1000 * statistics.median(each) for each in zip(*trials, strict=True))
            print(f"{path:44}{wall:10.0f}{cpu:8.0f}", flush=True)


async def cpu_for_pods(location, pods, recording):
    """CPU seconds to start, and then to end, so many jobs of one task, with a write after each thousand."""
    runtime = Runtime(Engine(), lambda: NOW)
    history, seconds = History(runtime, location), []
    if recording:
        runtime.listeners.append(history)
        history.start()
    runtime.apply(event_from({"at": NOW, "type": "node", "id": "n", "capacity": dict.fromkeys(RESOURCES, 10**15)}))
    ids = [f"team/pod-{hash((n, time.time())):x}" for n in range(pods)]
    job = {"at": NOW, "type": "job", "tags": {"namespace": "team"}, "tasks": [{"resources": RESOURCES, "name": "pod"}]}
    for events in [event_from(job | {"id": id}) for id in ids], [End(id, "pod", at=NOW + 60) for id in ids]:
        began = time.process_time()
        for first in range(0, pods, 1000):
            for event in *events[first : first + 1000], Slice(at=NOW):
                runtime.apply(event)
            await history.flush(patience=None)
        seconds.append(time.process_time() - began)
    assert history.warning is None, history.warning
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--runs-per-job", type=int, default=5)
    parser.add_argument("--pods", type=int, default=20_000)
    parser.add_argument("--database", help="an SQLite file or a postgresql:// address that holds nothing of value")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        location = options.database or f"{directory}/history.sqlite"
        location = location if "://" in location else Path(location)
        fill(location, options.runs, options.runs_per_job)
        asyncio.run(time_pages(location))
        _warm_up, plain, recorded = (
            asyncio.run(cpu_for_pods(location, options.pods, on)) for on in (False, False, True)
        )
        start, end = (1e6 * (more - less) / options.pods for more, less in zip(recorded, plain, strict=True))
        print(f"Recording costs {start:.0f} µs of CPU for a pod's submission and start, and {end:.0f} µs for its end.")


if __name__ == "__main__":
    main()
