"""Use over time, in bounded memory: recent samples lie close together and old ones far apart."""

from bisect import bisect_right
from collections.abc import Callable

from moorage.engine.views.partitions import PartitionReader
from moorage.model.views import Sample

# The gap between two kept samples is at most about this share of their age.
_RESOLUTION = 1 / 150
_THIN_AFTER = 500
MAX_QUEUES = 100


class Timeline:
    """`on_change` is called with the time of each sample that is added, and with None for one that is dropped."""

    def __init__(self, on_change: Callable[[float, Sample | None], None]) -> None:
        self.has_stored_samples = False
        self._on_change = on_change
        self._samples: list[Sample] = []
        self._thin_at = _THIN_AFTER

    def sample(self, partition: PartitionReader, now: float) -> None:
        used, capacity = partition.used_by_queue(MAX_QUEUES), partition.capacity
        if self._samples or capacity or any(used.values()):
            self.add(Sample(now, capacity, used))

    def add(self, sample: Sample) -> None:
        if self._samples:
            last = self._samples[-1]
            if (last.capacity, last.used) == (sample.capacity, sample.used):
                return
            if last.at == sample.at:
                self._samples.pop()
        self._samples.append(sample)
        self._on_change(sample.at, sample)
        self._thin_if_due()

    def add_stored(self, stored: list[Sample]) -> None:
        """Put what earlier servers sampled before this one's own samples."""
        self.has_stored_samples = True
        self._samples[:0] = [each for each in stored if not self._samples or each.at < self._samples[0].at]
        self._thin_if_due()

    def since(self, start: float) -> list[Sample]:
        """The sample in force at `start`, and all later ones."""
        return self._samples[max(0, bisect_right(self._samples, start, key=lambda sample: sample.at) - 1) :]

    def _thin_if_due(self) -> None:
        if len(self._samples) < self._thin_at:
            return
        # A sample that was soon replaced goes; one that held for long stays, however close it is to the one before.
        kept = [self._samples[-1]]
        for sample in reversed(self._samples[1:-1]):
            if kept[-1].at - sample.at >= (kept[0].at - sample.at) * _RESOLUTION:
                kept.append(sample)
            else:
                self._on_change(sample.at, None)
        self._samples = [self._samples[0], *reversed(kept)]
        self._thin_at = len(self._samples) + _THIN_AFTER
