"""The server's end of the Unix socket: it says who calls, reads one call, and writes replies."""

import asyncio
import logging
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from moorage.host.api.paths import SOCKET, socket_address
from moorage.host.api.protocol import MAX_CALL_BYTES, Call, Reply, peer_of
from moorage.model.codec import encoder
from moorage.model.errors import MoorageError

MAX_CONNECTIONS_PER_USER = 2000
CALL_SECONDS = 60

log = logging.getLogger(__name__)
_calls: "msgspec.json.Decoder[Call]" = msgspec.json.Decoder(Call)


class Caller:
    def __init__(self, connection: socket.socket) -> None:
        self.uid, self.gid = peer_of(connection)
        self.files: list[int] = []
        self.gone = False
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    async def read_call(self) -> Call:
        line = bytearray()
        while not line.endswith(b"\n"):
            try:
                chunk, files, _, _ = socket.recv_fds(self._socket, 2**20, 0 if line else 3)
            except BlockingIOError:
                await self._until_woken(self.wake)
                continue
            self.files += files
            if not chunk:
                raise ConnectionResetError
            line += chunk
            if len(line) > MAX_CALL_BYTES:
                raise MoorageError(f"a request may have at most {MAX_CALL_BYTES:,} bytes")
        try:
            return _calls.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise MoorageError(f"the server cannot read this request; is it of another version? {error}") from None

    async def send(self, reply: Reply[object], files: Sequence[int] = ()) -> None:
        line = encoder.encode(reply) + b"\n"
        if files:
            line = line[socket.send_fds(self._socket, [line[:1]], files) :]
        # A short reply fits the socket's buffer, so this spares a `moorage run` that was put to sleep with Ctrl-Z.
        async with asyncio.timeout(CALL_SECONDS):
            await self._loop.sock_sendall(self._socket, line)

    def wake(self) -> None:
        self._woken.set()

    async def pause(self) -> None:
        """Until `wake` is called. A caller has nothing more to say after its call, so any input is its hanging up."""

        def hung_up() -> None:
            self.gone = True
            self.wake()

        await self._until_woken(hung_up)
        if self.gone:
            raise ConnectionResetError

    def close_files(self) -> None:
        while self.files:
            os.close(self.files.pop())

    async def _until_woken(self, on_input: Callable[[], None]) -> None:
        descriptor = self._socket.fileno()
        self._loop.add_reader(descriptor, on_input)
        try:
            await self._woken.wait()
        finally:
            self._loop.remove_reader(descriptor)
            self._woken.clear()


class SocketServer:
    def __init__(self, directory: Path, *, shared: bool) -> None:
        """Callers queue up from now on. Unless it is `shared`, only the server's own user is served."""
        self.connections: Counter[int] = Counter()
        self.calls = 0
        self._shared = shared
        self._path = directory / SOCKET
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._path.unlink(missing_ok=True)
        with socket_address(directory) as address:
            self._socket.bind(address)
        self._path.chmod(0o666 if shared else 0o600)
        self._socket.listen(socket.SOMAXCONN)

    async def serve(self, answer: Callable[[Caller, Call], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as connections:
            while True:
                try:
                    connection, _ = await loop.sock_accept(self._socket)
                except OSError as error:
                    log.warning("Cannot accept a caller: %s", error)
                    await asyncio.sleep(1)
                else:
                    connections.create_task(self._serve_connection(connection, answer))

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._socket.close()

    async def _serve_connection(
        self, connection: socket.socket, answer: Callable[[Caller, Call], Awaitable[None]]
    ) -> None:
        caller = Caller(connection)
        self.calls += 1
        self.connections[caller.uid] += 1
        try:
            with connection, suppress(ConnectionError, TimeoutError):
                if message := await self._handle_call(caller, answer):
                    await caller.send(Reply(error=message))
        finally:
            self.connections[caller.uid] -= 1
            caller.close_files()

    async def _handle_call(self, caller: Caller, answer: Callable[[Caller, Call], Awaitable[None]]) -> str | None:
        if not self._shared and caller.uid != os.geteuid():
            return "this server serves only the user who runs it"
        if self.connections[caller.uid] > MAX_CONNECTIONS_PER_USER:
            return f"a user may have at most {MAX_CONNECTIONS_PER_USER:,} connections; use `submit` for many jobs"
        try:
            async with asyncio.timeout(CALL_SECONDS):
                call = await caller.read_call()
            await answer(caller, call)
        except (ConnectionError, TimeoutError):
            raise
        except (MoorageError, OSError) as error:
            return str(error)
        except Exception:
            log.exception("A call failed")
            return "the server failed on this request; see its log"
        return None
