"""The runs that have started and not yet ended."""

from collections.abc import Iterator

from moorage.engine.engine import Engine
from moorage.engine.state.jobs import RUNNING, TERMINATING, Job
from moorage.engine.state.runs import current_run
from moorage.model.runs import Run


def open_runs(engine: Engine) -> Iterator[Run]:
    """Job by job, in the order of submission."""
    for job in _jobs(engine):
        yield from (current_run(task) for task in job.tasks.values() if task.state in (RUNNING, TERMINATING))


def counted_open_runs(engine: Engine) -> Iterator[tuple[Run, int]]:
    """For totals: of each job's runs that differ only in task, attempt, node and devices, one and their number."""
    for job in _jobs(engine):
        first, count = None, 0
        shape = started = since = gang = None
        for task in job.tasks.values():
            if task.state is not RUNNING and task.state is not TERMINATING:
                continue
            if task.run is not None:
                yield current_run(task), 1
            elif task.started is started and task.shape is shape and task.since is since and task.gang is gang:
                count += 1
            else:
                if first is not None:
                    yield current_run(first), count
                first, count = task, 1
                shape, started, since, gang = task.shape, task.started, task.since, task.gang
        if first is not None:
            yield current_run(first), count


def _jobs(engine: Engine) -> list[Job]:
    return [job for partition in engine.partitions.values() for job in partition.jobs.values() if job.counts_as_running]
