"""The server's periodic work."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from moorage.host.controller.driver import Driver
from moorage.host.controller.schema import StoreError
from moorage.host.controller.store import Store
from moorage.model.decisions import Decision
from moorage.model.events import Event, Slice
from moorage.runtime.loop import SLICE_BUDGET, Runtime

EXPIRY_BATCH = 200
LONGEST_EXPIRY_PAUSE_SECONDS = 3600
MEMORY_PAUSE_SECONDS = 0.2
MEMORY_REFRESH_SECONDS = 60

log = logging.getLogger(__name__)


async def expire_old_jobs(runtime: Runtime, store: Store, driver: Driver, keep_seconds: float) -> None:
    while True:
        try:
            while jobs := store.ended_before(runtime.now() - keep_seconds, EXPIRY_BATCH):
                # Logs first: on a full disk that frees space for the database.
                for job in jobs:
                    for index in store.tasks_with_logs(job):
                        driver.dispatcher.log_path(job, index).unlink(missing_ok=True)
                    await asyncio.sleep(0)
                store.remove(jobs)
        except (StoreError, OSError) as error:
            log.warning("Old jobs could not be removed: %s", error)
        await asyncio.sleep(min(max(keep_seconds / 10, 1), LONGEST_EXPIRY_PAUSE_SECONDS))


async def save_engine_state(runtime: Runtime, store: Store, driver: Driver) -> None:
    """Keep decayed usage and preemption deadlines on disk: soon after each change, and while jobs add to them."""
    changed = asyncio.Event()

    def on_decisions(event: Event, decisions: Sequence[Decision]) -> None:
        changed.set()

    runtime.listeners.append(on_decisions)
    try:
        while True:
            store.stage_metadata("memory", runtime.engine.memory())
            driver.dispatcher.save_soon()
            changed.clear()
            await asyncio.sleep(MEMORY_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(MEMORY_REFRESH_SECONDS if driver.live_jobs else None):
                    await changed.wait()
            if not changed.is_set():
                # The engine knows of no time beyond its last event.
                runtime.apply(Slice(at=runtime.now(), budget=SLICE_BUDGET))
    finally:
        store.stage_metadata("memory", runtime.engine.memory())
