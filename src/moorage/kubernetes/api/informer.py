"""A local copy of one kind of object, kept current by list and watch."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import aiohttp
import msgspec

from moorage.kubernetes.api.client import Client, Status
from moorage.kubernetes.api.objects import Object
from moorage.kubernetes.api.retry import ApiError, back_off, log_and_retry, retry

T = TypeVar("T", bound=Object)

PAGE_SIZE = 2000
# The server ends each watch after about this long, so one that lasts longer is on a connection that died silently.
WATCH_SECONDS = 60
ABSENT_KIND_RETRY_SECONDS = 30
# Short, because a standby that takes over must not be held up by a back-off that began during an outage.
MAX_BACKOFF_SECONDS = 3
GONE = 410

log = logging.getLogger(__name__)


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct):
    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


class _Change(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_decode_change = msgspec.json.Decoder(_Change).decode


class Informer(Generic[T]):
    """`items` holds the objects by `Object.key`; `handlers` are called with `(old, new)` after each change to it.

    `old` is None for an object that is new, and `new` for one that is gone. An object that is replaced by another of
    its name is first gone and then new. An `optional` kind that the server does not offer us counts as empty, and
    is asked for again now and then.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        kind: type[T],
        *,
        params: Mapping[str, str] | None = None,
        optional: bool = False,
    ) -> None:
        self.path = path
        self.items: dict[str, T] = {}
        self.handlers: list[Callable[[T | None, T | None], None]] = []
        self.synced = asyncio.Event()
        self.is_served = True
        self.absent_retry_seconds: float = ABSENT_KIND_RETRY_SECONDS
        self._asked_again = asyncio.Event()
        self._client = client
        self._decode = msgspec.json.Decoder(kind).decode
        self._params = dict(params or {})
        self._optional = optional
        self._version: str | None = None
        self._has_listed = False
        self._following: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Follow the server until cancelled. Raises ApiError only if the very first list is refused."""
        while True:
            self._following = following = asyncio.create_task(self._follow())
            try:
                await asyncio.wait([following])
            finally:
                following.cancel()
            if not following.cancelled():
                following.result()

    async def catch_up(self) -> None:
        """Return once `items` shows all that was written before this call."""
        assert self._following
        self._following.cancel()
        self._version = None
        self.synced.clear()
        await self.synced.wait()

    def ask_again(self) -> None:
        """If the kind counts as not served, list it now."""
        if not self.is_served:
            self._asked_again.set()

    async def load(self) -> None:
        """List once. Nothing changes unless every page arrives."""
        listed: dict[str, T] = {}
        params = self._params | {"limit": str(PAGE_SIZE)}
        try:
            while True:
                page = await self._client.get(self.path, _Page, params)
                for item in filter(None, map(self._read, page.items or ())):
                    listed[item.key] = item
                if not page.metadata.next_page:
                    break
                params["continue"] = page.metadata.next_page
            self._version, self.is_served = page.metadata.resource_version, True
        except ApiError as error:
            # A conversion webhook is a pod, which may be waiting for us.
            if not (self._optional and (error.status in (403, 404) or "conversion webhook" in error.message)):
                raise
            if error.status != 404 and self.is_served:
                log.warning("%s; going on as if there were none", error)
            self.is_served = False
        for key in self.items.keys() - listed.keys():
            self._notify(self.items.pop(key), None)
        for item in listed.values():
            self._store(item)
        self._has_listed = True
        self.synced.set()

    async def _follow(self) -> None:
        while True:
            try:
                await retry(self._list_and_watch, self._should_retry, MAX_BACKOFF_SECONDS)
                await asyncio.sleep(back_off(0))
            except msgspec.DecodeError as error:
                log.warning("%s: cannot decode the reply; listing again: %s", self.path, error)
                self._version = None
                await asyncio.sleep(MAX_BACKOFF_SECONDS)

    async def _list_and_watch(self) -> None:
        if self._version is None:
            await self.load()
        if self.is_served:
            await self._watch()
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._asked_again.wait(), self.absent_retry_seconds)
        self._asked_again.clear()

    def _should_retry(self, error: ApiError, failures: int) -> bool:
        if not self._has_listed and not error.is_transient and error.status != GONE:
            return False
        if error.status in (404, GONE) or "Too large resource version" in error.message:
            self._version = None
            return True
        return log_and_retry(error, failures)

    async def _watch(self) -> None:
        seconds = round(WATCH_SECONDS * random.uniform(0.75, 1.25))
        params = self._params | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version or "",
            "timeoutSeconds": str(seconds),
        }
        timeout = aiohttp.ClientTimeout(total=seconds + 15, connect=10)
        await self._client.exchange("GET", self.path, params, timeout, self._read_changes)

    async def _read_changes(self, response: aiohttp.ClientResponse) -> None:
        unfinished = b""
        async for chunk in response.content.iter_any():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in lines:
                self._apply(_decode_change(line))

    def _apply(self, change: _Change) -> None:
        if change.type == "ERROR":
            status = msgspec.json.decode(change.object, type=Status)
            raise ApiError(f"watch {self.path}", status.code, status.message)
        item = msgspec.json.decode(change.object, type=Object) if change.type == "BOOKMARK" else None
        if item is None and (item := self._read(change.object)):
            self._store(item)
            if change.type == "DELETED":
                self._notify(self.items.pop(item.key), None)
        if item:
            self._version = item.metadata.resource_version

    def _read(self, text: msgspec.Raw) -> T | None:
        try:
            return self._decode(text)
        except msgspec.ValidationError as error:
            bare = msgspec.json.decode(text, type=Object)
            log.warning("%s: cannot read %s: %s", self.path, bare.key, error)
            # One that was readable stays as it last was, so that its resources count until it is deleted.
            known = self.items.get(bare.key)
            if known and known.metadata.uid == bare.metadata.uid:
                return msgspec.structs.replace(known, metadata=bare.metadata)
            return None

    def _store(self, item: T) -> None:
        key = item.key
        old = self.items.get(key)
        if old and old.metadata.uid != item.metadata.uid:
            self._notify(self.items.pop(key), None)
            old = None
        if not old or old.metadata.resource_version != item.metadata.resource_version:
            self.items[key] = item
            self._notify(old, item)

    def _notify(self, old: T | None, new: T | None) -> None:
        for handler in self.handlers:
            try:
                handler(old, new)
            except Exception:
                # To crash would be to crash again at each start, for as long as the object exists.
                log.exception("%s: cannot handle %s", self.path, next(each.key for each in (new, old) if each))
