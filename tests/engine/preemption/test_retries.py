"""A failed preemption rules out other waiting work until something changes. That must never cost it a preemption."""

import random
from math import inf

import pytest

from moorage.engine.pending.pending_queue import pending_units
from moorage.engine.planning.commit import after_terminations
from moorage.engine.preemption import preempt
from moorage.engine.preemption.eligibility import is_limited, rights_of
from moorage.engine.preemption.guarantees import claim_of
from moorage.engine.preemption.no_victims import NoVictims
from moorage.engine.preemption.preempt import try_preempt
from moorage.engine.preemption.victim_search import find_eviction
from moorage.engine.victims.victim_index import VictimIndex
from moorage.model.constraints import Constraints, HostPort, Identity, Peers, Requirement, Spread, Volume
from tests.engine.support.builders import config, job, node, queue
from tests.engine.support.harness import World


def rules(generator, kinds):
    """The fields of a task that has some of these kinds of rule, or that others' rules count."""
    app, other = generator.choice("abc"), generator.choice("abc")
    host, zone = (Peers((Requirement("app", values=frozenset(other)),), key) for key in ("host", "zone"))
    choices = {
        "port": {"ports": (HostPort(generator.randint(1, 2)),)},
        "volume": {"volumes": (Volume(f"v{generator.randrange(3)}", exclusive="cluster"),)},
        "disk": {"volumes": (Volume("disk", exclusive=generator.choice(["node", None])),)},
        "host": {"anti_affinity": (host,)},
        "zone": {"anti_affinity": (zone,)},
        "near": {"affinity": (zone,)},
        "spread": {"spread": (Spread(zone),)},
    }
    chosen = {key: rule for kind in kinds if generator.random() < 0.3 for key, rule in choices[kind].items()}
    selector = {"zone": [f"z{generator.randrange(3)}"]} if generator.random() < 0.3 else {}
    return {"constraints": Constraints(Identity(labels={"app": app}), **chosen), "selector": selector}


def full_cluster(seed, jobs, kinds=(), evict_lower=False):
    """Four queues near their guarantees, with a backlog of unlike jobs."""
    generator = random.Random(seed)
    share = generator.choice([20, 24, 30])
    guarantee = generator.choice([share, share, {"cpu": share, "mem": 150}, {"gpu": 6}, {"cpu": share, "gpu": 6}])
    traits = generator.choice([{}, {}, {}, {"evict_lower": "enabled"}, {"max": {"cpu": 40}}])
    above = generator.choice([{}, {}, {"max": {"cpu": 64}}])
    if above and kinds and share == 20:
        above = {"max": {"cpu": 44, "mem": 300}}
    if evict_lower:
        traits, guarantee = traits | {"evict_lower": "enabled"}, generator.choice([guarantee, None])
        above |= generator.choice([{}, {"evict_lower": "enabled"}])
    a, b, x, y = [queue(guaranteed=guarantee, delay="5s", offset=n * (seed % 7 == 0), **traits) for n in range(4)]
    parent = queue(x=x, y=y, **above)
    nodes = (node(f"n{n}", cpu=16, mem=100, gpu=4, labels={"host": f"n{n}", "zone": f"z{n // 2}"}) for n in range(6))
    events = [config(a=a, b=b, p=parent), *nodes]
    priorities, has_gangs = generator.choice([1, 3, 1000]), generator.random() < 0.5
    for number in range(jobs):
        fields = {
            "cpu": generator.randint(1, 8),
            "mem": generator.randint(1, 50),
            "priority": generator.randrange(priorities),
        }
        if isinstance(guarantee, dict) and "gpu" in guarantee:
            fields["gpu"] = generator.choice([0, 1, 1, 2])
        if has_gangs and generator.random() < 0.2:
            fields |= {"count": generator.randint(2, 3), "gang": True}
        if kinds and generator.random() < 0.8:
            fields |= rules(generator, kinds)
        leaf = generator.choice(["a", "b", "p.x", "p.y"])
        at = 0 if leaf in ("a", "p.x") else generator.choice([20, number * 5])
        events.append(job(f"j{number}", at=at, queue=leaf, duration=generator.randint(20, 200), **fields))
    return sorted(events, key=lambda event: event.at)


def could_preempt(partition, unit):
    if not unit.job_entries.pending_class.may_preempt or is_limited(unit):
        return False
    base = after_terminations(partition)
    plans = ((rights, find_eviction(rights)) for rights in rights_of(partition, unit, base, claim_of(unit, base)))
    return any(eviction and not preempt.room_that_is_reserved(rights, eviction) for rights, eviction in plans)


