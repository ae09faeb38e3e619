"""The extensions that a driver and a snapshot use, in the order in which they amend."""

from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import Extension
from moorage.kubernetes.plugins.constraints import PodConstraints
from moorage.kubernetes.plugins.disruption_budgets import Budgets
from moorage.kubernetes.plugins.dra.plugin import Claims
from moorage.kubernetes.plugins.node_topology import Zones
from moorage.kubernetes.plugins.volumes.plugin import Volumes


def extensions_for(cluster: Cluster) -> list[Extension]:
    return [PodConstraints(cluster), Volumes(cluster), Zones(cluster), Claims(cluster), Budgets(cluster)]
