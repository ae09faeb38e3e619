"""The timer at which pending units gain a right."""

from collections.abc import Sequence

from msgspec import Struct

from moorage.engine.pending.classes import JobEntries
from moorage.engine.state.jobs import Unit


class Eligibility(Struct):
    """Pending units that may reserve or preempt from now on."""

    units: Sequence[Unit]
    job_entries: JobEntries
    since: float

    def waiting(self) -> list[Unit]:
        return [unit for unit in self.units if unit.job_entries is self.job_entries]

    def is_current(self) -> bool:
        return self.units[-1].job_entries is self.job_entries or bool(self.job_entries.entry and self.waiting())
