"""`moorage compare`."""

import click

from moorage.cli.output import plain, print_json
from moorage.cli.replay_common import (
    INPUT,
    check_outputs,
    print_queues,
    print_remarks,
    progress_bar,
    read_policy,
    replay_options,
)
from moorage.simulator.from_recording import with_recorded_durations
from moorage.simulator.input.detect import read_workload
from moorage.simulator.output.report.history import History
from moorage.simulator.output.summary import summarise
from moorage.simulator.output.text import headline, remarks
from moorage.simulator.simulation import Simulation


@click.command()
@click.argument("workload", type=INPUT)
@click.argument("first", type=INPUT, metavar="A.yaml")
@click.argument("second", type=INPUT, metavar="B.yaml")
@replay_options
def compare(
    workload: str,
    first: str,
    second: str,
    nodes: tuple[str, ...],
    columns: tuple[str, ...],
    until: float | None,
    report: str | None,
    as_json: bool,
) -> None:
    """Replay WORKLOAD under two configurations, and set the results side by side.

    It takes whatever `moorage simulate` takes. Where the results differ, a cell reads `A -> B`.
    """
    check_outputs([workload, first, second, *nodes], report)
    names = [f"A ({first})", f"B ({second})"]
    policies = [read_policy(first), read_policy(second)]
    loaded = with_recorded_durations(read_workload(workload, nodes, columns), policies[0])
    summaries, histories = [], []
    for name, policy in zip(names, policies, strict=True):
        simulation = Simulation(loaded, policy)
        if report:
            histories.append(History(simulation))
        with progress_bar(simulation, name):
            simulation.run(until)
        summaries.append(summarise(simulation))
    named = list(zip(names, summaries, strict=True))
    if as_json:
        print_json(dict(zip("ab", summaries, strict=True)))
    else:
        click.echo("\n".join(plain(f"{name}: {headline(summary)}") for name, summary in named))
        print_queues(summaries)
        print_remarks(remarks(summaries))
    if report:
        from moorage.simulator.output.report.page import Run, write_report

        write_report(report, list(map(Run, names, summaries, histories)))
