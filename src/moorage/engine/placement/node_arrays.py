"""The registered nodes as arrays, so that a score over all of them takes a few vector operations."""

from collections.abc import Callable, Hashable, Iterable
from itertools import compress, count
from operator import attrgetter, is_not
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from moorage.engine.constraints.node_rules import preferred_weight, soft_taint_count
from moorage.engine.constraints.overlay_counter import OverlayCounter
from moorage.engine.state.node import Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]

MAX_CACHED = 64
"""The size of each cache: for request sizes, for node rules and for topology keys."""
NO_DOMAIN = 0

_free, _rank = attrgetter("free"), attrgetter("rank")


class NodeRuleResults(Struct):
    allowed: Mask
    soft_taints: Integers
    preferred_weight: Integers


class Domains(Struct):
    """The values of one node label, numbered from 1."""

    numbers: dict[str, int]
    of_node: Integers

    def per_node(self, counts: OverlayCounter[str]) -> Integers:
        """The count in each node's domain, and 0 for a node without the label."""
        by_number = np.zeros(len(self.numbers) + 1, np.int64)
        merged = counts.merged()
        by_number[[self.numbers.get(domain, NO_DOMAIN) for domain in merged]] = list(merged.values())
        by_number[NO_DOMAIN] = 0
        return by_number[self.of_node]


class NodeArrays:
    """Valid until a node is added, removed or described again. Everything here is a cache, and changes no result."""

    def __init__(self, node_set: NodeSet) -> None:
        self.nodes = node_set.by_name()
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.ranks = np.zeros(0)
        self._node_set = node_set
        self._version = -1
        self._free = list(map(_free, self.nodes))
        self._fitting: dict[int, tuple[Demand, Mask]] = {}
        self._rules: dict[Hashable, NodeRuleResults] = {}
        self._domains: dict[str, Domains] = {}

    def catch_up(self) -> None:
        """Read the nodes whose free capacity has changed. The change log lacks those that have only lost some."""
        free = list(map(_free, self.nodes))
        if self._version != self._node_set.version:
            self._version, self.ranks = self._node_set.version, self._array(map(_rank, self.nodes), np.float64)
        changed = list(compress(count(), map(is_not, free, self._free)))
        if len(changed) * len(self._fitting) > len(free):
            self._fitting.clear()
        for position in changed:
            self.ranks[position] = self.nodes[position].rank
            for demand, fits in self._fitting.values():
                fits[position] = demand.fits(free[position])
        self._free = free

    def fitting(self, shape: Shape) -> Mask:
        """Where there is enough free capacity."""

        def compute() -> tuple[Demand, Mask]:
            return Demand(shape.need), self._array(map(shape.fits, self._free), np.bool_)

        return _cached(self._fitting, shape.need, compute)[1]

    def node_rules(self, shape: Shape) -> NodeRuleResults:
        def compute() -> NodeRuleResults:
            return NodeRuleResults(
                self._array((node.penalty(shape) is not None for node in self.nodes), np.bool_),
                self._array((soft_taint_count(shape.constraints, node) for node in self.nodes), np.int64),
                self._array((preferred_weight(shape.constraints, node) for node in self.nodes), np.int64),
            )

        return _cached(self._rules, shape.filter, compute)

    def domains(self, key: str) -> Domains:
        def compute() -> Domains:
            labels: list[Any] = [node.labels.get(key) for node in self.nodes]
            values = dict.fromkeys(label for label in labels if label is not None)
            numbers = {value: number for number, value in enumerate(values, 1)}
            return Domains(numbers, self._array((numbers.get(label, NO_DOMAIN) for label in labels), np.int64))

        return _cached(self._domains, key, compute)

    def among(self, nodes: Iterable[Node]) -> Mask:
        mask = np.zeros(len(self.nodes), np.bool_)
        mask[[self.position[node] for node in nodes if node in self.position]] = True
        return mask

    def _array(self, values: Iterable[Any], kind: type[Any]) -> NDArray[Any]:
        return np.fromiter(values, kind, len(self.nodes))


def _cached(cache: dict[K, T], key: K, compute: Callable[[], T]) -> T:
    if key not in cache:
        if len(cache) >= MAX_CACHED:
            del cache[next(iter(cache))]
        cache[key] = compute()
    return cache[key]
