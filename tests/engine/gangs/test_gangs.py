import pytest

from moorage.model.decisions import Drop, Hold, Notice, Place, Preempt, Reject
from tests.engine.support import audit
from tests.engine.support.builders import (
    config,
    end,
    finish,
    gang,
    job,
    node,
    nodes,
    queue,
    remove,
    requeue,
    resources,
    tasks,
)
from tests.engine.support.generators import CLAIMS, NICS
from tests.engine.support.harness import World


def racks(*cores_by_rack):
    cores = [(rack, cpu) for rack, each in zip("rst", cores_by_rack, strict=False) for cpu in each]
    return [node(f"n{number}", cpu=cpu, labels={"rack": rack}) for number, (rack, cpu) in enumerate(cores, 1)]


# name: (nodes, the gang, the nodes of its tasks)
STARTS = {
    "it spans nodes": (nodes(4, 4), gang("g", count=2, cpu=4), "12"),
    "half of it never starts": (nodes(4, 2), gang("g", count=2, cpu=4), ""),
    "the largest member chooses first": (nodes(4, 2), gang("g", tasks(cpu=2), tasks(cpu=4)), "21"),
    "it is packed where spreading fails": (nodes(6, 6), gang("g", tasks(2, cpu=3), tasks(3, cpu=2)), "11222"),
    "a member with no choice gets its node": (
        racks([4], [4]),
        gang("g", tasks(cpu=4), tasks(selector={"rack": ["r"]})),
        "21",
    ),
    "the tightest rack that holds it": (racks([8, 8], [2], [2, 2]), gang("g", count=2, cpu=2, same="rack"), "45"),
    "no rack holds it": (racks([2], [2]), gang("g", count=2, cpu=2, same="rack"), ""),
    "a node without the label is in no rack": (nodes(8), gang("g", count=2, same="rack"), ""),
    "a preferred rack": (racks([2], [2, 2]), gang("g", count=2, cpu=2, prefer_same="rack"), "23"),
    "or none": (racks([2], [2]), gang("g", count=2, cpu=2, prefer_same="rack"), "12"),
    "extras follow as room allows": (nodes(3), gang("g", count=5, min=2), "111"),
    "but not without the minimum": (nodes(1), gang("g", count=5, min=2), ""),
}


@pytest.mark.parametrize(("cluster", "submit", "expected"), STARTS.values(), ids=STARTS)
def test_start(cluster, submit, expected):
    assert World(config(), cluster, submit).until().where("g") == [f"n{digit}" for digit in expected]


def test_a_gang_fits_its_quota_whole_or_leaves_it_to_others():
    assert World(config(a=queue(max=3)), nodes(8), gang("g", count=4), job("j", count=3)).running() == {"j": 3}


def test_a_gang_that_only_packing_can_place_does_not_starve():
    small = [job(f"j{at}", at=at, count=12, duration=100) for at in range(50, 500, 50)]
    mixed = gang("g", tasks(2, cpu=3), tasks(3, cpu=2), at=1)
    world = World(config(), nodes(6, 6), job("first", tasks(6, duration=70), tasks(6, duration=90)), mixed, small)
    assert world.starts()["g"] == 90


@pytest.mark.parametrize("hopeless", [gang("g", count=3, cpu=4), job("g", cpu=5), gang("g", count=2, same="rack")])
def test_what_can_never_fit_says_so_at_once_and_blocks_nobody(hopeless):
    world = World(config(), nodes(4, 4), hopeless)
    assert "can never start" in world.why("g")
    assert world.apply(job("j", at=1000, count=8)).running() == {"j": 8}


def test_a_lost_member_has_first_claim_on_new_room():
    world = World(config(), nodes(2, 2), gang("g", count=2, cpu=2), job("urgent", at=1, priority=9), remove("n2", at=2))
    assert world.apply(node("n3", at=3, cpu=2)).running() == {"g": 2}


def test_the_gang_that_broke_first_is_completed_first():
    gangs = gang("early", count=3), gang("late", count=2)
    losses = remove("n1", at=1), remove("n4", at=2), remove("n2", at=3)
    world = World(config(), nodes(1, 1, 1, 1, 1), *gangs, *losses, node("n6", at=4, cpu=2))
    assert world.running() == {"early": 3, "late": 1}


