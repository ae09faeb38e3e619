"""More or less demand of the same kind: jobs are repeated or left out, and keep their times."""

from collections import defaultdict
from collections.abc import Container, Iterable
from copy import copy
from typing import TYPE_CHECKING

from msgspec.structs import replace

from moorage.model.errors import MoorageError
from moorage.model.events import Cancel, End, Event, Finish, Requeue, Submit, Update
from moorage.simulator.input.workload import Workload, unplaced

if TYPE_CHECKING:
    from moorage.simulator.input.traces.trace import Trace

MAX_JOBS = 10_000_000


def scale_trace(trace: "Trace", load: float) -> "Trace":
    sizes = {
        job.id: (job.queue, (job.gpus > 0, (job.gpus or job.cpus or job.memory) * job.copies * (job.duration or 1)))
        for job in trace.jobs
    }
    copies, scaled = _copies(sizes, load), copy(trace)
    scaled.jobs = [replace(job, id=name, wait=None) for job in trace.jobs for name in copies[job.id]]
    scaled.notes = [*trace.notes, _note(load, len(trace.jobs), len(scaled.jobs))]
    return scaled


def scale_workload(workload: Workload, load: float) -> Workload:
    sizes = {
        event.id: (event.queue or "", (False, sum(group.count * (group.duration or 1) for group in event.tasks)))
        for event in reversed(workload.events)
        if type(event) is Submit
    }
    copies = _copies(sizes, load)
    events = [each for event in workload.events for each in _for_each_copy(event, copies)]
    note = _note(load, len(sizes), sum(map(len, copies.values())))
    return replace(workload, events=events, notes=(*workload.notes, note))


def _copies(sizes: dict[str, tuple[str, tuple[bool, float]]], load: float) -> dict[str, list[str]]:
    """The ids of each job's copies. Going by size within a queue scales each queue's work as well as its jobs."""
    if len(sizes) * load > MAX_JOBS:
        raise MoorageError(f"--load {load:g} would make more than {MAX_JOBS:,} jobs")
    copies, owed = {}, defaultdict[str, float](lambda: 0.5)
    for job in sorted(sizes, key=sizes.__getitem__, reverse=True):
        count, owed[sizes[job][0]] = divmod(round(owed[sizes[job][0]] + load, 9), 1)
        copies[job] = [job if not number else _unused(f"{job}+{number}", sizes) for number in range(int(count))]
    if not any(copies.values()):
        raise MoorageError(f"--load {load:g} leaves no job")
    return copies


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "+"
    return name


def _for_each_copy(event: Event, copies: dict[str, list[str]]) -> Iterable[Event]:
    if isinstance(event, Submit):
        waiting = list(map(unplaced, event.tasks))
        return (event if name == event.id else replace(event, id=name, tasks=waiting) for name in copies[event.id])
    if isinstance(event, End | Requeue):
        number = event.task.removeprefix(event.job)
        return (
            replace(event, job=name, task=event.task if number == event.task else name + number)
            for name in copies.get(event.job, ())
        )
    if isinstance(event, Cancel | Finish | Update):
        return (replace(event, job=name) for name in copies.get(event.job, ()))
    return [event]


def _note(load: float, before: int, after: int) -> str:
    verb = "repeated" if load > 1 else "left out"
    return f"For a load of {load:g}, jobs of every queue and size are {verb}: {after:,} in place of {before:,}."
