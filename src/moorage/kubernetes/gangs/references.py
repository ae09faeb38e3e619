"""The objects outside a pod that can make it a member of a gang, and how a pod names them."""

from collections.abc import Iterator

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.labels import AUTOSCALER_POD
from moorage.kubernetes.gangs.workload import Reference

COSCHEDULING = "scheduler-plugins PodGroup"
VOLCANO = "Volcano PodGroup"
NATIVE = "PodGroup"
JOB = "Job"
JOB_SET = "JobSet"
LEADER_WORKER_SET = "LeaderWorkerSet"
MPI_JOB = "MPIJob"
KUEUE_GROUP = "Kueue pod group"
CONTROLLER = "controller"

POD_GROUPS = NATIVE, COSCHEDULING, VOLCANO

GANG = "moorage.io/gang"
VOLCANO_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
LWS = "leaderworkerset.sigs.k8s.io/"
KUBEFLOW = "training.kubeflow.org/"

_LABELS = {
    "scheduling.x-k8s.io/pod-group": COSCHEDULING,
    "jobset.sigs.k8s.io/jobset-name": JOB_SET,
    LWS + "name": LEADER_WORKER_SET,
    "kueue.x-k8s.io/pod-group-name": KUEUE_GROUP,
}


def names_in(pod: Pod) -> dict[str, str]:
    """By kind, the names of the objects in its namespace that the pod refers to."""
    labels = pod.metadata.labels
    if AUTOSCALER_POD in labels:
        return {}
    names = {kind: labels[label] for label, kind in _LABELS.items() if labels.get(label)}
    if name := pod.metadata.annotations.get("scheduling.k8s.io/group-name"):
        names[VOLCANO] = name
    if (group := pod.spec.scheduling_group) and group.pod_group_name:
        names[NATIVE] = group.pod_group_name
    if labels.get(KUBEFLOW + "operator-name") == "mpi-operator" and (name := labels.get(KUBEFLOW + "job-name")):
        names[MPI_JOB] = name
    if controller := pod.controller:
        if controller.kind == JOB and controller.api_version == "batch/v1":
            names[JOB] = controller.name
        elif gang_request(labels, pod.metadata.annotations):
            names[CONTROLLER] = controller.name
    return names


def references_of(pod: Pod) -> Iterator[Reference]:
    for kind, name in names_in(pod).items():
        yield reference(pod, kind, name)
        if kind == LEADER_WORKER_SET:
            yield reference(pod, kind, f"{name}/{lws_group_of(pod)}")


def lws_group_of(pod: Pod) -> str:
    """In a rolling update, the pods that replace a group of a LeaderWorkerSet are another gang."""
    label = pod.metadata.labels.get
    return "-".join(filter(None, (label(LWS + "group-index", "0"), label(LWS + "template-revision-hash"))))


def reference(pod: Pod, kind: str, name: str) -> Reference:
    return kind, f"{pod.metadata.namespace}/{name}"


def gang_request(labels: dict[str, str], annotations: dict[str, str]) -> str | None:
    """The value with which an object asks to be a gang: `true` or a number, if it is valid."""
    value = (annotations.get(GANG) or labels.get(GANG) or annotations.get(VOLCANO_MIN_MEMBER, "")).strip().lower()
    return None if value in ("", "false") else value
