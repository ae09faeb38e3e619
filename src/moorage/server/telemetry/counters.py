"""The counters behind the metrics. They are plain integers, because every decision updates them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from moorage.engine.views.queues import QueueReader

_WAIT_BOUNDS = (0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86_400, 7 * 86_400)
_LATENCY_BOUNDS = (0.0001, 0.001, 0.01, 0.1, 1, 10, 100, 1000)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Counters:
    def __init__(self) -> None:
        self.jobs = Counter[str]()
        """By the state that they reached."""
        self.tasks = Counter[str]()
        self.evictions = Counter[str]()
        self.aligned = Counter[bool]()
        self.nodes = Counter[str]()
        self.queues: dict[QueueReader, Counter[str]] = {}
        """Job and task counts for each queue that still exists."""
        self.waits = Histogram(_WAIT_BOUNDS)
        self.slices = Histogram(_LATENCY_BOUNDS)
        self.starts = Histogram(_LATENCY_BOUNDS)
        self.preemptions = Histogram(_LATENCY_BOUNDS)
