"""The Python client. The commands use it too, so it can do all that they can.

client = Client()
job = client.submit(["python", "train.py"], gpus=1, memory="16Gi", time="2h")
print(client.wait(job.id).exit_status, b"".join(client.logs(job.id)))
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from moorage.host.api import protocol
from moorage.host.api.jobs import Details, Job, Listing, Request, SignalTarget, State
from moorage.host.api.paths import socket_dir
from moorage.host.client.backend import Backend, Idle
from moorage.host.client.command import CommandOptions, Word, command_for, container_command, items_for
from moorage.host.client.local import LocalBackend
from moorage.host.client.options import RequestOptions, convert_options, queue_path, read_signal, request_for

if TYPE_CHECKING:
    from moorage.model.views import ConfigPreview, DryRun, QueueView


class SubmitOptions(RequestOptions, CommandOptions, total=False):
    """The options of `moorage submit`."""


class Client:
    """Submits and controls jobs, by default on this machine. Errors are `MoorageError`.

    A method that takes `tasks` acts on the tasks with those indices, and without any on the whole job. A change is
    stored when its method returns.
    """

    def __init__(
        self, state_dir: Word | None = None, *, start_server: bool = True, backend: Backend | None = None
    ) -> None:
        self._backend = backend or LocalBackend(
            Path(state_dir).absolute() if state_dir else socket_dir(), start_server=start_server
        )

    @property
    def is_local(self) -> bool:
        return self._backend.is_local

    def submit(self, command: Sequence[Word] = (), **options: Unpack[SubmitOptions]) -> Job:
        """Queue a command, or with `script` a script and its arguments."""
        return self.enqueue(enqueue_call(command, options, self.is_local))

    def run(self, command: Sequence[Word] = (), **options: Unpack[SubmitOptions]) -> Job:
        """Run a command on this process's own standard streams, and return the job once it has ended."""
        *_, job = self.attach(enqueue_call(command, options, self.is_local), (0, 1, 2))
        return job

    def enqueue(self, call: protocol.Enqueue) -> Job:
        return self._backend.call(call, Job)

    def attach(self, call: protocol.Enqueue, streams: Sequence[int], idle: Idle | None = None) -> Iterator[Job]:
        """Run a job on three open files, and yield it whenever its state changes. Leaving early cancels it."""
        return self._backend.attach(call, streams, idle)

    def dry_run(self, **options: Unpack[RequestOptions]) -> "DryRun":
        """Where and when such a job would start. Nothing is queued."""
        return self.dry_run_request(request_for(**options))

    def dry_run_request(self, request: Request) -> "DryRun":
        from moorage.model.views import DryRun

        return self._backend.call(protocol.DryRunJob(request), DryRun)

    def jobs(
        self,
        *,
        limit: int | None = None,
        user: str | None = None,
        queue: str | None = None,
        state: State | None = None,
        ids: Iterable[int] | None = None,
        name: str | None = None,
        unfinished: bool = False,
        since: float | None = None,
        tasks: bool = False,
    ) -> Listing:
        """Jobs in the order of their ids. A limit keeps those that run, then those that wait, then the latest.

        `since` leaves out the jobs that ended before that time. `tasks` adds the task records of arrays and gangs.
        """
        queue, wanted = queue and queue_path(queue), None if ids is None else tuple(ids)
        call = protocol.ListJobs(limit, user, queue, state, wanted, name, unfinished, since, tasks)
        return self._backend.call(call, Listing)

    def job(self, job: int) -> Details:
        return self._backend.call(protocol.Show(job), Details)

    def why(self, job: int) -> protocol.JobStatus:
        return self._backend.call(protocol.Why(job), protocol.JobStatus)

    def cancel(self, job: int, tasks: Iterable[int] = ()) -> Job:
        """Running tasks get SIGTERM, and may still be shutting down when this returns."""
        return self._backend.call(protocol.CancelJob(job, tuple(tasks)), Job)

    def cancel_all(self) -> list[int]:
        """Cancel the caller's unfinished jobs, and return their ids."""
        return self._backend.call(protocol.CancelAll(), list[int])

    def hold(self, job: int, tasks: Iterable[int] = ()) -> Job:
        """Start nothing more until `release`. Running tasks continue."""
        return self._backend.call(protocol.HoldJob(job, tuple(tasks)), Job)

    def release(self, job: int, tasks: Iterable[int] = ()) -> Job:
        return self._backend.call(protocol.ReleaseJob(job, tuple(tasks)), Job)

    def requeue(self, job: int, tasks: Iterable[int] = (), *, failed: bool = False) -> Job:
        """Run tasks again under the same id, stopping those that run. With `failed`, only those that ended badly."""
        return self._backend.call(protocol.RequeueJob(job, tuple(tasks), failed), Job)

    def signal(
        self, job: int, signal: int | str, tasks: Iterable[int] = (), *, target: SignalTarget | None = None
    ) -> Job:
        """By default it goes to a task's processes that have a handler for it, or if none has one to all of them."""
        return self._backend.call(protocol.SignalJob(job, tuple(tasks), read_signal(signal), target), Job)

    def update(
        self,
        job: int,
        *,
        time: float | str | None = None,
        priority: int | None = None,
        queue: str | None = None,
        max_running: int | None = None,
    ) -> Job:
        """Change what is given. A job can change its queue only while none of its tasks runs."""
        options = {"job": job, "time": time, "priority": priority, "queue": queue, "max_running": max_running}
        return self._backend.call(convert_options(options, protocol.UpdateJob), Job)

    def wait(self, job: int, task: int | None = None) -> Job:
        """Until the job has ended, or that one task."""
        return self._backend.call(protocol.AwaitEnd(job, task), Job)

    def wait_all(self) -> list[Job]:
        """Until the caller has no unfinished job. It returns those that it waited for."""
        ended: list[Job] = []
        while unfinished := self._backend.call(protocol.ListMine(), list[int]):
            ended += map(self.wait, unfinished)
        return ended

    def logs(
        self, job: int, *, task: int | None = None, follow: bool = False, tail: int | None = None
    ) -> Iterator[bytes]:
        """The output of one task, or of each in turn, or its last `tail` lines. `follow` goes on until they end."""
        for index in self._tasks_with_output(job, follow=follow) if task is None else [task]:
            yield from self._backend.log(job, index, follow=follow, tail=tail)

    def queues(self) -> "list[QueueView]":
        from moorage.model.views import QueueView

        return self._backend.call(protocol.ListQueues(), list[QueueView])

    def preview(self, yaml: str, horizon: float) -> "ConfigPreview":
        """What would change within `horizon` seconds under another `queues.yaml`. Nothing is touched."""
        from moorage.model.views import ConfigPreview

        return self._backend.call(protocol.PreviewConfig(yaml, horizon), ConfigPreview)

    def drain(self, gpus: Iterable[int] = (), *, start: float | None = None, reason: str = "") -> protocol.ServerInfo:
        """Start no task on these GPUs, or without any on the machine: from now, or from the Unix time `start`."""
        return self._backend.call(protocol.DrainMachine(tuple(gpus), start, reason), protocol.ServerInfo)

    def resume(self, gpus: Iterable[int] = ()) -> protocol.ServerInfo:
        """End the drains of these GPUs, or without any all drains."""
        return self._backend.call(protocol.ResumeMachine(tuple(gpus)), protocol.ServerInfo)

    def server_info(self) -> protocol.ServerInfo:
        return self._backend.call(protocol.GetServerInfo(), protocol.ServerInfo)

    def _tasks_with_output(self, job: int, *, follow: bool) -> Iterator[int]:
        details = self.job(job)
        indices = details.job.request.indices()
        last = next(indices)
        yield last  # Even if it has no output, so that the server can say when the caller may not ask.
        for index in indices if follow else ():
            if self.jobs(ids=[job], unfinished=True).jobs:
                yield (last := index)
            else:
                details = self.job(job)
                break
        yield from (task.index for task in details.tasks if task.index > last)


def enqueue_call(command: Sequence[Word], options: SubmitOptions, is_local: bool = True) -> protocol.Enqueue:
    """Checks the options, and reads the files that they name."""
    items = items_for(options)
    of_request = {name: value for name, value in options.items() if name not in CommandOptions.__annotations__}
    request = request_for(**of_request | ({"count": len(items)} if items else {}))  # type: ignore[arg-type]
    checked = command_for(command, options, request) if is_local else container_command(command, options)
    return protocol.Enqueue(os.urandom(16).hex(), request, checked, items=items)
