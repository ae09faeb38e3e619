"""What each kind of wait is told as."""

import pytest

from moorage.engine.preview import explain_at, try_job
from moorage.model.text.durations import describe_duration
from moorage.model.text.sentences import narrate
from tests.engine.support.builders import config, gang, job, limit, machine, node, nodes, queue, tasks
from tests.engine.support.harness import World

OLD = job("old", cpu=3)
J = job("j", cpu=2)
OWNER = {"a": queue(), "b": queue(guaranteed=2)}
J_IN_B = job("j", at=1, queue="b", cpu=2)

# name: (queues, what happens on one node of four cores, the start of what job j is told at 100 s)
CAUSES = {
    "a queue's quota": (
        {"a": queue(max=4)},
        [OLD, J],
        "Its quota is used up: queue root.a may use 4 CPUs, of which 3 is taken, and it asks for 2.",
    ),
    "a quota that is too small": (
        {"a": queue(max=1)},
        [J],
        "It can never start under this quota: queue root.a may use 1 CPU, and it asks for 2.",
    ),
    "a user's limit": (
        {"a": queue(limits=[limit(user="*", max=4)])},
        [OLD, J],
        "Its quota is used up: user nobody in queue root.a may use 4 CPUs",
    ),
    "a group's cap on jobs": (
        {"a": queue(limits=[limit(group="nobody", jobs=1)])},
        [OLD, J],
        "Too many jobs: group nobody in queue root.a may run 1 job at once, and has 1.",
    ),
    "no room": ({}, [OLD, J], "No node has room: it needs 2 CPUs, and 1 CPU is free. It has a reservation on n1."),
    "too large, whatever runs": (
        {},
        [OLD, job("j", cpu=5)],
        "It can never start on the present nodes: it needs 5 CPUs, and the node has 4.",
    ),
    "too large, behind a quota that will clear": (
        {"a": queue(max=6)},
        [OLD, job("j", cpu=5)],
        "It can never start on the present nodes: it needs 5 CPUs",
    ),
    "a selector": (
        {},
        [job("j", selector={"os": ["x"]})],
        "It can never start on the present nodes: 1 node ruled out by selector os.",
    ),
    "a cordon, which passes": ({}, [node("n1", schedulable=False), J], "No node has room: 1 node ruled out by"),
    "devices apart": (
        {},
        [
            machine("n1", gpus=4, cpu=4, topology_policy="single-numa-node"),
            job("old", *(tasks(gpu=1, node="n1", devices=(device,)) for device in ("gpu0", "gpu2"))),
            job("j", gpu=2),
        ],
        "No node has room: 2 GPUs are free, but only 1 on one",
    ),
    "a gang": (
        {},
        [OLD, gang("j", count=3)],
        "Its gang starts only whole: 1 of its 3 members would fit now. For the next, it needs 1 CPU, and 0 CPUs are",
    ),
    "a reservation": (
        {},
        [job("old", cpu=2, time_limit=500), job("large", cpu=4), job("j", at=70)],
        "There is room on n1, but it is reserved for job large, which should start at 500 s.",
    ),
    "victims": (OWNER, [OLD, J_IN_B], "Room is promised to it on n1; it waits for 1 evicted task to stop."),
}


@pytest.mark.parametrize(("queues", "events", "told"), CAUSES.values(), ids=CAUSES)
def test_causes(queues, events, told):
    assert World(config(**queues), nodes(4), events, shutdown=1000).until(100).why("j")[: len(told)] == told


# name: (queues, the job that waits behind three of four cores, why preemption does not help it at 100 s)
NO_PREEMPTION = {
    "switched off": (OWNER | {"preempt": False}, J_IN_B, "it is switched off"),
    "declined": (OWNER, job("j", at=1, queue="b", cpu=2, may_preempt=False), "the task may not preempt"),
    "no guarantee": (OWNER, J, "its queue has no guarantee of what it asks for"),
    "too small": (OWNER, job("j", at=1, queue="b", cpu=3), "it asks for more than is left of the guarantee of"),
    "no victims, even after the delay": (
        OWNER | {"a": queue(preemption="disabled")},
        job("j", at=90, queue="b", cpu=2),
        "no tasks that it may evict",
    ),
    "a limit": ({"a": queue(jobs=1)}, J, "evicting others would not lift that limit"),
    "protected": (
        OWNER | {"a": queue(guaranteed=3)},
        J_IN_B,
        "the tasks that would make room are protected by the guarantee of queue root.a",
    ),
}


