"""A client's connection to the server, which it starts if there is none."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from moorage.host.api.paths import SYSTEM_DIR, socket_address, try_lock
from moorage.host.api.protocol import MAX_CALL_BYTES, Call, Reply, peer_of
from moorage.model.codec import decoder, encoder
from moorage.model.errors import MoorageError

T = TypeVar("T")

RESTART_SECONDS = 5
START_SECONDS = 60


class NoServer(MoorageError):
    pass


class Connection:
    """One call and its replies. ConnectionError means that the server went away, and that the call may be repeated."""

    def __init__(self, directory: Path, *, start_server: bool) -> None:
        self._socket = _connect_or_start(directory) if start_server else _connect(directory)
        self._received = bytearray()
        self.files: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, call: Call, files: Sequence[int] = ()) -> None:
        try:
            line = encoder.encode(call) + b"\n"
        except UnicodeEncodeError as error:
            raise MoorageError(f"{error.object!a} is not valid text") from None
        if len(line) > MAX_CALL_BYTES:
            raise MoorageError(f"the request has {len(line):,} bytes, and the limit is {MAX_CALL_BYTES:,}")
        # A server that refuses the caller hangs up without listening, but has said why.
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [line[:1]], files)
            self._socket.sendall(line[1:], socket.MSG_NOSIGNAL)

    def has_reply(self) -> bool:
        return b"\n" in self._received

    def receive(self, kind: type[T]) -> T:
        while not self.has_reply():
            chunk, files, _, _ = socket.recv_fds(self._socket, 2**20, 1)
            if not chunk:
                raise ConnectionResetError
            self._received += chunk
            self.files += files
        line, _, self._received = self._received.partition(b"\n")
        reply: Reply[T] = decoder(Reply[kind]).decode(line)  # type: ignore[valid-type]
        if reply.value is None:
            raise MoorageError(reply.error)
        return reply.value


def _connect(directory: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(directory) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise NoServer(f"no server is running in {directory}") from None
        if isinstance(error, PermissionError):
            raise MoorageError(f"the server in {directory} serves only the user who runs it") from None
        raise MoorageError(f"cannot reach a server in {directory}: {error.strerror}") from None
    if peer_of(connection)[0] not in (0, os.geteuid()):
        connection.close()
        raise MoorageError(f"the server in {directory} is another user's, and serves only that user")
    return connection


def _connect_or_start(directory: Path) -> socket.socket:
    began, failure = time.monotonic(), None
    while True:
        try:
            return _connect(directory)
        except NoServer:
            ours = directory != SYSTEM_DIR and (not directory.exists() or directory.stat().st_uid == os.geteuid())
            if failure:
                raise MoorageError(f"the server could not start: {failure}") from None
            if time.monotonic() - began > (START_SECONDS if ours else RESTART_SECONDS):
                retired = f", or remove {directory} if it is retired" if directory == SYSTEM_DIR else ""
                raise NoServer(f"the server in {directory} does not answer; its owner must start it{retired}") from None
            if ours and (lock := try_lock(directory)) is not None:
                failure = _start_private_server(directory, lock)
            else:
                time.sleep(0.05)


def _start_private_server(directory: Path, lock: int) -> str:
    """Returns once it listens or has failed, with its error output. The lock decides races between clients."""
    import subprocess

    try:
        started = subprocess.run(
            [sys.executable, "-P", "-m", "moorage.host.controller.autostart", str(directory)],
            stdin=lock,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    finally:
        os.close(lock)
    return started.stderr.decode(errors="replace").strip()
