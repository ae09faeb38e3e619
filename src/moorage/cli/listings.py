"""`moorage jobs`, `moorage queues` and `moorage why`, for this machine or for a server elsewhere."""

from typing import TYPE_CHECKING, get_args

import click
from msgspec.structs import asdict, replace

from moorage.cli.clients import TARGET, Target, client, context_option, print_notice, unless_context
from moorage.cli.job_text import HEADINGS, clock, describe_amounts, describe_use, job_json, job_row, print_details
from moorage.cli.listen import server_option
from moorage.cli.output import json_option, print_json, print_table
from moorage.host.api.jobs import Details, State, task_name
from moorage.host.api.protocol import JobStatus
from moorage.host.client.client import Client
from moorage.host.client.options import queue_path
from moorage.model.errors import MoorageError
from moorage.model.reasons import AwaitingTurn, Explanation
from moorage.model.text.escaping import plain

if TYPE_CHECKING:
    from moorage.server.api.client import Remote

ROWS, JSON_ROWS = 50, 1000


def _remote(server: str) -> "Remote":
    from moorage.server.api.client import Remote

    return Remote(server)


@click.command()
@click.argument("job", type=TARGET, required=False)
@click.option("--user", help="Only this user's jobs.")
@click.option("--queue", help="Only jobs in this queue or below it.")
@click.option("--state", type=click.Choice(get_args(State)), help="Only jobs in this state.")
@click.option("--limit", type=click.IntRange(0, 2**31), help=f"[default: {ROWS}, or {JSON_ROWS} with --json]")
@click.option("-a", "--all", "everything", is_flag=True, help="List all the jobs on record.")
@json_option
@server_option
@context_option
def jobs(
    job: Target | None,
    user: str | None,
    queue: str | None,
    state: State | None,
    limit: int | None,
    everything: bool,
    as_json: bool,
    server: str | None,
) -> None:
    """List jobs: those that run, those that wait, and the latest to end. With JOB, show that one in full."""
    server = unless_context(server)
    if job is not None:
        if server:
            raise MoorageError("a job's command and tasks are shown only on its own machine; try `moorage why`")
        return print_details(_details(client(), job), as_json)
    limit = 2**31 if everything else limit if limit is not None else JSON_ROWS if as_json else ROWS
    if server:
        by_state = {"outcome" if state in ("cancelled", "timed-out", "preempted", "lost") else "state": state}
        page = _remote(server).jobs(limit, user=user, queue=queue and queue_path(queue), **by_state)
        found: object = page.items
        left_out, headings = (
            page.total - len(page.items),
            ["JOB", "USER", "QUEUE", "STATE", ">RUNNING", ">WAITING", "USES"],
        )
        rows = (
            [j.id, j.user, j.queue or "", j.plain_state(), j.running, j.waiting, describe_amounts(j.used)]
            for j in page.items
        )
    else:
        listing = client().jobs(limit=limit, user=user, queue=queue, state=state)
        found = list(map(job_json, listing.jobs)) if as_json else listing.jobs
        left_out, headings, rows = listing.left_out, HEADINGS, (job_row(each) for each in listing.jobs)
    if as_json:
        print_json(found)
    elif found:
        print_table(headings, rows)
    elif not left_out:
        click.echo("No job matches." if user or queue or state else "No jobs.")
    if left_out:
        print_notice(f"{left_out:,} more are on record; --all lists them")
    return None


@click.command()
@json_option
@server_option
def queues(as_json: bool, server: str | None) -> None:
    """Show what each queue uses, against its guarantee and its maximum."""
    views = _remote(server).queues() if server else client().queues()
    if as_json:
        print_json(views)
    else:
        several = len({view.partition for view in views}) > 1
        print_table(
            ["QUEUE", "USED", "GUARANTEED", "MAXIMUM", ">RUNNING JOBS", ">WAITING TASKS"],
            (
                [
                    (f"{view.partition}: " if several else "") + view.path + (" (draining)" if view.draining else ""),
                    *map(describe_amounts, (view.used, view.guaranteed, view.max)),
                    view.running_jobs,
                    view.waiting_tasks,
                ]
                for view in views
            ),
        )
    for line in "\n".join(_remote(server).warnings() if server else client().server_info().remarks).splitlines():
        print_notice(line)


@click.command()
@click.argument("job", shell_complete=TARGET.shell_complete)
@json_option
@server_option
@context_option
def why(job: str, as_json: bool, server: str | None) -> None:
    """Say why JOB waits and when it should start, or how it ended."""
    answer: object
    if server := unless_context(server):
        answer = explanation = _remote(server).explanation(job)
        lines = _narrate(explanation)
    else:
        asked, target = client(), TARGET.convert(job, None, None)
        status = asked.why(target.job)
        answer = asdict(status) | {"job": job_json(status.job)}
        lines = (
            _describe_status(status)
            if target.task is None
            else _describe_task(_details(asked, target), status, target.task)
        )
        lines += [] if status.job.ended else asked.server_info().remarks
    if as_json:
        print_json(answer)
    else:
        click.echo("\n".join(map(plain, lines)))


def cause_of_wait(status: JobStatus) -> str | None:
    from moorage.model.text.sentences import describe

    if not status.explanation:
        return status.job.reason
    waits = status.explanation.waits
    return describe(waits[0].cause, clock) if waits and not isinstance(waits[0].cause, AwaitingTurn) else None


def _details(client: Client, target: Target) -> Details:
    details = client.job(target.job)
    if target.task is None:
        return details
    if not details.job.request.has_task(target.task):
        raise MoorageError(f"job {target.job} has no task {target.task}")
    return replace(details, tasks=[task for task in details.tasks if task.index == target.task])


def _describe_status(status: JobStatus) -> list[str]:
    job = status.job
    if job.ended:
        lines = [f"Job {job.id} ended at {clock(job.ended)} {_ending(job.state, job.exit_status, job.reason)}"]
    elif not status.explanation:
        lines = [f"Job {job.id} is {'held' if job.held_by else job.state}{f': {job.reason}' if job.reason else '.'}"]
    else:
        lines = _narrate(status.explanation)
        lines += [f"Note: {job.reason}"] if job.reason and job.reason not in "".join(lines) else []
    use = " ".join(f"{label}: {text}." for label, text in describe_use(job).items() if text)
    return [*lines, use] if use else lines


def _describe_task(details: Details, status: JobStatus, index: int) -> list[str]:
    from moorage.model.text.sentences import describe_wait

    name = task_name(status.job.id, index)
    for task in details.tasks:
        if task.exit_status is not None:
            return [f"Task {name} ended at {clock(task.since)} {_ending(task.state, task.exit_status, task.reason)}"]
        if task.state == "running":
            return [f"Task {name} has been running since {clock(task.since)}."]
    for wait in status.explanation.waits if status.explanation else ():
        if name in wait.tasks:
            return [f"Task {name} waits. {describe_wait(wait, clock)}"]
    return _describe_status(status)


def _ending(state: State, exit_status: int | None, reason: str | None) -> str:
    return f"as {state}{f' with status {exit_status}' if state == 'failed' else ''}" + (
        f": {reason}" if reason else "."
    )


def _narrate(explanation: Explanation) -> list[str]:
    from moorage.model.text.sentences import narrate

    return narrate(explanation, clock=clock)
