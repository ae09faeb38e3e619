import json
import os
import pty
import subprocess
from collections import Counter

import pytest

from moorage.config.load import load_policy
from moorage.model.codec import encoder
from moorage.model.decisions import Place
from moorage.model.events import Cancel, End, Submit
from moorage.simulator import simulate
from moorage.simulator.capacity import early_stop, planner
from moorage.simulator.capacity.planner import Planner, Target
from moorage.simulator.scenario import Scenario
from tests.simulator.support.workloads import job, node
from tests.support import MOORAGE, PROJECT, moorage

TRACE = PROJECT / "examples/traces/jobs.csv"
FOUR_AT_ONCE = "id,duration,gpus\n" + "".join(f"j{n},100,8\n" for n in range(4))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "trace").write_bytes(
            content.encode() if isinstance(content, str) else encoder.encode_lines(content)
        )
        return tmp_path / "trace"

    return save


def plan(*words):
    run = moorage("plan", *words, "--json")
    assert run.stderr == ""
    return json.loads(run.stdout)


def percent_in_time(size, wait):
    """From the decision log alone."""
    submitted = {event.id: event.at for event in Scenario(str(TRACE)).workload([]).events if isinstance(event, Submit)}
    starts = {d.job: d.at for d in simulate(TRACE, nodes=[f"{size}xgpus=8"]).decisions if isinstance(d, Place)}
    return 100 * sum(at - submitted[id] <= wait for id, at in starts.items()) / len(submitted)


def test_the_plan_agrees_with_a_replay_of_every_size_and_so_does_the_effect_of_its_guarantees(tmp_path):
    found = plan(TRACE, "--node", "gpus=8", "--wait", "10min", "--percent", 90, "--guarantees", tmp_path / "q.yaml")
    curve = {point["nodes"]: point["percent"] for point in found["curve"]}
    assert curve == pytest.approx({size: percent_in_time(size, 600) for size in curve})
    assert found["nodes"] == next(size for size in range(1, 99) if curve[size] >= 90)
    proposal = found["guarantees"]
    assert 0 < proposal["amounts"]["root.team-b"] < proposal["amounts"]["root.team-a"]
    assert sum(proposal["amounts"].values()) <= 8 * found["nodes"]
    replay = moorage(
        "simulate", TRACE, "--nodes", f"{found['nodes']}xgpus=8", "--config", tmp_path / "q.yaml", "--json"
    )
    assert (replay.stderr, json.loads(replay.stdout)["queues"]) == ("", proposal["summary"]["queues"])


@pytest.mark.parametrize(
    ("words", "nodes"),
    [
        (["--wait", "0", "--percent", "100"], 4),
        (["--wait", "0", "--percent", "75"], 3),
        (["--wait", "100"], 2),
        (["--wait", "0", "--load", "1.5"], 6),
        (["--wait", "0", "--nodes", "3xgpus=8"], 1),
        (["--wait", "0", "--nodes", "4xgpus=8"], 0),
    ],
)
def test_the_fewest_nodes(saved, words, nodes):
    assert plan(saved(FOUR_AT_ONCE), "--node", "gpus=8", *words)["nodes"] == nodes


def test_stopping_hopeless_replays_early_changes_no_answer(monkeypatch):
    def planned():
        return Planner(Scenario(str(TRACE)), "gpus=8", [], None, Target(3600, 95)).plan(False, lambda *_: None)

    in_full = planned()
    monkeypatch.setattr(planner, "STOP_EARLY_FROM_TASKS", 0)
    monkeypatch.setattr(early_stop, "_EVENTS_BETWEEN_CHECKS", 5)
    quick, truth = planned(), {point.nodes: point.percent for point in in_full.curve}
    assert (quick.nodes, quick.summary) == (in_full.nodes, in_full.summary)
    assert quick.curve[0].stopped_early
    for point in quick.curve:
        assert truth[point.nodes] < point.percent == 90 if point.stopped_early else truth[point.nodes] == point.percent


def test_a_proposal_evicts_nobody_if_evictions_would_miss_the_target(saved):
    rows = "a1,0,1200,8,a\na2,0,1200,8,a\na3,1300,10,8,a\nb1,1150,1400,8,b\n"
    found = plan(saved("id,submit,duration,gpus,queue\n" + rows), "--node", "gpus=8", "--wait", "60", "--percent", 100)
    proposal = found["guarantees"]
    assert (found["nodes"], proposal["amounts"]["root.b"]) == (2, 8)
    assert (proposal["percent"], proposal["percent_with_preemption"]) == (100, 75)
    assert not load_policy(proposal["yaml"]).main_partition.preemption


def test_a_workload_is_planned_without_its_own_nodes(saved):
    events = [node(cores=99), job("x", count=3, duration=9, node="n1"), job("agent", required_node="n1")]
    assert plan(saved(events), "--node", "cpus=1", "--wait", "0")["nodes"] == 3


def test_when_no_size_is_enough_it_says_why(saved):
    run = moorage("plan", saved(FOUR_AT_ONCE), "--node", "gpus=4")
    assert run.returncode == 1
    assert "it needs 8 GPUs" in run.stdout
    assert "The best is 0.0%" in run.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--node", "4xgpus=8"], "is 4 nodes; describe one"),
        (["--node", "gpus=8", "--nodes", "gpus=8,cpus=4"], "--nodes state their cpus, so --node must too"),
        (["--node", "gpus=8", "--percent", "nan"], "not a number"),
        (["--node", "gpus=8", "--load", "0.01"], "leaves no job"),
        (["--node", "gpus=8", "--guarantees", "trace"], "would be overwritten"),
    ],
)
def test_misuse(saved, tmp_path, words, message):
    run = moorage("plan", saved(FOUR_AT_ONCE), *words, cwd=tmp_path)
    assert run.returncode and message in run.stderr and "Traceback" not in run.stderr


def test_a_terminal_gets_a_progress_bar_the_curve_and_a_report(tmp_path):
    ours, theirs = pty.openpty()
    words = [*MOORAGE, "plan", TRACE, "--node", "gpus=8", "--report", tmp_path / "plan.html"]
    run = subprocess.run(words, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}, timeout=120)
    assert b"Replaying sizes" in os.read(ours, 10_000)
    os.close(ours)
    os.close(theirs)
    assert b"<- fewest" in run.stdout and b"guaranteed:" in run.stdout
    assert "Jobs that start in time" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize("load", [0.5, 1.3, 3])
def test_load_scales_each_queues_jobs_and_work(load):
    def totals(factor):
        jobs, work = Counter(), Counter()
        for event in Scenario(str(TRACE), load=factor).workload([]).events:
            if isinstance(event, Submit):
                jobs[event.queue] += 1
                work[event.queue] += sum(
                    g.count * g.duration * g.resources.get("nvidia.com/gpu", 0) for g in event.tasks
                )
        return jobs, work

    (jobs, work), (scaled_jobs, scaled_work) = totals(1), totals(load)
    assert scaled_jobs == {queue: round(count * load) for queue, count in jobs.items()}
    assert scaled_work == pytest.approx({queue: amount * load for queue, amount in work.items()}, rel=0.05)


def test_the_copies_of_a_workloads_job_end_as_it_does(saved):
    events = [node(cores=9), job("x"), job("y"), End(at=5, job="x", task="x-0"), Cancel(at=7, job="y")]
    total = simulate(Scenario(str(saved(events)), load=2).workload([]).events).summary.total
    assert (total.jobs, total.running, total.use["vcore"] * 7) == (4, 0, pytest.approx(24))
