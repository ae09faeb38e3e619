"""What is added to new pods, and to the templates of workloads."""

from collections.abc import Mapping

from moorage.kubernetes.api.objects import MIRROR, Metadata, PriorityClass
from moorage.kubernetes.context import labels
from moorage.kubernetes.webhook.identity import identities, user_info_of
from moorage.kubernetes.webhook.review import Changes, Request, Template, TemplateMetadata
from moorage.kubernetes.webhook.rules import Rules


def changes_for(request: Request, rules: Rules, namespace: Metadata, classes: Mapping[str, PriorityClass]) -> Changes:
    template = request.template_in(request.object)
    if template is None or _is_mirror(request, template) or not rules.scheduled.passes(namespace):
        return {}
    changes: Changes = {}
    annotations = {labels.USER_INFO: user_info} if (user_info := _missing_identity(request, rules)) else {}
    if request.kind.kind == "Pod":
        if template.spec.scheduler_name not in rules.scheduler_names:
            changes["spec", "schedulerName"] = rules.scheduler_names[0]
        if rules.labelled.passes(namespace):
            changes["metadata", "labels"] = _with_job_labels(template.metadata, namespace.name, rules.unique_job_ids)
            if not template.metadata.annotations.get(labels.ALLOW_PREEMPTION):
                annotations |= _preemption_choice(classes.get(template.spec.priority_class_name))
    if annotations:
        changes[*request.pod_path, "metadata", "annotations"] = template.metadata.annotations | annotations
    return changes


def _is_mirror(request: Request, template: Template) -> bool:
    return request.kind.kind == "Pod" and MIRROR in template.metadata.annotations


def _missing_identity(request: Request, rules: Rules) -> str | None:
    old, new = identities(request)
    if new or rules.bypass_auth:
        return None
    if request.old_object:
        # Whoever edits a workload does not become its owner, and any other value would replace all its pods.
        return old
    if request.kind.kind == "ReplicaSet" and rules.is_controller(request.user_info):
        return None
    return user_info_of(request.user_info)


def _with_job_labels(metadata: TemplateMetadata, namespace: str, unique: bool) -> dict[str, str]:
    written = metadata.labels
    added = {labels.PLAIN_APP_ID: written.get(labels.APP_ID), labels.PLAIN_QUEUE: written.get(labels.QUEUE)}
    if not labels.written_app_ids(Metadata(labels=written, annotations=metadata.annotations)):
        job = labels.generated_app_id(namespace, unique)
        # An id that was cut off at a dash is no valid label. The scheduler derives the same one without it.
        if not job.endswith("-"):
            added |= {labels.APP_ID: job, labels.PLAIN_APP_ID: job}
    # A label is never overwritten: a controller that selects by it would lose the pod, and make another.
    return {key: value for key, value in added.items() if value} | written


def _preemption_choice(priority_class: PriorityClass | None) -> dict[str, str]:
    """Nothing for a class that we have not seen, which may be too new: the scheduler then asks the class itself."""
    if priority_class is None:
        return {}
    refuses = priority_class.metadata.annotations.get(labels.ALLOW_PREEMPTION) == "false"
    return {labels.ALLOW_PREEMPTION: "false" if refuses else "true"}
