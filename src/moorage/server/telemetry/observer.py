"""Collects the event log and the counters. Memory is bounded, and an idle engine costs nothing."""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from moorage.engine.views.partitions import admitted_jobs
from moorage.model.decisions import Decision, Place, Preempt, RejectConfig
from moorage.model.events import Configure, Event, Slice
from moorage.runtime.loop import Runtime
from moorage.server.telemetry.counters import Counters
from moorage.server.telemetry.event_builder import EventBuilder
from moorage.server.telemetry.event_log import EventLog

MINUTES_KEPT = 1440


class MinuteCount(Struct, frozen=True, gc=False):
    """What was running at the end of a minute in which something changed."""

    minute: int
    jobs: int
    tasks: int


class Observer:
    """A listener for a runtime or a simulation."""

    def __init__(self, runtime: Runtime, times_slices: bool = True) -> None:
        self._runtime, self._engine, self._times_slices = runtime, runtime.engine, times_slices
        self.event_log = EventLog()
        self.counters = Counters()
        self.event_builder = EventBuilder(runtime.engine, self.event_log, self.counters, runtime.outcomes)
        self.minute_counts: deque[MinuteCount] = deque(maxlen=MINUTES_KEPT)
        self.config_error: str | None = None
        """Why the engine refused the latest configuration, if it did."""
        self.version = 0
        """Incremented by every event, so that cached pages can be revalidated."""

    def __call__(self, event: Event, decisions: Sequence[Decision]) -> None:
        self.version += 1
        if type(event) is Slice and self._times_slices:
            self._time_slice(max(0.0, self._runtime.now() - event.at), decisions)
        elif type(event) is Configure:
            self.config_error = next((each.reason for each in decisions if type(each) is RejectConfig), None)
        self.event_builder.on_decisions(event, decisions)
        if decisions:
            self._count_minute(int(self._engine.now // 60))

    def _count_minute(self, minute: int) -> None:
        if self.minute_counts and self.minute_counts[-1].minute == minute:
            self.minute_counts.pop()
        tasks = self.counters.tasks["allocated"] - self.counters.tasks["released"]
        self.minute_counts.append(MinuteCount(minute, admitted_jobs(self._engine), tasks))

    def _time_slice(self, seconds: float, decisions: Sequence[Decision]) -> None:
        self.counters.slices.add(seconds)
        kinds = list(map(type, decisions))
        if Preempt in kinds:
            self.counters.preemptions.add(seconds)
        elif starts := kinds.count(Place):
            self.counters.starts.add(seconds / starts)
