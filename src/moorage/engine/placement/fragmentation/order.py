"""Chooses nodes by the worth that GPUs lose, and by plain best fit where there is nothing to lose."""

from __future__ import annotations

from collections.abc import Iterator
from operator import gt
from typing import TYPE_CHECKING

from moorage.engine.placement.fragmentation.demand_forecast import HALF_LIFE_TASKS, Mix, gpu_demand
from moorage.engine.placement.node_order import ByRank
from moorage.engine.state.node import Fit
from moorage.engine.state.node_set import Fleet
from moorage.engine.state.plan import Trial
from moorage.engine.state.shapes import Shape
from moorage.model.quantity import UNIT
from moorage.model.topology import is_gpu

if TYPE_CHECKING:
    from moorage.engine.placement.fragmentation.scores import Board

MIN_CHANGES_PER_FORECAST = 1000


class Packer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._best_fit = ByRank(fleet)
        self._present = Trial(fleet)
        self._mix = Mix()
        self._board: Board | None = None
        self._version = -1
        self._has_gpus = False
        self._lasts_until = (0, 0, 0, 0)
        """The arrivals, changes, nodes and resource types for which the board's forecast is good."""

    def observe(self, shape: Shape, count: int) -> None:
        self._mix.observe(shape, count)

    def learn(self) -> None:
        fleet, mix = self._fleet, self._mix
        described_anew = self._version != fleet.version
        if described_anew:
            self._version = fleet.version
            self._has_gpus = any(map(is_gpu, fleet.lanes.unpack(fleet.capacity)))
        if not (self._has_gpus and (len(fleet.nodes) > 1 or mix.has_shares)):
            self._board = None
            return
        arrivals, changes, nodes, types = now = mix.arrivals, fleet.position, len(fleet.nodes), len(fleet.lanes.shifts)
        if self._board is None or any(map(gt, now, self._lasts_until)):
            from moorage.engine.placement.fragmentation.scores import Board

            self._board = Board(fleet, mix)
            arrivals += min(arrivals, HALF_LIFE_TASKS) // 2
            self._lasts_until = arrivals, changes + max(nodes, MIN_CHANGES_PER_FORECAST), nodes * 3 // 2, types
        elif described_anew:
            self._board.add_new_nodes()

    def best(self, shape: Shape, trial: Trial | None = None) -> Fit | None:
        if self._board and (board := self._board_for(shape)):
            return next(board.picks(shape, trial or self._present, self._best_fit), None)
        return self._best_fit.best(shape, trial)

    def picks(self, shape: Shape, trial: Trial) -> Iterator[Fit]:
        board = self._board_for(shape)
        return board.picks(shape, trial, self._best_fit) if board else self._best_fit.picks(shape, trial)

    def _board_for(self, shape: Shape) -> Board | None:
        """None where there is only one place to go, or the board may lack nodes that have joined."""
        fleet = self._fleet
        if self._board is None or shape.required_node or self._version != fleet.version:
            return None
        return self._board if len(fleet.nodes) > 1 or 0 < gpu_demand(shape)[1] < UNIT else None
