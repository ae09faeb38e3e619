"""What preemption, reservations and backfill holds, on random clusters."""

from collections import Counter

import pytest
from msgspec.structs import replace

from moorage.model.decisions import Nominate, Place, Preempt
from tests.engine.support import builders, explanation_oracle
from tests.engine.support.generators import EVERYTHING, LEAVES, EventGenerator, over_seeds
from tests.engine.support.harness import World
from tests.engine.support.preemption_oracle import PreemptionOracle

SHUTDOWNS = (10, 30, 200)


def generator_for(seed):
    return EventGenerator(seed, frozenset({"preemption", "devices"} if seed % 2 else {"preemption"}))


def endless(job):
    groups = [replace(group, duration=None, time_limit=None) for group in job.tasks]
    return replace(job, tasks=groups, patience=None)


def contest(generator):
    """Queue after queue arrives with work that never ends, and the configuration changes once on the way."""
    events, now = [generator.config(), *map(generator.node, generator.node_ids[:4])], 0
    del generator.node_ids[4:]
    for turn, leaf in enumerate(generator.sample(LEAVES, 4)):
        generator.leaves = [leaf]
        for number in range(3 if turn < 2 else 0):
            events.append(builders.job(f"early{turn}{number}", at=now, queue=leaf, count=3, **generator.request()))
        for number in range(generator.randint(2, 4)):
            now += generator.choice((0, 5, 40))
            events.append(endless(generator.job(f"j{turn}{number}", now)))
    return [*events, generator.config(now + generator.choice((20, 500)))], generator.choice(SHUTDOWNS)


def is_stable_and_live(seed):
    events, shutdown = contest(generator_for(seed))
    oracle = PreemptionOracle(*events, shutdown=shutdown).until(10_000)
    evictions = len(oracle.victims())
    assert len(oracle.until(20_000).victims()) == evictions, "evictions go on"
    oracle.demand_liveness()
    explanation_oracle.explanations(oracle)
    return oracle.plans_checked


def is_stable_with_holds_and_constraints(seed):
    events, shutdown = contest(EventGenerator(seed, EVERYTHING))
    world = World(*events, shutdown=shutdown, checked=False).until(10_000)
    decisions = len(world.log)
    assert len(world.until(20_000).log) == decisions, "it never comes to rest"
    return Counter(eviction.cause for eviction in world.decided(Preempt))


def is_allowed_under_churn(seed):
    generator = generator_for(seed)
    return PreemptionOracle(*generator.script(40), shutdown=generator.choice(SHUTDOWNS)).plans_checked


def starts_when_its_victims_leave(seed):
    """With no report in between, a preemptor starts once all that was terminating at its nomination has left."""
    events, shutdown = contest(generator_for(seed))
    events = [event for event in events[:-1] if not any(group.node for group in getattr(event, "tasks", ()))]
    world = World(*events, shutdown=shutdown).until(5000)
    due = {}
    for decision in world.log:
        if isinstance(decision, Nominate) and decision.node:
            due.setdefault(decision.task, decision.at + shutdown)
        elif isinstance(decision, Place):
            assert decision.at <= due.pop(decision.task, decision.at), f"{decision.task} starts late"
    assert not due
    return Counter(eviction.cause for eviction in world.decided(Preempt))


@pytest.mark.parametrize(
    ("holds", "seeds"),
    [(is_stable_and_live, 80), (is_allowed_under_churn, 30), (is_stable_with_holds_and_constraints, 40)],
)
def test_preemption_is_sufficient_minimal_fair_stable_and_live(holds, seeds):
    plans = over_seeds(holds, seeds)
    assert min(plans[cause] for cause in ("guarantee", "required-node", "quota")) > 0, plans


def test_nominated_capacity_is_taken_by_nobody_else():
    assert over_seeds(starts_when_its_victims_leave, 60)["guarantee"] > 20


def busy_queue(seed, timed):
    """One queue in which small tasks keep coming, and a large task or gang arrives among the first."""
    generator = EventGenerator(seed, frozenset({"devices"} if seed % 2 else ()))
    ids = generator.node_ids[:4]
    events = [builders.config(nodes=generator.choice(("fair", "binpacking"))), *map(generator.node, ids)]

    def small(number):
        seconds = generator.choice((40, 90, 150, 300))
        size = {"cpu": generator.choice((1, 1, 2))} | generator.some(gpu=(5, (1,)), mem=(3, (1, 2)))
        limit = {"time_limit": seconds * generator.choice((1, 1, 2))} if timed else {}
        return builders.job(f"small{number}", at=number * 15, count=2 * len(ids), duration=seconds, **size, **limit)

    members = [
        builders.tasks(cpu=4, duration=100, **generator.some(mem=(3, (8,))))
        for _ in range(generator.randint(1, len(ids)))
    ]
    if len(members) > 1 and generator.one_in(2):
        members[-1:] = [builders.tasks(cpu=3, duration=100), builders.tasks(cpu=1, duration=100)]
    large = builders.job("large", *members, at=1, gang=len(members) > 1)
    return [*events, small(0), large, *map(small, range(1, 30))]


def does_not_starve(seed):
    """Once it may reserve, it waits for at most the longest of the small tasks."""
    world = World(*busy_queue(seed, timed=False), checked=False).until(1000)
    if "large" not in world.starts() and world.wait("large").cause.never:
        assert "large" not in world.until().starts()
        return {}
    first_small_ones = max([61, *(place.at for place in world.decided(Place) if place.job == "small0")])
    assert world.starts().get("large", 1000) <= first_small_ones + 300
    return {"waited": world.starts()["large"] > 61}


def is_not_delayed(seed):
    world, expected = World(checked=False), {}
    for event in busy_queue(seed, timed=True):
        world.apply(event)
        for job in world.engine.partitions["default"].jobs.values():
            if job.priority is not None:
                wait = world.wait(job.id)
                expected.setdefault(wait.tasks[0] if wait.reserved_nodes else None, wait.expected_start)
                break
    expected.pop(None, None)
    started = {place.task: place.at for place in world.until().decided(Place)}
    late = {task: (start, started[task]) for task, start in expected.items() if start and started[task] > start}
    assert not late
    return {"expected": len(expected), "backfilled": sum(1 < at < started.get("large-0", 0) for at in started.values())}


def test_large_work_does_not_starve():
    assert over_seeds(does_not_starve, 30)["waited"] > 10


def test_backfill_never_delays_a_known_start():
    seen = over_seeds(is_not_delayed, 20)
    assert seen["expected"] > 50 and seen["backfilled"] > 20
