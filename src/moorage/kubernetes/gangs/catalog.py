"""The cached PodGroups and owners of pods. Any of their APIs may be installed or removed while we run."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import quote

from msgspec import Raw

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.informer import Informer
from moorage.kubernetes.api.objects import ABSENT, Object, Pod
from moorage.kubernetes.api.retry import ApiError, retry
from moorage.kubernetes.context.background import Spawn
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.gangs import references as kinds
from moorage.kubernetes.gangs.jobs import Job
from moorage.kubernetes.gangs.workload import Reference

# Volcano's controllers create no pod until we admit the PodGroup, so no pod can tell us that the API has come.
VOLCANO_RETRY_SECONDS = 5

log = logging.getLogger(__name__)


class CustomObject(Object):
    """The spec stays JSON until a pod needs it, so that the pod can be told what is wrong with it."""

    spec: Raw = ABSENT
    status: Raw = ABSENT

    def __post_init__(self) -> None:
        self.spec, self.status = self.spec.copy(), self.status.copy()


_PATHS = {
    kinds.COSCHEDULING: ["scheduling.x-k8s.io/v1alpha1/podgroups"],
    kinds.VOLCANO: ["scheduling.volcano.sh/v1beta1/podgroups"],
    kinds.NATIVE: [f"scheduling.k8s.io/{version}/podgroups" for version in ("v1beta1", "v1alpha3", "v1alpha2")],
    kinds.JOB: ["batch/v1/jobs"],
    kinds.JOB_SET: ["jobset.x-k8s.io/v1alpha2/jobsets"],
    kinds.LEADER_WORKER_SET: ["leaderworkerset.x-k8s.io/v1/leaderworkersets"],
    kinds.MPI_JOB: ["kubeflow.org/v2beta1/mpijobs"],
}


def object_path(informer: Informer[Any], key: str) -> str:
    api, _, plural = informer.path.rpartition("/")
    namespace, _, name = key.partition("/")
    return f"{api}/namespaces/{namespace}/{plural}/{quote(name, safe='')}"


class Catalog:
    """Without `lookup`, as in a snapshot, the caches are taken to be complete."""

    def __init__(self, cluster: Cluster, lookup: tuple[Client, Spawn] | None = None) -> None:
        self.pods: Index[Pod] = Index(cluster.pods, kinds.references_of)
        """By the references that they make."""
        self.informers: dict[str, list[Informer[Any]]] = {}
        """By kind, one for each version of its API."""
        self._cluster = cluster
        self._lookup = lookup
        self._is_absent: dict[Reference, bool] = {}
        """The objects that pods name and the caches lack. True once the API server has confirmed it."""
        for kind, paths in _PATHS.items():
            shape = Job if kind == kinds.JOB else CustomObject
            self.informers[kind] = [cluster.watch(f"/apis/{path}", shape, optional=True) for path in paths]
            for informer in self.informers[kind]:
                informer.handlers.append(partial(self._object_changed, kind))
                cluster.never_written.add(informer)
        self.informers[kinds.VOLCANO][0].absent_retry_seconds = VOLCANO_RETRY_SECONDS
        cluster.pods.handlers.append(self._pod_changed)

    def find(self, reference: Reference) -> Any:
        """The cached object, or None. For a missing one the API server is asked, and its pods are read again."""
        kind, key = reference
        for informer in self.informers[kind]:
            if found := informer.items.get(key):
                return found
        if self._lookup and reference not in self._is_absent:
            client, spawn = self._lookup
            self._is_absent[reference] = False
            spawn(self._look_up(client, reference))
        return None

    def may_be_on_its_way(self, reference: Reference) -> bool:
        """After `find` gave nothing: watches are not in step, so a pod can arrive before its owner."""
        return self._is_absent.get(reference) is False

    def is_served(self, kind: str) -> bool:
        return any(informer.is_served for informer in self.informers[kind])

    def waiting_pods(self, reference: Reference) -> Iterator[Pod]:
        return (pod for pod in self.pods[reference] if not pod.spec.node_name and not pod.is_finished)

    async def _look_up(self, client: Client, reference: Reference) -> None:
        kind, key = reference
        for informer in self.informers[kind]:
            try:
                await retry(partial(client.request, "GET", object_path(informer, key), attempts=1))
            except ApiError as error:
                log.debug("%s", error)
            else:
                informer.ask_again()
                return
        if reference in self._is_absent:
            self._is_absent[reference] = True
            self._retranslate(reference)

    def _object_changed(self, kind: str, old: Any, new: Any) -> None:
        reference = kind, (new or old).key
        self._is_absent.pop(reference, None)
        if not (old and new and _reading(old) == _reading(new)):
            self._retranslate(reference)
        if not old and sum(len(informer.items) for informer in self.informers[kind]) == 1:
            for absent in self._is_absent:  # Their pods may still say that the API is not installed.
                if absent[0] == kind:
                    self._retranslate(absent)

    def _retranslate(self, reference: Reference) -> None:
        for pod in self.waiting_pods(reference):
            self._cluster.retranslate_pod(pod.key)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and not new and self._is_absent:
            for reference in kinds.references_of(old):
                if reference not in self.pods:
                    self._is_absent.pop(reference, None)


def _reading(found: Job | CustomObject) -> object:
    """All that a workload depends on."""
    progress = found.status if isinstance(found, Job) and found.may_be_a_gang else None
    return found.metadata.labels, found.metadata.annotations, found.spec, progress
