"""Queues, applications and nodes in YuniKorn's form. Long lists are iterators, made as they are sent."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from moorage.config.names import ROOT, parent_path
from moorage.config.policy import DEFAULT_NODE_WEIGHTS
from moorage.engine.views.jobs import JobReader
from moorage.engine.views.limits import OwnerUse, QueueUse
from moorage.engine.views.nodes import NodeReader
from moorage.engine.views.partitions import PartitionReader
from moorage.engine.views.queues import QueueReader
from moorage.engine.views.tasks import TaskReader
from moorage.model.events import SetForeign
from moorage.model.reasons import TaskState
from moorage.model.text.sentences import describe
from moorage.model.views import TaskView
from moorage.server.api.queries import QueryService
from moorage.server.yunikorn.formats import (
    LOWEST_PRIORITY,
    Fields,
    go_duration,
    nanoseconds,
    percentages,
    present,
    units,
)

_NEVER_STARTED = -62135596800000  # The zero of Go's clock, in milliseconds.
_SHOWN_TAGS = ("foreign", "kubernetes.io/meta/")
_request_units = lru_cache(maxsize=4096)(units)


class Objects:
    """Builds the objects of one response about one partition."""

    def __init__(self, service: QueryService, partition: PartitionReader) -> None:
        self._service, self._partition = service, partition
        self._name = partition.name
        self._cluster = service.driver.cluster_id()

    @cached_property
    def _reserved_for(self) -> dict[str, list[str]]:
        nodes: dict[str, list[str]] = {}
        for node, job in self._partition.reservations.items():
            nodes.setdefault(job, []).append(node)
        return nodes

    def partition(self) -> Fields:
        view, policy = self._partition.view(), self._partition.policy
        states = self._service.count_states(self._partition)
        return {
            "clusterId": self._cluster,
            "name": self._name,
            "capacity": present(
                capacity=units(view.capacity),
                usedCapacity=units(view.used),
                utilization=percentages(view.used, view.capacity),
            ),
            "nodeSortingPolicy": {
                "type": policy.node_order,
                "resourceWeights": policy.node_weights or DEFAULT_NODE_WEIGHTS,
            },
            "preemptionEnabled": policy.preemption,
            "quotaPreemptionEnabled": policy.quota_preemption,
            "totalNodes": view.nodes,
            "applications": {state.capitalize(): count for state, count in states.items()} | {"total": states.total()},
            "totalContainers": view.running_tasks,
            "state": "Active",
            "lastStateTransitionTime": nanoseconds(self._service.started),
        }

    def queue(self, queue: QueueReader, subtree: bool) -> Fields:
        view, properties, template = self._partition.queue_view(queue), queue.policy.properties, queue.policy.template
        children, priority, is_root = queue.children(), queue.priority, queue.path == ROOT
        return {
            "queuename": view.path,
            "status": "Draining" if view.draining else "Active",
            "partition": self._name if is_root else "",
            "isLeaf": view.leaf,
            "isManaged": not view.dynamic,
            "currentPriority": LOWEST_PRIORITY if priority is None else priority,
            "sortingPolicy": properties.job_order if view.leaf else "fair",
            "prioritySorting": properties.by_priority,
            "preemptionEnabled": not properties.preemption_disabled,
            "isPreemptionFence": properties.preemption_fence,
            "preemptionDelay": go_duration(properties.preemption_delay),
            "quotaPreemptionDelay": go_duration(properties.quota_preemption_delay or 0),
            "isPriorityFence": properties.priority_fence,
        } | present(
            parent=not is_root and parent_path(queue.path),
            properties=properties.written,
            template=template
            and present(
                maxApplications=template.max_jobs,
                maxResource=units(template.max),
                guaranteedResource=units(template.guaranteed),
                properties=template.properties,
            ),
            maxResource=units(view.max),
            guaranteedResource=units(view.guaranteed),
            allocatedResource=units(view.used),
            pendingResource=units(view.pending),
            preemptingResource=units(self._partition.terminating(queue)),
            headroom=units(self._partition.headroom(queue)),
            absUsedCapacity=percentages(view.used, view.max),
            maxRunningApps=view.max_jobs,
            runningApps=view.admitted_jobs,
            priorityOffset=properties.priority_offset,
            childNames=[child.path for child in children],
            children=subtree and children and (self.queue(child, subtree) for child in children),
        )

    def application(self, job: JobReader) -> Fields:
        view, tasks, log, priority = self._service.job_lists.report(job), job.tasks(), job.state_log, job.priority
        if view.outcome:
            log[-1] = log[-1][0], view.state
        return {
            "applicationID": view.id,
            "partition": self._name,
            "queueName": view.queue or "",
            "applicationState": view.state.capitalize(),
            "user": view.user,
            "groups": view.groups,
            "submissionTime": nanoseconds(view.submitted),
            "startTime": _NEVER_STARTED if view.started is None else round(view.started * 1000),
            "stateLog": [
                {"time": nanoseconds(at), "applicationState": state.capitalize()} for at, state in log if state != "new"
            ],
            "maxRequestPriority": LOWEST_PRIORITY if priority is None else priority,
            "resourceHistory": {},
        } | present(
            finishedTime=not job.is_live and nanoseconds(log[-1][0]),
            rejectedMessage=view.state == "rejected" and view.message,
            usedResource=units(view.used),
            pendingResource=units(view.pending),
            maxUsedResource=units(self._service.observer.event_builder.peak(job.id)),
            hasReserved=job.id in self._reserved_for,
            reservations=self._reserved_for.get(job.id),
            placeholderData=[
                present(
                    taskGroupName=role.role,
                    count=role.members,
                    minResource=units(role.resources),
                    replaced=role.members - role.remaining,
                )
                for role in job.placeholders()
            ],
            requests=view.waiting and self._requests(tasks),
            allocations=view.waiting < len(tasks) and self._allocations(tasks),
        )

    def _requests(self, tasks: list[TaskReader]) -> Iterator[Fields]:
        """The log holds only what is quick to find for every task of a long list. `/api/v1` has the explanation."""
        for task in tasks:
            if task.state in ("gated", "waiting", "promised"):
                cause = self._partition.limit_cause(task)
                message = describe(cause) if cause else "It waits for free capacity on a node."
                log = [{"message": message, "lastOccurrence": nanoseconds(self._service.engine.now), "count": 1}]
                yield self._task(task, task.view()) | present(
                    requiredNodeId=task.spec.required_node,
                    schedulingAttempted=True,
                    allocationLog=task.state is TaskState.WAITING and log,
                    triggeredPreemption=task.state is TaskState.NOMINATED,
                )

    def _allocations(self, tasks: Iterable[TaskReader]) -> Iterator[Fields]:
        for task in tasks:
            if (view := task.view()).node and view.state is not TaskState.NOMINATED:
                fields = self._task(task, view)
                fields["nodeId"] = view.node
                fields["allocationTime"] = nanoseconds(view.asked if view.started is None else view.started)
                if (delay := fields["allocationTime"] - fields["requestTime"]) > 0:
                    fields["allocationDelay"] = delay
                if view.state is TaskState.TERMINATING:
                    fields["preempted"] = True
                yield fields

    def _task(self, task: TaskReader, view: TaskView) -> Fields:
        spec = task.spec
        fields: Fields = {
            "allocationKey": view.name,
            "applicationId": view.job,
            "resource": _request_units(view.resources),
            "priority": str(spec.priority),
            "requestTime": nanoseconds(view.asked),
        }
        tags = self._service.driver.task_tags(view.job, view.name)
        if tags or spec.originator or spec.role or spec.hold:
            fields |= present(
                allocationTags=tags, originator=spec.originator, taskGroupName=spec.role, placeholder=spec.hold
            )
        return fields

    def node(self, node: NodeReader) -> Fields:
        used, holder = node.used, self._partition.reservations.get(node.id)
        return {
            "nodeID": node.id,
            "attributes": {**node.labels, "si/node-partition": f"[{self._cluster}]{self._name}"},
            "schedulable": node.schedulable,
            "isReserved": holder is not None,
        } | present(
            hostName=node.labels.get("kubernetes.io/hostname"),
            capacity=units(node.capacity),
            allocated=units(used),
            occupied=units(node.used_by_others),
            available=units(node.free),
            utilized=percentages(used, node.capacity),
            reservations=holder and [holder],
            allocations=list(self._allocations(node.tasks())),
            foreignAllocations=list(map(_foreign, node.foreign())),
        )


def owner_usage(use: OwnerUse) -> Fields:
    tree = use.tree()
    if use.is_group:
        return present(groupName=use.name, applications=tree.running_jobs, queues=_queue_usage(tree))
    return present(userName=use.name, groups=use.groups, queues=_queue_usage(tree))


def _queue_usage(use: QueueUse) -> Fields:
    return present(
        queuePath=use.path,
        resourceUsage=units(use.used),
        runningApplications=use.running_jobs,
        maxResources=units(use.max),
        maxApplications=use.max_jobs,
        children=list(map(_queue_usage, use.children)),
    )


def _foreign(report: SetForeign) -> Fields:
    tags = {"foreign": "default"} | {name: text for name, text in report.tags.items() if name.startswith(_SHOWN_TAGS)}
    return {
        "allocationKey": report.id,
        "allocationTags": tags,
        "allocationTime": nanoseconds(report.at),
        "resource": units(report.resources),
        "priority": "0",
        "nodeId": report.node,
        "preemptable": tags["foreign"] == "default",
    }
