"""Counts that can be changed in a plan."""

from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


class OverlayCounter(dict[K, int]):
    """Counts by key; a missing key counts zero. One made over a `base` reads through to it and never changes it."""

    __slots__ = ("_base", "falls", "occupied", "rises")

    def __init__(self, base: "OverlayCounter[K] | None" = None) -> None:
        self._base = base
        self.occupied: int = 0 if base is None else base.occupied
        """How many keys count above zero."""
        self.rises = self.falls = 0
        """How often a count has changed."""

    # Counters are equal only to themselves, because `rises` and `falls` mean nothing across two of them.
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __missing__(self, key: K) -> int:
        return 0 if self._base is None else self._base[key]

    def merged(self) -> dict[K, int]:
        """The counts that may differ from zero, with those of the base."""
        return self if self._base is None else self._base.merged() | self

    def change(self, key: K, by: int) -> int:
        """Returns the new count."""
        before = self[key]
        self[key] = after = before + by
        self.occupied += (after > 0) - (before > 0)
        if by > 0:
            self.rises += 1
        else:
            self.falls += 1
        if not after and self._base is None:
            del self[key]
        return after


def adjust(counts: dict[K, int], key: K, by: int) -> None:
    """Change a signed count, keeping no zeros."""
    if total := counts.get(key, 0) + by:
        counts[key] = total
    else:
        counts.pop(key, None)
