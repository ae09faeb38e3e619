"""Detects YuniKorn's own scheduler. Two schedulers of one name would each allocate the same capacity."""

import asyncio
import logging
from collections.abc import Callable

from moorage.kubernetes.api.access_review import is_allowed
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.cluster import Cluster

NAME = "yunikorn"
CONTAINER = "yunikorn-scheduler-k8s"

log = logging.getLogger(__name__)


class YuniKornDetector:
    """Anybody can label a pod, so a match in a tenant's namespace counts only if it is allowed to bind pods."""

    def __init__(self, cluster: Cluster, client: Client, spawn: Spawn, changed: Callable[[], None]) -> None:
        self._namespace = cluster.namespace
        self._client = client
        self._spawn = spawn
        self._changed = changed
        self._candidates: set[str] = set()
        self._confirmed: set[str] = set()
        self._reviews: set[asyncio.Task[None]] = set()
        cluster.pods.handlers.append(self._pod_changed)

    @property
    def is_running(self) -> bool:
        return bool(self._confirmed)

    async def settled(self) -> None:
        while self._reviews:
            await asyncio.wait(self._reviews)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and _looks_like_yunikorn(new) and not new.is_finished:
            if new.metadata.uid not in self._candidates:
                self._candidates.add(new.metadata.uid)
                self._check(new)
        elif old and (uid := old.metadata.uid) in self._candidates:
            self._candidates.remove(uid)
            if uid in self._confirmed:
                self._confirmed.remove(uid)
                log.info("YuniKorn's scheduler %s has gone", old.key)
                self._changed()

    def _check(self, pod: Pod) -> None:
        if pod.metadata.namespace in (self._namespace, NAME, "yunikorn-system", "kube-system"):
            self._confirm(pod)
        else:
            review = self._spawn(self._review_access(pod))
            self._reviews.add(review)
            review.add_done_callback(self._reviews.discard)

    async def _review_access(self, pod: Pod) -> None:
        namespace = pod.metadata.namespace
        spec = {
            "user": f"system:serviceaccount:{namespace}:{pod.spec.service_account_name or 'default'}",
            "groups": ["system:serviceaccounts", f"system:serviceaccounts:{namespace}"],
            "resourceAttributes": {"verb": "create", "resource": "pods", "subresource": "binding"},
        }
        try:
            may_bind = await is_allowed(self._client, spec)
        except ApiError:
            may_bind = True  # When in doubt, it is safer not to serve the name.
        if may_bind and pod.metadata.uid in self._candidates:
            self._confirm(pod)

    def _confirm(self, pod: Pod) -> None:
        self._confirmed.add(pod.metadata.uid)
        log.error("refusing to serve the name `%s` while YuniKorn's scheduler runs as pod %s", NAME, pod.key)
        self._changed()


def _looks_like_yunikorn(pod: Pod) -> bool:
    return pod.metadata.labels.get("component") == "yunikorn-scheduler" or any(
        container.name == CONTAINER for container in pod.spec.containers
    )
