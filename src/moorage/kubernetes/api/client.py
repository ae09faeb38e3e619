"""Requests to the API server, with fresh credentials and back-off."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache, partial
from typing import Self, TypeVar

import aiohttp
import msgspec
from yarl import URL

from moorage.kubernetes.api.credentials import Credentials, CredentialSource
from moorage.kubernetes.api.retry import MAX_BACKOFF_SECONDS, NO_ANSWER, ApiError, retry
from moorage.model.errors import MoorageError

T = TypeVar("T")

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

TOKEN_REFRESH_SECONDS = 60
KEEP_ALIVE_SECONDS = 50
# A request may take a minute to time out, and the log must not stay empty for that long.
SILENCE_SECONDS = 5
REPEAT_WARNING_SECONDS = 30

log = logging.getLogger(__name__)


class Status(msgspec.Struct):
    """The body of an error response."""

    code: int = 0
    message: str = ""


class Client:
    """Use it with `async with`. Paths start at the server's root, as in `/api/v1/pods`."""

    def __init__(self, source: CredentialSource | None = None) -> None:
        self._source = source or CredentialSource()
        self._renewing = asyncio.Lock()
        self._warned_at: float | None = None
        """When the log last said that the server does not answer. None once it has answered."""

    async def __aenter__(self) -> Self:
        self._adopt(self._source.load())
        # Compressing a list costs both ends more than it saves inside a cluster.
        headers = {"User-Agent": "moorage", "Accept-Encoding": "identity"}
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
        self._http = aiohttp.ClientSession(connector=connector, headers=headers, cookie_jar=aiohttp.DummyCookieJar())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def get(self, path: str, kind: type[T], params: Mapping[str, str] | None = None) -> T:
        return msgspec.json.decode(await self.request("GET", path, params=params), type=kind)

    async def find(self, path: str, kind: type[T]) -> T | None:
        """The object as it is now, or None if there is none."""
        try:
            return await self.get(path, kind)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        timeout: float = 60,
        attempts: int = 5,
    ) -> bytes:
        """Send `body`, as JSON unless it is bytes, and return the reply. Raises ApiError.

        A transient failure is tried again, so a write that must not happen twice passes `attempts=1`.
        """
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        read = aiohttp.ClientResponse.read
        send = partial(self.exchange, method, path, params, _within(timeout), read, data, content_type, accept)
        return await retry(send, lambda error, failures: error.is_transient and failures < attempts)

    async def exchange(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None,
        timeout: aiohttp.ClientTimeout,
        read: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        data: bytes | None = None,
        content_type: str = JSON,
        accept: str = JSON,
    ) -> T:
        """One request, whose reply goes to `read`. Refused credentials are loaded again, once."""
        if time.monotonic() > self._token_due:
            await self._refresh_token()
        may_reload = True
        while True:
            used, server = self._credentials, self._server
            silence = asyncio.get_running_loop().call_later(SILENCE_SECONDS, self._warn, "a request is still waiting")
            try:
                async with self._http.request(
                    method,
                    # Names of objects need no quoting, and parsing the address anew would cost a tenth of a bind.
                    server.with_path(self._prefix + path, encoded=True),
                    params=params,
                    data=data,
                    headers=[("Content-Type", content_type), ("Accept", accept), *self._identity],
                    timeout=timeout,
                    ssl=used.tls,
                    server_hostname=used.tls_server_name,
                    proxy=used.proxy,
                    allow_redirects=False,
                ) as response:
                    silence.cancel()
                    if self._warned_at is not None:
                        self._warned_at = None
                        log.warning("the API server at %s answers again", server)
                    if response.status < 300:
                        return await read(response)
                    if response.status != 401 or not may_reload:
                        raise await _error_in(f"{method} {path}", response)
            except (aiohttp.ClientError, TimeoutError) as error:
                if isinstance(error, aiohttp.ClientSSLError):
                    await self._reload(used)
                cause = str(error).replace(f" ssl:{used.tls}", "") or "no answer in time"
                if isinstance(error, aiohttp.ClientConnectorError):
                    self._warn(cause)
                raise ApiError(f"{method} {path}", NO_ANSWER, cause) from None
            finally:
                silence.cancel()
            await self._reload(used)
            may_reload = False

    def _warn(self, cause: str) -> None:
        if self._warned_at is None or time.monotonic() > self._warned_at + REPEAT_WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("the API server at %s does not answer: %s", self._server, cause)

    def _adopt(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._server = URL(credentials.server)
        self._prefix = self._server.raw_path.rstrip("/")
        authorization = [("Authorization", credentials.authorization)] if credentials.authorization else []
        self._identity = [*authorization, *credentials.impersonation]
        self._token_due = time.monotonic() + TOKEN_REFRESH_SECONDS

    async def _refresh_token(self) -> None:
        self._token_due = time.monotonic() + TOKEN_REFRESH_SECONDS
        async with self._renewing:
            with contextlib.suppress(Exception):  # The old token may still work; if not, the 401 is reported.
                authorization = await asyncio.to_thread(self._source.authorization)
                self._adopt(msgspec.structs.replace(self._credentials, authorization=authorization))

    async def _reload(self, refused: Credentials) -> None:
        async with self._renewing:
            if self._credentials is refused:
                with contextlib.suppress(MoorageError):  # A file caught in mid-rotation is read at the next 401.
                    self._adopt(await asyncio.to_thread(self._source.load))


@lru_cache(maxsize=64)
def _within(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds)


async def _error_in(request: str, response: aiohttp.ClientResponse) -> ApiError:
    body = await response.read()
    try:
        message = msgspec.json.decode(body, type=Status).message
    except msgspec.DecodeError:
        message = body[:200].decode(errors="replace").strip()
    pause = response.headers.get("Retry-After", "")
    retry_after = min(int(pause), MAX_BACKOFF_SECONDS) if pause.isdecimal() else 0
    return ApiError(request, response.status, message or f"status {response.status}", retry_after)
