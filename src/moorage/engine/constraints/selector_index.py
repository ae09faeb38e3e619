"""Indexes that find the tasks a selector includes, and the selectors that include a task, without trying them all.

A *trait* is something that a task has: a label, its namespace, or just existing. A selector can only include tasks
that have one of the traits of an *anchor*, so it is enough to look among those.
"""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from moorage.engine.constraints.overlay_counter import adjust
from moorage.model.constraints import Identity, Peers

T = TypeVar("T", bound=Hashable)
Trait = tuple[str, ...]


def _traits(identity: Identity) -> list[Trait]:
    return [*identity.labels.items(), (identity.namespace,), ()]


class _LabelIndex(dict[Trait, dict[T, None]]):
    """Items by trait, in the order of their arrival."""

    def put(self, traits: list[Trait], item: T) -> None:
        for trait in traits:
            self.setdefault(trait, {})[item] = None

    def take(self, traits: list[Trait], item: T) -> None:
        for trait in traits:
            del self[trait][item]
            if not self[trait]:
                del self[trait]

    def under(self, traits: list[Trait]) -> list[T]:
        return [item for trait in traits if trait in self for item in self[trait]]

    def rarest_anchor(self, peers: Peers) -> list[Trait]:
        anchors: list[list[Trait]] = [
            [(each.key, value) for value in each.values] for each in peers.selector if each.operator == "In"
        ]
        if not anchors:
            return [(name,) for name in peers.namespaces] if peers.namespace_selector is None else [()]
        return min(anchors, key=lambda anchor: sum(len(self.get(trait, ())) for trait in anchor))


class PlacedIdentities:
    """How many tasks of each identity are on each node. In a plan these are differences, and may be negative."""

    def __init__(self) -> None:
        self._counts: dict[Identity, dict[str, int]] = {}
        self._index = _LabelIndex[Identity]()

    def change(self, identity: Identity, node: str, by: int) -> None:
        by_node = self._counts.get(identity)
        if by_node is None:
            by_node = self._counts[identity] = {}
            self._index.put(_traits(identity), identity)
        adjust(by_node, node, by)
        if not by_node:
            del self._counts[identity]
            self._index.take(_traits(identity), identity)

    def candidates(self, peers: Peers) -> Iterator[tuple[Identity, dict[str, int]]]:
        """At least the identities that `peers` includes, with their counts by node."""
        for identity in self._index.under(self._index.rarest_anchor(peers)):
            yield identity, self._counts[identity]


class SelectorIndex(Generic[T]):
    """Items that each wait for the tasks of one selector."""

    def __init__(self) -> None:
        self._anchors: dict[T, list[Trait]] = {}
        self._index = _LabelIndex[T]()

    def add(self, item: T, peers: Peers) -> None:
        self._anchors[item] = self._index.rarest_anchor(peers)
        self._index.put(self._anchors[item], item)

    def remove(self, item: T) -> None:
        self._index.take(self._anchors.pop(item), item)

    def candidates(self, identity: Identity) -> list[T]:
        """At least the items whose selector includes the identity."""
        return self._index.under(_traits(identity)) if self._anchors else []
