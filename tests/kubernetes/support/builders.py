"""Nodes and pods, as the API server takes them."""

import json

USER_INFO = "yunikorn.apache.org/user.info"


def node(name, cpu="4", memory="16Gi", *, resources=None, labels=None, **spec):
    """A ready node. Other keywords are fields of its spec, such as `taints`."""
    capacity = {"cpu": str(cpu), "memory": memory, "pods": "110", **(resources or {})}
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": spec,
        "status": {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def pod(name, cpu="1", *, resources=None, namespace="default", labels=None, annotations=None, **spec):
    """A pod for Moorage. Other keywords are fields of its spec, such as `schedulerName` or `nodeName`."""
    amounts = {"cpu": str(cpu), **(resources or {})}
    container = {"name": "main", "image": "pause", "resources": {"requests": amounts, "limits": amounts}}
    return {
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}, "annotations": annotations or {}},
        "spec": {"schedulerName": "yunikorn", "containers": [container], **spec},
    }


def user_info(user, groups=()):
    """The annotations that say whose pod this is."""
    return {USER_INFO: json.dumps({"user": user, "groups": list(groups)})}


def template_of(body):
    """A pod from `pod`, as the template of a workload."""
    return {"metadata": {key: body["metadata"][key] for key in ("labels", "annotations")}, "spec": body["spec"]}


def replicated(name, replicas, cpu="1", labels=None, **options):
    """A Deployment, ReplicaSet or StatefulSet whose pods have the label `app`. Other keywords are those of `pod`."""
    template = template_of(pod("", cpu, labels={"app": name} | (labels or {}), **options))
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"metadata": {"name": name}, "spec": spec}
