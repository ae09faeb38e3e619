import random

import pytest

from moorage.engine.victims import node_prices
from moorage.model.decisions import Nominate, Preempt
from tests.engine.support.builders import (
    cancel,
    config,
    finish,
    gang,
    job,
    limit,
    machine,
    node,
    nodes,
    queue,
    tasks,
    update,
)
from tests.engine.support.harness import World
from tests.engine.support.preemption_oracle import PreemptionOracle

OWNER = {"a": queue(), "b": queue(guaranteed=4)}
PREEMPTOR = job("new", at=10, queue="b", cpu=2)
FOUR = [job("old", count=4)]


def each(*traits):
    """Jobs v0, v1 and so on, started a second apart, of two cores unless they say otherwise."""
    return [job(f"v{at}", at=at, **{"cpu": 2} | fields) for at, fields in enumerate(traits)]


# name: (queues, jobs on one node of four cores, the victims)
GUARANTEES = {
    "the newest go, and no more than needed": (OWNER, [*FOUR, PREEMPTOR], "old-3 old-2"),
    "free room counts first": (OWNER, [job("old", count=3), PREEMPTOR], "old-2"),
    "a needless small one is put back": (OWNER, [*each({"cpu": 3}, {"cpu": 1}), PREEMPTOR], "v0-0"),
    "the lowest priority first": (OWNER, [*each({"priority": -1}, {}), PREEMPTOR], "v0-0"),
    "never a higher one": (OWNER, [job("old", count=4, priority=1), PREEMPTOR], ""),
    "unless an offset makes up for it": (
        OWNER | {"b": queue(guaranteed=4, offset=1)},
        [job("old", cpu=4, priority=1), PREEMPTOR],
        "old-0",
    ),
    "a driver after others": (OWNER, [*each({}, {"originator": True}), PREEMPTOR], "v0-0"),
    "who opted out after a driver": (OWNER, [*each({"originator": True}, {"preemptible": False}), PREEMPTOR], "v0-0"),
    "never a tied task": (OWNER, [job("old", cpu=4, required_node="n1"), PREEMPTOR], ""),
    "a gang goes whole": (OWNER, [gang("old", count=4), PREEMPTOR], "old-0 old-1 old-2 old-3"),
    "but its extras go first": (OWNER, [gang("old", count=4, min=2), PREEMPTOR], "old-3 old-2"),
    "not below the victim's guarantee": (OWNER | {"a": queue(guaranteed=3)}, [*FOUR, PREEMPTOR], ""),
    "nor below its parent's": (
        {"p": queue(guaranteed=3, x=queue()), "b": queue(guaranteed=4)},
        [job("old", count=4, queue="p.x"), PREEMPTOR],
        "",
    ),
    "not beyond the preemptor's": (OWNER | {"b": queue(guaranteed=1)}, [*FOUR, PREEMPTOR], ""),
    "nor its user's limit": (
        OWNER | {"b": queue(guaranteed=4, limits=[limit(user="*", max=1)])},
        [*FOUR, PREEMPTOR],
        "",
    ),
    "not from a disabled queue": (OWNER | {"a": queue(preemption="disabled")}, [*FOUR, PREEMPTOR], ""),
    "not out of a fence": (OWNER | {"b": queue(guaranteed=4, preemption="fence")}, [*FOUR, PREEMPTOR], ""),
    "but into one": (OWNER | {"a": queue(preemption="fence")}, [*FOUR, PREEMPTOR], "old-3 old-2"),
    "not when switched off": (OWNER | {"preempt": False}, [*FOUR, PREEMPTOR], ""),
    "a parent's maximum is made room in": (
        {"p": queue(max=2, x=queue(), y=queue(guaranteed=1))},
        [job("old", count=2, queue="p.x"), job("new", at=10, queue="p.y")],
        "old-1",
    ),
    "a tied task needs no guarantee": (
        {"a": queue(guaranteed=4, preemption="disabled"), "b": queue(), "preempt": False},
        [*FOUR, job("new", at=10, queue="b", required_node="n1")],
        "old-3",
    ),
    "but its quota": ({"a": queue(max=4)}, [*FOUR, job("new", at=10, required_node="n1")], ""),
}


@pytest.mark.parametrize(("queues", "jobs", "victims"), GUARANTEES.values(), ids=GUARANTEES)
def test_victims_for_a_preemptor(queues, jobs, victims):
    world = PreemptionOracle(config(**queues), nodes(4), jobs, shutdown=5).until()
    assert world.victims() == victims.split()
    assert ("new" in world.running()) == bool(victims)


