"""Runs one replica: it fills the caches, mirrors them into the engine, and while it leads acts on the decisions."""

import asyncio
import contextlib
import gc
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.kubernetes.actions.autoscaler_pods import StandIns, is_decoy
from moorage.kubernetes.actions.binder import Binder
from moorage.kubernetes.actions.dispatch import Reactions
from moorage.kubernetes.actions.evictor import Evictor
from moorage.kubernetes.actions.status_writer import StatusWriter
from moorage.kubernetes.api.client import ApiError
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import Announcer
from moorage.kubernetes.context.scheduling_pause import Brake
from moorage.kubernetes.ha import yunikorn_detector
from moorage.kubernetes.ha.cache_barrier import refresh_caches
from moorage.kubernetes.ha.checkpoint import Memory, MemoryStore
from moorage.kubernetes.ha.election import Election
from moorage.kubernetes.plugins.registry import extensions_for
from moorage.kubernetes.sync.config_watch import Configuration
from moorage.kubernetes.sync.job_grouper import Jobs
from moorage.kubernetes.sync.reconciler import Mirror
from moorage.kubernetes.sync.translator import Translator, pod_tags
from moorage.kubernetes.sync.users import Users
from moorage.model.decisions import Decision
from moorage.model.events import Event
from moorage.runtime.loop import Runtime

# The longest that mirroring keeps the loop from renewals and requests.
TURN_SECONDS = 0.02
DRAIN_SECONDS = 3
SAVE_SECONDS = 1
SAVED_BYTES_PER_SECOND = 20_000
SAVE_USAGE_SECONDS = 60

log = logging.getLogger(__name__)


