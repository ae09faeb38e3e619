"""`moorage simulate`."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack

import click
from msgspec.structs import replace

from moorage.cli.listen import listen_options
from moorage.cli.output import plain, print_json
from moorage.cli.replaying import (
    INPUT,
    OUTPUT,
    policy_in,
    prepare,
    print_queues,
    print_remarks,
    progress_of,
    replay_options,
)
from moorage.model.text.wording import counted
from moorage.server.http.settings import Listen, Site
from moorage.simulator.from_recording import ready_for
from moorage.simulator.input.detect import read_workload
from moorage.simulator.output.decision_log import DecisionLog
from moorage.simulator.output.summary import Summary, summarise
from moorage.simulator.output.text import clock, headline, remarks_on
from moorage.simulator.simulation import Simulation

MOST_HAPPENINGS = 24
Sequel = Callable[[Summary], None]
"""What an option does once the run is over. Setting one up imports what it needs, so a plain run pays for none."""


@click.command()
@click.argument("workload", type=INPUT)
@click.option("--config", type=INPUT, metavar="queues.yaml", help="Use this in place of the workload's configurations.")
@replay_options
@click.option("--decisions", type=OUTPUT, metavar="OUT.jsonl", help="Write every decision, one a line.")
@click.option("--why", metavar="JOB", help="In place of the summary, say what happened to this job and why it waited.")
@click.option("--serve", is_flag=True, help="Afterwards, serve the pages and the API of the state that was reached.")
@listen_options
def simulate(
    workload: str,
    config: str | None,
    nodes: tuple[str, ...],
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
    prepare([workload, config, *nodes], report, decisions)
    policy = policy_in(config) if config else None
    simulation = Simulation(ready_for(read_workload(workload, nodes), policy), policy)
    sequels = [_telling(simulation, why, as_json) if why else print_json if as_json else _print_summary]
    if report:
        sequels.append(_reporting(simulation, report))
    if serve:
        sequels.append(_serving(simulation, listen))
    with ExitStack() as stack:
        if decisions:
            log = DecisionLog(stack.enter_context(open(decisions, "wb")))
            stack.callback(log.flush)
            simulation.log = log.write
        stack.enter_context(progress_of(simulation, os.path.basename(workload)))
        simulation.run(until)
    gc.freeze()  # The books stay as they are from here on, so the collector need not walk them.
    summary = summarise(simulation)
    for sequel in sequels:
        sequel(summary)


def _print_summary(summary: Summary) -> None:
    click.echo(plain(f"{summary.source}: {headline(summary)}"))
    print_queues([summary])
    print_remarks(remarks_on([summary]))


def _telling(simulation: Simulation, job: str, as_json: bool) -> Sequel:
    from moorage.model.text.sentences import narrate
    from moorage.simulator.output.job_history import Witness

    witness = Witness(simulation, job)
    simulation.listeners.append(witness.on_decisions)

    def tell(_: Summary) -> None:
        story = witness.story()
        if as_json:
            print_json(story)
            return
        lines, width = [], len(max((clock(happening.at) for happening in story.history), key=len))
        for happening in story.history:
            tasks = f" ({counted(happening.tasks, 'task')})" if happening.tasks else ""
            nodes = ", ".join(happening.nodes) + (" and more" if happening.on_more_nodes else "")
            lines.append(f"{clock(happening.at):>{width}}  {happening.what}{nodes and ' on '}{nodes}{tasks}")
        if len(lines) > MOST_HAPPENINGS:
            half = MOST_HAPPENINGS // 2
            lines[half:-half] = [f"... {len(lines) - 2 * half:,} more, which --json lists"]
        click.echo("\n".join(map(plain, lines)))
        if (explanation := story.explanation) and (explanation.waiting or explanation.running):
            print_remarks([f"At {clock(explanation.at)}:", *narrate(replace(explanation, evictions=()), clock)])

    return tell


def _reporting(simulation: Simulation, path: str) -> Sequel:
    from moorage.simulator.output.report.history import History
    from moorage.simulator.output.report.page import Run, write_report

    history = History(simulation)
    return lambda summary: write_report(path, [Run("", summary, history)])


def _serving(simulation: Simulation, listen: Listen) -> Sequel:
    import asyncio

    from moorage.runtime.loop import Runtime, stop_signal
    from moorage.server.app import serving
    from moorage.server.telemetry.collector import Observer

    engine = simulation.engine
    observer = Observer(engine)
    simulation.before_instant = observer.advance
    simulation.listeners.append(observer)

    async def serve() -> None:
        stopped = stop_signal()
        # Nothing runs this runtime, so the state stays as it is.
        async with serving(Runtime(engine, lambda: engine.now), listen, Site(kind="simulation"), observer) as url:
            click.echo(f"Serving the state at {clock(engine.now)} on {url} (Ctrl-C ends it)", err=True)
            await stopped.wait()

    return lambda _: asyncio.run(serve())
