"""Kueue's topology annotations as the levels of a gang, and what the nodes' labels and taints add to a gang."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec import field
from msgspec.structs import replace

from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Node, Object, Part, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.model.constraints import UNCONSTRAINED, Peers, Requirement, integer_in
from moorage.model.events import MAX_LEVELS, GangSpec, TaskGroup

REQUIRED = "kueue.x-k8s.io/podset-required-topology"
PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"
GROUP_NAME = "kueue.x-k8s.io/podset-group-name"
SLICE_REQUIRED = "kueue.x-k8s.io/podset-slice-required-topology"
SLICE_SIZE = "kueue.x-k8s.io/podset-slice-size"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
# No Kubernetes label has a colon in its key, so no pod can claim to be in another's pod set.
POD_SET = "gang:pod-set"
MAX_LABEL_LENGTH = 317

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
_NVLINK = "nvidia.com/gpu.clique", "topology.k8s.aws/ultraserver-id"
_NETWORKS = (
    *(f"cloud.google.com/gce-topology-{level}" for level in ("host", "subblock", "block")),
    *(f"topology.k8s.aws/network-node-layer-{layer}" for layer in (3, 2, 1)),
    *(f"oci.oraclecloud.com/rdma.{level}_id" for level in ("local_block", "network_block", "hpc_island")),
    *(f"fabric.topograph.run/tier-{tier}" for tier in range(4)),
    *(f"network.topology.nvidia.com/{level}" for level in ("leaf", "spine", "core")),
)
WELL_KNOWN_LEVELS = HOST, *_NVLINK, *_NETWORKS, ZONE
"""Narrowest first. A cluster has the labels of at most one of the networks."""

_RESERVING_TAINTS = "node.kubernetes.io/", "node-role.kubernetes.io/", "ToBeDeletedByClusterAutoscaler", "karpenter.sh/"

PodSet = tuple[str, dict[str, str]]
"""The role of a member, and its annotations."""


class _Level(Part):
    node_label: str


class _TopologySpec(Part):
    levels: tuple[_Level, ...] = ()
    """Widest first."""


class _Topology(Object):
    spec: _TopologySpec = field(default_factory=_TopologySpec)


class Levels:
    def __init__(self, cluster: Cluster) -> None:
        paths = (f"/apis/kueue.x-k8s.io/{version}/topologies" for version in ("v1beta2", "v1beta1"))
        self._topologies = [cluster.watch(path, _Topology, optional=True) for path in paths]
        cluster.never_written.update(self._topologies)
        self._nodes = Index(cluster.nodes, _well_known_labels)

    def rules_for(self, rules: GangSpec, pod_sets: Sequence[PodSet]) -> GangSpec:
        """`same` is set if one required level covers the whole gang. Otherwise see `confined`."""
        required = {(level_in(marks, REQUIRED), marks.get(GROUP_NAME) or role) for role, marks in pod_sets}
        # A task can be confined in only one way, so around slices the level holds for the whole gang.
        covers_all = len(required) == 1 or any(SLICE_REQUIRED in marks for _, marks in pod_sets)
        same = rules.same or (min((level for level, _ in required if level), default=None) if covers_all else None)
        preferred = next((level for _, marks in pod_sets if (level := level_in(marks, PREFERRED))), None)
        levels = tuple(takewhile(lambda level: level != same, self._from(preferred))) if preferred else ()
        return replace(rules, same=same, prefer_same=levels or None)

    def _from(self, level: str) -> tuple[str, ...]:
        """The level and those above it, by a Topology of Kueue's that has it, or else by the well-known labels."""
        for informer in self._topologies:
            for _, topology in sorted(informer.items.items()):
                levels = [
                    each.node_label[:MAX_LABEL_LENGTH] for each in reversed(topology.spec.levels) if each.node_label
                ]
                if level in levels:
                    return tuple(levels[levels.index(level) :][:MAX_LEVELS])
        wider = WELL_KNOWN_LEVELS[WELL_KNOWN_LEVELS.index(level) + 1 :] if level in WELL_KNOWN_LEVELS else ()
        return (level, *(label for label in wider if label in self._nodes))[:MAX_LEVELS]


def confined(task: TaskGroup, job: str, rules: GangSpec, annotations: dict[str, str], pod: Pod | None) -> TaskGroup:
    """The task with an affinity to its own pod set or slice, if that requires a level which the whole gang does not."""
    level, pod_set = level_in(annotations, REQUIRED), annotations.get(GROUP_NAME) or task.role
    if (slice_level := level_in(annotations, SLICE_REQUIRED)) and pod and pod.controller:
        size, index = integer_in(annotations.get(SLICE_SIZE)), integer_in(annotations.get(COMPLETION_INDEX))
        level, pod_set = slice_level, f"{pod.controller.uid}/{(index or 0) // size if size else 0}"
    constraints = task.constraints or UNCONSTRAINED
    if level in (None, rules.same) or constraints.affinity:
        return task
    assert level
    value, namespace = f"{job}/{pod_set}", job.partition("/")[0]
    identity = replace(constraints.identity, namespace=namespace, labels=constraints.identity.labels | {POD_SET: value})
    peers = Peers((Requirement(POD_SET, values=frozenset({value})),), level, frozenset({namespace}))
    return replace(task, constraints=replace(constraints, identity=identity, affinity=(peers,)))


class PoolTaints:
    """The taints that mark pools of nodes. A member of which only the size is known may tolerate any of them."""

    def __init__(self, cluster: Cluster) -> None:
        self._nodes = Index(cluster.nodes, lambda node: (taint.key for taint in node.spec.taints))

    def tolerations(self) -> list[dict[str, Any]]:
        keys = sorted(key for key in map(str, self._nodes) if not key.startswith(_RESERVING_TAINTS))
        return [{"key": key, "operator": "Exists"} for key in keys]


def level_in(annotations: dict[str, str], key: str) -> str | None:
    return annotations.get(key, "").strip()[:MAX_LABEL_LENGTH] or None


def _well_known_labels(node: Node) -> Iterator[Hashable]:
    return (label for label in WELL_KNOWN_LEVELS if label in node.metadata.labels)
