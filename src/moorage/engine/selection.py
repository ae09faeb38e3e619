"""Some of the lines, open or parked, that can be read in order without touching the others."""

from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace

from moorage.engine.lines import Branch, Entry, Line, owner_of


class Selection:
    """A reading goes on while the root's `epoch` lasts, and then begins again."""

    __slots__ = ("_bound", "_epoch", "_heaps", "_root", "members")

    def __init__(self, root: Branch) -> None:
        self._root = root
        self._epoch = -1
        self.members: dict[Branch, dict[Branch | Line, None]] = {}
        self._heaps: dict[Branch, list[Entry]] = {}
        """Made for the branches that a reading gets to."""
        self._bound: list[Entry] | None = []
        """No unread line is ahead of this place. None if all have been read."""

    def __bool__(self) -> bool:
        return bool(self.members)

    def __contains__(self, line: Line) -> bool:
        return line in self.members.get(line.branch, ())

    def by_leaf(self) -> Iterator[list[Line]]:
        found = ([item for item in members if isinstance(item, Line)] for members in self.members.values())
        return filter(None, found)

    def add(self, line: Line) -> None:
        self._epoch = -1
        item: Branch | Line = line
        branch: Branch | None = line.branch
        while branch and branch not in self.members:
            self.members[branch] = {item: None}
            item, branch = branch, branch.parent
        if branch:
            self.members[branch][item] = None

    def discard(self, line: Line) -> None:
        item: Branch | Line = line
        branch: Branch | None = line.branch
        while branch and item in (members := self.members.get(branch, {})):
            del members[item]
            if members:
                return
            del self.members[branch]
            item, branch = branch, branch.parent

    def read(self, place: list[Entry] | None, now: float) -> Line | None:
        """The first unread line, if that is ahead of `place`. Every line is ahead of None."""
        if self._epoch != self._root.epoch:
            self._epoch, self._heaps, self._bound = self._root.epoch, {}, []
        elif self._bound is None or (place is not None and self._bound >= place):
            return None
        line = self._first(self._root, now)
        if line is None:
            self._bound = None
            return None
        self._bound = line.place()
        if place is not None and self._bound >= place:
            return None
        heappop(self._heaps[line.branch])
        return line

    def skip(self, leaf: Branch) -> None:
        """Count the rest of a leaf as read."""
        # A parent that a reload has made a leaf keeps its children while they have jobs.
        heap = self._heaps[leaf]
        heap[:] = sorted([entry for entry in heap if type(entry[5]) is Branch]) if leaf.queue.children else ()

    def _first(self, branch: Branch, now: float) -> Line | None:
        members = self.members.get(branch, {})
        heap = self._heaps.get(branch)
        if heap is None:
            heap = self._heaps[branch] = [member.key for member in members]
            heapify(heap)
        while heap:
            item = owner_of(heap[0])
            if item not in members:
                heappop(heap)
            elif item.key is not heap[0]:
                heapreplace(heap, item.key)
            elif isinstance(item, Line):
                if not item.has_drifted(now):
                    return item
            elif line := self._first(item, now):
                return line
            else:
                heappop(heap)
        return None
