"""A job as HTTP shows it: the engine's view, and the end that its driver saw."""

from msgspec.structs import asdict

from moorage.model.views import JobView
from moorage.runtime.outcomes import Outcome, Outcomes


class JobReport(JobView, frozen=True):
    """On a host, a job that has ended has its `outcome` and `exit_status`. Elsewhere they are null."""

    outcome: Outcome | None = None
    exit_status: int | None = None


def report(view: JobView, endings: Outcomes) -> JobReport:
    fields = asdict(view)
    if ending := endings.of(view.id):
        fields |= {"state": endings.true_state(view.id, view.state), "message": ending.message()}
        return JobReport(**fields, outcome=ending.outcome, exit_status=ending.exit_status)
    return JobReport(**fields)
