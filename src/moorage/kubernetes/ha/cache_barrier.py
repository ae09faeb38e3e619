"""Before its first decision, a new leader must see all that the old one wrote, however far its watches lag."""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime

from moorage.kubernetes.actions.conditions import patch_status
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.writer import Writer

PROBE_SECONDS = 2
POLL_SECONDS = 0.01


async def refresh_caches(cluster: Cluster, writer: Writer, waiting: Iterable[Pod]) -> None:
    """Pods take seconds to list in a large cluster, so a probe write is tried first."""
    probe = next(iter(waiting), None)

    async def refresh_pods() -> None:
        if not (probe and await _watch_shows_write(cluster, writer, probe)):
            await cluster.pods.catch_up()

    others = [informer for informer in cluster.informers if informer not in (cluster.pods, *cluster.never_written)]
    await asyncio.gather(refresh_pods(), *(informer.catch_up() for informer in others))


async def _watch_shows_write(cluster: Cluster, writer: Writer, pod: Pod) -> bool:
    """Touch a waiting pod. A watch keeps the order of writes, so once it shows this one it has shown all before."""
    touch = {"type": "PodScheduled", "status": "False", "lastProbeTime": datetime.now(UTC).replace(microsecond=0)}
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            await patch_status(writer, pod, {"conditions": [touch]})
            while cluster.pods.items.get(pod.key) is pod:
                await asyncio.sleep(POLL_SECONDS)
    except (ApiError, TimeoutError):
        return False
    return True
