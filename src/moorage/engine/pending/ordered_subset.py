"""Some of the lines, open or parked, that can be read in order without touching the others."""

from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from math import inf
from operator import attrgetter

from moorage.engine.pending.heaps import Entry, PendingClass, QueueHeap, owner_of

_LAST: Entry = 2**32, inf, (), None
_key = attrgetter("key")


class OrderedSubset:
    """A reading goes on while the root's `epoch` lasts, and then begins again."""

    __slots__ = ("_epoch", "_heaps", "_root", "members")

    def __init__(self, root: QueueHeap) -> None:
        self._root = root
        self._epoch = -1
        self.members: dict[QueueHeap, dict[QueueHeap | PendingClass, None]] = {}
        self._heaps: dict[QueueHeap, list[Entry]] = {}
        """Made for the branches that a reading gets to."""

    def __bool__(self) -> bool:
        return bool(self.members)

    def __contains__(self, line: PendingClass) -> bool:
        return line in self.members.get(line.branch, ())

    def by_leaf(self) -> Iterator[list[PendingClass]]:
        found = ([item for item in members if isinstance(item, PendingClass)] for members in self.members.values())
        return filter(None, found)

    def add(self, line: PendingClass) -> None:
        self._epoch = -1
        item: QueueHeap | PendingClass = line
        branch: QueueHeap | None = line.branch
        while branch and branch not in self.members:
            self.members[branch] = {item: None}
            item, branch = branch, branch.parent
        if branch:
            self.members[branch][item] = None

    def discard(self, line: PendingClass) -> None:
        item: QueueHeap | PendingClass = line
        branch: QueueHeap | None = line.branch
        while branch and item in (members := self.members.get(branch, {})):
            del members[item]
            if members:
                return
            del self.members[branch]
            item, branch = branch, branch.parent

    def read(self, limit: PendingClass | None, now: float) -> Iterator[PendingClass]:
        """In order, the unread lines that are ahead of `limit`, or all of them."""
        if self._epoch != self._root.epoch:
            self._epoch, self._heaps = self._root.epoch, {}
        branch = self._root
        if limit is None:
            yield from self._read(branch, _LAST, now)
            return
        for child in limit.branch.path:
            if (heap := self._heaps.get(branch)) is None or (heap and heap[0] < child.key):
                yield from self._read(branch, child.key, now)
            if child not in self.members:
                return
            branch = child
        yield from self._read(branch, limit.key, now)

    def skip(self, leaf: QueueHeap) -> None:
        """Count the rest of a leaf as read."""
        heap = self._heaps[leaf]
        if leaf.queue.children:  # A parent that a reload has made a leaf keeps them while they have jobs.
            heap[:] = sorted([entry for entry in heap if type(entry[3]) is QueueHeap])
        else:
            heap.clear()

    def _read(self, branch: QueueHeap, limit: Entry, now: float) -> Iterator[PendingClass]:
        members = self.members.get(branch, {})
        heap = self._heaps.get(branch)
        if heap is None:
            heap = self._heaps[branch] = list(map(_key, members))
            heapify(heap)
        while heap and (entry := heap[0]) < limit:
            item = owner_of(entry)
            if item not in members:
                heappop(heap)
            elif item.key is not entry:
                heapreplace(heap, item.key)
            elif isinstance(item, QueueHeap):
                yield from self._read(item, _LAST, now)
                heappop(heap)
            elif item.fairness_key is None or not item.has_drifted(now):
                heappop(heap)
                yield item
