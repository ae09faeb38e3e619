"""Tells the engine what happens to jobs on this machine, and carries out what it decides."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from moorage.host.api.jobs import CANCELLED, Command, Request, Task, task_name
from moorage.host.api.settings import Settings
from moorage.host.controller.dispatcher import Dispatcher
from moorage.host.controller.launch import free_port
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.on_end import OnEndCommands
from moorage.host.controller.schema import StoreError
from moorage.host.controller.store import Store, StoredJob
from moorage.host.controller.submission import submission_of
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.messages import Record, RunResult
from moorage.model.decisions import Accept, Decision, Drop, Place, Preempt, Reject
from moorage.model.errors import MoorageError
from moorage.model.events import Cancel, Dependency, End, Event, Requeue, UpdateJob
from moorage.model.text.sentences import describe_eviction
from moorage.runtime.loop import Runtime
from moorage.runtime.outcomes import JobResult

MAX_UNFINISHED_TASKS_PER_USER = 1_000_000

log = logging.getLogger(__name__)


class Driver:
    def __init__(
        self, runtime: Runtime, machine: NodeMonitor, state: Path, store: Store, runs: Runs, settings: Settings
    ) -> None:
        self.live_jobs: dict[int, LiveJob] = {}
        self.dispatcher = Dispatcher(state, store, runs, machine, settings, self._task_ended)
        self.on_end = OnEndCommands(store, runs, self.dispatcher, machine.gpus, settings)
        self._runtime, self._machine, self._store = runtime, machine, store
        self._loop = asyncio.get_running_loop()
        self._last_id = max(store.last_id(), self.dispatcher.last_id_on_disk())
        self._tasks_by_user: Counter[int] = Counter()
        self._gang_ports: dict[int, int] = {}
        runtime.listeners.append(self._on_decisions)

    def is_busy(self) -> bool:
        return bool(self.live_jobs or self.on_end.due)

    def next_id(self) -> int:
        return self._last_id + 1

    def check_task_limit(self, stored: StoredJob) -> None:
        if self._tasks_by_user[stored.owner.uid] + stored.job.request.count > MAX_UNFINISHED_TASKS_PER_USER:
            raise MoorageError(f"a user's unfinished jobs may have at most {MAX_UNFINISHED_TASKS_PER_USER:,} tasks")

    def submit(self, stored: StoredJob, token: str, command: Command, items: Sequence[bytes]) -> None:
        self.check_task_limit(stored)
        try:
            self._store.add(stored, token, command, items)
        except StoreError as error:
            raise MoorageError(f"the job was not accepted, because it cannot be stored: {error}") from None
        self._last_id = stored.job.id
        self.queue(self.track(LiveJob(stored, {})))

    def track(self, live: LiveJob) -> LiveJob:
        self._tasks_by_user[live.stored.owner.uid] += live.job.request.count
        self.live_jobs[live.job.id] = live
        if live.stored.port and live.running:
            self._gang_ports[live.job.id] = live.stored.port
        return live

    def queue(self, live: LiveJob, again: Iterable[int] | None = None) -> None:
        """Submit a job that the engine does not know, or with `again` tasks that it has seen end."""
        job, now = live.job, self._runtime.now()
        if not job.started and (reason := self.failed_dependency(job.request)):
            return self.cancel(live, reason)
        event = submission_of(live, self._machine.name, self._machine.gpus.resource, now, again)
        for decision in self._runtime.apply(replace(event, after=() if job.started else self.awaited(job.request))):
            if isinstance(decision, Accept):
                job.queue = decision.queue
            elif isinstance(decision, Reject):
                live.mark_stopping(JobResult("failed", 1, f"the configuration no longer admits it: {decision.reason}"))
                return self.stop_tasks(live)
        if held := tuple(task_name(job.id, task.index) for task in live.tasks.values() if task.held_by):
            self._runtime.apply(UpdateJob(str(job.id), held=True, tasks=held, at=now))
        return None

    def awaited(self, request: Request) -> tuple[Dependency, ...]:
        """The engine forgets ended jobs, so it gets only the dependencies on unfinished ones."""
        return tuple(Dependency(str(job), on) for job, on in request.dependencies() if job in self.live_jobs)

    def cancel(self, live: LiveJob, reason: str) -> None:
        """For causes that the next server would find again, should this not be stored."""
        if not live.job.ended and not live.stored.stopping:
            live.mark_stopping(JobResult("cancelled", CANCELLED, reason))
            self.stop_tasks(live)

    def stop_tasks(self, live: LiveJob, *changed: Task) -> None:
        """For a job that is stopping or restarting. Running tasks keep their resources until they have really gone."""
        if live.running:
            self.drop_waiting(live, live.waiting())
            for task in live.running.values():
                self.dispatcher.stop(live, task)
        else:
            self._runtime.apply(Cancel(str(live.job.id), at=self._runtime.now()))
        self.changed(live, *changed)

    def drop_waiting(self, live: LiveJob, indices: Iterable[int]) -> None:
        job, now = live.job.id, self._runtime.now()
        for index in indices:
            self._runtime.apply(End(str(job), task_name(job, index), outcome="cancelled", at=now))

    def changed(self, live: LiveJob, *tasks: Task) -> None:
        """Take the job's next step if it has one, and have it stored with these tasks."""
        job = live.job
        if live.stored.restarting and not live.running:
            tasks = self._restart_gang(live)
        if not job.ended and live.is_done():
            self._finish(live, tasks[-1].since if tasks else self._runtime.now())
        elif not job.ended and not job.running:
            job.state = "waiting"
        self._store.stage(live.stored, *tasks)
        self.dispatcher.save_soon()
        for watcher in live.watchers:
            watcher()

    def failed_dependency(self, request: Request) -> str | None:
        """A job that has expired ended long ago, and this one would have been cancelled then."""
        for job, on in request.dependencies():
            earlier = None if job in self.live_jobs else self._store.stored_job(job)
            if earlier and not Dependency(str(job), on).is_met(earlier.job.state == "completed"):
                follow = "follow a failure of" if on == "failure" else "follow"
                return f"it was to {follow} job {job}, which ended as {earlier.job.state}"
        return None

    def _on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        dropped: dict[LiveJob, None] = {}
        for decision in decisions:
            if isinstance(decision, Place | Preempt | Drop) and (live := self.live_jobs.get(int(decision.job))):
                index = int(decision.task.rpartition("-")[2])
                if isinstance(decision, Place):
                    self._place(live, live.task(index), decision)
                elif isinstance(decision, Preempt):
                    self._preempt(live, live.tasks[index], decision)
                else:
                    dropped[live] = None
        for live in dropped:
            self._loop.call_soon(self._dependency_failed, live)

    def _dependency_failed(self, live: LiveJob) -> None:
        """Queueing it again finds the dependency, and cancels it with that reason."""
        if not live.job.ended:
            self.queue(live, live.waiting())

    def _place(self, live: LiveJob, task: Task, place: Place) -> None:
        job = live.job
        if task.state == "running":
            return
        if job.request.gang and job.id not in self._gang_ports:
            live.stored.port = self._gang_ports[job.id] = free_port(live, set(self._gang_ports.values()))
        task.state, task.since, task.started, task.starts = "running", place.at, place.at, task.starts + 1
        task.cpus, task.numa, task.devices, task.reason = place.cpus, place.numa, place.devices, None
        task.gpus = self._machine.gpus.numbers_of(place.devices)
        live.running[task.index] = task
        job.state, job.started, job.last_started = "running", job.started or place.at, place.at
        self._count_running(live, task)
        self.dispatcher.start(live, task)
        self.changed(live, task)

    def _count_running(self, live: LiveJob, changed: Task) -> None:
        live.job.running = len(live.running)
        if changed.gpus and live.running:
            live.job.gpus = tuple(sorted({gpu for task in live.running.values() for gpu in task.gpus}))
        elif not live.running:
            self._gang_ports.pop(live.job.id, None)

    def _preempt(self, live: LiveJob, task: Task, preempt: Preempt) -> None:
        if not live.must_stop(task):
            live.job.reason = task.reason = describe_eviction(preempt)
            log.info("Job %s: %s", live.job.id, task.reason)
            task.stopping = "preempt"
            self.dispatcher.stop(live, task)
            self.changed(live, task)

    def _task_ended(self, live: LiveJob, task: Task, record: Record | None) -> None:
        job, run, now = live.job, record.outcome if record else None, self._runtime.now()
        del live.running[task.index]
        self._count_running(live, task)
        if record:
            live.add_usage(task, record.usage)
        else:
            task.starts -= 1
        # The supervisor's time is the wall clock's, which may have been set meanwhile.
        at = min(max(run.at, task.since), now) if run else now
        result = live.result_of(task, run)
        was_leaving, retries = live.is_leaving(), task.retries
        starts_again, task.stopping = self._starts_again(live, task, run, result), None
        if starts_again:
            task.state, task.since = "waiting", at
        else:
            live.mark_ended(task, result, at)
            task.out_of_memory = bool(run and run.cause == "memory-limit")
        if run and run.log_loss:
            task.reason = f"{task.reason}; {run.log_loss}" if task.reason else run.log_loss
        # The rest of a gang would wait for their dead peer for ever, and keep their GPUs.
        if job.request.gang and task.retries > retries:
            live.stored.restarting = True
        elif job.request.gang and task.exit_status and not was_leaving:
            live.mark_stopping(live.result_from(task))
        self._report_end(live, task, result if run else None, requeue=starts_again and not live.stored.restarting)
        if live.is_leaving() and not was_leaving:
            self.stop_tasks(live, task)
        else:
            self.changed(live, task)

    def _starts_again(self, live: LiveJob, task: Task, run: RunResult | None, result: JobResult) -> bool:
        """It uses up a retry, if that is the reason."""
        job = live.job
        if live.stored.stopping or task.stopping == "cancel":
            return False
        if run is None or task.stopping == "requeue" or live.stored.restarting:
            return True
        if run.cause == "stopped":
            return job.request.requeue and not job.attached
        if result.outcome == "completed" or not live.may_retry(task):
            return False
        task.retries += 1
        cause = result.reason or f"it exited with status {result.exit_status}"
        job.reason = task.reason = f"task {task.index} is tried again, because {cause}"
        return True

    def _report_end(self, live: LiveJob, task: Task, result: JobResult | None, *, requeue: bool) -> None:
        job, now = str(live.job.id), self._runtime.now()
        event = (Requeue if requeue else End)(job, task_name(live.job.id, task.index), at=now)
        if result:
            event = replace(event, outcome=result.outcome, exit_status=result.exit_status, stopped_at=task.since)
        elif not requeue:
            event = replace(event, outcome="cancelled")
        self._runtime.apply(event)

    def _restart_gang(self, live: LiveJob) -> tuple[Task, ...]:
        """The engine has seen all its tasks end, so it gets them anew, as one gang."""
        tasks = tuple(live.tasks.values())
        live.stored.restarting = False
        live.mark_waiting(tasks, self._runtime.now())
        self.queue(live, live.waiting())
        return tasks

    def _finish(self, live: LiveJob, at: float) -> None:
        job, result = live.job, live.result()
        job.state, job.exit_status, job.ended, job.reason = result.outcome, result.exit_status, at, result.reason
        job.out_of_memory = result.outcome == "failed" and any(task.out_of_memory for task in live.tasks.values())
        job.gpus = tuple(sorted({gpu for task in live.tasks.values() for gpu in task.gpus})) or job.gpus
        job.held_by = None
        self._runtime.outcomes.note(str(job.id), result)
        if result.outcome != "completed":
            # Jobs that follow must know, also if a task failed under an earlier engine or the last one completed.
            self._runtime.apply(Cancel(str(job.id), at=self._runtime.now()))
        live.detach()
        del self.live_jobs[job.id]
        self._tasks_by_user[live.stored.owner.uid] -= job.request.count
        if live.stored.has_on_end:
            self.on_end.add(live.stored)
