"""The informer caches, the settings read from them, and the objects that must be translated again."""

import asyncio
import os
from collections.abc import Callable, Mapping
from typing import Any

from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.informer import Informer, T
from moorage.kubernetes.api.objects import ConfigMap, Namespace, Node, Pod, PriorityClass
from moorage.kubernetes.context.settings import CONFIG_MAPS, Settings


class Cluster:
    """A read-only view of the cluster. Every replica has one, leader or not."""

    def __init__(self, client: Client, namespace: str | None = None) -> None:
        self._client = client
        self.namespace = namespace or os.environ.get("NAMESPACE") or "default"
        """Where our own ConfigMaps and Leases are."""
        self.settings = Settings()
        """The last valid settings. A reload replaces the object."""

        self.dirty_pods: dict[str, None] = {}
        self.dirty_nodes: dict[str, None] = {}
        self.has_dirty_placeholders = False
        """The devices that the placeholders of waiting gangs claim may have changed."""
        self.changed = asyncio.Event()
        """Set when an object or the configuration has become dirty."""

        self.informers: list[Informer[Any]] = []
        self.never_written: set[Informer[Any]] = set()
        """Those whose objects no decision changes, so that a new leader need not list them again."""
        self.pods = self.watch("/api/v1/pods", Pod)
        self.nodes = self.watch("/api/v1/nodes", Node)
        self.never_written.add(self.nodes)
        self.namespaces = self.watch("/api/v1/namespaces", Namespace)
        self.priority_classes = self.watch("/apis/scheduling.k8s.io/v1/priorityclasses", PriorityClass)
        path = f"/api/v1/namespaces/{self.namespace}/configmaps"
        self._config_maps = [self.watch(path, ConfigMap, {"fieldSelector": f"metadata.name={n}"}) for n in CONFIG_MAPS]

    def watch(
        self, path: str, kind: type[T], params: Mapping[str, str] | None = None, *, optional: bool = False
    ) -> Informer[T]:
        """Add an informer, before the driver starts. All are filled before the first pod is translated."""
        informer = Informer(self._client, path, kind, params=params, optional=optional)
        self.informers.append(informer)
        return informer

    def config_maps(self) -> dict[str, ConfigMap]:
        """The configuration ConfigMaps that exist, by name."""
        return {found.metadata.name: found for informer in self._config_maps for found in informer.items.values()}

    def on_config_change(self, handler: Callable[[], None]) -> None:
        for informer in self._config_maps:
            informer.handlers.append(lambda old, new: handler())

    def retranslate_pod(self, key: str) -> None:
        """Mark the pod `namespace/name` dirty. This is cheap, and harmless if nothing has changed."""
        self.dirty_pods[key] = None
        self.changed.set()

    def retranslate_node(self, name: str) -> None:
        self.dirty_nodes[name] = None
        self.changed.set()
