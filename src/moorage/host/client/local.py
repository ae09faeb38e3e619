"""The back end for this machine's server. Its calls continue across a restart of the server."""

import os
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from moorage.host.api import protocol
from moorage.host.api.jobs import Details, Job
from moorage.host.api.output_paths import expand, is_per_task
from moorage.host.client.backend import Idle
from moorage.host.client.connection import Connection, NoServer

T = TypeVar("T")

FOLLOW_SECONDS = 0.1
MAX_REPEATS = 10
CHUNK_BYTES = 2**16
# After losing a server, leave whoever is restarting it some time before starting a private one.
RECONNECT_SECONDS = 0.5


class LocalBackend:
    is_local = True

    def __init__(self, directory: Path, *, start_server: bool) -> None:
        self._directory, self._start_server = directory, start_server
        self._job_directories: dict[int, Path] = {}

    def call(self, call: protocol.Call, kind: type[T]) -> T:
        if not isinstance(call, protocol.AwaitEnd):
            return self._call(call, kind)
        # A server that goes away is waited for, but one that was never there is an error.
        self._call(protocol.GetServerInfo(), protocol.ServerInfo)
        while True:
            with suppress(NoServer):
                return self._call(call, kind)
            time.sleep(RECONNECT_SECONDS)

    def attach(self, call: protocol.Enqueue, streams: Sequence[int], idle: Idle | None) -> Iterator[Job]:
        while True:
            try:
                with self._connect() as connection:
                    connection.send(call, streams)
                    while True:
                        if idle and call.accepted and not connection.has_reply():
                            idle(connection.fileno())
                        job, call = connection.receive(Job), replace(call, accepted=True)
                        yield job
                        if job.ended:
                            return
            except (ConnectionError, NoServer) as error:
                if isinstance(error, NoServer) and not call.accepted:
                    raise
                time.sleep(RECONNECT_SECONDS)

    def log(self, job: int, task: int, *, follow: bool, tail: int | None) -> Iterator[bytes]:
        """The file of `--output`, if there is one, comes before what the server has logged."""
        with ExitStack() as stack:
            output = log = None
            for tick, _ in enumerate(self._ticks_until_end(job, task) if follow else [None]):
                lines = None if tick else tail
                if log is None and output is None:
                    files: list[int] = []
                    known = self._call(protocol.OpenLog(job, task), Job, files)
                    log = stack.enter_context(_from_last_lines(files[0], lines)) if files else None
                    # If the file could not be made, the log says why.
                    with suppress(OSError if log else FileNotFoundError):
                        if path := self._output_path(known, task):
                            output = stack.enter_context(_from_last_lines(os.open(path, os.O_RDONLY), lines))
                for file in filter(None, (output, log)):
                    yield from _new_chunks(file)

    def _output_path(self, job: Job, task: int) -> Path | None:
        """The client reads it, since the server must never open a path that a user chose."""
        pattern = job.request.output
        if not (pattern and job.started) or not (is_per_task(pattern) or task == next(job.request.indices())):
            return None
        if job.id not in self._job_directories and (command := self._call(protocol.Show(job.id), Details).command):
            self._job_directories = {job.id: Path(os.fsdecode(command.folder))}
        path = self._job_directories.get(job.id, Path("/")) / expand(pattern, job, task)
        return path if path.is_file() else None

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
        return Connection(self._directory, start_server=self._start_server)

    def _call(self, call: protocol.Call, kind: type[T], files: list[int] | None = None) -> T:
        for _ in range(MAX_REPEATS):
            with suppress(ConnectionError), self._connect() as connection:
                connection.files = [] if files is None else files
                connection.send(call)
                return connection.receive(kind)
            time.sleep(RECONNECT_SECONDS)
        raise NoServer(f"the server in {self._directory} keeps hanging up; see its log")


def _from_last_lines(descriptor: int, lines: int | None) -> FileIO:
    """The file, positioned at the start of its last `lines` lines. It is read backwards, since it may be huge."""
    file = FileIO(descriptor)
    if lines is not None:
        end = file.seek(0, os.SEEK_END) - 1  # A final newline starts no line.
        while lines and end > 0:
            start = max(0, end - CHUNK_BYTES)
            before, *found = os.pread(descriptor, end - start, start).rsplit(b"\n", lines)
            lines, end = lines - len(found), start
            file.seek(0 if lines else start + len(before) + 1)
        if lines:
            file.seek(0)
    return file


def _new_chunks(file: FileIO) -> Iterator[bytes]:
    if os.fstat(file.fileno()).st_size < file.tell():
        file.seek(0)  # A task that starts has emptied what an earlier job left in the file.
    while chunk := file.read(CHUNK_BYTES):
        yield chunk
