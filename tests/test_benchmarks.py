"""The headline benchmarks run from a clone, and their audit finds what it should."""

import random

import pytest

from benchmarks import bursts
from benchmarks.support.audit import Violation, audit
from benchmarks.support.command import simulate
from benchmarks.support.events import config, job, node


@pytest.mark.parametrize("kind", bursts.KINDS)
def test_a_small_burst_of_each_kind_passes_the_audit(kind):
    events = list(bursts.KINDS[kind](random.Random(1), 0.05))
    assert audit(events, simulate(events)[0])["place"] >= 100


@pytest.mark.parametrize(
    ("placed", "message"), [(["j0-0", "j0-1"], "over its maximum"), ([], "waits although it fits")]
)
def test_the_audit_refuses_an_overfull_node_and_an_idle_one(placed, message):
    events = [config([{"name": "a"}]), node(0, vcore=1), job(0, "root.a", [{"count": 2, "resources": {"vcore": 1}}])]
    with pytest.raises(Violation, match=message):
        audit(events, [{"type": "place", "at": 0, "job": "j0", "task": task, "node": "n0"} for task in placed])
