"""Where every node is a pool of its own, a round works out only some reservations. None is lost by that."""

import pytest

from moorage.engine.loop.deferred_nodes import REVIEW_SECONDS
from tests.engine.support.builders import cancel, config, job, node
from tests.engine.support.harness import World

HOSTS = range(40)


def on_host(name, host, **fields):
    return job(f"{name}{host}", selector={"host": [f"n{host}"]}, **fields)


def reserved_hosts(**small):
    """Each host has a task until 1,000 s, a large job that reserves it, and from 100 s a small job behind that."""
    events = [config(), *(node(f"n{host}", cpu=4, labels={"host": f"n{host}"}) for host in HOSTS)]
    events += [on_host("old", host, cpu=2, time_limit=1000) for host in HOSTS]
    events += [on_host("large", host, cpu=4, time_limit=50) for host in HOSTS]
    return World(events, [on_host("small", host, at=100, cpu=1, **small) for host in HOSTS])


@pytest.mark.parametrize(("time_limit", "start"), [(900, 100), (901, 1050)])
def test_each_of_many_reservations_holds_and_is_backfilled(time_limit, start):
    starts = reserved_hosts(time_limit=time_limit).until().starts()
    assert {(starts[f"large{host}"], starts[f"small{host}"]) for host in HOSTS} == {(1000, start)}


@pytest.mark.parametrize("host", [0, 20, 39])
def test_what_a_cancelled_holder_has_held_back_starts_at_once(host):
    world = reserved_hosts().apply(cancel(f"large{host}", at=120)).until(999)
    assert {name: at for name, at in world.starts().items() if at} == {f"small{host}": 120}


@pytest.mark.parametrize("host", [0, 20, 39])
def test_a_new_job_that_outranks_a_holder_starts_at_once(host):
    world = reserved_hosts().apply(on_host("urgent", host, at=120, cpu=1, priority=1))
    assert world.starts()[f"urgent{host}"] == 120


@pytest.mark.parametrize("host", [0, 20, 39])
def test_a_waiting_job_that_comes_to_outrank_a_holder_starts_within_a_review(host):
    world = reserved_hosts().apply(on_host("small", host, at=120, cpu=64, priority=1)).until(999)
    assert 120 <= world.starts()[f"small{host}"] <= 120 + REVIEW_SECONDS


def test_nothing_is_reviewed_while_nothing_changes():
    world = reserved_hosts().until(100 + 3 * REVIEW_SECONDS)
    assert world.engine.next_wakeup() > 1000
