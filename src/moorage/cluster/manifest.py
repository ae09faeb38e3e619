"""A submission as Kubernetes objects: an Indexed Job, and the Service and the ConfigMap that it may need."""

import copy
import math
import os
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.cluster import launcher
from moorage.cluster.objects import DISRUPTION_COUNT, FAILURE_COUNT, ID_LABEL, SUBMISSION, Submission, object_name
from moorage.cluster.status import new_job
from moorage.host.api.jobs import Request
from moorage.host.api.protocol import Enqueue
from moorage.host.supervisor.command import THREAD_VARIABLES
from moorage.kubernetes.context import labels
from moorage.kubernetes.gangs.references import GANG
from moorage.model.errors import MoorageError, quoted
from moorage.model.quantity import GPU

Fields = dict[str, Any]

GPU_RESOURCE = "moorage.io/gpu-resource"
"""An annotation of the pod template, for GPUs other than NVIDIA's."""
KEEP_SECONDS = 7 * 86400
MASTER_PORT = 29500
MAX_FILE_BYTES = 1_000_000
"""Of a job's script and items together. A ConfigMap holds 1 MiB."""
MAX_COMMAND_BYTES = 100_000
"""The launcher is one argument, and Linux takes at most 128 KiB for one."""


def check(call: Enqueue) -> None:
    """Raises MoorageError for what a Job cannot express."""
    request, command = call.request, call.command
    file_bytes = sum(map(len, launcher.files_for(call).values()))
    refusals = {
        "--after and its relatives: a Job cannot wait for another; use `moorage wait`": request.dependencies(),
        "a share of a GPU: a pod asks for whole ones": request.gpu_memory or request.gpus % 1,
        "--priority: set priorityClassName in the pod template, or use a queue that has a priority": request.priority,
        "--signal: a pod gets only SIGTERM; --grace sets how long it then has": request.signal,
        "--on-end: nothing runs once a Job has ended; use `moorage wait`": command.on_end,
        "--retries with --gang: a Job would start only the failed task again": request.gang and request.retries,
        "an item that has a line break": any(b"\n" in item for item in call.items),
        f"a script and items of more than {MAX_FILE_BYTES:,} bytes; use a shared volume": file_bytes > MAX_FILE_BYTES,
        f"a command of more than {MAX_COMMAND_BYTES:,} bytes": sum(map(len, command.words)) > MAX_COMMAND_BYTES,
    }
    if refused := [what for what, is_asked in refusals.items() if is_asked]:
        raise MoorageError("\n".join(f"not possible on Kubernetes: {what}" for what in refused))
    for text in *command.words, command.folder, *command.environment, *command.environment.values():
        if b"\0" in text or text.decode(errors="ignore").encode() != text:
            raise MoorageError(f"{quoted(text.decode(errors='replace'))} is not UTF-8 text, which Kubernetes needs")


def in_directory(call: Enqueue, template: Fields) -> Enqueue:
    """Without `--chdir`, a job runs in the current directory if a volume of the template is mounted there or above."""
    mounts = template["spec"]["containers"][0].get("volumeMounts", ())
    try:
        here = PurePosixPath(os.getcwd())  # noqa: PTH109
    except FileNotFoundError:
        return call
    if call.command.folder or not any(here.is_relative_to(mount["mountPath"]) for mount in mounts):
        return call
    return replace(call, command=replace(call.command, folder=os.fsencode(here)))


