"""Gangs that fit only in particular ways, and gangs that follow the network's levels."""

from collections import Counter

import pytest

from moorage.model.constraints import Constraints, Identity, Peers, Requirement, Spread
from tests.engine.support.builders import config, gang, job, node, remove, tasks
from tests.engine.support.harness import World

WORKER = Identity(labels={"role": "worker"})
LEVELS = ("host", "rack", "block")


def workers_by(label):
    return Peers((Requirement("role", values=frozenset({"worker"})),), label)


def cluster(*blocks):
    """Each block is a list of racks, and each rack the cores of its nodes. Rack names repeat in every block."""
    return [
        node(f"b{b}r{r}n{n}", cpu=cpu, labels={"host": f"b{b}r{r}n{n}", "rack": f"r{r}", "block": f"b{b}"})
        for b, racks in enumerate(blocks)
        for r, rack in enumerate(racks)
        for n, cpu in enumerate(rack)
    ]


def racks_of(world, name="g"):
    return Counter(node_id[:4] for node_id in world.where(name))


@pytest.mark.parametrize("order", ["fair", "binpacking"])
def test_a_large_gang_of_two_kinds_gets_the_one_packing_that_fits(order):
    mixed = gang("g", tasks(100, cpu=4), tasks(200, cpu=3))
    assert World(config(nodes=order), cluster([[10] * 100]), mixed, checked=False).running() == {"g": 300}


def test_a_launcher_that_avoids_the_workers_block_leaves_them_the_large_one():
    launcher = tasks(cpu=4, constraints=Constraints(anti_affinity=(workers_by("block"),)))
    workers = tasks(300, cpu=2, constraints=Constraints(WORKER))
    world = World(config(), cluster([[4] * 150], [[4] * 20]), gang("g", launcher, workers), checked=False)
    assert (world.runs["g-0"].node[:2], world.running()) == ("b1", {"g": 301})


def test_two_spreads_across_each_other_are_met_together():
    both = Constraints(WORKER, spread=(Spread(workers_by("block")), Spread(workers_by("rack"))))
    world = World(config(), cluster([[1], [1]], [[1], [0]]), gang("g", count=2, constraints=both))
    assert sorted(world.where("g")) == ["b0r1n0", "b1r0n0"]


def test_a_gang_whose_members_avoid_each_other_can_never_fit_one_node():
    apart = Constraints(WORKER, anti_affinity=(workers_by("host"),))
    assert World(config(), cluster([[8]]), gang("g", count=2, constraints=apart)).wait("g").cause.never


# name: (blocks, the gang's fields, its tasks by rack)
TOPOLOGIES = {
    "one host": ([[[2, 2], [4]]], {"count": 4}, {"b0r1": 4}),
    "the tightest rack": ([[[2, 2, 2], [2, 2]]], {"count": 4}, {"b0r1": 4}),
    "equal rack names in two blocks are two racks": ([[[2]], [[2], [1, 1]]], {"count": 4}, {"b1r0": 2, "b1r1": 2}),
    "the block that needs the fewest racks": (
        [[[2], [2], [3]], [[4], [3], [1]]],
        {"count": 7},
        {"b1r0": 4, "b1r1": 3},
    ),
    "the fewest blocks": ([[[2]], [[3], [3]], [[2]], [[4], [1]]], {"count": 10}, {"b1r0": 3, "b1r1": 3, "b3r0": 4}),
    "but not beyond the required level": ([[[2], [2]], [[2], [2]]], {"count": 5, "same": "block"}, {}),
    "within it, the fewest racks": ([[[1], [2], [1], [3]]], {"count": 5, "same": "block"}, {"b0r1": 2, "b0r3": 3}),
}


@pytest.mark.parametrize(("blocks", "fields", "expected"), TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_a_preference_widens_level_by_level(blocks, fields, expected):
    assert racks_of(World(config(), cluster(*blocks), gang("g", prefer_same=LEVELS, **fields))) == expected


def test_the_fewest_racks_allow_for_anti_affinity_and_a_launcher():
    apart = Constraints(WORKER, anti_affinity=(workers_by("host"),))
    members = tasks(4, cpu=2, constraints=apart), tasks(cpu=2)
    world = World(config(), cluster([[2, 2], [8], [2, 2, 2], [2]]), gang("g", *members, prefer_same=LEVELS))
    assert (world.running(), len(racks_of(world))) == ({"g": 5}, 2)


def test_a_lost_member_comes_back_as_near_as_it_can():
    events = gang("g", count=2, cpu=2, prefer_same=LEVELS), job("other", cpu=1, node="b0r1n0"), remove("b0r0n1", at=5)
    world = World(config(), cluster([[2, 2], [3]], [[2]]), *events)
    assert racks_of(world) == {"b0r0": 1, "b0r1": 1}
