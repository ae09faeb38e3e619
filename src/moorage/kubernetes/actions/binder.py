"""Turns placements into binds. A placement keeps its room until its bind is known to have failed."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Sequence

from moorage.kubernetes.api.client import ApiError, back_off
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import Announcer
from moorage.kubernetes.context.plugin import Extension
from moorage.kubernetes.context.scheduling_pause import Brake
from moorage.kubernetes.sync.records import Bind, PodRecord
from moorage.model.decisions import Place
from moorage.model.errors import MoorageError
from moorage.model.events import Requeue

# More binds at once gain nothing, and from about 128 the API server starts to drop watches.
IN_FLIGHT = 32
# The engine rests above this, so that no choice is stale when it is carried out, and urgent work never queues.
MAX_QUEUED = 200
TIMEOUT_SECONDS = 10
MAX_ATTEMPTS = 6
LONGEST_REST_SECONDS = 30

log = logging.getLogger(__name__)


class Binder:
    def __init__(self, cluster: Cluster, extensions: Sequence[Extension], announcer: Announcer, brake: Brake) -> None:
        self.unsure_until = 0.0
        """A bind that was not answered may land until this time, on the monotonic clock."""
        self.in_flight = 0
        self._cluster = cluster
        self._extensions = extensions
        self._announcer = announcer
        self._brake = brake
        self._queue: asyncio.Queue[Bind] = asyncio.Queue()
        self._unsent: dict[str, dict[Bind, None]] = {}
        """By node."""
        self._failures_in_a_row = 0
        self._paced_until = 0.0

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(IN_FLIGHT)))

    def start(self, record: PodRecord, place: Place) -> None:
        bind = record.bind = Bind(record, place)
        self._unsent.setdefault(place.node, {})[bind] = None
        steps: list[Awaitable[None]] = []
        try:
            steps.extend(filter(None, (extension.before_bind(record.pod, place) for extension in self._extensions)))
        except Exception as error:
            for step in filter(asyncio.iscoroutine, steps):
                step.close()
            self._give_up(bind, _words_for(error))
            return
        if steps:
            bind.work = self._cluster.spawn(self._prepare(bind, steps))
        else:
            self._enqueue(bind)

    def settle(self, record: PodRecord) -> None:
        """The record's bind is over: its pod is bound, by us or not, or has left the engine or its node."""
        bind, record.bind = record.bind, None
        if bind is None:
            return
        self._void(bind)
        if record.pod.spec.node_name != bind.place.node:
            for extension in self._extensions:
                extension.bind_abandoned(record.pod)

    def recall(self, node: str) -> None:
        """The node has changed under us, so the engine chooses again for the binds that have not gone out."""
        for bind in list(self._unsent.get(node, ())):
            self.take_back(bind)

    def take_back(self, bind: Bind) -> None:
        self._void(bind)
        asyncio.get_running_loop().call_soon(self._requeue, bind)

    def _void(self, bind: Bind) -> None:
        bind.void = True
        self._forget_unsent(bind)
        if bind.work and bind.work is not asyncio.current_task():
            bind.work.cancel()

    def _forget_unsent(self, bind: Bind) -> None:
        unsent = self._unsent.get(bind.place.node)
        if unsent and bind in unsent:
            del unsent[bind]
            if not unsent:
                del self._unsent[bind.place.node]

    def _requeue(self, bind: Bind) -> None:
        record = bind.record
        if record.bind is bind and not record.pod.spec.node_name:
            self.settle(record)
            record.node = None
            self._cluster.apply(Requeue(at=0, job=bind.place.job, task=bind.place.task))
            self._cluster.retranslate_pod(record.pod.key)

    def _give_up(self, bind: Bind, cause: str) -> None:
        record = bind.record
        message = f"could not bind to {bind.place.node}: {cause}"
        log.warning("pod %s: %s", record.pod.key, message)
        self._announcer.warn(record.pod, "PodBindFailure", message)
        self.take_back(bind)
        record.failed_binds += 1
        if record.failed_binds > 1:
            # Being first in line, it would otherwise take the same room again at once, and starve those behind it.
            record.rest = f"{message}; it will be tried again"
            seconds = back_off(record.failed_binds + 1, LONGEST_REST_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self._end_rest, record)

    def _end_rest(self, record: PodRecord) -> None:
        record.rest = None
        self._cluster.retranslate_pod(record.pod.key)

    async def _prepare(self, bind: Bind, steps: list[Awaitable[None]]) -> None:
        try:
            for step in steps:
                await self._cluster.tenure.held()
                await step
        except Exception as error:
            self._give_up(bind, _words_for(error))
        else:
            self._enqueue(bind)
        finally:
            for step in filter(asyncio.iscoroutine, steps):
                step.close()

    def _enqueue(self, bind: Bind) -> None:
        self._queue.put_nowait(bind)
        self._announcer.routine_may_go.clear()
        if self._queue.qsize() > MAX_QUEUED:
            self._brake.hold(self)

    async def _work(self) -> None:
        while True:
            if self._queue.empty() and not self.in_flight:
                self._announcer.routine_may_go.set()
            bind = await self._queue.get()
            if self._queue.qsize() < MAX_QUEUED // 2:
                self._brake.release(self)
            if error := await self._send(bind):
                if not bind.void:
                    bind.work = self._cluster.spawn(self._resolve(bind, error))
                if error.is_transient:
                    await error.pause(self._failures_in_a_row // IN_FLIGHT)

    async def _send(self, bind: Bind) -> ApiError | None:
        if self._cluster.settings.qps:
            await self._keep_pace()
        # The server drops the request at its timeout, which is before another replica can take over.
        seconds = int(min(await self._cluster.tenure.held(), TIMEOUT_SECONDS))
        if bind.void:
            return None
        self._forget_unsent(bind)
        bind.sent = True
        pod, node = bind.record.pod, bind.place.node
        binding = {"metadata": {"name": pod.metadata.name, "uid": pod.metadata.uid}, "target": {"name": node}}
        deadline = time.monotonic() + seconds
        self.in_flight += 1
        try:
            path, params = f"{pod.path}/binding", {"timeout": f"{seconds}s"}
            await self._cluster.client.request("POST", path, binding, params=params, timeout=seconds + 1, attempts=1)
        except ApiError as error:
            if error.is_transient:
                self._failures_in_a_row += 1
            if error.fate_is_unknown:
                bind.unsure_until = deadline + 1
                self.unsure_until = max(self.unsure_until, bind.unsure_until)
            return error
        finally:
            self.in_flight -= 1
        self._failures_in_a_row = 0
        self._announcer.note(pod, "Scheduled", f"Successfully assigned {pod.key} to {node}")
        return None

    async def _keep_pace(self) -> None:
        settings, now = self._cluster.settings, time.monotonic()
        self._paced_until = max(self._paced_until, now - settings.burst / settings.qps) + 1 / settings.qps
        await asyncio.sleep(self._paced_until - now)

    async def _resolve(self, bind: Bind, error: ApiError) -> None:
        """Look at the pod until it is clear what became of the bind. Only the same node is tried meanwhile."""
        uid = bind.record.pod.metadata.uid
        for attempt in itertools.count(1):
            if error.is_transient or attempt > 1:
                await error.pause(attempt)
            could_land = time.monotonic() < bind.unsure_until
            try:
                pod = await self._cluster.client.find(bind.record.pod.path, Pod)
            except ApiError:
                continue
            if not pod or pod.metadata.uid != uid or pod.spec.node_name or pod.metadata.deletion_timestamp:
                return  # The watch brings the news, and the mirror books it.
            if error.status == 429 or (error.is_transient and attempt < MAX_ATTEMPTS):
                if not (again := await self._send(bind)):
                    return
                error = again
            elif not could_land:
                self._give_up(bind, error.message)
                return


def _words_for(error: Exception) -> str:
    if isinstance(error, MoorageError):
        return str(error)
    log.error("a step before a bind failed", exc_info=error)
    return repr(error)
