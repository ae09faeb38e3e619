"""The plugins that a driver and a snapshot use, in the order in which they amend."""

from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.plugin import Plugin
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.plugins.constraints import PodConstraints
from moorage.kubernetes.plugins.disruption_budgets import DisruptionBudgets
from moorage.kubernetes.plugins.dra.plugin import Claims
from moorage.kubernetes.plugins.kubelet_refusals import KubeletRefusals
from moorage.kubernetes.plugins.node_topology import NodeTopology
from moorage.kubernetes.plugins.volumes.plugin import Volumes


def create_plugins(cluster: Cluster, apply: Apply, writer: Writer, spawn: Spawn) -> list[Plugin]:
    return [
        PodConstraints(cluster),
        Volumes(cluster, writer.client),
        NodeTopology(cluster, apply),
        Claims(cluster, apply, writer, spawn),
        DisruptionBudgets(cluster),
        KubeletRefusals(cluster),
    ]
