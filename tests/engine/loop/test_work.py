"""The work that scheduling takes, counted in function calls: it must not grow with the backlog."""

import sys
from itertools import islice
from random import Random

import pytest

from benchmarks.support.mixes import mix
from moorage.engine.backfill import earliest_start
from moorage.engine.backfill.reservations import Reservations
from moorage.engine.engine import Engine
from moorage.engine.state import node_set
from moorage.engine.state.node import Node
from moorage.model.codec import event_from
from moorage.model.decisions import Place, Preempt
from moorage.model.events import Configure, End
from moorage.runtime.loop import SLICE_BUDGET
from moorage.simulator import simulate
from tests.engine.support import builders

FILLS_THE_CLUSTER = 450
ENDS = 100


def calls_of(work):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        result = work()
    finally:
        sys.setprofile(None)
    return calls, result


def full_cluster(traits, waiting):
    """An engine with about so many jobs waiting, and the tasks that it runs."""
    events = map(event_from, mix(traits)(Random(1), 1 + waiting // 2000))
    engine = Engine()
    for event in islice(events, 101 + FILLS_THE_CLUSTER + waiting):
        engine.apply(event)
    return engine, [place for place in engine.schedule(0) if type(place) is Place]


def calls_for_each_start(traits, waiting):
    engine, running = full_cluster(traits, waiting)
    Random(2).shuffle(running)

    def end_some(first):
        starts = 0
        for at in range(first, first + ENDS):
            ended = running.pop(0)
            engine.apply(End(at=at, job=ended.job, task=ended.task))
            running.extend(started := [place for place in engine.schedule(at) if type(place) is Place])
            starts += len(started)
        return starts

    end_some(100)  # Timers fire once for each job, and indexes are made at their first use.
    calls, starts = calls_of(lambda: end_some(100 + ENDS))
    return calls / starts


@pytest.mark.parametrize(
    "traits",
    [
        *("limits+priorities+maxima", "user-fair+user-limits", "responsive+few-users+limits", "pools+apart+ports"),
        *("job-limits", "evict-lower+apart", "racks+avoid", "hosts+own-volumes", "gangs+launcher"),
    ],
)
def test_a_start_takes_about_as_much_work_with_thirty_times_the_backlog(traits):
    assert calls_for_each_start(traits, 10_000) < 2 * calls_for_each_start(traits, 300)


@pytest.mark.parametrize(
    "traits", ["queues+maxima+limits+priorities", "pools+limits+maxima", "user-fair+maxima+limits"]
)
def test_what_a_quota_holds_back_between_rounds_it_would_hold_back_in_each(traits, monkeypatch):
    events = list(map(event_from, mix(traits)(Random(5), 1)))
    remembered = simulate(events).decisions
    monkeypatch.setattr(Reservations, "outlasts_the_round", lambda *_: False)
    assert simulate(events).decisions == remembered


def test_a_task_that_avoids_nodes_of_its_own_choice_does_not_test_every_node(monkeypatch):
    tested, exclusion = [], Node.exclusion
    monkeypatch.setattr(Node, "exclusion", lambda *args: tested.append(args) or exclusion(*args))
    events = list(map(event_from, islice(mix("big+avoid")(Random(1), 1), 1001 + 300)))
    decisions = simulate(events, until=0).decisions
    assert len(tested) < 1000
    monkeypatch.setattr(node_set, "MAX_NODES_AVOIDED", 0)
    assert simulate(events, until=0).decisions == decisions and len(tested) > 100_000


def test_a_reservation_compares_few_of_the_nodes_whose_tasks_end_at_one_time(monkeypatch):
    compared, earliest_among = set(), earliest_start.earliest_among

    def note_nodes(partition, unit, nodes, held):
        compared.update(nodes)
        return earliest_among(partition, unit, nodes, held)

    monkeypatch.setattr(earliest_start, "earliest_among", note_nodes)
    old, large = builders.job("old", count=6000, cpu=1, time_limit=1000), builders.job("large", cpu=4)
    events = builders.config(), *builders.nodes(*[4] * 2000), old, large, builders.job("small", at=100, cpu=1)
    assert simulate(events, until=100).decisions[-1].job == "small"
    assert 0 < len(compared) < 4 * earliest_start.MAX_NODES_COMPARED


def test_no_slice_grows_with_the_running_tasks_at_the_first_preemption():
    def longest_slice(nodes):
        queues = builders.config(a=builders.queue(), b=builders.queue(guaranteed=10))
        events = queues, *builders.nodes(*[20] * nodes), builders.job("old", count=20 * nodes, cpu=1)
        engine, steps, decisions = simulate(events).engine, [], []
        engine.apply(builders.job("new", at=100, queue="b", cpu=1, since=0))
        while not decisions and len(steps) < 1000:
            calls, decisions = calls_of(lambda: engine.schedule(100, SLICE_BUDGET))
            steps.append(calls)
        assert type(decisions[0]) is Preempt
        return max(steps)

    assert longest_slice(1500) < 2 * longest_slice(300)


@pytest.mark.parametrize("traits", ["responsive+limits", "gangs+launcher+apps"])
def test_no_slice_grows_with_the_backlog_when_a_node_joins(traits):
    def longest_slice(waiting):
        (engine, _), steps = full_cluster(traits, waiting), []
        engine.apply(builders.node("new", at=1, cpu=64, mem="512Gi"))
        while (due := engine.next_wakeup()) is not None and due <= 1 and len(steps) < 1000:
            steps.append(calls_of(lambda: engine.schedule(1, SLICE_BUDGET))[0])
        return max(steps)

    assert longest_slice(12_000) < 2 * longest_slice(3000)


def test_no_slice_grows_with_the_backlog_when_timers_fire_or_the_configuration_changes():
    engine, _ = full_cluster("limits", 3000)
    user_limits = '"limits": [{"limit": "each", "users": ["*"], "maxapplications": 50}], "name": "root"'
    reload = Configure(at=200, yaml=engine.policy.text.replace('"name": "root"', user_limits))
    steps = [calls_of(lambda: engine.schedule(100, SLICE_BUDGET))[0], calls_of(lambda: engine.apply(reload))[0]]
    while (due := engine.next_wakeup()) is not None and due <= 200 and len(steps) < 1000:
        steps.append(calls_of(lambda: engine.schedule(200, SLICE_BUDGET))[0])
    assert engine.policy.text == reload.yaml and engine.check() == []
    assert 20 < len(steps) < 1000 and max(steps) < 150 * SLICE_BUDGET
