"""Pods that the real node can run, and what its kubelet says about them."""

from functools import partial

from tests.kubernetes.support import lab
from tests.kubernetes.support.builders import pod
from tests.real_node.root import BUSYBOX_IMAGE

# On a busy host, the emulated node takes over a minute to start a container.
eventually = partial(lab.eventually, seconds=300)

UNTIL_TERMINATED = "trap exit TERM; sleep 9999 & wait"


def container(name, cpu, resources=None, script="true"):
    """Limits equal requests, so a whole number of CPUs is exclusive."""
    amounts = {"cpu": str(cpu), "memory": "64Mi", **{name: str(count) for name, count in (resources or {}).items()}}
    command = {"image": BUSYBOX_IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]}
    return {"name": name, **command, "resources": {"requests": amounts, "limits": amounts}}


def script_pod(name, script, cpu="100m", resources=None, **options):
    """The host's network saves the emulated node the work of making one for the pod."""
    defaults = {"restartPolicy": "Never", "hostNetwork": True, "automountServiceAccountToken": False}
    return pod(name, **defaults | {"containers": [container("main", cpu, resources, script)]} | options)


def admission_pod(name, cpu="100m", resources=None, **options):
    """The kubelet admits it and assigns its CPUs and devices, but starts nothing, as its volume does not exist."""
    built = script_pod(
        name, "true", cpu, resources, volumes=[{"name": "v", "configMap": {"name": "absent"}}], **options
    )
    built["spec"]["containers"][0]["volumeMounts"] = [{"name": "v", "mountPath": "/v"}]
    return built


def job_of(template, **spec):
    metadata = template["metadata"]
    marks = {key: metadata[key] for key in ("labels", "annotations")}
    return {"metadata": {"name": metadata["name"]}, "spec": {"template": template | {"metadata": marks}, **spec}}


def verdict(api, name, namespace="default"):
    """Wait for the kubelet to judge the pod, and return "admitted" or the reason of its refusal."""
    eventually(lambda: "startTime" in api.get("pods", name, namespace)["status"])
    status = api.get("pods", name, namespace)["status"]
    return status["reason"] if status["phase"] == "Failed" else "admitted"


def wait_for_phase(api, name, phase):
    eventually(lambda: api.get("pods", name)["status"]["phase"] == phase)


def pod_names(api, **query):
    return sorted(each["metadata"]["name"] for each in api.list("pods", "default", **query))