def job_for(call: Enqueue, submission: Submission, template: Fields) -> Fields:
    request = call.request
    spec: Fields = {
        "completionMode": "Indexed",
        "completions": request.count,
        "parallelism": min(request.max_running or request.count, request.count),
        "suspend": request.hold,
        "ttlSecondsAfterFinished": KEEP_SECONDS,
        "template": _pod_template(call, submission, copy.deepcopy(template)),
    }
    # The first failure ends a gang. In an array, it ends only its own task.
    spec |= {"backoffLimit": 0} if request.gang else {"backoffLimitPerIndex": request.retries}
    action = "Ignore" if request.requeue else "FailJob" if request.gang else "FailIndex"
    spec["podFailurePolicy"] = {"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    annotations = {SUBMISSION: msgspec.json.encode(submission).decode()}
    return {"metadata": _metadata(submission.id) | {"annotations": annotations}, "spec": spec}


def dependents_of(call: Enqueue, job: int, uid: str) -> dict[str, Fields]:
    """By resource. The Job owns them, so they go when it does."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": object_name(job), "uid": uid}
    metadata = _metadata(job) | {"ownerReferences": [owner]}
    found: dict[str, Fields] = {}
    if files := launcher.files_for(call):
        found["configmaps"] = {"metadata": metadata, "immutable": True, "binaryData": files}
    if call.request.gang:
        spec = {"clusterIP": "None", "selector": metadata["labels"], "publishNotReadyAddresses": True}
        found["services"] = {"metadata": metadata, "spec": spec}
    return found


def _metadata(job: int) -> Fields:
    return {"name": object_name(job), "labels": {ID_LABEL: str(job)}}


def _pod_template(call: Enqueue, submission: Submission, template: Fields) -> Fields:
    request, name = call.request, object_name(submission.id)
    marks, spec = template.get("metadata", {}), template["spec"]
    annotations = marks.get("annotations", {})
    asked = {labels.QUEUE: request.queue, GANG: request.gang and "true", labels.ALIGNED: request.aligned and "true"}
    annotations |= {key: value for key, value in asked.items() if value}
    # A label of the template would win over the annotation that has the job's own queue.
    kept = {key: value for key, value in marks.get("labels", {}).items() if not (request.queue and key == labels.QUEUE)}
    own = {ID_LABEL: str(submission.id), labels.APP_ID: name, labels.PLAIN_APP_ID: name}

    if spec.get("schedulerName", "default-scheduler") == "default-scheduler":
        spec["schedulerName"] = "moorage"
    # The command would otherwise be process 1, which SIGTERM does not end.
    spec |= {"restartPolicy": "Never", "shareProcessNamespace": not spec.get("hostPID")}
    if request.time:
        spec["activeDeadlineSeconds"] = math.ceil(request.time)
    if request.grace is not None:
        spec["terminationGracePeriodSeconds"] = math.ceil(request.grace)
    if request.gang:
        spec["subdomain"] = name

    container = spec["containers"][0]
    container["image"] = call.command.image or container["image"]
    container["command"] = ["/bin/sh", "-c", _literal(launcher.launcher_for(call, new_job(submission, 0)))]
    container.pop("args", None)
    container["env"] = _environment(call, submission.id, container.get("env", []))
    resources = container.setdefault("resources", {})
    for kind in "requests", "limits":
        resources[kind] = resources.get(kind, {}) | _amounts(request, annotations.get(GPU_RESOURCE, GPU))
    if launcher.files_for(call):
        spec.setdefault("volumes", []).append({"name": "moorage", "configMap": {"name": name}})
        container.setdefault("volumeMounts", []).append({"name": "moorage", "mountPath": launcher.FILES})
    return {"metadata": {"labels": kept | own, "annotations": annotations}, "spec": spec}


def _amounts(request: Request, gpu_resource: str) -> dict[str, str]:
    amounts = {"cpu": f"{round(request.cpus * 1000)}m", "memory": request.memory, gpu_resource: int(request.gpus)}
    return {name: str(amount) for name, amount in amounts.items() if amount}


def _environment(call: Enqueue, job: int, of_template: list[Fields]) -> list[Fields]:
    """Of the variables of one name, the job's own beat the user's, those the template's, and those the defaults."""
    request, name = call.request, object_name(job)
    cpus = math.ceil(request.cpus)
    defaults: Fields = {"PYTHONUNBUFFERED": 1} | {variable.decode(): cpus for variable in THREAD_VARIABLES}
    own: Fields = {key.decode(): value.decode() for key, value in call.command.environment.items()}
    own |= {"MOORAGE_JOB_ID": job, "MOORAGE_TASK_COUNT": request.count, "MOORAGE_CPUS": cpus}
    if not request.gpus:
        own["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA's images set it to `all`, which shows a pod the GPUs of others.
    if request.gang:
        own |= {"MOORAGE_GANG": 1, "WORLD_SIZE": request.count, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        own |= {"MASTER_ADDR": f"{name}-0.{name}", "MASTER_PORT": MASTER_PORT}

    def entries(values: Fields) -> list[Fields]:
        return [{"name": key, "value": _literal(str(value))} for key, value in values.items()]

    counts = [
        {"name": key, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}}
        for key, annotation in ((launcher.RETRIES, FAILURE_COUNT), (launcher.DISRUPTIONS, DISRUPTION_COUNT))
    ]
    return list({entry["name"]: entry for entry in (*entries(defaults), *of_template, *entries(own), *counts)}.values())


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")
