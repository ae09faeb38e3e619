"""Binds pods with exclusive CPUs or devices one at a time on each node, in an order that its kubelet admits.

What a topology manager gives a pod depends on the pods that it has admitted before, and a refusal is final.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable

from msgspec import Struct, field

from moorage.engine.engine import Engine
from moorage.engine.views.admission import Admission, admission_at
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.plugin import Plugin
from moorage.kubernetes.plugins.kubelet_refusals import KubeletRefusals
from moorage.model.decisions import Place
from moorage.model.errors import MoorageError

POLL_SECONDS = 0.2
MAX_WAIT_SECONDS = 10
"""Then a pod that is in no gang tries other nodes. A member of a gang keeps its place until the gang's timeout."""
IN_THE_WAY = "the kubelet would give it CPUs or devices that other pods need, unless those are bound first"


class _NodeQueue(Struct):
    unbound: dict[str, Place] = {}
    """By the pod's uid."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held from just before a bind until the watch shows it, or it is abandoned."""
    binding: str | None = None


class AdmissionOrder(Plugin):
    """It must be the binder's last plugin, so that a pod takes its turn only when nothing else can delay it."""

    def __init__(
        self, cluster: Cluster, engine: Engine, apply: Apply, events: EventRecorder, refusals: KubeletRefusals
    ) -> None:
        super().__init__(cluster)
        self._engine = engine
        self._apply = apply
        self._events = events
        self._refusals = refusals
        self._queues: dict[str, _NodeQueue] = {}
        self._nodes: dict[str, str] = {}
        """Where each pod of a queue is placed, by its uid."""
        cluster.pods.handlers.append(self._on_pod)

    def before_bind(self, pod: Pod, place: Place) -> Awaitable[None] | None:
        if not ((place.devices or place.cpus) and admission_at(self._engine, place, ())):
            return None
        queue = self._queues.setdefault(place.node, _NodeQueue())
        queue.unbound[pod.metadata.uid], self._nodes[pod.metadata.uid] = place, place.node
        return self._wait_for_turn(pod, place, queue)

    def bind_abandoned(self, pod: Pod) -> None:
        self._leave_queue(pod.metadata.uid)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if self._nodes and new and new.spec.node_name:
            self._leave_queue(new.metadata.uid)

    def _leave_queue(self, uid: str) -> None:
        if node := self._nodes.pop(uid, None):
            queue = self._queues[node]
            del queue.unbound[uid]
            if queue.binding == uid:
                queue.binding = None
                queue.turn.release()
            if not queue.unbound:
                del self._queues[node]

    async def _wait_for_turn(self, pod: Pod, place: Place, queue: _NodeQueue) -> None:
        """Raises MoorageError if the pod should be placed again."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        for attempt in itertools.count():
            await queue.turn.acquire()
            try:
                if pod.metadata.uid not in queue.unbound:
                    return  # Somebody else has bound it.
                admission = admission_at(self._engine, place, {(at.job, at.task) for at in queue.unbound.values()})
                if not admission or self._goes_next(admission, place):
                    queue.binding = pod.metadata.uid
                    return
            finally:
                if queue.binding is None:
                    queue.turn.release()
            if not admission.is_possible():
                raise MoorageError("the kubelet would refuse it, or another pod that is placed there")
            if time.monotonic() > deadline and not admission.is_gang_member(place.job, place.task):
                self._refusals.keep_off(pod, place.node)
                raise MoorageError(IN_THE_WAY)
            if attempt == 1:
                self._events.note(pod, "WaitingForAdmission", f"It waits for its turn on {place.node}: {IN_THE_WAY}")
            await asyncio.sleep(POLL_SECONDS)

    def _goes_next(self, admission: Admission, place: Place) -> bool:
        regrant = admission.starting_with(place.job, place.task)
        if regrant and regrant.grants:
            self._apply(regrant)
        return regrant is not None
