"""What the driver's tests set up and wait for."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.kubernetes.support.builders import pod
from tests.kubernetes.support.lab import eventually

Y = "yunikorn.apache.org/"
GPU = "nvidia.com/gpu"


def queues(*children, **partition):
    """A queues.yaml in which everybody may use these children of root."""
    root = {"name": "root", "submitacl": "*", "queues": list(children)}
    return json.dumps({"partitions": [{"name": "default", "queues": [root], **partition}]})


def queue(name, *children, max=None, guaranteed=None, **properties):
    resources = {"max": max or {}, "guaranteed": guaranteed or {}}
    written = {key.replace("_", "."): value for key, value in properties.items()}
    return {"name": name, "resources": resources, "properties": written, "queues": list(children)}


def job_pod(name, job, in_queue=None, cpu="1", labels=None, **options):
    ours = {"applicationId": job} | ({"queue": f"root.{in_queue}"} if in_queue else {})
    return pod(name, cpu, labels=ours | (labels or {}), **options)


def group(name, members, cpu="1", **resources):
    return {"name": name, "minMember": members, "minResource": {"cpu": str(cpu), **resources}}


def member(role, *groups, parameters=None):
    """The annotations of a gang's pod; with `groups`, of one that declares the gang."""
    annotations = {Y + "task-group-name": role}
    if groups:
        annotations[Y + "task-groups"] = json.dumps(groups)
    if parameters:
        annotations[Y + "schedulingPolicyParameters"] = parameters
    return annotations


def create_all(api, resource, bodies):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda body: api.create(resource, body), bodies))


def ready(scheduler):
    scheduler.wait_for(lambda: "leading" in scheduler.log() or "standing by" in scheduler.log())
    return scheduler


def bound(api, *names, namespace="default"):
    """Wait for these pods to be bound, and return their nodes."""
    return [eventually(lambda name=name: api.node_of(name, namespace)) for name in names]


def waits(api, name, reason=None, saying="", namespace="default"):
    """Wait until the pod says why it is not bound, and return its condition."""

    def explained():
        condition = api.condition(name, namespace=namespace)
        assert condition.get("status") == "False"
        assert condition.get("reason")
        assert saying in condition["message"]
        assert reason in (None, condition["reason"])
        return condition

    return eventually(explained)


def event(api, name, reason, saying="", namespace="default"):
    """Wait for an Event about the object, and return its message."""
    found = eventually(
        lambda: [each for each in api.events(name, namespace) if each["reason"] == reason and saying in each["message"]]
    )
    return found[0]["message"]


def failure(api, name, namespace="default"):
    """Wait for the pod to fail, and return its status."""
    eventually(lambda: api.get("pods", name, namespace)["status"]["phase"] == "Failed")
    return api.get("pods", name, namespace)["status"]


def used(scheduler, path="root"):
    return scheduler.get(f"/ws/v1/partition/default/queue/{path}").get("allocatedResource", {})


def jobs(scheduler):
    """The live jobs as the REST API has them, by id."""
    return {job["applicationID"]: job for job in scheduler.get("/ws/v1/partition/default/applications/active")}


def node_use(scheduler):
    """Thousandths of a core in use on each node, by us and by others."""
    nodes = scheduler.get("/ws/v1/partition/default/nodes")
    return {
        node["nodeID"]: node.get("allocated", {}).get("vcore", 0) + node.get("occupied", {}).get("vcore", 0)
        for node in nodes
    }
