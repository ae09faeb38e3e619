"""Changes to jobs that have been submitted. Each is stored first, so one that cannot be stored has no effect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import asdict

from moorage.host.api.jobs import CANCELLED, Job, Owner, Request, SignalTarget, Task, task_name
from moorage.host.controller.driver import Driver
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.schema import StoreError
from moorage.host.controller.store import Store, StoredJob
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.messages import SendSignal, SetTimeLimit
from moorage.model.errors import MoorageError
from moorage.model.events import UpdateJob
from moorage.runtime.loop import Runtime
from moorage.runtime.outcomes import JobResult


class JobControl:
    """The caller's right to a job, and the indices of its tasks, have been checked. No indices means the whole job."""

    def __init__(self, runtime: Runtime, store: Store, runs: Runs, driver: Driver) -> None:
        self._runtime, self._store, self._runs, self._driver = runtime, store, runs, driver

    def cancel(self, jobs: Sequence[LiveJob], who: str) -> None:
        jobs = [live for live in jobs if not live.stored.stopping]
        with self._stored_first(jobs, hint="; `moorage signal` can stop running tasks without storing anything"):
            for live in jobs:
                live.mark_stopping(_cancelled_by(who))
        for live in jobs:
            self._driver.stop_tasks(live)

    def cancel_tasks(self, live: LiveJob, indices: Sequence[int], who: str) -> None:
        tasks = [] if live.stored.stopping else [live.task(index) for index in indices if not live.has_ended(index)]
        result, now = _cancelled_by(who), self._runtime.now()
        with self._stored_first([live], tasks):
            for task in tasks:
                if task.state == "running":
                    task.stopping, task.reason = "cancel", result.reason
                else:
                    live.mark_ended(task, result, now)
        self._driver.drop_waiting(live, [task.index for task in tasks if task.state != "running"])
        self._stop_running(live, tasks)

    def set_held(self, live: LiveJob, indices: Sequence[int], by: str | None) -> None:
        """A release of the whole job also releases its tasks."""
        tasks = [live.task(index) for index in indices if not live.has_ended(index)]
        if not indices and not by:
            tasks = [task for task in live.tasks.values() if task.held_by]
        targets: list[Job | Task] = [*tasks] if indices else [live.job, *tasks]
        with self._stored_first([live], tasks):
            for target in targets:
                # The owner must not take over an administrator's hold, and so become able to release it.
                target.held_by = (target.held_by or by) if by == live.job.user else by
        job, now = live.job.id, self._runtime.now()
        if tasks:
            names = tuple(task_name(job, task.index) for task in tasks)
            self._runtime.apply(UpdateJob(str(job), held=bool(by), tasks=names, at=now))
        if not indices:
            self._runtime.apply(UpdateJob(str(job), held=bool(by), at=now))

    def requeue(self, live: LiveJob, indices: Sequence[int], who: str, *, failed: bool) -> None:
        if live.stored.stopping:
            raise MoorageError(f"job {live.job.id} is being stopped; requeue it once it has ended")
        tasks = _to_requeue(live, indices, failed=failed)
        ended, is_gang = [task for task in tasks if task.state != "running"], live.job.request.gang
        with self._stored_first([live], tasks):
            live.job.reason, live.stored.restarting = f"{who} requeued it", is_gang
            for task in tasks:
                task.retries, task.stopping = 0, "requeue" if task.state == "running" else None
            if not is_gang:
                live.mark_waiting(ended, self._runtime.now())
        if is_gang:
            return self._driver.stop_tasks(live)
        if ended:
            self._driver.queue(live, [task.index for task in ended])
        return self._stop_running(live, tasks)

    def requeue_ended(self, stored: StoredJob, indices: Sequence[int], owner: Owner, who: str, *, failed: bool) -> None:
        """The job goes to the back of its queue, with its owner's groups as they are now."""
        self._driver.check_task_limit(stored)
        live, job, now = LiveJob(stored, self._store.tasks(stored.job.id)), stored.job, self._runtime.now()
        never_ran = list(map(live.task, live.waiting()))
        with self._stored_first([live], list(live.tasks.values())):
            for task in never_ran:
                live.mark_ended(task, JobResult("cancelled", CANCELLED, job.reason), job.ended or now)
            tasks = _to_requeue(live, indices, failed=failed)
            tasks = list(live.tasks.values()) if job.request.gang else tasks
            stored.owner, stored.queued, stored.result, stored.stopping = owner, now, None, False
            job.state, job.ended, job.exit_status, job.out_of_memory = "waiting", None, None, False
            job.reason = f"{who} requeued it"
            for task in tasks:
                task.retries = 0
            live.mark_waiting(tasks, now)
        self._runtime.outcomes.forget(str(job.id))
        self._driver.queue(self._driver.track(live), sorted(task.index for task in tasks))

    def signal(self, live: LiveJob, indices: Sequence[int], number: int, target: SignalTarget | None) -> None:
        tasks = [live.running[index] for index in indices or live.running if index in live.running]
        if not tasks:
            raise MoorageError(f"job {live.job.id} has no {'such ' if indices else ''}running task to signal")
        for name in self._controllable_runs(live, tasks):
            self._runs.send(name, SendSignal(number, target))

    def update(self, live: LiveJob, request: Request, queue: str) -> None:
        """`request` has been admitted to `queue`."""
        job, before = live.job, live.job.request
        moves = queue != job.queue
        if moves and live.running:
            raise MoorageError(f"job {job.id} has running tasks, so it cannot change its queue")
        runs = self._controllable_runs(live, list(live.running.values())) if request.time != before.time else []
        with self._stored_first([live]):
            job.request, job.queue = request, queue
        event = UpdateJob(
            str(job.id),
            time_limit=request.time,
            priority=request.priority,
            max_running=request.max_running,
            queue=request.queue if moves else None,
            as_requested=True,
            at=self._runtime.now(),
        )
        self._runtime.apply(event)
        for name in runs:
            self._runs.send(name, SetTimeLimit(request.time or 0))

    def _stop_running(self, live: LiveJob, tasks: list[Task]) -> None:
        for task in tasks:
            if task.state == "running":
                self._driver.dispatcher.stop(live, task)
        self._driver.changed(live)

    def _controllable_runs(self, live: LiveJob, tasks: list[Task]) -> list[str]:
        names = list(map(live.run_name, tasks))
        if any(map(self._runs.can_only_stop, names)):
            raise MoorageError(f"job {live.job.id} was started by an earlier Moorage, so its tasks can only be stopped")
        return names

    @contextmanager
    def _stored_first(self, jobs: Sequence[LiveJob], tasks: Sequence[Task] = (), hint: str = "") -> Iterator[None]:
        """Stores what the block changes in the jobs and in these tasks of the first, or else undoes it."""
        values: list[Struct] = [*tasks, *(value for live in jobs for value in (live.stored, live.job))]
        before = list(map(asdict, values))
        try:
            yield
            for live in jobs:
                self._store.stage(live.stored, *tasks)
            self._store.commit()
        except MoorageError as error:
            for value, fields in zip(values, before, strict=True):
                for name, old in fields.items():
                    setattr(value, name, old)
            if isinstance(error, StoreError):
                raise StoreError(f"nothing was changed, because the change cannot be stored: {error}{hint}") from None
            raise


def _cancelled_by(who: str) -> JobResult:
    return JobResult("cancelled", CANCELLED, f"{who} asked for it to stop")


def _to_requeue(live: LiveJob, indices: Sequence[int], *, failed: bool) -> list[Task]:
    left_alone = ("waiting", "running", "completed") if failed else ("waiting",)
    chosen = (live.tasks[index] for index in sorted(indices or live.tasks) if index in live.tasks)
    if tasks := [task for task in chosen if task.state not in left_alone]:
        return tasks
    raise MoorageError(f"job {live.job.id} has no {'failed ' if failed else 'running or ended '}task to requeue")
