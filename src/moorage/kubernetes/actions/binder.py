"""Turns placements into binds. A placement keeps its allocation until its bind is known to have failed."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Sequence

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.retry import ApiError, back_off
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply, SchedulingPause
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.plugin import Plugin
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.sync.records import Bind, JobRecord, PodRecord
from moorage.model.decisions import Place
from moorage.model.errors import MoorageError
from moorage.model.events import Requeue

# More binds at once gain nothing, and from about 128 the API server starts to drop watches.
IN_FLIGHT = 32
# Scheduling pauses above this, so that no decision is outdated when it is carried out, and urgent work never queues.
MAX_QUEUED = 200
TIMEOUT_SECONDS = 10
MAX_ATTEMPTS = 6
MAX_BACKOFF_SECONDS = 30

log = logging.getLogger(__name__)


class Binder:
    def __init__(
        self,
        cluster: Cluster,
        apply: Apply,
        writer: Writer,
        spawn: Spawn,
        plugins: Sequence[Plugin],
        events: EventRecorder,
        pause: SchedulingPause,
    ) -> None:
        self.unsure_until = 0.0
        """A bind that was not answered may take effect until this time, on the monotonic clock."""
        self.in_flight = 0
        self._cluster = cluster
        self._apply = apply
        self._writer = writer
        self._spawn = spawn
        self._plugins = plugins
        self._events = events
        self._pause = pause
        self._queue: asyncio.Queue[Bind] = asyncio.Queue()
        self._unsent: dict[str, dict[Bind, None]] = {}
        """By node."""
        self._abandoned_gangs: set[JobRecord] = set()
        """Those whose start has just failed. The rest of their placements, in the same round, are not bound."""
        self._failures_in_a_row = 0
        self._throttled_until = 0.0

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(IN_FLIGHT)))

    def start(self, record: PodRecord, place: Place) -> None:
        bind = record.bind = Bind(record, place)
        self._unsent.setdefault(place.node, {})[bind] = None
        if record.job in self._abandoned_gangs:
            self.cancel_and_requeue(bind)
            return
        steps: list[Awaitable[None]] = []
        try:
            steps.extend(filter(None, (plugin.before_bind(record.pod, place) for plugin in self._plugins)))
        except Exception as error:
            for step in filter(asyncio.iscoroutine, steps):
                step.close()
            self._give_up(bind, _describe_error(error))
            self._abandon_gang(record.job)
            return
        if steps:
            bind.work = self._spawn(self._prepare(bind, steps))
        else:
            self._enqueue(bind)

    def finish(self, record: PodRecord) -> None:
        """End the record's bind: its pod is bound, by us or not, or has left the engine or its node."""
        bind, record.bind = record.bind, None
        if bind is None:
            return
        self._cancel(bind)
        if record.pod.spec.node_name != bind.place.node:
            for plugin in self._plugins:
                plugin.bind_abandoned(record.pod)

    def cancel_unsent(self, node: str) -> None:
        """The node has changed, so the engine places again the pods whose binds have not been sent."""
        for bind in list(self._unsent.get(node, ())):
            self.cancel_and_requeue(bind)

    def cancel_and_requeue(self, bind: Bind) -> None:
        self._cancel(bind)
        asyncio.get_running_loop().call_soon(self._requeue, bind)

    def _cancel(self, bind: Bind) -> None:
        bind.cancelled = True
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
            self.finish(record)
            record.node = None
            self._apply(Requeue(at=0, job=bind.place.job, task=bind.place.task))
            self._cluster.retranslate_pod(record.pod.key)

    def _give_up(self, bind: Bind, cause: str) -> None:
        record = bind.record
        message = f"could not bind to {bind.place.node}: {cause}"
        log.warning("pod %s: %s", record.pod.key, message)
        self._events.warn(record.pod, "PodBindFailure", message)
        self.cancel_and_requeue(bind)
        record.failed_binds += 1
        if record.failed_binds > 1:
            # The pod is first in its queue: without a back-off it would retake the capacity and starve the others.
            record.backoff = f"{message}; it will be tried again"
            seconds = back_off(record.failed_binds + 1, MAX_BACKOFF_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self._end_backoff, record)

    def _abandon_gang(self, job: JobRecord | None) -> None:
        """A member's placement has proved wrong before any member was bound, so the gang is placed again whole."""
        if not (job and job.declaration):
            return
        if any(each.pod.spec.node_name or (each.bind and each.bind.sent) for each in job.pods.values()):
            return
        self._abandoned_gangs.add(job)
        asyncio.get_running_loop().call_soon(self._abandoned_gangs.discard, job)
        for record in job.pods.values():
            if record.bind and not record.bind.cancelled:
                self.cancel_and_requeue(record.bind)

    def _end_backoff(self, record: PodRecord) -> None:
        record.backoff = None
        self._cluster.retranslate_pod(record.pod.key)

    async def _prepare(self, bind: Bind, steps: list[Awaitable[None]]) -> None:
        try:
            for step in steps:
                await self._writer.leadership.held()
                await step
        except Exception as error:
            self._give_up(bind, _describe_error(error))
        else:
            self._enqueue(bind)
        finally:
            for step in filter(asyncio.iscoroutine, steps):
                step.close()

    def _enqueue(self, bind: Bind) -> None:
        self._queue.put_nowait(bind)
        self._events.binder_is_idle.clear()
        if self._queue.qsize() > MAX_QUEUED:
            self._pause.hold(self)

    async def _work(self) -> None:
        while True:
            if self._queue.empty() and not self.in_flight:
                self._events.binder_is_idle.set()
            bind = await self._queue.get()
            if self._queue.qsize() < MAX_QUEUED // 2:
                self._pause.release(self)
            if error := await self._send(bind):
                if not bind.cancelled:
                    bind.work = self._spawn(self._resolve(bind, error))
                if error.is_transient:
                    await error.pause(self._failures_in_a_row // IN_FLIGHT)

    async def _send(self, bind: Bind) -> ApiError | None:
        if self._cluster.settings.qps:
            await self._throttle()
        # The server drops the request at its timeout, which is before another replica can take over.
        seconds = int(min(await self._writer.leadership.held(), TIMEOUT_SECONDS))
        if bind.cancelled:
            return None
        self._forget_unsent(bind)
        bind.sent = True
        pod, node = bind.record.pod, bind.place.node
        binding = {"metadata": {"name": pod.metadata.name, "uid": pod.metadata.uid}, "target": {"name": node}}
        deadline = time.monotonic() + seconds
        self.in_flight += 1
        try:
            path, params = f"{pod.path}/binding", {"timeout": f"{seconds}s"}
            await self._writer.client.request("POST", path, binding, params=params, timeout=seconds + 1, attempts=1)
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
        self._events.note(pod, "Scheduled", f"Successfully assigned {pod.key} to {node}")
        return None

    async def _throttle(self) -> None:
        settings, now = self._cluster.settings, time.monotonic()
        self._throttled_until = max(self._throttled_until, now - settings.burst / settings.qps) + 1 / settings.qps
        await asyncio.sleep(self._throttled_until - now)

    async def _resolve(self, bind: Bind, error: ApiError) -> None:
        """Poll the pod until the outcome of the bind is known. Only the same node is tried meanwhile."""
        uid = bind.record.pod.metadata.uid
        for attempt in itertools.count(1):
            if error.is_transient or attempt > 1:
                await error.pause(attempt)
            may_take_effect = time.monotonic() < bind.unsure_until
            try:
                pod = await self._writer.client.find(bind.record.pod.path, Pod)
            except ApiError:
                continue
            if not pod or pod.metadata.uid != uid or pod.spec.node_name or pod.metadata.deletion_timestamp:
                return  # The reconciler handles the change when the watch delivers it.
            if error.status == 429 or (error.is_transient and attempt < MAX_ATTEMPTS):
                if not (again := await self._send(bind)):
                    return
                error = again
            elif not may_take_effect:
                self._give_up(bind, error.message)
                return


def _describe_error(error: Exception) -> str:
    if isinstance(error, MoorageError):
        return str(error)
    log.error("a step before a bind failed", exc_info=error)
    return repr(error)
