"""Which lines are worth a visit. A line is open, or it is parked on what stopped it and costs nothing."""

from heapq import heappop

from moorage.engine.pending.heaps import PendingClass, QueueHeap, Waitlist
from moorage.engine.pending.ordered_subset import OrderedSubset
from moorage.engine.state.shapes import Shape

# Freed capacity seldom holds more, so a shape with more blocked classes activates each only when its turn has come.
MAX_LINES_OPENED = 32


class ActiveSet:
    def __init__(self, root: QueueHeap) -> None:
        self._root = root
        self.moved: dict[QueueHeap, None] = {}
        """Leaves whose paths have yet to be ranked again. Many changes to one leaf then cost one index."""
        self.hopeful = 0
        """How many open lines have a shape that is not known to fit nowhere."""
        self.urgent: Waitlist = {}
        """Open lines that must be visited even if their shape fits nowhere, to preempt or to start a timeout."""
        self.full_shapes: dict[Shape, None] = {}
        self.crowds: dict[Shape, OrderedSubset] = {}
        """The parked lines of shapes that may fit again."""

    def first(self, now: float) -> PendingClass | None:
        """The first open line that is worth a visit. Those ahead of it, whose shapes fit nowhere, are parked."""
        while self.moved:
            self.moved.popitem()[0].rerank()
        branch = self._root
        while True:
            if heap := branch.heap:
                entry = heap[0]
                item = entry[3]
                if type(item) is QueueHeap:
                    if item.entry is entry:
                        branch = item
                    else:
                        heappop(heap)
                    continue
                line: PendingClass = item.pending_class
                if line.entry is not entry:
                    heappop(heap)
                elif line.shape.full and line not in self.urgent:
                    self.close(line)
                    join(line, line.shape.parked)
                    heappop(heap)
                elif line.fairness_key is None or not line.has_drifted(now):
                    return line
            elif branch.parent:
                branch.entry, branch = None, branch.parent
            else:
                return None

    def first_with_crowds(self, now: float) -> PendingClass | None:
        """The same, once the crowds have let out whatever would come before it."""
        first = self.first(now)
        for shape, crowd in list(self.crowds.items()):
            if line := next(crowd.read(first, now), None):
                crowd.discard(line)
                self.open(line)
                first = line
            if not crowd:
                del self.crowds[shape]
                shape.crowd = None
        return first

    def open(self, line: PendingClass, urgent: bool = False) -> None:
        """Give a new or parked line its place in the order."""
        if urgent and (line.may_preempt or line.has_gang_timeout):
            self.urgent[line] = None
        if line.entry is not None:
            return
        shape = line.shape
        shape.open_lines += 1
        if not shape.full:
            self.hopeful += 1
        branch = line.branch
        line.entry = line.key
        branch.push(line.key)
        # All the way up: a queue that has empty can still have its entry when its parent has lost its own.
        while (parent := branch.parent) is not None:
            if branch.entry is None:
                branch.entry = branch.key
                parent.push(branch.key)
            branch = parent

    def close(self, line: PendingClass) -> None:
        """Take a line out of the order. It comes back when a waitlist that it has joined is woken."""
        if self.urgent:
            self.urgent.pop(line, None)
        if line.entry is not None:
            line.entry = None
            shape = line.shape
            shape.open_lines -= 1
            if not shape.full:
                self.hopeful -= 1

    def forget(self, line: PendingClass) -> None:
        """The line is empty."""
        self.close(line)
        for waitlist in line.waitlists.values():
            waitlist.pop(line, None)
        if (crowd := line.shape.crowd) is not None:
            crowd.discard(line)

    def wake(self, waitlist: Waitlist) -> None:
        for line in waitlist:
            self.open(line, urgent=True)
        waitlist.clear()

    def mark_full(self, shape: Shape) -> None:
        """The shape fits nowhere, so its open lines no longer give a reason to go on."""
        shape.full = True
        self.full_shapes[shape] = None
        self.hopeful -= shape.open_lines
        self.crowds.pop(shape, None)

    def mark_hopeful(self, shape: Shape) -> None:
        shape.full = False
        del self.full_shapes[shape]
        self.hopeful += shape.open_lines
        if shape.crowd or len(shape.parked) > MAX_LINES_OPENED:
            crowd = self.crowds[shape] = shape.crowd = shape.crowd or OrderedSubset(self._root)
            for line in shape.parked:
                crowd.add(line)
        else:
            shape.crowd = None
            for line in shape.parked:
                self.open(line)
        shape.parked.clear()


def join(line: PendingClass, waitlist: Waitlist) -> None:
    waitlist[line] = None
    line.waitlists[id(waitlist)] = waitlist
