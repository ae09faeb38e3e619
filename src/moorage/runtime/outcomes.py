"""How jobs ended. The engine knows only that their tasks are gone, so a driver that knows more says it here."""

from collections import OrderedDict

from msgspec import Struct, field

from moorage.model.events import Outcome
from moorage.model.reasons import JobState

# More than the engine remembers of ended jobs, so none of those loses its result.
RESULTS_KEPT = 100_000


class JobResult(Struct, frozen=True, gc=False):
    outcome: Outcome = field(name="state")
    exit_status: int
    reason: str | None = None

    def message(self) -> str | None:
        if self.outcome == "completed":
            return self.reason
        return f"It ended as {self.outcome} with status {self.exit_status}" + (
            f": {self.reason}" if self.reason else "."
        )


class Outcomes:
    def __init__(self) -> None:
        self._by_job: OrderedDict[str, JobResult] = OrderedDict()

    def is_empty(self) -> bool:
        return not self._by_job

    def note(self, job: str, result: JobResult) -> None:
        self._by_job[job] = result
        if len(self._by_job) > RESULTS_KEPT:
            self._by_job.popitem(last=False)

    def forget(self, job: str) -> None:
        """The job has been requeued."""
        self._by_job.pop(job, None)

    def of(self, job: str) -> JobResult | None:
        return self._by_job.get(job)

    def true_state(self, job: str, state: JobState) -> JobState:
        """The engine's state of a job, but `failed` for every end other than completion."""
        result = self._by_job.get(job)
        return "failed" if result and result.outcome != "completed" else state
