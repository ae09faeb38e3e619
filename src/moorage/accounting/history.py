"""Records what an engine does, and answers questions about the past.

The listener only appends to lists. About twice a second they become a batch, which a thread writes. While the database
is slow or absent they keep growing; past `MAX_BUFFERED` they are dropped, and the database gets a gap in their place.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from moorage.accounting import lookup, trace
from moorage.accounting.database import Database, HistoryError, Location
from moorage.accounting.rows import job_row
from moorage.accounting.schema import GapRow, JobRow
from moorage.accounting.timeline import Timeline
from moorage.accounting.usage import usage_report
from moorage.accounting.workers import Workers
from moorage.accounting.writer import Batch, write_batch
from moorage.engine.views.jobs import JobReader, find_job
from moorage.engine.views.partitions import admitted_jobs, read_partitions
from moorage.engine.views.runs import open_runs
from moorage.model.decisions import Accept, Decision, Preempt, Reject
from moorage.model.events import End, Event, Submit
from moorage.model.history import TracePart, TraceQuery, UsageQuery, UsageReport
from moorage.model.runs import Run
from moorage.model.views import Sample
from moorage.runtime.loop import Runtime

T = TypeVar("T")

MAX_BUFFERED = 500_000
WRITE_SECONDS = 0.5
SAMPLE_SECONDS = 1.0
RETRY_SECONDS = 2.0
RESTART_SECONDS = 30.0
FLUSH_SECONDS = 3.0
READ_SECONDS = STALLED_SECONDS = 10.0
# How far a crash can move back the end of a run that then ends unseen, and the start of the gap.
HEARTBEAT_SECONDS, IDLE_HEARTBEAT_SECONDS = 10, 600
_SIMULATED_BATCH = 20_000
_JOBS_PER_STEP = 250

log = logging.getLogger(__name__)


class Recovered(Struct):
    """Ended jobs and runs from a driver's own store. Those that the history has already are not counted again."""

    jobs: list[JobRow] = []
    runs: list[Run] = []
    gaps: list[GapRow] = []


