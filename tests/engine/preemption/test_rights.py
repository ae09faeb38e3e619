"""What guarantees of devices and priorities allow, and preemptors whose victims do not stop."""

import re

import pytest

from moorage.model.constraints import Constraints, Identity, Peers, Requirement, Spread
from moorage.model.decisions import Nominate, Preempt
from moorage.model.events import Configure
from tests.engine.support.builders import config, finish, gang, job, machine, node, nodes, queue, tasks
from tests.engine.support.harness import World
from tests.engine.support.preemption_oracle import PreemptionOracle
from tests.support import PROJECT

GPU_BOX = node("n1", cpu=16, gpu=8)
TEAMS = {"a": queue(guaranteed={"gpu": 4}), "b": queue(guaranteed={"gpu": 4})}
WITH_CORES = {name: queue(guaranteed={"gpu": 4, "cpu": 2}) for name in "ab"}


def new(**fields):
    return job("new", at=10, **{"queue": "b"} | fields)


# name: (queues, jobs on a node of 16 cores and 8 GPUs, how many tasks are evicted)
DEVICES = {
    "a GPU claims its share of the cores": (TEAMS, [job("old", count=16), new(gpu=2, cpu=4)], 4),
    "but no more": (TEAMS, [job("old", count=16), new(gpu=2, cpu=5)], 0),
    "unless GPUs are short too": (TEAMS, [job("old", count=8, gpu=1, cpu=2), new(gpu=1, cpu=6)], 3),
    "a gang's share is that of its total": (
        TEAMS,
        [job("old", count=16), gang("new", tasks(2, gpu=1, cpu=1), tasks(cpu=2), queue="b", at=10)],
        4,
    ),
    "borrowed cores do not void the claim": (WITH_CORES, [job("old", count=8, gpu=1), new(gpu=4, cpu=8)], 4),
    "a job within its guaranteed GPUs keeps their share of cores": (
        WITH_CORES,
        [job("old", count=4, gpu=1, cpu=2), job("own", queue="b", cpu=8), new(gpu=1, cpu=2)],
        0,
    ),
    "but not more than their share": (WITH_CORES, [job("old", count=2, gpu=1, cpu=8), new(gpu=1, cpu=2)], 1),
    "one large job does not keep what it borrowed": (TEAMS, [job("old", gpu=8), new(gpu=1)], 1),
    "it is the last resort": (TEAMS, [job("old", gpu=6, priority=-1), job("small", count=2, gpu=1), new(gpu=2)], 2),
    "and none if more is guaranteed than there is": (
        TEAMS | {"c": queue(guaranteed={"gpu": 1})},
        [job("old", gpu=8), new(gpu=1)],
        0,
    ),
}


@pytest.mark.parametrize(("queues", "jobs", "evicted"), DEVICES.values(), ids=DEVICES)
def test_a_guarantee_of_devices(queues, jobs, evicted):
    world = PreemptionOracle(config(**queues), GPU_BOX, jobs, shutdown=5).until()
    assert (len(world.victims()), "new" in world.running()) == (evicted, evicted > 0)


@pytest.mark.parametrize("borrowed", [{"gpu": 8, "cpu": 8}, {"count": 8, "gpu": 1, "cpu": 4}, {"count": 32, "cpu": 1}])
@pytest.mark.parametrize(("owner", "gpus"), [("team-a", 6), ("team-b", 2)])
def test_each_team_of_the_manual_gets_its_gpus_after_ten_minutes(owner, gpus, borrowed):
    manual = (PROJECT / "docs/host-server.md").read_text()
    queues = Configure(at=0, yaml=re.search(r"## Teams.*?```yaml\n(.*?)```", manual, re.DOTALL)[1])
    other = "team-b" if owner == "team-a" else "team-a"
    jobs = job("old", groups=(other,), **borrowed), job("new", at=10, groups=(owner,), gpu=gpus, cpu=gpus)
    assert World(queues, machine("n1", gpus=8, cpu=32), *jobs).until().starts()["new"] == 610


URGENT = {"a": queue(evict_lower="enabled")}
SIBLINGS = {"x": queue(), "y": queue()}
LOW = job("old", count=4)