class Driver:
    def __init__(self, cluster: Cluster, runtime: Runtime, leader_elect: bool = True) -> None:
        self.is_ready = False
        """The engine has the whole cluster. A standby is ready too."""
        self._cluster = cluster
        self._runtime = runtime
        self._election = Election(cluster) if leader_elect else None
        self._leads = False
        self._names: frozenset[str] = frozenset()
        self._mirroring = asyncio.Lock()
        cluster.now, cluster.apply = runtime.now, self._tell

        self._brake = Brake(runtime)
        self._brake.hold(self)
        self._announcer = announcer = Announcer(cluster)
        self._extensions = extensions_for(cluster)
        translator = Translator(cluster, self._extensions)
        self._users = users = Users(cluster)
        self._configuration = Configuration(cluster, users, announcer)
        self._store = MemoryStore(cluster)
        self._rival = yunikorn_detector.Rival(cluster, self._choose_names)
        self._jobs = jobs = Jobs(cluster, translator, users, announcer)
        self._mirror = mirror = Mirror(cluster, translator, users, jobs, self._serves)
        self._binder = mirror.binder = Binder(cluster, translator.extensions, announcer, self._brake)
        self._stand_ins = StandIns(cluster, jobs, announcer)
        self._status = StatusWriter(cluster, runtime.engine, mirror, jobs, announcer, self._stand_ins)
        self._reactions = Reactions(cluster, jobs, self._binder, Evictor(cluster, announcer), announcer)
        runtime.listeners.append(self._hear)

    def task_tags(self, job: str, task: str) -> Mapping[str, str]:
        record = self._jobs.find(job, task)
        return pod_tags(record.pod.metadata.namespace, record.pod.metadata.name) if record else {}

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set. Raises MoorageError if it cannot start, or if another replica takes the lead."""
        cluster = self._cluster
        cluster.spawn(self._serve())
        stopping: asyncio.Future[Any] = asyncio.ensure_future(stop.wait())
        try:
            await asyncio.wait([cluster.failure, stopping], return_when=asyncio.FIRST_COMPLETED)
            if cluster.failure.done():
                cluster.failure.result()
            await self._hand_over()
        finally:
            stopping.cancel()
            cluster.tenure.end()
            await cluster.cancel_spawned()

    async def _serve(self) -> None:
        cluster = self._cluster
        # Lists that are read while we hold the Lease show all that an earlier leader did.
        leads = not self._election or await self._election.try_to_win()
        if leads:
            self._keep_lead()
        cluster.spawn(self._announcer.run())
        for informer in cluster.informers:
            cluster.spawn(informer.run())
        memory = await self._store.load()
        for informer in cluster.informers:
            await informer.synced.wait()
        self._configuration.start(memory.settings if memory else None)
        await self._rival.settled()
        self._choose_names()
        await self._rebuild(memory)
        cluster.spawn(self._follow())
        self.is_ready = True

        if self._election and not leads:
            log.info("standing by")
            await self._election.win()
            self._keep_lead()
            waiting = [record.pod for record in self._mirror.unbound.values()]
            memory, _ = await asyncio.gather(self._store.load(), refresh_caches(cluster, waiting))
            await self._rival.settled()
            await self._forget_holds()
            await self._rebuild(memory)
        if memory:
            self._tell(memory.engine)
        log.info("leading: %d nodes, %d pods", len(cluster.nodes.items), len(self._mirror.records))
        self._leads = True
        for work in self._runtime.run(), self._binder.run(), self._status.run(), self._stand_ins.run(), self._save():
            cluster.spawn(work)
        self._brake.release(self)

    def _keep_lead(self) -> None:
        if self._election:
            self._cluster.spawn(self._election.keep())
        else:
            self._cluster.tenure.extend(math.inf)

    async def _forget_holds(self) -> None:
        """A standby never saw holds being placed or running out, and would take their gangs for long broken."""
        async with self._mirroring:
            for job_id, job in self._jobs.by_id.items():
                if job.roles and (booked := self._runtime.engine.job(job_id)) and booked.placeholders:
                    self._jobs.start_afresh(job)

    async def _rebuild(self, memory: Memory | None) -> None:
        self._jobs.recall(memory.jobs if memory else (), memory.engine.at if memory else 0)
        self._jobs.namespaces.recall(memory.namespaces if memory else {})
        await self._users.resolve_all()
        await self._catch_up()
        gc.freeze()  # What is alive now mostly stays, and the collector need not walk it again.

    async def _follow(self) -> None:
        while True:
            await self._cluster.stirred.wait()
            self._cluster.stirred.clear()
            await self._catch_up()

    async def _catch_up(self) -> None:
        async with self._mirroring:
            if self._configuration.is_stale:
                self._configuration.reload()
                self._mirror.reconsider()
            turn_ends = time.monotonic() + TURN_SECONDS
            for _ in self._mirror.catch_up():
                if time.monotonic() > turn_ends:
                    self._brake.hold(self._mirror)
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + TURN_SECONDS
            self._brake.release(self._mirror)
            self._status.is_stale = True

    def _choose_names(self) -> None:
        names = frozenset(self._cluster.settings.scheduler_names) - (
            {yunikorn_detector.NAME} if self._rival.is_running else set()
        )
        if names != self._names:
            self._names = self._stand_ins.scheduler_names = names
            for key in self._cluster.pods.items:
                self._cluster.retranslate_pod(key)

    def _serves(self, pod: Pod) -> bool:
        return pod.spec.scheduler_name in self._names and not is_decoy(pod)

    def _tell(self, event: Event) -> Sequence[Decision]:
        return self._runtime.apply(replace(event, at=self._runtime.now()))

    def _hear(self, event: Event, decisions: Sequence[Decision]) -> None:
        self._status.is_stale = True
        for decision in decisions:
            self._reactions.react(decision)

    def _memory(self) -> Memory:
        engine = replace(self._runtime.engine.memory(), at=self._runtime.now())
        return Memory(engine, self._jobs.origins(), self._cluster.settings.raw, self._jobs.namespaces.last_good())

    async def _save(self) -> None:
        saved: object = None
        saved_at = 0.0
        while True:
            await self._cluster.tenure.held()
            deadlines = self._runtime.engine.memory().over_quota_since
            state = self._jobs.changes, self._cluster.settings, deadlines, self._jobs.namespaces.last_good()
            size = 0
            if state != saved or time.monotonic() > saved_at + SAVE_USAGE_SECONDS:
                try:
                    size = await self._store.save(self._memory())
                    saved, saved_at = state, time.monotonic()
                except ApiError as error:
                    log.log(logging.DEBUG if error.is_transient else logging.WARNING, "%s", error)
            await asyncio.sleep(SAVE_SECONDS + size / SAVED_BYTES_PER_SECOND)

    async def _hand_over(self) -> None:
        """Let binds under way end. The Lease is given up only if none of them can still land."""
        was_held, binder = self._cluster.tenure.is_held, self._binder
        self._cluster.tenure.end()
        deadline = time.monotonic() + DRAIN_SECONDS

        def is_writing() -> bool:
            return bool(binder.in_flight) or any(time.monotonic() < each.unsure_until() for each in self._extensions)

        while is_writing() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        is_quiet = not is_writing() and time.monotonic() > binder.unsure_until
        await self._cluster.cancel_spawned()
        if was_held and self._leads:
            with contextlib.suppress(ApiError):
                await self._store.save(self._memory())
        if was_held and is_quiet and self._election:
            await self._election.resign()
