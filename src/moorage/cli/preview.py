"""`moorage config preview`, and the text of a dry run."""

from collections.abc import Sequence
from pathlib import Path

import click

from moorage.cli.listen import server_option
from moorage.cli.output import json_option, print_json, print_table
from moorage.model.text.durations import describe_duration
from moorage.model.text.escaping import plain
from moorage.model.text.sentences import describe_wait
from moorage.model.text.wording import abbreviate
from moorage.model.views import ConfigPreview, DryRun, Start

_NAMES_SHOWN = 4


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--hours",
    type=click.FloatRange(0, 24 * 365),
    default=24,
    show_default=True,
    help="How far to look ahead.",
)
@json_option
@server_option
def preview(file: Path, hours: float, as_json: bool, server: str | None) -> None:
    """Show what a new queues.yaml would start and evict, without loading it.

    A copy of the running scheduler looks ahead under both configurations. It assumes that nothing new is submitted,
    and that tasks run until their time limits.
    """
    from moorage.config.load import load_file
    from moorage.host.client.client import Client
    from moorage.server.api.client import Remote

    text = load_file(file)[0].text
    result = (Remote(server) if server else Client(start_server=False)).preview(text, hours * 3600)
    if as_json:
        print_json(result)
    else:
        _print_preview(result)


def _print_preview(result: ConfigPreview) -> None:
    for title, starts in ("Would start", result.starts), ("Would start later than planned, or never", result.delays):
        if starts:
            click.echo(f"{title}:")
            print_table(
                ["WHEN", "JOB", "QUEUE", ">TASKS", "NODES"],
                ([_when(s.at - result.at), s.job, s.queue, s.tasks, _few(s.nodes)] for s in starts),
            )
            click.echo()
    if result.evictions:
        click.echo("Would be evicted:")
        print_table(
            ["WHEN", "JOB", "TASK", "NODE", "CAUSE", "FOR"],
            (
                [_when(e.at - result.at), e.job, e.task, e.node, e.cause, e.for_job or e.queue or ""]
                for e in result.evictions
            ),
        )
        click.echo()
    if result.added_queues:
        click.echo(plain(f"Would add {_few(result.added_queues)}."))
    if result.removed_queues:
        click.echo(plain(f"Would close {_few(result.removed_queues)} to new jobs."))
    if result.omitted:
        click.echo(f"{result.omitted:,} later entries are left out.")
    if not (result.starts or result.delays or result.evictions):
        click.echo("No job would start at another time, and none would be evicted.")
    click.echo(f"Looked {describe_duration(result.until - result.at)} ahead. Nothing was changed.")


def describe_dry_run(dry_run: DryRun) -> list[str]:
    """Lines that are safe to print."""
    explanation = dry_run.explanation
    if explanation and explanation.state == "rejected":
        return [plain(f"Would be rejected: {explanation.message}")]
    if dry_run.start:
        lines = [f"Would start {_when(dry_run.start.at - dry_run.at)} {_where(dry_run.start)}."]
    else:
        lines = ["Would wait; no known time limit says for how long."]
    if explanation:
        lines += [describe_wait(wait) for wait in explanation.waits]
    if dry_run.evictions:
        lines.append(f"It would evict {_few(tuple(dict.fromkeys(victim.job for victim in dry_run.evictions)))}.")
    return [plain(line) for line in lines]


def _where(start: Start) -> str:
    return f"in {start.queue} on {_few(start.nodes)}" + (f" with {', '.join(start.devices)}" if start.devices else "")


def _few(names: Sequence[str]) -> str:
    return abbreviate(names, _NAMES_SHOWN)


def _when(delay: float) -> str:
    return f"in {describe_duration(delay)}" if delay >= 0.5 else "now"
