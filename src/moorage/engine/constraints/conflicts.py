"""Where one task keeps another out, through anti-affinity, a spread, a port or a volume."""

from collections.abc import Hashable, Iterator
from typing import Final

from msgspec import Struct

from moorage.engine.constraints.domain_counts import spread_query
from moorage.engine.constraints.node_rules import NodeInfo
from moorage.engine.constraints.ports_and_volumes import cannot_share_a_node, compete
from moorage.model.constraints import Constraints

# A scope is a topology key or one of these, which no label can be named.
NODE: Final = " node"
CLUSTER: Final = " cluster"

Domain = tuple[str, str | None]
"""A scope, and a node's value in it."""


def conflict_scopes(task: Constraints, other: Constraints) -> Iterator[str]:
    """The scopes within which `other` can keep `task` from starting."""
    for peers in task.anti_affinity:
        if peers.include(other.identity):
            yield peers.topology_key
    for peers in other.anti_affinity:
        if peers.include(task.identity):
            yield peers.topology_key
    for spread in task.spread:
        if spread_query(spread, task).counts(other.identity):
            yield spread.peers.topology_key
    if (task.ports or task.volumes) and compete(task, other):
        shared = {volume.id for volume in task.volumes} & {volume.id for volume in other.volumes}
        volumes = (*task.volumes, *other.volumes)
        yield CLUSTER if any(each.exclusive == "cluster" and each.id in shared for each in volumes) else NODE


def always_conflict(one: Constraints, other: Constraints, node: NodeInfo) -> bool:
    """Whether the two cannot both be on the node, whatever else runs."""
    for task, peer in (one, other), (other, one):
        for peers in task.anti_affinity:
            if peers.topology_key in node.labels and peers.include(peer.identity):
                return True
    return cannot_share_a_node(one, other)


def domain_of(node: NodeInfo, scope: str) -> Domain:
    return scope, node.id if scope == NODE else "" if scope == CLUSTER else node.labels.get(scope)


class ReservedDomains(Struct):
    """A check that keeps a task out of the domains where it would be in the way of a reservation's holder."""

    closed: frozenset[Domain]
    rule: Hashable = "reservation"

    def exclusion(self, node: NodeInfo) -> str | None:
        return "a reservation" if any(domain_of(node, domain[0]) == domain for domain in self.closed) else None

    def domain_of(self, node: NodeInfo) -> str:
        return node.id

    def stamp(self) -> object:
        return self.closed
