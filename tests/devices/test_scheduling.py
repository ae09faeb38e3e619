"""Devices as the whole engine handles them."""

import pytest

from moorage.model.decisions import RejectNode
from moorage.model.quantity import GPU
from moorage.model.text.sentences import describe_wait
from tests.devices.support.harness import Scene, gpus
from tests.devices.support.machines import GIB

pytestmark = pytest.mark.parametrize("order", ["fair", "binpacking", "least-fragmentation"])


def why(scene, job):
    return describe_wait(scene.engine.explain(job).waits[0])


def test_a_device_that_fails_in_use_is_not_given_out_until_it_is_healthy(order):
    scene = Scene(order)
    scene.node("n", 2)
    used = scene.submit("first", gpu=0.5).devices[0]
    scene.apply("node", id="n", devices=[gpu | {"healthy": gpu["id"] != used} for gpu in gpus(2)])
    assert scene.submit("second", gpu=0.5).devices != (used,)
    scene.apply("finish", job="first")
    assert scene.submit("third", gpu=1) is None
    scene.apply("node", id="n", devices=gpus(2))
    assert scene.places["third-0"].devices == (used,)


def test_a_contradictory_node_is_refused_by_name_and_stays_as_it_was(order):
    scene = Scene(order)
    scene.node("n7", 2, sockets=2)
    [refusal] = scene.apply("node", id="n7", devices=[{"id": "stray", "resource": GPU, "numa": [5]}])
    assert isinstance(refusal, RejectNode)
    assert refusal.node == "n7"
    assert "device stray is on NUMA node 5" in refusal.reason
    assert scene.submit("both", gpu=2).devices == ("gpu0", "gpu1")


def split_node(scene, id="n", queue="all", **fields):
    scene.node(id, 8, sockets=2, labels={"name": id}, **fields)
    for socket in 0, 1:
        scene.submit(f"{id}{socket}", gpu=1, numa=[socket], queue=queue, selector={"name": [id]})


def test_a_task_that_requires_alignment_waits_says_why_and_starts_when_a_socket_empties(order):
    scene = Scene(order)
    split_node(scene)
    assert scene.submit("four", gpu=4, cores=8, aligned=True) is None
    assert "6 GPUs are free, but only 3 on one socket" in why(scene, "four")
    scene.apply("finish", job="n1")
    placed = scene.places["four-0"]
    assert (placed.devices, placed.cpus, placed.numa) == (("gpu4", "gpu5", "gpu6", "gpu7"), tuple(range(32, 40)), (1,))


def test_among_equal_nodes_a_task_goes_where_it_is_aligned(order):
    scene = Scene(order)
    split_node(scene, "a")
    scene.node("b", 8, sockets=2, labels={"name": "b"})
    scene.submit("pair", gpu=2, selector={"name": ["b"]})
    assert scene.submit("four", gpu=4).node == "b"


def test_an_eviction_frees_an_aligned_set_and_no_more(order):
    scene = Scene(order, owner=4)
    split_node(scene)
    scene.submit("neighbour", gpu=1, numa=[0])
    scene.submit("four", gpu=4, aligned=True, queue="owner")
    scene.wait(60)
    assert scene.evicted == ["n1"]
    assert scene.places["four-0"].numa == (1,)


def test_a_reservation_keeps_a_socket_from_small_tasks(order):
    scene = Scene(order)
    split_node(scene, topology_policy="single-numa-node")
    scene.submit("four", gpu=4)
    scene.wait(61)
    scene.submit("small", gpu=1, count=6)
    scene.apply("finish", job="n0")
    scene.apply("finish", job="n1")
    assert len(scene.places["four-0"].numa) == 1


def test_a_gang_starts_only_when_every_member_is_aligned(order):
    scene = Scene(order)
    split_node(scene, "a")
    scene.node("b", 8, sockets=2)
    assert scene.submit("gang", gpu=4, count=3, aligned=True, gang=True) is None
    assert "only 3 on one socket" in why(scene, "gang")
    scene.apply("finish", job="a0")
    members = [scene.places[f"gang-{number}"] for number in range(3)]
    assert sorted((member.node, *member.numa) for member in members) == [("a", 0), ("b", 0), ("b", 1)]


def test_shares_by_memory_avoid_a_gpu_in_outside_use(order):
    scene = Scene(order)
    scene.apply("node", id="n", capacity={"vcore": 64}, devices=gpus(8, memory=80 * GIB))
    scene.apply("foreign", id="outside", node="n", resources={GPU: 1}, devices=["gpu4"])
    scene.submit("many", gpu_memory=20 * GIB, count=40)
    given = sorted(place.devices[0] for place in scene.places.values())
    assert given == [f"gpu{number}" for number in (0, 1, 2, 3, 5, 6, 7) for _ in range(4)]


@pytest.mark.parametrize(
    ("share", "fitting"),
    [
        ({"gpu": "1/3"}, 3),
        ({"gpu": 0.3333}, 3),
        ({"gpu": 0.3334}, 2),
        ({"gpu": 0.0625}, 16),
        ({"gpu": 1 / 6}, 6),
        ({"gpu_memory": 5 * GIB}, 16),
        ({"gpu_memory": 80 * GIB // 3}, 3),
        ({"gpu_memory": 80 * GIB // 3 + 1}, 2),
    ],
)
def test_equal_shares_fill_a_gpu_exactly(order, share, fitting):
    scene = Scene(order)
    scene.apply("node", id="n", capacity={"vcore": 64}, devices=gpus(1, memory=80 * GIB))
    scene.submit("many", count=20, **share)
    assert len(scene.places) == fitting


def test_a_task_does_not_start_unpinned_because_the_free_cpus_are_reserved(order):
    scene = Scene(order)
    scene.node("n", 4, sockets=2, cores=8)
    scene.submit("first", gpu=2, cores=2, count=2)
    scene.submit("wide", cores=4, aligned=True)
    scene.submit("timed", cores=2, count=3, time_limit=400)
    scene.submit("small", cores=1)
    scene.wait(200)
    scene.apply("finish", job="first")
    scene.wait(200)
    scene.apply("finish", job="timed")
    sizes = {"first": 2, "wide": 4, "timed": 2, "small": 1}
    assert {place.job: len(place.cpus) for place in scene.places.values()} == sizes


def test_shares_count_against_a_quota(order):
    scene = Scene(order)
    scene.apply(
        "config", yaml=scene.engine.policy.text.replace('"all"', f'"all", "resources": {{"max": {{"{GPU}": 1}}}}')
    )
    scene.node("n", 4)
    scene.submit("many", gpu=0.3, count=9)
    assert len(scene.places) == 3


def test_remainders_that_are_too_small_are_explained(order):
    scene = Scene(order)
    scene.node("n", 2)
    scene.submit("large", gpu=0.7, count=2)
    assert scene.submit("half", gpu=0.5) is None
    assert "only 0.3 on one device" in why(scene, "half")
