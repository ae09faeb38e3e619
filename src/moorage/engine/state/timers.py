"""Things to do at a later time."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf


class Timers:
    """A timer is never cancelled. It says whether it is still `wanted`, so that a dead one wakes nobody."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Callable[[], bool], Callable[[], None]]] = []
        self._count = 0
        self._tidy_at = 1024

    def add(self, at: float, wanted: Callable[[], bool], action: Callable[[], None]) -> None:
        if len(self._heap) > self._tidy_at:
            self._heap = [timer for timer in self._heap if timer[2]()]
            heapify(self._heap)
            self._tidy_at = 2 * len(self._heap) + 1024
        self._count += 1
        heappush(self._heap, (at, self._count, wanted, action))

    def next_due(self) -> float:
        heap = self._heap
        while heap and not heap[0][2]():
            heappop(heap)
        return heap[0][0] if heap else inf

    def fire(self, now: float) -> bool:
        """Run those that are due, and say whether there were any."""
        fired = False
        while self._heap and self._heap[0][0] <= now:
            _, _, wanted, action = heappop(self._heap)
            if wanted():
                action()
                fired = True
        return fired
