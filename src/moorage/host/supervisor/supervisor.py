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
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from moorage.host.api.jobs import Command, SignalTarget
from moorage.host.supervisor import fd_passing, linux
from moorage.host.supervisor.cgroups import TaskCgroup
from moorage.host.supervisor.command import read_command, task_command
from moorage.host.supervisor.logs import Log
from moorage.host.supervisor.messages import Cause, Control, Launch, RunResult, SendSignal, SetTimeLimit, Stop
from moorage.host.supervisor.record import RecordFile
from moorage.host.supervisor.spawn import NotRunnable, spawn
from moorage.host.supervisor.usage import UsageMeter

# Descendants get this long after the command has ended, so that a `tee` behind it can write its last lines.
LINGER_SECONDS = 0.25
MEMORY_WATCH_SECONDS = 0.25
KILL_AGAIN_SECONDS = 0.05
LONGEST_SLEEP_SECONDS = 86_400
START_WATCH_SECONDS = 0.25
IDLE_SECONDS = 0.5

_launches = msgspec.msgpack.Decoder(Launch)
_controls: "msgspec.json.Decoder[Control]" = msgspec.json.Decoder(Control)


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
        launch, (control_pipe, command_file, *streams) = message
        supervisor = Supervisor(_launches.decode(launch), control_pipe, streams)
        if supervisor.run(read_command(command_file), signals, starter).cause == "lost":
            return
        # The offer comes first, so that it is there when the server sees the end.
        with fd_passing.offer_idle_channel(offers) as channel:
            os.close(control_pipe)
            if not select.select([channel], [], [], IDLE_SECONDS)[0]:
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
        self._controls: list[Control] = []
        self._cause: Cause | None = None
        self._main_process = 0
        self._started = time.monotonic()
        self._meter = UsageMeter(self._started)
        self._warn_at = self._terminate_at = self._kill_at = self._check_memory_at = math.inf
        if launch.time_limit:
            self._set_time_limit(launch.time_limit)

    def run(self, command: Command | None, signals: int, starter: Executor) -> RunResult:
        """Until the record exists nothing has run, and the server may try again. After that it never will."""
        launch = self._launch
        if self._log:
            self._output, self._streams = _capture(launch.owner.uid)
        limited = self._cgroup is not None and self._cgroup.create(launch.memory, launch.cpus)
        record = RecordFile(launch)
        with ExitStack() as resources:
            for lock in filter(None, (linux.bind_abstract_name(f"{name}/{os.getpid()}") for name in launch.gpu_locks)):
                resources.enter_context(lock)
            try:
                record.write()
                self._main_process = self._start(command, resources, starter)
            except OSError:
                Path(launch.record).unlink()
                raise
            except NotRunnable as error:
                if self._log:
                    self._log.add(f"moorage: {error}\n".encode())
                result = self._result(error.status, str(error))
            else:
                record.note_main_process(self._main_process)
                if launch.memory and not limited:
                    self._check_memory_at = time.monotonic() + MEMORY_WATCH_SECONDS
                result = self._result(self._watch(signals, record))
        record.finish(result, self._meter.total())
        return result

    def _start(self, command: Command | None, resources: ExitStack, starter: Executor) -> int:
        """A start can hang on a network file system, and the task must still end when it is told to."""
        try:
            if command is None:
                raise NotRunnable("cannot read the job's command", ValueError("its row in the database is damaged"))
            command = resources.enter_context(task_command(command, self._launch))
            starting = starter.submit(spawn, command, self._launch, self._streams, self._cgroup)
            while not wait([starting], START_WATCH_SECONDS).done:
                now = time.monotonic()
                if self._inputs.poll(0):
                    self._read_controls()
                if any(isinstance(control, Stop) for control in self._controls):
                    self._stop("stopped", now)
                if now >= self._terminate_at:
                    self._cause = self._cause or "time-limit"
                    linux.signal_all(_descendants(), signal.SIGKILL)
            return starting.result()
        finally:
            for stream in set(self._streams):
                os.close(stream)

    def _result(self, status: int, error: str = "") -> RunResult:
        if self._cgroup:
            if self._cgroup.ran_out_of_memory():
                self._cause = "memory-limit"
            self._cgroup.remove()
        if self._log and self._output:
            self._copy_output()
            os.close(self._output)
            self._log.close()
        cause = "not-runnable" if error else self._cause or "exit"
        return RunResult(cause, status, time.time(), error, self._log.loss if self._log else "")

    def _watch(self, signals: int, record: RecordFile) -> int:
        """Wait until no descendant is left, and return the command's status as a shell would give it."""
        status = 0
        for descriptor in filter(None, (signals, self._output)):
            self._inputs.register(descriptor, select.POLLIN)
        while True:
            due = min(self._warn_at, self._terminate_at, self._kill_at, self._check_memory_at, self._meter.sample_at)
            seconds = 0 if self._controls else max(0, min(due - time.monotonic(), LONGEST_SLEEP_SECONDS))
            ready = dict(self._inputs.poll(seconds * 1000))
            if self._output in ready:
                self._copy_output()
            if self._control_pipe in ready:
                self._read_controls()
            received = os.read(signals, 4096) if signals in ready else b""
            ended, any_left = linux.reap()
            now = time.monotonic()
            self._meter.add_ended(usage for _, usage in ended.values())
            if signal.SIGTERM in received:
                self._stop("lost", now)  # The machine is shutting down.
            if self._main_process in ended:
                code = os.waitstatus_to_exitcode(ended[self._main_process][0])
                status, self._main_process = code if code >= 0 else 128 - code, 0
                self._stop("exit", now + LINGER_SECONDS)
            if not any_left:
                return status
            while self._controls:
                self._obey(self._controls.pop(0), now)
            if now >= self._check_memory_at:
                self._check_memory(now)
            if now >= self._meter.sample_at:
                record.note_usage(self._meter.sample(_descendants(), now))
            self._signal_if_due(now)

    def _read_controls(self) -> None:
        """Each message is written at once and is short, so a read of the whole pipe never splits one."""
        self._controls += _controls.decode_lines(_read_pipe(self._control_pipe))

    def _obey(self, control: Control, now: float) -> None:
        match control:
            case Stop(delay):
                if delay is not None and self._cause is None:
                    self._warn()
                self._stop("stopped", now + (delay or 0))
            case SendSignal(number, target):
                linux.signal_all(
                    self._processes(target or "handlers", number) or self._processes(target, number), number
                )
            case SetTimeLimit(seconds) if self._cause is None and seconds != self._launch.time_limit:
                self._launch = replace(self._launch, time_limit=seconds)
                self._set_time_limit(seconds)

    def _set_time_limit(self, seconds: float) -> None:
        self._terminate_at = self._started + seconds
        if early := self._launch.early_signal:
            # At the very start no process has a handler yet.
            self._warn_at = self._terminate_at - (early.seconds if early.seconds < seconds else seconds / 2)

    def _warn(self) -> None:
        self._warn_at = math.inf
        if early := self._launch.early_signal:
            linux.signal_all(self._processes(early.target, early.number), early.number)

    def _processes(self, target: SignalTarget | None, number: int) -> list[int]:
        if target == "main":
            return [self._main_process] if self._main_process else []
        pids = [pid for pid in _descendants() if target != "child-handlers" or pid != self._main_process]
        return pids if target in ("all", None) else [pid for pid in pids if linux.handles_signal(pid, number)]

    def _copy_output(self) -> None:
        if self._log and self._output:
            with suppress(BlockingIOError):
                self._log.add(_read_pipe(self._output))

    def _check_memory(self, now: float) -> None:
        self._check_memory_at = now + MEMORY_WATCH_SECONDS
        if held := linux.memory_above(_descendants(), self._launch.memory):
            self._meter.note_memory(held)
            self._cause = self._cause or "memory-limit"
            self._terminate_at, self._kill_at = math.inf, now

    def _stop(self, cause: Cause, when: float) -> None:
        """The first cause is the one that counts, and the earliest time."""
        self._cause, self._warn_at = self._cause or cause, math.inf
        if self._kill_at == math.inf:
            self._terminate_at = min(self._terminate_at, when)

    def _signal_if_due(self, now: float) -> None:
        if now >= self._warn_at:
            self._warn()
        if now >= self._terminate_at:
            self._cause = self._cause or "time-limit"
            self._terminate_at, self._kill_at = math.inf, now + self._launch.grace
            pids = _descendants()
            linux.signal_all(pids, signal.SIGTERM)
            linux.signal_all(pids, signal.SIGCONT)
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


def _read_pipe(pipe: int) -> bytes:
    """One read empties the pipe, even if the task has made it larger."""
    return os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))


def _descendants() -> list[int]:
    return linux.with_descendants(linux.children(os.getpid()))
