"""Constraints as the engine applies them: to single tasks, gangs and preemption."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from moorage.config.load import load_policy
from moorage.engine.constraints.node_rules import exclusion, preference
from moorage.engine.engine import Engine
from moorage.model.constraints import Constraints, HostPort, Identity, Peers, Requirement, Spread, Volume
from moorage.model.decisions import Place, Preempt
from moorage.model.events import End, RemoveForeign, RemoveNode, SetForeign, SetNode, Submit, TaskGroup, Update
from moorage.model.resources import Resources
from tests.engine.support.constraints_reference import admits, random_constraints, random_node

QUEUES = """
partitions:
  - name: default
    nodesortpolicy: {type: %s}
    placementrules: [{name: provided}]
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: owner, resources: {guaranteed: {vcore: 8}}}
          - {name: guest}
"""
ONE_CORE = Resources.parse({"vcore": 1})
WEB = Identity(labels={"app": "web"})


def webs(key):
    return Peers((Requirement("app", "In", frozenset(["web"])),), key)


APART = Constraints(WEB, anti_affinity=(webs("host"),))
TOGETHER = Constraints(WEB, affinity=(webs("zone"),))
EVEN = Constraints(WEB, spread=(Spread(webs("zone")),))


def node(name, cores=8):
    """The name begins with the zone."""
    return SetNode(at=0, id=name, capacity=ONE_CORE * cores, labels={"host": name, "zone": name[0]})


def job(name, /, constraints, count=1, queue="root.guest", gang=False, **task):
    return Submit(
        at=0, id=name, queue=queue, gang=gang, tasks=[TaskGroup(ONE_CORE, count, constraints=constraints, **task)]
    )


def run(engine, *events, at=None):
    decisions = [decision for event in events for decision in engine.apply(event)]
    now = engine.now if at is None else at
    decisions += engine.schedule(now)
    while (due := engine.next_wakeup()) is not None and due <= now:
        decisions += engine.schedule(now)
    assert engine.check() == []
    return decisions


def placed(decisions):
    return sorted(decision.node for decision in decisions if isinstance(decision, Place))


@pytest.fixture(params=["fair", "binpacking", "least-fragmentation"])
def engine(request):
    return Engine(load_policy(QUEUES % request.param))


def test_a_task_waits_for_a_neighbour_to_leave_and_says_so(engine):
    outside = SetForeign(at=0, id="outside", node="a1", constraints=APART)
    assert placed(run(engine, node("a1"), outside, job("web", Constraints(WEB)))) == []
    assert engine.explain("web").waits[0].cause.ruled_out == {"another pod's anti-affinity": 1}
    assert placed(run(engine, RemoveForeign(at=0, id="outside"))) == ["a1"]


def test_a_task_waits_for_a_neighbour_to_come(engine):
    follower = job("follower", replace(TOGETHER, identity=Identity()))
    assert placed(run(engine, node("a1"), node("b1"), follower)) == []
    assert placed(run(engine, job("web", Constraints(WEB), selector={"zone": ["b"]}))) == ["b1", "b1"]


def test_new_labels_of_a_running_task_count_at_once(engine):
    first = job("first", Constraints(WEB), name="first")
    assert placed(run(engine, node("a1"), first, job("second", APART))) == ["a1"]
    relabelled = replace(first.tasks[0], node="a1", constraints=None)
    assert "second" in [each.job for each in run(engine, Update(at=0, job="first", task=relabelled))]


def test_a_spread_waits_for_the_emptiest_zone(engine):
    assert placed(run(engine, node("a1"), node("b1", cores=1), job("web", EVEN, 6))) == ["a1", "a1", "b1"]
    assert placed(run(engine, node("b2", cores=1))) == ["a1", "b2"]


def test_a_gang_with_anti_affinity_starts_whole_or_not_at_all(engine):
    assert placed(run(engine, node("a1"), node("a2"), job("web", APART, 3, gang=True))) == []
    assert placed(run(engine, node("a3"))) == ["a1", "a2", "a3"]


def test_a_gang_spreads_among_its_own_members(engine):
    decisions = run(engine, node("a1"), node("a2"), node("a3"), node("b1"), job("web", EVEN, 8, gang=True))
    assert Counter(name[0] for name in placed(decisions)) == {"a": 4, "b": 4}


def test_a_gang_that_keeps_together_finds_the_zone_with_room(engine):
    decisions = run(engine, node("a1", 2), node("b1", 2), node("b2", 2), job("web", TOGETHER, 4, gang=True))
    assert placed(decisions) == ["b1", "b1", "b2", "b2"]


def test_followers_are_planned_after_the_member_that_they_follow(engine):
    leader = TaskGroup(ONE_CORE, constraints=Constraints(WEB))
    followers = TaskGroup(ONE_CORE * 2, 2, constraints=replace(TOGETHER, identity=Identity()))
    gang = Submit(at=0, id="gang", queue="root.guest", gang=True, tasks=[followers, leader])
    assert placed(run(engine, node("a1", 4), node("b1", 3), node("b2", 2), gang)) == ["b1", "b1", "b2"]


def test_a_gang_reserves_only_nodes_that_its_members_could_take_together(engine):
    run(engine, node("a1", 4), node("a2", 1), job("filler", None, 5), job("web", APART, 2, gang=True))
    run(engine, at=3000)
    assert engine.explain("web").waits[0].reserved_nodes == ("a1", "a2")


def test_a_member_takes_over_its_hold_without_clashing_with_it(engine):
    run(engine, node("a1"), node("a2"), job("web", APART, 2, gang=True, role="worker", hold=True))
    assert placed(run(engine, job("other", Constraints(WEB)))) == []
    assert placed(run(engine, job("web", APART, 2, role="worker"))) == ["a1", "a2"]


CONFLICTS = {
    "its own anti-affinity": (APART, Constraints(WEB)),
    "the victim's anti-affinity": (Constraints(WEB), APART),
    "spread": (EVEN, Constraints(WEB)),
    "port": (Constraints(ports=(HostPort(80),)),) * 2,
    "volume": (Constraints(volumes=(Volume("data", exclusive="cluster"),)),) * 2,
}


@pytest.mark.parametrize(("preemptor", "victim"), CONFLICTS.values(), ids=CONFLICTS)
def test_preemption_cures_a_conflict_by_evicting_only_its_cause(engine, preemptor, victim):
    run(engine, node("a1"), job("in-the-way", victim), job("bystander", None, 2), node("b1", cores=0))
    assert placed(run(engine, job("preemptor", preemptor, queue="root.owner"))) == []
    (eviction,) = (each for each in run(engine, at=31) if isinstance(each, Preempt))
    assert eviction.job == "in-the-way"
    assert placed(run(engine, End(at=31, job=eviction.job, task=eviction.task))) == ["a1"]


@pytest.mark.parametrize("order", ["fair", "binpacking"])
@pytest.mark.parametrize("seed", range(25))
def test_each_task_gets_the_best_node_that_its_rules_allow_and_none_waits_needlessly(order, seed):
    random, engine = Random(seed), Engine(load_policy(QUEUES % order))
    kinds = [random_constraints(random) for _ in range(4)]
    nodes, asked, waiting, running = {}, {}, Counter(), {}

    def choices(task):
        neighbours = [(asked[name], nodes[where]) for (name, _), where in running.items()]
        load = Counter(running.values())
        return sorted(
            (-preference(task, site), load[name] * (1 if order == "fair" else -1), name)
            for name, site in nodes.items()
            if load[name] < 3 and not exclusion(task, site) and admits(task, site, nodes.values(), neighbours)
        )

    for step in range(70):
        name, roll = f"n{random.randrange(10)}", random.random()
        if roll < 0.2 or step < 8:
            event = nodes[name] = random_node(random, name, capacity=ONE_CORE * 3)
        elif roll < 0.25 and name in nodes and name not in running.values():
            event = RemoveNode(at=0, id=nodes.pop(name).id)
        elif roll < 0.6 and running:
            event = End(*(ended := random.choice(list(running))), at=0)
            del running[ended]
        else:
            event = job(f"job-{step}", random.choice(kinds), random.randint(1, 3))
            asked[event.id], waiting[event.id] = event.tasks[0].constraints, event.tasks[0].count
        for decision in run(engine, event):
            if isinstance(decision, Place):
                assert decision.node == choices(asked[decision.job])[0][-1]
                running[decision.job, decision.task] = decision.node
                waiting[decision.job] -= 1
        assert not any(map(choices, {asked[name] for name in +waiting}))


@pytest.mark.parametrize("seed", range(15))
def test_members_of_random_gangs_obey_their_rules(engine, seed):
    random = Random(seed)
    nodes = {name: random_node(random, name, capacity=ONE_CORE * 4) for name in map(str, range(8))}
    run(engine, *nodes.values())
    asked, neighbours = {}, []
    for name in map(str, range(12)):
        asked[name] = random_constraints(random)
        for decision in run(engine, job(name, asked[name], 3, gang=True)):
            if isinstance(decision, Place):
                task, site = asked[decision.job], nodes[decision.node]
                assert not exclusion(task, site) and admits(task, site, nodes.values(), neighbours)
                neighbours.append((task, site))
    assert neighbours and len(neighbours) % 3 == 0
