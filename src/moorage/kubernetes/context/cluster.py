"""What every part of the driver shares: the connection, the caches and the settings."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.informer import Informer, T
from moorage.kubernetes.api.objects import ConfigMap, Namespace, Node, Pod, PriorityClass
from moorage.kubernetes.context.leadership import Tenure
from moorage.kubernetes.context.settings import CONFIG_MAPS, Settings
from moorage.model.decisions import Decision
from moorage.model.events import Event


class Cluster:
    """The cluster as we last saw it. Every replica has one, leader or not."""

    def __init__(self, client: Client, namespace: str | None = None) -> None:
        self.client = client
        self.namespace = namespace or os.environ.get("NAMESPACE") or "default"
        """Where our own ConfigMaps and Leases are."""
        self.settings = Settings()
        """The last good ones. A reload replaces the object."""

        self.tenure = Tenure()
        """Writes wait for it. Snapshots and standbys never hold it."""
        self.now: Callable[[], float] = time.time
        self.apply: Callable[[Event], Sequence[Decision]] = lambda event: ()
        """Hands an event to the engine, which is given the present time in place of the event's own."""
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Gets the exception of the first spawned task that raises one."""
        self._spawned: set[asyncio.Task[None]] = set()

        self.stale_pods: dict[str, None] = {}
        self.stale_nodes: dict[str, None] = {}
        self.stirred = asyncio.Event()
        """Set when something has become stale."""

        self.informers: list[Informer[Any]] = []
        self.pods = self.watch("/api/v1/pods", Pod)
        self.nodes = self.watch("/api/v1/nodes", Node)
        self.namespaces = self.watch("/api/v1/namespaces", Namespace)
        self.priority_classes = self.watch("/apis/scheduling.k8s.io/v1/priorityclasses", PriorityClass)
        path = f"/api/v1/namespaces/{self.namespace}/configmaps"
        self._config_maps = [self.watch(path, ConfigMap, {"fieldSelector": f"metadata.name={n}"}) for n in CONFIG_MAPS]

    def watch(
        self, path: str, kind: type[T], params: Mapping[str, str] | None = None, *, optional: bool = False
    ) -> Informer[T]:
        """Add an informer, before the driver starts. All are filled before the first pod is translated."""
        informer = Informer(self.client, path, kind, params=params, optional=optional)
        self.informers.append(informer)
        return informer

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run something in the background until it ends or the driver does. An exception in it ends the driver."""
        task = asyncio.create_task(work)
        self._spawned.add(task)
        task.add_done_callback(self._reap)
        return task

    async def cancel_spawned(self) -> None:
        for task in self._spawned:
            task.cancel()
        await asyncio.gather(*self._spawned, return_exceptions=True)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._spawned.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)

    def config_maps(self) -> dict[str, ConfigMap]:
        """Those of the two that exist, by name."""
        return {found.metadata.name: found for informer in self._config_maps for found in informer.items.values()}

    def on_config_change(self, handler: Callable[[], None]) -> None:
        for informer in self._config_maps:
            informer.handlers.append(lambda old, new: handler())

    def retranslate_pod(self, key: str) -> None:
        """Have the pod `namespace/name` read again soon. It is cheap, and harmless if nothing has changed."""
        self.stale_pods[key] = None
        self.stirred.set()

    def retranslate_node(self, name: str) -> None:
        self.stale_nodes[name] = None
        self.stirred.set()
