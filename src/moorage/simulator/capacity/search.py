"""Which cluster sizes to replay. More nodes can start fewer jobs in time, so a bisection alone would not do."""

from collections.abc import Callable, Collection, Iterable, Mapping
from math import ceil, log1p

_GRID = 7
_BATCH = 4
"""Sizes replayed at once. It does not depend on the number of cores, so neither does the answer."""
_ESTIMATES = 3
_CLEAR_MISSES_IN_A_ROW = 3
_CLEAR_MISS = 1.1
"""So many times the late jobs that the target allows."""

Replay = Callable[[Collection[int]], Mapping[int, int]]
"""From sizes to the number of late jobs on each."""


class Search:
    def __init__(self, replay: Replay, allowed_late: int, smallest: int, largest: int) -> None:
        self.late: dict[int, int] = {}
        self._replay = replay
        self._allowed = allowed_late
        self._smallest = smallest
        self._largest = largest

    @property
    def fewest(self) -> int | None:
        return min((size for size, late in self.late.items() if late <= self._allowed), default=None)

    @property
    def is_exhaustive(self) -> bool:
        """Whether every size below the answer was replayed."""
        return self.fewest is not None and all(size in self.late for size in range(self._smallest, self.fewest))

    def run(self, low: float, high: float, exhaustive_up_to: float) -> None:
        """The answer is expected between `low` and `high`."""
        low, high = max(low, 1), min(max(high, low, 1), self._largest)
        if low > exhaustive_up_to:
            # Each replay is long, so none is spent on the ends of the curve.
            grid = [low * (high / low) ** (step / (_BATCH + 1)) for step in range(1, _BATCH + 1)]
        else:
            grid = [low / 2, *(low * (high / low) ** (step / (_GRID - 1)) for step in range(_GRID))]
        self._try(ceil(round(size, 6)) for size in grid)
        self._grow()
        if self.fewest is None:
            return
        if low > exhaustive_up_to:
            self._try_estimates()
        self._narrow()
        if self.fewest <= exhaustive_up_to:
            self._try(range(self._smallest, self.fewest + 3))
        self._look_below()

    def _try(self, sizes: Iterable[int]) -> None:
        self.late |= self._replay(sorted({min(size, self._largest) for size in sizes} - self.late.keys()))

    def _grow(self) -> None:
        """Double the cluster until the target is met, or two doublings in a row help no job."""
        while self.fewest is None and (size := max(self.late)) < self._largest:
            before = min(self.late.values())
            self._try([2 * size, 4 * size])
            if min(self.late.values()) == before:
                return

    def _last_failing(self, passing: int) -> int:
        return max((size for size in self.late if size < passing), default=self._smallest - 1)

    def _try_estimates(self) -> None:
        """Late jobs tend to fall by a like factor with each node, which says about where the target is met."""
        for _ in range(_ESTIMATES):
            passing = self.fewest or 0
            if (failing := self._last_failing(passing)) not in self.late:
                return
            before, target, after = map(log1p, (self.late[failing], self._allowed, self.late[passing]))
            size = failing + ceil((passing - failing) * (before - target) / (before - after))
            self._try([size - 1, size])

    def _narrow(self) -> None:
        while self.fewest is not None:
            passing = self.fewest
            failing = self._last_failing(passing)
            if passing - failing == 1:
                return
            self._try(failing + ceil((passing - failing) * step / (_BATCH + 1)) for step in range(1, _BATCH + 1))

    def _look_below(self) -> None:
        """Go down from the answer until several sizes in a row clearly miss."""
        size, clear_misses = self.fewest or 0, 0
        while size > self._smallest and clear_misses < _CLEAR_MISSES_IN_A_ROW:
            size -= 1
            if size not in self.late:
                self._try(range(max(self._smallest, size - 1), size + 1))
            clear_misses = clear_misses + 1 if self.late[size] > _CLEAR_MISS * self._allowed else 0
