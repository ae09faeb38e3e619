"""What is recorded when schedulers crash or overlap, and when the database is slow, absent or damaged."""

import asyncio
import json
import signal
import sqlite3
from contextlib import closing

import pytest

from moorage.accounting import history, lookup, workers
from moorage.accounting.database import HistoryError
from moorage.config.load import load_policy
from moorage.model.codec import event_from
from moorage.model.history import Gap, TraceQuery
from moorage.simulator import simulate
from tests.accounting.support.cluster import EPOCH, TEAMS, Cluster, in_loop
from tests.support.postgres import PASSWORD


async def outcome(cluster, job):
    report = await cluster.read(lookup.job, job_id=job)
    return report.state, report.outcome, report.completed, report.failed


@in_loop
async def test_a_run_that_ends_unseen_stops_at_the_last_write_and_leaves_a_gap(database):
    cluster = Cluster(database)
    cluster.submit("gone")
    cluster.wait(100)
    cluster.submit("stays")
    await cluster.history.flush(patience=None)
    del cluster.tasks["gone-0"]
    cluster.now += 500
    cluster.boot()
    assert await cluster.attempts("gone") == [(1, 0, 100, "unknown")]
    assert await cluster.attempts("stays") == [(1, 100, None, None)]
    assert (await cluster.usage()).gaps == [Gap(EPOCH + 100, EPOCH + 600)]
    assert (await cluster.usage(EPOCH, EPOCH + 50)).gaps == []
    assert (await cluster.read(lookup.job, job_id="gone")).ended == EPOCH + 100


@in_loop
async def test_an_orderly_restart_leaves_no_gap_and_keeps_the_true_end(database):
    cluster = Cluster(database)
    cluster.submit("job", count=2)
    await cluster.history.finish()
    cluster.now += 500
    cluster.boot()
    cluster.end("job-0", outcome="failed", exit_status=3, stopped_at=EPOCH + 70)
    cluster.end("job-1", outcome="completed", exit_status=0, stopped_at=EPOCH + 20)
    assert (await cluster.usage()).gaps == []
    assert (await cluster.usage()).total.gpu_hours * 3600 == pytest.approx(90)
    assert await outcome(cluster, "job") == ("failed", "failed", 1, 1)
    assert (await cluster.read(lookup.job, job_id="job")).ended == EPOCH + 70


@in_loop
async def test_a_run_that_a_driver_reports_again_after_its_end_is_counted_once(database):
    cluster = Cluster(database)
    cluster.submit("job")
    cluster.wait(60)
    remembered = dict(cluster.tasks)
    cluster.apply(type="end", job="job", task="job-0", outcome="completed")
    await cluster.history.flush(patience=None)
    remembered["job-0"].node = "n1"
    cluster.now += 40
    cluster.boot()
    cluster.end("job-0", outcome="completed", stopped_at=EPOCH + 60)
    total = (await cluster.usage()).total
    assert (total.starts, total.gpu_hours * 3600) == (1, pytest.approx(60))
    assert await outcome(cluster, "job") == ("completed", "completed", 1, 0)


@pytest.mark.parametrize("has_written", [True, False])
@in_loop
async def test_a_late_write_of_the_old_leader_is_refused(database, has_written):
    cluster = Cluster(database)
    cluster.submit("job")
    if has_written:
        await cluster.history.flush(patience=None)
    cluster.wait(60)
    cluster.submit("late")
    old = cluster.history
    cluster.boot()
    cluster.wait(40)
    cluster.end("late-0")
    await cluster.history.flush(patience=None)
    cluster.now -= 40  # The old leader's batch is from before.
    await old.finish()
    cluster.now += 40
    cluster.end("job-0")
    total = (await cluster.usage()).total
    assert (total.starts, total.gpu_hours * 3600, cluster.history.warning) == (2, pytest.approx(140), None)
    assert "another scheduler" in old.warning


@in_loop
async def test_a_commit_whose_answer_is_lost_is_not_applied_twice(database, monkeypatch):
    cluster = Cluster(database)
    cluster.submit("job")
    cluster.wait(60)
    cluster.end("job-0")
    run = workers.Workers.run

    async def lose_answer(self, work):
        await run(self, work)
        raise HistoryError("the connection was lost")

    with monkeypatch.context() as patch:
        patch.setattr(workers.Workers, "run", lose_answer)
        await cluster.history.flush(patience=None)
    assert "connection was lost" in cluster.history.warning
    assert (await cluster.usage()).total.gpu_hours * 3600 == pytest.approx(60)
    assert cluster.history.warning is None


@pytest.mark.parametrize(("buffered", "seconds", "gaps"), [(1000, 300, 0), (6, 0, 1)])
@in_loop
async def test_an_outage_loses_nothing_until_the_buffer_is_full_and_then_is_a_gap(
    postgres, monkeypatch, buffered, seconds, gaps
):
    monkeypatch.setattr(history, "MAX_BUFFERED", buffered)
    cluster = Cluster(postgres.new_database())
    cluster.submit("long", user="bob")
    await cluster.history.flush(patience=None)
    postgres.stop()
    try:
        for number in range(3):
            cluster.submit(f"job{number}")
            cluster.wait(100)
            cluster.end(f"job{number}-0")
            await cluster.history.flush(patience=None)
        cluster.submit("more", gpus=0, user="cy", count=8)
        await cluster.history.flush(patience=None)
        assert "unavailable" in cluster.history.warning
        assert PASSWORD not in cluster.history.warning
    finally:
        postgres.start()
    report = await cluster.usage()
    by_user = {row.user: round(row.gpu_hours * 3600) for row in report.rows}
    assert (by_user["bob"], by_user.get("ann", 0), len(report.gaps)) == (300, seconds, gaps)


