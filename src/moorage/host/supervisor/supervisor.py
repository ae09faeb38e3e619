"""The process that supervises a run of a task. It needs no server, so tasks outlive theirs.

It keeps the server's rights and only its child takes the owner's, so under root's server a job can neither kill
its supervisor nor forge its record. It closes the run's pipe only when the last descendant has ended.
"""

import fcntl
import math
import os
import select
import signal
import socket
import time
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import msgspec

from moorage.host.supervisor import fd_passing, linux
from moorage.host.supervisor.cgroups import TaskCgroup
from moorage.host.supervisor.logs import Log
from moorage.host.supervisor.messages import RECORD_BYTES, Cause, Launch, Record, RunResult
from moorage.host.supervisor.spawn import NotRunnable, spawn

# Descendants get this long after the command has ended, so that a `tee` behind it can write its last lines.
LINGER_SECONDS = 0.25
MEMORY_WATCH_SECONDS = 0.25
KILL_AGAIN_SECONDS = 0.05
LONGEST_SLEEP_SECONDS = 86_400
START_WATCH_SECONDS = 0.25
OFFER_SECONDS = 0.5

_launches = msgspec.msgpack.Decoder(Launch)


def signal_pipe(*numbers: int) -> int:
    """A descriptor from which the number of each of these signals can be read."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return readable


def supervise_runs(message: fd_passing.LaunchMessage | None, offers: socket.socket) -> None:
    """Supervise one run after another while they come quickly, which spares each a fork and an exit of ours."""
    os.setsid()
    linux.adopt_orphans()
    # `nohup moorage serve &` ignores the last three. A command would inherit that, but inherits no handler.
    signals = signal_pipe(signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # The thread outlives each command, since a program may ask to be killed when the thread that started it ends.
    starter = ThreadPoolExecutor(1)
    while message:
        launch, (control_pipe, *streams) = message
        if Supervisor(_launches.decode(launch), control_pipe, streams).run(signals, starter).cause == "lost":
            return
        # The offer comes first, so that it is there when the server sees the end.
        with fd_passing.offer_idle_channel(offers) as channel:
            os.close(control_pipe)
            if not select.select([channel], [], [], OFFER_SECONDS)[0]:
                # From now on sending fails, and what was sent just in time can still be read.
                channel.shutdown(socket.SHUT_RD)
            message = fd_passing.receive(channel)


class Supervisor:
    def __init__(self, launch: Launch, control_pipe: int, streams: list[int]) -> None:
        self._launch = launch
        self._control_pipe = control_pipe
        self._streams = streams
        self._cgroup = TaskCgroup(Path(launch.cgroup)) if launch.cgroup else None
        self._log = Log(Path(launch.log), launch.owner.uid, launch.log_limit) if launch.log else None
        self._output: int | None = None
        self._inputs = select.poll()
        self._inputs.register(control_pipe, select.POLLIN)
        self._cause: Cause | None = None
        self._terminate_at = time.monotonic() + (launch.time_limit or math.inf)
        self._kill_at = self._check_memory_at = math.inf

    def run(self, signals: int, starter: Executor) -> RunResult:
        """Until the record exists nothing has run, and the server may try again. After that it never will."""
        launch = self._launch
        if self._log:
            self._output, self._streams = _capture(launch.owner.uid)
        limited = self._cgroup is not None and self._cgroup.create(launch.memory, launch.cpus)
        record = os.open(launch.record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Written at full length now, so that a disk that fills up meanwhile still has space for the result.
            _write(record, Record(os.getpid()))
            child = self._start(starter)
        except OSError:
            Path(launch.record).unlink()
            raise
        except NotRunnable as error:
            if self._log:
                self._log.add(f"moorage: {error}\n".encode())
            outcome = self._result(error.status, str(error))
        else:
            if launch.memory and not limited:
                self._check_memory_at = time.monotonic() + MEMORY_WATCH_SECONDS
            outcome = self._result(self._watch(child, signals))
        _write_at_last(record, Record(os.getpid(), outcome))
        os.close(record)
        return outcome

    def _start(self, starter: Executor) -> int:
        """A start can hang on a network file system, and the task must still end when it is told to."""
        starting = starter.submit(spawn, self._launch, self._streams, self._cgroup)
        while not wait([starting], START_WATCH_SECONDS).done:
            now = time.monotonic()
            if self._inputs.poll(0):
                self._stop("stopped", now)
            if now >= self._terminate_at:
                self._cause = self._cause or "time-limit"
                linux.signal_all(_descendants(), signal.SIGKILL)
        for stream in set(self._streams):
            os.close(stream)
        return starting.result()

    def _result(self, status: int, error_text: str = "") -> RunResult:
        if self._cgroup:
            if self._cgroup.ran_out_of_memory():
                self._cause = "memory-limit"
            self._cgroup.remove()
        if self._log and self._output:
            self._copy_output()
            os.close(self._output)
            self._log.close()
        cause = "not-runnable" if error_text else self._cause or "exit"
        return RunResult(cause, status, time.time(), error_text, self._log.loss if self._log else "")

    def _watch(self, child: int, signals: int) -> int:
        """Wait until no descendant is left, and return the command's status as a shell would give it."""
        status = 0
        for descriptor in filter(None, (signals, self._output)):
            self._inputs.register(descriptor, select.POLLIN)
        while True:
            due = min(self._terminate_at, self._kill_at, self._check_memory_at) - time.monotonic()
            ready = dict(self._inputs.poll(max(0, min(due, LONGEST_SLEEP_SECONDS)) * 1000))
            if self._output in ready:
                self._copy_output()
            received = {each: os.read(each, 4096) for each in (signals, self._control_pipe) if each in ready}
            ended, any_left = linux.reap()
            now = time.monotonic()
            if signal.SIGTERM in received.get(signals, b""):
                self._stop("lost", now)  # The machine is shutting down.
            if child in ended:
                code = os.waitstatus_to_exitcode(ended[child])
                status, child = code if code >= 0 else 128 - code, 0
                self._stop("exit", now + LINGER_SECONDS)
            if not any_left:
                return status
            if self._control_pipe in received:
                self._stop("stopped", now)
            if now >= self._check_memory_at:
                self._check_memory(now)
            self._signal_if_due(now)

    def _copy_output(self) -> None:
        if self._log and self._output:
            # One read empties the pipe, even if the task has made it larger.
            with suppress(BlockingIOError):
                self._log.add(os.read(self._output, fcntl.fcntl(self._output, fcntl.F_GETPIPE_SZ)))

    def _check_memory(self, now: float) -> None:
        self._check_memory_at = now + MEMORY_WATCH_SECONDS
        if linux.use_more_memory_than(_descendants(), self._launch.memory):
            self._cause = self._cause or "memory-limit"
            self._terminate_at, self._kill_at = math.inf, now

    def _stop(self, cause: Cause, when: float) -> None:
        """The first cause is the one that counts."""
        if self._cause is None:
            self._cause, self._terminate_at = cause, when

    def _signal_if_due(self, now: float) -> None:
        if now >= self._terminate_at:
            self._cause = self._cause or "time-limit"
            self._terminate_at, self._kill_at = math.inf, now + self._launch.grace
            flock = _descendants()
            linux.signal_all(flock, signal.SIGTERM)
            linux.signal_all(flock, signal.SIGCONT)
        elif now >= self._kill_at:
            self._kill_at = now + KILL_AGAIN_SECONDS
            if self._cgroup:
                self._cgroup.kill()
            linux.signal_all(_descendants(), signal.SIGKILL)


def _capture(owner: int) -> tuple[int, list[int]]:
    """Where a task's output can be read, and its three streams."""
    readable, writable = os.pipe()
    # The owner must be able to open it again as /dev/stdout.
    os.fchown(writable, owner, -1)
    # Our end writes too, so that it stays quiet when the task closes its own.
    output = os.open(f"/proc/self/fd/{readable}", os.O_RDWR | os.O_NONBLOCK)
    os.close(readable)
    return output, [os.open(os.devnull, os.O_RDONLY), writable, writable]


def _descendants() -> list[int]:
    return linux.with_descendants(linux.children(os.getpid()))


def _write(descriptor: int, record: Record) -> None:
    os.pwrite(descriptor, msgspec.json.encode(record).ljust(RECORD_BYTES), 0)


def _write_at_last(descriptor: int, record: Record) -> None:
    """A copy-on-write file system that is full refuses even to overwrite."""
    while True:
        with suppress(OSError):
            return _write(descriptor, record)
        time.sleep(1)
