"""`moorage drain` and `moorage resume`."""

import time
from datetime import datetime, timedelta

import click

from moorage.cli.clients import client
from moorage.model.text.durations import read_duration
from moorage.model.text.escaping import plain

_gpu_option = click.option(
    "--gpu", "gpus", type=click.IntRange(0, 1023), multiple=True, metavar="N", help="Only this GPU. May be repeated."
)


def _read_start(text: str) -> float:
    text = text.strip()
    if ":" not in text and (delay := read_duration(text.removeprefix("+"))) is not None:
        return time.time() + delay
    now = datetime.now()
    is_time_of_day = 0 < text.find(":") <= 2
    try:
        start = datetime.fromisoformat(f"{now.date()} {'0' * (2 - text.find(':'))}{text}" if is_time_of_day else text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time; write one such as 18:00, '2030-01-31 09:00' or +2h") from None
    if start.timestamp() < time.time() - 60:
        if not is_time_of_day:
            raise ValueError(f"{text} has passed; to drain now, leave out --at")
        start += timedelta(days=1)
    return start.timestamp()


@click.command()
@_gpu_option
@click.option(
    "--at", "start", type=_read_start, metavar="TIME", help="From then, such as 18:00 or +2h.  [default: now]"
)
@click.option("--reason", default="", help="What users are told.")
def drain(gpus: tuple[int, ...], start: float | None, reason: str) -> None:
    """Start no more tasks on this machine. Running ones continue, and jobs still queue.

    Before a drain of the machine, a task whose time limit would take it past that time already waits.
    """
    click.echo("\n".join(map(plain, client().drain(gpus, start=start, reason=reason).remarks)))


@click.command()
@_gpu_option
def resume(gpus: tuple[int, ...]) -> None:
    """End all drains of this machine and its GPUs."""
    client().resume(gpus)
