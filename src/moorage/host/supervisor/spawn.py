"""Starts a task's command, confined and with its owner's rights."""

import fcntl
import os
import subprocess
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from moorage.host.supervisor import linux
from moorage.host.supervisor.cgroups import TaskCgroup
from moorage.host.supervisor.messages import Launch

_CONFINE, _ENTER, _RUN = "cannot confine the job", "cannot enter the job's directory", "cannot run the program"
_ALL_CPUS = os.sched_getaffinity(0)
# Before this release a vfork stops all threads, so a start that hangs could not be ended.
_CAN_VFORK = sys.version_info >= (3, 11, 5)


class NotRunnable(Exception):
    def __init__(self, step: str, error: Exception) -> None:
        super().__init__(f"{step}: {getattr(error, 'strerror', error)}")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def spawn(launch: Launch, streams: Sequence[int], cgroup: TaskCgroup | None) -> int:
    """The command's process id. OSError means that nothing ran, and that another try may work.

    The calling thread takes the task's CPUs and NUMA nodes, for the command to inherit. It blocks while the job's
    folder or program does.
    """
    command = launch.command
    # Running our code in the child takes a whole fork, which costs four times the rest of a start.
    plain = _CAN_VFORK and not cgroup and not launch.terminal and launch.owner.uid == os.geteuid()
    try:
        _pin(launch)
    except OSError as error:
        raise NotRunnable(_CONFINE, error) from None
    errors, report = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        process = subprocess.Popen(
            command.words,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            env=command.environment,
            umask=command.umask,
            start_new_session=True,
            cwd=command.folder if plain else None,
            preexec_fn=None if plain else partial(_prepare_child, launch, cgroup, report),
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


def _prepare_child(launch: Launch, cgroup: TaskCgroup | None, report: int) -> None:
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
        os.chdir(launch.command.folder)
    except OSError as error:
        os.write(report, f"{error.errno} {step}".encode())
        raise
