"""Who goes first, and onto which node."""

import pytest

from moorage.engine.engine import Engine
from moorage.model.decisions import Drop, Place
from tests.engine.support.builders import cancel, config, foreign, job, limit, node, nodes, queue, requeue, tasks
from tests.engine.support.harness import World

DAY = 24 * 3600


def order_of_starts(*events):
    return "".join(place.job for place in World(*events).decided(Place))


TWO = {"a": queue(), "b": queue()}
X, Y = job("x", count=3), job("y", count=3)
Y_IN_B, URGENT_Y, URGENT_Y_IN_B = (job("y", count=3, queue=q, priority=p) for q, p in (("b", 0), ("a", 1), ("b", 1)))

# name: (queues, jobs, the order of starts on six cores)
ORDERS = {
    "fifo": ({}, [X, Y], "xxxyyy"),
    "priority before age": ({}, [X, URGENT_Y], "yyyxxx"),
    "age before priority": ({"a": queue(by_priority="disabled")}, [X, URGENT_Y], "xxxyyy"),
    "fair": ({"a": queue(order="fair")}, [X, Y], "xyxyxy"),
    "user-fair": ({"a": queue(order="user-fair")}, [X, Y, job("z", count=2, user="user2")], "xzxzxy"),
    "what does not fit is passed over": ({}, [job("w", cpu=7), X], "xxx"),
    "a job has the priority of its best task": ({}, [X, job("y", tasks(2), tasks(priority=1))], "yxxxyy"),
    "queues share evenly": (TWO, [X, Y_IN_B], "xyxyxy"),
    "or by their guarantees": ({"a": queue(guaranteed=1), "b": queue(guaranteed=3)}, [X, Y_IN_B], "xyyyxx"),
    "priority reaches across queues": (TWO, [X, URGENT_Y_IN_B], "yyyxxx"),
    "unless it is fenced in": (TWO | {"b": queue(priority="fence")}, [X, URGENT_Y_IN_B], "xyxyxy"),
    "or outweighed by an offset": (TWO | {"a": queue(offset=2)}, [X, URGENT_Y_IN_B], "xxxyyy"),
    "or only breaks ties": (TWO | {"by_priority": "disabled"}, [X, URGENT_Y_IN_B], "yxyxyx"),
    "each user has a limit of their own": (
        {"a": queue(limits=[limit(user="*", max=2)])},
        [X, job("y", count=3, user="user2")],
        "xxyy",
    ),
    "all other groups share one": (
        {"a": queue(limits=[limit(group="dev", max=1), limit(group="*", max=4)])},
        [X, job("y", count=3, user="user2"), job("z", count=3, groups=("dev",))],
        "xxxyz",
    ),
    "a job that runs is not held to the cap on jobs": ({"a": queue(jobs=1)}, [X, Y], "xxx"),
}


@pytest.mark.parametrize(("queues", "jobs", "expected"), ORDERS.values(), ids=ORDERS)
def test_order(queues, jobs, expected):
    assert order_of_starts(config(**queues), nodes(6), jobs) == expected


# name: (the partition, what else is so, the job, the nodes of its tasks)
PLACEMENTS = {
    "fair spreads": ({}, [], job("j", count=4), "1221"),
    "binpacking fills": ({"nodes": "binpacking"}, [], job("j", count=5), "11112"),
    "foreign use counts": ({}, [foreign("f", "n1", cpu=2)], job("j", count=2), "22"),
    "weights choose what counts": ({"weights": {"mem": 1}}, [foreign("f", "n1", cpu=2)], job("j", count=2), "11"),
    "a selector": ({}, [node("n2", labels={"os": "x"})], job("j", count=2, selector={"os": ["x", "y"]}), "22"),
    "a cordon": ({}, [node("n1", schedulable=False)], job("j", count=2), "22"),
    "a tied task ignores a cordon": ({}, [node("n1", schedulable=False)], job("j", required_node="n1"), "1"),
}


