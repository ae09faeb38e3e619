import pytest

from tests.engine.support.builders import config, finish, job, node, nodes, queue, tasks
from tests.engine.support.harness import World

TIMED, UNTIMED = job("old", cpu=2, time_limit=1000), job("old", cpu=2, duration=1000)

# name: (what runs on four cores, the cores of a task that then waits, a later one, when that one starts)
BACKFILLS = {
    "it ends by the known start": (TIMED, 4, job("late", at=100, time_limit=900), 100),
    "it would end too late": (TIMED, 4, job("late", at=100, time_limit=901), 1010),
    "it has no limit": (TIMED, 4, job("late", at=100), 1010),
    "it takes what the holder will not need": (TIMED, 3, job("late", at=100), 100),
    "but no more": (TIMED, 3, job("late", at=100, cpu=2), 1010),
    "no limit is short enough for an unknown start": (UNTIMED, 4, job("late", at=100, time_limit=1), 1010),
    "nothing is reserved in the first minute": (UNTIMED, 4, job("late", at=59, duration=1), 59),
    "a reservation binds nobody ahead": (UNTIMED, 4, job("late", at=100, priority=1, duration=1), 100),
}


@pytest.mark.parametrize(("running", "cores", "late", "start"), BACKFILLS.values(), ids=BACKFILLS)
def test_backfill(running, cores, late, start):
    world = World(config(), nodes(4), running, job("large", cpu=cores, duration=10), late).until()
    assert world.starts() == {"old": 0, "large": 1000, "late": start}


def test_the_node_with_the_earliest_start_is_reserved():
    running = [job(f"on{n}", cpu=2, node=f"n{n}", time_limit=limit) for n, limit in ((1, 900), (2, 500), (3, None))]
    world = World(config(), nodes(4, 4, 4), running, job("large", cpu=4), job("late", at=100, count=3, cpu=2))
    assert (world.where("late"), world.until().starts()["large"]) == (["n1", "n3"], 500)


def test_a_reservation_keeps_its_node_when_its_start_becomes_unknown():
    running = job("on1", cpu=4, node="n1"), job("on2", tasks(time_limit=500, node="n2"), tasks(node="n2"))
    world = World(config(), nodes(4, 5), *running, job("large", cpu=4), job("late", at=100, cpu=3))
    assert "late" not in world.apply(node("n2", at=500, cpu=4)).starts()


def test_a_reservation_with_no_end_in_sight_gives_way_after_an_hour():
    world = World(config(), nodes(4), job("old", count=2), job("large", cpu=4), job("late", at=100)).until()
    assert world.starts()["late"] == 3660
    assert "later" not in world.apply(finish("late"), job("later")).starts()


def test_that_hour_begins_no_sooner_than_the_node_joins():
    joining = nodes(4, at=10_000), job("old", cpu=2, node="n1"), job("late")
    assert World(config(), job("large", cpu=4), *joining).until().starts()["late"] == 13_600


@pytest.mark.parametrize(("cluster", "reserved"), [(10, 1), (11, 2), (40, 3)])
def test_at_most_a_tenth_of_the_nodes_is_reserved_by_one_unit_of_each_queue(cluster, reserved):
    large = [job(name, queue=name, count=2, cpu=2, priority=1, at=1) for name in "xyz"]
    world = World(config(**dict.fromkeys("axyz", queue())), nodes(*[2] * cluster), job("old", count=cluster), large)
    assert world.apply(job("late", at=100, count=cluster)).running()["late"] == cluster - reserved


def test_what_its_quota_holds_back_reserves_nothing():
    jobs = job("old", cpu=2), job("large", cpu=4), job("late", at=100, cpu=2)
    assert "late" in World(config(a=queue(max=5)), nodes(4), *jobs).starts()
