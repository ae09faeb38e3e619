"""Nodes and pods in the engine's terms."""

import logging
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from moorage.kubernetes.api.affinity import Affinity
from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.api.quantity import amounts_of, capped
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.labels import task_name
from moorage.kubernetes.context.plugin import Plugin, PodMustWait
from moorage.kubernetes.gangs.workload import Role
from moorage.model.events import SetForeign, SetNode, TaskGroup

MAX_SECONDS = 10**12
CRITICAL_CLASSES = ("system-cluster-critical", "system-node-critical")

log = logging.getLogger(__name__)


def pod_tags(namespace: str, name: str) -> dict[str, str]:
    """The tags by which YuniKorn's web pages name a pod."""
    return {"kubernetes.io/meta/namespace": namespace, "kubernetes.io/meta/podName": name}


def is_owned_by(pod: Pod, kind: str) -> bool:
    return any(owner.kind == kind for owner in pod.metadata.owner_references)


def _is_service(pod: Pod) -> bool:
    return pod.spec.restart_policy == "Always" and not pod.spec.active_deadline_seconds


class Translator:
    """Equal objects give equal results, all at time 0, so a comparison shows whether the engine needs an update."""

    def __init__(self, cluster: Cluster, plugins: Sequence[Plugin]) -> None:
        self.plugins = plugins
        self._cluster = cluster

    def node(self, node: Node) -> SetNode:
        event = SetNode(
            at=0,
            id=node.key,
            capacity=capped(amounts_of(node.status.allocatable)),
            schedulable=not node.spec.unschedulable,
            labels=node.metadata.labels,
        )
        for plugin in self.plugins:
            try:
                event = plugin.amend_node(node, event)
            except Exception:
                log.exception("node %s is unschedulable, because it cannot be read", node.key)
                return msgspec.structs.replace(event, schedulable=False)
        return event

    def foreign(self, pod: Pod, node: str) -> SetForeign:
        tags = pod_tags(pod.metadata.namespace, pod.metadata.name)
        tags["foreign"] = "static" if is_owned_by(pod, "Node") else "default"
        event = SetForeign(at=0, id=pod.metadata.uid, node=node, resources=pod_request(pod), tags=tags)
        for plugin in self.plugins:
            try:
                event = plugin.amend_foreign(pod, event)
            except Exception:
                log.exception("pod %s is counted by its size alone", pod.key)
        return event

    def task(self, pod: Pod, node: str | None) -> TaskGroup:
        """Raises PodMustWait, but never with a `node`: what runs is always allocated."""
        spec = pod.spec
        deadline, grace = spec.active_deadline_seconds, min(max(spec.termination_grace_period_seconds, 0), MAX_SECONDS)
        task = TaskGroup(
            resources=pod_request(pod),
            priority=spec.priority,
            time_limit=deadline and min(deadline + grace, MAX_SECONDS),
            name=task_name(pod),
            since=pod.metadata.creation_timestamp.timestamp(),
            required_node=_only_node(bytes(spec.affinity)) if spec.affinity and is_owned_by(pod, "DaemonSet") else None,
            preemptible=self._allows_preemption(pod),
            grace_period=grace,
            may_preempt=spec.preemption_policy != "Never",
            critical=spec.priority_class_name in CRITICAL_CLASSES,
            service=_is_service(pod),
            node=node,
            leaving=pod.metadata.deletion_timestamp is not None,
        )
        return self._amended(pod, task)

    def placeholder(self, role: Role, declarer: Pod) -> TaskGroup:
        """Placeholders for a role, with the priority of the pod that declares it."""
        metadata = {"name": role.name, "namespace": declarer.metadata.namespace, "labels": role.labels_under(declarer)}
        member = msgspec.json.decode(msgspec.json.encode({"metadata": metadata, "spec": role.pod_spec()}), type=Pod)
        task = TaskGroup(
            resources=pod_request(member),
            count=role.min_member,
            priority=declarer.spec.priority,
            since=declarer.metadata.creation_timestamp.timestamp(),
            preemptible=self._allows_preemption(declarer),
            may_preempt=declarer.spec.preemption_policy != "Never",
            critical=declarer.spec.priority_class_name in CRITICAL_CLASSES,
            service=_is_service(declarer),
            role=role.name,
            hold=True,
        )
        return self._amended(member, task)

    def _amended(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        for plugin in self.plugins:
            try:
                task = plugin.amend_task(pod, task)
            except PodMustWait:
                if not task.node:
                    raise
            except Exception as error:
                # One pod that triggers a bug of ours must not stop the others.
                log.exception("cannot read pod %s", pod.key)
                if not task.node:
                    raise PodMustWait(f"the scheduler cannot read this pod: {error!r}") from None
        return task

    def _allows_preemption(self, pod: Pod) -> bool:
        choice = pod.metadata.annotations.get(labels.ALLOW_PREEMPTION)
        if choice not in ("true", "false"):
            priority_class = self._cluster.priority_classes.items.get(pod.spec.priority_class_name)
            choice = priority_class.metadata.annotations.get(labels.ALLOW_PREEMPTION) if priority_class else None
        return choice != "false"


@lru_cache(maxsize=256)
def _only_node(affinity: bytes) -> str | None:
    """The node to which the DaemonSet controller has tied its pod."""
    try:
        required = msgspec.json.decode(affinity, type=Affinity).node_affinity.required
    except msgspec.DecodeError:
        return None  # The constraints then say what cannot be read.
    fields = (field for term in (required.node_selector_terms if required else ()) for field in term.match_fields)
    return next((min(field.values) for field in fields if field.operator == "In" and field.values), None)
