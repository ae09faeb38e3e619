"""`moorage serve --kubernetes`: wires the Kubernetes driver to an engine and to the HTTP server."""

import contextlib
import logging
import os
from functools import partial
from pathlib import Path

import click

from moorage.accounting.history import History
from moorage.engine.engine import Engine
from moorage.host.api.paths import state_dir, try_lock
from moorage.kubernetes.api.access_review import review_token
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.driver import Driver
from moorage.model.errors import MoorageError
from moorage.runtime.loop import Runtime, stop_signal
from moorage.runtime.recording import Recorder
from moorage.server.app import serving
from moorage.server.http.settings import DriverInfo, Listen

HISTORY_VARIABLE = "MOORAGE_HISTORY_URL"
_MAX_LOCAL_REPLICAS = 16

Address = tuple[str, int | None]


def serve_kubernetes(
    listen: Listen,
    record: Path | None = None,
    leader_elect: bool = True,
    resize_address: Address | None = None,
    history_days: float | None = None,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("moorage").setLevel(logging.INFO)
    try:
        import uvloop  # Its TLS takes a tenth off the cost of a bind.
    except ImportError:
        raise MoorageError("Kubernetes support needs an extra: pip install 'moorage[kubernetes]'") from None
    uvloop.run(_serve(listen, record, leader_elect, resize_address, history_days))


async def _serve(
    listen: Listen, record: Path | None, leader_elect: bool, resize_address: Address | None, history_days: float | None
) -> None:
    stop = stop_signal()
    runtime = Runtime(Engine())
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client())
        if record:
            runtime.listeners.append(stack.enter_context(contextlib.closing(Recorder(record, runtime.engine))))
        cluster = Cluster(client)
        driver = Driver(cluster, client, runtime, leader_elect)
        shared_database = os.environ.get(HISTORY_VARIABLE, "").strip()
        location = shared_database or _own_history_file()
        history = await stack.enter_async_context(History(runtime, location, history_days).running())

        async def record_history() -> None:
            history.start()

        # Each replica keeps its own file, and only the leader writes to a database that they share.
        (driver.run_when_leading if shared_database else driver.run_when_ready)(record_history)
        if resize_address:
            from moorage.kubernetes.webhook.resize import ResizeWebhook

            webhook = ResizeWebhook(cluster, client, driver.resize_quota.check)
            driver.run_when_ready(webhook.rotator.run)
            driver.run_when_ready(partial(webhook.serve, resize_address[0], resize_address[1] or 0))
        info = DriverInfo(
            cluster_id=lambda: cluster.settings.cluster_id,
            kind="kubernetes",
            authorise=partial(review_token, client),
            ready=lambda: driver.is_ready,
            extra=lambda: {key: value for key, value in cluster.settings.raw.items() if not key.endswith(".yaml")},
            task_tags=driver.task_tags,
        )
        click.echo(f"Serving {await stack.enter_async_context(serving(runtime, history, listen, info))}")
        await driver.run(stop)


def _own_history_file() -> Path:
    """Replicas that run on one machine each lock a directory of their own."""
    directories = [state_dir() / f"kubernetes-{number}" for number in range(_MAX_LOCAL_REPLICAS)]
    with contextlib.suppress(OSError, MoorageError):  # The history reports a directory that it cannot write to.
        return next((each for each in directories if try_lock(each) is not None), directories[0]) / "history.sqlite"
    return directories[0] / "history.sqlite"
