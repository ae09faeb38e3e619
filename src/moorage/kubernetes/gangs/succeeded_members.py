"""Remembers that a gang has run, for the pods that its controller creates after all its members have ended."""

from collections import Counter, OrderedDict

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.cluster import Cluster

MAX_WORKLOADS = 100_000


class SucceededMembers:
    """Counts by controller, so that a new workload which reuses an app id is a new gang. Deleted pods stay counted."""

    def __init__(self, cluster: Cluster) -> None:
        self._counts: OrderedDict[tuple[str, ...], Counter[str]] = OrderedDict()
        cluster.pods.handlers.append(self._pod_changed)

    def beside(self, pod: Pod) -> Counter[str]:
        """By task group, the succeeded pods with this pod's controller and app id."""
        return self._counts.get(_workload_of(pod), Counter())

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if not new or new.status.phase != "Succeeded" or (old and old.is_finished):
            return
        if (role := new.metadata.annotations.get(labels.TASK_GROUP_NAME)) and (workload := _workload_of(new)):
            self._counts.setdefault(workload, Counter())[role] += 1
            self._counts.move_to_end(workload)
            if len(self._counts) > MAX_WORKLOADS:
                self._counts.popitem(last=False)


def _workload_of(pod: Pod) -> tuple[str, ...]:
    controller = pod.controller
    return (controller.uid, *labels.written_app_ids(pod.metadata)[:1]) if controller else ()
