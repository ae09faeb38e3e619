"""Turns the placement rules of pods, and the taints of nodes, into the model's constraints.

A pod's identity holds only the labels whose keys some rule has mentioned. So a label that differs for each pod does not
make a shape for each pod, and in a cluster without inter-pod rules no pod needs an identity at all.
"""

import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast, get_args

import msgspec
from msgspec.structs import replace

from moorage.kubernetes.api.affinity import Affinity, Labels, PodToleration, SpreadConstraint
from moorage.kubernetes.api.objects import Namespace, Node, Pod
from moorage.kubernetes.api.selectors import all_of, having
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import Plugin, PodMustWait
from moorage.model.constraints import (
    ANONYMOUS,
    EVERY_ADDRESS,
    UNCONSTRAINED,
    Constraints,
    Effect,
    HostPort,
    Identity,
    NodeRules,
    Peers,
    Taint,
)
from moorage.model.events import SetForeign, SetNode, TaskGroup

T = TypeVar("T")

log = logging.getLogger(__name__)


class _RulesText(NamedTuple):
    """A pod's rules as text, which the pods of one workload share."""

    namespace: str
    affinity: bytes
    spread: bytes = b""
    tolerations: bytes = b""
    node_selector: tuple[tuple[str, str], ...] = ()
    own_labels: tuple[tuple[str, str], ...] = ()
    """The labels that `matchLabelKeys` may refer to."""
    admitted: bool = True
    """The API server has merged the label keys of affinity terms into their selectors."""


class PodConstraints(Plugin):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._has_peer_rules = False
        self._label_keys: set[str] = set()
        self._namespace_keys: set[str] = set()
        cluster.namespaces.handlers.append(self._on_namespace)

    def amend_node(self, node: Node, event: SetNode) -> SetNode:
        known = (taint for taint in node.spec.taints if taint.effect in get_args(Effect))
        return replace(event, taints=tuple(Taint(each.key, each.value, cast(Effect, each.effect)) for each in known))

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        try:
            rules = _translate(_rules_text(pod))
        except PodMustWait:
            if task.node is None:
                raise
            rules = _seen_by_others(pod)
        constraints = self._completed(rules, pod)
        return task if constraints is None else replace(task, constraints=constraints)

    def amend_foreign(self, pod: Pod, event: SetForeign) -> SetForeign:
        constraints = self._completed(_seen_by_others(pod), pod)
        return event if constraints is None else replace(event, constraints=constraints)

    def _completed(self, rules: Constraints, pod: Pod) -> Constraints | None:
        if rules.affinity or rules.anti_affinity or rules.spread:
            self._track_keys([*rules.affinity, *rules.anti_affinity, *(spread.peers for spread in rules.spread)])
        return _assemble(rules, self._identity(pod), _host_ports(pod))

    def _identity(self, pod: Pod) -> Identity | None:
        metadata = pod.metadata
        if not metadata.uid:
            # A declared gang member is read only once, so it keeps what any later rule may ask for.
            namespace = self.cluster.namespaces.items.get(metadata.namespace)
            return Identity(metadata.namespace, metadata.labels, namespace.metadata.labels if namespace else {})
        if not self._has_peer_rules:
            return None
        return Identity(
            metadata.namespace,
            _only(self._label_keys, metadata.labels),
            self._namespace_labels(self.cluster.namespaces.items.get(metadata.namespace)),
            leaving=metadata.deletion_timestamp is not None,
        )

    def _namespace_labels(self, namespace: Namespace | None) -> dict[str, str]:
        return _only(self._namespace_keys, namespace.metadata.labels) if namespace else {}

    def _track_keys(self, terms: list[Peers]) -> None:
        """Mark as dirty the pods whose identity gains a label through these terms."""
        label_keys = {each.key for peers in terms for each in peers.selector} - self._label_keys
        namespace_keys = {each.key for peers in terms for each in peers.namespace_selector or ()} - self._namespace_keys
        pods = self.cluster.pods.items.values()
        if namespace_keys or not self._has_peer_rules:
            self._retranslate(pods)
        elif label_keys:
            self._retranslate(pod for pod in pods if not label_keys.isdisjoint(pod.metadata.labels))
        self._has_peer_rules = True
        self._label_keys |= label_keys
        self._namespace_keys |= namespace_keys

    def _on_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        if new and self._namespace_labels(old) != self._namespace_labels(new):
            self._retranslate(pod for pod in self.cluster.pods.items.values() if pod.metadata.namespace == new.key)

    def _retranslate(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            self.cluster.retranslate_pod(pod.key)


def _only(keys: set[str], labels: Labels) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key in keys}


