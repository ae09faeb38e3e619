"""Takes over what an earlier server left, before anything is scheduled."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from moorage.host.controller.driver import Driver
from moorage.host.controller.live_job import LiveJob
from moorage.host.controller.store import Store
from moorage.host.controller.unknown_runs import UnknownRuns
from moorage.host.machine.gpus import Gpus
from moorage.host.machine.runs import Runs
from moorage.model.events import Restore
from moorage.runtime.loop import Runtime

REATTACH_SECONDS = 10


def recover(runtime: Runtime, store: Store, runs: Runs, driver: Driver, unknown: UnknownRuns, gpus: Gpus) -> None:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    rebooted = store.metadata("boot", str) != boot
    store.stage_metadata("boot", boot)
    found = [driver.track(_load(LiveJob(stored, store.tasks(stored.job.id)), gpus)) for stored in store.unfinished()]
    for live in found:
        if live.running:
            store.stage(live.stored, *live.running.values())
    running = [(live, task) for live in found for task in live.running.values()]
    unknown.adopt(runs.names() - {live.run_name(task) for live, task in running} - driver.on_end.due.keys())
    driver.on_end.recover()
    for live in sorted(found, key=lambda live: live.stored.queued or live.job.submitted):
        # The server may have died between storing a cancellation or a requeue and carrying it out.
        if live.is_done() or (live.is_leaving() and not live.running):
            driver.changed(live)
        else:
            driver.queue(live)
    if memory := store.metadata("memory", Restore):
        runtime.apply(_not_after(memory, runtime.now()))
    for live, task in running:
        driver.dispatcher.adopt(live, task, rebooted=rebooted)
    driver.dispatcher.save()
    _cancel_abandoned_later([live for live in found if live.job.attached], runs, driver)


def _load(live: LiveJob, gpus: Gpus) -> LiveJob:
    """Fills in what the first format did not store, and counts again in case a task's row was damaged."""
    live.recount()
    for task in live.running.values():
        if task.started is None:
            task.started = live.job.last_started = task.since
            task.gpus = gpus.numbers_of(task.devices)
            live.job.gpus = tuple(sorted({*live.job.gpus, *task.gpus}))
    return live


def _not_after(memory: Restore, now: float) -> Restore:
    """It may have been stored while the clock was ahead, and would then take the engine's time with it."""
    ahead = max(0, memory.at - now)
    since = {queue: max(0, at - ahead) for queue, at in memory.over_quota_since.items()}
    return replace(memory, at=memory.at - ahead, over_quota_since=since)


def _cancel_abandoned_later(attached: list[LiveJob], runs: Runs, driver: Driver) -> None:
    """A `moorage run` that does not come back after a restart leaves a job with nowhere to write."""

    def cancel_abandoned() -> None:
        absent = [live for live in attached if not (live.streams or live.job.ended)]
        for live in absent:
            if live.waiting() or not all(runs.is_followed(live.run_name(task)) for task in live.running.values()):
                driver.cancel(live, "its `moorage run` went away")
        _cancel_abandoned_later(absent, runs, driver)

    if attached:
        asyncio.get_running_loop().call_later(REATTACH_SECONDS, cancel_abandoned)
