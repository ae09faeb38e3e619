"""Turns a placed task into a running one, but only once its placement is on disk: that is why none starts twice."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from moorage.host.api.jobs import LOST, Command, Task, task_name
from moorage.host.api.settings import Settings
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.store import Store, StoreError
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.messages import Launch, Record, RunResult

RETRY_SECONDS = 1
THREAD_VARIABLES = [f"{library}_NUM_THREADS".encode() for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")]

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        state: Path,
        store: Store,
        runs: Runs,
        settings: Settings,
        ended: Callable[[LiveJob, Task, RunResult | None], None],
    ) -> None:
        """`ended` is called once for each task that was handed over, with None if it never started."""
        self.error_text: str | None = None
        self._logs = state / "logs"
        self._logs.mkdir(mode=0o700, exist_ok=True)
        self._store, self._runs, self._settings, self._ended = store, runs, settings, ended
        self._loop = asyncio.get_running_loop()
        self._placed: dict[str, tuple[LiveJob, Task]] = {}
        self._finished_runs: list[str] = []
        self._allocated: dict[str, Task] = {}
        self._own_cpus = os.sched_getaffinity(0)
        self._save_due = self._closing = False

    def log_path(self, job: int, index: int) -> Path:
        return self._logs / f"{task_name(job, index)}.log"

    def start(self, live: LiveJob, task: Task) -> None:
        name = live.run_name(task)
        self._placed[name], self._allocated[name] = (live, task), task
        self.save_soon()

    def adopt(self, live: LiveJob, task: Task, *, rebooted: bool) -> None:
        """Take over a task that an earlier server had placed."""
        name = live.run_name(task)
        self._allocated[name] = task
        if not self._runs.adopt(name, partial(self._closed, live, task)):
            # A power cut may have taken the record with it, so after one its absence proves nothing.
            self._finish_run(live, task, self._runs.record(name) or (Record(supervisor=0) if rebooted else None))

    def stop(self, live: LiveJob, task: Task) -> None:
        name = live.run_name(task)
        if self._placed.pop(name, None):
            self._loop.call_soon(self._finish_run, live, task, None)
        else:
            self._runs.stop(name)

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
            if not self.error_text:
                log.error("No job will start until the state can be written again: %s", error)
                self._loop.call_later(RETRY_SECONDS, self._save_again)
            self.error_text = f"no job can start, because the state cannot be written: {error}"
            return
        self.error_text = None
        while self._finished_runs:
            self._runs.forget(self._finished_runs.pop())
        for name, (live, task) in list(self._placed.items()):
            # After a restart, a `moorage run` has to bring its streams again.
            if live.streams or not live.job.attached:
                del self._placed[name]
                self._launch(name, live, task)

    def close(self) -> None:
        """What has been placed but not started is left to the next server."""
        self._closing = True

    def _save_again(self) -> None:
        self.save()
        if self.error_text:
            self._loop.call_later(RETRY_SECONDS, self._save_again)

    def _launch(self, name: str, live: LiveJob, task: Task) -> None:
        job, cgroup = live.job, self._runs.cgroup_path(name)
        command = self._store.command(job.id)
        launch = Launch(
            command=replace(command, environment=_environment(command, live, task)),
            owner=live.stored.owner,
            record=str(self._runs.record_path(name)),
            log=None if job.attached else str(self.log_path(job.id, task.index)),
            log_limit=self._settings.log_limit,
            terminal=live.terminal,
            cpus=self._cpus_for(task),
            numa=task.numa,
            memory=job.request.memory,
            time_limit=job.request.time,
            grace=self._settings.grace,
            cgroup=str(cgroup) if cgroup else None,
        )
        try:
            self._runs.start(name, launch, live.streams, partial(self._closed, live, task))
        except OSError as error:
            log.warning("Job %s: %s", job.id, error)
            self._closed(live, task, None)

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
        if record:
            self._finished_runs.append(name)
            self._ended(live, task, record.outcome or RunResult("lost", LOST, time.time()))
        else:
            self._runs.forget(name)
            self._ended(live, task, None)


def _environment(command: Command, live: LiveJob, task: Task) -> dict[bytes, bytes]:
    job = live.job
    cpus = math.ceil(job.request.cpus)
    ours = {
        "MOORAGE_JOB_ID": job.id,
        "MOORAGE_QUEUE": job.queue,
        "MOORAGE_TASK_INDEX": task.index,
        "MOORAGE_TASK_COUNT": job.request.count,
        "MOORAGE_RESTARTS": task.starts - 1,
        "MOORAGE_CPUS": cpus,
        # A described machine may lack UUIDs. Its GPUs are then called gpu0, gpu1, ... in PCI order.
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.removeprefix("gpu") for gpu in task.devices),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    environment = command.environment | {name.encode(): str(value).encode() for name, value in ours.items()}
    for name in THREAD_VARIABLES:
        # Fewer threads than CPUs can be deliberate, as with one for each of several worker processes.
        asked = environment.get(name, b"")[:9]
        if not (asked.isdigit() and 0 < int(asked) <= cpus):
            environment[name] = b"%d" % cpus
    return environment
