"""One workload of each kind that makes pods from a template."""

from tests.kubernetes.support.builders import USER_INFO

RESOURCES = ["cronjobs", "daemonsets", "deployments", "jobs", "replicasets", "replicationcontrollers", "statefulsets"]


def workload(resource, name="web", annotations=None, namespace="default"):
    labels = {"app": name}
    spec = {"containers": [{"name": "main", "image": "pause"}]}
    if resource in ("jobs", "cronjobs"):
        spec["restartPolicy"] = "Never"
    body = {"template": {"metadata": {"labels": labels, "annotations": annotations or {}}, "spec": spec}}
    if resource == "cronjobs":
        body = {"schedule": "0 0 1 1 *", "suspend": True, "jobTemplate": {"spec": body}}
    elif resource != "jobs":
        body["selector"] = labels if resource == "replicationcontrollers" else {"matchLabels": labels}
    return {"metadata": {"name": name, "namespace": namespace}, "spec": body}


def template_of(whole):
    spec = whole["spec"]
    return spec.get("jobTemplate", {}).get("spec", spec).get("template", whole)


def identity_of(whole):
    """The annotation of a pod, or of a workload's template."""
    return template_of(whole)["metadata"].get("annotations", {}).get(USER_INFO)
