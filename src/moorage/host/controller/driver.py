"""Tells the engine what happens to jobs on this machine, and carries out what it decides."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from moorage.host.api.jobs import CANCELLED, Command, Task, task_name
from moorage.host.api.settings import Settings
from moorage.host.controller.dispatcher import Dispatcher
from moorage.host.controller.live_job import COMPLETED, LiveJob
from moorage.host.controller.store import Store, StoredJob, StoreError
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.messages import RunResult
from moorage.model.decisions import Accept, Decision, Place, Preempt, Reject
from moorage.model.errors import MoorageError
from moorage.model.events import Cancel, End, Event, Requeue, Restore
from moorage.model.text.sentences import describe_eviction
from moorage.runtime.loop import Runtime
from moorage.runtime.outcomes import JobResult

MAX_UNFINISHED_TASKS_PER_USER = 1_000_000
REATTACH_SECONDS = 10

log = logging.getLogger(__name__)


class Driver:
    def __init__(self, runtime: Runtime, node: str, state: Path, store: Store, runs: Runs, settings: Settings) -> None:
        self.live: dict[int, LiveJob] = {}
        self.dispatcher = Dispatcher(state, store, runs, settings, self._task_ended)
        self._runtime, self._node, self._store, self._runs = runtime, node, store, runs
        self._loop = asyncio.get_running_loop()
        self._last_id = store.last_id()
        self._dependants: defaultdict[int, list[LiveJob]] = defaultdict(list)
        self._tasks_by_user: Counter[int] = Counter()
        runtime.listeners.append(self._on_decisions)

    def recover(self) -> None:
        """Tell the engine of all that an earlier server left, in its order, before anything is chosen."""
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        rebooted = self._store.metadata("boot", str) != boot
        self._store.stage_metadata("boot", boot)
        found = [self._track(stored, self._store.tasks(stored.job.id)) for stored in self._store.unfinished()]
        running = [(live, task) for live in found for task in live.running()]
        self._runs.forget_all_but({live.run_name(task) for live, task in running})
        held = [live for live in found if live.stored.queued is None]
        for live in sorted((a for a in found if a.stored.queued), key=lambda live: live.stored.queued or 0):
            self._queue_or_fail(live)
        if memory := self._store.metadata("memory", Restore):
            self._runtime.apply(memory)
        for live in held:
            self._await_dependencies(live)
        for live, task in running:
            self.dispatcher.adopt(live, task, rebooted=rebooted)
            if live.must_stop(task):
                self.dispatcher.stop(live, task)
        self.dispatcher.save()
        if attached := [live for live in found if live.job.attached]:
            self._loop.call_later(REATTACH_SECONDS, self._cancel_abandoned, attached)

    def next_id(self) -> int:
        return self._last_id + 1

    def submit(self, stored: StoredJob, token: str, command: Command) -> LiveJob:
        """The engine chooses nothing before this returns, so a job that cannot be stored has had no effect."""
        job = stored.job
        if self._tasks_by_user[stored.owner.uid] + job.request.count > MAX_UNFINISHED_TASKS_PER_USER:
            raise MoorageError(f"a user's unfinished jobs may have at most {MAX_UNFINISHED_TASKS_PER_USER:,} tasks")
        self._last_id = job.id
        if not job.request.after and (refusal := self._queue(LiveJob(stored, {}))):
            raise MoorageError(refusal)
        try:
            self._store.add(stored, token, command)
        except StoreError as error:
            self._runtime.apply(Cancel(str(job.id), at=self._runtime.now()))
            raise MoorageError(f"the job was not accepted, because it cannot be stored: {error}") from None
        live = self._track(stored, {})
        if job.request.after:
            self._await_dependencies(live)
        return live

    def cancel(self, live: LiveJob, reason: str) -> None:
        if not live.job.ended and not live.stored.stopping:
            self._stop(live, JobResult("cancelled", CANCELLED, reason))

    def _track(self, stored: StoredJob, tasks: dict[int, Task]) -> LiveJob:
        self._tasks_by_user[stored.owner.uid] += stored.job.request.count
        live = self.live[stored.job.id] = LiveJob(stored, tasks)
        return live

    def _queue(self, live: LiveJob) -> str | None:
        """Why the engine refuses the job, if it does."""
        now = self._runtime.now()
        live.stored.queued = live.stored.queued or now
        for decision in self._runtime.apply(live.as_event(self._node, now)):
            if isinstance(decision, Accept):
                live.job.queue = decision.queue
            elif isinstance(decision, Reject):
                return decision.reason
        return None

    def _queue_or_fail(self, live: LiveJob) -> None:
        if refusal := self._queue(live):
            self._stop(live, JobResult("failed", 1, f"the configuration no longer admits it: {refusal}"))

    def _await_dependencies(self, live: LiveJob) -> None:
        live.awaits = set(live.job.request.after)
        for job in sorted(live.awaits):
            if job in self.live:
                self._dependants[job].append(live)
            else:
                # One that has expired ended long ago, and would have taken this one with it if it had failed.
                earlier = self._store.stored(job)
                self._dependency_ended(live, job, earlier.job.state if earlier else "completed")

    def _dependency_ended(self, live: LiveJob, job: int, state: str) -> None:
        live.awaits.discard(job)
        if state != "completed":
            self.cancel(live, f"it was to follow job {job}, which ended as {state}")
        elif not live.awaits and not live.stored.stopping:
            self._queue_or_fail(live)
            self._changed(live)

    def _cancel_abandoned(self, attached: list[LiveJob]) -> None:
        """A `moorage run` that did not come back after a restart leaves a job with nowhere to write."""
        absent = [live for live in attached if not (live.streams or live.job.ended)]
        for live in absent:
            if live.waiting() or not all(self._runs.is_followed(live.run_name(t)) for t in live.running()):
                self.cancel(live, "its `moorage run` went away")
        if absent:
            self._loop.call_later(REATTACH_SECONDS, self._cancel_abandoned, absent)

    def _on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Place | Preempt) and (live := self.live.get(int(decision.job))):
                index = int(decision.task.rpartition("-")[2])
                if isinstance(decision, Place):
                    self._place(live, index, decision)
                else:
                    self._preempt(live, live.tasks[index], decision)

    def _place(self, live: LiveJob, index: int, place: Place) -> None:
        job, before = live.job, live.tasks.get(index)
        if before and before.state == "running":
            return
        starts = before.starts + 1 if before else 1
        task = live.tasks[index] = Task(index, "running", place.at, starts, place.cpus, place.numa, place.devices)
        job.state, job.started, job.running = "running", job.started or place.at, job.running + 1
        self.dispatcher.start(live, task)
        self._changed(live, task)

    def _preempt(self, live: LiveJob, task: Task, preempt: Preempt) -> None:
        live.job.reason = task.reason = describe_eviction(preempt)
        log.info("Job %s: %s", live.job.id, task.reason)
        self.dispatcher.stop(live, task)
        self._changed(live, task)

    def _task_ended(self, live: LiveJob, task: Task, outcome: RunResult | None) -> None:
        job, now = live.job, self._runtime.now()
        name = task_name(job.id, task.index)
        job.running -= 1
        if outcome is None:
            task.starts -= 1
        result = live.result_of(outcome or RunResult("stopped", 0, now))
        task.since = outcome.at if outcome else now
        if result is None:
            task.state = "waiting"
            self._runtime.apply(Requeue(str(job.id), name, at=now))
        else:
            task.state, task.exit_status, task.reason = result.outcome, result.exit_status, result.reason
            self._runtime.apply(End(str(job.id), name, at=now))
            self._count(live, task, result)
        if outcome and outcome.log_loss:
            live.note_log_loss(task, outcome.log_loss)
        self._changed(live, task)

    def _count(self, live: LiveJob, task: Task, result: JobResult) -> None:
        job, stored = live.job, live.stored
        if result is COMPLETED:
            job.completed += 1
        elif not stored.stopping:
            job.failed += 1
            if job.request.count > 1:
                reason = f"task {task.index}: {result.reason or f'it exited with status {result.exit_status}'}"
                result = JobResult(result.outcome, result.exit_status, reason)
            if stored.result is None or stored.result.outcome == "completed":
                stored.result = result
            # The others would wait for their dead peer for ever, and keep their GPUs.
            if job.request.gang:
                self._stop(live, result)

    def _stop(self, live: LiveJob, result: JobResult) -> None:
        """Drop the waiting tasks. The running ones keep their resources until they have really gone."""
        job, now = live.job, self._runtime.now()
        live.stored.result, live.stored.stopping, job.reason = result, True, result.reason
        if job.running:
            for index in live.waiting():
                self._runtime.apply(End(str(job.id), task_name(job.id, index), at=now))
            for task in live.running():
                self.dispatcher.stop(live, task)
        else:
            self._runtime.apply(Cancel(str(job.id), at=now))
        self._changed(live)

    def _changed(self, live: LiveJob, task: Task | None = None) -> None:
        job = live.job
        if not job.ended and live.is_done():
            self._finish(live, task.since if task else time.time())
        elif not job.ended and not job.running:
            job.state = "waiting"
        self._store.stage(live.stored, task)
        self.dispatcher.save_soon()
        for watcher in live.watchers:
            watcher()

    def _finish(self, live: LiveJob, at: float) -> None:
        job, result = live.job, live.stored.result or COMPLETED
        job.state, job.exit_status, job.ended = result.outcome, result.exit_status, at
        job.reason = result.reason
        self._runtime.outcomes.note(str(job.id), result)
        live.detach()
        del self.live[job.id]
        self._tasks_by_user[live.stored.owner.uid] -= job.request.count
        for dependant in self._dependants.pop(job.id, ()):
            # Later, so that a long chain does not unwind on the stack.
            self._loop.call_soon(self._dependency_ended, dependant, job.id, job.state)
