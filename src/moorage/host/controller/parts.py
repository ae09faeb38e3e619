"""The parts of a server that its request handlers use, and the checks that those share."""

from dataclasses import dataclass

from moorage.accounting.history import History
from moorage.host.api.jobs import Owner
from moorage.host.api.settings import Settings
from moorage.host.controller.drains import Drains
from moorage.host.controller.driver import Driver
from moorage.host.controller.identities import Identities, may_administer
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.socket_server import Caller
from moorage.host.controller.store import Store, StoredJob
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.host.machine.runs import Runs
from moorage.model.errors import MoorageError
from moorage.runtime.loop import Runtime


@dataclass(frozen=True)
class Parts:
    settings: Settings
    runtime: Runtime
    history: History
    store: Store
    runs: Runs
    machine: NodeMonitor
    driver: Driver
    drains: Drains
    identities: Identities

    def stored_job(self, job: int, *tasks: int | None) -> StoredJob:
        """Raises MoorageError unless the job exists and has these tasks."""
        live = self.driver.live_jobs.get(job)
        stored = live.stored if live else self.store.stored_job(job)
        if stored is None:
            raise MoorageError(f"there is no job {job}" + (" any more" if 0 < job < self.driver.next_id() else ""))
        for index in tasks:
            if index is not None and not stored.job.request.has_task(index):
                raise MoorageError(f"job {job} has no task {index}; its last is {max(stored.job.request.indices())}")
        return stored

    def measured(self, job: str) -> tuple[int, float]:
        stored = self.store.stored_job(int(job))
        return (stored.job.peak_memory, stored.job.cpu_seconds) if stored else (0, 0)

    def jobs_of(self, uid: int) -> list[LiveJob]:
        return [live for live in self.driver.live_jobs.values() if live.stored.owner.uid == uid]

    async def authorize(self, caller: Caller, job: int, act: str) -> Owner:
        """The caller, who may control the job. The job may have changed, or ended, by the time this returns."""
        stored = self.stored_job(job)
        if who := await self.identities.controller(caller.uid, caller.gid, stored):
            return who
        allowed = f"{stored.job.user} and the administrators of {stored.job.queue}"
        raise MoorageError(f"job {job} is not yours; only {allowed} may {act}")

    def check_priority(self, who: Owner, priority: int, queue: str) -> None:
        if priority > 0 and not may_administer(self.runtime.engine, who, queue):
            raise MoorageError(f"only an administrator of {queue} may ask for a priority above 0")
