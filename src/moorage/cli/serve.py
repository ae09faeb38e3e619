"""`moorage serve`."""

import functools
from pathlib import Path

import click
from click.core import ParameterSource

from moorage.cli.listen import host_and_port, listen_options
from moorage.host.api.protocol import ServerInfo
from moorage.host.api.settings import GRACE_SECONDS, KEEP_DAYS, LOG_LIMIT_BYTES, MAX_GRACE_SECONDS, Settings
from moorage.host.client.options import read_bytes
from moorage.model.history import KEEP_DAYS as HISTORY_DAYS
from moorage.model.quantity import MEMORY, UNIT, round_quantity
from moorage.model.text.escaping import plain
from moorage.server.http.settings import Listen

_FILE = click.Path(exists=True, dir_okay=False)
_HOST_ONLY = ("config", "topology", "grace", "max_grace", "keep_days", "log_limit")


def _log_limit(text: str) -> int:
    if size := read_bytes(text):
        return size
    raise ValueError("give a size above 0, such as 10Gi")


@click.command()
@click.option("--config", type=_FILE, help="A queues.yaml, reloaded when it changes.  [default: users take fair turns]")
@click.option(
    "--topology", type=_FILE, help="Take the CPUs and GPUs from this hwloc XML file, and not from the machine."
)
@click.option(
    "--grace",
    type=click.FloatRange(0, 86_400),
    default=GRACE_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="From SIGTERM to SIGKILL when a job is stopped.",
)
@click.option(
    "--max-grace",
    type=click.FloatRange(0, 86_400),
    default=MAX_GRACE_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="The longest that a job's own --grace and --signal may delay its stop.",
)
@click.option(
    "--keep-days",
    type=click.FloatRange(0, 36_500, min_open=True),
    default=KEEP_DAYS,
    show_default=True,
    metavar="DAYS",
    help="Remove a job and its logs this long after its end.",
)
@click.option(
    "--history-days",
    type=click.FloatRange(1, 36_500),
    metavar="DAYS",
    help=f"Keep ended jobs in the history this long. It is remembered.  [default: {HISTORY_DAYS}]",
)
@click.option(
    "--log-limit",
    type=_log_limit,
    default=round_quantity(LOG_LIMIT_BYTES * UNIT, MEMORY),
    show_default=True,
    metavar="SIZE",
    help="Of a task's output beyond this, keep only the end.",
)
@click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the scheduler's events, without commands or environments, for `moorage simulate` to replay.",
)
@listen_options
@click.option("--kubernetes", is_flag=True, help="Schedule a Kubernetes cluster, and not this machine.")
@click.option("--leader-elect/--no-leader-elect", default=True, help="On Kubernetes, take turns with other replicas.")
@click.option(
    "--resize-webhook",
    metavar="HOST:PORT",
    help="On Kubernetes, answer here when the API server asks whether quotas allow a pod's resize.",
)
@click.pass_context
def serve(
    context: click.Context,
    config: str | None,
    topology: str | None,
    grace: float,
    max_grace: float,
    keep_days: float,
    history_days: float | None,
    log_limit: int,
    record: Path | None,
    listen: Listen,
    kubernetes: bool,
    leader_elect: bool,
    resize_webhook: str | None,
) -> None:
    """Schedule this machine until SIGTERM or Ctrl-C. Running jobs carry on, and the next server finds them.

    Run by root it serves every user, and runs each job as its submitter. State is kept in $MOORAGE_STATE_DIR, or else
    in ~/.local/state/moorage.
    """
    for name in _HOST_ONLY if kubernetes else ("leader_elect", "resize_webhook"):
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(
                f"--{name.replace('_', '-')} {'cannot go with' if kubernetes else 'needs'} --kubernetes."
            )
    if kubernetes:
        from moorage.cli.serve_kubernetes import serve_kubernetes

        resize_address = host_and_port(resize_webhook, "--resize-webhook") if resize_webhook else None
        serve_kubernetes(listen, record, leader_elect, resize_address, history_days)
    else:
        # Links are left as they are, so that pointing one at another file counts as an edit.
        config, topology = (file and str(Path(file).absolute()) for file in (config, topology))
        _serve_host(Settings(config, topology, grace, keep_days, log_limit, max_grace), listen, record, history_days)


def _serve_host(settings: Settings, listen: Listen, record: Path | None, history_days: float | None) -> None:
    import asyncio
    import logging

    from moorage.host.api.paths import state_dir
    from moorage.host.controller import main
    from moorage.server.app import serving

    def ready(server_info: ServerInfo) -> None:
        click.echo(f"Serving {server_info.url}")
        click.echo(plain(f"State is in {state}. {server_info.confinement}."))

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("moorage").setLevel(logging.INFO)
    state = state_dir()
    main.take_lock(state)
    web = functools.partial(serving, listen=listen)
    asyncio.run(main.serve(state, settings, ready, web=web, record=record, history_days=history_days))
