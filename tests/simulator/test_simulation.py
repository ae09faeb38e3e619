import getpass
import grp
import os

import pytest
from msgspec.structs import replace

from moorage.config.load import load_policy
from moorage.model.codec import decoder, encoder, event_from
from moorage.model.decisions import Accept, Finished, Lost, Place, Preempt, Reject, RejectConfig
from moorage.model.errors import MoorageError
from moorage.model.events import Cancel, Drain, End, GangSpec, RemoveNode, Resume, Slice, UpdateJob
from moorage.simulator import simulate
from moorage.simulator.input.workload import workload_from_events
from moorage.simulator.output.summary import Summary
from moorage.simulator.output.waits import Waits
from moorage.simulator.simulation import Simulation
from tests.simulator.support.workloads import config, job, node, queues

HEADER = b'{"type":"recording","version":1}\n'


def runs(result):
    kinds = {Place: "start", Finished: "end", Preempt: "evict", Lost: "lose"}
    return [f"{d.at:g} {kinds[type(d)]} {d.task}" for d in result.decisions if type(d) in kinds]


SCENARIOS = {
    "an end frees its capacity within the instant": (
        [node(), job("x", duration=5), job("y", at=5, duration=1)],
        ["0 start x-0", "5 end x-0", "5 start y-0", "6 end y-0"],
    ),
    "a time limit cuts a run short, and ends one without a duration": (
        [node(), job("x", duration=9, time_limit=2), job("y", time_limit=3)],
        ["0 start x-0", "2 end x-0", "2 start y-0", "5 end y-0"],
    ),
    "a queue's default time limit ends a task that has neither": (
        [
            config(queues(a=0).replace('"name": "a"', '"name": "a", "properties": {"timelimit.default": "7s"}')),
            node(),
            job("x"),
        ],
        ["0 start x-0", "7 end x-0"],
    ),
    "a longer time limit lets a running task go on, to the limit or to its own end": (
        [
            node(cores=2),
            job("x", duration=9, time_limit=2),
            job("y", time_limit=2),
            *(UpdateJob(id, time_limit=20, at=1) for id in "xy"),
        ],
        ["0 start x-0", "0 start y-0", "9 end x-0", "20 end y-0"],
    ),
    "a shorter time limit counts from each task's start, and ends one that is past it at once": (
        [node(), job("x", count=3), node("n2", at=4), UpdateJob("x", time_limit=3, at=5)],
        ["0 start x-0", "4 start x-1", "5 end x-0", "5 start x-2", "7 end x-1", "8 end x-2"],
    ),
    "tasks of no duration follow one another within the instant": (
        [node(), job("x", count=2, duration=0)],
        ["0 start x-0", "0 end x-0", "0 start x-1", "0 end x-1"],
    ),
    "events are sorted by time and otherwise keep their order": (
        [job("z", at=1, duration=1), job("y", duration=1), job("x", duration=1), node()],
        ["0 start y-0", "1 end y-0", "1 start x-0", "2 end x-0", "2 start z-0", "3 end z-0"],
    ),
    "a lost task runs its whole duration again": (
        [node(), job("x", duration=10), RemoveNode(at=4, id="n1"), node("n2", at=6)],
        ["0 start x-0", "4 lose x-0", "6 start x-0", "16 end x-0"],
    ),
    "a victim stops at once and runs its whole duration again": (
        [config(queues(a=0, b=1)), node(), job("x", duration=100), job("y", at=1, queue="root.b", duration=10)],
        ["0 start x-0", "31 evict x-0", "31 start y-0", "41 end y-0", "41 start x-0", "141 end x-0"],
    ),
    "a cancelled task does not end twice": (
        [node(), job("x", duration=10), Cancel(at=3, job="x")],
        ["0 start x-0", "3 end x-0"],
    ),
    "a task that already runs has only the rest of its time": (
        [node(), job("x", at=10, node="n1", since=4, time_limit=10)],
        ["10 start x-0", "14 end x-0"],
    ),
}


@pytest.mark.parametrize(("events", "expected"), SCENARIOS.values(), ids=SCENARIOS)
def test_scenario(events, expected):
    result = simulate(events)
    assert runs(result) == expected
    assert result.engine.check() == []


def test_a_task_that_its_limit_ends_has_timed_out():
    jobs = [job("cut", count=2, duration=9, time_limit=2), job("just", duration=2, time_limit=2)]
    simulation = Simulation(workload_from_events([node(cores=3), *jobs]))
    simulation.run()
    assert {run.task: run.cause for run in simulation.ended_runs} == {
        "cut-0": "timed-out",
        "cut-1": "timed-out",
        "just-0": "ended",
    }


def test_until_includes_its_instant():
    events = [node(), job("x", count=3, duration=5)]
    assert runs(simulate(events, until=5)) == ["0 start x-0", "5 end x-0", "5 start x-1"]
    assert simulate(events, until=7).engine.now == 7


def test_without_a_configuration_every_job_is_accepted():
    result = simulate([node(), job("x", queue="root.a.b"), job("y", queue="c"), job("z", queue=None)])
    assert [d.queue for d in result.decisions if type(d) is Accept] == ["root.a.b", "root.c", "root.default"]


def test_an_empty_configuration_is_yunikorns_default():
    tagged = replace(job("y"), tags={"namespace": "web"})
    assert [type(d) for d in simulate([config(""), job("x"), tagged]).decisions] == [Reject, Accept]


def test_a_bad_first_configuration_is_an_error_and_a_later_one_is_refused():
    with pytest.raises(MoorageError, match="first configuration"):
        simulate([config("partitions: 3"), node()])
    result = simulate([config(queues(a=0)), config("partitions: 3", at=1), node(), job("x", at=2)])
    assert [type(d) for d in result.decisions] == [RejectConfig, Accept, Place]


