"""Which node a task gets: the best in the partition's order that it may use and fits on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

from moorage.config.policy import NodeOrder
from moorage.engine.constraints.filters import Gate
from moorage.engine.placement.node_index import Entry, Ranking
from moorage.engine.placement.rejected_nodes import Sieve
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.node_set import Fleet
from moorage.engine.state.plan import Trial
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, join, split
from moorage.model.quantity import UNIT

MAX_LISTED_NODES = 2_000_000
MAX_REMEMBERED_SHAPES = 10_000
MAX_TIES = 64
"""How many equally ranked nodes to ask for a better alignment."""


class NodeChoice(Protocol):
    def observe(self, shape: Shape, count: int) -> None:
        """So many tasks of this shape have been submitted."""

    def learn(self) -> None:
        """A round begins. Only here may later choices change, as explanations ask `best` too."""

    def best(self, shape: Shape, trial: Trial | None = None) -> Fit | None: ...

    def picks(self, shape: Shape, trial: Trial) -> Iterator[Fit]:
        """The best node again and again. The caller assigns each on the trial, and changes nothing else meanwhile."""


def node_choice(fleet: Fleet, order: NodeOrder) -> NodeChoice:
    if order != "least-fragmentation":
        return ByRank(fleet)
    # Only this order needs numpy, whose import takes longer than many a whole simulation.
    from moorage.engine.placement.fragmentation.order import Packer

    return Packer(fleet)


class ByRank:
    """The `fair` and `binpacking` orders.

    Most tasks fit on the first node of all, or else on the first that has any of their types free, so that is tried
    first. The rest search a ranking shared by all shapes of about their size.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._present = Trial(fleet)
        self._barred = fleet.neighbours.barred
        self._rankings: dict[Hashable, Ranking] = {}
        self._coarse: dict[Shape, Ranking] = {}
        self._fine: dict[Shape, Ranking] = {}
        self._choosy: set[Shape] = set()
        """Shapes that the first node of all has been too small for."""
        self._listed = 0

    def observe(self, shape: Shape, count: int) -> None:
        pass

    def learn(self) -> None:
        pass

    def best(self, shape: Shape, trial: Trial | None = None) -> Fit | None:
        if trial is None and (ranking := self._coarse.get(shape) or self._first_choice(shape)):
            if (entry := ranking.first()) is None:
                return None
            node, types = entry.node, shape.types
            if (node.free + shape.probe) & types == types:
                if node.machine is None and shape.constraints is None and not (node.refused or self._barred):
                    return node, None
                fit = node.fit(shape, node.free, node.busy)
                if fit and _is_aligned(fit) and not ((gate := self._present.gate(shape)) and gate(node)):
                    return fit
            elif shape not in self._choosy:
                self._ranking(shape, self._coarse, bool)
                self._choosy.add(shape)
                return self.best(shape)
        return self._search(shape, trial or self._present)

    def _first_choice(self, shape: Shape) -> Ranking | None:
        if shape.required_node is None and len(self._fleet.nodes) > 1:
            return self._ranking(shape, self._coarse, None)
        return None

    def _search(self, shape: Shape, trial: Trial) -> Fit | None:
        if len(self._fleet.nodes) == 1 and trial.among is None:
            (node,) = self._fleet.nodes.values()
            return trial.admits(shape, node)
        if not (trial.touched or shape.required_node or trial.among is not None or trial.gate(shape)):
            # With nothing to weigh but room, a node that fails stays failed for as long as this is asked again.
            ranking = self._fine.get(shape) or self._ranking(shape, self._fine, _round_down)
            if ranking.pens is None:
                ranking.rewind((shape, trial))
                while (entry := ranking.first()) and not (fit := trial.fit(shape, entry.node)):
                    ranking.pass_over()
                if entry is None or (fit and _is_aligned(fit)):
                    return fit if entry else None
        return next(self.picks(shape, trial), None)

    def picks(self, shape: Shape, trial: Trial) -> Iterator[Fit]:
        # The ranking knows nodes as they really are, so those that the trial has touched are ranked here instead.
        among = self._fleet.candidates(shape) if shape.required_node and trial.among is None else trial.among
        gate, ranking = trial.gate(shape), None
        if among is None:
            ranking = self._fine.get(shape) or self._ranking(shape, self._fine, _round_down)
            if gate:
                ranking = self._apart_from(ranking, gate)
            ranking.rewind()
        nodes = trial.touched if among is None else among
        own = Sieve([entry for node in nodes if (entry := _entry(shape, node, trial))])

        while True:
            own.review(gate)
            if ranking:
                ranking.review(gate)
            chosen: tuple[Entry, Fit] | None = None
            later: list[Entry] = []
            ties = 0
            while (entry := _take_best(ranking, own, trial)) is not None:
                if chosen and (not _ties(entry, chosen[0]) or (ties := ties + 1) > MAX_TIES):
                    later.append(entry)
                    break
                fit = trial.fit(shape, entry.node)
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
            for entry in (*later, _entry(shape, chosen[1][0], trial)):
                if entry:
                    own.put_back(entry)
            gate = trial.gate(shape)

    def _apart_from(self, shared: Ranking, gate: Gate) -> Ranking:
        """Rules that keep refusing many nodes get their own ranking, whose pens no other search undoes."""
        key = shared, *[check.rule for check in gate.checks]
        if key not in self._rankings and shared.pens and shared.pens.refusals > 2 * len(self._fleet.nodes):
            shared.pens.refusals = 0
            self._make_room()
            self._rankings[key] = shared.twin()
            self._listed += shared.size
        return self._rankings.get(key, shared)

    def _ranking(
        self, shape: Shape, by_shape: dict[Shape, Ranking], round_down: Callable[[int], int] | None
    ) -> Ranking:
        self._make_room()
        floor = join(map(round_down, split(shape.need))) if round_down else 0
        # The coarse ranking is never searched, so it must not be one that a search leaves nodes out of.
        key = shape.filter, floor, round_down
        if key not in self._rankings:
            self._rankings[key] = Ranking(self._fleet, shape, Demand(floor))
            self._listed += self._rankings[key].size
        by_shape[shape] = self._rankings[key]
        return by_shape[shape]

    def _make_room(self) -> None:
        shapes = max(len(self._coarse), len(self._fine))
        if self._listed > MAX_LISTED_NODES or max(shapes, len(self._rankings)) > MAX_REMEMBERED_SHAPES:
            self._listed = 0
            for cache in self._rankings, self._coarse, self._fine, self._choosy:
                cache.clear()


def _round_down(amount: int) -> int:
    """To a power of two, in whole units where there are any, as most requests are exactly that."""
    unit = UNIT if amount >= UNIT else 1
    return unit * (1 << (amount // unit).bit_length() >> 1)


def _is_aligned(fit: Fit) -> bool:
    return fit[1] is None or fit[1].aligned


def _ties(entry: Entry, other: Entry) -> bool:
    return entry.rank == other.rank and entry.penalty == other.penalty


def _entry(shape: Shape, node: Node, trial: Trial) -> Entry | None:
    penalty = node.penalty(shape) if shape.fits(trial.free(node)) else None
    return None if penalty is None else Entry(penalty, trial.rank(node), node.id, node)


def _take_best(ranking: Ranking | None, own: Sieve[Entry], trial: Trial) -> Entry | None:
    rival = own.first_admitted()
    while ranking and (entry := ranking.first_admitted()) and not (rival and rival < entry):
        ranking.pass_over()
        if entry.node not in trial.touched:
            return entry
    return rival and own.drop_first()
