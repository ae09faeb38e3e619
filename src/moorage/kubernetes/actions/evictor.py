"""Carries out preemptions: marks the victim, then deletes it with its own grace period."""

import asyncio
import itertools
import logging
from datetime import UTC, datetime

from moorage.kubernetes.api.client import STRATEGIC_PATCH, ApiError
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import Announcer
from moorage.kubernetes.sync.records import PodRecord

IN_FLIGHT = 16

log = logging.getLogger(__name__)


async def delete_pod(cluster: Cluster, pod: Pod) -> None:
    """Delete this very pod, not a successor of its name. It is no error if it has gone. Raises ApiError."""
    await cluster.tenure.held()
    try:
        await cluster.client.request("DELETE", pod.path, {"preconditions": {"uid": pod.metadata.uid}}, attempts=1)
    except ApiError as error:
        if error.status not in (404, 409):
            raise


class Evictor:
    def __init__(self, cluster: Cluster, announcer: Announcer) -> None:
        self._cluster = cluster
        self._announcer = announcer
        self._slots = asyncio.Semaphore(IN_FLIGHT)

    async def evict(self, record: PodRecord, message: str) -> None:
        """Try until the pod is on its way out: its room is promised to another."""
        log.info("evicting pod %s: %s", record.pod.key, message)
        self._announcer.warn(record.pod, "Preempted", message)
        for failures in itertools.count():
            if record.task is None or record.pod.metadata.deletion_timestamp:
                return
            try:
                async with self._slots:
                    await self._mark(record.pod, message)
                    await delete_pod(self._cluster, record.pod)
                return
            except ApiError as error:
                log.log(logging.DEBUG if failures else logging.WARNING, "%s; trying again", error)
                await error.pause(failures)

    async def _mark(self, pod: Pod, message: str) -> None:
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "PreemptionByScheduler",
            "message": message,
            "lastTransitionTime": datetime.now(UTC).replace(microsecond=0),
        }
        # A uid cannot change, so the server refuses this patch for a successor of the pod.
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [condition]}}
        await self._cluster.tenure.held()
        try:
            await self._cluster.client.request(
                "PATCH", f"{pod.path}/status", patch, content_type=STRATEGIC_PATCH, attempts=1
            )
        except ApiError as error:
            if error.is_transient:
                raise
            log.debug("%s", error)
