"""Kubernetes Events. An Event costs the API server as much as a bind, so they wait, and are dropped if they pile up."""

import asyncio
import logging
import socket
import time
from collections import deque
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from moorage.kubernetes.api.client import ApiError
from moorage.kubernetes.api.objects import Object, Pod, micro_time
from moorage.kubernetes.context.cluster import Cluster

MAX_WAITING = 10_000
"""Of each type. Beyond it the oldest are dropped."""
MAX_NOTE_BYTES = 1024
WRITERS = 4

log = logging.getLogger(__name__)


class Announcement(Struct, gc=False):
    about: Object
    type: Literal["Normal", "Warning"]
    reason: str
    note: str
    at: float


class Announcer:
    def __init__(self, cluster: Cluster) -> None:
        self.routine_may_go = asyncio.Event()
        """The binder clears it while it has work. Warnings are few, and do not wait."""
        self.routine_may_go.set()
        self._cluster = cluster
        self._instance = socket.gethostname()[:128]
        self._routine = _Backlog()
        self._warnings = _Backlog()

    def note(self, about: Object, reason: str, note: str) -> None:
        if self._cluster.tenure.is_held:
            self._routine.put(Announcement(about, "Normal", reason, note, time.time()))

    def warn(self, about: Object, reason: str, note: str) -> None:
        if self._cluster.tenure.is_held:
            self._warnings.put(Announcement(about, "Warning", reason, note, time.time()))

    async def run(self) -> None:
        await asyncio.gather(self._write_warnings(), *(self._write_routine() for _ in range(WRITERS)))

    async def send(self, announcement: Announcement) -> bool:
        """Write one Event now, and say whether that worked."""
        about = announcement.about
        metadata = about.metadata
        event = {
            "metadata": {"name": f"{metadata.name[:200].rstrip('.-')}.{time.time_ns():x}"},
            "eventTime": micro_time(datetime.fromtimestamp(announcement.at, UTC)),
            "reportingController": about.spec.scheduler_name if isinstance(about, Pod) else "moorage",
            "reportingInstance": self._instance,
            "action": "Scheduling",
            "type": announcement.type,
            "reason": announcement.reason,
            "note": announcement.note.encode(errors="replace")[:MAX_NOTE_BYTES].decode(errors="ignore"),
            "regarding": {
                "apiVersion": "v1",
                "kind": type(about).__name__,
                "namespace": metadata.namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            },
        }
        path = f"/apis/events.k8s.io/v1/namespaces/{metadata.namespace or 'default'}/events"
        try:
            await self._cluster.client.request("POST", path, event, attempts=3)
        except ApiError as error:
            log.debug("an Event is lost: %s", error)
            return False
        return True

    async def _write_warnings(self) -> None:
        while True:
            await self.send(await self._warnings.get())

    async def _write_routine(self) -> None:
        while True:
            announcement = await self._routine.get()
            await self.routine_may_go.wait()
            await self.send(announcement)


class _Backlog:
    def __init__(self) -> None:
        self._waiting: deque[Announcement] = deque(maxlen=MAX_WAITING)
        self._filled = asyncio.Event()

    def put(self, announcement: Announcement) -> None:
        self._waiting.append(announcement)
        self._filled.set()

    async def get(self) -> Announcement:
        while not self._waiting:
            self._filled.clear()
            await self._filled.wait()
        return self._waiting.popleft()
