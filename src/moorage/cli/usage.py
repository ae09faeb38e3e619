"""`moorage usage`."""

import os
import time
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, get_args

import click
from msgspec.structs import replace

from moorage.cli.clients import print_notice
from moorage.cli.listen import server_option
from moorage.cli.output import json_option, print_json, print_table
from moorage.host.client.history import LocalHistory
from moorage.host.client.options import queue_path
from moorage.model.errors import MoorageError
from moorage.model.history import MAX_USAGE_ROWS, Grouping, TraceQuery, Usage, UsageQuery, UsageReport
from moorage.model.text.durations import describe_duration
from moorage.model.text.periods import format_moment, read_period
from moorage.model.text.usage import KEYS, format_hours, usage_csv, usage_notes

if TYPE_CHECKING:
    from moorage.server.api.client import Remote

ROWS = 50
_HEADINGS = (">GPU HOURS", ">CPU HOURS", ">GIB HOURS", ">STARTS", ">MEAN WAIT", ">EVICTIONS")


@click.command()
@click.option(
    "--by", type=click.Choice(get_args(Grouping)), default="user", show_default=True, help="One row for each."
)
@click.option("--period", help="Such as 2026-10, 2026-10-03, 7d, today, last-month or all.  [default: 30d]")
@click.option("--since", metavar="TIME", help="A date, a time such as 2026-10-03T14:00, or a time ago such as 12h.")
@click.option("--until", metavar="TIME", help="Like --since. A day or a month is included.")
@click.option("--user", help="Only this user's jobs.")
@click.option("--queue", help="Only jobs in this queue or below it.")
@click.option("--limit", type=click.IntRange(1, 2**31), help=f"[default: {ROWS} rows, or all with --json or --csv]")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option(
    "--trace",
    type=click.File("w", "utf-8"),
    metavar="OUT.jsonl",
    help="In place of a report, write the jobs submitted in the period as a workload for `moorage simulate`.",
)
@click.option("--no-nodes", is_flag=True, help="Leave the present nodes out of the trace, to replay it on others.")
@server_option
def usage(
    by: Grouping,
    period: str | None,
    since: str | None,
    until: str | None,
    user: str | None,
    queue: str | None,
    limit: int | None,
    as_json: bool,
    as_csv: bool,
    trace: IO[str] | None,
    no_nodes: bool,
    server: str | None,
) -> None:
    """Show who was allocated how many GPU-hours, CPU-hours and GiB-hours, with waits and what preemption cost."""
    if as_json + as_csv + bool(trace) > 1:
        raise click.UsageError("choose one of --json, --csv and --trace.")
    if no_nodes and not trace:
        raise click.UsageError("--no-nodes needs --trace.")
    start, end = read_period(period, since, until, time.time())
    source, queue = _source(server), queue and queue_path(queue)
    if trace:
        wanted = TraceQuery(since=start, until=end, user=user, queue=queue, nodes=not no_nodes)
        for lines in _trace_parts(
            source, wanted
        ):  # The file is opened at the first write, so an error leaves it whole.
            trace.write(lines)
        return
    query = UsageQuery(since=start, until=end, user=user, queue=queue, by=by)
    report = _report(source, query, limit or (2**31 if as_json or as_csv else ROWS))
    if as_json:
        print_json(report)
    elif as_csv:
        click.echo(usage_csv(report), nl=False)
    else:
        _print_table(report)
    for note in usage_notes(report) + ["There are more rows; --limit or --csv shows them."] * report.more:
        print_notice(note)


def _source(server: str | None) -> "LocalHistory | Remote":
    if not server and os.environ.get("MOORAGE_CONTEXT"):
        raise MoorageError("a cluster's history is kept by its scheduler; give that one's address with --server")
    if not server:
        return LocalHistory()
    from moorage.server.api.client import Remote

    return Remote(server)


def _report(source: "LocalHistory | Remote", query: UsageQuery, limit: int) -> UsageReport:
    report = source.usage(replace(query, limit=min(limit, MAX_USAGE_ROWS)))
    while report.more and (left := limit - len(report.rows)):
        rest = source.usage(
            replace(query, until=report.until, offset=len(report.rows), limit=min(left, MAX_USAGE_ROWS))
        )
        report = replace(report, rows=report.rows + rest.rows, more=rest.more)
    return report


def _trace_parts(source: "LocalHistory | Remote", query: TraceQuery) -> Iterator[str]:
    part = source.trace(query)
    yield part.lines
    while part.next:
        part = source.trace(replace(query, after=part.next))
        yield part.lines


def _print_table(report: UsageReport) -> None:
    period = f"from {format_moment(report.since)} to" if report.since else "until"
    if not report.rows:
        click.echo(f"Nothing ran {period} {format_moment(report.until)}.")
        return
    click.echo(f"Usage {period} {format_moment(report.until)}\n")
    keys, has_gpus = KEYS[report.by], bool(report.total.gpu_hours)

    def figures(row: Usage) -> list[object]:
        hours = map(format_hours, (row.gpu_hours, row.cpu_hours, row.memory_gib_hours))
        wait = describe_duration(row.mean_wait_seconds) if row.starts else "-"
        lost = format_hours(row.lost_gpu_hours if has_gpus else row.lost_cpu_hours)
        return [*hours, f"{row.starts:,}", wait, f"{row.evictions:,}", lost]

    rows = [[*(getattr(row, key) or "" for key in keys), *figures(row)] for row in report.rows]
    total = ["Total", *[""] * (len(keys) - 1), *figures(report.total)]
    print_table([*map(str.upper, keys), *_HEADINGS, f">LOST {'GPU' if has_gpus else 'CPU'} HOURS"], [*rows, total])