def test_an_eviction_says_for_whom_and_why():
    world = PreemptionOracle(config(**OWNER), nodes(2), job("old", cpu=2), PREEMPTOR).until()
    assert world.decided(Preempt) == [Preempt(40, "old", "old-0", "n1", "guarantee", "new", "root.b", ("vcore",))]


def test_a_parent_at_its_guarantee_still_loses_a_task_that_holds_none_of_it():
    queues = {"p": queue(guaranteed=4, x=queue()), "b": queue(guaranteed={"mem": 4})}
    running = job("cores", queue="p.x", cpu=4), job("memory", queue="p.x", mem=4)
    world = PreemptionOracle(config(**queues), node("n1", cpu=4, mem=4), *running, job("new", at=10, queue="b", mem=4))
    assert world.until().victims() == ["memory-0"]


@pytest.mark.parametrize("running", [0, 1])
def test_a_preemptor_that_needs_only_held_room_starts_without_a_nomination(running):
    holder = gang("old", tasks(cpu=2, role="worker", hold=True), tasks(running))
    world = World(config(**OWNER), nodes(2, 1), holder, PREEMPTOR, shutdown=5).until(100)
    assert (world.starts()["new"], world.decided(Nominate)) == (40, [])


def test_only_a_victim_that_aligns_the_devices_goes():
    running = [job(f"v{index}", gpu=1, node="n1", devices=(f"gpu{index}",), priority=-index) for index in (0, 2)]
    cluster = machine("n1", gpus=4, cpu=4, topology_policy="single-numa-node")
    world = PreemptionOracle(
        config(a=queue(), b=queue(guaranteed={"gpu": 2})), cluster, running, job("new", queue="b", gpu=2)
    )
    assert (world.until().victims(), world.runs["new-0"].devices) == (["v2-0"], ("gpu2", "gpu3"))


@pytest.mark.parametrize("shutdown", [30, 500])
def test_the_free_part_of_nominated_capacity_is_kept_too(shutdown):
    jobs = job("old", cpu=2), job("new", queue="b", cpu=4, at=1), job("thief", at=40, cpu=2, priority=9)
    world = PreemptionOracle(config(**OWNER), nodes(4), *jobs, shutdown=shutdown).until()
    assert (world.victims(), world.starts()) == (["old-0"], {"old": 0, "new": 31 + shutdown})
    assert [each.node for each in world.decided(Nominate)] == ["n1"]


def test_a_later_preemptor_does_not_start_in_the_room_of_an_earlier_one():
    preemptors = job("first", at=1, queue="b", cpu=4), job("second", at=32, queue="b", cpu=2)
    world = PreemptionOracle(
        config(a=queue(), b=queue(guaranteed=6)), nodes(6), job("old", count=2, cpu=2), *preemptors, shutdown=60
    )
    assert world.until().starts() == {"old": 0, "first": 91, "second": 122}


@pytest.mark.parametrize("submit", [job, gang])
def test_a_preemptor_whose_victim_hangs_takes_room_that_opens_elsewhere(submit):
    jobs = job("old", cpu=2), submit("new", at=10, queue="b", cpu=2)
    world = PreemptionOracle(config(**OWNER), nodes(2), *jobs, node("n2", at=200, cpu=2), shutdown=10_000).until(1000)
    assert (world.starts()["new"], world.where("new"), world.victims()) == (200, ["n2"], ["old-0"])


def test_a_task_that_is_shutting_down_no_longer_uses_up_its_guarantee():
    jobs = job("own", queue="b", cpu=4, node="n1"), job("old", cpu=2), job("new", queue="b", cpu=2)
    tied = job("tied", at=100, cpu=4, required_node="n1")
    world = PreemptionOracle(config(**OWNER), nodes(4, 2), *jobs, tied, shutdown=500)
    assert [(each.at, each.job) for each in world.decided(Preempt)] == [(100, "own"), (100, "old")]


def test_a_nomination_ends_with_its_preemptor():
    world = PreemptionOracle(
        config(**OWNER), nodes(2), job("old", cpu=2), PREEMPTOR, cancel("new", at=45), shutdown=30
    ).until()
    assert (world.running(), [each.node for each in world.decided(Nominate)]) == ({"old": 1}, ["n1", None])


HOUR = 3600

