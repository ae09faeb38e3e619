"""Pods that show an autoscaler the gang members that do not exist yet. They are never bound.

YuniKorn's placeholder pods, which do take capacity, are removed here too.
"""

import asyncio
import hashlib
import logging
import re
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any

from moorage.kubernetes.actions.conditions import patch_status, unscheduled
from moorage.kubernetes.actions.evictor import delete_pod
from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.gangs.workload import Role
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.records import UNSCHEDULABLE, Explanation
from moorage.model.reasons import AwaitingTurn, Wait

MAX_PER_ROLE = 1000
"""A larger group grows the cluster by this many members at a time."""
WRITERS = 4
RETRY_SECONDS = 10

_PURPOSE = Explanation(UNSCHEDULABLE, "", "This pod represents a gang member that needs a node; it will never run.")
_OLD_PLACEHOLDER = labels.PREFIX + "placeholder"

log = logging.getLogger(__name__)

Wanted = dict[str, tuple[Pod, Role]]
"""By the autoscaler pod's key, its owner and the task group that it represents."""


def is_placeholder(pod: Pod) -> bool:
    """Whether it is one of our autoscaler pods, or one of YuniKorn's placeholder pods."""
    metadata = pod.metadata
    return labels.AUTOSCALER_POD in metadata.labels or "true" in (
        metadata.annotations.get(labels.PLACEHOLDER),
        metadata.annotations.get(_OLD_PLACEHOLDER),
    )


class AutoscalerPods:
    def __init__(self, cluster: Cluster, writer: Writer, jobs: JobGrouper, events: EventRecorder) -> None:
        self.scheduler_names: frozenset[str] = frozenset()
        """Placeholder pods of any other scheduler are left alone."""
        self._cluster = cluster
        self._writer = writer
        self._jobs = jobs
        self._events = events
        self._present: dict[str, Pod] = {}
        self._wanted: dict[str, Wanted] = {}
        """By job."""
        self._refused: set[str] = set()
        self._wake = asyncio.Event()
        self._has_surveyed = False
        cluster.pods.handlers.append(self._pod_changed)

    def want(self, waits: Iterable[Wait]) -> None:
        wanted: dict[str, Wanted] = {}
        for wait in waits:
            if wait.holds and isinstance(wait.cause, AwaitingTurn):
                wanted[wait.job] = self._wanted.get(wait.job, {})
            elif wait.holds and wait.needs_nodes:
                wanted.setdefault(wait.job, {}).update(self._members(wait))
        self._wanted, self._has_surveyed = wanted, True
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            if self._has_surveyed:
                writes = self._writes()
                if not all(await asyncio.gather(*(self._write_all(writes) for _ in range(WRITERS)))):
                    await asyncio.sleep(1)
                    self._wake.set()

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and is_placeholder(new):
            self._present[new.key] = new
            self._wake.set()
        elif old and self._present and self._present.pop(old.key, None):
            self._wake.set()

    def _members(self, wait: Wait) -> Iterator[tuple[str, tuple[Pod, Role]]]:
        job = self._jobs.by_id.get(wait.job)
        if job is None:
            return
        owner = job.main_pod
        roles = job.roles
        for name, count in wait.holds.items():
            if name not in roles:
                continue  # It is the place of a lost member, whose replacement will show itself.
            digest = hashlib.sha256(f"{owner.metadata.uid}/{name}".encode()).hexdigest()[:8]
            stem = f"tg-{_name_part(wait.job.partition('/')[2])[:24]}-{_name_part(name)[:16]}-{digest}"
            for number in range(min(count, MAX_PER_ROLE)):
                yield f"{owner.metadata.namespace}/{stem}-{number}", (owner, roles[name])

    def _writes(self) -> Iterator[Awaitable[None]]:
        wanted = {key: member for members in self._wanted.values() for key, member in members.items()}
        for key, pod in list(self._present.items()):
            if pod.spec.scheduler_name not in self.scheduler_names or pod.metadata.deletion_timestamp:
                continue
            if key not in wanted:
                yield delete_pod(self._writer, pod)
            elif status := unscheduled(pod, _PURPOSE):
                yield patch_status(self._writer, pod, status)
        for key, (owner, role) in wanted.items():
            if key not in self._present and owner.metadata.uid not in self._refused:
                yield self._create(key.partition("/")[2], owner, role)

    async def _write_all(self, writes: Iterator[Awaitable[None]]) -> bool:
        all_done = True
        while await self._writer.leadership.held() and (write := next(writes, None)):
            try:
                await write
            except ApiError as error:
                if error.status not in (404, 409):  # Otherwise the watch is about to show why.
                    log.warning("%s", error)
                    all_done = False
        return all_done

    async def _create(self, name: str, owner: Pod, role: Role) -> None:
        path = f"/api/v1/namespaces/{owner.metadata.namespace}/pods"
        try:
            await self._writer.write("POST", path, self._manifest(name, owner, role))
        except ApiError as error:
            if error.is_transient or error.status == 409:
                raise
            if owner.metadata.uid not in self._refused:
                self._refused.add(owner.metadata.uid)
                asyncio.get_running_loop().call_later(RETRY_SECONDS, self._refused.discard, owner.metadata.uid)
                message = f"autoscalers cannot be shown the members of `{role.name}`: {error.message}"
                self._events.warn(owner, "GangScheduling", message)

    def _manifest(self, name: str, owner: Pod, role: Role) -> dict[str, Any]:
        settings = self._cluster.settings
        spec = role.pod_spec()
        spec["containers"][0] |= {
            "image": settings.placeholder_image,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
            },
        }
        spec |= {
            "schedulerName": owner.spec.scheduler_name,
            "priorityClassName": owner.spec.priority_class_name,
            "imagePullSecrets": owner.spec.image_pull_secrets,
            "automountServiceAccountToken": False,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": settings.placeholder_user or None,
                "runAsGroup": settings.placeholder_group or None,
                "fsGroup": settings.placeholder_fs_group or None,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        # As its controller, the owner keeps a ReplicaSet with a matching selector from adopting it.
        owned = {"apiVersion": "v1", "kind": "Pod", "name": owner.metadata.name, "uid": owner.metadata.uid}
        metadata = {
            "name": name,
            "labels": role.labels_under(owner) | {labels.AUTOSCALER_POD: "true"},
            "annotations": {key: value for key, value in role.annotations.items() if key != labels.USER_INFO},
            "ownerReferences": [owned | {"controller": True}],
        }
        return {"metadata": metadata, "spec": spec}


def _name_part(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())
