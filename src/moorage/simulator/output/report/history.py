"""Time series of a run, for plotting."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from moorage.engine.views.nodes import node_capacity
from moorage.model.decisions import Decision
from moorage.model.events import Event
from moorage.model.quantity import UNIT
from moorage.model.runs import Run
from moorage.simulator.simulation import Simulation


class Steps:
    """A quantity that starts at 0, as its changes in any order."""

    def __init__(self) -> None:
        self.times = array("d")
        self.changes = array("d")

    def add(self, at: float, change: float) -> None:
        self.times.append(at)
        self.changes.append(change)


class _NodeUse:
    def __init__(self) -> None:
        self.used = 0
        self.stranded = 0


class History:
    """Listens to a simulation. Amounts are in whole units."""

    def __init__(self, simulation: Simulation, name: str = "") -> None:
        self.simulation = simulation
        self.name = name
        self.use: defaultdict[tuple[str, str], Steps] = defaultdict(Steps)
        """By queue and resource type."""
        self.stranded: defaultdict[str, Steps] = defaultdict(Steps)
        """By resource type, what is free on the nodes where some of it is in use."""
        self.waiting: defaultdict[str, Steps] = defaultdict(Steps)
        """By queue, the waits that have ended in a start."""
        self._nodes: defaultdict[tuple[str, str], _NodeUse] = defaultdict(_NodeUse)
        simulation.listeners.append(self._on_decisions)

    def _on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        for run in self.simulation.engine.runs:
            if run.end is not None:
                self._change(run, run.end, -1)
                continue
            self._change(run, max(run.start, self.simulation.begin), 1)
            if run.wait and not run.continued:
                self.waiting[run.queue].add(run.start - run.wait, 1)
                self.waiting[run.queue].add(run.start, -1)

    def _change(self, run: Run, at: float, sign: int) -> None:
        capacity = node_capacity(self.simulation.engine, run.node)
        for resource, amount in run.resources.items():
            self.use[run.queue, resource].add(at, sign * amount / UNIT)
            on_node = self._nodes[run.node, resource]
            on_node.used += sign * amount
            stranded = max(0, capacity.get(resource, 0) - on_node.used) if on_node.used else 0
            self.stranded[resource].add(at, (stranded - on_node.stranded) / UNIT)
            on_node.stranded = stranded
