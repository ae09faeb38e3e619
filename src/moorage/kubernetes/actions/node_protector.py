"""Annotates the nodes on which capacity is held for a gang, so that no autoscaler removes them as empty.

It compares the annotations that should be there with those that are, so a new leader also removes what an old one left.
"""

import asyncio
import time
from collections.abc import Iterator

from moorage.engine.engine import Engine
from moorage.engine.views.held_nodes import nodes_held_for_gangs
from moorage.kubernetes.api.client import MERGE_PATCH
from moorage.kubernetes.api.objects import Node
from moorage.kubernetes.api.retry import ApiError, log_and_retry, retry
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.writer import Writer

PROTECTIONS = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
ADDED_BY_US = "moorage.io/added-annotations"
"""Lists the protections that we added, so that those of an administrator are never removed."""
ROUND_SECONDS = 0.5
# Finding the held nodes reads every job, so the pause after it grows with its cost.
PAUSE_PER_SECOND_OF_WORK = 100
WRITERS = 4

Annotations = dict[str, str | None]


class NodeProtector:
    def __init__(self, cluster: Cluster, writer: Writer, engine: Engine) -> None:
        self.changed = asyncio.Event()
        """Set it when the engine has changed."""
        self._nodes = cluster.nodes.items
        self._writer = writer
        self._engine = engine
        self._annotated: set[str] = set()
        self._scan_seconds = 0.0
        cluster.nodes.handlers.append(self._node_changed)

    async def run(self) -> None:
        while True:
            await self.changed.wait()
            await retry(self._reconcile, log_and_retry)
            await asyncio.sleep(max(ROUND_SECONDS, self._scan_seconds * PAUSE_PER_SECOND_OF_WORK))

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if old:
            self._annotated.discard(old.key)
        if new and ADDED_BY_US in new.metadata.annotations:
            self._annotated.add(new.key)
        self.changed.set()

    async def _reconcile(self) -> None:
        self.changed.clear()
        started = time.thread_time()
        held = nodes_held_for_gangs(self._engine)
        self._scan_seconds = time.thread_time() - started
        names = iter([*held, *(self._annotated - held)])
        errors = await asyncio.gather(*(self._write_all(names, held) for _ in range(WRITERS)))
        if error := next(filter(None, errors), None):
            raise error

    async def _write_all(self, names: Iterator[str], held: set[str]) -> ApiError | None:
        failure = None
        for name in names:
            if (node := self._nodes.get(name)) and (changes := _protect(node) if name in held else _unprotect(node)):
                patch = {"metadata": {"resourceVersion": node.metadata.resource_version, "annotations": changes}}
                try:
                    await self._writer.write("PATCH", f"/api/v1/nodes/{name}", patch, MERGE_PATCH)
                except ApiError as error:
                    if error.status not in (404, 409):  # Otherwise the watch is about to show a newer node.
                        failure = error
        return failure


def _protect(node: Node) -> Annotations:
    missing = [key for key in PROTECTIONS if key not in node.metadata.annotations]
    added = ",".join(sorted({*missing, *_added(node)}))
    return {**dict.fromkeys(missing, "true"), ADDED_BY_US: added} if missing else {}


def _unprotect(node: Node) -> Annotations:
    return dict.fromkeys([*_added(node), ADDED_BY_US]) if ADDED_BY_US in node.metadata.annotations else {}


def _added(node: Node) -> list[str]:
    return [key for key in node.metadata.annotations.get(ADDED_BY_US, "").split(",") if key in PROTECTIONS]
