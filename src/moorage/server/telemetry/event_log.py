"""A numbered ring buffer of recent events, as YuniKorn's event routes serve them."""

import asyncio
from collections import deque
from itertools import islice
from typing import Literal

from msgspec import Struct

from moorage.model.resources import NOTHING, Resources

MAX_ENTRIES = 100_000

EventKind = Literal[
    "job-added",
    "job-accepted",
    "job-running",
    "job-completing",
    "job-completed",
    "job-failed",
    "job-rejected",
    "job-removed",
    "job-notice",
    "task-requested",
    "task-withdrawn",
    "task-timed-out",
    "task-started",
    "task-ended",
    "task-evicted",
    "task-lost",
    "node-added",
    "node-resized",
    "node-schedulable",
    "node-removed",
    "node-allocated",
    "node-released",
    "queue-added",
    "queue-removed",
    "dynamic-queue-added",
    "dynamic-queue-removed",
    "queue-joined",
    "queue-left",
    "user-allocated",
    "user-released",
]


class Entry(Struct, frozen=True, gc=False):
    at: float
    kind: EventKind
    subject: str
    reference: str = ""
    resources: Resources = NOTHING
    message: str = ""


class EventLog:
    def __init__(self) -> None:
        self._entries: deque[Entry] = deque(maxlen=MAX_ENTRIES)
        self._appended = asyncio.Event()
        self.end = 0
        """The number of the next entry."""

    @property
    def start(self) -> int:
        return self.end - len(self._entries)

    def add(self, *entries: Entry) -> None:
        self._entries.extend(entries)
        self.end += len(entries)
        self._appended.set()

    def read(self, first: int, count: int) -> list[Entry]:
        """Nothing, if the entry `first` is no longer kept."""
        if not self.start <= first < self.end:
            return []
        newer = self.end - first
        return list(islice(reversed(self._entries), max(0, newer - count), newer))[::-1]

    async def wait_for(self, number: int) -> None:
        """Wait until there is an entry of that number."""
        while self.end <= number:
            self._appended.clear()
            await self._appended.wait()
