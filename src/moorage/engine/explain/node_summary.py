"""Which nodes a rule excludes and what is free on the others. Shapes that differ only in size share the answer."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable

from moorage.engine.constraints.filters import Filter
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector, amount_in
from moorage.model.reasons import Shortage

MAX_SUMMARIES = 256


class NodeSummary:
    def __init__(self, shape: Shape, plan: Plan, excludes: Filter | None, as_if_empty: bool) -> None:
        nodes = plan.node_set.by_name() if plan.candidate_nodes is None else plan.candidate_nodes
        self.total = len(nodes)
        self.ruled_out: Counter[str] = Counter()
        self.free: dict[Node, Vector] = {}
        """The free capacity of the nodes that no rule excludes."""
        self._lanes = plan.node_set.lanes
        self._amounts: dict[str, tuple[list[int], int]] = {}
        """By resource type, the free amounts in ascending order, and their sum."""
        for node in nodes:
            if why := node.exclusion(shape) if node.penalty(shape) is None else excludes and excludes(node):
                self.ruled_out[why] += 1
            else:
                self.free[node] = node.size.vector if as_if_empty else plan.free(node)

    def shortage(self, name: str, asked: int) -> Shortage | None:
        if name not in self._amounts:
            shift = self._lanes.shift(name)
            amounts = sorted(max(0, amount_in(free, shift)) for free in self.free.values())
            self._amounts[name] = amounts, sum(amounts)
        amounts, total = self._amounts[name]
        lacking = bisect_left(amounts, asked)
        return Shortage(name, asked, lacking, total, amounts[-1]) if lacking else None


class NodeSummaries:
    """A cache of summaries for one plan, valid until that changes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._known: dict[Hashable, NodeSummary] = {}

    def of(self, shape: Shape, as_if_empty: bool) -> NodeSummary:
        excludes = None if as_if_empty else self.plan.filter_for(shape)
        key = shape.filter, as_if_empty, excludes and (shape.constraints,)
        if key not in self._known:
            if len(self._known) >= MAX_SUMMARIES:
                del self._known[next(iter(self._known))]
            self._known[key] = NodeSummary(shape, self.plan, excludes, as_if_empty)
        return self._known[key]
