"""Kubernetes Events. An Event costs the API server as much as a bind, so they are queued, and dropped on overflow."""

import asyncio
import logging
import socket
import time
from collections import deque
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from moorage.kubernetes.api.objects import Object, Pod, micro_time
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.writer import Writer

MAX_WAITING = 10_000
"""For each type of Event. Beyond this limit the oldest are dropped."""
MAX_NOTE_BYTES = 1024
WRITERS = 4

log = logging.getLogger(__name__)


class KubernetesEvent(Struct, gc=False):
    about: Object
    type: Literal["Normal", "Warning"]
    reason: str
    note: str
    at: float


class EventRecorder:
    def __init__(self, writer: Writer) -> None:
        self.binder_is_idle = asyncio.Event()
        """Normal Events wait for this, so that they do not slow binds. Warnings are few, and do not wait."""
        self.binder_is_idle.set()
        self._writer = writer
        self._instance = socket.gethostname()[:128]
        self._normal = _EventQueue()
        self._warnings = _EventQueue()

    def note(self, about: Object, reason: str, note: str) -> None:
        if self._writer.leadership.is_held:
            self._normal.put(KubernetesEvent(about, "Normal", reason, note, time.time()))

    def warn(self, about: Object, reason: str, note: str) -> None:
        if self._writer.leadership.is_held:
            self._warnings.put(KubernetesEvent(about, "Warning", reason, note, time.time()))

    async def run(self) -> None:
        await asyncio.gather(self._write_warnings(), *(self._write_normal() for _ in range(WRITERS)))

    async def send(self, event: KubernetesEvent) -> bool:
        """Write one Event now, and say whether that worked."""
        about = event.about
        metadata = about.metadata
        body = {
            "metadata": {"name": f"{metadata.name[:200].rstrip('.-')}.{time.time_ns():x}"},
            "eventTime": micro_time(datetime.fromtimestamp(event.at, UTC)),
            "reportingController": about.spec.scheduler_name if isinstance(about, Pod) else "moorage",
            "reportingInstance": self._instance,
            "action": "Scheduling",
            "type": event.type,
            "reason": event.reason,
            "note": event.note.encode(errors="replace")[:MAX_NOTE_BYTES].decode(errors="ignore"),
            "regarding": {
                "apiVersion": about.api_version,
                "kind": type(about).__name__,
                "namespace": metadata.namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            },
        }
        path = f"/apis/events.k8s.io/v1/namespaces/{metadata.namespace or 'default'}/events"
        try:
            await self._writer.client.request("POST", path, body, attempts=3)
        except ApiError as error:
            log.debug("could not write an Event: %s", error)
            return False
        return True

    async def _write_warnings(self) -> None:
        while True:
            await self.send(await self._warnings.get())

    async def _write_normal(self) -> None:
        while True:
            event = await self._normal.get()
            await self.binder_is_idle.wait()
            await self.send(event)


class _EventQueue:
    def __init__(self) -> None:
        self._waiting: deque[KubernetesEvent] = deque(maxlen=MAX_WAITING)
        self._filled = asyncio.Event()

    def put(self, event: KubernetesEvent) -> None:
        self._waiting.append(event)
        self._filled.set()

    async def get(self) -> KubernetesEvent:
        while not self._waiting:
            self._filled.clear()
            await self._filled.wait()
        return self._waiting.popleft()
