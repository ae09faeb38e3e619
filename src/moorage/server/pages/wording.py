"""Numbers and times as the pages write them."""

import time

from msgspec import Struct

from moorage.model.quantity import GPU, MEMORY, VCORE, round_quantity
from moorage.model.reasons import Cause, Drained, Held
from moorage.model.resources import Resources
from moorage.model.text.durations import describe_duration
from moorage.model.text.periods import format_moment
from moorage.model.text.wording import gpus_first
from moorage.model.topology import is_gpu
from moorage.model.views import JobReport

_LABELS = {VCORE: "CPU", MEMORY: "Memory", GPU: "GPU"}
_STATE_NAMES = {
    "gated": "Held back",
    "promised": "Nominated",
    "held": "Placeholder",
    "leaving": "Stopping",
    "unknown": "End not seen",
}
_LONGEST_SIMULATION = 1e9
"""A later time is a date, as in a live server or its recording."""


class Clock(Struct, frozen=True):
    now: float

    def at(self, moment: float) -> str:
        if self.now < _LONGEST_SIMULATION:
            return describe_duration(moment)
        day = "%Y-%m-%d " if abs(moment - self.now) > 6 * 3600 else ""
        return time.strftime(f"{day}%H:%M:%S %Z", time.localtime(min(moment, 2**37)))

    def date(self, moment: float) -> str:
        return self.at(moment) if self.now < _LONGEST_SIMULATION else format_moment(moment)

    def since(self, start: float, end: float | None) -> str:
        return describe_duration(max(0, (self.now if end is None else end) - start))

    def relative(self, moment: float) -> str:
        gap = abs(moment - self.now)
        if gap < 0.5:
            return "now"
        span = describe_duration(gap if gap < 300 else round(gap / 60) * 60)
        return f"in {span}" if moment > self.now else f"{span} ago"


def label(resource: str) -> str:
    return _LABELS.get(resource, resource)


def device_kind(resource: str) -> str:
    return "GPU" if is_gpu(resource) else resource.rpartition("/")[2]


def amounts(resources: Resources) -> str:
    return ", ".join(
        round_quantity(resources[name], name) + ("" if name == MEMORY else f" {label(name)}")
        for name in gpus_first(resources)
    )


def awaits_a_person(cause: Cause) -> bool:
    """Whether the wait lasts until a release or a resume, whatever the time limits of what runs."""
    return isinstance(cause, Held) or (isinstance(cause, Drained) and not cause.blocker)


def state_name(state: str) -> str:
    return _STATE_NAMES.get(state) or state.replace("-", " ").capitalize()


def task_counts(job: JobReport) -> str:
    counts = {"running": job.running, "waiting": job.waiting, "completed": job.completed, "failed": job.failed}
    return ", ".join(f"{count:,}\N{NO-BREAK SPACE}{state}" for state, count in counts.items() if count)
