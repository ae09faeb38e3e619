"""Notices YuniKorn's own scheduler. Two schedulers of one name would each give away the same room."""

import asyncio
import logging
from collections.abc import Callable

from moorage.kubernetes.api.access_review import is_allowed
from moorage.kubernetes.api.client import ApiError
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.context.cluster import Cluster

NAME = "yunikorn"
CONTAINER = "yunikorn-scheduler-k8s"

log = logging.getLogger(__name__)


class Rival:
    """Anybody can label a pod, so a look-alike in a tenant's namespace counts only if it has the right to bind."""

    def __init__(self, cluster: Cluster, changed: Callable[[], None]) -> None:
        self._cluster = cluster
        self._changed = changed
        self._suspects: set[str] = set()
        self._confirmed: set[str] = set()
        self._inquiries: set[asyncio.Task[None]] = set()
        cluster.pods.handlers.append(self._pod_changed)

    @property
    def is_running(self) -> bool:
        return bool(self._confirmed)

    async def settled(self) -> None:
        while self._inquiries:
            await asyncio.wait(self._inquiries)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and _looks_like_yunikorn(new) and not new.is_finished:
            if new.metadata.uid not in self._suspects:
                self._suspects.add(new.metadata.uid)
                self._suspect(new)
        elif old and (uid := old.metadata.uid) in self._suspects:
            self._suspects.remove(uid)
            if uid in self._confirmed:
                self._confirmed.remove(uid)
                log.info("YuniKorn's scheduler %s has gone", old.key)
                self._changed()

    def _suspect(self, pod: Pod) -> None:
        if pod.metadata.namespace in (self._cluster.namespace, NAME, "yunikorn-system", "kube-system"):
            self._confirm(pod)
        else:
            inquiry = self._cluster.spawn(self._inquire(pod))
            self._inquiries.add(inquiry)
            inquiry.add_done_callback(self._inquiries.discard)

    async def _inquire(self, pod: Pod) -> None:
        namespace = pod.metadata.namespace
        question = {
            "user": f"system:serviceaccount:{namespace}:{pod.spec.service_account_name or 'default'}",
            "groups": ["system:serviceaccounts", f"system:serviceaccounts:{namespace}"],
            "resourceAttributes": {"verb": "create", "resource": "pods", "subresource": "binding"},
        }
        try:
            may_bind = await is_allowed(self._cluster.client, question)
        except ApiError:
            may_bind = True  # Standing back is the safe mistake.
        if may_bind and pod.metadata.uid in self._suspects:
            self._confirm(pod)

    def _confirm(self, pod: Pod) -> None:
        self._confirmed.add(pod.metadata.uid)
        log.error("refusing to serve the name `%s` while YuniKorn's scheduler runs as pod %s", NAME, pod.key)
        self._changed()


def _looks_like_yunikorn(pod: Pod) -> bool:
    return pod.metadata.labels.get("component") == "yunikorn-scheduler" or any(
        container.name == CONTAINER for container in pod.spec.containers
    )
