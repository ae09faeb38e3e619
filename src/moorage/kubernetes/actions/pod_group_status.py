"""Writes the status of PodGroups. Volcano's controllers create no pod until their group's phase is `Inqueue`."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from moorage.kubernetes.api.client import MERGE_PATCH
from moorage.kubernetes.api.informer import Informer
from moorage.kubernetes.api.objects import Condition, Part, Pod
from moorage.kubernetes.api.retry import ApiError
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.context.namespace_filter import scheduled_namespaces
from moorage.kubernetes.context.writer import Writer
from moorage.kubernetes.gangs.catalog import Catalog, CustomObject, object_path
from moorage.kubernetes.gangs.pod_groups import read_native, read_volcano
from moorage.kubernetes.gangs.references import NATIVE, VOLCANO, references_of
from moorage.kubernetes.gangs.workload import Reference
from moorage.model.errors import MoorageError

ROUND_SECONDS = 0.25
WRITERS = 4

log = logging.getLogger(__name__)


class _Status(Part):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    conditions: list[dict[str, Any]] = []


class PodGroupStatus:
    """scheduler-plugins' PodGroups are left alone: nothing waits for their status, and their own controller sets it."""

    def __init__(
        self, cluster: Cluster, catalog: Catalog, writer: Writer, events: EventRecorder, serves: Callable[[Pod], bool]
    ) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._writer = writer
        self._binder_is_idle = events.binder_is_idle
        self._serves = serves
        self._dirty: dict[Reference, None] = {}
        cluster.pods.handlers.append(self._pod_changed)
        cluster.namespaces.handlers.append(lambda old, new: self._mark_all())
        cluster.on_config_change(self._mark_all)
        for kind in VOLCANO, NATIVE:
            for informer in catalog.informers[kind]:
                informer.handlers.append(partial(self._group_changed, kind))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            # A write costs the API server as much as a bind, and only a group without pods holds anything up.
            is_idle = self._binder_is_idle.is_set()
            due = iter([each for each in self._dirty if is_idle or each not in self._catalog.pods])
            await asyncio.gather(*(self._write_all(due) for _ in range(WRITERS)))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        for kind, key in references_of(pod) if pod else ():
            if any(key in informer.items for informer in self._informers(kind)):
                self._dirty[kind, key] = None

    def _group_changed(self, kind: str, old: CustomObject | None, new: CustomObject | None) -> None:
        if new:
            self._dirty[kind, new.key] = None
        elif old:
            self._dirty.pop((kind, old.key), None)

    def _mark_all(self) -> None:
        """Other namespaces may now be ours."""
        for key in self._catalog.informers[VOLCANO][0].items:
            if (VOLCANO, key) not in self._catalog.pods:
                self._dirty[VOLCANO, key] = None

    def _informers(self, kind: str) -> list[Informer[CustomObject]]:
        return self._catalog.informers[kind] if kind in (VOLCANO, NATIVE) else []

    async def _write_all(self, due: Iterator[Reference]) -> None:
        for reference in due:
            self._dirty.pop(reference, None)
            try:
                await self._write(reference)
            except ApiError as error:
                # After a conflict, the watch brings the newer version.
                log.log(logging.DEBUG if error.status in (404, 409) else logging.WARNING, "%s", error)
                if error.is_transient:
                    self._dirty[reference] = None
                    await error.pause(failures=4)

    async def _write(self, reference: Reference) -> None:
        kind, key = reference
        informer = next((each for each in self._informers(kind) if key in each.items), None)
        if informer is None:
            return
        group, pods = informer.items[key], self._catalog.pods[reference]
        if not (any(map(self._serves, pods)) if pods else self._takes_over(group.metadata.namespace)):
            return
        try:
            shown = msgspec.json.decode(bytes(group.status) or b"{}", type=_Status)
        except msgspec.DecodeError:
            shown = _Status()
        path = object_path(informer, key)
        if kind == VOLCANO:
            status = _volcano_status(group, shown, pods)  # Its CRD has no status subresource.
        else:
            name = "PodGroupScheduled" if "/v1alpha2/" in path else "PodGroupInitiallyScheduled"
            path, status = f"{path}/status", _native_status(name, group, shown, pods)
        if status != shown:
            patch = {
                "metadata": {"resourceVersion": group.metadata.resource_version},
                "status": _changes(shown, status),
            }
            await self._writer.write("PATCH", path, patch, MERGE_PATCH)

    def _takes_over(self, name: str) -> bool:
        namespace = self._cluster.namespaces.items.get(name)
        try:
            return namespace is not None and scheduled_namespaces(self._cluster.settings).passes(namespace.metadata)
        except MoorageError:
            return False  # The webhook reports the setting.


def _volcano_status(group: CustomObject, shown: _Status, pods: list[Pod]) -> _Status:
    """Every group is admitted at once, because its pods wait in our queues."""
    phases = Counter(pod.status.phase for pod in pods)
    placed = [pod for pod in pods if pod.spec.node_name]
    try:
        is_whole = len(placed) >= max(read_volcano(bytes(group.spec)).minimum, 1)
    except ValueError:
        is_whole = False
    conditions = shown.conditions
    if is_whole:
        phase = "Completed" if all(pod.is_finished for pod in placed) else "Running"
        conditions = _with(Condition("Scheduled", "True", "Scheduled"), conditions, "Unschedulable")
    else:
        phase = "Inqueue"
        if message := _wait_of(pods):
            conditions = _with(
                Condition("Unschedulable", "True", "NotEnoughResources", message), conditions, "Scheduled"
            )
    return _Status(phase, phases["Running"], phases["Succeeded"], phases["Failed"], conditions)


def _native_status(name: str, group: CustomObject, shown: _Status, pods: list[Pod]) -> _Status:
    """Once true, the condition stays true."""
    if any(each.get("type") == name and each.get("status") == "True" for each in shown.conditions):
        return shown
    try:
        workload = read_native(bytes(group.spec))
    except ValueError:
        workload = None
    if sum(bool(pod.spec.node_name) for pod in pods) >= max(workload.minimum if workload else 1, 1):
        condition = Condition(name, "True", "Scheduled")
    elif message := _wait_of(pods):
        condition = Condition(name, "False", "Unschedulable", message)
    else:
        return shown
    return msgspec.structs.replace(shown, conditions=_with(condition, shown.conditions, name))


def _wait_of(pods: list[Pod]) -> str:
    conditions = (pod.condition("PodScheduled") for pod in pods if not pod.spec.node_name)
    return next((each.message for each in conditions if each and each.message), "")


def _with(condition: Condition, conditions: list[dict[str, Any]], outdated: str) -> list[dict[str, Any]]:
    """The conditions with this one in place of those of its type and of the type `outdated`."""
    fields = msgspec.structs.asdict(condition)
    if any(all(each.get(name, "") == value for name, value in fields.items()) for each in conditions):
        return conditions
    others = [each for each in conditions if each.get("type") not in (condition.type, outdated)]
    return [*others, fields | {"lastTransitionTime": datetime.now(UTC).replace(microsecond=0)}]


def _changes(old: _Status, new: _Status) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(new).items() if value != getattr(old, name)}