def _rules_text(pod: Pod) -> _RulesText:
    spec, admitted = pod.spec, bool(pod.metadata.uid)
    spread = bytes(spec.topology_spread_constraints)
    labels = pod.metadata.labels.items() if not admitted or b"matchLabelKeys" in spread else ()
    return _RulesText(
        pod.metadata.namespace,
        bytes(spec.affinity),
        spread,
        bytes(spec.tolerations),
        tuple(spec.node_selector.items()),
        tuple(label for label in labels if not admitted or label[0].encode() in spread),
        admitted,
    )


def _seen_by_others(pod: Pod) -> Constraints:
    """Of the rules of a pod that already has a node, only anti-affinity still matters."""
    affinity = bytes(pod.spec.affinity)
    if b"podAntiAffinity" in affinity:
        try:
            return Constraints(anti_affinity=_translate(_RulesText(pod.metadata.namespace, affinity)).anti_affinity)
        except PodMustWait as error:
            log.warning("pod %s: %s", pod.key, error)
    return UNCONSTRAINED


@lru_cache(maxsize=4096)
def _translate(written: _RulesText) -> Constraints:
    def decode(name: str, text: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(text, type=kind) if text else kind()
        except (msgspec.DecodeError, RecursionError) as error:
            raise PodMustWait(f"Moorage cannot evaluate `{name}`: {error}") from None

    affinity = decode("affinity", written.affinity, Affinity)
    spread = decode("topologySpreadConstraints", written.spread, list[SpreadConstraint])
    tolerations = decode("tolerations", written.tolerations, list[PodToleration])

    selector, required = having(dict(written.node_selector)), affinity.node_affinity.required
    choice = tuple(all_of(selector + term) for term in (required.choice() if required else [()]))
    namespace, own = written.namespace, dict(written.own_labels)
    unmerged = {} if written.admitted else own
    return Constraints(
        nodes=NodeRules(
            affinity=choice if selector or required else None,
            tolerations=tuple(each.toleration() for each in tolerations),
            preferred=affinity.node_affinity.preferences(),
        ),
        affinity=tuple(term.peers(namespace, unmerged) for term in affinity.pod_affinity.required),
        anti_affinity=tuple(term.peers(namespace, unmerged) for term in affinity.pod_anti_affinity.required),
        spread=tuple(each.spread(namespace, own) for each in spread if each.when_unsatisfiable == "DoNotSchedule"),
    )


def _host_ports(pod: Pod) -> tuple[HostPort, ...]:
    """With `hostNetwork`, the API server has made every container port a host port."""
    sidecars = [container for container in pod.spec.init_containers if container.restart_policy == "Always"]
    return tuple(
        HostPort(port.host_port, port.protocol, port.host_ip or EVERY_ADDRESS)
        for container in (*sidecars, *pod.spec.containers)
        for port in container.ports
        if port.host_port
    )


@lru_cache(maxsize=4096)
def _assemble(rules: Constraints, identity: Identity | None, ports: tuple[HostPort, ...]) -> Constraints | None:
    """Cached so that equal pods share one object."""
    constraints = replace(rules, identity=identity or ANONYMOUS, ports=ports)
    return None if constraints == UNCONSTRAINED else constraints
