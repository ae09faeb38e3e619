"""Converts a recording to a workload, so that it can run under another configuration or on other nodes.

A recording says when each task ended, which is true only of the schedule that it had. Under another, what stays true is
how long each task ran.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from moorage.engine.views.jobs import next_task_number
from moorage.model.decisions import Decision
from moorage.model.events import Cancel, End, Event, Finish, Requeue, Slice, Submit, TaskGroup, Update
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
    events = [runs.with_durations(event) for event in runs.kept]
    return replace(workload, events=events, is_recording=False, notes=(*workload.notes, _NOTE))


class _RecordedRuns:
    def __init__(self, replay: Simulation) -> None:
        self.kept: list[Event] = []
        """The events that do not follow from the schedule, with a group for each task."""
        self._engine = replay.engine
        self._starts: dict[TaskKey, float] = {}
        """When the present attempt of each running task began."""
        self._durations: dict[TaskKey, float] = {}

    def on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        if isinstance(event, Submit):
            event = replace(event, tasks=list(self._named(event)))
        if not self._follows_from_schedule(event):
            self.kept.append(replace(event, at=self._engine.now))
        for run in self._engine.runs:
            key = run.job, run.task
            if run.end is None:
                self._starts.setdefault(key, run.start)
            elif run.cause != "resized":
                start = self._starts.pop(key)
                if isinstance(event, End | Finish | Cancel):
                    self._durations[key] = max(0.0, run.end - start)

    def _follows_from_schedule(self, event: Event) -> bool:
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
