import pytest

from moorage.engine.backfill.starvation import DAY
from moorage.model.constraints import Constraints, HostPort
from tests.engine.support.builders import cancel, config, finish, gang, job, node, nodes, queue, tasks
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


def test_the_allowance_for_long_tasks_grows_with_the_wait():
    old = [job(f"old{n}", duration=10_000 * n) for n in range(1, 5)]
    stream = [job(f"s{n}", at=100 + 600 * n, duration=40_000) for n in range(100)]
    world = World(config(), nodes(4), old, job("large", cpu=4, duration=10), stream, checked=False).until()
    assert world.starts()["large"] == 40_000


LIMITED = {
    "a queue's maximum": queue(max=4),
    "a user's limit": queue() | {"limits": [{"limit": "each", "users": ["*"], "maxresources": {"vcore": 4}}]},
}


@pytest.mark.parametrize("limited", LIMITED.values(), ids=LIMITED)
@pytest.mark.parametrize(("running", "cores", "late", "start"), BACKFILLS.values(), ids=BACKFILLS)
def test_a_quota_is_reserved_and_backfilled_as_a_node_is(running, cores, late, start, limited):
    running = job("old", cpu=2, duration=1000, time_limit=running.tasks[0].time_limit)
    world = World(config(a=limited), nodes(64), running, job("large", cpu=cores, duration=10), late).until()
    assert world.starts() == {"old": 0, "large": 1000, "late": start}


def test_a_reservation_on_a_quota_holds_back_only_what_is_charged_to_it():
    jobs = job("old", cpu=2), job("large", cpu=4), job("late", at=100), job("other", at=100, queue="b", cpu=5)
    world = World(config(a=queue(max=5), b=queue()), nodes(8), *jobs)
    assert world.running() == {"old": 1, "late": 1, "other": 1}
    world = World(config(a=queue(max=4), b=queue()), nodes(8), *jobs)
    assert world.running() == {"old": 1, "other": 1}


def test_what_a_reservation_on_a_quota_holds_back_keeps_no_node_idle():
    jobs = job("old", cpu=2), job("large", cpu=4), job("late", at=100, cpu=2), job("other", at=200, queue="b", cpu=6)
    world = World(config(a=queue(max=4, offset=1), b=queue()), nodes(8), *jobs)
    assert world.running() == {"old": 1, "other": 1}


def test_scheduling_comes_to_rest_when_all_that_a_quota_held_back_is_cancelled():
    jobs = job("old", cpu=2), job("large", cpu=4), job("late", at=100), cancel("late", at=200), cancel("large", at=200)
    assert World(config(a=queue(max=4)), nodes(8), *jobs).until(10_000).engine.next_wakeup() is None


def test_a_gang_keeps_its_reservation_on_all_the_nodes_when_its_start_moves_back():
    old = job("old", count=2, cpu=3, time_limit=500)
    world = World(config(), nodes(4, 4), old, gang("large", count=2, cpu=4), job("late", at=100))
    assert world.apply(job("urgent", at=200, priority=1, time_limit=600)).running() == {"old": 2, "urgent": 1}


def test_why_names_the_holder_of_a_quota():
    world = World(config(a=queue(max=4)), nodes(8), job("old", cpu=2, time_limit=500), job("large", cpu=4))
    said = world.apply(job("late", at=100)).why("late")
    assert "What is left of the quota of queue root.a is reserved for job large, which should start at 500 s." in said


def test_a_unit_that_needs_both_quota_and_a_node_does_not_lose_one_while_it_waits_for_the_other():
    own = [job(f"own{n}", at=50 * n, duration=300) for n in range(200)]
    others = [job(f"other{n}", at=50 * n, queue="b", duration=300, priority=-1) for n in range(200)]
    events = sorted([*own, *others, job("large", at=201, cpu=4, duration=10)], key=lambda event: event.at)
    world = World(config(a=queue(max=4), b=queue()), nodes(4, 4), events, checked=False).until()
    assert world.starts()["large"] < 1000


def test_a_reservation_never_counts_on_a_service():
    world = World(config(), nodes(8), job("web", cpu=2, service=True), job("large", cpu=7), job("new", at=100, cpu=2))
    assert world.running() == {"web": 1, "new": 1}


def test_a_reservation_on_a_quota_never_counts_on_a_service():
    jobs = job("web", cpu=2, service=True), job("large", cpu=7), job("new", at=100, cpu=2)
    assert World(config(a=queue(max=8)), nodes(64), *jobs).running() == {"web": 1, "new": 1}


def test_a_unit_kept_out_by_a_port_keeps_later_users_of_the_port_off_its_nodes():
    first, second = (Constraints(ports=(HostPort(port),)) for port in (80, 443))
    both = Constraints(ports=(*first.ports, *second.ports))
    stream = [job(f"s{n}", at=50 * n, duration=100, constraints=(first, second)[n % 2]) for n in range(100)]
    events = sorted([*stream, job("both", at=51, duration=10, constraints=both)], key=lambda event: event.at)
    world = World(config(), nodes(8), events, job("harmless", at=5000), checked=False).until()
    assert (world.starts()["both"], world.starts()["harmless"]) == (200, 5000)


def test_a_stream_of_higher_priority_delays_a_unit_by_days_and_not_for_ever():
    stream = [job(f"s{n}", at=1800 * n, duration=3000, priority=1) for n in range(200)]
    events = sorted([*stream, job("large", at=1, cpu=4, duration=10)], key=lambda event: event.at)
    assert 2 * DAY <= World(config(), nodes(4), events, checked=False).until().starts()["large"] <= 2 * DAY + 3000
