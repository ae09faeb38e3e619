"""`moorage simulate`."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack

import click
from msgspec.structs import replace

from moorage.cli.listen import listen_options
from moorage.cli.output import print_json
from moorage.cli.replay_common import (
    INPUT,
    OUTPUT,
    check_outputs,
    print_queues,
    print_remarks,
    progress_bar,
    read_policy,
    replay_options,
    tune_process,
    until_option,
)
from moorage.model.text.escaping import plain
from moorage.model.text.wording import counted
from moorage.server.http.settings import DriverInfo, Listen
from moorage.simulator.output.decision_log import DecisionLog
from moorage.simulator.output.summary import Summary, summarise
from moorage.simulator.output.text import format_time, headline, remarks
from moorage.simulator.scenario import Scenario
from moorage.simulator.simulation import Simulation

MAX_HISTORY_LINES = 24
AfterRun = Callable[[Summary], None]
"""What an option does once the run is over. Setting one up imports what it needs, so a plain run pays for none."""


@click.command()
@click.argument("workload", type=INPUT)
@replay_options
@until_option
@click.option("--decisions", type=OUTPUT, metavar="OUT.jsonl", help="Write every decision, one a line.")
@click.option("--why", metavar="JOB", help="In place of the summary, say what happened to this job and why it waited.")
@click.option("--serve", is_flag=True, help="Afterwards, serve the pages and the API of the state that was reached.")
@listen_options
def simulate(
    workload: str,
    config: str | None,
    nodes: tuple[str, ...],
    columns: tuple[str, ...],
    load: float,
    until: float | None,
    report: str | None,
    as_json: bool,
    decisions: str | None,
    why: str | None,
    serve: bool,
    listen: Listen,
) -> None:
    """Replay WORKLOAD through the scheduler, and sum up each queue's waits, use and share.

    It may be a workload or a recording (JSON Lines), an SWF log, a dump of `sacct --parsable2` or a CSV of jobs,
    gzipped or not.
    """
    source = click.get_current_context().get_parameter_source("address")
    if not serve and source is click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("--listen needs --serve.")
    tune_process()
    check_outputs([workload, config, *nodes], report, decisions)
    policy = read_policy(config) if config else None
    scenario = Scenario(workload, columns, load, reschedules=bool(policy))
    simulation = Simulation(scenario.workload(nodes), policy)
    scenario.check_columns()
    del scenario  # It holds a trace's rows a second time.
    after_run = [_prepare_why(simulation, why, as_json) if why else print_json if as_json else _print_summary]
    if report:
        after_run.append(_prepare_report(simulation, report))
    if serve:
        after_run.append(_prepare_server(simulation, listen))
    gc.freeze()  # The workload lives until the end, so the garbage collector need not walk it.
    with ExitStack() as stack:
        if decisions:
            log = DecisionLog(stack.enter_context(open(decisions, "wb")))
            stack.callback(log.flush)
            simulation.log = log.write
        stack.enter_context(progress_bar(simulation, os.path.basename(workload)))
        simulation.run(until)
    gc.freeze()  # The engine's state no longer changes, so the garbage collector can skip it.
    summary = summarise(simulation)
    for action in after_run:
        action(summary)


def _print_summary(summary: Summary) -> None:
    click.echo(plain(f"{summary.source}: {headline(summary)}"))
    print_queues([summary])
    print_remarks(remarks([summary]))


def _prepare_why(simulation: Simulation, job: str, as_json: bool) -> AfterRun:
    from moorage.model.text.sentences import narrate
    from moorage.simulator.output.job_history import JobWatcher

    watcher = JobWatcher(simulation, job)
    simulation.listeners.append(watcher.on_decisions)

    def print_history(_: Summary) -> None:
        job_history = watcher.job_history()
        if as_json:
            print_json(job_history)
            return
        lines, width = [], len(max((format_time(entry.at) for entry in job_history.history), key=len))
        for entry in job_history.history:
            tasks = f" ({counted(entry.tasks, 'task')})" if entry.tasks else ""
            nodes = ", ".join(entry.nodes) + (" and more" if entry.on_more_nodes else "")
            lines.append(f"{format_time(entry.at):>{width}}  {entry.what}{nodes and ' on '}{nodes}{tasks}")
        if len(lines) > MAX_HISTORY_LINES:
            half = MAX_HISTORY_LINES // 2
            lines[half:-half] = [f"... {len(lines) - 2 * half:,} more, which --json lists"]
        click.echo("\n".join(map(plain, lines)))
        if (explanation := job_history.explanation) and (explanation.waiting or explanation.running):
            print_remarks(
                [f"At {format_time(explanation.at)}:", *narrate(replace(explanation, evictions=()), format_time)]
            )

    return print_history


def _prepare_report(simulation: Simulation, path: str) -> AfterRun:
    from moorage.simulator.output.report.history import History
    from moorage.simulator.output.report.page import write_report

    history = History(simulation)
    return lambda _: write_report(path, [history])


def _prepare_server(simulation: Simulation, listen: Listen) -> AfterRun:
    import asyncio
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from moorage.accounting.history import History
    from moorage.runtime.loop import Runtime, stop_signal
    from moorage.server.app import serving
    from moorage.server.telemetry.observer import Observer

    engine = simulation.engine
    runtime = Runtime(engine, lambda: engine.now)  # Nothing runs it, so the state stays as it is.
    directory = click.get_current_context().with_resource(TemporaryDirectory(prefix="moorage-"))
    history = History(runtime, Path(directory, "history.sqlite"), keep_days=1e9)
    observer = Observer(runtime, times_slices=False)
    history.start()
    simulation.before_instant = history.advance
    simulation.listeners += observer, history

    async def serve() -> None:
        stopped = stop_signal()
        await history.flush(patience=None)
        async with serving(runtime, history, listen, DriverInfo(kind="simulation"), observer) as url:
            click.echo(f"Serving the state at {format_time(engine.now)} on {url} (Ctrl-C ends it)", err=True)
            await stopped.wait()

    return lambda _: asyncio.run(serve())
