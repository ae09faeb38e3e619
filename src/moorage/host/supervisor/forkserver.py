"""A small process that forks a shepherd for each task that no idle one has taken.

Starting an interpreter for each task would take ten times as long, and so would forking the server. The keeper reads
launches from the socket on its standard input. It stays until that has closed and its last shepherd has ended, so
that it can kill what a shepherd leaves behind if somebody kills that. Its standard output is the socket on which
shepherds offer themselves.
"""

import gc
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from moorage.host.supervisor import fd_passing, linux
from moorage.host.supervisor.supervisor import signal_pipe, work


def main() -> None:
    server = socket.socket(fileno=0)
    linux.adopt_orphans()
    signals = signal_pipe(signal.SIGCHLD)
    inputs = [server.fileno(), signals]
    shepherds: set[int] = set()
    gc.freeze()
    while True:
        ready, _, _ = select.select(inputs, [], [])
        if signals in ready:
            os.read(signals, 4096)
        if server.fileno() in ready:
            if parcel := fd_passing.receive(server):
                shepherds.update(_fork_shepherd(*parcel))
            else:
                inputs.remove(server.fileno())
        ended, any_left = linux.reap()
        if any(status or pid not in shepherds for pid, status in ended.items()):
            strays = set(linux.children(os.getpid())) - shepherds
            linux.signal_all(linux.with_descendants(strays), signal.SIGKILL)
        shepherds -= ended.keys()
        if not any_left and server.fileno() not in inputs:
            return


def _fork_shepherd(launch: bytes, descriptors: list[int]) -> list[int]:
    """The shepherd's process id, if there is room for another process. If not, the server sees its pipe close."""
    try:
        if pid := os.fork():
            return [pid]
    except OSError:
        return []
    else:
        _be_shepherd(launch, descriptors)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _be_shepherd(launch: bytes, descriptors: list[int]) -> NoReturn:
    status = 1
    try:
        os.dup2(2, 0)  # The server must see its socket close if the keeper dies.
        work((launch, descriptors), socket.socket(fileno=os.dup(1)))
        status = 0
    except OSError as error:
        print(f"A task could not be supervised: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