@pytest.mark.parametrize(("partition", "reports", "submit", "expected"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_placement(partition, reports, submit, expected):
    assert World(config(**partition), nodes(4, 8), reports, submit).where("j") == [f"n{digit}" for digit in expected]


def test_a_queue_is_reached_again_after_it_and_its_parent_have_emptied():
    jobs = job("x", queue="p.x", duration=10), job("y", at=1, queue="p.y", patience=1), job("again", at=20, queue="p.y")
    assert World(config(p=queue(x=queue(), y=queue())), nodes(1), *jobs).starts() == {"x": 0, "again": 20}


def contested_nodes(at):
    return [job(user, at=at, user=user) for user in ("user1", "user2")]


@pytest.mark.parametrize(("days_between", "first"), [(1, "user2"), (3, "user1")])
def test_past_usage_halves_every_day(days_between, first):
    """User1 has had four times as much, but earlier."""
    later = days_between * DAY
    past = job("p1", user="user1", duration=4000), job("p2", at=later, user="user2", duration=1000)
    assert list(
        World(config(a=queue(order="user-fair")), nodes(1), *past, contested_nodes(later + 4000)).running()
    ) == [first]


def test_past_usage_survives_a_restart():
    old = World(config(a=queue(order="user-fair")), nodes(1), job("past", user="user1", duration=1000)).until()
    new = World(old.engine.memory(), nodes(1), contested_nodes(0), engine=Engine(old.engine.policy))
    assert list(new.running()) == ["user2"]


def test_past_usage_is_weighed_by_the_cluster_of_its_time():
    """User1 had one core in 100 and user2 two, however small the cluster is when user1's task ends."""
    past = job("p1", user="user1", duration=1001), job("p2", user="user2", cpu=2, duration=1000)
    world = World(config(a=queue(order="user-fair")), nodes(100), *past, nodes(1, at=1000), contested_nodes(2000)[::-1])
    assert list(world.running()) == ["user1"]


# name: (earlier jobs, two that then wait for one another's room)
RESPONSIVE = {
    "short before long": ([], [job("late", cpu=3, time_limit=100), job("first", cpu=3, time_limit=10)]),
    "small before large": ([], [job("late", cpu=4, time_limit=100), job("first", cpu=3, time_limit=100)]),
    "a limit before none": ([], [job("late", cpu=3), job("first", cpu=3, time_limit=DAY)]),
    "by the user's last two runs": (
        [job(f"past{seconds}", user="user2", duration=seconds) for seconds in (1, 2)],
        [job("late", cpu=3, time_limit=50), job("first", cpu=3, time_limit=100, user="user2")],
    ),
}


@pytest.mark.parametrize(("past", "waiting"), RESPONSIVE.values(), ids=RESPONSIVE)
def test_responsive(past, waiting):
    assert list(World(config(a=queue(order="responsive")), nodes(4), past).until().apply(waiting).running()) == [
        "first"
    ]


@pytest.mark.parametrize(("freed_at", "first"), [(199_000, "short"), (201_000, "long")])
def test_responsive_puts_a_very_long_wait_first(freed_at, first):
    jobs = job("blocker", node="n1"), job("long", time_limit=DAY), job("short", at=5000, time_limit=1)
    world = World(config(a=queue(order="responsive")), nodes(1), *jobs, cancel("blocker", at=freed_at))
    assert list(world.running()) == [first]


def test_responsive_counts_the_wait_of_a_task_that_has_come_back():
    """Its start failed, so its first wait goes on, which is longer than that of the other job."""
    start = job("x", node="n1", since=0), job("y", at=10), job("x", at=20)
    world = World(config(a=queue(order="responsive")), nodes(1), *start, requeue("x-0", at=250_000))
    assert [place.task for place in world.decided(Place)] == ["x-0", "x-0"]


def test_a_forbidden_type_counts_as_a_whole_share_and_hides_no_larger_one():
    queues = {name: queue(guaranteed={"mem": 1}, max={"mem": 9, "gpu": 0}) for name in "ab"}
    found = job("more", mem=3, gpu=1, node="n1"), job("less", queue="b", mem=2, gpu=1, node="n1")
    assert order_of_starts(config(**queues), nodes(1), *found, X, Y_IN_B) == "morelessy"


@pytest.mark.parametrize(("patience", "dropped"), [(0, [(0, "j-1"), (0, "j-2")]), (10, [(10, "j-2")]), (20, [])])
def test_patience_runs_out_after_all_that_can_start_has(patience, dropped):
    world = World(config(), nodes(1), job("j", count=3, duration=10, patience=patience)).until()
    assert [(drop.at, drop.task) for drop in world.decided(Drop)] == dropped
