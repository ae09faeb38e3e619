"""Soft rules in the engine. tests/kubernetes/plugins/test_scores.py compares the scores with kube-scheduler's."""

import copy
from collections import Counter

import pytest

from moorage.engine.placement import soft_rule_order
from moorage.model.constraints import Constraints, HostPort, Identity, Peers, Requirement, Spread, WeightedPeers
from moorage.model.decisions import Place
from tests.engine.support.builders import config, end, foreign, gang, job, node, remove
from tests.engine.support.harness import World

WEB = Identity(labels={"app": "web"})


def webs(key):
    return Peers((Requirement("app", "In", frozenset(["web"])),), key)


EVEN = Constraints(WEB, preferred_spread=(Spread(webs("zone")), Spread(webs("host"))))
APART = Constraints(WEB, preferred_affinity=(WeightedPeers(webs("host"), -1),))
TOGETHER = Constraints(WEB, preferred_affinity=(WeightedPeers(webs("zone"), 1),))


def hosts(*names, cpu=8):
    """A name begins with its zone."""
    return [node(name, cpu=cpu, gpu=1, labels={"host": name, "zone": name[0]}) for name in names]


def placed(world, job_id="web"):
    return [place.node for place in world.decided(Place) if place.job == job_id]


@pytest.fixture(params=["fair", "binpacking", "least-fragmentation"])
def order(request):
    return config(nodes=request.param)


@pytest.mark.parametrize("submit", [job, gang])
def test_spread_and_affinity_beat_every_node_order(order, submit):
    nodes = hosts("a1", "a2", "a3", "b1", "b2", "b3")
    assert Counter(name[0] for name in placed(World(order, nodes, submit("web", count=4, constraints=EVEN)))) == {
        "a": 2,
        "b": 2,
    }
    assert len(set(placed(World(order, nodes, submit("web", count=6, constraints=APART))))) == 6
    assert len({name[0] for name in placed(World(order, nodes, submit("web", count=20, constraints=TOGETHER)))}) == 1


@pytest.mark.parametrize("submit", [job, gang])
def test_a_soft_rule_keeps_nothing_from_starting(order, submit):
    assert Counter(placed(World(order, hosts("a1", "b1", cpu=2), submit("web", count=4, constraints=TOGETHER)))) == {
        "a1": 2,
        "b1": 2,
    }


def test_the_preference_of_a_running_task_moves_a_task_that_has_none(order):
    shy = foreign("shy", "a1", constraints=Constraints(preferred_affinity=APART.preferred_affinity))
    world = World(order, hosts("a1", "a2"), shy, job("web", constraints=Constraints(WEB)))
    assert placed(world) == ["a2"]


def test_the_best_scored_node_is_passed_over_if_a_port_is_taken(order):
    ports = (HostPort(80),)
    taken = foreign("taken", "a1", constraints=Constraints(WEB, ports=ports))
    web = job("web", constraints=Constraints(WEB, ports=ports, preferred_affinity=TOGETHER.preferred_affinity))
    assert placed(World(order, hosts("a1", "b1"), taken, web)) == ["b1"]


def test_scores_follow_ends_new_nodes_reloads_and_copies():
    world = World(config(), hosts("a1", "a2", cpu=1), job("web", count=2, constraints=APART))
    world.apply(end("web-0", at=1), *hosts("b1"), remove("a2", at=1), config(nodes="binpacking", at=1))
    assert sorted(task.node.id for task in world.engine.job("web").tasks.values()) in (["a1"], ["b1"])
    world = copy.deepcopy(world).apply(*hosts("b2", "b3"), job("web", count=3, at=2, constraints=APART))
    assert sorted(task.node.id for task in world.engine.job("web").tasks.values()) == ["a1", "b1", "b2", "b3"]


def test_the_members_of_a_gang_beyond_the_limit_follow_the_node_order(monkeypatch):
    monkeypatch.setattr(soft_rule_order, "MAX_SCORED_MEMBERS", 2)
    world = World(config(nodes="binpacking"), hosts("a1", "a2", "a3"), gang("web", count=5, constraints=APART))
    assert Counter(placed(world)) == {"a1": 4, "a2": 1}


def test_no_node_is_scored_for_a_task_that_no_soft_rule_applies_to(order, monkeypatch):
    world = World(order, hosts("a1", "b1"), job("web", constraints=EVEN))
    monkeypatch.delattr(soft_rule_order.SoftRuleOrder, "_scores")
    tied = Constraints(WEB, affinity=(webs("zone"),))
    assert world.apply(job("plain"), gang("tied", count=2, constraints=tied)).running() == {
        "web": 1,
        "plain": 1,
        "tied": 2,
    }
