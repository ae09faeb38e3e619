"""Starts a task's command, confined and with its owner's rights."""

import fcntl
import os
import resource
import subprocess
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from moorage.host.api.jobs import Command
from moorage.host.supervisor import linux
from moorage.host.supervisor.cgroups import TaskCgroup
from moorage.host.supervisor.messages import Launch, OutputFile

_CONFINE, _ENTER, _RUN = "cannot confine the job", "cannot enter the job's directory", "cannot run the program"
_OUTPUT, _ERROR = "cannot write the file of --output", "cannot write the file of --error"
_ALL_CPUS = os.sched_getaffinity(0)
# Before this release a vfork stops all threads, so a start that hangs could not be ended.
_CAN_VFORK = sys.version_info >= (3, 11, 5)
_LIMIT_KINDS = {name: getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
_OOM_SCORE = Path("/proc/self/oom_score_adj")
_FIRST_OOM_VICTIM = b"1000"

Limits = dict[int, tuple[int, int]]


class NotRunnable(Exception):
    def __init__(self, step: str, error: Exception) -> None:
        super().__init__(f"{step}: {getattr(error, 'strerror', error)}")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def spawn(command: Command, launch: Launch, streams: Sequence[int], cgroup: TaskCgroup | None) -> int:
    """The command's process id. OSError means that nothing ran, and that another try may work.

    The calling thread takes the task's CPUs and NUMA nodes, for the command to inherit. It blocks while the job's
    directory or program does.
    """
    limits = _limits_to_set(command)
    # Running our code in the child takes a whole fork, which costs four times the rest of a start.
    needs_code = cgroup or limits or launch.terminal or launch.output or launch.error
    plain = _CAN_VFORK and not needs_code and launch.owner.uid == os.geteuid()
    try:
        _pin(launch)
    except OSError as error:
        raise NotRunnable(_CONFINE, error) from None
    errors, report = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        with _oom_score(launch):
            process = subprocess.Popen(
                command.words,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                env=command.environment,
                umask=command.umask,
                start_new_session=True,
                cwd=command.folder if plain else None,
                preexec_fn=None if plain else partial(_prepare_child, command, launch, cgroup, limits, report),
            )
    except subprocess.SubprocessError as error:
        with suppress(BlockingIOError):
            number, _, step = os.read(errors, 128).decode().partition(" ")
            raise NotRunnable(step, OSError(int(number), os.strerror(int(number)))) from None
        raise NotRunnable(_ENTER, error) from None
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.filename is None:
            raise
        raise NotRunnable(_ENTER if getattr(error, "filename", None) == command.folder else _RUN, error) from None
    finally:
        os.close(errors)
        os.close(report)
    process.returncode = 0  # The supervisor reaps it with the other descendants, so `subprocess` must not.
    return process.pid


def _pin(launch: Launch) -> None:
    os.sched_setaffinity(0, launch.cpus or _ALL_CPUS)
    linux.prefer_memory(launch.numa)


@contextmanager
def _oom_score(launch: Launch) -> Iterator[None]:
    """If the machine runs out of memory, the kernel must kill a task that reserved none before any that did.

    The command inherits the score, so we hold it while the command starts.
    """
    own = None
    with suppress(OSError):
        if not launch.memory:
            own = _OOM_SCORE.read_bytes()
            _OOM_SCORE.write_bytes(_FIRST_OOM_VICTIM)
    try:
        yield
    finally:
        with suppress(OSError):
            if own:
                _OOM_SCORE.write_bytes(own)


def _limits_to_set(command: Command) -> Limits:
    """Those of the submitter's limits that differ from ours. None goes above our hard limit, since a client can lie."""
    limits: Limits = {}
    for name in command.limits.keys() & _LIMIT_KINDS.keys():
        own, (soft, hard) = resource.getrlimit(_LIMIT_KINDS[name]), command.limits[name]
        hard = _lower(hard, own[1])
        if (wanted := (_lower(soft, hard), hard)) != own:
            limits[_LIMIT_KINDS[name]] = wanted
    return limits


def _lower(asked: int, allowed: int) -> int:
    return asked if 0 <= asked < (2**63 if allowed == resource.RLIM_INFINITY else allowed) else allowed


def _prepare_child(command: Command, launch: Launch, cgroup: TaskCgroup | None, limits: Limits, report: int) -> None:
    """Nothing that the owner named is opened until their rights are all that we have, as `cwd` would be."""
    step = _CONFINE
    try:
        if cgroup:
            cgroup.enter()
            _pin(launch)  # Entering a cpuset undoes it.
        if launch.owner.uid != os.geteuid():
            os.setgroups(launch.owner.gids)
            os.setgid(launch.owner.gid)
            os.setuid(launch.owner.uid)
        if launch.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        step = _ENTER
        os.chdir(command.folder)
        if launch.output:
            step = _OUTPUT
            _redirect(launch.output, 1, 2)
        if launch.error:
            step = _ERROR
            _redirect(launch.error, 2)
        step = _CONFINE
        for kind, values in limits.items():
            resource.setrlimit(kind, values)
    except OSError as error:
        os.write(report, f"{error.errno} {step}".encode())
        raise


def _redirect(file: OutputFile, *streams: int) -> None:
    """Always in append mode, so that tasks and streams that share a file do not overwrite one another."""
    Path(file.path).parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * file.truncate, 0o666)
    for stream in streams:
        os.dup2(descriptor, stream)
