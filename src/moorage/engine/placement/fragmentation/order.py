"""Chooses nodes by the value that GPUs lose, and by plain best fit where there is nothing to lose."""

from __future__ import annotations

from collections.abc import Iterator
from operator import gt
from typing import TYPE_CHECKING

from moorage.engine.placement.fragmentation.demand_forecast import HALF_LIFE_TASKS, DemandForecast, gpu_demand
from moorage.engine.placement.node_order import ByRank
from moorage.engine.state.node import Fit
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.model.quantity import UNIT
from moorage.model.topology import is_gpu

if TYPE_CHECKING:
    from moorage.engine.placement.fragmentation.scores import ScoreTable

MIN_CHANGES_PER_FORECAST = 1000


class LeastFragmentation:
    def __init__(self, node_set: NodeSet) -> None:
        self._node_set = node_set
        self._best_fit = ByRank(node_set)
        self._present = Plan(node_set)
        self._forecast = DemandForecast()
        self._table: ScoreTable | None = None
        self._version = -1
        self._has_gpus = False
        self._lasts_until = (0, 0, 0, 0)
        """The arrivals, changes, nodes and resource types for which the score table's forecast is good."""

    def observe(self, shape: Shape, count: int) -> None:
        self._forecast.observe(shape, count)

    def learn(self) -> None:
        node_set, forecast = self._node_set, self._forecast
        described_anew = self._version != node_set.version
        if described_anew:
            self._version = node_set.version
            self._has_gpus = any(map(is_gpu, node_set.lanes.unpack(node_set.capacity)))
        if not (self._has_gpus and (len(node_set.nodes) > 1 or forecast.has_shares)):
            self._table = None
            return
        arrivals, changes, nodes, types = now = (
            forecast.arrivals,
            node_set.change_seq,
            len(node_set.nodes),
            len(node_set.lanes.shifts),
        )
        if self._table is None or any(map(gt, now, self._lasts_until)):
            from moorage.engine.placement.fragmentation.scores import ScoreTable

            self._table = ScoreTable(node_set, forecast)
            arrivals += min(arrivals, HALF_LIFE_TASKS) // 2
            self._lasts_until = arrivals, changes + max(nodes, MIN_CHANGES_PER_FORECAST), nodes * 3 // 2, types
        elif described_anew:
            self._table.add_new_nodes()

    def best(self, shape: Shape, plan: Plan | None = None) -> Fit | None:
        if self._table and (table := self._table_for(shape)):
            if plan and plan.candidate_nodes and len(plan.candidate_nodes) == 1 and not _is_share(shape):
                return plan.admits(shape, plan.candidate_nodes[0])
            return next(table.picks(shape, plan or self._present, self._best_fit), None)
        return self._best_fit.best(shape, plan)

    def picks(self, shape: Shape, plan: Plan) -> Iterator[Fit]:
        table = self._table_for(shape)
        return table.picks(shape, plan, self._best_fit) if table else self._best_fit.picks(shape, plan)

    def _table_for(self, shape: Shape) -> ScoreTable | None:
        """None where there is only one place to go, or the score table may lack nodes that have joined."""
        node_set = self._node_set
        if self._table is None or shape.required_node or self._version != node_set.version:
            return None
        if (claim := shape.request.claim) and any(need.part != UNIT or need.admin for need in claim.needs):
            return None  # The table knows whole GPUs and shares of one, not partitions or consumable capacity.
        return self._table if len(node_set.nodes) > 1 or _is_share(shape) else None


def _is_share(shape: Shape) -> bool:
    """Only for a share of a GPU is there also a choice within a node."""
    return 0 < gpu_demand(shape)[1] < UNIT