@in_loop
async def test_a_frozen_database_holds_up_neither_scheduling_nor_an_exit(postgres, monkeypatch):
    for name in "STALLED_SECONDS", "READ_SECONDS":
        monkeypatch.setattr(history, name, 0.2)
    cluster = Cluster(postgres.new_database())
    await cluster.history.flush(patience=None)
    postgres.send(signal.SIGSTOP)
    try:
        cluster.submit("first")
        await cluster.history.flush(patience=0.3)
        cluster.submit("second")
        assert cluster.tasks["second-0"].node
        assert "does not answer" in cluster.history.warning
        with pytest.raises(HistoryError, match="did not answer"):
            await cluster.history.read(lookup.last_written)
        await asyncio.wait_for(cluster.history.finish(), 30)
    finally:
        postgres.send(signal.SIGCONT)


@pytest.mark.parametrize(
    ("content", "words"), [(b"not a database" * 100, "file is not a database"), (None, "it has format 2")]
)
@in_loop
async def test_a_damaged_or_newer_file_is_reported_and_left_alone(tmp_path, content, words):
    path = tmp_path / "history.sqlite"
    if content:
        path.write_bytes(content)
    else:
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("CREATE TABLE history AS SELECT 2 AS version")
    cluster = Cluster(path)
    cluster.submit("job")
    await cluster.history.flush(patience=None)
    assert words in cluster.history.warning
    assert content in (None, path.read_bytes())


@in_loop
async def test_a_bad_address_is_reported_without_its_password():
    cluster = Cluster("postgresql//ann:secret@127.0.0.1/db")
    await cluster.history.flush(patience=None)
    assert "address is not valid" in cluster.history.warning
    assert "secret" not in cluster.history.warning


@in_loop
async def test_any_text_is_stored_and_found_as_text(database):
    cluster, odd = Cluster(database), "a'b\"%s :x \\u0000 größe\0"
    cluster.submit(odd, tags={"name": "ÄRGER"})
    cluster.end(f"{odd}-0", outcome="completed")
    wanted = lookup.JobFilter(words=("ärger", "%s"))
    (job,) = (await cluster.read(lookup.ended_jobs, wanted=wanted, offset=0, limit=5)).items
    assert (job.id, job.name, job.completed) == (odd.replace("\0", "\ufffd"), "ÄRGER", 1)


@in_loop
async def test_an_exported_trace_replays_with_the_same_starts_and_use(database, tmp_path, monkeypatch):
    monkeypatch.setattr("moorage.accounting.trace._JOBS_PER_PART", 2)
    cluster = Cluster(database)
    cluster.submit("wide", gpus=4, count=2, gang=True)
    cluster.wait(1)
    for number in range(4):
        cluster.submit(f"job{number}", user="bob", gpus=2)
    cluster.wait(99)
    for name in "wide-0", "wide-1":
        cluster.end(name)
    cluster.wait(0)
    cluster.wait(50)
    await cluster.history.flush(patience=None)
    parts = [await cluster.history.trace(TraceQuery(since=0, until=1e12))]
    while parts[-1].next and len(parts) < 10:
        parts.append(await cluster.history.trace(TraceQuery(since=0, until=1e12, after=parts[-1].next)))
    (tmp_path / "trace.jsonl").write_text("".join(part.lines for part in parts))
    replay = simulate(tmp_path / "trace.jsonl")
    starts = {each.task: each.at for each in replay.decisions if type(each).__name__ == "Place"}
    assert starts == {"wide-0": EPOCH, "wide-1": EPOCH} | {f"job{n}-0": EPOCH + 100 for n in range(4)}
    assert replay.summary.end == EPOCH + 150


@in_loop
async def test_a_trace_has_the_time_limit_that_was_given_later(database):
    cluster = Cluster(database)
    for job in "ended", "runs":
        cluster.submit(job)
        cluster.apply(type="update-job", job=job, time_limit=10)
    await cluster.history.flush(patience=None)
    for job in "ended", "runs":
        cluster.apply(type="update-job", job=job, time_limit=500)
    cluster.wait(100)
    cluster.end("ended-0")
    lines = (await cluster.history.trace(TraceQuery(since=0, until=1e12, nodes=False))).lines.splitlines()
    ended, runs = (event_from(json.loads(line)).tasks[0] for line in lines[1:])
    assert (ended.duration, ended.time_limit, runs.duration) == (100, 500, 100)
    capped = TEAMS.replace("name: spot", "{name: spot, properties: {timelimit.max: 1m}}")
    assert not simulate([event_from(json.loads(line)) for line in lines], load_policy(capped)).summary.rejections
    assert runs.time_limit is None or runs.time_limit >= 100


@in_loop
async def test_a_search_reads_a_bounded_part_of_the_jobs_and_says_where_to_go_on(database, monkeypatch):
    monkeypatch.setattr(lookup, "MAX_SEARCHED", 2)
    cluster = Cluster(database)
    for number, seconds in enumerate([1, 1, 0, 1, 1, 1]):
        cluster.submit(f"job{number}")
        cluster.wait(seconds)
        cluster.end(f"job{number}-0")
    parts, before = [], None
    for _ in range(3):
        wanted = lookup.JobFilter(words=("job",), ended_before=before)
        page = await cluster.read(lookup.ended_jobs, wanted=wanted, offset=0, limit=10)
        before = page.searched_since
        parts.append(([job.id for job in page.items], page.exact, before and before - EPOCH))
    assert parts == [(["job5", "job4"], False, 4), (["job3", "job2", "job1"], False, 2), (["job0"], True, None)]
    assert (await cluster.read(lookup.ended_jobs, wanted=lookup.JobFilter(), offset=0, limit=10)).total == 6
