"""Stops the replay of a cluster that is clearly too small. With its deep backlog, it would take the longest of all."""

from moorage.engine.views.jobs import unstarted_tasks
from moorage.simulator.simulation import Simulation

_EVENTS_BETWEEN_CHECKS = 1000


class _TooManyLate(Exception):
    pass


def run_unless_late(simulation: Simulation, wait: float, most_late: float) -> bool:
    """Returns False as soon as more than `most_late` jobs are known to wait longer than `wait`."""
    late: set[str] = set()
    next_check = runs_seen = 0

    def check(now: float) -> None:
        nonlocal next_check, runs_seen
        if simulation.applied < next_check:
            return
        late.update(run.job for run in simulation.ended_runs[runs_seen:] if run.wait > wait)
        late.update(job for job, _, since in unstarted_tasks(simulation.engine) if now - min(since) > wait)
        next_check, runs_seen = simulation.applied + _EVENTS_BETWEEN_CHECKS, len(simulation.ended_runs)
        if len(late) > most_late:
            raise _TooManyLate

    simulation.before_instant = check
    try:
        simulation.run()
    except _TooManyLate:
        return False
    return True
