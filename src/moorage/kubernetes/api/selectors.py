"""Kubernetes' label and node selectors, and their form in the model."""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from moorage.model.constraints import NODE_NAME, AnyOf, Operator, Requirement, Selector

MATCHES_NOTHING: Selector = (Requirement(""),)


class Term(Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    """Part of a rule. A field that a later Kubernetes adds may narrow the rule, so it is never skipped."""


class Expression(Term):
    key: str
    operator: Operator = "In"
    values: frozenset[str] = frozenset()

    def requirement(self) -> Requirement:
        return Requirement(self.key, self.operator, self.values)


class FieldExpression(Term):
    key: Literal["metadata.name"]
    operator: Literal["In", "NotIn"]
    values: frozenset[str] = frozenset()


class LabelSelector(Term):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()

    def selector(self) -> Selector:
        return all_of([*having(self.match_labels), *(each.requirement() for each in self.match_expressions)])


class NodeSelectorTerm(Term):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[FieldExpression, ...] = ()

    def selector(self) -> Selector:
        names = [Requirement(NODE_NAME, each.operator, each.values) for each in self.match_fields]
        return all_of([*names, *(each.requirement() for each in self.match_expressions)]) or MATCHES_NOTHING


class NodeSelector(Term):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    def choice(self) -> AnyOf:
        return tuple(term.selector() for term in self.node_selector_terms)


def having(labels: Mapping[str, str], operator: Operator = "In") -> Selector:
    return tuple(Requirement(key, operator, frozenset([value])) for key, value in labels.items())


def all_of(requirements: Iterable[Requirement]) -> Selector:
    """In one order, so that rules that say the same are equal."""
    return tuple(sorted(set(requirements), key=lambda each: (each.key, each.operator, sorted(each.values))))


def named(nodes: Iterable[str]) -> AnyOf:
    return ((Requirement(NODE_NAME, "In", frozenset(nodes)),),)
