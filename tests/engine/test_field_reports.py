"""Small scenarios for bugs that are known from other schedulers in production."""

from collections import Counter

import pytest

from moorage.engine.engine import Engine
from moorage.model.decisions import Hold, Notice, Place, Preempt, Reject
from moorage.model.reasons import NoRoom, OverQuota
from tests.engine.support import audit
from tests.engine.support.builders import (
    config,
    end,
    finish,
    gang,
    job,
    limit,
    node,
    nodes,
    queue,
    remove,
    resources,
    tasks,
)
from tests.engine.support.harness import World

GPU_OWNER = config(a=queue(), b=queue(guaranteed={"gpu": 4})), node("n1", gpu=4)


def test_victims_that_are_shutting_down_are_evicted_once_each_for_a_different_task():
    preemptors = [job("first", at=1, queue="b", gpu=2), job("second", at=6, queue="b", gpu=2)]
    world = World(*GPU_OWNER, job("old", count=2, gpu=2), preemptors, shutdown=30).until()
    assert [(each.task, each.for_job) for each in world.decided(Preempt)] == [("old-1", "first"), ("old-0", "second")]
    assert world.starts() == {"old": 0, "first": 61, "second": 66}


def test_one_eviction_serves_a_whole_gang():
    world = World(*GPU_OWNER, job("old", gpu=4), gang("pair", at=1, queue="b", count=2, gpu=2), shutdown=30).until()
    assert world.victims() == ["old-0"]
    assert [place.at for place in world.decided(Place) if place.job == "pair"] == [61, 61]


def test_drivers_do_not_fill_the_cluster():
    apps = [f"app{number}" for number in range(20)]
    declared = tasks(1, originator=True), tasks(2, hold=True, role="executor")
    world, finished = World(config(), nodes(12), [gang(app, *declared) for app in apps]), []
    while drivers := list(world.running()):
        assert len(drivers) == 4
        assert world.apply([job(app, count=2, role="executor") for app in drivers]).running().total() == 12
        world.until(world.now + 100).apply([finish(app) for app in drivers])
        finished += drivers
    assert finished == apps


@pytest.mark.parametrize(("maximum", "used", "said"), [("32Gi", "14Gi", "have grown"), ("12Gi", "7Gi", "are released")])
def test_a_task_larger_than_its_hold(maximum, used, said):
    declared = gang("j", count=2, mem="5Gi", hold=True, role="executor")
    world = World(config(a=queue(max={"mem": maximum})), node("n1", mem="32Gi"), declared)
    world.apply(job("j", mem="7Gi", role="executor"))
    assert (world.running(), world.used("root.a")) == ({"j": 1}, resources(mem=used))
    (notice,) = world.decided(Notice)
    assert all(words in notice.message for words in ("7Gi", "5Gi", said))


@pytest.mark.parametrize("recreated", [False, True], ids=["lost", "recreated"])
@pytest.mark.parametrize(("back_at", "victims"), [(300, []), (2000, ["pair-0"])], ids=["in time", "too late"])
def test_a_gang_is_whole_again_after_maintenance(recreated, back_at, victims):
    world = World(config(), node("n1", gpu=8), node("n2", gpu=8), gang("pair", count=2, gpu=8, role="worker"))
    if recreated:
        world.apply(node("n2", at=10, schedulable=False), end("pair-1", vacate=True), job("pair", gpu=8, role="worker"))
    else:
        world.apply(remove("n2", at=10))
    world.apply(job("long", at=20, gpu=1), node("n2", at=back_at, gpu=8, schedulable=True))
    assert world.victims() == victims
    assert world.running() == ({"long": 1} if victims else {"pair": 2})


@pytest.mark.parametrize("placed_first", [False, True])
def test_a_task_that_ends_as_it_is_placed_leaves_nothing_behind(placed_first):
    world = World(config(a=queue(max=4, limits=[limit(user="*", max=4)])), nodes(4), checked=False)
    for number in range(1000):
        world.deliver(job(f"j{number}", cpu=4))
        if placed_first:
            world.settle()
        world.apply(end(f"j{number}-0"))
    assert len(world.decided(Place)) == 1000 * placed_first
    audit.emptiness(world)
    assert world.apply(job("next", cpu=4)).running() == {"next": 1}


@pytest.mark.parametrize(
    ("in_the_gap", "running"), [(False, {"restarted": 3}), (True, {"restarted": 1, "other": 1})], ids=["first", "late"]
)
def test_a_restarted_job_is_charged_in_full(in_the_gap, running):
    world = World(config(a=queue(max=48)), nodes(128), job("restarted", count=3, cpu=16), finish("restarted", 2, at=1))
    world.apply([job("other", cpu=32)] * in_the_gap).apply(finish("restarted", at=2), job("restarted", count=3, cpu=16))
    world.apply([job("other", cpu=32)] * (not in_the_gap))
    assert (world.running(), world.used("root.a")) == (running, resources(cpu=48))


def test_only_what_the_quota_admits_asks_for_nodes():
    world = World(
        config(p=queue(max=8, x=queue(), y=queue(), z=queue())), [job(q, queue=f"p.{q}", count=8) for q in "xyz"]
    )
    told = Counter((type(wait.cause), wait.needs_nodes) for wait in world.engine.survey() for _ in wait.tasks)
    assert told == {(NoRoom, True): 8, (OverQuota, False): 16}


def test_a_restart_keeps_the_deadline_of_a_quota_cut_and_the_tasks_of_a_deleted_queue():
    before = config(a=queue(max={"gpu": 8}, grace="60m"), b=queue())
    after = config(at=1, a=queue(max={"gpu": 4}, grace="60m"))
    old = World(before, node("n1", gpu=10), job("a", count=8, gpu=1), job("b", queue="b", count=2, gpu=1), after)
    old.until(3000)

    found = [job(run.job, queue=run.job, gpu=1, name=run.task, node="n1", since=0) for run in old.runs.values()]
    new = World(node("n1", at=3000, gpu=10), found, old.engine.memory(), engine=Engine(old.engine.policy))
    assert (new.used("root"), new.victims()) == (resources(gpu=10), [])
    assert [eviction.at for eviction in new.until().decided(Preempt)] == [3601] * 4


def test_a_huge_quota_is_no_obstacle():
    assert World(config(a=queue(max="1P")), nodes(8), job("j", cpu=3)).running() == {"j": 1}
    assert "too large" in World(config(a=queue(max="1E"))).log[0].reason


@pytest.mark.parametrize("declared", [{}, {"hold": True, "role": "worker"}], ids=["tasks", "holds"])
def test_a_huge_gang_is_refused_and_harms_no_neighbour(declared):
    huge = gang("huge", count=16, mem="1Ei", **declared)
    world = World(config(), node("n1", cpu=8, mem="2Gi"), huge, job("normal", cpu=0.5, mem="1.5Gi"))
    assert [reject.job for reject in world.decided(Reject)] == ["huge"]
    assert (world.used("root"), world.decided(Hold)) == (resources(cpu=0.5, mem="1.5Gi"), [])


def test_free_gpus_on_no_single_node_are_explained():
    sizes = {"n1": (4, 2, 1), "n2": (4, 2), "n3": (4, 2, 1)}
    running = [job(f"on-{id}", *(tasks(gpu=gpus, node=id) for gpus in each)) for id, each in sizes.items()]
    world = World(config(), [node(id, gpu=8) for id in sizes], running, job("j", gpu=4))
    assert "4 GPUs are free, but at most 2 on one node" in world.why("j")
