"""Replay workloads and traces through the engine, in simulated time."""

from collections.abc import Iterable, Sequence
from os import PathLike

from msgspec import Struct

from moorage.config.policy import Policy
from moorage.engine.engine import Engine
from moorage.model.decisions import Decision
from moorage.model.events import Event
from moorage.simulator.from_recording import with_recorded_durations
from moorage.simulator.input.detect import on_nodes, read_cluster, read_workload
from moorage.simulator.input.workload import workload_from_events
from moorage.simulator.output.summary import Summary, summarise
from moorage.simulator.simulation import Simulation

__all__ = ["Result", "simulate"]


class Result(Struct, frozen=True):
    summary: Summary
    decisions: list[Decision]
    engine: Engine
    """The engine at the end of the run, for `explain`."""


def simulate(
    workload: str | PathLike[str] | Iterable[Event],
    config: Policy | None = None,
    until: float | None = None,
    nodes: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> Result:
    """Replay a file or events. The other arguments are those of `moorage simulate`. Raises MoorageError."""
    if isinstance(workload, str | PathLike):
        loaded = read_workload(workload, nodes, columns)
    else:
        loaded = on_nodes(workload_from_events(list(workload)), read_cluster(nodes))
    simulation = Simulation(with_recorded_durations(loaded) if config else loaded, config)
    decisions: list[Decision] = []
    simulation.log = decisions.extend
    simulation.run(until)
    return Result(summarise(simulation), decisions, simulation.engine)
