"""Who gains and who loses between two runs."""

from math import inf, isclose
from typing import Literal

from moorage.simulator.output.summary import Summary
from moorage.simulator.output.waits import JobWaits

ALL_QUEUES = "all"
Change = Literal["gains", "loses", "mixed", "same"]


def changes(before: Summary, after: Summary) -> dict[str, Change]:
    """For each queue that has jobs in both runs, and for `ALL_QUEUES`."""
    pairs = {path: (queue, after.queues[path]) for path, queue in before.queues.items() if path in after.queues}
    pairs[ALL_QUEUES] = before.total, after.total
    return {path: _change(a.job_waits, b.job_waits) for path, (a, b) in pairs.items() if a.job_waits and b.job_waits}


def _change(before: JobWaits, after: JobWaits) -> Change:
    """Jobs that do not start outweigh any wait. A difference under a second, or under 1%, is none."""
    if before.not_started != after.not_started:
        return "gains" if after.not_started < before.not_started else "loses"
    pairs = [(before.mean_of_started, after.mean_of_started), (before.p95, after.p95)]
    seconds = [(inf if a is None else a, inf if b is None else b) for a, b in pairs]
    is_shorter = {b < a for a, b in seconds if not isclose(a, b, rel_tol=0.01, abs_tol=1)}
    return "mixed" if len(is_shorter) > 1 else "same" if not is_shorter else "gains" if True in is_shorter else "loses"
