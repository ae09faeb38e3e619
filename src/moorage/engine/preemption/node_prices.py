"""What evictions would cost and free on each node, remembered until the node changes.

The answers are the same with and without what is remembered, so an explanation may ask too.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import merge
from itertools import groupby, repeat, takewhile
from operator import itemgetter

from msgspec import Struct

from moorage.engine.preemption.node_victims import exposed_among, victims_on
from moorage.engine.preemption.victim_index import VictimIndex
from moorage.engine.preemption.victims import Cost, Exposed, Holding, VictimGroup, cost_of
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector

MAX_REMEMBERED = 128

Offer = tuple[Cost, str, Node]
"""A node's price. The name settles ties."""


class _Memo(Struct, eq=False):
    """For one set of exposed victims: the prices for one shape, or what evicting them all would free."""

    known: int = 0
    """A bitmap of the nodes whose entries are current."""
    offers: dict[Node, Offer] = {}
    in_order: list[Offer] = []
    freeable: dict[Node, Vector] = {}


class NodePrices:
    """`base` is always the partition once its terminating tasks have left. Guarantees and constraints are ignored."""

    def __init__(self, index: VictimIndex) -> None:
        self.index = index
        self._memos: dict[tuple[Shape | None, frozenset[tuple[VictimGroup, float]]], _Memo] = {}

    def catch_up(self) -> VictimIndex:
        changed = self.index.catch_up()
        if changed is None:
            self._memos.clear()
        elif changed:
            unchanged = ~changed
            for memo in self._memos.values():
                memo.known &= unchanged
        return self.index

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
            positions = self.index.positions
            memo.freeable = {node: free for node, free in freeable.items() if nodes >> positions[node] & 1}
        return memo.freeable

    def among(self, nodes: list[Node], shape: Shape, exposed: Exposed, base: Plan) -> dict[Node, Offer]:
        """The prices of those of the nodes on which evictions can make room."""
        memo, index = self._memo(shape, exposed), self.index
        wanted = (1 << len(nodes)) - 1 if nodes is index.nodes else index.bitmap(nodes)
        for node in index.nodes_in(wanted & ~memo.known):
            self._price(memo, node, shape, exposed, base)
        offers = memo.offers
        return offers if nodes is index.nodes else {node: offers[node] for node in nodes if node in offers}

    def ascending(self, shape: Shape, exposed: Exposed, base: Plan) -> Iterator[Offer]:
        """The nodes on which evictions can make room, the cheapest first.

        No node is cheaper than one victim of the lowest class and priority on it, so most need never be priced.
        """
        memo, position = self._memo(shape, exposed), 0
        in_order, positions, floors = memo.in_order, self.index.positions, self._floors(memo, exposed)
        floor = next(floors, None)
        while floor or position < len(in_order):
            if floor and (position == len(in_order) or floor <= in_order[position]):
                self._price(memo, floor[2], shape, exposed, base)
                floor = next(floors, None)
            elif memo.known >> positions[(offer := in_order[position])[2]] & 1:
                position += 1
                yield offer
            else:
                del in_order[position], memo.offers[offer[2]]

    def _floors(self, memo: _Memo, exposed: Exposed) -> Iterator[Offer]:
        """The nodes whose price is not known, each with the least that it could be, in order."""
        levels = [
            zip(repeat(group.protection), takewhile(float(highest).__ge__, group.priorities), repeat(number))
            for number, (group, highest) in enumerate(exposed.items())
        ]
        groups, seen = list(exposed), memo.known
        for (protection, priority), equals in groupby(merge(*levels), itemgetter(0, 1)):
            nodes = 0
            for _, _, number in equals:
                nodes |= groups[number].nodes[priority]
            for node in self.index.nodes_in(nodes & ~seen):
                yield (protection, priority, 1), node.id, node
            seen |= nodes

    def _price(self, memo: _Memo, node: Node, shape: Shape, exposed: Exposed, base: Plan) -> None:
        memo.known |= 1 << self.index.positions[node]
        if old := memo.offers.pop(node, None):
            del memo.in_order[bisect_left(memo.in_order, old)]
        if node.penalty(shape) is None or not (holdings := self.holdings(node, exposed)):
            return
        if (victims := victims_on(node, shape, base.room(node), holdings)) is not None:
            # Where there is room already, an inter-task rule may still call for a victim.
            cost = cost_of(victims) if victims else (*holdings[0].victim.order[:2], 1)
            memo.offers[node] = offer = cost, node.id, node
            insort(memo.in_order, offer)

    def _memo(self, shape: Shape | None, exposed: Exposed) -> _Memo:
        key = shape, frozenset(exposed.items())
        memo = self._memos.pop(key, None) or _Memo()
        self._memos[key] = memo
        if len(self._memos) > MAX_REMEMBERED:
            del self._memos[next(iter(self._memos))]
        return memo
