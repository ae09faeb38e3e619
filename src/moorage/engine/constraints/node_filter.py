"""A task's hard node rules, with those that only list label values set apart, because an index can look them up."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from moorage.engine.constraints.node_rules import NodeInfo
from moorage.model.constraints import ANYWHERE, NODE_NAME, AllowedNodes, AnyOf, Constraints, NodeRules, Requirement
from moorage.model.topology import Claim

Label = str | None
"""A label's key, or None for the node's name."""
Selector = tuple[tuple[str, frozenset[str]], ...]


class NodeFilter(Struct, frozen=True, cache_hash=True):
    accepted: tuple[tuple[Label, frozenset[str]], ...] = ()
    """Each of these labels must have one of its values. The one with the fewest comes first."""
    refused: frozenset[tuple[Label, str]] = frozenset()
    other_rules: Constraints | None = None
    claim: Claim | None = None
    ignores_cordon: bool = False

    def admits_labels(self, node: NodeInfo) -> bool:
        for label, values in self.accepted:
            if value_of(label, node) not in values:
                return False
        return not (self.refused and any(value_of(label, node) == value for label, value in self.refused))

    def without_labels(self) -> "NodeFilter":
        return replace(self, accepted=(), refused=frozenset()) if self.accepted or self.refused else self


ANY_NODE = NodeFilter()
ANY_NODES = frozenset([ANY_NODE])


def value_of(label: Label, node: NodeInfo) -> str | None:
    return node.id if label is None else node.labels.get(label)


@lru_cache(maxsize=1024)
def node_filter_of(
    selector: Selector, required_node: str | None, rules: NodeRules | None, claim: Claim | None
) -> NodeFilter:
    accepted: dict[Label, frozenset[str]] = dict(selector)
    refused: set[tuple[Label, str]] = set()
    if required_node is not None:
        accepted[None] = frozenset([required_node])

    def take_lists(terms: AnyOf) -> AnyOf | None:
        """Returns what is left of the terms. Of several, any one will do, so none of their lists is binding."""
        if len(terms) != 1:
            return terms
        for each in terms[0]:
            label = None if each.key == NODE_NAME else each.key
            if each.operator == "In":
                accepted[label] = accepted.get(label, each.values) & each.values
            elif each.operator == "NotIn":
                refused.update((label, value) for value in each.values)
        return (rest,) if (rest := _without_lists(terms[0])) else None

    other_rules = ANYWHERE
    if rules:
        affinity = None if rules.affinity is None else take_lists(rules.affinity)
        storage = [AllowedNodes(rest) for each in rules.storage if (rest := take_lists(each.nodes)) is not None]
        other_rules = NodeRules(affinity, rules.tolerations, storage=tuple(storage))
    return NodeFilter(
        tuple(sorted(accepted.items(), key=lambda item: len(item[1]))),
        frozenset(refused),
        None if other_rules == ANYWHERE else Constraints(nodes=other_rules),
        claim,
        ignores_cordon=required_node is not None,
    )


def _without_lists(term: Iterable[Requirement]) -> tuple[Requirement, ...]:
    return tuple([each for each in term if each.operator not in ("In", "NotIn")])
