"""The objects that job frameworks create, with the names, labels and owners that each operator's source gives them.

No operator runs here. The Jobs and StatefulSets that they would create are real, and so are those controllers.
"""

import re

from tests.kubernetes.support.builders import pod, template_of
from tests.kubernetes.support.lab import eventually

COSCHEDULING = "scheduling.x-k8s.io/v1alpha1"
VOLCANO = "scheduling.volcano.sh/v1beta1"
NATIVE = "scheduling.k8s.io/v1beta1"
JOB_SET = "jobset.x-k8s.io/v1alpha2"
LWS = "leaderworkerset.x-k8s.io/v1"
MPI = "kubeflow.org/v2beta1"
# Kubernetes 1.34 has no PodGroup, and lets no CRD serve one in the group `scheduling.k8s.io`.
NATIVE_STAND_IN = "native.example.com/v1beta1"
KINDS = {
    COSCHEDULING: "PodGroup",
    VOLCANO: "PodGroup",
    NATIVE_STAND_IN: "PodGroup",
    JOB_SET: "JobSet",
    LWS: "LeaderWorkerSet",
    MPI: "MPIJob",
}
GANG = {"moorage.io/gang": "true"}


def custom_path(version, name="", namespace="default"):
    return f"/apis/{version}/namespaces/{namespace}/{KINDS[version].lower()}s/{name}".rstrip("/")


def install(api, *versions):
    """CRDs that accept any spec. As in Volcano's own, its PodGroup has no status subresource."""
    for version in versions:
        (group, _, number), kind = version.partition("/"), KINDS[version]
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        served = {"name": number, "served": True, "storage": True, "schema": schema}
        served["subresources"] = {} if version == VOLCANO else {"status": {}}
        names = {"plural": f"{kind.lower()}s", "kind": kind}
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [served]}
        api.create("customresourcedefinitions", {"metadata": {"name": f"{kind.lower()}s.{group}"}, "spec": spec})
    for version in versions:
        eventually(lambda version=version: api.call("GET", custom_path(version)))


def serve_native_pod_groups(lab, relay):
    """Through the relay, the server has Kubernetes' own PodGroups, and a pod's `subdomain` is its `schedulingGroup`."""
    install(lab.api, NATIVE_STAND_IN)
    rule = {"apiGroups": [NATIVE_STAND_IN.partition("/")[0]], "resources": ["*"], "verbs": ["*"]}
    lab.api.create("clusterroles", {"metadata": {"name": "native"}, "rules": [rule]})
    account = {"kind": "ServiceAccount", "name": "moorage", "namespace": "moorage"}
    role = {"kind": "ClusterRole", "name": "native"}
    lab.api.create("clusterrolebindings", {"metadata": {"name": "native"}, "roleRef": role, "subjects": [account]})
    relay.rewrite_path = lambda path: path.replace(NATIVE, NATIVE_STAND_IN)
    field = rb'"schedulingGroup":{"podGroupName":"\1"}'
    relay.rewrite_reply = lambda text: re.sub(rb'"subdomain":"in-group-([^"]+)"', field, text)


def create(api, *objects):
    """Each is a pair of a resource or an API version, and a body."""
    for where, body in objects:
        if where in KINDS:
            path = custom_path(where, namespace=body["metadata"]["namespace"])
            body = body | {"apiVersion": where, "kind": KINDS[where]}
            eventually(lambda path=path, body=body: api.call("POST", path, body))
        else:
            api.create(where, body)


def custom(version, name, spec, namespace="default", **metadata):
    return version, {"metadata": {"name": name, "namespace": namespace, **metadata}, "spec": spec}


def in_group(version, group, name, cpu="1", labels=None, annotations=None, **options):
    """A pod that names a PodGroup."""
    labels, annotations = dict(labels or {}), dict(annotations or {})
    if version == COSCHEDULING:
        labels["scheduling.x-k8s.io/pod-group"] = group
    elif version == VOLCANO:
        annotations["scheduling.k8s.io/group-name"] = group
    elif version == NATIVE:
        options["schedulingGroup"] = {"podGroupName": group}
    else:
        options["subdomain"] = f"in-group-{group}"
    return pod(name, cpu, labels=labels, annotations=annotations, **options)


def job(name, size, template, namespace="default", **metadata):
    template = template_of(template)
    template["spec"] = template["spec"] | {"restartPolicy": "Never"}
    spec = {"parallelism": size, "completions": size, "completionMode": "Indexed", "template": template}
    return "jobs", {"metadata": {"name": name, "namespace": namespace, **metadata}, "spec": spec}


def labelled(body, labels):
    return body | {"metadata": body["metadata"] | {"labels": body["metadata"]["labels"] | labels}}


def named(body, name):
    return body | {"metadata": body["metadata"] | {"name": name}}


def replicated_job(name, size, template, replicas=1, **fields):
    return {"name": name, "replicas": replicas, "template": {"spec": job("", size, template)[1]["spec"]}, **fields}


def job_set_labels(job_set, replicated, index=0):
    keys = {"jobset-name": job_set, "replicatedjob-name": replicated, "job-index": str(index), "restart-attempt": "0"}
    return {f"jobset.sigs.k8s.io/{key}": value for key, value in keys.items()}


def jobs_of(job_set, replicated, namespace="default"):
    """The Jobs that the JobSet controller creates for one of its replicated jobs."""
    spec = replicated["template"]["spec"]
    for index in range(replicated["replicas"]):
        template = labelled(spec["template"], job_set_labels(job_set, replicated["name"], index))
        yield job(f"{job_set}-{replicated['name']}-{index}", spec["parallelism"], template, namespace)


def leader_worker_set(name, size, leader, worker, namespace="default", policy="LeaderCreated", **metadata):
    group = {"size": size, "leaderTemplate": template_of(leader), "workerTemplate": template_of(worker)}
    return custom(
        LWS, name, {"replicas": 1, "startupPolicy": policy, "leaderWorkerTemplate": group}, namespace, **metadata
    )


def lws_pod(name, template, worker, group=0):
    """A pod as the operator's webhook leaves it. Worker 0 is the leader."""
    keys = {"name": name, "group-index": str(group), "worker-index": str(worker), "template-revision-hash": "5f7c"}
    labels = {f"leaderworkerset.sigs.k8s.io/{key}": value for key, value in keys.items()}
    return named(labelled(template, labels), f"{name}-{group}" + f"-{worker}" * bool(worker))


def mpi_job(name, workers, launcher, worker, namespace="default", policy="AtStartup"):
    replicas = {"Launcher": (1, launcher), "Worker": (workers, worker)}
    specs = {role: {"replicas": count, "template": template_of(body)} for role, (count, body) in replicas.items()}
    return custom(MPI, name, {"launcherCreationPolicy": policy, "mpiReplicaSpecs": specs}, namespace)


def mpi_pod(name, role, template, index=0):
    keys = {"operator-name": "mpi-operator", "job-name": name, "job-role": role}
    labels = {f"training.kubeflow.org/{key}": value for key, value in keys.items()}
    return named(labelled(template, labels), f"{name}-{role}-{index}")
