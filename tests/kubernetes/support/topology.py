"""The custom resource in which exporters describe a node's NUMA nodes."""

from tests.kubernetes.support.lab import eventually

GROUP = "topology.node.k8s.io"
REPORTS = "noderesourcetopologies"


def define_reports(api):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": GROUP,
        "scope": "Cluster",
        "names": {"plural": REPORTS, "kind": "NodeResourceTopology"},
        "versions": [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}],
    }
    metadata = {"name": f"{REPORTS}.{GROUP}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    api.create("customresourcedefinitions", {"metadata": metadata, "spec": spec})
    eventually(lambda: api.discover(f"/apis/{GROUP}/v1alpha2") or api.list(REPORTS) == [])