def test_a_lost_member_stays_in_its_rack():
    world = World(config(), racks([2, 2], [8]), gang("g", count=2, cpu=2, same="rack", timeout=100), remove("n2", at=1))
    assert world.where("g") == ["n1"]
    assert (world.until(101).victims(), world.where("g")) == (["g-0"], ["n3", "n3"])


def test_a_failed_start_does_not_stop_the_others():
    world = World(config(), nodes(2), gang("g", count=2), requeue("g-1", at=1)).until()
    assert (world.running(), world.victims()) == ({"g": 2}, [])


def spark(**rules):
    return gang("g", tasks(1), tasks(2, hold=True, role="worker"), **rules)


def test_holds_keep_room_and_quota_for_tasks_to_come():
    world = World(config(), nodes(4), spark(), job("other", count=3))
    assert (world.running(), world.used("root")) == ({"g": 1, "other": 1}, resources(cpu=4))
    assert world.apply(job("g", at=10, count=3, role="worker")).running() == {"g": 3, "other": 1}


@pytest.mark.parametrize("rules", [{}, {"min": 1}], ids=["plain", "elastic"])
def test_unused_holds_time_out(rules):
    world = World(
        config(), nodes(3), spark(timeout=100, **rules), job("other", count=2), job("g", at=10, role="worker")
    )
    assert world.until().running() == {"g": 2, "other": 1}
    assert world.starts()["other"] == 100
    assert "1 declared" in world.decided(Notice)[0].message


def test_holds_outlive_their_driver_only_briefly():
    world = World(config(), nodes(3), spark(), finish("g", at=10)).until()
    assert [hold.at for hold in world.decided(Hold) if hold.node is None] == [40, 40]
    audit.emptiness(world)


def test_a_task_with_a_role_and_no_hold_stays_pending_when_it_changes_its_claim():
    jobs = job("old", claims=CLAIMS[0]), job("j", at=1, role="worker", claims=CLAIMS[1])
    assert World(config(), node("n1", cpu=4, devices=NICS), *jobs).running() == {"old": 1, "j": 1}


def test_a_vacated_place_is_held_for_the_replacement():
    world = World(config(), nodes(2), gang("g", count=2, role="worker"), job("urgent", at=1, priority=9))
    assert world.apply(end("g-1", at=2, vacate=True)).running() == {"g": 1}
    assert world.apply(job("g", at=50, role="worker")).running() == {"g": 2}


@pytest.mark.parametrize(
    ("submit", "said"),
    [(spark(), "allows at most 2 vcore"), (job("g", hold=True), "needs `gang`")],
    ids=["max", "gang"],
)
def test_impossible_holds_are_rejected(submit, said):
    assert said in World(config(a=queue(max=2)), submit).decided(Reject)[0].reason


# name: (its style, the cores that are free, when its tasks start, when they are dropped, its state in the end)
TIMEOUTS = {
    "hard fails the job": ("hard", 2, [], [100] * 3, "failed"),
    "soft lets tasks start singly": ("soft", 2, [100] * 2, [], "running"),
    "no style waits on": (None, 2, [], [], "accepted"),
    "the clock does not run while nothing fits": ("hard", 0, [], [], "accepted"),
    "nor once it has started": ("hard", 3, [0] * 3, [], "running"),
}


@pytest.mark.parametrize(("style", "free", "starts", "drops", "state"), TIMEOUTS.values(), ids=TIMEOUTS)
def test_gathering(style, free, starts, drops, state):
    busy = job("other", cpu=4 - free, node="n1")
    world = World(config(), nodes(4), busy, gang("g", count=3, style=style, timeout=100)).until(1000)
    assert [place.at for place in world.decided(Place) if place.job == "g"] == starts
    assert [drop.at for drop in world.decided(Drop)] == drops
    assert world.engine.explain("g").state == state


def test_a_broken_gang_that_asks_not_to_be_evicted_runs_on():
    submit = gang("g", count=2, role="worker", timeout=10, evict_if_broken=False)
    world = World(config(), nodes(1, 1), submit, remove("n2", at=1), job("late", at=20))
    assert world.running() == {"g": 1}
    assert not world.decided(Preempt)
    assert world.apply(node("n3", cpu=1, at=30)).running() == {"g": 2}
