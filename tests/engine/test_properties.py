"""What preemption, reservations and backfill promise, on random clusters."""

from collections import Counter

import pytest
from msgspec.structs import replace

from moorage.model.decisions import Nominate, Place, Preempt
from tests.engine.support import builders, explanation_oracle
from tests.engine.support.generators import EVERYTHING, LEAVES, Chance, over_seeds
from tests.engine.support.harness import World
from tests.engine.support.preemption_oracle import Court

SHUTDOWNS = (10, 30, 200)


def chance_for(seed):
    return Chance(seed, frozenset({"preemption", "devices"} if seed % 2 else {"preemption"}))


def endless(job):
    groups = [replace(group, duration=None, time_limit=None) for group in job.tasks]
    return replace(job, tasks=groups, patience=None)


def contest(chance):
    """Queue after queue arrives with work that never ends, and the configuration changes once on the way."""
    events, now = [chance.config(), *map(chance.node, chance.node_ids[:4])], 0
    del chance.node_ids[4:]
    for turn, leaf in enumerate(chance.sample(LEAVES, 4)):
        chance.leaves = [leaf]
        for number in range(3 if turn < 2 else 0):
            events.append(builders.job(f"early{turn}{number}", at=now, queue=leaf, count=3, **chance.request()))
        for number in range(chance.randint(2, 4)):
            now += chance.choice((0, 5, 40))
            events.append(endless(chance.job(f"j{turn}{number}", now)))
    return [*events, chance.config(now + chance.choice((20, 500)))], chance.choice(SHUTDOWNS)


def is_stable_and_live(seed):
    events, shutdown = contest(chance_for(seed))
    court = Court(*events, shutdown=shutdown).until(10_000)
    evictions = len(court.victims())
    assert len(court.until(20_000).victims()) == evictions, "evictions go on"
    court.demand_liveness()
    explanation_oracle.explanations(court)
    return court.filter_cache


def is_stable_with_holds_and_constraints(seed):
    events, shutdown = contest(Chance(seed, EVERYTHING))
    world = World(*events, shutdown=shutdown, checked=False).until(10_000)
    decisions = len(world.log)
    assert len(world.until(20_000).log) == decisions, "it never comes to rest"
    return Counter(eviction.cause for eviction in world.decided(Preempt))


def is_just_under_churn(seed):
    chance = chance_for(seed)
    return Court(*chance.script(40), shutdown=chance.choice(SHUTDOWNS)).filter_cache


def keeps_its_word(seed):
    """With no fact in between, an asker starts as soon as those who were leaving when it was promised room have."""
    events, shutdown = contest(chance_for(seed))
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
    ("promise", "seeds"),
    [(is_stable_and_live, 80), (is_just_under_churn, 30), (is_stable_with_holds_and_constraints, 40)],
)
def test_preemption_is_sufficient_minimal_fair_stable_and_live(promise, seeds):
    plans = over_seeds(promise, seeds)
    assert min(plans[cause] for cause in ("guarantee", "required-node", "quota")) > 0, plans


def test_promised_room_is_taken_by_nobody_else():
    assert over_seeds(keeps_its_word, 60)["guarantee"] > 20


def busy_queue(seed, timed):
    """One queue in which small tasks keep coming, and a large task or gang arrives among the first."""
    chance = Chance(seed, frozenset({"devices"} if seed % 2 else ()))
    ids = chance.node_ids[:4]
    events = [builders.config(nodes=chance.choice(("fair", "binpacking"))), *map(chance.node, ids)]

    def small(number):
        seconds = chance.choice((40, 90, 150, 300))
        size = {"cpu": chance.choice((1, 1, 2))} | chance.some(gpu=(5, (1,)), mem=(3, (1, 2)))
        limit = {"time_limit": seconds * chance.choice((1, 1, 2))} if timed else {}
        return builders.job(f"small{number}", at=number * 15, count=2 * len(ids), duration=seconds, **size, **limit)

    members = [
        builders.tasks(cpu=4, duration=100, **chance.some(mem=(3, (8,)))) for _ in range(chance.randint(1, len(ids)))
    ]
    if len(members) > 1 and chance.one_in(2):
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
    world, promised = World(checked=False), {}
    for event in busy_queue(seed, timed=True):
        world.apply(event)
        for job in world.engine.partitions["default"].jobs.values():
            if job.priority is not None:
                wait = world.wait(job.id)
                promised.setdefault(wait.tasks[0] if wait.reserved_nodes else None, wait.expected_start)
                break
    promised.pop(None, None)
    started = {place.task: place.at for place in world.until().decided(Place)}
    late = {task: (start, started[task]) for task, start in promised.items() if start and started[task] > start}
    assert not late
    return {"promised": len(promised), "backfilled": sum(1 < at < started.get("large-0", 0) for at in started.values())}


def test_large_work_does_not_starve():
    assert over_seeds(does_not_starve, 30)["waited"] > 10


def test_backfill_never_delays_a_known_start():
    seen = over_seeds(is_not_delayed, 20)
    assert seen["promised"] > 50 and seen["backfilled"] > 20
