"""The rules whose answer depends only on the task and the node, and so can be cached."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Protocol

from moorage.model.constraints import ANYWHERE, UNCONSTRAINED, Constraints, NodeRules, Taint, Toleration, selects_node

CORDON = Taint("node.kubernetes.io/unschedulable")


class NodeInfo(Protocol):
    """What constraints see of a node."""

    @property
    def id(self) -> str: ...
    @property
    def labels(self) -> Mapping[str, str]: ...
    @property
    def taints(self) -> Sequence[Taint]: ...
    @property
    def schedulable(self) -> bool: ...


def fit_key(constraints: Constraints | None) -> Hashable | None:
    """Equal keys fit the same nodes in every state. The identity is part of it: another task's rule may name it."""
    return None if constraints == UNCONSTRAINED else constraints


def static_key(constraints: Constraints | None) -> NodeRules | None:
    """Equal keys give equal `exclusion` and `preference`."""
    return None if constraints is None or constraints.nodes == ANYWHERE else constraints.nodes


def exclusion(constraints: Constraints | None, node: NodeInfo) -> str | None:
    """Why the task may not run on the node, in a short phrase."""
    rules = constraints.nodes if constraints else ANYWHERE
    if not node.schedulable and not any(toleration.covers(CORDON) for toleration in rules.tolerations):
        return "cordoned"
    if node.taints and (taint := barring_taint(rules.tolerations, node)):
        return f"taint {taint.key}={taint.value}" if taint.value else f"taint {taint.key}"
    if rules.affinity is not None and not selects_node(rules.affinity, node.id, node.labels):
        return "node affinity"
    for reach in rules.storage:
        if not selects_node(reach.nodes, node.id, node.labels):
            return reach.otherwise
    return None


def preference(constraints: Constraints | None, node: NodeInfo) -> int:
    """Higher is better. One `PreferNoSchedule` taint outweighs all of the task's preferred affinities."""
    rules = constraints.nodes if constraints else ANYWHERE
    if not rules.preferred and not node.taints:
        return 0
    taint_weight = 1 + sum(each.weight for each in rules.preferred)
    return preferred_weight(constraints, node) - taint_weight * soft_taint_count(constraints, node)


def preferred_weight(constraints: Constraints | None, node: NodeInfo) -> int:
    """The sum of the weights of the task's preferred node affinity terms that match the node."""
    terms = constraints.nodes.preferred if constraints else ()
    return sum(each.weight for each in terms if selects_node((each.selector,), node.id, node.labels)) if terms else 0


def soft_taint_count(constraints: Constraints | None, node: NodeInfo) -> int:
    """How many `PreferNoSchedule` taints of the node the task does not tolerate."""
    if not node.taints:
        return 0
    tolerations = constraints.nodes.tolerations if constraints else ()
    return sum(taint.effect == "PreferNoSchedule" for taint in _untolerated(tolerations, node))


def barring_taint(tolerations: Sequence[Toleration], node: NodeInfo) -> Taint | None:
    return next((taint for taint in _untolerated(tolerations, node) if taint.effect != "PreferNoSchedule"), None)


def _untolerated(tolerations: Sequence[Toleration], node: NodeInfo) -> Iterator[Taint]:
    return (taint for taint in node.taints if not any(toleration.covers(taint) for toleration in tolerations))
