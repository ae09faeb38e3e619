"""The latest things that happened, numbered, as YuniKorn's event routes serve them."""

import asyncio
from collections import deque
from itertools import islice
from typing import Literal

from msgspec import Struct

from moorage.model.resources import NOTHING, Resources

MAX_ENTRIES = 100_000

Happening = Literal[
    "job-added",
    "job-accepted",
    "job-running",
    "job-completing",
    "job-completed",
    "job-failed",
    "job-rejected",
    "job-removed",
    "job-notice",
    "task-asked",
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
    "node-booked",
    "node-released",
    "queue-added",
    "queue-removed",
    "dynamic-queue-added",
    "dynamic-queue-removed",
    "queue-joined",
    "queue-left",
    "user-charged",
    "user-credited",
]


class Entry(Struct, frozen=True, gc=False):
    at: float
    what: Happening
    subject: str
    reference: str = ""
    resources: Resources = NOTHING
    message: str = ""


class Journal:
    def __init__(self) -> None:
        self._entries: deque[Entry] = deque(maxlen=MAX_ENTRIES)
        self._grown = asyncio.Event()
        self.end = 0
        """The number of the next entry."""

    @property
    def start(self) -> int:
        return self.end - len(self._entries)

    def add(self, *entries: Entry) -> None:
        self._entries.extend(entries)
        self.end += len(entries)
        self._grown.set()

    def read(self, first: int, count: int) -> list[Entry]:
        """Nothing, if the entry `first` is no longer kept."""
        if not self.start <= first < self.end:
            return []
        newer = self.end - first
        return list(islice(reversed(self._entries), max(0, newer - count), newer))[::-1]

    async def reach(self, number: int) -> None:
        """Wait until there is an entry of that number."""
        while self.end <= number:
            self._grown.clear()
            await self._grown.wait()
