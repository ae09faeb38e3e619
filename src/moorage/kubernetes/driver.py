"""Runs one replica: it fills the caches, syncs them to the engine and, as the leader, carries out the decisions."""

import asyncio
import contextlib
import gc
import logging
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.engine.views.jobs import find_job
from moorage.kubernetes.actions.admission_order import AdmissionOrder
from moorage.kubernetes.actions.autoscaler_pods import AutoscalerPods, is_placeholder
from moorage.kubernetes.actions.binder import Binder
from moorage.kubernetes.actions.dispatch import Dispatcher
from moorage.kubernetes.actions.evictor import Evictor
from moorage.kubernetes.actions.node_protector import NodeProtector
from moorage.kubernetes.actions.pod_group_status import PodGroupStatus
from moorage.kubernetes.actions.status_writer import StatusWriter
from moorage.kubernetes.actions.wait_survey import WaitSurvey
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.background import BackgroundTasks
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import SchedulingPause
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.leadership import Leadership
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.gangs.catalog import Catalog
from moorage.kubernetes.ha import yunikorn_detector
from moorage.kubernetes.ha.cache_barrier import refresh_caches
from moorage.kubernetes.ha.checkpoint import Checkpoint, CheckpointStore
from moorage.kubernetes.ha.election import Election
from moorage.kubernetes.plugins.kubelet_refusals import KubeletRefusals
from moorage.kubernetes.plugins.registry import create_plugins
from moorage.kubernetes.sync.config_watch import ConfigWatcher
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.reconciler import Reconciler
from moorage.kubernetes.sync.resize_quota import ResizeQuota
from moorage.kubernetes.sync.translator import Translator, pod_tags
from moorage.kubernetes.sync.users import Users
from moorage.model.decisions import Decision
from moorage.model.events import Event
from moorage.runtime.loop import Runtime

# The longest that reconciling may delay Lease renewals and HTTP requests.
MAX_STEP_SECONDS = 0.02
DRAIN_SECONDS = 3
SAVE_SECONDS = 1
SAVED_BYTES_PER_SECOND = 20_000
SAVE_USAGE_SECONDS = 60

log = logging.getLogger(__name__)


