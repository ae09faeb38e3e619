"""Starts and stops the parts of a host's server. Running jobs are not affected by either."""

import asyncio
import logging
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from moorage.accounting.history import History
from moorage.engine.engine import Engine
from moorage.host.api.paths import STATE_VARIABLE, SYSTEM_DIR, try_lock
from moorage.host.api.protocol import ServerInfo, Shutdown
from moorage.host.api.settings import Settings
from moorage.host.client.connection import START_SECONDS, Connection, NoServer
from moorage.host.controller import housekeeping
from moorage.host.controller.config_watch import ConfigWatcher
from moorage.host.controller.drains import Drains
from moorage.host.controller.driver import Driver
from moorage.host.controller.handlers import RequestHandlers
from moorage.host.controller.history_import import ended_since
from moorage.host.controller.identities import Identities
from moorage.host.controller.parts import Parts
from moorage.host.controller.recovery import recover
from moorage.host.controller.schema import StoreError
from moorage.host.controller.socket_server import SocketServer
from moorage.host.controller.store import Store
from moorage.host.controller.unknown_runs import UnknownRuns
from moorage.host.machine.node_monitor import NodeMonitor
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.cgroups import claim_subtree, describe_confinement, own_cgroup
from moorage.model.errors import MoorageError
from moorage.runtime.loop import Runtime, stop_signal
from moorage.runtime.recording import Recorder

IDLE_SECONDS = 60
OPEN_FILES = 65_536

Web = Callable[[Runtime, History], AbstractAsyncContextManager[str]]
"""Serves HTTP while it is entered, and gives its address."""

log = logging.getLogger(__name__)


def take_lock(state: Path) -> int:
    """Become the state's only server. A private one exits; any other refuses."""
    deadline = time.monotonic() + START_SECONDS
    while (lock := try_lock(state)) is None:
        if time.monotonic() > deadline:
            raise MoorageError(f"{state}: another server already uses this state, and does not answer")
        try:
            with suppress(NoServer, ConnectionError), Connection(state, start_server=False) as connection:
                connection.send(Shutdown())
                connection.receive(ServerInfo)
        except MoorageError as error:
            raise MoorageError(f"{state}: {error}") from None
        time.sleep(0.02)
    return lock


async def serve(
    state: Path,
    settings: Settings | None,
    ready: Callable[[ServerInfo], None],
    *,
    web: Web | None = None,
    record: Path | None = None,
    history_days: float | None = None,
    idle_seconds: float = IDLE_SECONDS,
) -> None:
    """Schedule until SIGTERM or SIGINT. The caller holds the state's lock.

    Without `settings` the server is private: it takes those of the last `moorage serve`, serves its own user alone,
    and leaves once it has been idle for a while.
    """
    private, stop = settings is None, stop_signal()
    async with AsyncExitStack() as stack:
        shared = not private and os.geteuid() == 0
        listener = stack.enter_context(closing(SocketServer(state, shared=shared)))
        listeners = [listener]
        if shared and not os.environ.get(STATE_VARIABLE):
            listeners.append(stack.enter_context(_system_socket()))
        store = stack.enter_context(_open_store(state))
        settings = settings or (store.metadata("settings", Settings) or Settings()).without_missing_files()
        config_watcher = ConfigWatcher(settings.config)
        runtime = Runtime(Engine(config_watcher.load()))
        if record:
            runtime.listeners.append(stack.enter_context(closing(Recorder(record, runtime.engine))))
        history = await stack.enter_async_context(History(runtime, state / "history.sqlite", history_days).running())
        url = await stack.enter_async_context(web(runtime, history)) if web else None

        subtree = claim_subtree(own_cgroup())
        runs = stack.enter_context(closing(Runs(state, subtree)))
        _allow_many_files()
        machine = NodeMonitor(
            settings.topology, runtime, lambda: driver.dispatcher.process_gpus(), lambda: drains.drained_gpus()
        )
        store.stage_metadata("settings", settings)
        driver: Driver = Driver(runtime, machine, state, store, runs, settings)
        stack.callback(driver.dispatcher.close)
        drains: Drains = Drains(runtime, store, machine)
        unknown_runs = UnknownRuns(runtime, runs, machine)
        machine.report_node()
        drains.recover()
        history.start(partial(ended_since, store, machine, runtime.engine.policy.main_partition.name))
        recover(runtime, store, runs, driver, unknown_runs, machine.gpus)
        await machine.refresh()
        confinement = describe_confinement(subtree)

        def server_info() -> ServerInfo:
            errors = filter(None, (config_watcher.error, driver.dispatcher.error))
            remarks = [*errors, *unknown_runs.remarks.values(), *drains.remarks(), *machine.remarks()]
            cap, drained = settings.grace_cap(), drains.is_machine_drained()
            return ServerInfo(os.getpid(), url, confinement, remarks, machine.name, cap, drained)

        runtime.warnings.append(lambda: server_info().remarks)
        parts = Parts(settings, runtime, history, store, runs, machine, driver, drains, Identities(runtime.engine))
        runtime.measured = parts.measured
        handlers = RequestHandlers(parts, server_info, stop.set if private else None)
        loops = [
            runtime.run(),
            *(each.serve(handlers.answer) for each in listeners),
            config_watcher.watch(runtime),
            machine.watch(driver.is_busy),
            housekeeping.save_engine_state(runtime, store, driver),
            housekeeping.expire_old_jobs(runtime, store, driver, settings.keep_days * 86_400),
        ]
        if private:
            loops.append(_stop_when_idle(state, listener, driver, idle_seconds, stop))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in loops]
            ready(server_info())
            await stop.wait()
            for task in tasks:
                task.cancel()


async def _stop_when_idle(
    state: Path, listener: SocketServer, driver: Driver, seconds: float, stop: asyncio.Event
) -> None:
    calls, since = listener.calls, time.monotonic()
    while time.monotonic() - since < seconds and (state / "lock").exists():
        await asyncio.sleep(seconds / 20)
        if driver.is_busy() or listener.connections.total() or calls != listener.calls:
            calls, since = listener.calls, time.monotonic()
    stop.set()


def _allow_many_files() -> None:
    """Each running task and each waiting client costs the server a descriptor or a few."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


@contextmanager
def _open_store(state: Path) -> Iterator[Store]:
    with closing(Store(state)) as store:
        yield store
        try:
            store.commit()
        except StoreError as error:
            log.warning("The last changes were not stored, and the next server will find them again: %s", error)


@contextmanager
def _system_socket() -> Iterator[SocketServer]:
    """Under systemd the directory is not ours to remove: it stays during a restart, and tells clients to wait."""
    ours = "RUNTIME_DIRECTORY" not in os.environ
    lock = take_lock(SYSTEM_DIR)
    SYSTEM_DIR.chmod(0o755)
    try:
        with closing(SocketServer(SYSTEM_DIR, shared=True)) as listener:
            yield listener
    finally:
        if ours:
            (SYSTEM_DIR / "lock").unlink()
            SYSTEM_DIR.rmdir()
        os.close(lock)
