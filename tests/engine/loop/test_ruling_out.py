"""Ruling classes out, alone or in bulk, only saves visits: the decisions are those of trying every class each time."""

from math import inf
from random import Random

import pytest

from benchmarks.support.mixes import mix
from moorage.engine.backfill import node_reservations, reservations
from moorage.engine.loop import deferred_nodes, failures, retry_limit, round, wakeups
from moorage.engine.preemption import preempt
from moorage.engine.preemption.no_victims import NoVictims
from moorage.model.codec import event_from
from moorage.simulator import simulate

MIXES = (
    "racks+avoid+limits",
    "hosts+own-volumes+zonal",
    "one-host+apps+limits",
    "gangs+launcher+apps+limits",
    "gangs+zone-apart+ports",
    "gangs+own-volumes+racks",
    "wide-gangs+launcher+guarantees",
    "zone-apart+guarantees+stream",
    "own-volumes+guarantees+maxima",
    "gangs+apps+guarantees",
    "gangs+launcher+evict-lower+priorities+volumes",
)
RARE_CASES = {
    "a quota refuses what a reservation has kept off a node": ("apart+hosts+own-volumes+parent-maxima", 77, 160),
    "a parent's maximum makes a guaranteed type short": ("guarantees+parent-maxima+racks", 73, 160),
    "it does so for the larger of two tasks": ("few-users+gangs+guarantees+limits+parent-maxima", 30313, 160),
    "a start makes a gang short of a guaranteed type": ("apart+gangs+guarantees+zone-apart", 110, 160),
    "a task's two rules close different nodes": ("apart+own-volumes+ports+priorities", 4558, 160),
    "victims detach volumes as a round ends": ("evict-lower+guarantees+own-volumes+ports+wide-gangs", 10043, 220),
}
"""Each has its mix, a seed and a number of jobs."""


def lift_the_limits_on_a_round(monkeypatch):
    monkeypatch.setattr(reservations, "MAX_CONSIDERED", inf)
    monkeypatch.setattr(node_reservations, "MAX_HOLDERS", inf)
    monkeypatch.setattr(deferred_nodes, "MAX_REVIEWED", inf)
    monkeypatch.setattr(retry_limit, "MAX_RETRIES", inf)
    monkeypatch.setattr(round, "MAX_STARTS_RETRIED", inf)


def remember_nothing(monkeypatch):
    catch_up, try_preempt = wakeups.Wakeups.catch_up, preempt.try_preempt
    monkeypatch.setattr(wakeups.Wakeups, "catch_up", lambda self: (catch_up(self), self._candidates.forget(-1)))
    monkeypatch.setattr(preempt, "try_preempt", lambda *args: try_preempt(*args) and NoVictims())
    monkeypatch.setattr(failures, "MIN_CANDIDATES_GENERALISED", inf)
    monkeypatch.setattr(round, "MIN_FAILURES_IN_A_ROW", inf)


def some_events(traits, seed, jobs):
    events = list(mix(f"small+{traits}")(Random(seed), 1))
    return [event_from(each) for each in events if each["type"] != "job" or int(each["id"][1:]) < jobs]


@pytest.mark.parametrize(
    ("traits", "seed", "jobs"),
    [*((traits, 1, 160) for traits in MIXES), *RARE_CASES.values()],
    ids=[*MIXES, *RARE_CASES],
)
def test_the_decisions_are_those_of_an_engine_that_remembers_no_obstacle(traits, seed, jobs, monkeypatch):
    lift_the_limits_on_a_round(monkeypatch)
    events = some_events(traits, seed, jobs)
    remembered = simulate(events).decisions
    remember_nothing(monkeypatch)
    assert len(remembered) > jobs and simulate(events).decisions == remembered
