"""Holds and dependencies when a recording is scheduled anew, and when a workload's load is scaled."""

import pytest
from msgspec.structs import replace

from moorage.model.events import Cancel, Dependency, End, Slice, UpdateJob
from moorage.simulator.from_recording import with_recorded_durations
from moorage.simulator.input.load import scale_workload
from moorage.simulator.input.workload import workload_from_events
from moorage.simulator.simulation import Simulation
from tests.simulator.support.workloads import config, job, node, queues


def after(submit, earlier, on="success"):
    return replace(submit, after=(Dependency(earlier, on),))


def runs(workload):
    simulation = Simulation(workload)
    simulation.run()
    return {run.task: (run.start, run.end) for run in simulation.ended_runs}


def test_a_recorded_pipeline_takes_the_same_branch_on_a_smaller_cluster():
    events = [
        node(cores=2),
        config(queues(a=0)),
        job("other"),
        job("train"),
        after(job("publish"), "train"),
        after(job("alert"), "train", "failure"),
        after(job("tidy"), "publish", "any"),
        Slice(at=0),
        End("other", "other-0", at=10),
        End("train", "train-0", outcome="failed", at=10),
        Cancel("train", at=10),
        Slice(at=10),
        End("alert", "alert-0", at=11),
        End("tidy", "tidy-0", at=12),
    ]
    workload = with_recorded_durations(workload_from_events(events))
    smaller = replace(workload, events=[node(cores=1), *workload.events[1:]])
    assert runs(smaller) == {"other-0": (0, 10), "train-0": (10, 20), "alert-0": (20, 21), "tidy-0": (21, 23)}
    assert "Left out: 1 job that followed others and ended without starting." in workload.notes


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (2, {"x-0": (5, 7), "x+1-0": (5, 7), "y-0": (7, 8), "y+1-0": (7, 8)}),
        (0.5, {"y-0": (0, 1)}),
    ],
)
def test_scaled_jobs_are_released_and_ended_and_follow_what_is_left(load, expected):
    first = replace(job("x", name="x-0"), held=True)
    second = after(job("y", count=1, duration=1.5), "x")
    ends = End("x", "x-0", at=7), UpdateJob("y", time_limit=1, at=0)
    events = [node(cores=4), first, second, UpdateJob("x", held=False, at=5), *ends]
    assert runs(scale_workload(workload_from_events(events), load)) == expected
