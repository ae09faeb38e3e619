"""What the commands about jobs share: their client, the way they name jobs and tasks, and their notices."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from moorage.client import CONTEXT_VARIABLE, Client
from moorage.host.api.jobs import Job
from moorage.model.errors import MoorageError
from moorage.model.text.escaping import plain

_COMPLETIONS = 50


context_option = click.option(
    "--context",
    envvar=CONTEXT_VARIABLE,
    metavar="NAME",
    expose_value=False,
    callback=lambda command, _, name: command.meta.update({CONTEXT_VARIABLE: name}),
    help=f"Act on the Kubernetes cluster of this kubeconfig context (${CONTEXT_VARIABLE}).",
)


def client() -> Client:
    """With another server named, a job would run on the wrong machine, and an id would name some other job."""
    if os.environ.get("MOORAGE_SERVER") and not _context():
        raise MoorageError("$MOORAGE_SERVER is set, and this command acts only on this machine's jobs; unset it first")
    return Client(context=_context())


def unless_context(server: str | None) -> str | None:
    """A context goes before $MOORAGE_SERVER, though not --server, so that a job has one id in all commands."""
    is_typed = click.get_current_context().get_parameter_source("server") is ParameterSource.COMMANDLINE
    return server if is_typed or not _context() else None


def _context() -> str | None:
    return click.get_current_context().meta.get(CONTEXT_VARIABLE) or os.environ.get(CONTEXT_VARIABLE)


class Target(NamedTuple):
    """A job, or one of its tasks."""

    job: int
    task: int | None


class _TargetType(click.ParamType[Target]):
    name = "job"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> Target:
        if not (match := re.fullmatch(r"([0-9]{1,18})(?:[-_]([0-9]{1,9}))?", str(value))):
            self.fail(f"{value!r} is not a job id; `moorage jobs` lists them", param, ctx)
        return Target(int(match[1]), None if match[2] is None else int(match[2]))

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        with suppress(MoorageError):
            jobs = Client(start_server=False).jobs(limit=_COMPLETIONS).jobs
            return [CompletionItem(str(j.id), help=plain(j.name)) for j in jobs if str(j.id).startswith(incomplete)]
        return []


TARGET = _TargetType()


def whole_job(target: Target) -> int:
    if target.task is not None:
        raise MoorageError(f"this works only for a whole job; write {target.job}, without the task")
    return target.job


def tasks_by_job(targets: Iterable[Target]) -> dict[int, list[int]]:
    """No tasks means the whole job."""
    named: dict[int, list[int | None]] = {}
    for job, task in targets:
        named.setdefault(job, []).append(task)
    return {job: [] if None in tasks else [t for t in tasks if t is not None] for job, tasks in named.items()}


def print_notice(text: str) -> None:
    click.echo(f"moorage: {plain(text)}", err=True)


def exit_like(job: Job, status: int | None = None) -> NoReturn:
    """A program that merely failed has printed its own error; any other end is explained."""
    if job.reason:
        print_notice(f"job {job.id} {job.state}: {job.reason}")
    sys.exit(status or job.exit_status)
