"""A pod's affinity, tolerations and spread as Kubernetes writes them, and their form in the model."""

from collections.abc import Mapping
from typing import Literal

from msgspec import field

from moorage.kubernetes.api.selectors import (
    MATCHES_NOTHING,
    LabelSelector,
    NodeSelector,
    NodeSelectorTerm,
    Term,
    all_of,
    having,
)
from moorage.model.constraints import Peers, Positive, Preference, Selector, Spread, Toleration, Weight, WeightedPeers

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

Labels = Mapping[str, str]


class PodToleration(Term):
    key: str = ""
    operator: Literal["", "Equal", "Exists"] = ""
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    toleration_seconds: int | None = None

    def toleration(self) -> Toleration:
        return Toleration(self.key or None, None if self.operator == "Exists" else self.value, self.effect or None)


class PreferredTerm(Term):
    weight: Weight
    preference: NodeSelectorTerm = field(default_factory=NodeSelectorTerm)


class NodeAffinity(Term):
    required: NodeSelector | None = field(default=None, name=REQUIRED)
    preferred: tuple[PreferredTerm, ...] = field(default=(), name=PREFERRED)

    def preferences(self) -> tuple[Preference, ...]:
        return tuple(Preference(term.preference.selector(), term.weight) for term in self.preferred)


class PeerTerm(Term):
    topology_key: str
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()

    def selector(self, own: Labels) -> Selector:
        if self.label_selector is None:
            return MATCHES_NOTHING
        same = having({key: own[key] for key in self.match_label_keys if key in own})
        different = having({key: own[key] for key in self.mismatch_label_keys if key in own}, "NotIn")
        return all_of(self.label_selector.selector() + same + different)


class PodAffinityTerm(PeerTerm):
    namespaces: frozenset[str] = frozenset()
    namespace_selector: LabelSelector | None = None

    def peers(self, namespace: str, own: Labels) -> Peers:
        if self.namespace_selector is None:
            return Peers(self.selector(own), self.topology_key, self.namespaces or frozenset([namespace]))
        return Peers(self.selector(own), self.topology_key, self.namespaces, self.namespace_selector.selector())


class WeightedTerm(Term):
    weight: Weight
    pod_affinity_term: PodAffinityTerm


class PodAffinity(Term):
    required: tuple[PodAffinityTerm, ...] = field(default=(), name=REQUIRED)
    preferred: tuple[WeightedTerm, ...] = field(default=(), name=PREFERRED)


class Affinity(Term):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)

    def preferred_peers(self, namespace: str, own: Labels) -> tuple[WeightedPeers, ...]:
        return tuple(
            WeightedPeers(term.pod_affinity_term.peers(namespace, own), sign * term.weight)
            for sign, rules in ((1, self.pod_affinity), (-1, self.pod_anti_affinity))
            for term in rules.preferred
        )


class SpreadConstraint(PeerTerm, kw_only=True):
    max_skew: Positive
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"]
    min_domains: Positive = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"
    node_taints_policy: Literal["Honor", "Ignore"] = "Ignore"

    def spread(self, namespace: str, own: Labels) -> Spread:
        return Spread(
            Peers(self.selector(own), self.topology_key, frozenset([namespace])),
            self.max_skew,
            self.min_domains,
            honour_affinity=self.node_affinity_policy == "Honor",
            honour_taints=self.node_taints_policy == "Honor",
        )
