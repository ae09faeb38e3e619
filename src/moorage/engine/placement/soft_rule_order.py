"""Chooses the best-scored node for a task that soft inter-task rules apply to, and leaves all others to the order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from moorage.engine.placement.node_order import NodeChoice
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape

if TYPE_CHECKING:
    from moorage.engine.placement.node_arrays import NodeArrays
    from moorage.engine.placement.node_scores import NodeScores

MAX_SCORED_MEMBERS = 1000
"""How many members of one shape are scored. Each reads every node, and a gang is planned in one step."""


class SoftRuleOrder:
    """Wraps the partition's order, from the first task with constraints on. The order settles ties."""

    def __init__(self, node_set: NodeSet, order: NodeChoice) -> None:
        self._node_set = node_set
        self._order = order
        self._arrays: NodeArrays | None = None

    def observe(self, shape: Shape, count: int) -> None:
        self._order.observe(shape, count)

    def learn(self) -> None:
        self._order.learn()

    def best(self, shape: Shape, plan: Plan | None = None) -> Fit | None:
        fit = self._order.best(shape, plan)
        if fit is None or shape.constraints is None or shape.required_node:
            return fit
        rules = plan.soft_rules_for(shape) if plan else self._node_set.inter_task.soft_rules_for(shape.constraints)
        if rules is None:
            return fit
        plan = plan or Plan(self._node_set)
        for nodes in self._scores(shape, plan).best_first(rules, fit[0]):
            if found := (fit if nodes == [fit[0]] else self._best_among(nodes, shape, plan)):
                return found
        return fit

    def picks(self, shape: Shape, plan: Plan) -> Iterator[Fit]:
        if shape.constraints is None or shape.required_node or plan.soft_rules_for(shape) is None:
            return self._order.picks(shape, plan)
        return self._scored_picks(shape, plan)

    def _scored_picks(self, shape: Shape, plan: Plan) -> Iterator[Fit]:
        scores = self._scores(shape, plan)
        for _ in range(MAX_SCORED_MEMBERS):
            if (rules := plan.soft_rules_for(shape)) is None:
                break
            fits = (self._best_among(nodes, shape, plan) for nodes in scores.best_first(rules))
            if (fit := next(filter(None, fits), None)) is None:
                return
            yield fit
            scores.reread(fit[0])
        yield from self._order.picks(shape, plan)

    def _best_among(self, nodes: list[Node], shape: Shape, plan: Plan) -> Fit | None:
        candidate_nodes, plan.candidate_nodes = plan.candidate_nodes, nodes
        fit = next(self._order.picks(shape, plan), None)
        plan.candidate_nodes = candidate_nodes
        return fit

    def _scores(self, shape: Shape, plan: Plan) -> NodeScores:
        # Importing numpy takes longer than many a whole simulation, so it waits for the first soft rule.
        from moorage.engine.placement.node_arrays import NodeArrays
        from moorage.engine.placement.node_scores import NodeScores

        if self._arrays is None or self._arrays.nodes is not self._node_set.by_name():
            self._arrays = NodeArrays(self._node_set)
        return NodeScores(self._arrays, shape, plan)
