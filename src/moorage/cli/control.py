"""`moorage logs`, `moorage wait` and `moorage cancel`."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

import click
from click.shell_completion import CompletionItem

from moorage.cli.output import plain
from moorage.host.api.jobs import LOG_LOSS, Job
from moorage.host.client.client import Client
from moorage.model.errors import MoorageError

_COMPLETIONS = 50


class _JobId(click.ParamType[int]):
    name = "job"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (str(value).isascii() and str(value).isdigit() and len(str(value)) < 19):
            self.fail(f"{value!r} is not a job id; `moorage jobs` lists them", param, ctx)
        return int(str(value))

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        with suppress(MoorageError):
            jobs = Client(start_server=False).jobs(limit=_COMPLETIONS).jobs
            return [CompletionItem(str(j.id), help=plain(j.name)) for j in jobs if str(j.id).startswith(incomplete)]
        return []


JOB = _JobId()


def print_notice(text: str) -> None:
    click.echo(f"moorage: {plain(text)}", err=True)


def _local_client() -> Client:
    """An id that was read from another server's list would name some other job here."""
    if os.environ.get("MOORAGE_SERVER"):
        raise MoorageError("$MOORAGE_SERVER is set, and this command acts only on this machine's jobs; unset it first")
    return Client()


def exit_like(job: Job, status: int | None = None) -> NoReturn:
    """A program that merely failed has printed its own error; any other end is explained."""
    if job.reason:
        print_notice(f"job {job.id} {job.state}: {job.reason}")
    sys.exit(status or job.exit_status)


@click.command()
@click.argument("job", type=JOB)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job has ended.")
@click.option("--task", type=click.IntRange(0, 2**31), metavar="INDEX", help="Only this task, and not each in turn.")
def logs(job: int, follow: bool, task: int | None) -> None:
    """Print what JOB has written to its standard output and error, in all its starts."""
    client, output = _local_client(), sys.stdout.buffer
    for chunk in client.logs(job, task=task, follow=follow):
        output.write(chunk)
        output.flush()
    for shown in client.job(job).tasks:
        if task in (None, shown.index) and LOG_LOSS in (shown.reason or ""):
            print_notice(f"task {shown.index}: {shown.reason}")


@click.command()
@click.argument("jobs", type=JOB, nargs=-1, required=True)
def wait(jobs: tuple[int, ...]) -> None:
    """Wait until JOBS have ended, and exit with the status of the first that did not complete."""
    ended = list(map(_local_client().wait, jobs))
    exit_like(next((job for job in ended if job.exit_status), ended[0]))


@click.command()
@click.argument("jobs", type=JOB, nargs=-1, required=True)
def cancel(jobs: tuple[int, ...]) -> None:
    """Cancel JOBS. What is running gets SIGTERM, and SIGKILL if it outlasts the server's grace."""
    client, refusals = _local_client(), []
    for job in jobs:
        try:
            if (after := client.cancel(job)).ended and after.state != "cancelled":
                print_notice(f"job {job} had already ended as {after.state}")
        except MoorageError as error:
            refusals.append(str(error))
    if refusals:
        raise MoorageError("\n".join(refusals))
