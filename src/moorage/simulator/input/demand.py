"""What jobs would hold over time if none of them waited."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise


class Demand:
    def __init__(self, holds: Iterable[tuple[float, float | None, float]], begin: float, end: float) -> None:
        """`holds` are each a start, a duration (None is for ever) and an amount, all between `begin` and `end`."""
        changes = defaultdict[float, float](float, {begin: 0, end: 0})
        for start, duration, amount in holds:
            changes[start] += amount
            changes[end if duration is None else start + duration] -= amount
        seconds_at, level = defaultdict[float, float](float), 0.0
        for time, following in pairwise(sorted(changes)):
            level += changes[time]
            seconds_at[level] += following - time
        self._levels = sorted(seconds_at)
        self._seconds_up_to = list(accumulate(map(seconds_at.__getitem__, self._levels)))
        self.mean = sum(level * seconds for level, seconds in seconds_at.items()) / (end - begin)

    def covering(self, fraction: float) -> float:
        """The least amount that is enough for this fraction of the time."""
        return round(self._levels[bisect_left(self._seconds_up_to, fraction * self._seconds_up_to[-1])], 6)
