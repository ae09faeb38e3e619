"""Numbers and times as the pages write them."""

import time

from msgspec import Struct

from moorage.model.quantity import GPU, MEMORY, VCORE, round_quantity
from moorage.model.resources import Resources
from moorage.model.text.durations import describe_duration
from moorage.model.text.wording import gpus_first
from moorage.server.api.job_view import JobReport

_LABELS = {VCORE: "CPU", MEMORY: "Memory", GPU: "GPU"}
_LONGEST_SIMULATION = 1e9
"""A later time is a date, as in a live server or its recording."""


class Clock(Struct, frozen=True):
    now: float

    def at(self, moment: float) -> str:
        if self.now < _LONGEST_SIMULATION:
            return describe_duration(moment)
        day = "%Y-%m-%d " if abs(moment - self.now) > 6 * 3600 else ""
        return time.strftime(f"{day}%H:%M:%S %Z", time.localtime(min(moment, 2**37)))

    def relative(self, moment: float) -> str:
        gap = abs(moment - self.now)
        if gap < 0.5:
            return "now"
        span = describe_duration(gap if gap < 300 else round(gap / 60) * 60)
        return f"in {span}" if moment > self.now else f"{span} ago"


def label(resource: str) -> str:
    return _LABELS.get(resource, resource)


def amounts(resources: Resources) -> str:
    return ", ".join(
        round_quantity(resources[name], name) + ("" if name == MEMORY else f" {label(name)}")
        for name in gpus_first(resources)
    )


def plain_state(job: JobReport) -> str:
    """What people call it: a job whose tasks all wait is waiting, even if it has run before."""
    if job.outcome:
        return job.outcome
    if job.waiting and not job.running:
        return "waiting"
    return "finished" if job.state in ("completing", "completed") else job.state
