"""Storage objects, as the API server takes them."""

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
DRIVER = "disks.example.com"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


def storage_class(name, provisioner=DRIVER, mode="WaitForFirstConsumer", **fields):
    return {"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": mode, **fields}


def claim(name, class_name="", size=1, *, namespace="default", modes=("ReadWriteOnce",), annotations=None, **spec):
    """`size` is in Gi."""
    return {
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations or {}},
        "spec": {
            "storageClassName": class_name,
            "accessModes": modes,
            "resources": {"requests": {"storage": f"{size}Gi"}},
            **spec,
        },
    }


def volume(name, class_name="", size=1, *, modes=("ReadWriteOnce",), labels=None, only=None, source=None, **spec):
    """`only` is a node label and the values that reach the volume."""
    if only:
        term = {"matchExpressions": [{"key": only[0], "operator": "In", "values": only[1:]}]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
    return {
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {
            "storageClassName": class_name,
            "accessModes": modes,
            "capacity": {"storage": f"{size}Gi"},
            **(source or {"csi": {"driver": DRIVER, "volumeHandle": name}}),
            **spec,
        },
    }


def csi_node(name, limits):
    drivers = [{"name": driver, "nodeID": name, "allocatable": {"count": count}} for driver, count in limits.items()]
    return {"metadata": {"name": name}, "spec": {"drivers": drivers}}


def attachment(volume_name, node):
    spec = {"attacher": DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume_name}}
    return {"metadata": {"name": f"{volume_name}-on-{node}"}, "spec": spec}


def mounts(*claims):
    """A pod's `volumes`."""
    return [{"name": f"data-{n}", "persistentVolumeClaim": {"claimName": name}} for n, name in enumerate(claims)]
