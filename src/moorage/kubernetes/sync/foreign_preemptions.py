"""Keeps our pods off the capacity that another scheduler's preemption is freeing.

That scheduler deletes its victims and writes the preemptor's `nominatedNodeName` at the same time, so a victim may be
gone before the nomination shows. Until the nomination does, the victim's capacity stays in use.
"""

import asyncio

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.sync.records import PodRecord
from moorage.kubernetes.sync.translator import Translator
from moorage.model.events import RemoveForeign

NOMINATION_SECONDS = 5
"""The longest that a victim's capacity is kept for a nomination that has not shown."""


class ForeignPreemptions:
    def __init__(self, cluster: Cluster, apply: Apply, translator: Translator) -> None:
        self._apply = apply
        self._translator = translator
        self._nominated = Index(cluster.pods, lambda pod: [node] if (node := nominated_node(pod)) else ())
        self._kept: dict[str, dict[str, asyncio.TimerHandle]] = {}
        """By node, the foreign ids under which victims' capacity is kept."""

    def pod_removed(self, record: PodRecord) -> None:
        pod, node = record.pod, record.pod.spec.node_name
        disruption = pod.condition("DisruptionTarget")
        is_victim = disruption is not None and disruption.reason == "PreemptionByScheduler" and not record.evicted
        if node and is_victim and not self._nominated[node]:
            event = self._translator.foreign(pod, node)
            self._apply(event)
            timer = asyncio.get_running_loop().call_later(NOMINATION_SECONDS, self._release, node, event.id)
            self._kept.setdefault(node, {})[event.id] = timer

    def release(self, node: str) -> None:
        """Another scheduler's pod is nominated for the node or bound to it, and is counted in its victims' place."""
        for foreign_id in list(self._kept.get(node, ())):
            self._release(node, foreign_id)

    def _release(self, node: str, foreign_id: str) -> None:
        self._kept[node].pop(foreign_id).cancel()
        if not self._kept[node]:
            del self._kept[node]
        self._apply(RemoveForeign(at=0, id=foreign_id))


def nominated_node(pod: Pod) -> str:
    """The node that an unbound pod is nominated for, if any."""
    node = pod.status.nominated_node_name
    return node if node and not (pod.spec.node_name or pod.metadata.deletion_timestamp or pod.is_finished) else ""
