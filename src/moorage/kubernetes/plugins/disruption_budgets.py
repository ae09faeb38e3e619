"""Makes pods whose PodDisruptionBudget allows no more disruptions the last choice as victims."""

import asyncio
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from moorage.kubernetes.api.objects import Object, Part, Pod
from moorage.kubernetes.api.selectors import LabelSelector
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import Plugin
from moorage.model.constraints import Selector, selects
from moorage.model.events import TaskGroup

# A budget's status changes with each pod that becomes ready, and each review reads all pods.
REVIEW_DELAY_SECONDS = 0.25


class _Spec(Part):
    selector: LabelSelector | None = None


class _Status(Part):
    disruptions_allowed: int = 0


class Budget(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


class _BudgetState(msgspec.Struct):
    selector: Selector
    evictable: set[str] = set()
    """The uids of the budget's newest pods, as many as it allows to be disrupted."""


class DisruptionBudgets(Plugin):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._budgets = cluster.watch("/apis/policy/v1/poddisruptionbudgets", Budget)
        self._budgets.handlers.append(self._changed)
        self._states: dict[str, list[_BudgetState]] = {}
        """By namespace."""
        self._due: set[str] = set()
        self._has_reviewed = False

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        if not self._has_reviewed:
            self._has_reviewed = True
            self._review()
        states = self._states.get(pod.metadata.namespace)
        return replace(task, preemptible=False) if states and _is_protected(pod, states) else task

    def _changed(self, old: Budget | None, new: Budget | None) -> None:
        budget = new or old
        assert budget
        if self._has_reviewed and not self._due:
            asyncio.get_running_loop().call_later(REVIEW_DELAY_SECONDS, self._review)
        self._due.add(budget.metadata.namespace)

    def _review(self) -> None:
        pods: dict[str, list[Pod]] = {namespace: [] for namespace in self._due}
        self._due = set()
        for pod in self.cluster.pods.items.values():
            if pod.metadata.namespace in pods and not pod.is_finished:
                pods[pod.metadata.namespace].append(pod)
        before = {namespace: self._states.pop(namespace, []) for namespace in pods}
        for budget in self._budgets.items.values():
            if (namespace := budget.metadata.namespace) in pods and budget.spec.selector is not None:
                state = _state_of(budget.spec.selector.selector(), budget.status.disruptions_allowed, pods[namespace])
                self._states.setdefault(namespace, []).append(state)
        for namespace, members in pods.items():
            for pod in members:
                if _is_protected(pod, before[namespace]) != _is_protected(pod, self._states.get(namespace, ())):
                    self.cluster.retranslate_pod(pod.key)


def _state_of(selector: Selector, allowed: int, pods: list[Pod]) -> _BudgetState:
    running = [pod.metadata for pod in pods if pod.spec.node_name and not pod.metadata.deletion_timestamp]
    covered = [metadata for metadata in running if selects(selector, metadata.labels)]
    covered.sort(key=lambda metadata: (metadata.creation_timestamp, metadata.name), reverse=True)
    return _BudgetState(selector, {metadata.uid for metadata in covered[:allowed]})


def _is_protected(pod: Pod, states: Iterable[_BudgetState]) -> bool:
    metadata = pod.metadata
    return any(metadata.uid not in state.evictable and selects(state.selector, metadata.labels) for state in states)
