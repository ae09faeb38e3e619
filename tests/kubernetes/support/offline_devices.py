"""The driver's reading side with DRA devices, and no server."""

from moorage.model.text.sentences import describe_wait
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.claims import GPUS, add_nvidia_classes, using
from tests.kubernetes.support.helpers import GPU
from tests.kubernetes.support.offline import Offline


class Devices(Offline):
    """One node, `n1`, and NVIDIA's classes. Each pod has a claim as if from a template."""

    def __init__(self, *slices, **options):
        super().__init__(**options)
        add_nvidia_classes(self)
        self.put("nodes", node("n1", 64)).put("resourceslices", *slices)

    def create(self, resource, body):
        self.put(resource, body)

    def claimant(self, name, spec, results=None, **options):
        """With `results` it runs on `n1`."""
        owner = {"kind": "Pod", "name": name, "uid": f"{name}-uid", "controller": True}
        claim = {"metadata": {"name": name, "namespace": "default", "ownerReferences": [owner]}, "spec": spec}
        body = pod(name, "1m", labels={"applicationId": name}, **using("template"), **options)
        body["status"] = {"resourceClaimStatuses": [{"name": "devices", "resourceClaimName": name}]}
        if results:
            claim["status"], body["spec"]["nodeName"] = allocated(*results), "n1"
        return self.put("resourceclaims", claim).put("pods", body)

    def started(self, **specs):
        for name, spec in specs.items():
            self.claimant(name, spec)
        return sorted(self.schedule())

    def gpus(self):
        """Thousandths that the node has, and that are free."""
        partition = self.engine.partitions["default"]
        found = partition.node_set.nodes["n1"]
        return found.capacity.get(GPU, 0), partition.lanes.unpack(found.free).get(GPU, 0)

    def why(self, name):
        return describe_wait(self.engine.explain(self.reconciler.records[f"default/{name}"].job.header.id).waits[0])


def allocated(*results):
    listed = [{"request": "gpu", "driver": GPUS, "pool": "n1", **each} for each in results]
    here = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}]}
    return {"allocation": {"devices": {"results": listed}, "nodeSelector": here}}
