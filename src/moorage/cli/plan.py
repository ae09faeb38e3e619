"""`moorage plan`."""

import sys
from contextlib import ExitStack
from pathlib import Path

import click

from moorage.cli.output import print_json, print_table
from moorage.cli.replay_common import (
    INPUT,
    OUTPUT,
    Number,
    check_outputs,
    open_bar,
    print_comparison,
    print_queues,
    print_remarks,
    progress_bar,
    read_policy,
    replay_options,
    time_option,
    tune_process,
)
from moorage.model.text.escaping import plain
from moorage.simulator.capacity.planner import Planner, Target
from moorage.simulator.output.plan import Plan, conclusions, curve_table, proposal_sentence
from moorage.simulator.output.text import headline, remarks
from moorage.simulator.scenario import Scenario


@click.command()
@click.argument("trace", type=INPUT)
@click.option("--node", required=True, metavar="NODE", help="One node: gpus=8,cpus=96,memory=1Ti, or machine.xml.")
@time_option("--wait", default="1h", show_default=True, help="The longest wait that counts as in time.")
@click.option(
    "--percent",
    type=Number(0, 100, min_open=True),
    default=95,
    show_default=True,
    metavar="PERCENT",
    help="How many of the jobs must start in time.",
)
@click.option("--guarantees", type=OUTPUT, metavar="OUT.yaml", help="Write the proposed queues.yaml here.")
@click.option("--exhaustive", is_flag=True, help="Replay every smaller size, however long that takes.")
@replay_options
def plan(
    trace: str,
    node: str,
    wait: float,
    percent: float,
    guarantees: str | None,
    exhaustive: bool,
    config: str | None,
    nodes: tuple[str, ...],
    columns: tuple[str, ...],
    load: float,
    report: str | None,
    as_json: bool,
) -> None:
    """Find the fewest nodes on which enough of the jobs of TRACE start in time, and propose guarantees.

    With --nodes, it finds how many to add to those. It exits 1 if no number of nodes is enough.
    """
    tune_process()
    check_outputs([trace, config, node, *nodes], report, guarantees)
    policy = read_policy(config) if config else None
    planner = Planner(Scenario(trace, columns, load, reschedules=True), node, nodes, policy, Target(wait, percent))
    with ExitStack() as bars:
        result = planner.plan(exhaustive, open_bar(bars, "Replaying sizes") if sys.stderr.isatty() else lambda *_: None)
    if guarantees and result.guarantees:
        Path(guarantees).write_text(result.guarantees.yaml, encoding="utf-8")
    elif guarantees:
        reason = "guarantees need a cluster that meets the target, and jobs in at least two queues"
        click.echo(plain(f"Warning: {guarantees} is not written: {reason}"), err=True)
    answer = conclusions(result, adds_to_cluster=bool(nodes))
    if as_json:
        print_json(result)
    else:
        _print_plan(result, answer, guarantees)
    if report:
        _write_report(report, planner, result, answer)
    if result.nodes is None:
        raise SystemExit(1)


def _print_plan(result: Plan, answer: list[str], yaml_path: str | None) -> None:
    headings, rows = curve_table(result)
    print_table([heading and f">{heading.upper()}" for heading in headings], rows)
    click.echo()
    if proposal := result.guarantees:
        print_comparison(result.summary, proposal.summary)
        print_remarks(remarks([result.summary, proposal.summary]))
        shown = ["The proposed queues.yaml, which --guarantees FILE writes:", "", *proposal.yaml.splitlines()]
        print_remarks([f"The proposed guarantees are in {yaml_path}."] if yaml_path else shown)
        answer = [*answer, proposal_sentence(result, proposal)]
    else:
        click.echo(plain(f"{result.summary.source}: {headline(result.summary)}"))
        print_queues([result.summary])
        print_remarks(remarks([result.summary]))
    print_remarks(answer)


def _write_report(path: str, planner: Planner, result: Plan, answer: list[str]) -> None:
    from moorage.simulator.output.report.history import History
    from moorage.simulator.output.report.page import write_report

    size = result.curve[-1].nodes if result.nodes is None else result.nodes
    histories = [History(planner.simulation(size), result.summary.name)]
    if proposal := result.guarantees:
        histories.append(History(planner.simulation(size, proposal.yaml), proposal.summary.name))
        answer = [*answer, proposal_sentence(result, proposal)]
    for history in histories:
        with progress_bar(history.simulation, "Replaying for the report"):
            history.simulation.run()
    write_report(path, histories, result, answer)
