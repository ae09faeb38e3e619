"""A connection to one namespace, for callers that block. Its event loop has a thread of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.credentials import CredentialSource

T = TypeVar("T")

Emit = Callable[[T], Awaitable[None]]
MAX_BUFFERED = 16


class Session:
    """The caller's own thread may have a running loop, as a notebook's has, or be in a signal handler."""

    def __init__(self, context: str) -> None:
        source = CredentialSource(context=context)
        self.client = Client(source)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        opened: list[Client] = []
        weakref.finalize(self, _close, self._loop, thread, opened)
        opened.append(self.run(self.client.__aenter__()))
        self.namespace = source.namespace

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T], idle: Callable[[int], None] | None = None) -> T:
        """`idle` gets a descriptor that becomes readable when the work is done."""
        future = self.start(work)
        try:
            if idle:
                _idle_until_done(future, idle)
            return future.result()
        finally:
            future.cancel()

    def iterate(
        self, produce: Callable[[Emit[T]], Coroutine[Any, Any, None]], idle: Callable[[int], None] | None = None
    ) -> Iterator[T]:
        """All that `produce` emits. It is cancelled if the caller leaves early."""
        queue: asyncio.Queue[T | None] = asyncio.Queue(MAX_BUFFERED)

        async def fill() -> Exception | None:
            failure = None
            try:
                await produce(queue.put)
            except Exception as error:
                failure = error
            await queue.put(None)
            return failure

        filling = self.start(fill())
        try:
            while (item := self.run(queue.get(), idle)) is not None:
                yield item
            if failure := filling.result():
                raise failure
        finally:
            filling.cancel()


def _idle_until_done(future: Future[T], idle: Callable[[int], None]) -> None:
    readable, writable = os.pipe()
    future.add_done_callback(lambda _: os.close(writable))
    try:
        idle(readable)
    finally:
        os.close(readable)


def _close(loop: asyncio.AbstractEventLoop, thread: threading.Thread, opened: list[Client]) -> None:
    async def close() -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for client in opened:
            await client.__aexit__()
        loop.stop()

    asyncio.run_coroutine_threadsafe(close(), loop)
    if thread is not threading.current_thread():
        thread.join(timeout=5)
        if not thread.is_alive():
            loop.close()
