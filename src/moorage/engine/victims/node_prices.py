"""What evictions would cost and free on each node, remembered until the node changes.

The answers are the same with and without what is remembered, so an explanation may ask too.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from heapq import merge
from itertools import chain, groupby, repeat, takewhile
from operator import itemgetter

from msgspec import Struct

from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector, amount_in
from moorage.engine.victims.node_victims import exposed_among, least_cost, victims_on
from moorage.engine.victims.victim import Cost, Exposed, Holding, VictimGroup, cost_of
from moorage.engine.victims.victim_index import VictimIndex
from moorage.model.quantity import UNIT

MAX_REMEMBERED = 128
_BITS_KEPT = 4
_level = itemgetter(0, 1)

Offer = tuple[Cost, str, Node]
"""A node's price. The name settles ties."""


class _Memo(Struct, eq=False):
    """For one set of exposed victims: a shape's prices, their lower bounds, or what evicting them all would free."""

    known: int = 0
    """A bitmap of the nodes whose entries are current."""
    offers: dict[Node, Offer] = {}
    in_order: list[Offer] = []
    freeable: dict[Node, Vector] = {}


class NodePrices:
    """`base` is always the partition once its terminating tasks have left. Guarantees and constraints are ignored."""

    def __init__(self, index: VictimIndex, root: Queue) -> None:
        self.index = index
        self._root = root
        self._changed_nodes = 0
        self._stale_in_memos = 0
        self._memos: dict[tuple[Hashable, frozenset[tuple[VictimGroup, float]]], _Memo] = {}

    def catch_up(self, most_nodes: int | None = None) -> VictimIndex:
        """With `most_nodes` it does only part of the work, and nothing may be read."""
        changed = self.index.catch_up(most_nodes)
        self._changed_nodes |= -1 if changed is None else changed
        if len(self.index.changed_leaves) > 2 * len(self.index.groups) + MAX_REMEMBERED:
            self._changed_nodes, self.index.changed_leaves = -1, {}
        if changed is None:
            self._memos.clear()
        else:
            self._stale_in_memos |= changed
        return self.index

    def has_changes(self) -> bool:
        """Whether `take_changes` may have any."""
        return bool(self._changed_nodes or self.index.changed_leaves or self.index.is_behind())

    def take_changes(self) -> tuple[int, Iterable[Queue]]:
        """The nodes and leaves that have changed since the last call. A bitmap of -1 means that anything may have."""
        index = self.catch_up()
        changes = self._changed_nodes, index.changed_leaves
        self._changed_nodes, index.changed_leaves = 0, {}
        return changes

    def holdings(self, node: Node, exposed: Exposed) -> list[Holding]:
        holdings = self.index.holdings.get(node)
        return exposed_among(holdings.values(), exposed) if holdings else []

    def freeable(self, exposed: Exposed, base: Plan) -> dict[Node, Vector]:
        """What would be free on the nodes that have exposed victims, if all of those left."""
        memo, nodes = self._memo(None, exposed), 0
        for group, highest in exposed.items():
            for priority in takewhile(float(highest).__ge__, group.priorities):
                nodes |= group.nodes[priority]
        freeable = memo.freeable
        for node in self.index.nodes_in(nodes & ~memo.known):
            freeable[node] = base.free(node) + sum([each.need for each in self.holdings(node, exposed)])
        memo.known = nodes
        if len(freeable) > nodes.bit_count():
            bits = self.index.bits
            memo.freeable = {node: free for node, free in freeable.items() if nodes & bits[node]}
        return memo.freeable

    def among(self, nodes: list[Node], shape: Shape, exposed: Exposed, base: Plan) -> dict[Node, Offer]:
        """The prices of those of the nodes on which evictions can make room."""
        memo, index = self._memo(shape, exposed), self.index
        for node in index.nodes_in(index.bitmap(nodes) & ~memo.known):
            self._note(memo, node, self._price(shape, exposed, base, node))
        return {node: memo.offers[node] for node in nodes if node in memo.offers}

    def ascending(self, shape: Shape, exposed: Exposed, base: Plan) -> Iterator[Offer]:
        """The nodes on which evictions can make room, the cheapest first, for a shape that many tasks have.

        No node is cheaper than one of its lowest victims, so often few need be priced.
        """
        memo = self._memo(shape, exposed)
        return self._refine(self._lowest_victims(exposed, memo.known), memo, partial(self._price, shape, exposed, base))

    def ascending_for_one(
        self, shape: Shape, exposed: Exposed, base: Plan, wanted: Callable[[Node], bool]
    ) -> Iterator[Offer]:
        """The same for a rare shape. Nodes that are not `wanted` may be left out.

        A second lower bound comes before the price: the fewest victims that free enough of the scarcest type. Unlike
        shapes share it.
        """
        shift, amount = self._scarcest(shape, base)
        coarse = self._memo((shape.filter, shift, amount), exposed)
        bound = partial(self._bound, shape, shift, amount, exposed, base)
        bounds = self._refine(self._lowest_victims(exposed, coarse.known), coarse, bound)
        bounds = (offer for offer in bounds if wanted(offer[2]))
        return self._refine(bounds, self._memo(shape, exposed), partial(self._price, shape, exposed, base))

    def _refine(self, bounds: Iterator[Offer], memo: _Memo, cost_on: Callable[[Node], Cost | None]) -> Iterator[Offer]:
        """Given a lower bound for each node in order, yields the costs in order, and works out as few as it can."""
        in_order, bits, position = memo.in_order, self.index.bits, 0
        for bound in chain(bounds, [None]):
            if bound and not memo.known & bits[bound[2]]:
                self._note(memo, bound[2], cost_on(bound[2]))
            while position < len(in_order) and (bound is None or in_order[position] <= bound):
                if memo.known & bits[(offer := in_order[position])[2]]:
                    position += 1
                    yield offer
                else:
                    del in_order[position], memo.offers[offer[2]]

    def _lowest_victims(self, exposed: Exposed, skipped: int) -> Iterator[Offer]:
        levels = [
            zip(repeat(group.protection), takewhile(float(highest).__ge__, group.priorities), repeat(number))
            for number, (group, highest) in enumerate(exposed.items())
        ]
        groups = list(exposed)
        for (protection, priority), equals in groupby(merge(*levels) if levels[1:] else chain(*levels), _level):
            nodes = 0
            for _, _, number in equals:
                nodes |= groups[number].nodes[priority]
            for node in self.index.nodes_in(nodes & ~skipped):
                yield (protection, priority, 1), node.id, node
            skipped |= nodes

    def _scarcest(self, shape: Shape, base: Plan) -> tuple[int, int]:
        """The lane in which the shape is largest beside what is free in all, and its amount there, rounded down."""
        free, shift, amount, highest = base.node_set.capacity - self._root.used, 0, 0, 0.0
        for name, asked in shape.resources.items():
            lane = base.node_set.lanes.shifts[name]
            if (ratio := asked / max(amount_in(free, lane), 1)) > highest:
                shift, amount, highest = lane, asked, ratio
        unit = UNIT if amount >= UNIT else 1
        dropped = max((amount // unit).bit_length() - _BITS_KEPT, 0)
        return shift, (amount // unit >> dropped << dropped) * unit

    def _bound(self, shape: Shape, shift: int, amount: int, exposed: Exposed, base: Plan, node: Node) -> Cost | None:
        if node.penalty(shape) is None or not (holdings := self.holdings(node, exposed)):
            return None
        return least_cost(holdings, shift, amount - amount_in(base.free(node), shift))

    def _price(self, shape: Shape, exposed: Exposed, base: Plan, node: Node) -> Cost | None:
        if node.penalty(shape) is None or not (holdings := self.holdings(node, exposed)):
            return None
        victims = victims_on(node, shape, base.room(node), holdings)
        # Where there is room already, an inter-task rule may still call for a victim.
        return None if victims is None else cost_of(victims) if victims else least_cost(holdings, 0, 0)

    def _note(self, memo: _Memo, node: Node, cost: Cost | None) -> None:
        memo.known |= self.index.bits[node]
        if old := memo.offers.pop(node, None):
            del memo.in_order[bisect_left(memo.in_order, old)]
        if cost:
            memo.offers[node] = offer = cost, node.id, node
            insort(memo.in_order, offer)

    def _memo(self, asked: Hashable, exposed: Exposed) -> _Memo:
        if self._stale_in_memos:
            unchanged, self._stale_in_memos = ~self._stale_in_memos, 0
            for each in self._memos.values():
                each.known &= unchanged
        key = asked, frozenset(exposed.items())
        memo = self._memos.pop(key, None) or _Memo()
        self._memos[key] = memo
        if len(self._memos) > MAX_REMEMBERED:
            del self._memos[next(iter(self._memos))]
        return memo