class Watched(World):
    def settle(self):
        super().settle()
        partition = self.engine.partitions["default"]
        for each in partition.jobs.values():
            for unit in pending_units(each):
                assert not could_preempt(partition, unit), f"{unit} could preempt at {self.now}"


@pytest.mark.parametrize("seed", range(12))
def test_at_rest_nothing_that_waits_could_preempt(seed):
    assert Watched(full_cluster(seed, 40), checked=False, shutdown=seed % 3 * 4).until().starts()


def with_rules(world, seed):
    kinds = random.Random(seed).sample(["port", "volume", "disk", "host", "zone", "near", "spread"], 1 + seed % 3)
    events = full_cluster(seed, 40, kinds if seed % 4 else (), evict_lower=seed % 2 == 0)
    return world(events, checked=False, shutdown=seed % 5 % 3 * 4).until()


@pytest.mark.parametrize("seed", range(16))
def test_at_rest_nothing_with_rules_between_tasks_could_preempt(seed):
    assert with_rules(Watched, seed).starts()


@pytest.mark.parametrize("seed", range(16))
def test_the_decisions_are_those_of_trying_every_preemptor_after_every_change(seed, monkeypatch):
    remembered = with_rules(World, seed).log
    monkeypatch.setattr(preempt, "try_preempt", lambda *args: try_preempt(*args) and NoVictims())
    assert with_rules(World, seed).log == remembered


@pytest.mark.parametrize(("ahead", "start"), [(10, 100), (40, 132)])
def test_preemptors_behind_many_that_fail_are_retried_in_turn(ahead, start, monkeypatch):
    monkeypatch.setattr(preempt, "try_preempt", lambda *args: try_preempt(*args) and NoVictims())
    cluster = node("held", cpu=100, labels={"pool": "held"}), node("lent", cpu=4, labels={"pool": "lent"})
    running = [job("fixed", cpu=100, node="held", priority=1), job("borrower", cpu=2, node="lent")]
    running += [job("brief", queue="b", cpu=2, node="lent", duration=100)]
    hopeless = [job(f"j{n}", queue="b", cpu=1 + n, selector={"pool": ["held"]}) for n in range(ahead)]
    last = job("last", queue="b", cpu=4, selector={"pool": ["lent"]})
    world = World(config(a=queue(), b=queue(guaranteed=106)), *cluster, running, hopeless, last).until(1000)
    assert world.starts()["last"] == start and (world.engine.next_wakeup() or inf) > 1100


def test_a_preemptor_acts_at_once_when_a_start_makes_a_queue_borrow():
    queues = config(a=queue(guaranteed=4), b=queue(guaranteed=4), c=queue())
    cluster = node("large", cpu=4), node("small0", cpu=3), node("small1", cpu=3)
    running = job("old", cpu=4), job("brief", queue="c", cpu=1, duration=50)
    world = World(queues, *cluster, *running, job("claim", at=1, queue="b", cpu=4), job("more", at=60, cpu=2))
    assert world.until(1000).starts()["claim"] == 60


def test_the_victims_are_not_indexed_for_preemptors_that_outrank_no_task(monkeypatch):
    indexed, add = [], VictimIndex._add
    monkeypatch.setattr(
        VictimIndex, "_add", lambda index, tasks, *rest: indexed.extend(tasks) or add(index, tasks, *rest)
    )
    queues = config(a=queue(guaranteed=4), b=queue(guaranteed=4))
    urgent = [job(f"a{n}", cpu=1, priority=1000 - n, duration=50 + n % 7) for n in range(400)]
    world = World(queues, node("n", cpu=8), *urgent, job("claim", queue="b", cpu=1), checked=False).until()
    assert len(world.starts()) == 401 and not world.victims() and 0 < len(indexed) < 40


@pytest.mark.parametrize(
    ("seed", "kinds", "evict_lower", "most"),
    [(2, (), False, 4), (4, ("volume",), False, 12), (4, ("host",), False, 10), (8, ("port",), True, 4)],
)
def test_a_deep_backlog_costs_a_few_failed_preemptions_for_each_job(monkeypatch, seed, kinds, evict_lower, most):
    outcomes = []
    monkeypatch.setattr(preempt, "try_preempt", lambda *args: outcomes.append(try_preempt(*args)) or outcomes[-1])
    World(full_cluster(seed, 600, kinds, evict_lower), checked=False).until()
    assert 0 < len(list(filter(None, outcomes))) < most * 600
