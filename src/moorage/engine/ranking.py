"""An index of the nodes that may suit a class of shapes, best first, which is brought up to date only when read."""

from collections import deque
from collections.abc import Iterable
from heapq import heapify, heappop, heappush, heapreplace

from moorage.engine.constraints.gate import Gate
from moorage.engine.constraints.pens import Pens
from moorage.engine.fleet import Fleet, Node
from moorage.engine.shapes import Shape
from moorage.engine.vectors import Demand

Entry = tuple[int, float, str, Node]
"""A node's penalty, rank and name: the order of choice."""


class Ranking:
    """The nodes that pass a filter and have at least `floor` free.

    A node that has become better is in the fleet's change log. One that has become worse is found out when it
    reaches the top, so a placement costs nothing in the rankings that are not being read.
    """

    __slots__ = (
        "_aside",
        "_fleet",
        "_floor",
        "_heap",
        "_listed",
        "_position",
        "_probe",
        "_run",
        "_sample",
        "_search",
        "_types",
        "pens",
        "size",
    )

    def __init__(self, fleet: Fleet, sample: Shape, floor: Demand) -> None:
        self._fleet = fleet
        self._sample = sample
        self._floor = floor
        self._probe, self._types = floor.probe, floor.types
        self._heap: list[Entry] = []
        self._run: deque[Entry] = deque()
        """Entries that came in ascending order, and so need no heap. Equal nodes that take turns all come so."""
        self._listed: dict[Node, Entry] = {}
        self._position = fleet.position
        self._aside: list[Node] = []
        self._search: object = None
        self.pens: Pens[Entry] | None = None
        nodes = fleet.candidates(sample) if sample.selector else fleet.nodes.values()
        self.size = len(nodes)
        self._list(nodes)

    def twin(self) -> "Ranking":
        return Ranking(self._fleet, self._sample, self._floor)

    def rewind(self, search: object = None) -> None:
        """Bring back the nodes that were passed over, unless the same search goes on, which they would fail again."""
        if self._aside and (search is None or search != self._search):
            self._list(self._aside)
            self._aside = []
        self._search = search

    def first(self) -> Entry | None:
        heap, run, listed = self._heap, self._run, self._listed
        if self._position != self._fleet.position:
            self._catch_up()
        while heap or run:
            if not heap:
                heap.append(run.popleft())
            entry = heap[0]
            node = entry[3]
            if listed.get(node) is not entry:
                heappop(heap)
            elif self._types and (node.free + self._probe) & self._types != self._types:
                heappop(heap)
                del listed[node]
            elif entry[1] != node.rank:
                listed[node] = entry = entry[0], node.rank, entry[2], node
                if run and entry < run[-1]:
                    heapreplace(heap, entry)
                else:
                    heappop(heap)
                    run.append(entry)
            elif run and run[0] < entry:
                heappush(heap, run.popleft())
            else:
                return entry
        return None

    def review(self, gate: Gate | None) -> None:
        """Have `first_admitted` judge by this gate."""
        # A node that changes while it is in a pen is listed anew, and may so be penned many times over.
        if self.pens and self.pens.size > 4 * len(self._fleet.nodes):
            self.pens = None
            self._list(self._fleet.nodes.values())
        if gate and not self.pens:
            self.pens = Pens()
        if self.pens:
            self.pens.review(gate)

    def first_admitted(self) -> Entry | None:
        return self.pens.first(self) if self.pens else self.first()

    def drop_first(self) -> Node:
        node = heappop(self._heap)[3]
        del self._listed[node]
        return node

    def put_back(self, entry: Entry) -> None:
        self._list((entry[3],))

    def pass_over(self) -> None:
        """Hide the first node until the next search, or until it gains room."""
        self._aside.append(self.drop_first())
        if len(self._aside) > 2 * len(self._fleet.nodes):
            self._aside = list(dict.fromkeys(self._aside))

    def _catch_up(self) -> None:
        fleet = self._fleet
        if fleet.has_forgotten(self._position):
            self._listed.clear()  # Nodes may have been removed meanwhile.
        self._list(fleet.changed_since(self._position))
        self._position = fleet.position

    def _list(self, nodes: Iterable[Node]) -> None:
        heap, listed, sample = self._heap, self._listed, self._sample
        probe, types = self._probe, self._types
        for node in nodes:
            if (types and (node.free + probe) & types != types) or (penalty := node.penalty(sample)) is None:
                if node in listed:
                    del listed[node]
            elif (old := listed.get(node)) is None or old[1] != node.rank or old[0] != penalty:
                listed[node] = entry = penalty, node.rank, node.id, node
                heappush(heap, entry)
        if len(heap) + len(self._run) > 2 * len(listed) + 64:
            self._run.clear()
            heap[:] = listed.values()
            heapify(heap)
