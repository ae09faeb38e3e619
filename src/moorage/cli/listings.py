"""`moorage jobs`, `moorage queues` and `moorage why`, for this machine or for a server elsewhere."""

import functools
import shlex
import time
from typing import TYPE_CHECKING, get_args

import click
import msgspec

from moorage.cli.control import JOB, print_notice
from moorage.cli.listen import server_option
from moorage.cli.output import json_option, plain, print_json, print_table
from moorage.host.api.jobs import Details, Job, Request, State
from moorage.host.api.protocol import JobStatus
from moorage.host.client.client import Client
from moorage.host.client.options import queue_path
from moorage.model.errors import MoorageError
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE, round_quantity
from moorage.model.reasons import AwaitingTurn, Explanation
from moorage.model.resources import Amounts
from moorage.model.text.wording import plural

if TYPE_CHECKING:
    from moorage.server.api.client import Remote

ROWS, JSON_ROWS = 50, 1000


def _remote(server: str) -> "Remote":
    from moorage.server.api.client import Remote

    return Remote(server)


@click.command()
@click.argument("job", type=JOB, required=False)
@click.option("--user", help="Only this user's jobs.")
@click.option("--queue", help="Only jobs in this queue or below it.")
@click.option("--state", type=click.Choice(get_args(State)), help="Only jobs in this state.")
@click.option("--limit", type=click.IntRange(0, 2**31), help=f"[default: {ROWS}, or {JSON_ROWS} with --json]")
@click.option("-a", "--all", "everything", is_flag=True, help="List all the jobs on record.")
@json_option
@server_option
def jobs(
    job: int | None,
    user: str | None,
    queue: str | None,
    state: State | None,
    limit: int | None,
    everything: bool,
    as_json: bool,
    server: str | None,
) -> None:
    """List jobs: those that run, those that wait, and the latest to end. With JOB, show that one in full."""
    if job is not None:
        if server:
            raise MoorageError("a job's command and tasks are shown only on its own machine; try `moorage why`")
        return _show(Client().job(job), as_json)
    limit = 2**31 if everything else limit if limit is not None else JSON_ROWS if as_json else ROWS
    if server:
        by_state = {"outcome" if state in ("cancelled", "timed-out", "lost") else "state": state}
        page = _remote(server).jobs(limit, user=user, queue=queue and queue_path(queue), **by_state)
        found: object = page.items
        left_out, headings = (
            page.total - len(page.items),
            ["JOB", "USER", "QUEUE", "STATE", ">RUNNING", ">WAITING", "USES"],
        )
        rows = (
            [j.id, j.user, j.queue or "", j.outcome or j.state, j.running, j.waiting, _amounts(j.used)]
            for j in page.items
        )
    else:
        listing = Client().jobs(limit=limit, user=user, queue=queue, state=state)
        found = listing.jobs
        left_out, headings = listing.left_out, [">JOB", "NAME", "USER", "QUEUE", "STATE", ">TIME", "ASKS FOR"]
        rows = ([j.id, j.name[:40], j.user, j.queue, _state(j), _age(j), _asks(j.request)] for j in listing.jobs)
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
    views = _remote(server).queues() if server else Client().queues()
    if as_json:
        print_json(views)
    else:
        several = len({view.partition for view in views}) > 1
        print_table(
            ["QUEUE", "USED", "GUARANTEED", "MAXIMUM", ">RUNNING JOBS", ">WAITING TASKS"],
            (
                [
                    (f"{view.partition}: " if several else "") + view.path + (" (draining)" if view.draining else ""),
                    *map(_amounts, (view.used, view.guaranteed, view.max)),
                    view.running_jobs,
                    view.waiting_tasks,
                ]
                for view in views
            ),
        )
    for line in [] if server else "\n".join(Client().server_info().remarks).splitlines():
        print_notice(line)


@click.command()
@click.argument("job", shell_complete=JOB.shell_complete)
@json_option
@server_option
def why(job: str, as_json: bool, server: str | None) -> None:
    """Say why JOB waits and when it should start, or how it ended."""
    answer: Explanation | JobStatus
    if server:
        answer = explanation = _remote(server).explanation(job)
        lines = _narrate(explanation)
    else:
        client = Client()
        answer = account = client.why(JOB.convert(job, None, None))
        lines = _account(account) + ([] if account.job.ended else client.server_info().remarks)
    if as_json:
        print_json(answer)
    else:
        click.echo("\n".join(map(plain, lines)))


