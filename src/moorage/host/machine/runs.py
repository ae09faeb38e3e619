"""The server's side of running tasks: it starts supervisors, finds them again after a restart, and detects their end.

A run has two files. Its pipe is open for reading exactly as long as its launch is under way or its supervisor lives,
so no process id is ever trusted. Its record exists once the command may have started, and at the end holds the
outcome. A closed pipe with no record therefore proves that nothing ran.
"""

import asyncio
import errno
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from moorage.host.supervisor import fd_passing, linux
from moorage.host.supervisor.cgroups import TaskCgroup
from moorage.host.supervisor.messages import RUN_VARIABLE, VERSION, Control, Launch, Record
from moorage.model.errors import MoorageError

# A process may fork between being found and being killed.
KILL_ROUNDS = 3

Ended = Callable[[Record | None], None]
"""Called with None if the command was never started."""


class Runs:
    def __init__(self, state: Path, subtree: Path | None) -> None:
        """Make it before the server raises its own limit on open files, which tasks should not inherit."""
        if not linux.can_find_children():
            raise MoorageError("no job could ever be stopped here, because the kernel lacks CONFIG_PROC_CHILDREN")
        self._directory = state / "runs"
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._subtree = subtree
        self._open_files_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._pipes: dict[str, int] = {}
        self._offers, self._offers_far_end = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._start_fork_server()

    def record_path(self, name: str) -> Path:
        return self._directory / f"{name}.json"

    def cgroup_path(self, name: str) -> Path | None:
        return self._subtree / f"task-{name}" if self._subtree else None

    def start(self, name: str, launch: Launch, files: Sequence[int], ended: Ended) -> None:
        """`files` are the command, and any three streams. Raises OSError only if nothing was started."""
        if self._fork_server.poll() is not None:
            self._channel.close()
            self._start_fork_server()
        os.mkfifo(self._directory / name, 0o600)
        control_pipe = os.open(self._directory / name, os.O_RDWR)
        try:
            self._listen(name, ended)
            body = msgspec.msgpack.encode(launch)
            # If whoever gets it dies at this moment, the pipe closes and says so.
            if not fd_passing.send_to_idle_supervisor(self._offers, body, [control_pipe, *files]):
                fd_passing.send(self._channel, body, [control_pipe, *files])
        finally:
            os.close(control_pipe)

    def adopt(self, name: str, ended: Ended) -> bool:
        """Follow a run that an earlier server started, if it is still going on."""
        try:
            self._listen(name, ended)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENXIO):
                raise
            return False
        return True

    def is_followed(self, name: str) -> bool:
        return name in self._pipes

    def send(self, name: str, control: Control) -> None:
        if name in self._pipes:
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(self._pipes[name], msgspec.json.encode(control) + b"\n")

    def can_only_stop(self, name: str) -> bool:
        """Whether an earlier release started the run, whose supervisor takes any message for a stop."""
        record = self.record(name)
        return record is not None and record.supervisor != 0 and record.version < VERSION

    def record(self, name: str) -> Record | None:
        try:
            return msgspec.json.decode(self.record_path(name).read_bytes(), type=Record)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeError):
            return Record(supervisor=0)

    def process_ids(self, name: str) -> list[int]:
        record = self.record(name) if name in self._pipes else None
        return linux.with_descendants(linux.children(record.supervisor)) if record else []

    def kill_leftovers(self, name: str, record: Record) -> None:
        """End the processes of a run whose supervisor was killed. Nothing else would enforce their limits."""
        for _ in range(KILL_ROUNDS):
            pids = linux.with_variable(RUN_VARIABLE, str(self.record_path(name)))
            if record.main_process and linux.start_ticks(record.main_process[0]) == record.main_process[1]:
                pids.append(record.main_process[0])
            if not pids:
                return
            linux.signal_all(linux.with_descendants(pids), signal.SIGKILL)

    def forget(self, name: str) -> None:
        """Remove the files of a run whose end has been stored."""
        (self._directory / name).unlink(missing_ok=True)
        self.record_path(name).unlink(missing_ok=True)
        if path := self.cgroup_path(name):
            # Only if both its supervisor and the fork server were killed is anything left there.
            with suppress(OSError):
                TaskCgroup(path).kill()
            TaskCgroup(path).remove()

    def names(self) -> set[str]:
        """Of all runs that have files."""
        return {path.name.removesuffix(".json") for path in self._directory.iterdir()}

    def close(self) -> None:
        """Stop following the runs, which continue."""
        for channel in self._channel, self._offers, self._offers_far_end:
            channel.close()
        for pipe in self._pipes.values():
            asyncio.get_running_loop().remove_reader(pipe)
            os.close(pipe)
        self._pipes.clear()

    def _listen(self, name: str, ended: Ended) -> None:
        def closed() -> None:
            loop.remove_reader(pipe)
            os.close(self._pipes.pop(name))
            ended(self.record(name))

        loop = asyncio.get_running_loop()
        pipe = self._pipes[name] = os.open(self._directory / name, os.O_WRONLY | os.O_NONBLOCK)
        # The writing end of a pipe becomes "readable" when it has no reader left.
        loop.add_reader(pipe, closed)

    def _start_fork_server(self) -> None:
        self._channel, far_end = socket.socketpair()
        # It outlives the server, so it must not hold the server's own output open.
        with far_end, (self._directory.parent / "forkserver.log").open("ab") as log:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-m", "moorage.host.supervisor.forkserver"],
                stdin=far_end.fileno(),
                stdout=self._offers_far_end.fileno(),
                stderr=log,
                start_new_session=True,
            )
        resource.prlimit(self._fork_server.pid, resource.RLIMIT_NOFILE, self._open_files_limit)
