"""The runs that have started and not yet ended."""

from moorage.engine.engine import Engine
from moorage.model.runs import Run


def open_runs(engine: Engine) -> list[Run]:
    """Job by job, in the order of submission."""
    return [
        run
        for partition in engine.partitions.values()
        for job in partition.jobs.values()
        if job.counts_as_running
        for task in job.tasks.values()
        if (run := task.run) is not None
    ]
