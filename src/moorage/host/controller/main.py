"""Puts the parts of a host's server together, and takes them apart again. Running jobs notice neither."""

import asyncio
import logging
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path

from moorage.engine.engine import Engine
from moorage.host.api.paths import STATE_VARIABLE, SYSTEM_FOLDER, try_lock
from moorage.host.api.protocol import About, StepDown
from moorage.host.api.settings import Settings
from moorage.host.client.confinement import describe_subtree
from moorage.host.client.connection import START_SECONDS, Connection, NoServer
from moorage.host.controller import housekeeping
from moorage.host.controller.config_watch import Configuration
from moorage.host.controller.driver import Driver
from moorage.host.controller.handlers import Desk
from moorage.host.controller.socket_server import Listener
from moorage.host.controller.store import Store, StoreError
from moorage.host.machine.node_monitor import Machine
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.cgroups import claim_subtree, own_cgroup
from moorage.model.errors import MoorageError
from moorage.runtime.loop import Runtime, stop_signal
from moorage.runtime.recording import Recorder

IDLE_SECONDS = 60
OPEN_FILES = 65_536

Web = Callable[[Runtime], AbstractAsyncContextManager[str]]
"""Serves HTTP while it is entered, and gives its address."""

log = logging.getLogger(__name__)


def take_lock(state: Path) -> int:
    """Become the state's only server. A private one makes way; any other refuses."""
    deadline = time.monotonic() + START_SECONDS
    while (lock := try_lock(state)) is None:
        if time.monotonic() > deadline:
            raise MoorageError(f"{state}: another server already uses this state, and does not answer")
        try:
            with suppress(NoServer, ConnectionError), Connection(state, start_server=False) as connection:
                connection.send(StepDown())
                connection.receive(About)
        except MoorageError as error:
            raise MoorageError(f"{state}: {error}") from None
        time.sleep(0.02)
    return lock


async def serve(
    state: Path,
    settings: Settings | None,
    ready: Callable[[About], None],
    *,
    web: Web | None = None,
    record: Path | None = None,
    idle_seconds: float = IDLE_SECONDS,
) -> None:
    """Schedule until SIGTERM or SIGINT. The caller holds the state's lock.

    Without `settings` the server is private: it takes those of the last `moorage serve`, serves its own user alone,
    and leaves once it has been idle for a while.
    """
    private, stop = settings is None, stop_signal()
    _allow_many_files()
    async with AsyncExitStack() as stack:
        shared = not private and os.geteuid() == 0
        listener = stack.enter_context(closing(Listener(state, shared=shared)))
        listeners = [listener]
        if shared and not os.environ.get(STATE_VARIABLE):
            listeners.append(stack.enter_context(_system_listener()))
        store = stack.enter_context(_open_store(state))
        settings = settings or (store.fact("settings", Settings) or Settings()).without_missing_files()
        configuration = Configuration(settings.config)
        runtime = Runtime(Engine(configuration.load()))
        if record:
            runtime.listeners.append(stack.enter_context(closing(Recorder(record, runtime.engine))))
        url = await stack.enter_async_context(web(runtime)) if web else None

        subtree = claim_subtree(own_cgroup())
        runs = stack.enter_context(closing(Runs(state, subtree)))
        machine = Machine(settings.topology, runtime, lambda: driver.launcher.process_gpus())
        store.note_fact("settings", settings)
        driver: Driver = Driver(runtime, machine.name, state, store, runs, settings)
        stack.callback(driver.launcher.close)
        machine.announce()
        driver.recover()
        await machine.look()
        confinement = describe_subtree(subtree)

        def about() -> About:
            complaints = filter(None, (configuration.complaint, driver.launcher.complaint))
            return About(os.getpid(), url, confinement, [*complaints, *machine.remarks()])

        desk = Desk(runtime, machine, store, driver, about, stop.set if private else None)
        duties = [
            runtime.run(),
            *(each.serve(desk.answer) for each in listeners),
            configuration.watch(runtime),
            machine.watch(lambda: bool(driver.active)),
            housekeeping.store_memory(runtime, store, driver),
            housekeeping.expire_old_jobs(store, driver, settings.keep_days * 86_400),
        ]
        if private:
            duties.append(_stop_when_idle(state, listener, driver, idle_seconds, stop))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(duty) for duty in duties]
            ready(about())
            await stop.wait()
            for task in tasks:
                task.cancel()


async def _stop_when_idle(state: Path, listener: Listener, driver: Driver, seconds: float, stop: asyncio.Event) -> None:
    calls, since = listener.calls, time.monotonic()
    while time.monotonic() - since < seconds and (state / "lock").exists():
        await asyncio.sleep(seconds / 20)
        if driver.active or listener.connections.total() or calls != listener.calls:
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
def _system_listener() -> Iterator[Listener]:
    """Under systemd the folder is not ours to remove: it stays during a restart, and tells clients to wait."""
    ours = "RUNTIME_DIRECTORY" not in os.environ
    lock = take_lock(SYSTEM_FOLDER)
    SYSTEM_FOLDER.chmod(0o755)
    try:
        with closing(Listener(SYSTEM_FOLDER, shared=True)) as listener:
            yield listener
    finally:
        if ours:
            (SYSTEM_FOLDER / "lock").unlink()
            SYSTEM_FOLDER.rmdir()
        os.close(lock)
