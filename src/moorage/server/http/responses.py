"""Errors, and responses that are sent in chunks so that scheduling continues between them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from moorage.model.codec import encoder
from moorage.model.views import Page

T = TypeVar("T")
V = TypeVar("V")

JSON = "application/json; charset=UTF-8"
CHUNK_SECONDS = 0.005
CHUNK_BYTES = 1 << 16
STALL_SECONDS = 30
MAX_BODY_BYTES = 8 << 20
_MIN_GZIP_BYTES = 1400
_FILTER_BATCH = 2000


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Problem(msgspec.Struct):
    """The body of an error response, in YuniKorn's format."""

    status_code: int
    message: str
    description: str


class Pacer:
    """Lets long work run for a few milliseconds at a time, however many requests have such work."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def take_turn(self) -> None:
        # Passing a lock from waiter to waiter takes a round of the loop, in which the scheduler runs.
        async with self._turn:
            await asyncio.sleep(0)

    async def over(self, items: Iterable[T]) -> AsyncIterator[T]:
        """`items` must not read a collection that the engine may change meanwhile."""
        clock = time.perf_counter
        await self.take_turn()
        deadline = clock() + CHUNK_SECONDS
        for item in items:
            yield item
            if clock() > deadline:
                await self.take_turn()
                deadline = clock() + CHUNK_SECONDS

    async def filter(self, items: list[T], matches: Callable[[T], bool]) -> list[T]:
        kept: list[T] = []
        async for start in self.over(range(0, len(items), _FILTER_BATCH)):
            kept += filter(matches, items[start : start + _FILTER_BATCH])
        return kept

    async def page(self, found: Sequence[T], offset: int, limit: int, view: Callable[[T], V]) -> Page[V]:
        return Page([view(item) async for item in self.over(found[offset : offset + limit])], len(found), offset)

    async def run(self, steps: Iterable[None]) -> None:
        async for _ in self.over(steps):
            pass


def json_chunks(value: Any) -> Iterator[bytes]:
    """JSON in which an iterator, alone or as a value of a dict, is a list that is encoded item by item."""
    if hasattr(value, "__next__"):
        opening = b"["
        for item in value:
            yield opening
            yield from json_chunks(item)
            opening = b","
        yield b"]" if opening == b"," else b"[]"
    elif type(value) is dict and (lazy := [name for name, part in value.items() if hasattr(part, "__next__")]):
        ready = encoder.encode({name: part for name, part in value.items() if name not in lazy})[:-1]
        for name in lazy:
            yield ready + (b"" if ready == b"{" else b",") + encoder.encode(name) + b":"
            yield from json_chunks(value[name])
            ready = b""
        yield b"}"
    else:
        yield encoder.encode(value)


async def send(
    request: web.Request, chunks: AsyncIterator[bytes], content_type: str, headers: Mapping[str, str] = {}
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": content_type, **headers})
    unsent = bytearray()

    async def flush() -> None:
        if not response.prepared:
            if len(unsent) >= _MIN_GZIP_BYTES and "gzip" in request.headers.get("Accept-Encoding", ""):
                response.enable_compression(web.ContentCoding.gzip)
            await response.prepare(request)
        await write(request, response, bytes(unsent))
        unsent.clear()

    async for chunk in chunks:
        unsent += chunk
        if len(unsent) >= CHUNK_BYTES:
            await flush()
    await flush()
    return response


async def write(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """Raises ConnectionError if the client has gone or has stopped reading."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await response.write(data)
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionAbortedError from None


async def read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise HttpError(413, f"A body may have at most {MAX_BODY_BYTES >> 20} MiB") from None
    except TimeoutError:
        raise HttpError(408, f"The body did not arrive within {STALL_SECONDS} s") from None
    except web.RequestPayloadError:
        raise HttpError(400, "The body is damaged") from None
