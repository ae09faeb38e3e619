"""Turns the placement rules of pods, and the taints of nodes, into the model's constraints.

A pod's identity holds only the labels whose keys a rule for its namespace has mentioned. So a label that differs for
each pod does not make a shape for each pod, and a pod that no inter-pod rule can select needs no identity at all.
"""

import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast, get_args

import msgspec
from msgspec.structs import replace

from moorage.kubernetes.api.affinity import Affinity, Labels, PodToleration, SpreadConstraint
from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Namespace, Node, Pod
from moorage.kubernetes.api.selectors import all_of, having
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import Plugin, PodMustWait
from moorage.model.constraints import (
    ANONYMOUS,
    ANYWHERE,
    EVERY_ADDRESS,
    UNCONSTRAINED,
    Constraints,
    Effect,
    HostPort,
    Identity,
    NodeRules,
    Peers,
    Spread,
    Taint,
    selects,
)
from moorage.model.events import SetForeign, SetNode, TaskGroup

T = TypeVar("T")

CONTROLLER = "controller:uid"
"""The identity label of a replica. No Kubernetes label has a colon in its key, so no pod can set it."""
REPLICA_CONTROLLERS = frozenset({"ReplicaSet", "ReplicationController", "StatefulSet"})
DEFAULT_MAX_SKEWS = {"kubernetes.io/hostname": 3, "topology.kubernetes.io/zone": 5}
"""By topology key, kube-scheduler's default spread."""
ALL_NAMESPACES = None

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


class _Selected(msgspec.Struct):
    """What the rules seen so far select by, in one namespace or in all."""

    keys: set[str] = set()
    unlabelled: bool = False
    """Some rule selects pods that have none of `keys`."""


class PodConstraints(Plugin):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._selected: dict[str | None, _Selected] = {ALL_NAMESPACES: _Selected()}
        self._namespace_keys: set[str] = set()
        self._pods = Index(cluster.pods, lambda pod: [pod.metadata.namespace])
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
        if not (rules.spread or rules.preferred_spread) and (controller := self._replica_controller(pod)):
            rules = _with_default_spread(rules, pod.metadata.namespace, controller)
        constraints = self._completed(rules, pod)
        return task if constraints is None else replace(task, constraints=constraints)

    def amend_foreign(self, pod: Pod, event: SetForeign) -> SetForeign:
        constraints = self._completed(_seen_by_others(pod), pod)
        return event if constraints is None else replace(event, constraints=constraints)

    def _completed(self, rules: Constraints, pod: Pod) -> Constraints | None:
        if rules.affinity or rules.anti_affinity or rules.spread or rules.preferred_affinity or rules.preferred_spread:
            for peers in _terms_of(rules):
                self._track_keys(peers)
        return _assemble(rules, self._identity(pod), _host_ports(pod))

    def _identity(self, pod: Pod) -> Identity | None:
        metadata = pod.metadata
        if not metadata.uid:
            # A declared gang member is read only once, so it keeps what any later rule may ask for.
            namespace = self.cluster.namespaces.items.get(metadata.namespace)
            return Identity(metadata.namespace, metadata.labels, namespace.metadata.labels if namespace else {})
        everywhere = self._selected[ALL_NAMESPACES]
        here = self._selected.get(metadata.namespace, everywhere)
        labels = _only(everywhere.keys | here.keys, metadata.labels) if everywhere.keys or here.keys else {}
        if controller := self._replica_controller(pod):
            labels[CONTROLLER] = controller
        if not (labels or everywhere.unlabelled or here.unlabelled):
            return None
        return Identity(
            metadata.namespace,
            labels,
            self._namespace_labels(self.cluster.namespaces.items.get(metadata.namespace)),
            leaving=metadata.deletion_timestamp is not None,
        )

    def _replica_controller(self, pod: Pod) -> str | None:
        """The uid of the controller whose replicas are spread by default."""
        if pod.metadata.owner_references and self.cluster.settings.spread_replicas:
            controller = pod.controller
            return controller.uid if controller and controller.kind in REPLICA_CONTROLLERS else None
        return None

    def _namespace_labels(self, namespace: Namespace | None) -> dict[str, str]:
        return _only(self._namespace_keys, namespace.metadata.labels) if namespace else {}

    def _track_keys(self, peers: Peers) -> None:
        """Mark as dirty the pods whose identity grows through this term."""
        every_pod = self.cluster.pods.items.values()
        if namespace_keys := {each.key for each in peers.namespace_selector or ()} - self._namespace_keys:
            self._namespace_keys |= namespace_keys
            self._retranslate(every_pod)
        keys, unlabelled = {each.key for each in peers.selector} - {CONTROLLER}, selects(peers.selector, {})
        for namespace in peers.namespaces if peers.namespace_selector is None else [ALL_NAMESPACES]:
            known = self._selected.setdefault(namespace, _Selected())
            added, adds_all = keys - known.keys, unlabelled and not known.unlabelled
            if added or adds_all:
                known.keys |= added
                known.unlabelled |= adds_all
                pods = every_pod if namespace is ALL_NAMESPACES else self._pods[namespace]
                self._retranslate(pod for pod in pods if adds_all or not added.isdisjoint(pod.metadata.labels))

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


def _terms_of(rules: Constraints) -> list[Peers]:
    spread = [each.peers for each in rules.spread + rules.preferred_spread]
    return [*rules.affinity, *rules.anti_affinity, *spread, *(each.peers for each in rules.preferred_affinity)]


def _seen_by_others(pod: Pod) -> Constraints:
    """Of the rules of a pod that already has a node, only its terms about other pods still matter."""
    affinity = bytes(pod.spec.affinity)
    if b"podAntiAffinity" in affinity or b"podAffinity" in affinity:
        try:
            return replace(_translate(_RulesText(pod.metadata.namespace, affinity)), nodes=ANYWHERE)
        except PodMustWait as error:
            log.warning("pod %s: %s", pod.key, error)
    return UNCONSTRAINED


@lru_cache(maxsize=4096)
def _with_default_spread(rules: Constraints, namespace: str, controller: str) -> Constraints:
    selector, namespaces = having({CONTROLLER: controller}), frozenset([namespace])
    spread = (
        Spread(Peers(selector, key, namespaces), skew, needs_label=False) for key, skew in DEFAULT_MAX_SKEWS.items()
    )
    return replace(rules, preferred_spread=tuple(spread))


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
        preferred_affinity=affinity.preferred_peers(namespace, unmerged),
        preferred_spread=tuple(
            each.spread(namespace, own) for each in spread if each.when_unsatisfiable == "ScheduleAnyway"
        ),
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
