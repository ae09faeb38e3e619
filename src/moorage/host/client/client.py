"""The Python client. The commands use it too, so it can do all that they can.

client = Client()
job = client.submit(["python", "train.py"], gpus=1, memory="16Gi", time="2h")
print(client.wait(job.id).exit_status, b"".join(client.logs(job.id)))
"""

import os
import select
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, Unpack

from msgspec.structs import replace

from moorage.host.api import protocol
from moorage.host.api.jobs import Details, Job, Listing, State
from moorage.host.api.paths import socket_dir
from moorage.host.client.connection import Connection, NoServer
from moorage.host.client.options import SubmitOptions, Word, command_for, queue_path, request_for

if TYPE_CHECKING:
    from moorage.model.views import ConfigPreview, DryRun, QueueView

T = TypeVar("T")

FOLLOW_SECONDS = 0.1
MAX_REPEATS = 10
# After losing a server, leave whoever is restarting it some time before starting a private one.
RECONNECT_SECONDS = 0.5

Idle = Callable[[Connection], None]
"""Does something useful until the connection has a reply to read."""


class Client:
    """Talks to this machine's server. Calls carry on across a restart of the server, and errors are `MoorageError`."""

    def __init__(self, state_dir: Word | None = None, *, start_server: bool = True) -> None:
        self._folder = Path(state_dir).absolute() if state_dir else socket_dir()
        self._start_server = start_server

    def submit(
        self,
        command: Sequence[Word],
        *,
        folder: Word | None = None,
        env: Mapping[str, str] | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Queue a command. The job is stored when this returns."""
        return self.enqueue(enqueue_call(command, folder, env, options))

    def run(
        self,
        command: Sequence[Word],
        *,
        folder: Word | None = None,
        env: Mapping[str, str] | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Run a command on this process's own standard streams, and return the job once it has ended."""
        *_, job = self.attach(enqueue_call(command, folder, env, options), (0, 1, 2))
        return job

    def enqueue(self, call: protocol.Enqueue) -> Job:
        return self._call(call, Job)

    def attach(self, call: protocol.Enqueue, streams: Sequence[int], idle: Idle | None = None) -> Iterator[Job]:
        """Run a job on three open files, and yield it whenever its state changes. Leaving early cancels it."""
        while True:
            try:
                with self._connect() as connection:
                    connection.send(call, streams)
                    while True:
                        if idle and call.accepted and not connection.has_reply():
                            idle(connection)
                        job, call = connection.receive(Job), replace(call, accepted=True)
                        yield job
                        if job.ended:
                            return
            except (ConnectionError, NoServer) as error:
                if isinstance(error, NoServer) and not call.accepted:
                    raise
                time.sleep(RECONNECT_SECONDS)

    def dry_run(self, **options: Unpack[SubmitOptions]) -> "DryRun":
        """Where and when such a job would start. Nothing is queued."""
        from moorage.model.views import DryRun

        return self._call(protocol.DryRunJob(request_for(**options)), DryRun)

    def jobs(
        self, *, limit: int | None = None, user: str | None = None, queue: str | None = None, state: State | None = None
    ) -> Listing:
        """Jobs in the order of their ids. A limit keeps those that run, then those that wait, then the latest."""
        return self._call(protocol.ListJobs(limit, user, queue and queue_path(queue), state), Listing)

    def job(self, job: int) -> Details:
        return self._call(protocol.Show(job), Details)

    def why(self, job: int) -> protocol.JobStatus:
        return self._call(protocol.Why(job), protocol.JobStatus)

    def cancel(self, job: int) -> Job:
        """Running tasks get SIGTERM, and may still be shutting down when this returns."""
        return self._call(protocol.CancelJob(job), Job)

    def wait(self, job: int) -> Job:
        self.server_info()  # A server that goes away is waited for, but one that was never there is an error.
        while True:
            with suppress(NoServer):
                return self._call(protocol.AwaitEnd(job), Job)
            time.sleep(RECONNECT_SECONDS)

    def logs(self, job: int, *, task: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """The output of one task, or of each in turn. With `follow` it goes on until they have ended."""
        for index in self._tasks_with_output(job, follow=follow) if task is None else [task]:
            yield from self._task_log(job, index, follow=follow)

    def queues(self) -> "list[QueueView]":
        from moorage.model.views import QueueView

        return self._call(protocol.ListQueues(), list[QueueView])

    def preview(self, yaml: str, horizon: float) -> "ConfigPreview":
        """What would change within `horizon` seconds under another `queues.yaml`. Nothing is touched."""
        from moorage.model.views import ConfigPreview

        return self._call(protocol.PreviewConfig(yaml, horizon), ConfigPreview)

    def server_info(self) -> protocol.ServerInfo:
        return self._call(protocol.GetServerInfo(), protocol.ServerInfo)

    def _tasks_with_output(self, job: int, *, follow: bool) -> Iterator[int]:
        yield 0  # Even if it has none, so that the server can say when the caller may not ask.
        index = 1
        while follow and not (known := self.why(job).job).ended and index < known.request.count:
            yield index
            index += 1
        yield from (task.index for task in self.job(job).tasks if task.index >= index)

    def _task_log(self, job: int, task: int, *, follow: bool) -> Iterator[bytes]:
        with ExitStack() as stack:
            log = None
            for _ in self._ticks_until_end(job, task) if follow else [None]:
                if log is None:
                    files: list[int] = []
                    self._call(protocol.OpenLog(job, task), Job, files)
                    log = stack.enter_context(os.fdopen(files[0], "rb", buffering=0)) if files else None
                while log and (chunk := log.read(2**16)):
                    yield chunk

    def _ticks_until_end(self, job: int, task: int) -> Iterator[None]:
        """Yields at once, then periodically, and a last time after the task has ended."""
        while True:
            yield
            with suppress(ConnectionError, NoServer), self._connect() as connection:
                connection.send(protocol.AwaitEnd(job, task))
                while not select.select([connection], [], [], FOLLOW_SECONDS)[0]:
                    yield
                connection.receive(Job)
                break
            time.sleep(RECONNECT_SECONDS)
        yield

    def _connect(self) -> Connection:
        return Connection(self._folder, start_server=self._start_server)

    def _call(self, call: protocol.Call, kind: type[T], files: list[int] | None = None) -> T:
        for _ in range(MAX_REPEATS):
            with suppress(ConnectionError), self._connect() as connection:
                connection.files = [] if files is None else files
                connection.send(call)
                return connection.receive(kind)
            time.sleep(RECONNECT_SECONDS)
        raise NoServer(f"the server in {self._folder} keeps hanging up; see its log")


def enqueue_call(
    command: Sequence[Word], folder: Word | None, env: Mapping[str, str] | None, options: SubmitOptions
) -> protocol.Enqueue:
    request = request_for(**options)
    return protocol.Enqueue(os.urandom(16).hex(), request, command_for(command, folder, env, request))
