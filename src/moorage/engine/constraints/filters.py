"""The filter that a task's inter-task rules apply to nodes, at one moment."""

from collections.abc import Hashable, Sequence
from math import inf
from typing import Protocol

from msgspec import Struct

from moorage.engine.constraints.node_rules import NodeInfo
from moorage.engine.constraints.overlay_counter import OverlayCounter


class Check(Protocol):
    """One rule, which gives the same answer for all the nodes of a domain."""

    @property
    def rule(self) -> Hashable:
        """A key that is equal for the checks of this rule at other moments."""

    def exclusion(self, node: NodeInfo) -> str | None: ...

    def domain_of(self, node: NodeInfo) -> str | None: ...

    def stamp(self) -> object:
        """While this stays equal, a closed domain stays closed."""


class CountCheck(Struct):
    """The count in the node's domain must lie within bounds."""

    rule: Hashable
    phrase: str
    key: str
    counts: OverlayCounter[str]
    least: int = 0
    most: float = inf
    needs_label: bool = True

    def exclusion(self, node: NodeInfo) -> str | None:
        domain = node.labels.get(self.key)
        if domain is None:
            return self.phrase if self.needs_label else None
        return None if self.least <= self.counts[domain] <= self.most else self.phrase

    def domain_of(self, node: NodeInfo) -> str | None:
        return node.labels.get(self.key)

    def stamp(self) -> object:
        return self.counts, self.counts.rises if self.least else self.counts.falls, self.least, self.most


class Filter(Struct):
    checks: Sequence[Check]

    def __call__(self, node: NodeInfo) -> str | None:
        """Why the task may not run on the node, in a short phrase."""
        for check in self.checks:
            if phrase := check.exclusion(node):
                return phrase
        return None