@pytest.mark.parametrize(("queues", "waiting", "told"), NO_PREEMPTION.values(), ids=NO_PREEMPTION)
def test_why_preemption_does_not_help(queues, waiting, told):
    assert f"Preemption does not help: {told}" in World(config(**queues), nodes(4), OLD, waiting).until(100).why("j")


def test_it_is_told_when_it_may_preempt():
    world = World(config(**OWNER), nodes(4), OLD, job("j", at=90, queue="b", cpu=2))
    assert "It only waits out its queue's preemption.delay, and may preempt from 120 s." in world.until(100).why("j")


def test_a_guarantee_of_cores_wins_no_gpu():
    events = [machine("n1", gpus=4, cpu=8), job("old", cpu=1, gpu=4), job("j", at=90, queue="b", cpu=1, gpu=1)]
    told = World(config(**OWNER), events).until(100).why("j")
    assert "the guarantee of queue root.b does not cover what is short" in told


def test_an_empty_cluster_is_not_called_hopeless():
    assert World(config(), J).why("j").startswith("No node has room: there are no nodes.")


def test_extras_wait_for_their_gang():
    waits = World(config(), nodes(4), OLD, gang("j", count=3, min=2)).engine.explain("j").waits
    assert {wait.tasks: type(wait.cause).__name__ for wait in waits} == {
        ("j-0", "j-1"): "GangIncomplete",
        ("j-2",): "AwaitingGang",
    }


def test_before_its_turn_nothing_is_in_its_way():
    world = World(config(), nodes(4))
    world.deliver(J)
    assert world.why("j") == "Nothing is in its way; it is about to start."


def test_each_pending_job_has_a_position_and_an_expected_start_that_comes_true():
    names = ["first", "second", "third"]
    world = World(config(), nodes(4), [job(name, cpu=3, time_limit=100) for name in ("old", *names)])
    told = [world.engine.explain(name) for name in names]
    assert [(each.place_in_line, each.jobs_in_line) for each in told] == [(1, 3), (2, 3), (3, 3)]
    assert [each.waits[0].expected_start for each in told] == [world.until().starts()[name] for name in names]


def test_the_whole_story_of_a_victim():
    world = World(config(**OWNER), nodes(4), job("old", count=4, time_limit=9000), J_IN_B).until(3931)
    assert narrate(world.engine.explain("old"), "{:g} s".format) == [
        "Job old in queue root.a has 2 tasks running and 2 waiting. It is number 1 of 1 in line there.",
        "2 tasks waiting for 1 h 5 min. No node has room: it needs 1 CPU, and 0 CPUs are free. It has a reservation on"
        " n1. Preemption does not help: its queue has no guarantee of what it asks for. By the time limits, it should"
        " start by 9000 s.",
        "31 s: Task old-3 was evicted from n1 for job j, to restore the guarantee of queue root.b (vcore).",
        "31 s: Task old-2 was evicted from n1 for job j, to restore the guarantee of queue root.b (vcore).",
    ]


@pytest.mark.parametrize(("seconds", "told"), [(0, "0 s"), (59.6, "1 min"), (3605, "1 h"), (90_061, "1 d 1 h")])
def test_spans(seconds, told):
    assert describe_duration(seconds) == told


def test_the_expected_start_counts_other_queues_and_agrees_with_a_dry_run():
    teams = config(a=queue(), b=queue())
    waiting = job("first", count=3, time_limit=20), job("others", queue="b", count=3, time_limit=20, priority=1)
    mine = job("mine", time_limit=20)
    dry_run = try_job(World(teams, nodes(1), *waiting).engine, mine, now=0, until=1000)
    world = World(teams, nodes(1), *waiting, mine)
    assert world.wait("mine").expected_start == dry_run.start.at == world.until().starts()["mine"] == 120


def test_no_time_is_shown_that_has_passed():
    world = World(config(), nodes(4), job("old", cpu=2, time_limit=500), job("large", cpu=4), job("late", at=100))
    assert world.wait("late").cause.start == world.wait("large").expected_start == 500
    (wait,) = explain_at(world.engine, "late", now=600, look_ahead=True).waits
    assert (wait.cause.start, wait.expected_start) == (None, None)
