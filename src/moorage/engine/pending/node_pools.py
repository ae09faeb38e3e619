"""The indexed classes by the nodes that they may use. A query costs the same however many selectors wait."""

from collections.abc import Hashable, Iterator
from functools import lru_cache

from moorage.engine.bitmaps.slots import Bitmap, Grouping, SlotSet, except_for, union_of
from moorage.engine.constraints.node_filter import ANY_NODE, ANY_NODES, Label, NodeFilter, value_of
from moorage.engine.constraints.overlay_counter import adjust
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import BoundedCache
from moorage.engine.state.shapes import Shape

MAX_EMPTY_POOLS = 32
MAX_INDEXED_VALUES = 32
"""Each value costs a step for each class, so a longer list is tested once on each node instead."""
_NEEDS, _ACCEPTS, _REFUSES = range(3)

_AnyOf = frozenset[NodeFilter]


class _Labels(Grouping[NodeFilter]):
    """The classes by the label values that they list."""

    def __init__(self) -> None:
        super().__init__(_label_keys)
        self._labels: dict[Label, int] = {}

    def allowed_on(self, node: Node, classes: Bitmap) -> Bitmap:
        for label in self._labels:
            value = value_of(label, node)
            closed = except_for(self[_NEEDS, label], self[_ACCEPTS, label, value]) | self[_REFUSES, label, value]
            classes = except_for(classes, closed)
        return classes

    def _group_added(self, key: Hashable) -> None:
        assert isinstance(key, tuple)
        adjust(self._labels, key[1], 1)

    def _group_removed(self, key: Hashable) -> None:
        assert isinstance(key, tuple)
        adjust(self._labels, key[1], -1)


def _label_keys(node_filter: NodeFilter) -> Iterator[Hashable]:
    for label, values in node_filter.accepted:
        yield _NEEDS, label
        yield from ((_ACCEPTS, label, value) for value in values)
    yield from ((_REFUSES, label, value) for label, value in node_filter.refused)


class _Tested:
    """The classes by the rest of their filters, which are few, and are each tested once on a node."""

    def __init__(self) -> None:
        self._slots: dict[_AnyOf, SlotSet] = {}
        self._log: list[tuple[_AnyOf, SlotSet]] = []
        """In the order of their making, empty ones included."""
        self._of_node: dict[Node, tuple[int, list[SlotSet]]] = {}
        """How much of the log each node has been tested against, and the classes that it has failed."""
        self._closed: BoundedCache[Node, Bitmap] = BoundedCache()
        """The union of those classes, until one is added. It may include slots that have been vacated."""
        self._spec_version = -1
        self._compact_at = MAX_EMPTY_POOLS

    def add(self, slot: int, filters: _AnyOf) -> None:
        if filters not in self._slots:
            if len(self._log) >= self._compact_at:
                self._drop_empty()
            self._log.append((filters, self._slots.setdefault(filters, SlotSet())))
        self._slots[filters].add(slot)
        self._closed.clear()

    def remove(self, slot: int, filters: _AnyOf) -> None:
        self._slots[filters].remove(slot)

    def closed_on(self, node: Node, spec_version: int) -> Bitmap:
        if spec_version != self._spec_version:
            self._spec_version, self._of_node, self._closed = spec_version, {}, BoundedCache()
        if node in self._closed:
            return self._closed[node]
        tested, failed = self._of_node.get(node) or (0, [])
        if tested < len(self._log):
            failed += [slots for filters, slots in self._log[tested:] if not any(map(node.passes, filters))]
            self._of_node[node] = len(self._log), failed
        return self._closed.put(node, union_of(failed))

    def _drop_empty(self) -> None:
        self._slots = {filters: slots for filters, slots in self._slots.items() if slots}
        self._log, self._of_node = list(self._slots.items()), {}
        self._compact_at = 2 * len(self._log) + MAX_EMPTY_POOLS


class NodePools:
    def __init__(self) -> None:
        self._by_pool: dict[int, SlotSet] = {}
        self._labels = _Labels()
        self._tested = _Tested()
        self._filtered: Bitmap = 0

    def __getitem__(self, shape: Shape) -> Bitmap:
        """The classes that have the shape's pool."""
        slots = self._by_pool.get(shape.pool)
        return 0 if slots is None else slots.bitmap()

    def add(self, slot: int, shape: Shape) -> None:
        if (slots := self._by_pool.get(shape.pool)) is None:
            slots = self._by_pool[shape.pool] = SlotSet()
        slots.add(slot)
        if shape.node_filters != ANY_NODES:
            indexed, tested = _split(shape.node_filters)
            self._filtered |= 1 << slot
            self._labels.add(slot, indexed)
            self._tested.add(slot, tested)

    def remove(self, slot: int, shape: Shape) -> None:
        if not self._by_pool[shape.pool].remove(slot):
            del self._by_pool[shape.pool]
        if shape.node_filters != ANY_NODES:
            indexed, tested = _split(shape.node_filters)
            self._filtered ^= 1 << slot
            self._labels.remove(slot, indexed)
            self._tested.remove(slot, tested)

    def allowed_on(self, node: Node, classes: Bitmap, spec_version: int) -> Bitmap:
        """Those of the classes whose selectors, tolerations and node affinity admit the node."""
        if not node.accepts_any and not node.passes(ANY_NODE):
            classes &= self._filtered
        if not classes & self._filtered:
            return classes
        closed = self._tested.closed_on(node, spec_version)
        return self._labels.allowed_on(node, except_for(classes, closed & self._filtered) if closed else classes)


@lru_cache(maxsize=1024)
def _split(filters: _AnyOf) -> tuple[NodeFilter, _AnyOf]:
    """The labels to index, and the filters to test."""
    first, *others = filters
    if others or len(first.refused) + sum([len(values) for _, values in first.accepted]) > MAX_INDEXED_VALUES:
        return ANY_NODE, filters
    return first, frozenset([first.without_labels()])
