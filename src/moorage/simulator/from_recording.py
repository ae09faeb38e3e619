"""Converts a recording to a workload, so that it can run under another configuration or on other nodes.

A recording says when each task ended, which is true only of the schedule that it had. Under another, what stays true is
how long each task ran.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from moorage.engine.views.jobs import has_tasks, next_task_number
from moorage.model.decisions import Decision, Drop
from moorage.model.events import Cancel, Dependency, End, Event, Finish, Requeue, Slice, Submit, TaskGroup, Update
from moorage.model.text.wording import counted
from moorage.simulator.input.workload import Workload
from moorage.simulator.simulation import Simulation

TaskKey = tuple[str, str]
_NOTE = "Each task of the recording runs for as long as it did; one whose end was not recorded runs for ever."


def with_recorded_durations(workload: Workload) -> Workload:
    """The workload itself, unless it is a recording."""
    if not workload.is_recording:
        return workload
    replay = Simulation(workload)
    runs = _RecordedRuns(replay)
    replay.listeners.append(runs.on_decisions)
    replay.run()
    skipped = runs.skipped_jobs()
    events = [runs.with_durations(event) for event in _without_jobs(runs.kept, skipped, runs.started_jobs)]
    notes = [_NOTE]
    if skipped:
        notes.append(f"Left out: {counted(len(skipped), 'job')} that followed others and ended without starting.")
    return replace(workload, events=events, is_recording=False, notes=(*workload.notes, *notes))


def _without_jobs(events: list[Event], skipped: set[str], started: set[str]) -> Iterator[Event]:
    """No simulated task fails, so a job that did start now follows the end of the others, whatever their outcome."""
    inherited: dict[str, list[Dependency]] = {}
    for event in events:
        if isinstance(event, Submit) and event.after:
            after = [each for dependency in event.after for each in inherited.get(dependency.job, [dependency])]
            if event.id in skipped or event.id in started:
                after = [Dependency(job, "any") for job in dict.fromkeys(each.job for each in after)]
            if event.id in skipped:
                inherited[event.id] = after
            event = replace(event, after=tuple(after))
        if _job_of(event) not in skipped:
            yield event


def _job_of(event: Event) -> str | None:
    return event.id if isinstance(event, Submit) else getattr(event, "job", None)


class _RecordedRuns:
    def __init__(self, replay: Simulation) -> None:
        self.kept: list[Event] = []
        """The events that do not follow from the schedule, with a group for each task."""
        self.started_jobs: set[str] = set()
        self._jobs_with_tasks: set[str] = set()
        self._engine, self._accepted = replay.engine, replay.totals.queue_of
        self._starts: dict[TaskKey, float] = {}
        """When the present attempt of each running task began."""
        self._durations: dict[TaskKey, float] = {}

    def on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        if isinstance(event, Submit):
            event = replace(event, tasks=list(self._named(event)))
        if not self._follows_from_schedule(event):
            self.kept.append(replace(event, at=self._engine.now))
        for job in filter(None, {_job_of(event), *(each.job for each in decisions if isinstance(each, Drop))}):
            (self._jobs_with_tasks.add if has_tasks(self._engine, job) else self._jobs_with_tasks.discard)(job)
        for run in self._engine.runs:
            self.started_jobs.add(run.job)
            key = run.job, run.task
            if run.end is None:
                self._starts.setdefault(key, run.start)
            elif run.cause != "resized":
                start = self._starts.pop(key)
                if isinstance(event, End | Finish | Cancel):
                    self._durations[key] = max(0.0, run.end - start)

    def skipped_jobs(self) -> set[str]:
        """Those that followed others and ended without a start, such as the branch of a pipeline that was not taken."""
        followers = {event.id for event in self.kept if isinstance(event, Submit) and event.after}
        return (followers & self._accepted.keys()) - self.started_jobs - self._jobs_with_tasks

    def _follows_from_schedule(self, event: Event) -> bool:
        if isinstance(event, Cancel):
            # A driver clears away a job that has run to its end.
            return event.job in self.started_jobs and event.job not in self._jobs_with_tasks
        if isinstance(event, End):
            return (event.job, event.task) in self._starts
        if isinstance(event, Update):
            return (event.job, event.task.name) in self._starts
        return isinstance(event, Slice | Requeue | Finish)

    def _named(self, submit: Submit) -> Iterator[TaskGroup]:
        number = max(0, next_task_number(self._engine, submit.id) - sum(group.count for group in submit.tasks))
        for group in submit.tasks:
            first, number = number, number + group.count
            if group.name or group.hold:
                yield group
            else:
                yield from (replace(group, count=1, name=f"{submit.id}-{first + n}") for n in range(group.count))

    def with_durations(self, event: Event) -> Event:
        if isinstance(event, Submit):
            return replace(event, tasks=[self._timed(event.id, group) for group in event.tasks])
        return replace(event, task=self._timed(event.job, event.task)) if isinstance(event, Update) else event

    def _timed(self, job: str, group: TaskGroup) -> TaskGroup:
        return replace(group, duration=self._durations.get((job, group.name or "")))
