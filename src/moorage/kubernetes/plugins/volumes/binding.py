"""Gets a placed pod's claims bound, which must happen before the pod is."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from moorage.kubernetes.api.client import MERGE_PATCH, Client
from moorage.kubernetes.api.objects import Node, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.plugins.volumes.disks import reaches_of
from moorage.kubernetes.plugins.volumes.objects import BOUND_BY_CONTROLLER, SELECTED_NODE
from moorage.kubernetes.plugins.volumes.storage import Choice, Storage, claim_keys
from moorage.kubernetes.plugins.volumes.supply import Supply
from moorage.model.constraints import selects_node
from moorage.model.errors import MoorageError

WRITES_IN_FLIGHT = 16


class ClaimBinder:
    def __init__(
        self, cluster: Cluster, client: Client, storage: Storage, supply: Supply, on_choice: Callable[[Choice], None]
    ) -> None:
        """`on_choice` is called with each choice when it is assumed, and when it is withdrawn."""
        self._cluster = cluster
        self._client = client
        self._storage = storage
        self._supply = supply
        self._on_choice = on_choice
        self._choices: dict[str, list[Choice]] = {}
        self._progress: dict[str, asyncio.Event] = {}
        """Both maps are keyed by the uid of a pod that is being bound."""
        self._writing = asyncio.Semaphore(WRITES_IN_FLIGHT)

    def begin(self, pod: Pod, node: Node) -> Awaitable[None] | None:
        """Choose for the pod's open claims at once, and return the rest of the work."""
        claims = [self._storage.usable_claim(key) for key in claim_keys(pod)]
        choices = self._supply.choose([claim for claim in claims if self._storage.is_open(claim)], node)
        if choices is None:
            raise MoorageError(f"node {node.key} no longer has storage for the pod's claims")
        if not choices and not self._unbound(pod, node):
            return None
        self._choices[pod.metadata.uid] = choices
        for choice in choices:
            self._storage.assumed[choice.claim.key] = choice
            self._on_choice(choice)
        return self._finish(pod, node, choices)

    def withdraw(self, pod: Pod) -> None:
        for choice in self._choices.pop(pod.metadata.uid, ()):
            if self._storage.assumed.get(choice.claim.key) is choice:
                del self._storage.assumed[choice.claim.key]
                self._on_choice(choice)

    def claim_changed(self, pod: Pod) -> None:
        if progress := self._progress.get(pod.metadata.uid):
            progress.set()

    async def _finish(self, pod: Pod, node: Node, choices: list[Choice]) -> None:
        seconds = self._cluster.settings.volume_bind_timeout
        progress = self._progress[pod.metadata.uid] = asyncio.Event()
        unbound = [choice.claim.key for choice in choices]
        try:
            async with asyncio.timeout(seconds):
                for choice in choices:
                    async with self._writing:
                        path = choice.subject.path
                        await self._client.request("PATCH", path, _patch(choice), content_type=MERGE_PATCH)
                while unbound := self._unbound(pod, node):
                    progress.clear()
                    await progress.wait()
        except TimeoutError:
            raise MoorageError(f"after {seconds:g} s, these claims are not bound: {', '.join(unbound)}") from None
        finally:
            # A cancelled attempt may end after the next one has begun.
            if self._progress.get(pod.metadata.uid) is progress:
                del self._progress[pod.metadata.uid]
            if self._choices.get(pod.metadata.uid) is choices:
                self.withdraw(pod)

    def _unbound(self, pod: Pod, node: Node) -> list[str]:
        """The claims still to wait for. Raises if one of them can no longer serve the pod on this node."""
        unbound = []
        for key in claim_keys(pod):
            claim = self._storage.usable_claim(key)
            if self._storage.is_open(claim):
                raise MoorageError(f"claim {key} got no volume for node {node.key}")
            volume = self._storage.volumes.items.get(claim.spec.volume_name)
            if not volume or not claim.is_bound:
                unbound.append(key)
            elif not all(selects_node(reach.nodes, node.key, node.metadata.labels) for reach in reaches_of(volume)):
                raise MoorageError(f"volume {volume.key} of claim {key} cannot be reached from node {node.key}")
        return unbound


def _patch(choice: Choice) -> dict[str, Any]:
    """The version makes the write fail if anybody else has changed the object since we chose."""
    version = {"resourceVersion": choice.subject.metadata.resource_version}
    if not choice.volume:
        return {"metadata": version | {"annotations": {SELECTED_NODE: choice.node}}}
    claim = choice.claim.metadata
    reference = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
    return {
        "metadata": version | {"annotations": {BOUND_BY_CONTROLLER: "yes"}},
        "spec": {"claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim"} | reference},
    }
