"""What the API server asks a webhook, and what it is told."""

from typing import Annotated, Any

import msgspec
from msgspec import Struct, field

from moorage.kubernetes.api.objects import Part

# The way from an object of each kind to the pod, or the template of pods, that it holds.
_WORKLOADS = ("DaemonSet", "Deployment", "Job", "ReplicaSet", "ReplicationController", "StatefulSet")
_POD_PATHS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_WORKLOADS, ("spec", "template")),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    "ControllerRevision": ("data", "spec", "template"),
}


class Requester(Struct):
    username: str = ""
    groups: list[str] = []


class TemplateMetadata(Struct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class TemplateSpec(Part):
    scheduler_name: str = ""
    priority_class_name: str = ""


class Template(Struct):
    """A pod, or what pods will be made from."""

    metadata: TemplateMetadata = field(default_factory=TemplateMetadata)
    spec: TemplateSpec = field(default_factory=TemplateSpec)


class Kind(Struct):
    kind: str


class Request(Part):
    uid: str
    kind: Kind
    # It goes into a path, and anybody in the cluster can send us a review.
    namespace: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9-]{1,63}\Z")]
    name: str = ""
    dry_run: bool = False
    user_info: Requester = field(default_factory=Requester)
    object: dict[str, Any] | None = None
    old_object: dict[str, Any] | None = None

    @property
    def pod_path(self) -> tuple[str, ...]:
        return _POD_PATHS.get(self.kind.kind, ())

    def template_in(self, whole: dict[str, Any] | None) -> Template | None:
        """The pod or template in `object` or `old_object`."""
        for step in self.pod_path:
            whole = msgspec.convert(whole and whole.get(step), dict[str, Any] | None)
        return msgspec.convert(whole, Template | None)


class Review(Struct):
    request: Request


Changes = dict[tuple[str, ...], object]
"""New values, by their paths in the object."""


def admit(request: Request, changes: Changes) -> bytes:
    if not changes:
        return _answer(request, allowed=True)
    patch = [{"op": "add", "path": "/" + "/".join(path), "value": value} for path, value in changes.items()]
    return _answer(request, allowed=True, patchType="JSONPatch", patch=msgspec.json.encode(patch))


def refuse(request: Request, reason: str) -> bytes:
    return _answer(request, allowed=False, status={"code": 403, "reason": "Forbidden", "message": reason})


def _answer(request: Request, **response: object) -> bytes:
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"uid": request.uid, **response}}
    )
