"""A job as HTTP shows it: the engine's view, and the outcome that its driver reported."""

from msgspec.structs import asdict

from moorage.model.events import Outcome
from moorage.model.views import JobView
from moorage.runtime.outcomes import Outcomes


class JobReport(JobView, frozen=True):
    """On a host, a job that has ended has its `outcome` and `exit_status`. Elsewhere they are null."""

    outcome: Outcome | None = None
    exit_status: int | None = None


def report(view: JobView, outcomes: Outcomes) -> JobReport:
    fields = asdict(view)
    if result := outcomes.of(view.id):
        fields |= {"state": outcomes.true_state(view.id, view.state), "message": result.message()}
        return JobReport(**fields, outcome=result.outcome, exit_status=result.exit_status)
    return JobReport(**fields)
