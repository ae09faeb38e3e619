"""Carries out preemptions: marks the victim, then deletes it with its own grace period."""

import asyncio
import logging
from datetime import UTC, datetime

from moorage.kubernetes.api.client import STRATEGIC_PATCH
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.retry import ApiError, log_and_retry, retry
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.sync.records import PodRecord

IN_FLIGHT = 16

log = logging.getLogger(__name__)


async def delete_pod(writer: Writer, pod: Pod) -> None:
    """Delete the pod with this uid, not a later one of the same name. A missing pod is no error. Raises ApiError."""
    try:
        await writer.write("DELETE", pod.path, {"preconditions": {"uid": pod.metadata.uid}})
    except ApiError as error:
        if error.status not in (404, 409):
            raise


class Evictor:
    def __init__(self, writer: Writer, spawn: Spawn, events: EventRecorder) -> None:
        self._writer = writer
        self._spawn = spawn
        self._events = events
        self._slots = asyncio.Semaphore(IN_FLIGHT)

    def evict(self, record: PodRecord, message: str) -> None:
        """Retries until the pod is terminating, because another pod is nominated for its capacity."""
        log.info("evicting pod %s: %s", record.pod.key, message)
        self._events.warn(record.pod, "Preempted", message)
        self._spawn(retry(lambda: self._mark_and_delete(record, message), log_and_retry))

    async def _mark_and_delete(self, record: PodRecord, message: str) -> None:
        if record.task and not record.pod.metadata.deletion_timestamp:
            async with self._slots:
                await self._mark(record.pod, message)
                await delete_pod(self._writer, record.pod)

    async def _mark(self, pod: Pod, message: str) -> None:
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "PreemptionByScheduler",
            "message": message,
            "lastTransitionTime": datetime.now(UTC).replace(microsecond=0),
        }
        # A uid cannot change, so the server refuses this patch for a later pod of the same name.
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [condition]}}
        try:
            await self._writer.write("PATCH", f"{pod.path}/status", patch, STRATEGIC_PATCH)
        except ApiError as error:
            if error.is_transient:
                raise
            log.debug("%s", error)