class Driver:
    def __init__(self, cluster: Cluster, client: Client, runtime: Runtime, leader_elect: bool = True) -> None:
        self.is_ready = False
        """The engine has the whole cluster. A standby is ready too."""
        self._cluster = cluster
        self._runtime = runtime
        self._background = BackgroundTasks()
        self._leadership = Leadership()
        self._election = Election(client, cluster.namespace, self._leadership) if leader_elect else None
        self._is_leader = False
        self._when_ready: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self._when_leading: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self._names: frozenset[str] = frozenset()
        self._reconciling = asyncio.Lock()
        self._pause = SchedulingPause(runtime)
        self._pause.hold(self)

        apply, spawn = self._apply, self._background.spawn
        self._writer = writer = Writer(client, self._leadership)
        self._events = events = EventRecorder(writer)
        self._plugins = plugins = create_plugins(cluster, apply, writer, spawn)
        [refusals] = (plugin for plugin in plugins if isinstance(plugin, KubeletRefusals))
        translator = Translator(cluster, plugins)
        self._users = users = Users(cluster, spawn)
        self._configuration = ConfigWatcher(cluster, apply, users, events)
        self._store = CheckpointStore(client, cluster.namespace)
        self._yunikorn = yunikorn_detector.YuniKornDetector(cluster, client, spawn, self._choose_names)
        catalog = Catalog(cluster, (client, spawn))
        self._jobs = jobs = JobGrouper(cluster, apply, runtime.now, translator, users, events, catalog)
        order = AdmissionOrder(cluster, runtime.engine, apply, events, refusals)
        self._binder = binder = Binder(cluster, apply, writer, spawn, [*plugins, order], events, self._pause)
        self._reconciler = Reconciler(cluster, apply, translator, users, jobs, self._serves, binder)
        self._autoscaler_pods = AutoscalerPods(cluster, writer, jobs, events)
        self._survey = WaitSurvey(runtime.engine, self._reconciler.unbound, jobs, self._autoscaler_pods, spawn)
        self._status = StatusWriter(writer, self._reconciler.unbound, self._survey, events)
        self._dispatcher = Dispatcher(cluster, jobs, binder, Evictor(writer, spawn, events), events)
        self._node_protector = NodeProtector(cluster, writer, runtime.engine)
        self._pod_groups = PodGroupStatus(cluster, catalog, writer, events, self._serves)
        self.resize_quota = ResizeQuota(runtime.engine, self._reconciler.records, self._serves)
        runtime.listeners.append(self._on_decisions)
        runtime.warnings.append(lambda: filter(None, [self._configuration.error]))

    def task_tags(self, job: str, task: str) -> Mapping[str, str]:
        record = self._jobs.find(job, task)
        return pod_tags(record.pod.metadata.namespace, record.pod.metadata.name) if record else {}

    def run_when_ready(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have `work` run in the background once the engine has the whole cluster, on a standby too."""
        self._when_ready.append(work)

    def run_when_leading(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have `work` run in the background once this replica leads and its engine is up to date."""
        self._when_leading.append(work)

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set. Raises MoorageError if it cannot start, or if it loses the leader election."""
        background = self._background
        background.spawn(self._serve())
        stopping: asyncio.Future[Any] = asyncio.ensure_future(stop.wait())
        try:
            await asyncio.wait([background.failure, stopping], return_when=asyncio.FIRST_COMPLETED)
            if background.failure.done():
                background.failure.result()
            await self._step_down()
        finally:
            stopping.cancel()
            self._leadership.end()
            await background.cancel_all()

    async def _serve(self) -> None:
        cluster, spawn = self._cluster, self._background.spawn
        # Lists that are read while we hold the Lease show all that an earlier leader did.
        is_leader = not self._election or await self._election.try_to_win()
        if is_leader:
            self._keep_leadership()
        spawn(self._events.run())
        for informer in cluster.informers:
            spawn(informer.run())
        checkpoint = await self._store.load()
        for informer in cluster.informers:
            await informer.synced.wait()
        self._configuration.start(checkpoint.settings if checkpoint else None)
        await self._yunikorn.settled()
        self._choose_names()
        await self._rebuild(checkpoint)
        spawn(self._follow())
        for work in self._when_ready:
            spawn(work())
        self.is_ready = True

        if self._election and not is_leader:
            log.info("standing by")
            await self._election.win()
            self._keep_leadership()
            waiting = [record.pod for record in self._reconciler.unbound.values()]
            checkpoint, _ = await asyncio.gather(self._store.load(), refresh_caches(cluster, self._writer, waiting))
            await self._yunikorn.settled()
            await self._resubmit_gangs()
            await self._rebuild(checkpoint)
        if checkpoint:
            self._apply(checkpoint.engine)
        log.info("leading: %d nodes, %d pods", len(cluster.nodes.items), len(self._reconciler.records))
        self._is_leader = True
        for work in self._when_leading:
            spawn(work())
        for part in self._runtime, self._binder, self._status, self._autoscaler_pods, self._node_protector:
            spawn(part.run())
        spawn(self._pod_groups.run())
        spawn(self._save())
        self._pause.release(self)

    def _keep_leadership(self) -> None:
        if self._election:
            self._background.spawn(self._election.keep())
        else:
            self._leadership.extend(math.inf)

    async def _resubmit_gangs(self) -> None:
        """A standby never saw placeholders being placed or expiring, so it would treat their gangs as timed out."""
        async with self._reconciling:
            for job_id, job in self._jobs.by_id.items():
                if job.declaration and (known := find_job(self._runtime.engine, job_id)) and known.has_placeholders:
                    self._jobs.resubmit(job)

    async def _rebuild(self, checkpoint: Checkpoint | None) -> None:
        self._jobs.restore(checkpoint.jobs if checkpoint else (), checkpoint.engine.at if checkpoint else 0)
        self._jobs.namespaces.restore(checkpoint.namespaces if checkpoint else {})
        await self._users.resolve_all()
        await self._catch_up()
        gc.freeze()  # What is alive now mostly stays, and the collector need not walk it again.

    async def _follow(self) -> None:
        while True:
            await self._cluster.changed.wait()
            self._cluster.changed.clear()
            await self._catch_up()

    async def _catch_up(self) -> None:
        async with self._reconciling:
            if self._configuration.is_stale:
                self._configuration.reload()
                self._reconciler.retry_rejected()
            yield_at = time.monotonic() + MAX_STEP_SECONDS
            for _ in self._reconciler.catch_up():
                if time.monotonic() > yield_at:
                    self._pause.hold(self._reconciler)
                    await asyncio.sleep(0)
                    yield_at = time.monotonic() + MAX_STEP_SECONDS
            self._pause.release(self._reconciler)
            self._status.mark_stale()

    def _choose_names(self) -> None:
        names = frozenset(self._cluster.settings.scheduler_names) - (
            {yunikorn_detector.NAME} if self._yunikorn.is_running else set()
        )
        if names != self._names:
            self._names = self._autoscaler_pods.scheduler_names = names
            for key in self._cluster.pods.items:
                self._cluster.retranslate_pod(key)

    def _serves(self, pod: Pod) -> bool:
        return pod.spec.scheduler_name in self._names and not (is_placeholder(pod) or pod.is_mirror)

    def _apply(self, event: Event) -> Sequence[Decision]:
        return self._runtime.apply(replace(event, at=self._runtime.now()))

    def _on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        self._survey.is_stale = True
        self._node_protector.changed.set()
        for decision in decisions:
            self._dispatcher.dispatch(decision)

    def _checkpoint(self) -> Checkpoint:
        engine = replace(self._runtime.engine.memory(), at=self._runtime.now())
        return Checkpoint(engine, self._jobs.origins(), self._cluster.settings.raw, self._jobs.namespaces.last_good())

    async def _save(self) -> None:
        saved: object = None
        saved_at = 0.0
        while True:
            await self._leadership.held()
            deadlines = self._runtime.engine.memory().over_quota_since
            state = self._jobs.changes, self._cluster.settings, deadlines, self._jobs.namespaces.last_good()
            size = 0
            if state != saved or time.monotonic() > saved_at + SAVE_USAGE_SECONDS:
                try:
                    size = await self._store.save(self._checkpoint())
                    saved, saved_at = state, time.monotonic()
                except ApiError as error:
                    log.log(logging.DEBUG if error.is_transient else logging.WARNING, "%s", error)
            await asyncio.sleep(SAVE_SECONDS + size / SAVED_BYTES_PER_SECOND)

    async def _step_down(self) -> None:
        """Let binds in flight finish. The Lease is released only if none of them can still take effect."""
        was_held, binder = self._leadership.is_held, self._binder
        self._leadership.end()
        deadline = time.monotonic() + DRAIN_SECONDS

        def is_writing() -> bool:
            return bool(binder.in_flight) or any(time.monotonic() < each.unsure_until() for each in self._plugins)

        while is_writing() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        is_quiet = not is_writing() and time.monotonic() > binder.unsure_until
        await self._background.cancel_all()
        if was_held and self._is_leader:
            with contextlib.suppress(ApiError):
                await self._store.save(self._checkpoint())
        if was_held and is_quiet and self._election:
            await self._election.resign()
