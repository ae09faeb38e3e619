"""`moorage webhook`."""

import asyncio
import logging

import click

from moorage.model.errors import MoorageError


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=9089, show_default=True, type=click.IntRange(0, 65535))
def webhook(host: str, port: int) -> None:
    """Serve the Kubernetes admission webhook of the install in $NAMESPACE.

    The Helm chart registers it, and runs it as a Deployment of its own.
    """
    try:
        from moorage.kubernetes.webhook.server import serve
    except ModuleNotFoundError as error:
        raise MoorageError(f"{error.name} is not installed; install `moorage[kubernetes]`") from None

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(serve(host, port))
