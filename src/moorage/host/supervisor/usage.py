"""Measures a task's CPU time and peak memory."""

from collections.abc import Iterable, Sequence
from resource import struct_rusage

from moorage.host.supervisor import linux
from moorage.host.supervisor.messages import Usage

FIRST_SAMPLE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10


class UsageMeter:
    """The kernel reports each process's own peak at its end. What several hold together can only be sampled."""

    def __init__(self, started: float) -> None:
        self.sample_at = started + FIRST_SAMPLE_SECONDS
        self._started = started
        self._peak_memory = 0
        self._ended_cpu_seconds = 0.0

    def add_ended(self, usages: Iterable[struct_rusage]) -> None:
        for usage in usages:
            self._ended_cpu_seconds += usage.ru_utime + usage.ru_stime
            self.note_memory(usage.ru_maxrss * 1024)

    def note_memory(self, held: int) -> None:
        self._peak_memory = max(self._peak_memory, held)

    def sample(self, pids: Sequence[int], now: float) -> Usage:
        """The pauses grow with the task's age, so a short task is measured and a long one is not disturbed."""
        self.sample_at = now + min((now - self._started) / 2, LONGEST_PAUSE_SECONDS)
        self.note_memory(linux.memory_above(pids, self._peak_memory))
        return Usage(self._peak_memory, self._ended_cpu_seconds + linux.cpu_seconds(pids))

    def total(self) -> Usage:
        return Usage(self._peak_memory, self._ended_cpu_seconds)
