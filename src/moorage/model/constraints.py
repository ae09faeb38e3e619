"""Where a task may run, apart from free capacity. Each rule means what the rule of the same name means in Kubernetes.

A task's `Constraints` has three parts: what it is (`identity`), which nodes it accepts (`nodes`), and its rules about
the tasks around it. Everything is hashable, because tasks with equal constraints share one shape.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

# No Kubernetes label has a colon in its key, so these cannot collide with one.
NODE_NAME = "node:name"
"""In a requirement on nodes, this key stands for the node's id."""
ATTACH_LIMIT = "attach-limit:"
"""Followed by a driver's name, the node label that says how many of that driver's volumes the node can attach."""

EVERY_ADDRESS = "0.0.0.0"

Operator = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Weight = Annotated[int, Meta(ge=1, le=100)]

_INTEGER = re.compile(r"[+-]?[0-9]{1,63}")


@lru_cache(maxsize=1024)
def integer_in(label: str | None) -> int | None:
    """A label's value as a 64-bit integer, if it is one."""
    return int(label) if label and _INTEGER.fullmatch(label) and -(2**63) <= int(label) < 2**63 else None


class Rule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, cache_hash=True, gc=False):
    pass


class Requirement(Rule, frozen=True):
    key: str
    operator: Operator = "In"
    values: frozenset[str] = frozenset()

    def admits(self, label: str | None) -> bool:
        match self.operator:
            case "In":
                return label in self.values
            case "NotIn":
                return label not in self.values
            case "Exists":
                return label is not None
            case "DoesNotExist":
                return label is None
        number = integer_in(label)
        bound = integer_in(min(self.values)) if len(self.values) == 1 else None
        if number is None or bound is None:
            return False
        return number > bound if self.operator == "Gt" else number < bound


Selector = tuple[Requirement, ...]
"""All requirements must hold, so the empty selector matches everything."""
AnyOf = tuple[Selector, ...]
"""One selector must match, so an empty tuple matches nothing."""


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement.admits(labels.get(requirement.key)) for requirement in selector)


def selects_node(choice: AnyOf, name: str, labels: Mapping[str, str]) -> bool:
    return any(
        all(each.admits(name if each.key == NODE_NAME else labels.get(each.key)) for each in selector)
        for selector in choice
    )


class Taint(Rule, frozen=True):
    key: str
    value: str = ""
    effect: Effect = "NoSchedule"


class Toleration(Rule, frozen=True):
    """A field left out matches any taint."""

    key: str | None = None
    value: str | None = None
    effect: Effect | None = None

    def covers(self, taint: Taint) -> bool:
        return (
            self.key in (None, taint.key) and self.value in (None, taint.value) and self.effect in (None, taint.effect)
        )


class Preference(Rule, frozen=True):
    selector: Selector
    weight: Weight = 1


class AllowedNodes(Rule, frozen=True):
    """The nodes from which a volume or an allocated resource claim can be used."""

    nodes: AnyOf
    otherwise: str = "volume node affinity"
    """The reason that an explanation gives for the other nodes."""
    temporary: bool = False
    """The rule will be lifted, so an explanation does not say that the task can never start."""


class NodeRules(Rule, frozen=True):
    """The rules whose answer depends on the node alone."""

    affinity: AnyOf | None = None
    tolerations: tuple[Toleration, ...] = ()
    preferred: tuple[Preference, ...] = ()
    storage: tuple[AllowedNodes, ...] = ()


class Identity(Rule, frozen=True):
    """The part of a task that other tasks' affinity and spread rules select on."""

    namespace: str = ""
    labels: dict[str, str] = {}
    namespace_labels: dict[str, str] = {}
    leaving: bool = False
    """The task is terminating, and no longer counts towards a spread."""

    def __hash__(self) -> int:
        return hash((self.namespace, frozenset(self.labels.items()), self.leaving))


class Peers(Rule, frozen=True):
    """The tasks that a selector matches, and the node label whose values are the domains that they occupy."""

    selector: Selector
    topology_key: str
    namespaces: frozenset[str] = frozenset({""})
    namespace_selector: Selector | None = None
    """The namespaces that this selector matches are added to `namespaces`."""

    def include(self, identity: Identity) -> bool:
        return selects(self.selector, identity.labels) and (
            identity.namespace in self.namespaces
            or (self.namespace_selector is not None and selects(self.namespace_selector, identity.namespace_labels))
        )


class Spread(Rule, frozen=True):
    """No domain may get more than `max_skew` peers above the emptiest one."""

    peers: Peers
    max_skew: Positive = 1
    min_domains: Positive = 1
    """With fewer domains than this, the emptiest is taken to hold nothing."""
    honour_affinity: bool = True
    """Nodes outside the task's node affinity are left out of the count."""
    honour_taints: bool = False
    needs_label: bool = True
    """In a preferred spread: a node without the topology label gets no points. Otherwise it counts as empty."""


class WeightedPeers(Rule, frozen=True):
    """Each of these peers in a node's domain adds `weight` to the node's score. A negative weight is anti-affinity."""

    peers: Peers
    weight: Annotated[int, Meta(ge=-100, le=100)] = 1


class HostPort(Rule, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)]
    protocol: str = "TCP"
    address: str = EVERY_ADDRESS


class Volume(Rule, frozen=True):
    id: str
    driver: str | None = None
    """The volume counts against the node's attach limit for this driver, once however many tasks there use it."""
    exclusive: Literal["node", "cluster"] | None = None
    """Where no other task may use it at the same time."""


ANYWHERE = NodeRules()
ANONYMOUS = Identity()


class Constraints(Rule, frozen=True):
    identity: Identity = ANONYMOUS
    nodes: NodeRules = ANYWHERE
    affinity: tuple[Peers, ...] = ()
    """The node must share each domain with a task that all of these include. The first of a group may go anywhere."""
    anti_affinity: tuple[Peers, ...] = ()
    """The task shares no domain with these, whichever of them comes first."""
    spread: tuple[Spread, ...] = ()
    ports: tuple[HostPort, ...] = ()
    volumes: tuple[Volume, ...] = ()
    preferred_affinity: tuple[WeightedPeers, ...] = ()
    """It counts in both directions: also when one of the peers is placed after the task."""
    preferred_spread: tuple[Spread, ...] = ()


UNCONSTRAINED = Constraints()
