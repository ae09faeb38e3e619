"""Time series of a run, for plotting."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from moorage.engine.state.jobs import Gang
from moorage.model.decisions import Decision, Finished, Lost, Place, Preempt
from moorage.model.events import Event, Update
from moorage.model.quantity import UNIT
from moorage.model.resources import Resources
from moorage.simulator.ledger import wait_of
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

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.use: defaultdict[tuple[str, str], Steps] = defaultdict(Steps)
        """By queue and resource type."""
        self.stranded: defaultdict[str, Steps] = defaultdict(Steps)
        """By resource type, what is free on the nodes where some of it is in use."""
        self.waiting: defaultdict[str, Steps] = defaultdict(Steps)
        """By queue, the waits that have ended in a start."""
        self.waits: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.evictions: list[Preempt] = []
        self._running: dict[tuple[str, str], tuple[str, Resources, str, Resources]] = {}
        self._nodes: defaultdict[tuple[str, str], _NodeUse] = defaultdict(_NodeUse)
        self._last_gang: tuple[Gang | None, float] = None, 0
        simulation.listeners.append(self._on_decisions)

    def _on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Place | Finished | Lost | Preempt):
                if held := self._running.pop((decision.job, decision.task), None):
                    self._change(decision.at, -1, *held)
                if isinstance(decision, Place):
                    self._start(decision)
                elif isinstance(decision, Preempt):
                    self.evictions.append(decision)
        if type(event) is Update and event.task.name:
            self._resize(event.job, event.task.name)

    def _resize(self, job_id: str, task: str) -> None:
        engine = self.simulation.engine
        if (held := self._running.get((job_id, task))) and (job := engine.job(job_id)):
            self._change(engine.now, -1, *held)
            held = self._running[job_id, task] = held[0], job.tasks[task].shape.resources, *held[2:]
            self._change(engine.now, 1, *held)

    def _start(self, place: Place) -> None:
        job = self.simulation.engine.job(place.job)
        assert job
        task, queue = job.tasks[place.task], job.queue.path
        assert task.node
        held = self._running[place.job, place.task] = queue, task.shape.resources, place.node, task.node.capacity
        self._change(place.at, 1, *held)
        wait = wait_of(task)
        if not task.gang or self._last_gang != (task.gang, place.at):
            self.waits[queue].append(wait)
        self._last_gang = task.gang, place.at
        if wait:
            self.waiting[queue].add(task.since, 1)
            self.waiting[queue].add(task.since + wait, -1)

    def _change(self, at: float, sign: int, queue: str, resources: Resources, node: str, capacity: Resources) -> None:
        for resource, amount in resources.items():
            self.use[queue, resource].add(at, sign * amount / UNIT)
            on_node = self._nodes[node, resource]
            on_node.used += sign * amount
            stranded = max(0, capacity.get(resource, 0) - on_node.used) if on_node.used else 0
            self.stranded[resource].add(at, (stranded - on_node.stranded) / UNIT)
            on_node.stranded = stranded
