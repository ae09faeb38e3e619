"""Preemption on clusters too large for brute force: the plans that it finds, and the work that they take."""

import random

import pytest

from moorage.engine.planning.commit import after_terminations
from moorage.engine.preemption.eligibility import rights_of
from moorage.engine.preemption.guarantees import claim_of
from moorage.engine.victims import node_prices
from moorage.model.constraints import Constraints, Identity, Peers, Requirement, Volume
from tests.engine.support.builders import config, gang, job, node, queue, tasks, update
from tests.engine.support.harness import World

OWNER = {"a": queue(), "b": queue(guaranteed={"cpu": 10_000, "gpu": 10_000})}


def cluster(size, **fields):
    labels = [{"host": f"n{n:03}", "rack": f"r{n // 4:02}", "block": f"b{n // 16}"} for n in range(size)]
    return [node(each["host"], labels=each, **{"cpu": 8} | fields) for each in labels]


def evicted(*events, queues=OWNER):
    return World(config(**queues), *events, checked=False).until(100)


def test_a_large_gang_spares_all_the_lone_tasks_that_one_victim_gang_makes_needless():
    running = job("lone", count=99, cpu=8), gang("wide", count=100, cpu=8)
    world = evicted(cluster(199), *running, gang("new", at=1, queue="b", count=100, cpu=8))
    assert world.running() == {"lone": 99, "new": 100}


def test_a_large_gang_evicts_exactly_what_a_lender_has_borrowed():
    """The lone task is the cheapest victim, but with it no number of pairs adds up."""
    running = job("lone", cpu=8), [gang(f"pair{n}", count=2, cpu=8) for n in range(150)]
    queues = OWNER | {"a": queue(guaranteed=201 * 8)}
    world = evicted(cluster(301), *running, gang("new", at=1, queue="b", count=100, cpu=8), queues=queues)
    assert (len(world.victims()), world.running()["new"], world.running()["lone"]) == (100, 100, 1)


def test_a_large_mixed_gang_leaves_the_gpu_nodes_to_the_members_that_need_them():
    machines = cluster(100, gpu=1), [node(f"plain{n:03}", cpu=8) for n in range(150)]
    mixed = gang("new", tasks(100, cpu=8), tasks(100, cpu=1, gpu=1), at=1, queue="b")
    world = evicted(*machines, job("old", count=250, cpu=8), mixed)
    assert (len(world.victims()), world.running()["new"]) == (200, 200)


def test_a_gang_whose_members_keep_apart_evicts_one_task_a_node():
    web = Peers((Requirement("app", values=frozenset({"web"})),), "host")
    apart = Constraints(Identity(labels={"app": "web"}), anti_affinity=(web,))
    world = evicted(
        cluster(200), job("old", count=800, cpu=2), gang("new", at=1, queue="b", count=150, constraints=apart)
    )
    assert (len(world.victims()), len(set(world.where("new")))) == (150, 150)


@pytest.mark.parametrize(("count", "racks", "blocks"), [(4, 1, 1), (9, 3, 1), (20, 7, 2)])
def test_a_gang_evicts_in_the_fewest_domains(count, racks, blocks):
    """Every fourth node cannot be had, except in one rack."""
    machines = cluster(64)
    kept = [job(f"kept{n}", cpu=8, node=f"n{n:03}", priority=9) for n in range(0, 64, 4) if n != 40]
    new = gang("new", at=1, queue="b", count=count, cpu=8, prefer_same=("rack", "block"))
    world = evicted(machines, kept, job("old", count=49, cpu=8), new)
    used = [each.labels for each in machines if each.id in world.where("new")]
    assert len(world.victims()) == count
    assert (len({each["rack"] for each in used}), len({each["block"] for each in used})) == (racks, blocks)


def unlike(generator, name, **fields):
    return job(name, cpu=generator.randint(1, 5), mem=generator.randint(1, 40), **fields)


def test_nodes_come_in_the_order_of_their_prices_although_few_are_priced():
    generator = random.Random(1)
    world = World(config(**OWNER), cluster(30, mem=64), checked=False)
    partition = world.engine.partitions["default"]
    for number in range(300):
        traits = {"priority": generator.choice([0, 0, 0, -1, 1]), "originator": generator.random() < 0.2}
        world.apply(unlike(generator, f"old{number}", count=2, gang=number % 5 == 0, **traits))
        world.deliver(unlike(generator, f"new{number}", queue="b", priority=generator.choice([0, 1])))
        (task,), base = world.engine.job(f"new{number}").tasks.values(), after_terminations(partition)
        (rights,) = rights_of(partition, task, base, claim_of(task, base))
        fresh = node_prices.NodePrices(partition.victims, partition.tree.root)
        expected = fresh.among(partition.node_set.by_name(), task.shape, rights.exposed, base)
        asked = task.shape, rights.exposed, base
        offers = rights.prices.ascending(*asked) if number % 3 else rights.prices.ascending_for_one(*asked, bool)
        assert list(offers) == sorted(expected.values())


@pytest.mark.parametrize("priorities", [1, 10**6])
def test_ten_times_the_nodes_cost_a_preemption_no_more_prices(monkeypatch, priorities):
    def prices_worked_out(size):
        generator, calls = random.Random(1), []
        lent = [job(f"old{n}", count=8, priority=-generator.randrange(priorities)) for n in range(size)]
        world = World(config(**OWNER), cluster(size, mem=1000), lent, checked=False)
        monkeypatch.setattr(node_prices, "victims_on", lambda *arguments: calls.append(0) or victims_on(*arguments))
        world.apply([unlike(generator, f"new{n}", at=1, queue="b") for n in range(50)]).until(100)
        assert sum(name.startswith("new") for name in world.running()) == 50
        return len(calls)

    victims_on = node_prices.victims_on
    assert prices_worked_out(500) <= 1.5 * prices_worked_out(50)


def test_a_task_that_has_moved_is_still_a_victim_when_its_new_node_is_indexed_before_its_old_one():
    world = World(config(**OWNER), cluster(2), job("old", cpu=8, node="n001")).until(0)
    partition = world.engine.partitions["default"]
    partition.node_prices.catch_up()
    world.engine.apply(update("old-0", cpu=8, node="n000"))
    partition.node_prices.catch_up(most_nodes=1)
    holdings = partition.node_prices.catch_up().holdings
    assert {node.id: [victim.tasks[0].name for victim in holdings[node]] for node in holdings} == {"n000": ["old-0"]}


def test_a_task_takes_its_volume_and_the_room_beside_it_although_another_node_has_room():
    disk = Constraints(volumes=(Volume("disk", exclusive="cluster"),))
    running = job("holder", cpu=1, constraints=disk, node="n000"), job("beside", cpu=7, node="n000")
    world = evicted(cluster(2), *running, job("new", at=1, queue="b", cpu=8, constraints=disk))
    assert world.where("new") == ["n000"]
