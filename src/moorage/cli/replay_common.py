"""What `moorage simulate`, `moorage compare` and `moorage plan` share."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import click

from moorage.cli.output import json_option, print_table
from moorage.config.load import load_file
from moorage.config.policy import Policy
from moorage.model.decisions import Decision, Place
from moorage.model.errors import MoorageError
from moorage.model.events import Event, Submit
from moorage.model.text.durations import read_duration
from moorage.model.text.escaping import plain
from moorage.simulator.output.summary import Summary
from moorage.simulator.output.text import TEXT_COLUMNS, comparison_sentence, headline, queue_table, side_names
from moorage.simulator.simulation import Simulation

INPUT = click.Path(exists=True, dir_okay=False)
OUTPUT = click.Path(dir_okay=False)
SECONDS_BEFORE_PROGRESS = 1.0


def _seconds(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        seconds: float | None = float(text)
    except ValueError:
        seconds = read_duration(text)
    if seconds is None or not 0 <= seconds <= 1e12:
        raise click.BadParameter("give seconds, from 0 to 1e12, or a time such as 36h or 30d")
    return seconds


class Number(click.FloatRange):
    """Unlike its base class, it refuses NaN."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if number == number else self.fail(f"{value} is not a number", param, ctx)


time_option = partial(click.option, callback=_seconds, metavar="TIME")
until_option = time_option("--until", help="Stop after this instant, such as 5400 or 30d.")
config_option = click.option(
    "--config", type=INPUT, metavar="queues.yaml", help="Use this in place of the workload's configurations."
)


def replay_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = (
        config_option,
        click.option(
            "--nodes",
            multiple=True,
            metavar="NODES",
            help="The cluster: nodes.csv, 4xmachine.xml (hwloc) or 16xcpus=64,memory=256Gi,gpus=8. May be repeated.",
        ),
        click.option(
            "--column",
            "columns",
            multiple=True,
            metavar="NAME=HEADING",
            help="Say what a column of the trace or nodes is: gpus=cards, memory_gb=ram, ignore=x. May be repeated.",
        ),
        click.option(
            "--load",
            type=Number(0, 1000, min_open=True),
            default=1,
            metavar="FACTOR",
            help="Scale demand by repeating or leaving out jobs: 1.3 is 30% more.",
        ),
        click.option("--report", type=OUTPUT, metavar="OUT.html", help="Write one self-contained page of plots."),
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


def tune_process() -> None:
    # A run makes millions of objects that live long and hold few cycles, so collecting often would only cost time.
    gc.set_threshold(2_000_000, 5, 5)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Placement uses small arrays, for which threads only spin.


def check_outputs(inputs: Iterable[str | None], report: str | None, other: str | None = None) -> None:
    """Refuse, before a long run, outputs that cannot be written or that would overwrite an input."""
    if report:
        from importlib.util import find_spec

        if not find_spec("matplotlib"):
            raise MoorageError("--report needs matplotlib; install it with: pip install 'moorage[report]'")
    taken = [os.path.realpath(path) for path in inputs if path]
    for output in (path for path in (report, other) if path is not None):
        if output in ("", "-"):
            raise MoorageError(f"an output needs a file name, and `{output}` is not one; write /dev/stdout to print it")
        if not os.path.isdir(directory := os.path.dirname(output) or os.curdir):
            raise MoorageError(f"cannot write {output}: there is no directory {directory}")
        if (real := os.path.realpath(output)) in taken:
            raise MoorageError(f"{output} is given twice and would be overwritten; choose another name for the output")
        taken.append(real)


def read_policy(path: str) -> Policy:
    policy, warnings = load_file(path)
    for warning in warnings:
        click.echo(plain(f"Warning: {path}, {warning}"), err=True)
    return policy


def print_queues(summaries: Sequence[Summary]) -> None:
    headings, rows = queue_table(summaries)
    if rows:
        click.echo()
        print_table([("" if name in TEXT_COLUMNS else ">") + name.upper() for name in headings], rows)


def print_comparison(before: Summary, after: Summary) -> None:
    for name, summary in zip(side_names([before, after]), (before, after), strict=True):
        click.echo(plain(f"{name}: {headline(summary)}"))
    print_queues([before, after])
    print_remarks([comparison_sentence(before, after)])


def print_remarks(remarks: Sequence[str]) -> None:
    if remarks:
        click.echo("\n".join(["", *map(plain, remarks)]))


@contextmanager
def progress_bar(simulation: Simulation, title: str) -> Iterator[None]:
    """On a terminal, show a bar once the run has proved long. It counts events applied and tasks started."""
    begun, starts = time.monotonic(), 0
    show: Callable[[int], None] | None = None

    def on_decisions(_: Event, decisions: Sequence[Decision]) -> None:
        nonlocal begun, starts, show
        if decisions:
            starts += list(map(type, decisions)).count(Place)
        if time.monotonic() - begun > (0.1 if show else SECONDS_BEFORE_PROGRESS):
            show = show or _start_bar(bars, title, simulation.workload.events)
            show(simulation.applied + starts)
            begun = time.monotonic()

    with ExitStack() as bars:
        if sys.stderr.isatty():
            simulation.listeners.append(on_decisions)
        yield


def _start_bar(bars: ExitStack, title: str, events: list[Event]) -> Callable[[int], None]:
    tasks = sum(group.count for event in events if type(event) is Submit for group in event.tasks)
    return partial(open_bar(bars, title), len(events) + tasks)


def open_bar(bars: ExitStack, title: str) -> Callable[[int, int], None]:
    """Returns a function that takes the total and how much of it is done."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    progress = bars.enter_context(Progress(console=Console(stderr=True), transient=True, auto_refresh=False))
    bar = progress.add_task(escape(plain(title)))
    return lambda total, done: progress.update(bar, total=total, completed=done, refresh=True)
