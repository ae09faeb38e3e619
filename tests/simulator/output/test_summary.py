"""Figures that cannot flatter, and who gains in a comparison."""

import pytest
from msgspec.structs import replace

from moorage.config.load import load_policy
from moorage.model.codec import event_from
from moorage.model.events import Cancel
from moorage.simulator import simulate
from moorage.simulator.output.comparison import changes
from moorage.simulator.output.text import headline, queue_table, remarks
from moorage.simulator.output.waits import JobWaits
from tests.simulator.support.workloads import config, job, node, queues


def table(*summaries):
    headings, rows = queue_table(summaries)
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def test_a_sweep_of_many_tasks_counts_as_one_job():
    stuck = [job(f"j{n}", at=3001, queue="root.b", duration=0) for n in range(18)]
    events = [node(cores=8), job("sweep", count=2000, duration=1), job("hog", at=3000, cores=8, duration=36_001)]
    summary = simulate([*events, *stuck]).summary
    assert summary.total.waits.p95 < 300
    assert summary.queues["root.a"].job_waits.max == 249
    assert (summary.total.job_waits.p50, table(summary)["all"]["95%"]) == (36_000, "10 h")


NOT_STARTED = {
    "too large": [job("x", cores=2)],
    "rejected": [job("x", queue="root.none")],
    "dropped": [replace(job("x"), patience=1)],
    "cancelled while it waits": [job("x"), Cancel(at=1, job="x")],
    "one task is too large": [replace(job("x"), tasks=[*job("x", cores=2).tasks, *job("x", cores=0).tasks])],
}


@pytest.mark.parametrize("events", NOT_STARTED.values(), ids=NOT_STARTED)
def test_a_job_that_did_not_start_counts_against_every_figure(events):
    summary = simulate([config(queues(a=0)), node(), job("first", duration=10), *events]).summary
    assert summary.total.job_waits == JobWaits(2, 1, mean=None, p50=0, p95=None, max=None, mean_of_started=0)
    assert headline(summary) == "2 jobs over 10 s, on 1 CPU; 1 never started"
    row = list(table(summary).values())[-1]
    assert (row["Jobs"], row["Not started"], row["Mean wait"], row["95%"]) == ("2", "1", "never", "never")


def test_a_run_that_is_stopped_early_does_not_say_never():
    summary = simulate([node(), job("x", duration=10), job("y")], until=5).summary
    assert table(summary)["root.a"]["Longest"] == "not yet"


def test_a_configuration_that_rejects_jobs_loses_however_short_its_waits():
    events = [node(), job("x", duration=100), job("y", duration=100), job("z", queue="root.b", duration=1)]
    before, after = (simulate(events, load_policy(text)).summary for text in (queues(a=0, b=0), queues(b=0)))
    assert changes(before, after) == {"root.a": "loses", "root.b": "gains", "all": "loses"}
    assert table(before, after)["root.a"]["Mean wait"] == "50 s -> never"
    assert [remark[:18] for remark in remarks([before, after])][-1] == "B: Rejected 2 jobs"


def test_use_is_shown_for_each_resource_by_name():
    cluster = event_from({"at": 0, "type": "node", "id": "n", "capacity": {"vcore": 100, "nvidia.com/gpu": 8}})
    tasks = [{"resources": {"vcore": 97, "nvidia.com/gpu": 1}, "duration": 9}]
    summary = simulate([cluster, event_from({"at": 0, "type": "job", "id": "x", "tasks": tasks})]).summary
    assert (table(summary)["root.default"]["GPU use"], table(summary)["root.default"]["CPU use"]) == ("12.5%", "97.0%")


def test_evicted_work_is_not_useful_and_its_waits_add_up():
    victim = job("x", duration=60)
    owners = [job(name, at=at, queue="root.b", duration=10) for name, at in (("y", 0.5), ("z", 59.5))]
    summary = simulate([config(queues(a=0, b=1)), node(), victim, *owners]).summary
    # x runs from 0 to 30.5 and from 40.5 to 89.5 in vain, and then for its 60 s.
    assert (summary.end, summary.queues["root.a"].job_waits.max) == (159.5, 20)
    assert summary.total.lost["vcore"] * summary.end == pytest.approx(79.5)
    assert (table(summary)["all"]["CPU use"], table(summary)["all"]["CPU lost"]) == ("50.2%", "49.8%")


def test_real_waits_stand_beside_the_simulated_ones(tmp_path):
    (tmp_path / "jobs").write_text("submit,start,duration,cpus\n0,0,10,1\n0,100,10,1\n0,,10,1\n")
    row = table(simulate(tmp_path / "jobs", nodes=["cpus=1"]).summary)["root.default"]
    assert (row["Mean wait"], row["Real mean"], row["95%"], row["Real 95%"]) == ("10 s", "50 s", "20 s", "100 s")
