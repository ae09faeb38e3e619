"""Which node a task gets: the best in the partition's order that it may use and fits on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

from moorage.config.policy import NodeOrder
from moorage.engine.constraints.filters import Filter
from moorage.engine.placement.node_index import Entry, NodeIndex
from moorage.engine.placement.rejected_nodes import FilteredHeap
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, one_of_each, rounded_down

MAX_LISTED_NODES = 2_000_000
MAX_REMEMBERED_SHAPES = 10_000
MAX_TIES = 64
"""How many equally ranked nodes to ask for a better alignment."""


class NodeChoice(Protocol):
    def observe(self, shape: Shape, count: int) -> None:
        """So many tasks of this shape have been submitted."""

    def learn(self) -> None:
        """A round begins. Only here may later choices change, as explanations ask `best` too."""

    def best(self, shape: Shape, plan: Plan | None = None) -> Fit | None: ...

    def picks(self, shape: Shape, plan: Plan) -> Iterator[Fit]:
        """The best node again and again. The caller assigns each on the plan, and changes nothing else meanwhile."""


def node_choice(node_set: NodeSet, order: NodeOrder) -> NodeChoice:
    if order != "least-fragmentation":
        return ByRank(node_set)
    # Only this order needs numpy, whose import takes longer than many a whole simulation.
    from moorage.engine.placement.fragmentation.order import LeastFragmentation

    return LeastFragmentation(node_set)


class ByRank:
    """The `fair` and `binpacking` orders.

    Most tasks fit on the first node of all, or else on the first that has any of their types free, so that is tried
    first. The rest search a index shared by all shapes of about their size.
    """

    def __init__(self, node_set: NodeSet) -> None:
        self._node_set = node_set
        self._present = Plan(node_set)
        self._barred = node_set.inter_task.barred
        self._indexes: dict[Hashable, NodeIndex] = {}
        self._coarse: dict[Shape, NodeIndex] = {}
        self._fine: dict[Shape, NodeIndex] = {}
        self._too_large_for_first: set[Shape] = set()
        """Shapes that the first node of all has been too small for."""
        self._listed = 0

    def observe(self, shape: Shape, count: int) -> None:
        pass

    def learn(self) -> None:
        pass

    def best(self, shape: Shape, plan: Plan | None = None) -> Fit | None:
        if plan is None and (node_index := self._coarse.get(shape) or self._first_choice(shape)):
            if (entry := node_index.first()) is None:
                return None
            node = entry.node
            if shape.fits(node.free):
                if node.machine is None and shape.constraints is None and not (node.refused or self._barred):
                    return node, None
                fit = _fit(shape, node, self._present, node_index)
                if fit and _is_aligned(fit) and not ((excludes := self._present.filter_for(shape)) and excludes(node)):
                    return fit
            elif shape not in self._too_large_for_first:
                self._index_for(shape, self._coarse, one_of_each)
                self._too_large_for_first.add(shape)
                return self.best(shape)
        return self._search(shape, plan or self._present)

    def _first_choice(self, shape: Shape) -> NodeIndex | None:
        if shape.required_node is None and len(self._node_set.nodes) > 1:
            return self._index_for(shape, self._coarse, None)
        return None

    def _search(self, shape: Shape, plan: Plan) -> Fit | None:
        if plan.lacks_a_volume(shape):
            return None
        if len(self._node_set.nodes) == 1 and plan.candidate_nodes is None:
            (node,) = self._node_set.nodes.values()
            return plan.admits(shape, node)
        if not (plan.touched or shape.required_node or plan.candidate_nodes is not None or plan.filter_for(shape)):
            # With nothing to weigh but capacity, a node that fails stays failed for as long as this is asked again.
            node_index = self._fine.get(shape) or self._index_for(shape, self._fine, rounded_down)
            if node_index.rejected is None:
                node_index.rewind((shape, plan))
                while (entry := node_index.first()) and not (fit := _fit(shape, entry.node, plan, node_index)):
                    node_index.pass_over()
                if entry is None or (fit and _is_aligned(fit)):
                    return fit if entry else None
        return next(self.picks(shape, plan), None)

    def picks(self, shape: Shape, plan: Plan) -> Iterator[Fit]:
        # The index knows nodes as they really are, so those that the plan has touched are ranked here instead.
        candidate_nodes = (
            self._node_set.candidates(shape)
            if shape.required_node and plan.candidate_nodes is None
            else plan.candidate_nodes
        )
        excludes, node_index = plan.filter_for(shape), None
        if candidate_nodes is None:
            node_index = self._fine.get(shape) or self._index_for(shape, self._fine, rounded_down)
            if excludes:
                node_index = self._index_for_filter(node_index, excludes)
            node_index.rewind()
        nodes = plan.touched if candidate_nodes is None else candidate_nodes
        own = FilteredHeap([entry for node in nodes if (entry := _entry(shape, node, plan))])

        while True:
            own.review(excludes)
            if node_index:
                node_index.review(excludes)
            chosen: tuple[Entry, Fit] | None = None
            later: list[Entry] = []
            ties = 0
            while (entry := _take_best(node_index, own, plan)) is not None:
                if chosen and (not _ties(entry, chosen[0]) or (ties := ties + 1) > MAX_TIES):
                    later.append(entry)
                    break
                fit = _fit(shape, entry.node, plan, node_index)
                if fit is None:
                    continue
                if chosen and not _is_aligned(fit):
                    later.append(entry)
                    continue
                if chosen:
                    later.append(chosen[0])
                chosen = entry, fit
                if _is_aligned(fit):
                    break
            if chosen is None:
                return
            yield chosen[1]
            for entry in (*later, _entry(shape, chosen[1][0], plan)):
                if entry:
                    own.put_back(entry)
            excludes = plan.filter_for(shape)

    def _index_for_filter(self, shared: NodeIndex, excludes: Filter) -> NodeIndex:
        """Rules that keep refusing many nodes get their own index, whose rejected nodes no other search restores."""
        key = shared, *[check.rule for check in excludes.checks]
        if key not in self._indexes and shared.rejected and shared.rejected.refusals > 2 * len(self._node_set.nodes):
            shared.rejected.refusals = 0
            self._limit_caches()
            self._indexes[key] = shared.empty_copy()
            self._listed += shared.size
        return self._indexes.get(key, shared)

    def _index_for(
        self, shape: Shape, by_shape: dict[Shape, NodeIndex], round_down: Callable[[int], int] | None
    ) -> NodeIndex:
        self._limit_caches()
        floor = round_down(shape.need) if round_down else 0
        # The coarse index is never searched, so it must not be one that a search leaves nodes out of.
        key: Hashable = shape.filter, floor, round_down
        wider = None
        if shape.constraints and (wider := self._node_set.wider_filter(shape)):
            key = wider, shape.constraints.nodes.preferred, floor, round_down
        if key not in self._indexes:
            self._indexes[key] = NodeIndex(self._node_set, shape, Demand(floor), wider)
            self._listed += self._indexes[key].size
        by_shape[shape] = self._indexes[key]
        return by_shape[shape]

    def _limit_caches(self) -> None:
        shapes = max(len(self._coarse), len(self._fine))
        if self._listed > MAX_LISTED_NODES or max(shapes, len(self._indexes)) > MAX_REMEMBERED_SHAPES:
            self._listed = 0
            for cache in self._indexes, self._coarse, self._fine, self._too_large_for_first:
                cache.clear()


def _fit(shape: Shape, node: Node, plan: Plan, listed_in: NodeIndex | None) -> Fit | None:
    return None if listed_in and listed_in.wider and node.penalty(shape) is None else plan.fit(shape, node)


def _is_aligned(fit: Fit) -> bool:
    return fit[1] is None or fit[1].aligned


def _ties(entry: Entry, other: Entry) -> bool:
    return entry.rank == other.rank and entry.penalty == other.penalty


def _entry(shape: Shape, node: Node, plan: Plan) -> Entry | None:
    penalty = node.penalty(shape) if shape.fits(plan.free(node)) else None
    return None if penalty is None else Entry(penalty, plan.rank(node), node.id, node)


def _take_best(node_index: NodeIndex | None, own: FilteredHeap[Entry], plan: Plan) -> Entry | None:
    own_best = own.first_admitted()
    while node_index and (entry := node_index.first_admitted()) and not (own_best and own_best < entry):
        node_index.pass_over()
        if entry.node not in plan.touched:
            return entry
    return own_best and own.drop_first()
