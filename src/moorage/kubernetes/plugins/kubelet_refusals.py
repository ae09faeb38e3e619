"""Keeps pods off a node whose kubelet has refused one like them. It would refuse each replacement too."""

import asyncio
import time
from collections.abc import Hashable

from msgspec import Struct
from msgspec.structs import replace

from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.api.pod_requests import pod_request
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import Plugin
from moorage.kubernetes.plugins.node_topology import pinned_containers
from moorage.model.constraints import NODE_NAME, UNCONSTRAINED, AllowedNodes, Requirement
from moorage.model.events import TaskGroup
from moorage.model.quantity import resource_name

REFUSAL_SECONDS = 600
"""The longest that a refusal counts. Its cause may pass without any sign."""
KEEP_OFF_SECONDS = 30
MAX_SCAN_SHARE = 0.1
"""Of our time. Finding the waiting pods that a refusal concerns reads them all, and refusals come in bursts."""
_PINNING_REASONS = "TopologyAffinityError", "SMTAlignmentError", "UnexpectedAdmissionError"


class _Refusal(Struct, eq=False):
    lacking_pinned: frozenset[str] = frozenset()
    """It ends with a pod that has exclusive CPUs or devices of one of these types."""
    lacking: str | None = None
    """It ends with a pod that requests this resource type."""

    def ends_with(self, pod: Pod) -> bool:
        return self.lacking in pod_request(pod) or not self.lacking_pinned.isdisjoint(_pinned_types(pod))


class KubeletRefusals(Plugin):
    """A refusal for lack of resources holds for all pods of that size, and any other for the refused pod's workload.

    One user's forbidden sysctl must not keep the pods of others off a node.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._refusals: dict[str, dict[Hashable, _Refusal]] = {}
        """By node, and by one of the keys that `_keys` gives."""
        self._nodes: dict[Hashable, set[str]] = {}
        self._changed_keys: set[Hashable] = set()
        self._next_scan = 0.0
        cluster.pods.handlers.append(self._on_pod)
        cluster.nodes.handlers.append(self._on_node)

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        if not self._nodes or pod.spec.node_name:
            return task
        barred = frozenset(node for key in _keys(pod) for node in self._nodes.get(key, ()))
        if not barred:
            return task
        allowed = AllowedNodes(((Requirement(NODE_NAME, "NotIn", barred),),), "an earlier refusal", temporary=True)
        constraints = task.constraints or UNCONSTRAINED
        nodes = replace(constraints.nodes, storage=(*constraints.nodes.storage, allowed))
        return replace(task, constraints=replace(constraints, nodes=nodes))

    def keep_off(self, pod: Pod, node: str) -> None:
        """For a while, this one pod goes elsewhere."""
        self._add(node, pod.metadata.uid, _Refusal(), KEEP_OFF_SECONDS)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if not old or old.is_finished or (new and not new.is_finished):
            return
        if new and _was_refused(old, new):
            if new.spec.scheduler_name in self.cluster.settings.scheduler_names:
                self._add_refusal_of(new)
        elif refusals := self._refusals.get(old.spec.node_name):
            for key, refusal in list(refusals.items()):
                if refusal.ends_with(old):
                    self._remove(old.spec.node_name, key, refusal)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old and old.key in self._refusals and not (new and new.placement_fields == old.placement_fields):
            for key, refusal in list(self._refusals[old.key].items()):
                self._remove(old.key, key, refusal)

    def _add_refusal_of(self, pod: Pod) -> None:
        node, reason = pod.spec.node_name, pod.status.reason
        size, workload, _ = _keys(pod)
        if reason in _PINNING_REASONS:
            self._add(node, size, _Refusal(lacking_pinned=_pinned_types(pod)), REFUSAL_SECONDS)
        elif reason.startswith("OutOf"):
            self._add(node, size, _Refusal(lacking=resource_name(reason.removeprefix("OutOf"))), REFUSAL_SECONDS)
        else:
            self._add(node, workload, _Refusal(), REFUSAL_SECONDS)

    def _add(self, node: str, key: Hashable, refusal: _Refusal, seconds: float) -> None:
        self._refusals.setdefault(node, {})[key] = refusal
        asyncio.get_running_loop().call_later(seconds, self._remove, node, key, refusal)
        if node not in self._nodes.setdefault(key, set()):
            self._nodes[key].add(node)
            self._retranslate(key)

    def _remove(self, node: str, key: Hashable, refusal: _Refusal) -> None:
        if self._refusals.get(node, {}).get(key) is not refusal:
            return
        del self._refusals[node][key]
        if not self._refusals[node]:
            del self._refusals[node]
        self._nodes[key].remove(node)
        if not self._nodes[key]:
            del self._nodes[key]
        self._retranslate(key)

    def _retranslate(self, key: Hashable) -> None:
        if not self._changed_keys:
            asyncio.get_running_loop().call_later(max(0, self._next_scan - time.monotonic()), self._scan)
        self._changed_keys.add(key)

    def _scan(self) -> None:
        keys, self._changed_keys, began = self._changed_keys, set(), time.monotonic()
        for pod in self.cluster.pods.items.values():
            if not (pod.spec.node_name or keys.isdisjoint(_keys(pod))):
                self.cluster.retranslate_pod(pod.key)
        self._next_scan = began + (time.monotonic() - began) / MAX_SCAN_SHARE


def _keys(pod: Pod) -> tuple[Hashable, Hashable, Hashable]:
    """Its size, its workload and itself. Pods without a controller are one workload if their sizes are equal."""
    size = pod_request(pod), pinned_containers(pod)
    controller = next((owner.uid for owner in pod.metadata.owner_references if owner.controller), None)
    return size, (pod.metadata.namespace, controller or size), pod.metadata.uid


def _pinned_types(pod: Pod) -> frozenset[str]:
    return frozenset(name for container in pinned_containers(pod) for name in container.resources)


def _was_refused(before: Pod, pod: Pod) -> bool:
    """Kubelets keep adding reasons. What they have in common is that no container was made."""
    status = pod.status
    has_started = before.status.phase == "Running" or status.container_statuses
    has_reason = status.reason not in ("", "DeadlineExceeded")
    is_rejected = (has_reason and not has_started) or status.message.startswith("Pod was rejected")
    return status.phase == "Failed" and bool(pod.spec.node_name) and is_rejected