# name: (a task that started first, and one that started at the given time, which of them a cut takes)
CUTS = {
    "the newest among equals": ({}, {}, 1, "second"),
    "that most of whose types are over": ({}, {"mem": 1}, 1, "first"),
    "before the lowest priority": ({"priority": 5}, {"mem": 1}, 1, "first"),
    "then the lowest priority": ({"priority": -1}, {}, 2 * HOUR, "first"),
    "then the fewest whole hours run": ({"cpu": 1}, {}, 2 * HOUR, "second"),
    "then the smallest share of the maximum": ({"cpu": 1}, {}, 60, "first"),
    "in the exceeded types alone": ({"cpu": 1, "mem": 9}, {"mem": 1}, 60, "first"),
    "a driver after all others": ({"mem": 1, "priority": 5}, {"originator": True}, 1, "first"),
    "who opted out after that": ({"originator": True}, {"preemptible": False}, 1, "first"),
}


@pytest.mark.parametrize(("first", "second", "at", "victim"), CUTS.values(), ids=CUTS)
def test_victims_of_a_quota_cut_are_chosen_for_what_is_over(first, second, at, victim):
    """YUNIKORN-3233."""
    jobs = job("first", **{"cpu": 2} | first), job("second", at=at, **{"cpu": 2} | second)
    cut = config(at=at + 10, a=queue(max={"cpu": 2, "mem": 16}, grace="20s"))
    world = PreemptionOracle(config(), node("n1", cpu=8, mem=16), *jobs, cut).until()
    assert [(each.at, each.job) for each in world.decided(Preempt)] == [(at + 30, victim)]


def cut_to(cores, at):
    return config(at=at, a=queue(max=cores, grace="100s"))


# name: (what happens to a queue that runs four cores, when tasks are evicted)
GRACES = {
    "no grace, no eviction": ([config(at=10, a=queue(max=2))], []),
    "a further cut keeps the deadline": ([cut_to(3, 10), cut_to(2, 50)], [110, 110]),
    "fitting again clears it": ([cut_to(3, 10), finish("old", 1, at=50), cut_to(2, 60)], [160]),
    "a reported task starts it too": ([cut_to(4, 10), job("found", at=20, node="n1")], [120]),
}


@pytest.mark.parametrize(("events", "times"), GRACES.values(), ids=GRACES)
def test_grace(events, times):
    assert [each.at for each in PreemptionOracle(config(), nodes(8), FOUR, events).until().decided(Preempt)] == times


def test_a_parent_sheds_in_proportion_to_use_above_guarantees():
    children = {"x": queue(guaranteed=2), "y": queue(), "z": queue(guaranteed=2)}
    jobs = [job(name, tasks(count), queue=f"p.{name}") for name, count in (("x", 4), ("y", 4), ("z", 2))]
    world = PreemptionOracle(
        config(p=queue(**children)), nodes(16), jobs, config(at=1, p=queue(max=7, grace="1s", **children))
    )
    assert world.until().running() == {"x": 3, "y": 2, "z": 2}


def test_a_task_that_changes_at_once_does_not_keep_the_others_of_its_group_from_claiming():
    preemptor = job("new", at=10, queue="b", count=3)
    world = PreemptionOracle(config(**OWNER), nodes(4), *FOUR, preemptor, update("new-0", at=10, cpu=2)).until(100)
    assert world.running() == {"new": 3}


def contest(seed):
    """Two owners keep claiming room on twelve nodes, from work with and without guarantees of its own."""
    generator = random.Random(seed)
    owners = {name: queue(guaranteed=24, delay="1s") for name in "bc"}
    events = [config(a=queue(), d=queue(guaranteed=generator.choice([4, 12])), **owners), nodes(*[8] * 12)]
    for number in range(70):
        kind = {"queue": generator.choice("aaaaaaad"), "priority": generator.choice([0, 0, 0, 0, 0, 1])}
        events.append(job(f"old{number}", cpu=generator.choice([1, 1, 2, 4]), gang=number % 30 == 0, **kind))
    for at in range(1, 60):
        kind = {"queue": generator.choice("bc"), "priority": generator.choice([0, 1])}
        events.append(job(f"new{at}", at=at, cpu=generator.choice([3, 4]), duration=generator.randint(1, 6), **kind))
    return events


def test_remembering_what_a_node_has_cost_changes_no_decision(monkeypatch):
    def logs():
        return [World(*contest(seed), shutdown=seed % 3, checked=False).until(100).log for seed in range(12)]

    remembering = logs()
    monkeypatch.setattr(node_prices, "MAX_REMEMBERED", 0)
    assert logs() == remembering