class History:
    """A listener. It records nothing until `start`, and can be read whether it records or not."""

    def __init__(self, runtime: Runtime, location: Location, keep_days: float | None = None) -> None:
        """`keep_days` is stored in the database, and stays in force until another is given."""
        self.error: str | None = None
        """Why the latest write failed."""
        self._runtime, self._engine, self._keep_days = runtime, runtime.engine, keep_days
        self._writer, self._readers = Workers(location, 1, write=True), Workers(location, 3, write=False)
        self._next: Batch | None = None
        """What is being gathered; None while not recording."""
        self._changed_jobs: dict[str, JobReader | None] = {}
        self._late_ends: dict[str, tuple[float, float]] = {}
        """By job: when the engine last learned of a task's end, and the latest time at which one really stopped."""
        self._unwritten: Batch | None = None
        self._buffer_limit = MAX_BUFFERED
        self._recover: Callable[[float], Recovered] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._write_began = 0.0
        self._restart: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._timelines: dict[str, Timeline] = {}
        self._is_sampled, self._sampled_at = True, -SAMPLE_SECONDS

    def start(self, recover: Callable[[float], Recovered] | None = None, insist: bool = False) -> None:
        """Begin to record. Before it next yields to the loop, the driver must have reported all that runs.

        `recover` is called with the time of the database's last write, and returns what has ended since then.
        """
        self._recover = recover or self._recover
        self._next = Batch(os.urandom(8).hex(), 1, self._runtime.now(), records=list(open_runs(self._engine)))
        self._next.insists = insist
        self._changed_jobs = {job.id: job for each in read_partitions(self._engine) for job in each.live_jobs()}
        self._buffer_limit = MAX_BUFFERED + len(self._next.records) + len(self._changed_jobs)
        self._unwritten = None
        self._changed.set()

    @property
    def warning(self) -> str | None:
        """Why the history is behind, if it is."""
        if self.error is None and self._unwritten and time.monotonic() > self._write_began + STALLED_SECONDS:
            return str(HistoryError("it does not answer"))
        return self.error

    def stop(self) -> None:
        """Stop recording, and drop what has not been written."""
        if self._restart:
            self._restart.cancel()
        self._next = self._unwritten = None

    def __call__(self, event: Event, decisions: Sequence[Decision]) -> None:
        self._is_sampled = False
        self._changed.set()
        if (batch := self._next) is None:
            return
        engine, jobs = self._engine, self._changed_jobs
        batch.records += (runs := list(engine.runs))
        if job := event.id if type(event) is Submit else getattr(event, "job", None):
            jobs[job] = find_job(engine, job)
        if type(event) is End and event.stopped_at is not None:
            stopped = max(event.stopped_at, self._late_ends.get(event.job, (0, 0))[1])
            self._late_ends[event.job] = round(engine.now, 3), round(min(stopped, engine.now), 3)
        for decision in decisions:
            if (job := getattr(decision, "job", None)) and (job not in jobs or type(decision) in (Accept, Reject)):
                jobs[job] = find_job(engine, job)
            if type(decision) is Preempt:
                batch.records.append(decision)
        if runs and runs[-1].end is None:
            self.sample_if_due(engine.now)  # A short run would otherwise fall between two samples.
        if len(batch.records) + len(jobs) + len(batch.samples) > self._buffer_limit:
            log.warning("The history's buffer is full, so it will have a gap: %s", self.error or "the database is slow")
            self.start()

    def sample_if_due(self, now: float) -> None:
        if now >= self._sampled_at + SAMPLE_SECONDS:
            self._sample()

    def advance(self, now: float) -> None:
        """A simulation's clock is about to move to `now`. It has no loop, so this waits for the database."""
        self.sample_if_due(now)
        if (batch := self._next) and len(batch.records) + len(self._changed_jobs) >= _SIMULATED_BATCH:
            for _ in self._complete(batch):
                pass
            self._writer.submit(partial(write_batch, batch=batch)).result()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["History"]:
        """Listen and write for the length of the block, and at its end write what is left."""
        self._runtime.listeners.append(self)
        keeping = asyncio.create_task(self._keep_writing())
        try:
            yield self
        finally:
            keeping.cancel()
            self._runtime.listeners.remove(self)
            await self.finish()
            self._writer.close()
            self._readers.close()

    async def finish(self) -> None:
        """Write everything, mark the history as complete, and stop recording."""
        self._sample()
        await self.flush(STALLED_SECONDS)
        if self._next and not self._unwritten:
            self._next.is_last = True
            await self.flush()
        self.stop()

    async def flush(self, patience: float | None = FLUSH_SECONDS) -> None:
        """Wait until all that has happened is written, unless a write fails or takes more than `patience` seconds."""
        for _ in range(2):  # A write that is under way may lack the latest changes.
            if self._writing is None or self._writing.done():
                if not self._has_changes():
                    return
                self._begin_write()
            assert self._writing
            await asyncio.wait([self._writing], timeout=patience and self._write_began + patience - time.monotonic())
            if self._unwritten:
                return

    async def read(self, query: Callable[[Database], T]) -> T:
        """Raises HistoryError."""
        if not self.error:
            await self.flush()
        try:
            async with asyncio.timeout(READ_SECONDS):
                return await self._readers.run(query)
        except TimeoutError:
            raise HistoryError(f"it did not answer within {READ_SECONDS:g} s") from None

    async def usage(self, query: UsageQuery) -> UsageReport:
        return await self.read(partial(usage_report, query=query, now=self._runtime.now()))

    async def trace(self, query: TraceQuery) -> TracePart:
        part = await self.read(partial(trace.job_lines, query=query, now=self._runtime.now()))
        return part if query.after else replace(part, lines=trace.cluster_lines(self._engine, query.nodes) + part.lines)

    async def timeline(self, partition: str, since: float) -> list[Sample]:
        """Without the database, it begins at this server's start."""
        self._sample()
        timeline = self._timeline(partition)
        if not timeline.has_stored_samples and not self.warning:
            with suppress(HistoryError):
                timeline.add_stored(await self.read(partial(lookup.samples, partition=partition)))
        return timeline.since(since)

    def _timeline(self, partition: str) -> Timeline:
        def store(at: float, sample: Sample | None) -> None:
            if self._next:
                self._next.samples.append((partition, at, sample))

        return self._timelines.get(partition) or self._timelines.setdefault(partition, Timeline(store))

    def _sample(self) -> None:
        if not self._is_sampled:
            self._is_sampled, self._sampled_at = True, self._engine.now
            for partition in read_partitions(self._engine):
                self._timeline(partition.name).sample(partition, self._sampled_at)

    async def _keep_writing(self) -> None:
        while True:
            if not (self._unwritten or self._has_changes()) and self._is_sampled:
                is_busy = admitted_jobs(self._engine)
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS if is_busy else IDLE_HEARTBEAT_SECONDS):
                        await self._changed.wait()
            is_heartbeat = not self._changed.is_set()
            await asyncio.sleep(RETRY_SECONDS if self.error else WRITE_SECONDS)
            self.sample_if_due(self._runtime.now())
            if (self._writing is None or self._writing.done()) and (is_heartbeat or self._has_changes()):
                self._begin_write()

    def _has_changes(self) -> bool:
        batch = self._next
        if batch is None:
            return False
        return bool(
            self._unwritten
            or self._changed_jobs
            or batch.records
            or batch.samples
            or batch.is_last
            or batch.number == 1
        )

    def _begin_write(self) -> None:
        self._writing, self._write_began = asyncio.create_task(self._write()), time.monotonic()

    async def _write(self) -> None:
        """Whatever goes wrong here, scheduling goes on."""
        if (batch := self._unwritten) is None:
            if (batch := self._next) is None:
                return
            self._unwritten = batch
            for _ in self._complete(batch):
                await asyncio.sleep(0)
        try:
            is_ours = await self._writer.run(partial(write_batch, batch=await self._with_recovered(batch)))
        except Exception as error:
            self._set_error(str(error), is_bug=not isinstance(error, HistoryError))
            is_transient = isinstance(error, HistoryError) and error.transient
            if not is_transient and self._unwritten is batch:
                self._start_again_later()
            return
        self._set_error(None if is_ours else "another scheduler is writing to the history's database")
        if self._unwritten is batch:
            self._unwritten = None
            if not is_ours:
                self._start_again_later()

    async def _with_recovered(self, batch: Batch) -> Batch:
        if self._recover is None or batch.number > 1:
            return batch
        found = self._recover(await self._writer.run(lookup.last_written))
        return replace(batch, records=[*found.runs, *batch.records], jobs=found.jobs + batch.jobs, gaps=found.gaps)

    def _set_error(self, error: str | None, is_bug: bool = False) -> None:
        if error != self.error:
            log.warning("%s", error or "the history is being written again", exc_info=is_bug)
        self.error = error

    def _start_again_later(self) -> None:
        """A replica that has lost the leader election exits meanwhile, and so never writes over its successor."""
        self.stop()
        self._restart = asyncio.get_running_loop().call_later(RESTART_SECONDS, partial(self.start, insist=True))

    def _complete(self, batch: Batch) -> Iterator[None]:
        """Begin the next batch, and add the changed jobs to this one in short steps."""
        jobs, late_ends = list(filter(None, self._changed_jobs.values())), self._late_ends
        batch.at, batch.keep_days = self._runtime.now(), self._keep_days
        self._next, self._changed_jobs, self._late_ends = Batch(batch.writer, batch.number + 1, batch.since), {}, {}
        self._buffer_limit = MAX_BUFFERED
        for count, job in enumerate(jobs, 1):
            row = job_row(job.view(count_tasks=False), job.tags, self._runtime.outcomes.of(job.id))
            if (late := late_ends.get(row.id)) and row.ended == late[0]:
                row.ended = max(late[1], row.submitted)
            batch.jobs.append(row)
            if count % _JOBS_PER_STEP == 0:
                yield
