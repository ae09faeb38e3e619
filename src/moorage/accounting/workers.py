"""Threads that talk to the database, so that the scheduler's loop never waits for it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from moorage.accounting.database import Database, Location, open_database

T = TypeVar("T")
_Call = tuple[Future[Any], Callable[[Database], Any]]


class Workers:
    """Each runs one transaction at a time on its own connection.

    They are daemon threads, which `ThreadPoolExecutor` does not offer: a database that hangs must not stop an exit.
    """

    def __init__(self, location: Location, count: int, write: bool) -> None:
        self._location, self._count, self._write = location, count, write
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, work: Callable[[Database], T]) -> Future[T]:
        if len(self._threads) < self._count:
            self._threads.append(threading.Thread(target=self._serve, name="history", daemon=True))
            self._threads[-1].start()
        future: Future[T] = Future()
        self._calls.put((future, work))
        return future

    async def run(self, work: Callable[[Database], T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    def close(self) -> None:
        for _ in self._threads:
            self._calls.put(None)

    def _serve(self) -> None:
        database: Database | None = None
        while call := self._calls.get():
            future, work = call
            if not future.set_running_or_notify_cancel():
                continue
            # A connection that has lain idle may have been closed meanwhile, so a failure on one is tried again.
            for is_last_try in (False, True) if database else (True,):
                try:
                    database = database or open_database(self._location)
                    with database.transaction(self._write):
                        result = work(database)
                except Exception as error:
                    if database:
                        database.close()
                    database = None
                    if is_last_try:
                        future.set_exception(error)
                else:
                    future.set_result(result)
                    break
        if database:
            database.close()