# name: (queues, jobs on a node of four cores, when and how many tasks are evicted)
PRIORITIES = {
    "off by default": ({}, [LOW, new(queue="a", priority=1)], []),
    "after the delay": (URGENT, [LOW, new(queue="a", priority=1, cpu=2)], [40, 40]),
    "never an equal": (URGENT, [LOW, new(queue="a")], []),
    "not with the partition's switch off": (URGENT | {"preempt": False}, [LOW, new(queue="a", priority=1)], []),
    "not outside the queue that allows it": (
        URGENT | {"b": queue()},
        [job("old", queue="b", cpu=4), new(queue="a", priority=1)],
        [],
    ),
    "among the children of that queue": (
        {"p": queue(evict_lower="enabled", **SIBLINGS)},
        [job("old", queue="p.x", count=4), new(queue="p.y", priority=1)],
        [40],
    ),
    "not below a sibling's guarantee": (
        {"p": queue(evict_lower="enabled", x=queue(guaranteed=3), y=queue())},
        [job("old", queue="p.x", count=4), new(queue="p.y", priority=1, cpu=2)],
        [],
    ),
    "after offsets": (
        {"p": queue(evict_lower="enabled", x=queue(offset=1), y=queue())},
        [job("old", queue="p.x", count=4), new(queue="p.y", priority=1)],
        [],
    ),
    "a critical task at once, through fences": (
        {"a": queue(preemption="disabled"), "b": queue(preemption="fence")},
        [LOW, new(priority=1, critical=True)],
        [10],
    ),
    "an elastic task never evicts its own gang": (
        URGENT,
        [gang("own", tasks(cpu=4), tasks(priority=1), min=1)],
        [],
    ),
}


@pytest.mark.parametrize(("queues", "jobs", "times"), PRIORITIES.values(), ids=PRIORITIES)
def test_preemption_by_priority(queues, jobs, times):
    world = PreemptionOracle(config(**queues), nodes(4), jobs, shutdown=5).until()
    assert [(each.at, each.cause) for each in world.decided(Preempt)] == [(at, "priority") for at in times]
    assert ("new" in world.running()) == bool(times)


def test_a_queue_takes_back_what_it_has_lent_before_it_evicts_its_own():
    queues = config(a=queue(), b=queue(guaranteed=4, evict_lower="enabled"))
    jobs = job("lent", cpu=2), job("own", queue="b", cpu=2, priority=-5), new(cpu=2, priority=1)
    assert PreemptionOracle(queues, nodes(4), *jobs).until().victims() == ["lent-0"]


def test_the_right_to_evict_lower_priorities_does_not_let_small_jobs_starve_a_large_one():
    small = [job(f"small{at}", at=at, count=2, duration=200) for at in range(100, 2000, 50)]
    first = job("first", tasks(2, duration=150), tasks(2, duration=300))
    world = World(config(**URGENT), nodes(4), first, job("large", at=1, cpu=4, duration=10), small).until()
    assert (world.starts()["large"], world.victims()) == (300, [])


OWNER = {"a": queue(), "b": queue(guaranteed=4)}


def test_a_nominated_gang_starts_in_the_order_that_its_spread_needs():
    web = Identity(labels={"app": "web"})
    spread = Constraints(web, spread=(Spread(Peers((Requirement("app", values=frozenset({"web"})),), "rack")),))
    racks = node("n1", cpu=3, labels={"rack": "r"}), node("n2", cpu=0, labels={"rack": "s"})
    members = tasks(cpu=1, constraints=Constraints(web)), tasks(cpu=2, constraints=spread)
    world = World(config(**OWNER), *racks, job("old", cpu=3), gang("new", *members, queue="b"), shutdown=5).until(100)
    assert (world.victims(), world.running()) == (["old-0"], {"new": 2})


@pytest.mark.parametrize(("grace", "second_eviction"), [(30, 700), (3600, 4240)])
def test_a_victim_that_is_long_past_its_grace_is_given_up_on(grace, second_eviction):
    jobs = job("old", count=2, cpu=2, grace_period=grace), new(cpu=2)
    world = World(config(**OWNER), nodes(2, 2), *jobs, shutdown=100_000).until(5000)
    assert [each.at for each in world.decided(Preempt)][:2] == [40, second_eviction]


def test_a_gang_that_waits_for_a_victim_takes_a_freed_node_ahead_of_the_line():
    queues = config(a=queue(), b=queue(guaranteed=4))
    running = job("old", count=2, cpu=2), job("kept", cpu=2, priority=5)
    waiting = gang("new", at=10, queue="b", count=2, cpu=2), job("next", at=20, cpu=2, priority=9)
    world = World(queues, nodes(2, 2, 2), *running, *waiting, shutdown=100_000)
    assert world.apply(finish("old", 1, at=45), finish("kept", at=50)).starts()["new"] == 50


def test_a_priority_that_outranks_nothing_gives_no_claim_to_room_that_victims_are_leaving():
    events = config(a=queue(evict_lower="enabled", delay="1s")), node("n", cpu=4), job("old", cpu=4)
    world = World(*events, job("urgent", at=1, cpu=1, priority=5), job("plain", at=1, cpu=1), shutdown=10).until()
    assert [each.job for each in world.decided(Nominate)] == ["urgent"]
    assert world.starts()["plain"] == 12