def test_a_given_configuration_replaces_all_in_the_workload():
    events = [config("partitions: 3"), config(queues(b=0), at=1), node(), job("x", at=2)]
    assert runs(simulate(events, load_policy(queues(a=0)))) == ["2 start x-0"]


def test_groups_are_looked_up_only_if_the_configuration_asks():
    events = [replace(job("x"), user=getpass.getuser())]
    resolving = queues(a=0).replace('"name": "default",', '"name": "default", "usergroupresolver": {"type": "os"},')
    assert grp.getgrgid(os.getgid()).gr_name in simulate([config(resolving), *events]).engine.job("x").groups
    assert simulate([config(queues(a=0)), *events]).engine.job("x").groups == (getpass.getuser(),)


def test_the_summary():
    events = [node(cores=2), job("x", count=4, duration=10), job("y", at=20, queue="root.b", duration=20)]
    summary = simulate([*events, job("huge", at=30, queue="root.b", cores=3)]).summary
    a, b = summary.queues.values()
    assert (summary.begin, summary.end, summary.capacity) == (0, 40, {"vcore": 2})
    assert (a.jobs, a.starts, a.waits, a.use, a.share) == (1, 4, Waits(5, 0, 10, 10), {"vcore": 1}, 0.5)
    assert (b.jobs, b.starts, b.waiting, b.share, summary.total.share) == (2, 1, 1, 0.25, 0.75)
    stuck = summary.longest_waiting
    assert (stuck.job, stuck.waited, stuck.cause.never) == ("huge", 10, True)


def test_the_summary_counts_running_tasks_and_a_changing_cluster():
    summary = simulate([node(), job("x", count=2), node("n2", cores=2, at=5)], until=10).summary
    assert (summary.capacity, summary.total.use, summary.total.running) == ({"vcore": 2}, {"vcore": 1.5}, 2)


def test_equal_tasks_that_start_together_keep_their_own_waits():
    events = [node(), job("x", count=2), RemoveNode(at=6, id="n1"), node("n2", cores=2, at=10)]
    assert simulate(events).summary.total.waits == Waits(14 / 3, 4, 10, 10)


def test_a_gang_waits_once_and_each_of_its_extras_for_itself():
    elastic = replace(job("x", count=4), gang=GangSpec(min=2))
    total = simulate([node(cores=4, at=8), elastic, job("y", at=8, cores=0)]).summary.total
    assert (total.starts, total.waits.mean) == (5, 3 * 8 / 4)


def test_a_summary_can_be_read_back_from_its_json():
    summary = simulate([node(), job("huge", cores=3)]).summary
    assert decoder(Summary).decode(encoder.encode(summary)).longest_waiting == summary.longest_waiting


def test_the_summary_of_one_instant():
    total = simulate([node(cores=4), job("x", count=3)]).summary.total
    assert (total.use, total.share) == ({"vcore": 3}, 0.75)


@pytest.fixture
def recording(tmp_path):
    events = [config(queues(a=0, b=0)), node(), job("x", at=1, duration=1), job("y", at=2, queue="root.b"), Slice(at=3)]
    events += [End(at=103, job="x", task="x-0"), Slice(at=104), End(at=109, job="y", task="y-0")]
    (tmp_path / "recording").write_bytes(HEADER + encoder.encode_lines(events) + b'{"at":110,"ty')
    return tmp_path / "recording"


def test_a_recording_is_replayed_with_nothing_added(recording):
    result = simulate(recording)
    assert runs(result) == ["3 start x-0", "103 end x-0", "104 start y-0", "109 end y-0"]
    assert "middle of its last line" in result.summary.notes[0]


def test_under_another_configuration_a_recording_keeps_its_run_times(recording):
    result = simulate(recording, load_policy(queues(a=0, b=1)))
    assert runs(result) == ["1 start x-0", "32 evict x-0", "32 start y-0", "37 end y-0", "37 start x-0", "137 end x-0"]


def test_a_resized_task_counts_at_each_size_and_ends_on_time():
    larger = event_from({"at": 10, "type": "update", "job": "x", "task": {"name": "x-0", "resources": {"vcore": 3}}})
    result = simulate([node(cores=4), job("x", duration=20), larger])
    assert runs(result) == ["0 start x-0", "20 end x-0"]
    assert (result.summary.total.starts, result.summary.total.use) == (1, {"vcore": 2})


def test_a_gang_waits_once_however_many_members_it_has():
    members = [*job("y", count=2, duration=1).tasks, *job("y", cores=2, duration=1).tasks]
    total = simulate([node(cores=4), job("x", duration=10), replace(job("y"), tasks=members, gang=True)]).summary.total
    assert (total.starts, total.waits) == (4, Waits(5, 0, 10, 10))


@pytest.mark.parametrize(
    ("rules", "release", "waits"),
    [
        ({}, 25, [30, 40]),
        ({"held": True}, 25, [5, 15]),
        ({"held": True}, 35, [0, 10]),
        ({"max_running": 1}, 25, [25, 0]),
    ],
)
def test_a_wait_goes_on_through_a_drain_but_leaves_out_the_jobs_own_rules(rules, release, waits):
    waiting = replace(job("y", count=2, duration=10), **rules)
    drain = Drain("n1", at=5), UpdateJob("y", held=False, at=release), Resume("n1", at=30)
    simulation = Simulation(workload_from_events([node(), job("x", duration=10), waiting, *drain]))
    simulation.run()
    assert [run.wait for run in simulation.ended_runs if run.job == "y"] == waits
