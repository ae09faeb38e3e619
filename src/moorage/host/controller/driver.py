"""Tells the engine what happens to jobs on this machine, and carries out what it decides."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from moorage.host.api.jobs import CANCELLED, Command, Task, task_name
from moorage.host.api.settings import Settings
from moorage.host.controller.dispatcher import Launcher
from moorage.host.controller.live_job import COMPLETED, Active
from moorage.host.controller.store import Entry, Store, StoreError, Verdict
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.messages import Outcome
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
        self.active: dict[int, Active] = {}
        self.launcher = Launcher(state, store, runs, settings, self._task_ended)
        self._runtime, self._node, self._store, self._runs = runtime, node, store, runs
        self._loop = asyncio.get_running_loop()
        self._last_id = store.last_id()
        self._dependants: defaultdict[int, list[Active]] = defaultdict(list)
        self._tasks_by_user: Counter[int] = Counter()
        runtime.listeners.append(self._hear)

    def recover(self) -> None:
        """Tell the engine of all that an earlier server left, in its order, before anything is chosen."""
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        rebooted = self._store.fact("boot", str) != boot
        self._store.note_fact("boot", boot)
        found = [self._enrol(entry, self._store.tasks(entry.job.id)) for entry in self._store.unfinished()]
        running = [(active, task) for active in found for task in active.running()]
        self._runs.forget_all_but({active.run_name(task) for active, task in running})
        held = [active for active in found if active.entry.queued is None]
        for active in sorted((a for a in found if a.entry.queued), key=lambda active: active.entry.queued or 0):
            self._queue_or_fail(active)
        if memory := self._store.fact("memory", Restore):
            self._runtime.apply(memory)
        for active in held:
            self._await_dependencies(active)
        for active, task in running:
            self.launcher.adopt(active, task, rebooted=rebooted)
            if active.must_leave(task):
                self.launcher.stop(active, task)
        self.launcher.save()
        if attached := [active for active in found if active.job.attached]:
            self._loop.call_later(REATTACH_SECONDS, self._cancel_abandoned, attached)

    def next_id(self) -> int:
        return self._last_id + 1

    def submit(self, entry: Entry, token: str, command: Command) -> Active:
        """The engine chooses nothing before this returns, so a job that cannot be stored has had no effect."""
        job = entry.job
        if self._tasks_by_user[entry.owner.uid] + job.request.count > MAX_UNFINISHED_TASKS_PER_USER:
            raise MoorageError(f"a user's unfinished jobs may have at most {MAX_UNFINISHED_TASKS_PER_USER:,} tasks")
        self._last_id = job.id
        if not job.request.after and (refusal := self._queue(Active(entry, {}))):
            raise MoorageError(refusal)
        try:
            self._store.add(entry, token, command)
        except StoreError as error:
            self._runtime.apply(Cancel(str(job.id), at=self._runtime.now()))
            raise MoorageError(f"the job was not accepted, because it cannot be stored: {error}") from None
        active = self._enrol(entry, {})
        if job.request.after:
            self._await_dependencies(active)
        return active

    def cancel(self, active: Active, reason: str) -> None:
        if not active.job.ended and not active.entry.stopping:
            self._stop(active, Verdict("cancelled", CANCELLED, reason))

    def _enrol(self, entry: Entry, tasks: dict[int, Task]) -> Active:
        self._tasks_by_user[entry.owner.uid] += entry.job.request.count
        active = self.active[entry.job.id] = Active(entry, tasks)
        return active

    def _queue(self, active: Active) -> str | None:
        """Why the engine refuses the job, if it does."""
        now = self._runtime.now()
        active.entry.queued = active.entry.queued or now
        for decision in self._runtime.apply(active.as_event(self._node, now)):
            if isinstance(decision, Accept):
                active.job.queue = decision.queue
            elif isinstance(decision, Reject):
                return decision.reason
        return None

    def _queue_or_fail(self, active: Active) -> None:
        if refusal := self._queue(active):
            self._stop(active, Verdict("failed", 1, f"the configuration no longer admits it: {refusal}"))

    def _await_dependencies(self, active: Active) -> None:
        active.awaits = set(active.job.request.after)
        for job in sorted(active.awaits):
            if job in self.active:
                self._dependants[job].append(active)
            else:
                # One that has expired ended long ago, and would have taken this one with it if it had failed.
                earlier = self._store.entry(job)
                self._dependency_ended(active, job, earlier.job.state if earlier else "completed")

    def _dependency_ended(self, active: Active, job: int, state: str) -> None:
        active.awaits.discard(job)
        if state != "completed":
            self.cancel(active, f"it was to follow job {job}, which ended as {state}")
        elif not active.awaits and not active.entry.stopping:
            self._queue_or_fail(active)
            self._changed(active)

    def _cancel_abandoned(self, attached: list[Active]) -> None:
        """A `moorage run` that did not come back after a restart leaves a job with nowhere to write."""
        absent = [active for active in attached if not (active.streams or active.job.ended)]
        for active in absent:
            if active.waiting() or not all(self._runs.is_followed(active.run_name(t)) for t in active.running()):
                self.cancel(active, "its `moorage run` went away")
        if absent:
            self._loop.call_later(REATTACH_SECONDS, self._cancel_abandoned, absent)

    def _hear(self, event: Event, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Place | Preempt) and (active := self.active.get(int(decision.job))):
                index = int(decision.task.rpartition("-")[2])
                if isinstance(decision, Place):
                    self._place(active, index, decision)
                else:
                    self._preempt(active, active.tasks[index], decision)

    def _place(self, active: Active, index: int, place: Place) -> None:
        job, before = active.job, active.tasks.get(index)
        if before and before.state == "running":
            return
        starts = before.starts + 1 if before else 1
        task = active.tasks[index] = Task(index, "running", place.at, starts, place.cpus, place.numa, place.devices)
        job.state, job.started, job.running = "running", job.started or place.at, job.running + 1
        self.launcher.start(active, task)
        self._changed(active, task)

    def _preempt(self, active: Active, task: Task, preempt: Preempt) -> None:
        active.job.reason = task.reason = describe_eviction(preempt)
        log.info("Job %s: %s", active.job.id, task.reason)
        self.launcher.stop(active, task)
        self._changed(active, task)

    def _task_ended(self, active: Active, task: Task, outcome: Outcome | None) -> None:
        job, now = active.job, self._runtime.now()
        name = task_name(job.id, task.index)
        job.running -= 1
        if outcome is None:
            task.starts -= 1
        verdict = active.verdict_on(outcome or Outcome("stopped", 0, now))
        task.since = outcome.at if outcome else now
        if verdict is None:
            task.state = "waiting"
            self._runtime.apply(Requeue(str(job.id), name, at=now))
        else:
            task.state, task.exit_status, task.reason = verdict.state, verdict.exit_status, verdict.reason
            self._runtime.apply(End(str(job.id), name, at=now))
            self._count(active, task, verdict)
        if outcome and outcome.log_loss:
            active.note_log_loss(task, outcome.log_loss)
        self._changed(active, task)

    def _count(self, active: Active, task: Task, verdict: Verdict) -> None:
        job, entry = active.job, active.entry
        if verdict is COMPLETED:
            job.completed += 1
        elif not entry.stopping:
            job.failed += 1
            if job.request.count > 1:
                reason = f"task {task.index}: {verdict.reason or f'it exited with status {verdict.exit_status}'}"
                verdict = Verdict(verdict.state, verdict.exit_status, reason)
            if entry.verdict is None or entry.verdict.state == "completed":
                entry.verdict = verdict
            # The others would wait for their dead peer for ever, and keep their GPUs.
            if job.request.gang:
                self._stop(active, verdict)

    def _stop(self, active: Active, verdict: Verdict) -> None:
        """Drop the waiting tasks. The running ones keep their room until they have really gone."""
        job, now = active.job, self._runtime.now()
        active.entry.verdict, active.entry.stopping, job.reason = verdict, True, verdict.reason
        if job.running:
            for index in active.waiting():
                self._runtime.apply(End(str(job.id), task_name(job.id, index), at=now))
            for task in active.running():
                self.launcher.stop(active, task)
        else:
            self._runtime.apply(Cancel(str(job.id), at=now))
        self._changed(active)

    def _changed(self, active: Active, task: Task | None = None) -> None:
        job = active.job
        if not job.ended and active.is_over():
            self._finish(active, task.since if task else time.time())
        elif not job.ended and not job.running:
            job.state = "waiting"
        self._store.note(active.entry, task)
        self.launcher.save_soon()
        for watcher in active.watchers:
            watcher()

    def _finish(self, active: Active, at: float) -> None:
        job, verdict = active.job, active.entry.verdict or COMPLETED
        job.state, job.exit_status, job.ended = verdict.state, verdict.exit_status, at
        job.reason = verdict.reason
        self._runtime.outcomes.note(str(job.id), JobResult(verdict.state, verdict.exit_status, verdict.reason))
        active.detach()
        del self.active[job.id]
        self._tasks_by_user[active.entry.owner.uid] -= job.request.count
        for dependant in self._dependants.pop(job.id, ()):
            # Later, so that a long chain does not unwind on the stack.
            self._loop.call_soon(self._dependency_ended, dependant, job.id, job.state)
