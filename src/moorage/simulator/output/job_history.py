"""What happened to one job, and why it waited."""

from collections.abc import Sequence

from msgspec import Struct

from moorage.model.decisions import Accept, Decision, Drop, Finished, Lost, Notice, Place, Preempt, Reject
from moorage.model.errors import MoorageError
from moorage.model.events import Event, Slice, Submit
from moorage.model.reasons import Explanation
from moorage.model.text.sentences import describe_eviction, describe_wait
from moorage.simulator.output.text import format_time
from moorage.simulator.simulation import Simulation

_DROP_CAUSES = {
    "patience": "patience ran out",
    "gang-timeout": "the gang timed out",
    "dependency": "a dependency failed",
}
_MAX_NODES_LISTED = 3


class HistoryEntry(Struct):
    at: float
    what: str
    tasks: int = 0
    """To how many tasks it happened; 0 if it concerns the job."""
    nodes: list[str] = []
    """The first few nodes of those tasks."""
    on_more_nodes: bool = False


class JobHistory(Struct, frozen=True):
    job: str
    history: list[HistoryEntry]
    explanation: Explanation | None
    """The job's state at the end of the run."""


class JobWatcher:
    """A listener that follows one job. `explain` is slow, so it is called again only when the wait has doubled."""

    def __init__(self, simulation: Simulation, job: str) -> None:
        submissions = [event for event in simulation.workload.events if type(event) is Submit]
        self._arrival = next((event.at for event in submissions if event.id == job), None)
        if self._arrival is None:
            some = ", ".join(event.id[:60] for event in submissions[:3]) or "none"
            raise MoorageError(f"{simulation.workload.source} has no job `{job}`; its first jobs are: {some}")
        self._engine = simulation.engine
        self._job = job
        self._history: list[HistoryEntry] = []
        self._explain_at: float | None = None
        self._cause: type | None = None

    def on_decisions(self, event: Event, decisions: Sequence[Decision]) -> None:
        if type(event) is Submit and event.id == self._job:
            self._explain_at = event.at
        for decision in decisions:
            if getattr(decision, "job", None) == self._job:
                self._record(decision)
        if self._explain_at is not None and type(event) is Slice and event.at >= self._explain_at:
            wakeup = self._engine.next_wakeup()
            if wakeup is None or wakeup > self._engine.now:
                self._record_wait_reason()

    def job_history(self) -> JobHistory:
        if not self._history:
            raise MoorageError(
                f"job `{self._job}` is submitted at {format_time(self._arrival or 0)}, which is after --until"
            )
        return JobHistory(self._job, self._history, self._engine.explain(self._job))

    def _record_wait_reason(self) -> None:
        now, explanation = self._engine.now, self._engine.explain(self._job, look_ahead=False)
        if not explanation or not explanation.waits:
            self._explain_at = None
            return
        wait = explanation.waits[0]
        self._explain_at = now + max(1.0, now - wait.since)
        if type(wait.cause) is not self._cause:
            self._cause = type(wait.cause)
            self._history.append(HistoryEntry(now, describe_wait(wait, format_time)))

    def _record(self, decision: Decision) -> None:
        match decision:
            case Accept(queue=queue):
                self._history.append(HistoryEntry(decision.at, f"Accepted into {queue}."))
            case Reject(reason=reason):
                self._history.append(HistoryEntry(decision.at, f"Rejected: {reason}"))
            case Notice(message=message):
                self._history.append(HistoryEntry(decision.at, message))
            case Place(node=node):
                self._record_task(decision.at, "Started", node)
            case Finished(node=node):
                self._record_task(decision.at, "Ended", node)
            case Drop(cause=cause):
                self._record_task(decision.at, f"Dropped, as {_DROP_CAUSES[cause]}", None)
            case Preempt():
                self._history.append(HistoryEntry(decision.at, describe_eviction(decision)))
            case Lost(node=node):
                self._record_task(decision.at, "Lost", node)
        if isinstance(decision, Preempt | Lost):
            self._explain_at, self._cause = decision.at, None

    def _record_task(self, at: float, what: str, node: str | None) -> None:
        if not self._history or (self._history[-1].at, self._history[-1].what) != (at, what):
            self._history.append(HistoryEntry(at, what))
        latest = self._history[-1]
        latest.tasks += 1
        if node and node not in latest.nodes:
            latest.on_more_nodes = len(latest.nodes) == _MAX_NODES_LISTED
            if not latest.on_more_nodes:
                latest.nodes.append(node)
