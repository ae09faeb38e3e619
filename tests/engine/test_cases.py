"""The scenarios of tests/cases, with the accounting and every placement checked at each step."""

from collections import Counter

import pytest

from moorage.model.codec import event_from
from moorage.model.decisions import Accept, Preempt, Reject, RejectConfig
from tests.engine.support.harness import World
from tests.support import read_cases


def holds(world, key, expected):
    running, starts = world.running(), world.starts()
    tables = {
        "running": running,
        "running_on": Counter(run.node for run in world.runs.values()),
        "preempted": Counter(eviction.job for eviction in world.decided(Preempt)),
        "queue": {accept.job: accept.queue for accept in world.decided(Accept)},
    }
    if key in tables:
        return all(tables[key].get(name, 0) == value for name, value in expected.items())
    return {
        "rejected": lambda: sorted(reject.job for reject in world.decided(Reject)) == sorted(expected),
        "config_rejected": lambda: len(world.decided(RejectConfig)) == expected,
        "preempted_total": lambda: len(world.victims()) == expected,
        "running_one_of": lambda: {job: running[job] for job in expected[0]} in expected,
        "started_between": lambda: all(early <= starts.get(job, -1) <= late for job, (early, late) in expected.items()),
        "devices_one_of": lambda: all(
            sorted(world.runs[task].devices if task in world.runs else ()) in options
            for task, options in expected.items()
        ),
    }[key]()


@pytest.mark.parametrize("name", ["yunikorn", "yunikorn-defects", "promises", "numa", "full-cluster"])
def test_cases(name):
    cases = read_cases(name)
    failures = []
    for case in cases:
        events = sorted((event_from(fields) for fields in case["events"]), key=lambda event: event.at)
        happening = [event for event in events if event.at <= case["until"]]
        world = World(happening, checked=len(events) < 100).until(case["until"])
        failures += [(case["name"], key) for key, value in case["expect"].items() if not holds(world, key, value)]
    assert cases and not failures
