"""Turns a placed task into a running one, but only once its placement is on disk: that is why none starts twice."""

import asyncio
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from moorage.host.api.jobs import LOST, Task, task_name
from moorage.host.api.settings import Settings
from moorage.host.controller.launch import output_file, task_variables, visible_gpus
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.schema import StoreError
from moorage.host.controller.store import DAMAGED, Store
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.host.machine.runs import Ended, Runs
from moorage.host.supervisor.messages import Launch, Record, RunResult, SetTimeLimit, Stop

RETRY_SECONDS = 1
LAUNCHES_PER_TURN = 8
"""Between two turns of the event loop, so that callers are answered while many tasks start."""
COMMAND_FILES_KEPT = 16

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        state: Path,
        store: Store,
        runs: Runs,
        machine: NodeMonitor,
        settings: Settings,
        ended: Callable[[LiveJob, Task, Record | None], None],
    ) -> None:
        """`ended` is called once for each task: with a record that has an outcome, or with None if it never started."""
        self.error: str | None = None
        self.after_save: list[Callable[[], None]] = []
        self._logs = state / "logs"
        self._logs.mkdir(mode=0o700, exist_ok=True)
        self._store, self._runs, self._machine, self._settings, self._ended = store, runs, machine, settings, ended
        self._loop = asyncio.get_running_loop()
        self._unsaved: dict[str, tuple[LiveJob, Task]] = {}
        self._ready: OrderedDict[str, tuple[LiveJob, Task]] = OrderedDict()
        self._finished_runs: list[str] = []
        self._allocated: dict[str, Task] = {}
        self._command_files: dict[int, int] = {}
        self._own_cpus = os.sched_getaffinity(0)
        self._save_due = self._launch_due = self._closing = False

    def log_path(self, job: int, index: int) -> Path:
        return self._logs / f"{task_name(job, index)}.log"

    def last_id_on_disk(self) -> int:
        """The highest job id that a log or a run has. It is ahead of a database that was lost or restored."""
        stems = (name.partition("-")[0] for name in (*os.listdir(self._logs), *self._runs.names()))  # noqa: PTH208
        return max((int(stem) for stem in stems if stem.isascii() and stem.isdigit() and len(stem) < 19), default=0)

    def start(self, live: LiveJob, task: Task) -> None:
        name = live.run_name(task)
        self._unsaved[name], self._allocated[name] = (live, task), task
        self.save_soon()

    def adopt(self, live: LiveJob, task: Task, *, rebooted: bool) -> None:
        """Take over a task that an earlier server had placed, and repeat what that may not have got to send."""
        name = live.run_name(task)
        self._allocated[name] = task
        if not self._runs.adopt(name, partial(self._closed, live, task)):
            record = self._runs.record(name)
            if rebooted and not (record and record.outcome):
                # A power cut may have taken the record with it, so after one its absence proves nothing.
                record = Record(0, RunResult("lost", LOST, time.time()))
            return self._finish_run(live, task, record)
        self._machine.lock_gpus(task.devices, adopted=True)
        if live.must_stop(task):
            self.stop(live, task)
        elif live.job.request.time and not self._runs.can_only_stop(name):
            self._runs.send(name, SetTimeLimit(live.job.request.time))
        return None

    def stop(self, live: LiveJob, task: Task) -> None:
        name, early = live.run_name(task), live.job.request.signal
        if self._unsaved.pop(name, None) or self._ready.pop(name, None):
            self._loop.call_soon(self._finish_run, live, task, None)
        elif early and task.stopping == "preempt" and not live.is_leaving():
            # The warning and the grace together stay within the cap, since another job waits for both.
            self._runs.send(name, Stop(min(early.seconds, self._settings.grace_cap() - self._grace(live))))
        else:
            self._runs.send(name, Stop())

    def start_run(self, name: str, job: int, launch: Launch, streams: Sequence[int], ended: Ended) -> None:
        try:
            self._runs.start(name, launch, [self._command_file(job), *streams], ended)
        except OSError as error:
            log.warning("Job %s: %s", job, error)
            ended(None)

    def forget_after_save(self, name: str) -> None:
        """A run's files are the only proof of its end until that is stored."""
        self._finished_runs.append(name)

    def process_gpus(self) -> dict[int, tuple[str, ...]]:
        """Each process of a running task, with the task's GPUs."""
        return {pid: task.devices for name, task in self._allocated.items() for pid in self._runs.process_ids(name)}

    def save_soon(self) -> None:
        """The engine's next slice comes first, so that an end and the start that follows it share one write."""
        if not self._save_due:
            self._save_due = True
            self._loop.call_soon(self._loop.call_soon, self.save)

    def save(self) -> None:
        self._save_due = False
        if self._closing:
            return
        try:
            self._store.commit()
        except StoreError as error:
            if not self.error:
                log.error("No job will start until the state can be written again: %s", error)
                self._loop.call_later(RETRY_SECONDS, self._save_again)
            self.error = f"no job can start, because the state cannot be written: {error}"
            return
        self.error = None
        while self._finished_runs:
            self._runs.forget(self._finished_runs.pop())
        for name, (live, _) in list(self._unsaved.items()):
            # After a restart, a `moorage run` has to bring its streams again.
            if live.streams or not live.job.attached:
                self._ready[name] = self._unsaved.pop(name)
        if not self._launch_due:
            self._launch_some()
        for callback in self.after_save:
            callback()

    def close(self) -> None:
        """What has been placed but not started is left to the next server."""
        self._closing = True

    def _save_again(self) -> None:
        self.save()
        if self.error:
            self._loop.call_later(RETRY_SECONDS, self._save_again)

    def _launch_some(self) -> None:
        for _ in range(LAUNCHES_PER_TURN):
            if self._ready and not self._closing:
                name, (live, task) = self._ready.popitem(last=False)
                self._launch(name, live, task)
        self._launch_due = bool(self._ready) and not self._closing
        if self._launch_due:
            self._loop.call_soon(self._launch_some)

    def _launch(self, name: str, live: LiveJob, task: Task) -> None:
        job, request, cgroup = live.job, live.job.request, self._runs.cgroup_path(name)
        if task.devices and not self._machine.lock_gpus(visible_gpus(live, task)):
            return self._give_back(live, task)
        item = None
        with suppress(StoreError):
            item = self._store.item(job.id, task.index) if live.stored.has_items else None
        if live.stored.has_items and item is None:
            return self._finish_run(live, task, Record(0, RunResult("not-runnable", 126, time.time(), DAMAGED)))
        launch = Launch(
            owner=live.stored.owner,
            record=str(self._runs.record_path(name)),
            variables=task_variables(live, task, self._machine.gpus),
            log=None if job.attached else str(self.log_path(job.id, task.index)),
            log_limit=self._settings.log_limit,
            grace=self._grace(live),
            time_limit=request.time,
            item=item,
            terminal=live.terminal,
            cpus=self._cpus_for(task),
            numa=task.numa,
            devices=task.devices,
            gpu_locks=self._machine.locks.names(task.devices),
            memory=request.memory,
            cgroup=str(cgroup) if cgroup else None,
            output=output_file(request.output, job, task),
            error=output_file(request.error, job, task),
            early_signal=request.signal,
        )
        return self.start_run(name, job.id, launch, live.streams, partial(self._closed, live, task))

    def _give_back(self, live: LiveJob, task: Task) -> None:
        """Another server has just taken a GPU. The task waits again, and so does the rest of its gang."""
        for peer in list(live.running.values()) if live.job.request.gang else ():
            if self._ready.pop(live.run_name(peer), None):
                self._finish_run(live, peer, None)
        self._finish_run(live, task, None)

    def _command_file(self, job: int) -> int:
        """A file in memory that all of a job's supervisors read, so that the server never decodes an environment."""
        if job not in self._command_files:
            if len(self._command_files) >= COMMAND_FILES_KEPT:
                os.close(self._command_files.pop(next(iter(self._command_files))))
            descriptor = os.memfd_create("moorage-command")
            with suppress(StoreError), os.fdopen(descriptor, "wb", closefd=False) as file:
                file.write(self._store.encoded_command(job))
            self._command_files[job] = descriptor
        return self._command_files[job]

    def _grace(self, live: LiveJob) -> float:
        asked = live.job.request.grace
        return self._settings.grace if asked is None else min(asked, self._settings.grace_cap())

    def _cpus_for(self, task: Task) -> tuple[int, ...]:
        """A task with a fraction of a CPU has none of its own, and shares those that nobody has."""
        cpus = task.cpus or self._own_cpus.difference(*(holder.cpus for holder in self._allocated.values()))
        # A described machine (--topology) may have CPUs that this one lacks.
        return tuple(sorted(self._own_cpus.intersection(cpus)))

    def _closed(self, live: LiveJob, task: Task, record: Record | None) -> None:
        if record:
            self._finish_run(live, task, record)
        else:
            log.warning("Job %s could not be started, and will be tried again; see forkserver.log", live.job.id)
            live.job.reason = "the machine could not start it, for lack of disk space or processes; it is tried again"
            self._loop.call_later(RETRY_SECONDS, self._finish_run, live, task, None)

    def _finish_run(self, live: LiveJob, task: Task, record: Record | None) -> None:
        name = live.run_name(task)
        del self._allocated[name]
        if record is None:
            self._runs.forget(name)
        else:
            self.forget_after_save(name)
            if record.outcome is None:
                self._runs.kill_leftovers(name, record)
                record = Record(0, RunResult("lost", LOST, time.time()), usage=record.usage)
        if task.devices:
            self._machine.locks.release_all_but(
                {device for each in self._allocated.values() for device in each.devices}
            )
        self._ended(live, task, record)
