"""A limit on how many failed preemptors of a leaf are retried in one round.

Most failures rule out many classes, and most changes release few. Where neither holds, as with gangs that have rules
between tasks, each end would bring a search for every class that waits. Such a leaf retries its first class in every
round, and the others in turn.
"""

from math import inf

from msgspec import Struct

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.pending.class_index import ClassIndex
from moorage.engine.pending.classes import QueueHeap

MAX_RETRIES = 16
"""In one round. A leaf that needs more takes turns, until each class has had one."""
RETRIES_IN_TURN = 2
RETRIES_PER_SECOND = 1


class _Turns(Struct):
    latest: float
    """When the leaf last reached its limit."""
    taken: Bitmap = 0


class RetryLimit:
    def __init__(self, index: ClassIndex) -> None:
        self._index = index
        self.skipped: Bitmap = 0
        """In this round."""
        self._tried: Bitmap = 0
        """A class's first search is never put off."""
        self._retries: dict[QueueHeap, int] = {}
        self._at_limit: set[QueueHeap] = set()
        self._turns: dict[QueueHeap, _Turns] = {}

    def note_failure(self, leaf: QueueHeap, searched: Bitmap, failing: Bitmap, now: float) -> None:
        was_tried, self._tried = self._tried & searched, self._tried | failing
        if not was_tried:
            return
        self._retries[leaf] = retries = self._retries.get(leaf, 0) + 1
        limit = MAX_RETRIES
        if turns := self._turns.get(leaf):
            limit = min(limit, RETRIES_IN_TURN + int((now - turns.latest) * RETRIES_PER_SECOND))
            turns.taken |= failing
            self.skipped |= turns.taken
        if retries >= limit:
            self._turns.setdefault(leaf, _Turns(now)).latest = now
            self._at_limit.add(leaf)
            self.skipped |= self._tried & self._index.order.in_leaf(leaf)

    def end_round(self, is_complete: bool, now: float) -> float:
        """Returns when the classes that have been skipped need another round."""
        due = now + MAX_RETRIES / RETRIES_PER_SECOND if self.skipped else inf
        if is_complete:
            self._turns = {leaf: turns for leaf, turns in self._turns.items() if leaf in self._at_limit}
        self.skipped, self._retries, self._at_limit = 0, {}, set()
        return due

    def forget(self, slots: Bitmap) -> None:
        self._tried = except_for(self._tried, slots)
        self.skipped = except_for(self.skipped, slots)
        for turns in self._turns.values():
            turns.taken = except_for(turns.taken, slots)
