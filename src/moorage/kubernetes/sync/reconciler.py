"""Keeps the engine's state in sync with the informer caches.

Nothing here follows the history of an object. A change only marks the object as dirty; it is then translated again and
compared with what the engine was last told. So a missed, repeated or reordered change cannot leak usage.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec.structs import replace

from moorage.kubernetes.api.objects import Namespace, Node, Pod, PriorityClass
from moorage.kubernetes.context import labels
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.gangs.task_groups import MalformedAnnotation, declared_roles
from moorage.kubernetes.sync.foreign_preemptions import ForeignPreemptions, nominated_node
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.records import MALFORMED, REJECTED, SKIPPED, Explanation, PodRecord
from moorage.kubernetes.sync.task_submitter import as_reported
from moorage.kubernetes.sync.translator import Translator
from moorage.kubernetes.sync.users import Users, claimed_user
from moorage.model.events import End, Outcome, RemoveForeign, RemoveNode, SetNode, Update

MAX_APP_ID_LENGTH = 512


class Binds(Protocol):
    def finish(self, record: PodRecord) -> None: ...

    def cancel_unsent(self, node: str) -> None: ...


class Reconciler:
    def __init__(
        self,
        cluster: Cluster,
        apply: Apply,
        translator: Translator,
        users: Users,
        jobs: JobGrouper,
        serves: Callable[[Pod], bool],
        binder: Binds | None = None,
    ) -> None:
        self.records: dict[str, PodRecord] = {}
        self.unbound: dict[str, PodRecord] = {}
        self._binder = binder
        self._cluster = cluster
        self._apply = apply
        self._translator = translator
        self._users = users
        self._jobs = jobs
        self._serves = serves
        self._foreign_preemptions = ForeignPreemptions(cluster, apply, translator)
        self._nodes: dict[str, SetNode] = {}
        self._on_missing_node: dict[str, set[str]] = {}
        """The pods that are bound to a node that does not exist, by that node."""
        cluster.pods.handlers.append(self._pod_changed)
        cluster.nodes.handlers.append(self._node_changed)
        cluster.namespaces.handlers.append(self._namespace_changed)
        cluster.priority_classes.handlers.append(self._class_changed)

    def retry_rejected(self) -> None:
        """After a reload, submit again the rejected pods that have not been failed."""
        for key, record in self.unbound.items():
            if (explanation := record.fatal_reason or record.wait_reason) and explanation.reason == REJECTED:
                record.fatal_reason = None
                self._cluster.retranslate_pod(key)

    def catch_up(self) -> Iterator[None]:
        """Sync all dirty objects to the engine. It yields now and then, for the caller to let other work in."""
        cluster = self._cluster
        while self._has_dirty_objects():
            nodes, cluster.dirty_nodes = cluster.dirty_nodes, {}
            for name in nodes:
                self._sync_node(name)
                yield
            self._remove_nodes({name for name in nodes if name in self._nodes and name not in cluster.nodes.items})
            keys, cluster.dirty_pods = cluster.dirty_pods, {}
            arrivals = []
            for key in keys:
                if arrival := self._sync_pod(key):
                    arrivals.append(arrival)
                yield
            yield from self._jobs.submit(arrivals)
        for plugin in self._translator.plugins:
            plugin.caught_up()

    def _has_dirty_objects(self) -> bool:
        for plugin in self._translator.plugins:
            plugin.before_sync()
        return bool(self._cluster.dirty_nodes or self._cluster.dirty_pods or self._cluster.has_dirty_placeholders)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        key = pod.key
        record = self.records.get(key)
        if record and record.pod.metadata.uid == pod.metadata.uid:
            record.pod = pod
        self._cluster.retranslate_pod(key)

    def _namespace_changed(self, old: Namespace | None, new: Namespace | None) -> None:
        if new and not (old and old.metadata.annotations == new.metadata.annotations):
            for key, record in self.unbound.items():
                if record.wait_reason and record.pod.metadata.namespace == new.key:
                    self._cluster.retranslate_pod(key)

    def _class_changed(self, old: PriorityClass | None, new: PriorityClass | None) -> None:
        changed = new or old
        for key, record in self.records.items():
            if changed and record.pod.spec.priority_class_name == changed.key:
                self._cluster.retranslate_pod(key)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        assert node
        self._cluster.retranslate_node(node.key)
        if old and new and self._binder and old.placement_fields != new.placement_fields:
            self._binder.cancel_unsent(node.key)

    def _sync_node(self, name: str) -> None:
        node = self._cluster.nodes.items.get(name)
        if node and (event := self._translator.node(node)) != self._nodes.get(name):
            self._nodes[name] = event
            self._apply(event)
            for key in self._on_missing_node.pop(name, ()):
                self._cluster.retranslate_pod(key)

    def _remove_nodes(self, names: set[str]) -> None:
        """A bound pod cannot move, so it leaves the engine first: the engine would otherwise place it again."""
        if not names:
            return
        for name in names:
            del self._nodes[name]
        for record in self.records.values():
            if self._node_of(record.pod) in names:
                self._withdraw(record, vacate=True)
                self._cluster.retranslate_pod(record.pod.key)
        for name in sorted(names):
            self._apply(RemoveNode(at=0, id=name))

    def _sync_pod(self, key: str) -> PodRecord | None:
        """Returns the record if its task is still to be submitted."""
        pod = self._cluster.pods.items.get(key)
        if pod and not self._is_tracked(pod):
            pod = None
        record = self.records.get(key)
        if record and (pod is None or pod.metadata.uid != record.pod.metadata.uid):
            if self._holds_resources_after_end(record) and not (pod and pod.spec.node_name):
                return self._sync_task(record, record.node)
            self._remove_record(key, record)
            record = None
        if pod is None:
            return None
        if record is None:
            record = self.records[key] = PodRecord(pod)

        node = self._node_of(pod)
        if not node:
            self.unbound[key] = record
            return self._sync_waiting(record)
        self.unbound.pop(key, None)
        if node not in self._nodes:
            self._withdraw(record, vacate=True)
            self._on_missing_node.setdefault(node, set()).add(key)
            return None
        if node != (record.foreign.node if record.foreign else record.node) and self._binder:
            self._binder.cancel_unsent(node)
        if self._serves(pod) and _id_fits(pod) and not record.has_no_queue:
            return self._sync_task(record, node)
        self._sync_foreign(record, node)
        return None

    def _node_of(self, pod: Pod) -> str:
        """Another scheduler's pod counts on a node from its nomination on, because it will be bound there."""
        return pod.spec.node_name or ("" if self._serves(pod) else nominated_node(pod))

    def _is_tracked(self, pod: Pod) -> bool:
        if pod.is_finished:
            return False
        return bool(self._node_of(pod)) or (
            pod.metadata.deletion_timestamp is None and not pod.spec.scheduling_gates and self._serves(pod)
        )

    def _sync_waiting(self, record: PodRecord) -> PodRecord | None:
        if record.fatal_reason:
            self._jobs.leave(record)
            return None
        try:
            if record.backoff:
                raise PodMustWait(record.backoff)
            if not record.node:
                self._read_workload(record)
            if record.job is None:
                self._admit(record.pod)
            record.wait_reason = None
            return self._sync_task(record, record.node)
        except MalformedAnnotation as error:
            record.reject(MALFORMED, str(error))
        except PodMustWait as error:
            self._withdraw(record, vacate=True)
            record.wait_reason = Explanation(SKIPPED, str(error), str(error))
        return None

    def _read_workload(self, record: PodRecord) -> None:
        if self._jobs.read_workload(record):
            self._withdraw(record)
            self._jobs.leave(record)
        if (workload := record.workload) and workload.error:
            raise PodMustWait(f"it is a member of {workload.title}, which cannot be used: {workload.error}")

    def _admit(self, pod: Pod) -> None:
        if pod.metadata.namespace not in self._cluster.namespaces.items:
            raise PodMustWait("its namespace, which may set a quota, has not been read yet")
        if pod.metadata.annotations:
            if not _id_fits(pod):
                raise MalformedAnnotation(labels.APP_ID, f"it has more than {MAX_APP_ID_LENGTH} characters")
            claimed_user(pod)
            if not self._cluster.settings.disable_gangs:
                declared_roles(pod)
        self._users.require_groups(pod)

    def _sync_task(self, record: PodRecord, node: str | None) -> PodRecord | None:
        task = self._translator.task(record.pod, node)
        if node:
            task = replace(task, node=None)
        if record.foreign:
            self._withdraw(record)
        if record.task is None or record.job is None:
            record.task, record.node = task, node
            return record
        task = self._jobs.with_role(record, task)
        if record.bind and record.pod.spec.node_name and self._binder:
            self._binder.finish(record)
        if task != record.task or node != record.node:
            record.task, record.node = task, node
            if task.leaving:
                self._jobs.withdrawn(record)
            self._apply(Update(at=0, job=record.job.header.id, task=as_reported(record)))
        return None

    def _sync_foreign(self, record: PodRecord, node: str) -> None:
        if not record.foreign:
            self._foreign_preemptions.release(node)
        if record.job:
            self._withdraw(record)
            self._jobs.leave(record)
        event = self._translator.foreign(record.pod, node)
        if event != record.foreign:
            record.foreign = event
            self._apply(event)

    def _withdraw(self, record: PodRecord, vacate: bool = False) -> None:
        """Take the pod out of the engine. It keeps its job."""
        if record.bind and self._binder:
            self._binder.finish(record)
        task, foreign = record.task, record.foreign
        record.task = record.node = record.foreign = None
        record.nominated = ""
        self._jobs.withdrawn(record)
        if foreign:
            self._apply(RemoveForeign(at=0, id=foreign.id))
        if task and task.name and record.job:
            vacate, outcome = vacate and bool(task.role), _outcome_of(record.pod)
            self._apply(End(at=0, job=record.job.header.id, task=task.name, vacate=vacate, outcome=outcome))

    def _holds_resources_after_end(self, record: PodRecord) -> bool:
        is_allocated = record.task and record.job and record.pod.spec.node_name == record.node
        return bool(is_allocated) and any(
            each.holds_resources_after_end(record.pod) for each in self._translator.plugins
        )

    def _remove_record(self, key: str, record: PodRecord) -> None:
        pod = record.pod
        del self.records[key]
        self.unbound.pop(key, None)
        if (keys := self._on_missing_node.get(node := self._node_of(pod))) is not None:
            keys.discard(key)
            if not keys:
                del self._on_missing_node[node]
        self._withdraw(record, vacate=record.evicted or _will_be_replaced(pod))
        self._jobs.leave(record)
        if node in self._nodes:
            self._foreign_preemptions.pod_removed(record)
        for plugin in self._translator.plugins:
            plugin.forget(pod)


def _id_fits(pod: Pod) -> bool:
    return len(pod.metadata.annotations.get(labels.APP_ID, "")) <= MAX_APP_ID_LENGTH


def _outcome_of(pod: Pod) -> Outcome | None:
    """A kubelet marks a deleted pod as failed when it kills its containers."""
    if pod.status.phase == "Succeeded":
        return "completed"
    return "cancelled" if pod.metadata.deletion_timestamp else "failed" if pod.status.phase == "Failed" else None


def _will_be_replaced(pod: Pod) -> bool:
    """It ended through no fault of its own: by a drain, a taint, a lost node, a preemption or a kubelet's refusal."""
    disruption = pod.condition("DisruptionTarget")
    refused = pod.status.phase == "Failed" and pod.status.reason not in ("", "DeadlineExceeded")
    return refused or (disruption is not None and disruption.status == "True")
