"""Collects the event log, counters and usage samples. Memory is bounded, and an idle engine costs nothing."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from msgspec import Struct

from moorage.engine.engine import Engine
from moorage.engine.views.partitions import PartitionReader, read_partitions
from moorage.model.decisions import Decision, Place, Preempt
from moorage.model.events import Event, Slice
from moorage.runtime.outcomes import Outcomes
from moorage.server.telemetry.counters import Counters
from moorage.server.telemetry.event_builder import EventBuilder
from moorage.server.telemetry.event_log import EventLog
from moorage.server.telemetry.timeline import Timeline

EVICTIONS_KEPT = 10_000
MINUTES_KEPT = 1440
SAMPLE_SECONDS = 1.0


class MinuteCount(Struct, frozen=True, gc=False):
    """What was running at the end of a minute in which something changed."""

    minute: int
    jobs: int
    tasks: int


class Observer:
    """A listener for a runtime or a simulation."""

    def __init__(self, engine: Engine, outcomes: Outcomes | None = None) -> None:
        self._engine = engine
        self.event_log = EventLog()
        self.counters = Counters()
        self.event_builder = EventBuilder(engine, self.event_log, self.counters, outcomes or Outcomes())
        self.evictions: deque[Preempt] = deque(maxlen=EVICTIONS_KEPT)
        self.timelines: dict[str, Timeline] = {}
        self.minute_counts: deque[MinuteCount] = deque(maxlen=MINUTES_KEPT)
        self.version = 0
        """Incremented by every event, so that cached pages can be revalidated."""
        self._unsampled = asyncio.Event()
        self._sampled_at = -SAMPLE_SECONDS
        self._clock: Callable[[], float] | None = None

    def __call__(self, event: Event, decisions: Sequence[Decision]) -> None:
        self.version += 1
        self._unsampled.set()
        victims = [decision for decision in decisions if type(decision) is Preempt]
        self.evictions += victims
        if self._clock and type(event) is Slice:
            self._time_slice(max(0.0, self._clock() - event.at), decisions, evicted=bool(victims))
        self.event_builder.on_decisions(event, decisions)

    def advance(self, now: float) -> None:
        """A simulation's clock is about to move to `now`."""
        if now >= self._sampled_at + SAMPLE_SECONDS:
            self.sample()

    async def follow(self, clock: Callable[[], float]) -> None:
        """Sample a live engine shortly after it changes, until cancelled."""
        self._clock = clock
        while True:
            await self._unsampled.wait()
            await asyncio.sleep(SAMPLE_SECONDS)
            self.sample()

    def sample(self) -> None:
        """Bring the timelines up to date."""
        if not self._unsampled.is_set():
            return
        self._unsampled.clear()
        now = self._sampled_at = self._engine.now
        partitions = read_partitions(self._engine)
        self.timelines = {each.name: self.timelines.get(each.name) or Timeline() for each in partitions}
        for partition in partitions:
            self.timelines[partition.name].sample(partition, now)
        self._count_minute(int(now // 60), partitions)

    def _count_minute(self, minute: int, partitions: list[PartitionReader]) -> None:
        if self.minute_counts and self.minute_counts[-1].minute == minute:
            self.minute_counts.pop()
        jobs = sum(partition.admitted_jobs for partition in partitions)
        self.minute_counts.append(MinuteCount(minute, jobs, sum(each.allocated_tasks for each in partitions)))

    def _time_slice(self, seconds: float, decisions: Sequence[Decision], evicted: bool) -> None:
        self.counters.slices.add(seconds)
        if evicted:
            self.counters.preemptions.add(seconds)
        elif starts := sum([type(decision) is Place for decision in decisions]):
            self.counters.starts.add(seconds / starts)
