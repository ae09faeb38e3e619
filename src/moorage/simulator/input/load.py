"""More or less demand of the same kind: jobs are repeated or left out, and keep their times."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from copy import copy
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from moorage.model.errors import MoorageError
from moorage.model.events import Cancel, Dependency, End, Event, Finish, Requeue, Submit, Update, UpdateJob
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


def _for_each_copy(event: Event, copies: dict[str, list[str]]) -> Iterator[Event]:
    if not isinstance(event, Submit | End | Requeue | Cancel | Finish | Update | UpdateJob):
        yield event
        return
    job = event.id if isinstance(event, Submit) else event.job
    for number, name in enumerate(copies.get(job, ())):
        renamed = partial(_task_name, job, name)
        if isinstance(event, Submit):
            tasks = [replace(unplaced(group), name=group.name and renamed(group.name)) for group in event.tasks]
            after = tuple(_dependencies(event.after, number, copies))
            yield replace(event, id=name, tasks=tasks if number else event.tasks, after=after)
        elif isinstance(event, End | Requeue):
            yield replace(event, job=name, task=renamed(event.task))
        elif isinstance(event, Update):
            yield replace(event, job=name, task=replace(event.task, name=event.task.name and renamed(event.task.name)))
        elif isinstance(event, UpdateJob):
            yield replace(event, job=name, tasks=tuple(map(renamed, event.tasks)))
        else:
            yield replace(event, job=name)


def _task_name(job: str, copy: str, task: str) -> str:
    return copy + task.removeprefix(job) if task.startswith(f"{job}-") else task


def _dependencies(after: Iterable[Dependency], number: int, copies: dict[str, list[str]]) -> Iterator[Dependency]:
    """A copy follows the like copy of the earlier job, or else its last. It does not wait for one that is left out."""
    for dependency in after:
        if earlier := copies.get(dependency.job, [dependency.job]):
            yield replace(dependency, job=earlier[min(number, len(earlier) - 1)])


def _note(load: float, before: int, after: int) -> str:
    verb = "repeated" if load > 1 else "left out"
    return f"For a load of {load:g}, jobs of every queue and size are {verb}: {after:,} in place of {before:,}."
