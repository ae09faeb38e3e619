"""`moorage compare`."""

from pathlib import Path

import click
from msgspec.structs import asdict

from moorage.cli.output import print_json
from moorage.cli.replay_common import (
    INPUT,
    check_outputs,
    print_comparison,
    print_remarks,
    progress_bar,
    read_policy,
    replay_options,
    tune_process,
    until_option,
)
from moorage.simulator.output.comparison import changes
from moorage.simulator.output.report.history import History
from moorage.simulator.output.summary import summarise
from moorage.simulator.output.text import remarks
from moorage.simulator.scenario import Scenario
from moorage.simulator.simulation import Simulation

_CLUSTER_SUFFIXES = (".csv", ".tsv", ".gz", ".xml")


@click.command()
@click.argument("workload", type=INPUT)
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@replay_options
@click.option("--nodes-a", multiple=True, metavar="NODES", help="Nodes that only A has. May be repeated.")
@click.option("--nodes-b", multiple=True, metavar="NODES", help="Nodes that only B has. May be repeated.")
@until_option
def compare(
    workload: str,
    first: str,
    second: str,
    config: str | None,
    nodes: tuple[str, ...],
    nodes_a: tuple[str, ...],
    nodes_b: tuple[str, ...],
    columns: tuple[str, ...],
    load: float,
    until: float | None,
    report: str | None,
    as_json: bool,
) -> None:
    """Replay WORKLOAD twice, and show who gains and who loses.

    A and B are each a configuration (queues.yaml) or a cluster (8xgpus=8, nodes.csv, 4xmachine.xml). Where the results
    differ, a cell reads `A -> B`.
    """
    sides = (first, nodes_a), (second, nodes_b)
    tune_process()
    check_outputs([workload, config, first, second, *nodes, *nodes_a, *nodes_b], report)
    if config and not (_is_cluster(first) or _is_cluster(second)):
        raise click.UsageError("--config would go unused, because A and B are both configurations.")
    default = read_policy(config) if config else None
    policies = [default if _is_cluster(side) else read_policy(side) for side, _ in sides]
    scenario = Scenario(workload, columns, load, reschedules=True)
    workloads = [
        scenario.workload([*nodes, side, *more], replace_nodes=True)
        if _is_cluster(side)
        else scenario.workload([*nodes, *more])
        for side, more in sides
    ]
    scenario.check_columns()
    summaries, histories = [], []
    for (side, more), loaded, policy in zip(sides, workloads, policies, strict=True):
        name, simulation = " + ".join([side, *more]), Simulation(loaded, policy)
        if report:
            histories.append(History(simulation, name))
        with progress_bar(simulation, name):
            simulation.run(until)
        summaries.append(summarise(simulation, name))
    before, after = summaries
    if as_json:
        with_changes = asdict(after) | {"changes": changes(before, after)}
        print_json({"a": before, "b": with_changes})
    else:
        print_comparison(before, after)
        print_remarks(remarks(summaries))
    if report:
        from moorage.simulator.output.report.page import write_report

        write_report(report, histories)


def _is_cluster(side: str) -> bool:
    return side.lower().endswith(_CLUSTER_SUFFIXES) or ("=" in side and not Path(side).exists())
