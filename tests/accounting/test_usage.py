"""Usage equals a sum over the decisions that is made without the history."""

import random
from collections import Counter, defaultdict

import pytest

from tests.accounting.support.cluster import EPOCH, GPU, Cluster, Held, in_loop

FIELDS = {"user": "user", "queue": "queue", "job": "id"}


def expected(cluster, by, since, until, queue):
    sums = defaultdict(Counter)
    running = [
        Held(task.job, *part, lost=False)
        for task in cluster.tasks.values()
        if task.node
        for part in cluster.parts(task)
    ]

    def add(job, **amounts):
        if job["queue"].startswith(queue):
            sums[job[FIELDS[by]]].update(amounts)

    for held in cluster.held + running:
        hours = max(0, min(held.end, until) - max(held.start, since)) / 3600
        gpus, cpus = held.resources[GPU] * hours, held.resources["vcore"] * hours
        add(held.job, gpu_hours=gpus, cpu_hours=cpus, memory_gib_hours=8 * hours)
        add(held.job, lost_gpu_hours=gpus * held.lost, lost_cpu_hours=cpus * held.lost)
    for job, at, wait in cluster.starts:
        if since <= at < until:
            add(job, starts=1, wait_hours=wait / 3600)
    for job, at in cluster.evictions:
        add(job, evictions=since <= at < until)
    return {key: amounts for key, amounts in sums.items() if +amounts}


@pytest.mark.parametrize("seed", [1, 2])
@in_loop
async def test_any_period_across_restarts_preemptions_and_resizes(database, seed):
    rng, cluster = random.Random(seed), Cluster(database)
    for step in range(160):
        running = [name for name, task in cluster.tasks.items() if task.node]
        action = rng.choice(["submit"] * 4 + ["end"] * 5 + ["resize"] * 2 + ["victims"] * 3 + ["restart", "write"])
        if action == "submit" and len(cluster.tasks) < 12:
            queue, user = rng.choice(["spot", "spot", "lab.a", "lab.b"]), rng.choice(["ann", "bob", "cy"])
            cluster.submit(f"job{step}", queue, user, rng.choice([0.5, 1, 2]), rng.randint(1, 3))
        elif action == "end" and running:
            cluster.end(rng.choice(running))
        elif action == "resize" and running:
            cluster.resize(rng.choice(running), rng.randint(1, 4))
        elif action == "victims":
            cluster.let_victims_go()
        elif action in ("restart", "write"):
            await cluster.history.flush(patience=None)
            if action == "restart":
                cluster.now += rng.choice([0, 30, 5000])
                cluster.boot()
        cluster.wait(0)
        cluster.wait(rng.choice([0.25, 40, 1000, 9000, 40_000]))
    assert len(cluster.evictions) >= 2

    hour = EPOCH // 3600 * 3600
    periods = [(0, 1e12), (hour + 7200, hour + 3 * 86_400), *((at, at + 60) for _, at in cluster.evictions[:2])]
    periods += [sorted(round(rng.uniform(EPOCH, cluster.now), 3) for _ in "ab") for _ in range(4)]
    for since, until in periods:
        for by, queue in ("user", "root"), ("queue", "root"), ("job", "root"), ("job", "root.lab"):
            report = await cluster.usage(since, until, by=by, queue=queue)
            right = expected(cluster, by, since, until, queue)
            assert {getattr(row, by) for row in report.rows} == set(right)
            for row in report.rows:
                amounts = right[getattr(row, by)]
                assert {name: getattr(row, name) for name in amounts} == pytest.approx(dict(amounts), abs=1e-5)
            assert report.total.gpu_hours == pytest.approx(sum(each["gpu_hours"] for each in right.values()))
            assert [row.gpu_hours for row in report.rows] == sorted((r.gpu_hours for r in report.rows), reverse=True)
            second = await cluster.usage(since, until, by=by, queue=queue, offset=1, limit=2)
            assert (second.rows, second.more) == (report.rows[1:3], len(report.rows) > 3)


@in_loop
async def test_usage_outlives_the_runs_and_the_retention_stays_in_force(database):
    cluster = Cluster(database, keep_days=2)
    cluster.submit("old", gpus=2)
    cluster.wait(5400)
    cluster.end("old-0")
    await cluster.history.flush(patience=None)
    cluster.keep_days = None
    cluster.now += 3 * 86_400
    cluster.boot()
    assert await cluster.attempts("old") == []
    report = await cluster.usage(EPOCH + 60)
    assert [(row.user, row.gpu_hours) for row in report.rows] == [("ann", pytest.approx(3))]
    assert report.since == EPOCH // 3600 * 3600 < report.expired_before
    assert (await cluster.usage(by="job")).rows == []
