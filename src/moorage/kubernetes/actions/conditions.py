"""Writes to the status of a pod that is not bound."""

from datetime import UTC, datetime

from moorage.kubernetes.api.client import STRATEGIC_PATCH
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.sync.records import Explanation


def unscheduled(pod: Pod, explanation: Explanation) -> dict[str, object]:
    """The patch to the pod's status that shows the explanation; empty if it shows already."""
    shown = pod.condition("PodScheduled")
    if shown and (shown.reason, shown.message) == (explanation.reason, explanation.message):
        return {}
    condition: dict[str, object] = {"reason": explanation.reason, "message": explanation.message}
    if not shown:
        condition["lastTransitionTime"] = datetime.now(UTC).replace(microsecond=0)
    return {"conditions": [{"type": "PodScheduled", "status": "False", **condition}]}


async def patch_status(writer: Writer, pod: Pod, status: dict[str, object]) -> None:
    """It applies only to the version that we saw, so it can never undo a bind."""
    patch = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status}
    await writer.write("PATCH", f"{pod.path}/status", patch, STRATEGIC_PATCH)
