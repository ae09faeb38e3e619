"""Scores of nodes under a task's soft rules, with the arithmetic and the default weights of kube-scheduler.

Each of four plugins gives a node 0 to 100 points, normalised over the feasible nodes, and the weighted sum counts.
"""

from collections.abc import Iterator
from math import log

import numpy as np

from moorage.engine.constraints.filters import CountCheck
from moorage.engine.constraints.soft_rules import SoftRules
from moorage.engine.placement.node_arrays import NO_DOMAIN, Integers, Mask, NodeArrays
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape

MAX_SCORE = 100
TAINT_WEIGHT = 3
NODE_AFFINITY_WEIGHT = POD_AFFINITY_WEIGHT = SPREAD_WEIGHT = 2
BATCH = 8
"""How many equally scored nodes the partition's order is asked about at a time."""


class NodeScores:
    """For one shape on one plan. Ports, volumes and devices are left for the caller to check."""

    def __init__(self, arrays: NodeArrays, shape: Shape, plan: Plan) -> None:
        arrays.catch_up()
        self._arrays, self._shape, self._plan = arrays, shape, plan
        self._node_rules = arrays.node_rules(shape)
        self._allowed = self._node_rules.allowed
        if plan.candidate_nodes is not None:
            self._allowed = self._allowed & arrays.among(plan.candidate_nodes)
        self._fits, self._ranks = arrays.fitting(shape).copy(), arrays.ranks.copy()
        for node in plan.altered():
            self.reread(node)

    def reread(self, node: Node) -> None:
        """The plan has changed this node."""
        if (position := self._arrays.position.get(node)) is not None:
            self._fits[position] = self._shape.fits(self._plan.free(node))
            self._ranks[position] = self._plan.rank(node)

    def totals(self, rules: SoftRules) -> tuple[Integers, Integers, Integers]:
        """The positions of the feasible nodes, their weighted sums, and their raw spread scores."""
        feasible = np.flatnonzero(self._feasible())
        total = np.zeros(len(feasible), np.int64)
        if not len(feasible):
            return feasible, total, total
        total += TAINT_WEIGHT * (MAX_SCORE - _share_of_max(self._node_rules.soft_taints[feasible]))
        total += NODE_AFFINITY_WEIGHT * _share_of_max(self._node_rules.preferred_weight[feasible])
        if rules.affinity:
            total += POD_AFFINITY_WEIGHT * self._affinity(rules, feasible)
        score, raw = self._spread(rules, feasible) if rules.spread else (0, np.zeros_like(total))
        return feasible, total + SPREAD_WEIGHT * score, raw

    def best_first(self, rules: SoftRules, preferred: Node | None = None) -> Iterator[list[Node]]:
        """Batches of equally scored nodes. `preferred` comes first, alone, if no node beats it."""
        feasible, total, raw_spread = self.totals(rules)
        nodes = self._arrays.nodes
        while len(feasible):
            # In a large Deployment the rounded score no longer tells a node with a replica from one without.
            is_best = total == total.max()
            is_best &= raw_spread == raw_spread[is_best].min()
            best = feasible[is_best]
            if preferred and self._arrays.position.get(preferred) in best:
                yield [preferred]
            best = best[np.argsort(self._ranks[best], kind="stable")]
            for start in range(0, len(best), BATCH):
                yield [nodes[position] for position in best[start : start + BATCH]]
            feasible, total, raw_spread = feasible[~is_best], total[~is_best], raw_spread[~is_best]

    def _feasible(self) -> Mask:
        feasible = self._allowed & self._fits
        excludes = self._plan.filter_for(self._shape)
        for check in excludes.checks if excludes else ():
            if isinstance(check, CountCheck):
                domains = self._arrays.domains(check.key)
                counts = domains.per_node(check.counts)
                within_bounds = (check.least <= counts) & (counts <= check.most)
                feasible &= np.where(domains.of_node == NO_DOMAIN, not check.needs_label, within_bounds)
        return feasible

    def _affinity(self, rules: SoftRules, feasible: Integers) -> Integers:
        raw = np.zeros(len(feasible), np.int64)
        for term in rules.affinity:
            raw += term.weight * self._arrays.domains(term.key).per_node(term.counts)[feasible]
        raw -= raw.min()
        return (MAX_SCORE * (raw / max(raw.max(), 1))).astype(np.int64)

    def _spread(self, rules: SoftRules, feasible: Integers) -> tuple[Integers, Integers]:
        """Normalised and raw. A node that lacks a required topology label gets 0 for both."""
        terms = [(spread, counts, self._arrays.domains(spread.peers.topology_key)) for spread, counts in rules.spread]
        is_scored = np.ones(len(feasible), np.bool_)
        for spread, _, domains in terms:
            if spread.needs_label:
                is_scored &= domains.of_node[feasible] != NO_DOMAIN
        scored, crowding = feasible[is_scored], np.zeros(np.count_nonzero(is_scored))
        for spread, counts, domains in terms:
            numbers = domains.of_node[scored]
            weight = log(np.count_nonzero(np.bincount(numbers)) + 2)
            crowding += (domains.per_node(counts)[scored] * weight + (spread.max_skew - 1)) * (numbers != NO_DOMAIN)
        score, raw = np.zeros((2, len(feasible)), np.int64)
        if len(scored):
            raw[is_scored] = rounded = (crowding + 0.5).astype(np.int64)
            most = rounded.max()
            score[is_scored] = MAX_SCORE * (most + rounded.min() - rounded) // most if most else MAX_SCORE
        return score, raw


def _share_of_max(raw: Integers) -> Integers:
    return MAX_SCORE * raw // max(int(raw.max()), 1)
