"""`moorage snapshot`."""

import asyncio
from typing import BinaryIO

import click

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.credentials import CredentialSource
from moorage.kubernetes.snapshot import Snapshot
from moorage.model.codec import encoder
from moorage.model.text.escaping import plain

MAX_NAMED = 10


@click.command()
@click.argument("output", type=click.File("wb", lazy=True), default="-")
@click.option("--kubeconfig", metavar="FILE", help="Read credentials here.  [default: $KUBECONFIG, ~/.kube/config]")
@click.option("--context", metavar="NAME", help="Use this context of the kubeconfig instead of the current one.")
@click.option(
    "--namespace", metavar="NAME", help="Where YuniKorn's ConfigMaps are.  [default: the only one that has them]"
)
def snapshot(output: BinaryIO, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
    """Write a Kubernetes cluster as a workload for `moorage simulate`, to OUTPUT or to standard output.

    It only reads, and takes the pods of every scheduler.
    """
    taken = Snapshot()

    async def take() -> None:
        async with Client(CredentialSource(kubeconfig, context)) as client:
            await taken.take(client, namespace)

    asyncio.run(take())
    output.write(encoder.encode_lines(taken.events))
    if not namespace:
        found = f"The configuration is that of namespace {taken.namespace}."
        click.echo(found if taken.namespace else "The cluster has no configuration; simulate with --config.", err=True)
    for key, reason in list(taken.left_out.items())[:MAX_NAMED]:
        click.echo(plain(f"Left out {key}: {reason}"), err=True)
    if len(taken.left_out) > MAX_NAMED:
        click.echo(f"Left out {len(taken.left_out) - MAX_NAMED:,} more waiting pods.", err=True)
