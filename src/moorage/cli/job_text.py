"""Jobs of this machine as text and JSON, for `moorage jobs` and `moorage why`."""

import functools
import shlex
import time

import click
from msgspec.structs import asdict

from moorage.cli.output import print_json, print_table
from moorage.host.api.jobs import Details, Job, Task
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE, round_quantity
from moorage.model.resources import Amounts
from moorage.model.text.durations import describe_duration
from moorage.model.text.escaping import plain

HEADINGS = [
    ">JOB",
    "NAME",
    "USER",
    "QUEUE",
    "STATE",
    ">TIME",
    ">LIMIT",
    ">LEFT",
    "ON GPUS",
    ">PEAK MEMORY",
    ">CPU TIME",
    "ASKS FOR",
]


def job_row(job: Job) -> list[object]:
    """The time is how long it has waited, or else how long it has run."""
    now = time.time()
    since = job.submitted if job.state == "waiting" else job.started
    times = (since and (job.ended or now) - since, job.request.time, job.time_left(now))
    gpus = "" if job.state == "waiting" else _list(job.gpus)
    identity = [job.id, job.name[:40], job.user, job.queue]
    return [*identity, _state(job), *map(_stopwatch, times), gpus, *_usage(job), _asks(job)]


def job_json(job: Job) -> dict[str, object]:
    """With every field, also those that the socket leaves out because they have their defaults."""
    return asdict(job) | {"request": asdict(job.request)}


def describe_use(job: Job) -> dict[str, str | None]:
    """What it got and used, by label."""
    limit, left = job.request.time, job.time_left(time.time())
    remainder = "" if left is None else f", of which {describe_duration(left)} is left"
    return {
        "Time limit": f"{describe_duration(limit)}{remainder}" if limit else None,
        "On GPUs": None if job.state == "waiting" else _list(job.gpus),
        **dict(zip(("Peak memory", "CPU time"), _usage(job), strict=True)),
    }


def print_details(details: Details, as_json: bool) -> None:
    job, command = details.job, details.command
    words = list(map(_text, command.words)) if command else []
    if command and command.script:
        words.insert(command.script.position, _text(command.script.name))
    if as_json:
        private = command and {
            "command": words,
            "folder": _text(command.folder),
            "environment": {_text(name): _text(value) for name, value in command.environment.items()},
            "script": command.script and _text(command.script.text),
            "on_end": command.on_end and _text(command.on_end),
        }
        return print_json(job_json(job) | {"tasks": details.tasks} | (private or {}))
    fields = {
        "Job": f"{job.id} ({job.name})",
        "Comment": job.request.comment,
        "User": job.user,
        "Queue": job.queue,
        "State": _state(job) + (f": {job.reason}" if job.reason else ""),
        "Asks for": _asks(job),
        "Submitted": clock(job.submitted),
        "Started": job.started and clock(job.started),
        "Ended": job.ended and clock(job.ended),
        **describe_use(job),
        "Command": shlex.join(words),
        "Directory": command and _text(command.folder),
        "Output": job.request.output,
    }
    click.echo("\n".join(f"{label:12} {plain(str(value))}" for label, value in fields.items() if value))
    if details.tasks:
        click.echo()
        headings = [">TASK", "STATE", ">STATUS", ">STARTS", "ON CPUS", "ON GPUS", ">PEAK MEMORY", ">CPU TIME"]
        print_table(headings, map(_task_row, details.tasks))
    return None


def describe_amounts(amounts: Amounts) -> str:
    words = {VCORE: "CPU", GPU: "GPU"}
    ordered = sorted(amounts.items(), key=lambda item: (item[0] != VCORE, item[0] != MEMORY))
    return ", ".join(f"{round_quantity(amount, name)} {words.get(name, name)}" for name, amount in ordered) or "-"


def clock(moment: float) -> str:
    today = time.localtime(moment)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _task_row(task: Task) -> list[object]:
    state = "held" if task.held_by and task.state == "waiting" else task.state
    status = "" if task.exit_status is None else task.exit_status
    return [task.index, state, status, task.starts, _list(task.cpus), _list(task.gpus or task.devices), *_usage(task)]


def _state(job: Job) -> str:
    state = f"failed ({job.exit_status})" if job.state == "failed" else job.state
    state += " (held)" if job.held_by else ""
    if job.request.count == 1 or job.state == "completed":
        return state
    counts = {"now": job.running, "done": job.completed, "failed": job.failed, "cancelled": job.cancelled}
    tasks = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"{state} [{tasks}]" if tasks else state


def _asks(job: Job) -> str:
    request = job.request
    each = _asks_for_each(request.cpus, request.memory, request.gpus, request.gpu_memory)
    return each if request.count == 1 else f"{'gang of ' if request.gang else ''}{request.count} x {each}"


@functools.cache
def _asks_for_each(cpus: float, memory: int, gpus: float, gpu_memory: int) -> str:
    amounts = {VCORE: cpus, MEMORY: memory, GPU: gpus, "GPU memory": gpu_memory}
    return describe_amounts(Amounts({name: round(amount * UNIT) for name, amount in amounts.items() if amount}))


def _stopwatch(duration: float | None) -> str:
    if duration is None:
        return ""
    minutes, seconds = divmod(max(0, round(duration)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _usage(of: Job | Task) -> tuple[str, str]:
    """Peak memory and CPU time, once they have been measured."""
    if not of.peak_memory:
        return "", ""
    cpu_time = f"{of.cpu_seconds:.1f} s" if of.cpu_seconds < 60 else describe_duration(of.cpu_seconds)
    return round_quantity(of.peak_memory * UNIT, MEMORY), cpu_time


def _list(values: tuple[object, ...]) -> str:
    return ",".join(map(str, values))


def _text(word: bytes) -> str:
    return word.decode(errors="backslashreplace")