def cause_of_wait(account: JobStatus) -> str | None:
    from moorage.model.text.sentences import describe

    if account.awaits:
        return f"It follows {plural('job', len(account.awaits))} {', '.join(map(str, account.awaits))}."
    waits = account.explanation.waits if account.explanation else ()
    return describe(waits[0].cause) if waits and not isinstance(waits[0].cause, AwaitingTurn) else None


def _account(account: JobStatus) -> list[str]:
    job = account.job
    if job.ended:
        status = f" with status {job.exit_status}" if job.state == "failed" else ""
        return [
            f"Job {job.id} ended at {_clock(job.ended)} as {job.state}{status}"
            + (f": {job.reason}" if job.reason else ".")
        ]
    if not account.explanation:
        return [f"Job {job.id} has not joined {job.queue} yet. {cause_of_wait(account)}"]
    lines = _narrate(account.explanation)
    return [*lines, f"Note: {job.reason}"] if job.reason and job.reason not in "".join(lines) else lines


def _narrate(explanation: Explanation) -> list[str]:
    from moorage.model.text.sentences import narrate

    return narrate(explanation, clock=_clock)


def _show(details: Details, as_json: bool) -> None:
    job, command = details.job, details.command
    secrets = command and {
        "command": [_text(word) for word in command.words],
        "folder": _text(command.folder),
        "environment": {_text(name): _text(value) for name, value in command.environment.items()},
    }
    if as_json:
        return print_json(msgspec.to_builtins(job) | {"tasks": details.tasks} | (secrets or {}))
    facts = {
        "Job": f"{job.id} ({job.name})",
        "User": job.user,
        "Queue": job.queue,
        "State": _state(job) + (f": {job.reason}" if job.reason else ""),
        "Asks for": _asks(job.request),
        "Submitted": _clock(job.submitted),
        "Started": job.started and _clock(job.started),
        "Ended": job.ended and _clock(job.ended),
        "Command": command and shlex.join(map(_text, command.words)),
        "Folder": command and _text(command.folder),
    }
    click.echo("\n".join(f"{label:10} {plain(str(metadata))}" for label, metadata in facts.items() if metadata))
    if details.tasks:
        click.echo()
        print_table(
            [">TASK", "STATE", ">STATUS", ">STARTS", "CPUS", "GPUS"],
            (
                [
                    t.index,
                    t.state,
                    "" if t.exit_status is None else t.exit_status,
                    t.starts,
                    _list(t.cpus),
                    _list(t.devices),
                ]
                for t in details.tasks
            ),
        )
    return None


def _state(job: Job) -> str:
    state = f"failed ({job.exit_status})" if job.state == "failed" else job.state
    if job.request.count == 1 or job.state == "completed":
        return state
    counts = {"now": job.running, "done": job.completed, "failed": job.failed}
    tasks = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"{state} [{tasks}]" if tasks else state


def _age(job: Job) -> str:
    """How long it has waited, or else how long it has run."""
    since = job.submitted if job.state == "waiting" else job.started
    if since is None:
        return ""
    minutes, seconds = divmod(max(0, round((job.ended or time.time()) - since)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@functools.cache
def _asks(request: Request) -> str:
    amounts = {VCORE: request.cpus, MEMORY: request.memory, GPU: request.gpus, "GPU memory": request.gpu_memory}
    each = _amounts(Amounts({name: round(amount * UNIT) for name, amount in amounts.items() if amount}))
    return each if request.count == 1 else f"{'gang of ' if request.gang else ''}{request.count} x {each}"


def _amounts(amounts: Amounts) -> str:
    words = {VCORE: "CPU", GPU: "GPU"}
    ordered = sorted(amounts.items(), key=lambda item: (item[0] != VCORE, item[0] != MEMORY))
    return ", ".join(f"{round_quantity(amount, name)} {words.get(name, name)}" for name, amount in ordered) or "-"


def _clock(moment: float) -> str:
    today = time.localtime(moment)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _list(values: tuple[object, ...]) -> str:
    return ",".join(map(str, values))


def _text(word: bytes) -> str:
    return word.decode(errors="backslashreplace")
