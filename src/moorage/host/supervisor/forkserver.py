"""A small process that forks a supervisor for each task that no idle one has taken.

Starting an interpreter for each task or forking the server would take ten times as long. The fork server reads
launches from the socket on its standard input. It stays until that has closed and its last supervisor has ended, so
that it can kill what a supervisor leaves behind if somebody kills that. Its standard output is the socket on which
idle supervisors offer to take a launch.
"""

import gc
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from moorage.host.supervisor import fd_passing, linux
from moorage.host.supervisor.supervisor import signal_pipe, supervise_runs


def main() -> None:
    server = socket.socket(fileno=0)
    linux.adopt_orphans()
    signals = signal_pipe(signal.SIGCHLD)
    inputs = [server.fileno(), signals]
    supervisors: set[int] = set()
    gc.freeze()
    while True:
        ready, _, _ = select.select(inputs, [], [])
        if signals in ready:
            os.read(signals, 4096)
        if server.fileno() in ready:
            if message := fd_passing.receive(server):
                supervisors.update(_fork_supervisor(*message))
            else:
                inputs.remove(server.fileno())
        ended, any_left = linux.reap()
        if any(status or pid not in supervisors for pid, (status, _) in ended.items()):
            orphans = set(linux.children(os.getpid())) - supervisors
            linux.signal_all(linux.with_descendants(orphans), signal.SIGKILL)
        supervisors -= ended.keys()
        if not any_left and server.fileno() not in inputs:
            return


def _fork_supervisor(launch: bytes, descriptors: list[int]) -> list[int]:
    """The supervisor's process id, if the fork succeeds. If not, the server sees its pipe close."""
    try:
        if pid := os.fork():
            return [pid]
    except OSError:
        return []
    else:
        _run_supervisor(launch, descriptors)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _run_supervisor(launch: bytes, descriptors: list[int]) -> NoReturn:
    status = 1
    try:
        os.dup2(2, 0)  # The server must see its socket close if the fork server dies.
        supervise_runs((launch, descriptors), socket.socket(fileno=os.dup(1)))
        status = 0
    except OSError as error:
        print(f"A task could not be supervised: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
