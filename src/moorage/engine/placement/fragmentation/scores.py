"""Every node's score for a shape under one forecast. Scores are kept by state, so only new states cost any work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from math import inf, isnan
from statistics import median_low

import numpy as np
from msgspec import Struct

from moorage.devices.usage import Usage
from moorage.engine.placement.fragmentation.demand_forecast import DemandForecast, gpu_demand
from moorage.engine.placement.fragmentation.prices import Floats
from moorage.engine.placement.fragmentation.value import Integers, Kind, NodeValue, State
from moorage.engine.placement.node_order import MAX_TIES, ByRank
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector, amount_in
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.topology import is_gpu

MAX_KIND_FILTERS = 16
MAX_TYPES = 6
MAX_COUNTED_GPUS = 64
MAX_FILTERED = 64
MAX_CACHED_SCORES = 4_000_000
_PENALTY_WEIGHT = 1e8


class Losses(Struct):
    """For one shape, by state. A loss that nobody has asked for yet is NaN."""

    gpu: int
    needs: Floats
    loss: Floats
    remainder: Integers


class Penalties(Struct):
    """For one filter, by node."""

    by_node: Floats
    version: int = -1
    change_seq: int = -1


def _node_filter_key(shape: Shape) -> Hashable:
    """Equal for shapes that may use the same nodes."""
    return shape.filter, gpu_demand(shape)[0]


def _penalty(shape: Shape, gpu_type: str | None, node: Node) -> float:
    penalty = node.penalty(shape) if gpu_type is None or gpu_type in node.size.capacity else None
    return inf if penalty is None else penalty * _PENALTY_WEIGHT


class ScoreTable:
    def __init__(self, node_set: NodeSet, forecast: DemandForecast) -> None:
        self._node_set = node_set
        self._change_seq = self._joined_at = node_set.change_seq
        self._nodes = list(node_set.by_name())
        self._index = {node: index for index, node in enumerate(self._nodes)}
        self._gpu_shifts = {name: shift for name, shift in node_set.lanes.shifts.items() if is_gpu(name)}
        self._losses: dict[Shape, Losses] = {}
        self._penalties: dict[Hashable, Penalties] = {}

        common = forecast.kinds()
        others = Counter(name for shape, _ in common for name in shape.resources if not is_gpu(name))
        self._types = list(dict.fromkeys([VCORE, MEMORY, *(name for name, _ in others.most_common())]))[:MAX_TYPES]
        kinds = [Kind(count, gpu_demand(shape)[1], self._needs(shape)) for shape, count in common]
        self._shifts = [node_set.lanes.shifts.get(name) for name in self._types]

        # Nodes that allow the same kinds form a class. The last class, for nodes of a new sort, allows all.
        by_filter = dict(list({_node_filter_key(shape): shape for shape, _ in common}.items())[:MAX_KIND_FILTERS])
        may_run = {key: np.isfinite(self._penalties_of(shape)) for key, shape in by_filter.items()}
        anywhere = np.array([node.schedulable for node in self._nodes])
        allowed = np.array([*(may_run.get(_node_filter_key(shape), anywhere) for shape, _ in common), anywhere]).T
        classes: dict[bytes, int] = {}
        self._classes = [classes.setdefault(row.tobytes(), len(classes)) for row in allowed]
        self._new_class = len(classes)
        table = np.array([list(row) for row in (*classes, [1] * allowed.shape[1])], np.float32)

        self._states: dict[State, int] = {}
        self._seen: dict[Hashable, int] = {}
        self._unvalued: list[State] = []
        self._rows = np.array([self._row(node, node.free, node.device_usage) for node in self._nodes])
        nodes = np.bincount(self._rows).tolist()
        self._value = NodeValue([*kinds, self._typical_kind()], self._unvalued, nodes, table, forecast.shares())
        self._unvalued = []

    def _needs(self, shape: Shape) -> tuple[int, ...]:
        return tuple([shape.resources.get(name, 0) for name in self._types])

    def _typical_kind(self) -> Kind:
        """One whole GPU with a typical node's part of everything else is expected even before any task has come."""
        sizes = Counter(node.size.capacity for node in self._nodes)
        gpus = {size: sum(amount for name, amount in size.items() if is_gpu(name)) for size in sizes}
        parts = (
            [
                part
                for size, nodes in sizes.items()
                if gpus[size]
                for part in [size.get(name, 0) * UNIT // gpus[size]] * nodes
            ]
            for name in self._types
        )
        return Kind(1, UNIT, tuple(median_low(amounts or [0]) for amounts in parts))

    def _row(self, node: Node, free: Vector, device_usage: Usage) -> int:
        node_class = self._classes[self._index[node]]
        key = free, device_usage, node.machine, node.size.vector, node_class
        row = self._seen.get(key)
        if row is None:
            amounts = tuple([0 if shift is None else amount_in(free, shift) for shift in self._shifts])
            state = State(self._gpu_room(node, free, device_usage), amounts, node_class, node.size.rank(free))
            if state not in self._states:
                self._states[state] = len(self._states)
                self._unvalued.append(state)
            row = self._seen[key] = self._states[state]
        return row

    def _gpu_room(self, node: Node, free: Vector, device_usage: Usage) -> tuple[int, ...]:
        room = node.machine.gpu_room(device_usage) if node.machine else []
        for name, shift in self._gpu_shifts.items():
            if not (node.machine and name in node.machine.capacity):
                # GPUs that a node only counts are taken to be used one after another.
                whole, rest = divmod(max(0, amount_in(free, shift)), UNIT)
                room += [UNIT] * min(whole, MAX_COUNTED_GPUS) + [rest] * bool(rest)
        return tuple(sorted(room))

    def add_new_nodes(self) -> None:
        node_set = self._node_set
        joined = sorted(
            node for node in node_set.changed_since(self._joined_at) if node.registered and node not in self._index
        )
        self._joined_at = node_set.change_seq
        for node in joined:
            self._index[node] = len(self._nodes)
            self._nodes.append(node)
            self._classes.append(self._new_class)
            self._rows = np.append(self._rows, self._row(node, node.free, node.device_usage))

    def _catch_up(self) -> None:
        for node in self._node_set.changed_since(self._change_seq):
            if node in self._index:
                self._rows[self._index[node]] = self._row(node, node.free, node.device_usage)
        self._change_seq = self._node_set.change_seq

    def _losses_of(self, shape: Shape) -> Losses:
        if self._unvalued:
            self._value.extend(self._unvalued)
            self._unvalued = []
        size = self._value.size
        known = self._losses.get(shape)
        if known is None:
            if len(self._losses) * size > MAX_CACHED_SCORES:
                self._losses.clear()
            gpu, needs = min(gpu_demand(shape)[1], MAX_COUNTED_GPUS * UNIT), np.array(self._needs(shape), float)
            known = self._losses[shape] = Losses(gpu, needs, np.zeros(0), np.zeros(0, np.intp))
        if len(known.loss) < size:
            known.loss = np.append(known.loss, np.full(size, np.nan))
            known.remainder = np.append(known.remainder, np.zeros(size, np.intp))
        return known

    def _scores(self, losses: Losses, rows: Integers, penalties: Floats) -> Iterator[tuple[int, float]]:
        """By position, the lowest first. The first nearly always serves, so the rest are sorted only if asked for."""
        scores = losses.loss[rows] + penalties
        best = int(scores.argmin())
        if isnan(scores[best]):
            states = np.array([*dict.fromkeys(rows[np.isnan(scores)].tolist())])
            losses.loss[states], losses.remainder[states] = self._value.losses(states, losses.gpu, losses.needs)
            yield from self._scores(losses, rows, penalties)
        elif (lowest := float(scores[best])) < inf:
            yield best, lowest
            finite = np.flatnonzero(scores < inf)
            order = finite[scores[finite].argsort(kind="stable")][1:]
            yield from zip(order.tolist(), scores[order].tolist(), strict=True)

    def _penalties_of(self, shape: Shape) -> Floats:
        node_set, key = self._node_set, _node_filter_key(shape)
        known = self._penalties.get(key)
        if known is None:
            if len(self._penalties) * len(self._nodes) > MAX_CACHED_SCORES:
                self._penalties.clear()
            known = self._penalties[key] = Penalties(np.zeros(0))
        if known.version != node_set.version:
            gpu_type = gpu_demand(shape)[0]
            joined = [_penalty(shape, gpu_type, node) for node in self._nodes[len(known.by_node) :]]
            for node in node_set.changed_since(known.change_seq) if len(known.by_node) else ():
                if self._index.get(node, len(self._nodes)) < len(known.by_node):
                    known.by_node[self._index[node]] = _penalty(shape, gpu_type, node)
            known.by_node = np.append(known.by_node, joined)
            known.version, known.change_seq = node_set.version, node_set.change_seq
        return known.by_node

    def picks(self, shape: Shape, plan: Plan, best_fit: ByRank) -> Iterator[Fit]:
        """Where inter-task rules exclude one good node after another, `best_fit` takes over: it has an index."""
        if self._change_seq != self._node_set.change_seq:
            self._catch_up()
        nodes, positions, rows, penalties = self._nodes, self._index, self._rows, self._penalties_of(shape)
        if plan.candidate_nodes is not None:
            if not (among := sorted([positions[node] for node in plan.candidate_nodes if node in positions])):
                return
            nodes, rows, penalties = [nodes[each] for each in among], rows.take(among), penalties.take(among)
            positions = {node: position for position, node in enumerate(nodes)}
        changed, unfit = [node for node in plan.touched if node in positions], list[int]()
        while True:
            if changed:
                rows, penalties = rows.copy(), penalties.copy()
                penalties[unfit], unfit = inf, []
            for node in changed:
                rows[positions[node]] = self._row(node, plan.free(node), plan.device_usage(node))
            losses = self._losses_of(shape)
            excludes = plan.filter_for(shape)
            chosen: Fit | None = None
            enough, ties, filtered = inf, 0, 0
            for index, score in self._scores(losses, rows, penalties):
                if chosen and (score > enough or (ties := ties + 1) > MAX_TIES):
                    break
                node = nodes[index]
                if excludes and excludes(node):
                    if not chosen and (filtered := filtered + 1) > MAX_FILTERED:
                        yield from best_fit.picks(shape, plan)
                        return
                    continue
                fit = plan.fit(shape, node) if node.registered else None
                if fit is None:
                    unfit.append(index)
                    continue
                if 0 < losses.gpu < UNIT:
                    fit = _beside(shape, fit, plan, UNIT - int(losses.remainder[rows[index]]))
                if fit[1] is None or fit[1].aligned:
                    chosen = fit
                    break
                chosen, enough = chosen or fit, score
            if chosen is None:
                return
            yield chosen
            changed = [chosen[0]]


def _beside(shape: Shape, fit: Fit, plan: Plan, in_use: int) -> Fit:
    """Move a share to a GPU of which so much is in use, unless that costs it its locality."""
    node, grant = fit
    if node.machine is None or grant is None or shape.request.numa:
        return fit
    moved = node.machine.choose(plan.device_usage(node), shape.request, in_use)
    return (node, moved) if moved and moved.aligned >= grant.aligned else fit
