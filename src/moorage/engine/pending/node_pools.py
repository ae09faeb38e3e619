"""The indexed classes by the pool of nodes that they may use."""

from collections.abc import Hashable

from moorage.engine.bitmaps.slots import Bitmap, SlotSet
from moorage.engine.state.node import Node
from moorage.engine.state.shapes import Shape

MAX_EMPTY_POOLS = 32


class _Pool:
    __slots__ = ("members", "slots")

    def __init__(self, shape: Shape) -> None:
        self.members = tuple(shape.members) or (shape,)
        self.slots = SlotSet()


class NodePools:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, _Pool] = {}
        self._log: list[_Pool] = []
        """In the order of their making, empty ones included."""
        self._of_node: dict[Node, tuple[int, list[_Pool]]] = {}
        """How much of the log each node has been tested against, and the pools that it is in."""
        self._spec_version = -1
        self._compact_at = MAX_EMPTY_POOLS

    def __getitem__(self, shape: Shape) -> Bitmap:
        """The classes that have the shape's pool."""
        pool = self._by_key.get(shape.pool)
        return pool.slots.bitmap() if pool else 0

    def add(self, slot: int, shape: Shape) -> None:
        if (pool := self._by_key.get(shape.pool)) is None:
            if len(self._log) >= self._compact_at:
                self._drop_empty()
            pool = self._by_key[shape.pool] = _Pool(shape)
            self._log.append(pool)
        pool.slots.add(slot)

    def remove(self, slot: int, shape: Shape) -> None:
        self._by_key[shape.pool].slots.remove(slot)

    def allowed_on(self, node: Node, classes: Bitmap, spec_version: int) -> Bitmap:
        """Those of the classes whose selectors, tolerations and node affinity admit the node."""
        if spec_version != self._spec_version:
            self._spec_version, self._of_node = spec_version, {}
        tested, pools = self._of_node.get(node) or (0, [])
        if tested < len(self._log):
            pools += [each for each in self._log[tested:] if any(node.penalty(m) is not None for m in each.members)]
            self._of_node[node] = len(self._log), pools
        if len(pools) == len(self._log):
            return classes
        allowed = 0
        for pool in pools:
            allowed |= pool.slots.among(classes)
        return allowed

    def _drop_empty(self) -> None:
        self._by_key = {key: pool for key, pool in self._by_key.items() if pool.slots}
        self._log, self._of_node = list(self._by_key.values()), {}
        self._compact_at = 2 * len(self._log) + MAX_EMPTY_POOLS
