"""Use over time, in bounded memory: recent samples lie close together and old ones far apart."""

from bisect import bisect_right

from msgspec import Struct

from moorage.engine.views.partitions import PartitionReader
from moorage.model.resources import Resources

# The gap between two kept samples is at most about this share of their age.
_RESOLUTION = 1 / 150
_THIN_AFTER = 500
MAX_QUEUES = 100


class Sample(Struct, frozen=True, gc=False):
    """How a partition was used from `at` until the next sample."""

    at: float
    capacity: Resources
    used: dict[str, Resources]
    """By queue. Idle queues are left out, and so are the deepest of very many."""


class Timeline:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._thin_at = _THIN_AFTER

    def sample(self, partition: PartitionReader, now: float) -> None:
        used, capacity = partition.used_by_queue(MAX_QUEUES), partition.capacity
        if self._samples:
            # What has not changed is shared with the previous sample.
            before = self._samples[-1].used
            used = {path: before[path] if before.get(path) == amounts else amounts for path, amounts in used.items()}
        if self._samples or capacity or any(used.values()):
            self.add(Sample(now, capacity, used))

    def add(self, sample: Sample) -> None:
        if self._samples and self._samples[-1].at == sample.at:
            self._samples.pop()
        if self._samples:
            last = self._samples[-1]
            if (last.capacity, last.used) == (sample.capacity, sample.used):
                return
        self._samples.append(sample)
        if len(self._samples) >= self._thin_at:
            self._thin(sample.at)

    def since(self, start: float) -> list[Sample]:
        """The sample in force at `start`, and all later ones."""
        return self._samples[max(0, bisect_right(self._samples, start, key=lambda sample: sample.at) - 1) :]

    def _thin(self, now: float) -> None:
        # A sample that was soon replaced goes; one that held for long stays, however close it is to the one before.
        kept = [self._samples[-1]]
        for sample in reversed(self._samples[1:-1]):
            if kept[-1].at - sample.at >= (now - sample.at) * _RESOLUTION:
                kept.append(sample)
        self._samples = [self._samples[0], *reversed(kept)]
        self._thin_at = len(self._samples) + _THIN_AFTER
