"""An index of the nodes that may suit a class of shapes, best first, which is brought up to date only when read."""

from collections import deque
from collections.abc import Iterable
from heapq import heappop, heappush

from msgspec import Struct

from moorage.engine.constraints.filters import Filter
from moorage.engine.constraints.node_filter import NodeFilter
from moorage.engine.constraints.node_rules import preference
from moorage.engine.placement.rejected_nodes import RejectedNodes
from moorage.engine.state.node import Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand

_STALE_ENTRIES = 64


class Entry(Struct, order=True):
    """A node's place in the index. The lowest is the best."""

    penalty: int
    rank: float
    name: str
    node: Node
    is_stale: bool = False
    """Its node has been listed again, with a better rank."""


class NodeIndex:
    """The nodes that pass a filter and have at least `floor` free.

    A node that has become better is in the node set's change log. One that has become worse is noticed when it
    reaches the top, so a placement costs nothing in the indexes that are not being read.

    With a `wider` filter than the sample's own, the reader must test each node that it takes.
    """

    __slots__ = (
        "_change_seq",
        "_floor",
        "_heap",
        "_listed",
        "_node_set",
        "_run",
        "_sample",
        "_search",
        "_skipped",
        "_top",
        "rejected",
        "size",
        "wider",
    )

    def __init__(self, node_set: NodeSet, sample: Shape, floor: Demand, wider: NodeFilter | None) -> None:
        self.wider = wider
        self._node_set = node_set
        self._sample = sample
        self._floor = floor
        self._top: Entry | None = None
        """The lowest entry, if it has been looked for. The others are in `_run` or `_heap`."""
        self._run: deque[Entry] = deque()
        """Entries that came in ascending order, and so need no heap. Equal nodes that take turns all come so."""
        self._heap: list[Entry] = []
        self._listed: dict[Node, Entry] = {}
        self._change_seq = node_set.change_seq
        self._skipped: list[Node] = []
        self._search: object = None
        self.rejected: RejectedNodes[Entry] | None = None
        nodes = node_set.candidates(sample) if sample.filter else node_set.nodes.values()
        self.size = len(nodes)
        self._list(nodes)
        self._sort()

    def empty_copy(self) -> "NodeIndex":
        return NodeIndex(self._node_set, self._sample, self._floor, self.wider)

    def rewind(self, search: object = None) -> None:
        """Bring back the nodes that were passed over, unless the same search goes on, which they would fail again."""
        if self._skipped and (search is None or search != self._search):
            self._list(self._skipped)
            self._skipped = []
        self._search = search

    def first(self) -> Entry | None:
        if self._change_seq != self._node_set.change_seq:
            self._catch_up()
        entry, heap, run, floor = self._top, self._heap, self._run, self._floor
        while True:
            if entry is not None and not entry.is_stale:
                node = entry.node
                if floor.types and not floor.fits(node.free):
                    self._listed.pop(node, None)
                elif entry.rank == node.rank:
                    self._top = entry
                    return entry
                else:
                    entry.rank = node.rank
                    if run and entry < run[-1]:
                        heappush(heap, entry)
                    else:
                        run.append(entry)
            if heap and not (run and run[0] < heap[0]):
                entry = heappop(heap)
            elif run:
                entry = run.popleft()
            else:
                self._top = None
                return None

    def review(self, excludes: Filter | None) -> None:
        """Have `first_admitted` apply this filter."""
        # A node that changes while it is in `rejected` is listed anew, and so can be in there many times.
        if self.rejected and self.rejected.size > 4 * len(self._node_set.nodes):
            self.rejected = None
            self._list(self._node_set.nodes.values())
        if excludes and not self.rejected:
            self.rejected = RejectedNodes()
        if self.rejected:
            self.rejected.review(excludes)

    def first_admitted(self) -> Entry | None:
        return self.rejected.first(self) if self.rejected else self.first()

    def drop_first(self) -> Node:
        assert self._top
        node, self._top = self._top.node, None
        del self._listed[node]
        return node

    def put_back(self, entry: Entry) -> None:
        self._list((entry.node,))

    def pass_over(self) -> None:
        """Hide the first node until the next search, or until it gains capacity."""
        self._skipped.append(self.drop_first())
        if len(self._skipped) > 2 * len(self._node_set.nodes):
            self._skipped = list(dict.fromkeys(self._skipped))

    def _catch_up(self) -> None:
        node_set = self._node_set
        if node_set.has_forgotten(self._change_seq):
            self._listed.clear()  # Nodes may have been removed meanwhile.
            self._sort()
        self._list(node_set.changed_since(self._change_seq))
        self._change_seq = node_set.change_seq

    def _list(self, nodes: Iterable[Node]) -> None:
        heap, listed, sample = self._heap, self._listed, self._sample
        floor = self._floor
        if self._top is not None:
            heappush(heap, self._top)
            self._top = None
        for node in nodes:
            if floor.types and not floor.fits(node.free) and node.registered:
                continue  # If it is listed, it is dropped when it reaches the top.
            if node.accepts_any and sample.filter is None:
                penalty: int | None = 0
            elif self.wider:
                penalty = -preference(sample.constraints, node) if node.passes(self.wider) else None
            else:
                penalty = node.penalty(sample)
            if node in listed:
                old = listed[node]
                if old.rank <= node.rank and old.penalty == penalty:
                    continue
                old.is_stale = True
                del listed[node]
            if penalty is not None:
                listed[node] = entry = Entry(penalty, node.rank, node.id, node)
                heappush(heap, entry)
        if len(heap) + len(self._run) > 2 * len(listed) + _STALE_ENTRIES:
            self._sort()

    def _sort(self) -> None:
        self._top, self._run, self._heap = None, deque(sorted(self._listed.values())), []
