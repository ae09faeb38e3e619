"""Queues, applications and nodes in YuniKorn's form. Long lists are iterators, made as they are sent."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from moorage.config.policy import DEFAULT_NODE_WEIGHTS
from moorage.engine.explain.causes import job_limit_cause, quota_cause
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.heaps import PendingClass
from moorage.engine.state.jobs import NOMINATED, TERMINATING, Job, PastJob, Task, Unit
from moorage.engine.state.node import Foreign, Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.views.jobs import UNSTARTED, all_jobs
from moorage.engine.views.nodes import reservers, used_by_others, used_by_tasks
from moorage.engine.views.queues import Waiting, allocated_tasks, leaving_by_queue
from moorage.model.text.sentences import describe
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

    def __init__(self, service: QueryService, partition: Partition) -> None:
        self._desk, self._partition = service, partition
        self._name = partition.policy.name
        self._cluster = service.driver.cluster_id()
        self._unpack = lru_cache(maxsize=1024)(partition.lanes.unpack)
        self._logs: dict[PendingClass, list[Fields]] = {}

    @cached_property
    def _waiting(self) -> Waiting:
        return Waiting(self._partition)

    @cached_property
    def _leaving(self) -> Counter[Queue]:
        return leaving_by_queue(self._partition)

    @cached_property
    def _reserved(self) -> dict[Node, str]:
        return reservers(self._partition)

    @cached_property
    def _reserved_for(self) -> dict[str, list[str]]:
        nodes: dict[str, list[str]] = {}
        for node, job in self._reserved.items():
            nodes.setdefault(job, []).append(node.id)
        return nodes

    def partition(self) -> Fields:
        partition, policy = self._partition, self._partition.policy
        used = self._unpack(partition.tree.root.used)
        states = self._desk.count_states(all_jobs(partition))
        return {
            "clusterId": self._cluster,
            "name": self._name,
            "capacity": present(
                capacity=units(partition.capacity),
                usedCapacity=units(used),
                utilization=percentages(used, partition.capacity),
            ),
            "nodeSortingPolicy": {
                "type": policy.node_order,
                "resourceWeights": policy.node_weights or DEFAULT_NODE_WEIGHTS,
            },
            "preemptionEnabled": policy.preemption,
            "quotaPreemptionEnabled": policy.quota_preemption,
            "totalNodes": len(partition.node_set.by_name()),
            "applications": {state.capitalize(): count for state, count in states.items()} | {"total": states.total()},
            "totalContainers": allocated_tasks(partition),
            "state": "Active",
            "lastStateTransitionTime": nanoseconds(self._desk.started),
        }

    def queue(self, queue: Queue, subtree: bool) -> Fields:
        view, properties, template = self._waiting.view(queue), queue.policy.properties, queue.policy.template
        children = list(queue.children.values())
        return {
            "queuename": view.path,
            "status": "Draining" if view.draining else "Active",
            "partition": "" if queue.parent else self._name,
            "isLeaf": view.leaf,
            "isManaged": not view.dynamic,
            "currentPriority": self._priority(queue),
            "sortingPolicy": properties.job_order if view.leaf else "fair",
            "prioritySorting": properties.by_priority,
            "preemptionEnabled": not properties.preemption_disabled,
            "isPreemptionFence": properties.preemption_fence,
            "preemptionDelay": go_duration(properties.preemption_delay),
            "quotaPreemptionDelay": go_duration(properties.quota_preemption_delay or 0),
            "isPriorityFence": properties.priority_fence,
        } | present(
            parent=queue.parent and queue.parent.path,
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
            preemptingResource=units(self._unpack(self._leaving[queue])),
            headroom=units(self._headroom(queue)),
            absUsedCapacity=percentages(view.used, view.max),
            maxRunningApps=view.max_jobs,
            runningApps=view.running_jobs,
            priorityOffset=properties.priority_offset,
            childNames=[child.path for child in children],
            children=subtree and children and (self.queue(child, subtree) for child in children),
        )

    def _priority(self, queue: Queue) -> int:
        if queue.parent is None:
            return max(map(self._priority, queue.children.values()), default=LOWEST_PRIORITY)
        branch = self._partition.pending.branches.get(queue)
        return LOWEST_PRIORITY if branch is None or branch.priority is None else branch.priority

    def _headroom(self, queue: Queue) -> dict[str, int]:
        headroom: dict[str, int] = {}
        for level in queue.path_to_root:
            used = self._unpack(level.used)
            for name, bound in (level.max if level.parent else self._partition.capacity).items():
                headroom[name] = min(bound - used.get(name, 0), headroom.get(name, bound))
        return headroom

    def application(self, job: Job | PastJob) -> Fields:
        view = self._desk.report(self._partition, job)
        tasks = list(job.tasks.values()) if isinstance(job, Job) else []
        log = [*job.log[:-1], (job.log[-1][0], view.state)] if view.outcome else job.log
        priority = job.priority if isinstance(job, Job) else None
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
            finishedTime=isinstance(job, PastJob) and nanoseconds(job.log[-1][0]),
            rejectedMessage=view.state == "rejected" and view.message,
            usedResource=units(view.used),
            pendingResource=units(view.pending),
            maxUsedResource=units(self._unpack(self._desk.observer.event_builder.peak(job.id))),
            hasReserved=job.id in self._reserved_for,
            reservations=self._reserved_for.get(job.id),
            placeholderData=isinstance(job, Job) and _placeholders(job),
            requests=view.waiting and self._requests(tasks),
            allocations=view.waiting < len(tasks) and self._allocations(tasks),
        )

    def _requests(self, tasks: list[Task]) -> Iterator[Fields]:
        for task in tasks:
            if task.state in UNSTARTED:
                yield self._task(task) | present(
                    requiredNodeId=task.spec.required_node,
                    schedulingAttempted=True,
                    allocationLog=self._allocation_log(task.gang or task),
                    triggeredPreemption=task.state is NOMINATED,
                )

    def _allocation_log(self, unit: Unit) -> list[Fields]:
        """Only what is quick to find for every task of a long list. `/api/v1` has the whole explanation."""
        partition = self._partition
        if unit.job_entries is None:
            return []
        if (line := unit.job_entries.pending_class) not in self._logs:
            cause = quota_cause(partition, unit, Plan(partition.node_set)) or job_limit_cause(unit, Counter())
            message = describe(cause) if cause else "It waits for free capacity on a node."
            self._logs[line] = [{"message": message, "lastOccurrence": nanoseconds(partition.now), "count": 1}]
        return self._logs[line]

    def _allocations(self, tasks: Iterable[Task]) -> Iterator[Fields]:
        for task in tasks:
            if task.node and task.state is not NOMINATED:
                fields = self._task(task)
                fields["nodeId"] = task.node.id
                fields["allocationTime"] = nanoseconds(task.since if task.started is None else task.started)
                if (delay := fields["allocationTime"] - fields["requestTime"]) > 0:
                    fields["allocationDelay"] = delay
                if task.state is TERMINATING:
                    fields["preempted"] = True
                yield fields

    def _task(self, task: Task) -> Fields:
        spec = task.spec
        fields: Fields = {
            "allocationKey": task.name,
            "applicationId": task.job.id,
            "resource": _request_units(task.shape.resources),
            "priority": str(spec.priority),
            "requestTime": nanoseconds(task.since),
        }
        tags = self._desk.driver.task_tags(task.job.id, task.name)
        if tags or spec.originator or spec.role or spec.hold:
            fields |= present(
                allocationTags=tags, originator=spec.originator, taskGroupName=spec.role, placeholder=spec.hold
            )
        return fields

    def node(self, node: Node) -> Fields:
        used, holder = self._unpack(used_by_tasks(node)), self._reserved.get(node)
        return {
            "nodeID": node.id,
            "attributes": node.labels | {"si/node-partition": f"[{self._cluster}]{self._name}"},
            "schedulable": node.schedulable,
            "isReserved": holder is not None,
        } | present(
            hostName=node.labels.get("kubernetes.io/hostname"),
            capacity=units(node.capacity),
            allocated=units(used),
            occupied=units(self._unpack(used_by_others(node))),
            available=units(self._unpack(node.free)),
            utilized=percentages(used, node.capacity),
            reservations=holder and [holder],
            allocations=list(self._allocations(node.tasks)),
            foreignAllocations=[_foreign(use) for use in node.foreign.values()],
        )


def _placeholders(job: Job) -> list[Fields]:
    """One entry for each role that still has placeholders. The role's other tasks have replaced theirs."""
    if not job.placeholders:
        return []
    members = Counter(task.spec.role for task in job.tasks.values())
    return [
        present(
            taskGroupName=role,
            count=members[role],
            minResource=units(next(iter(holds)).shape.resources),
            replaced=members[role] - len(holds),
        )
        for role, holds in job.placeholders.items()
    ]


def _foreign(use: Foreign) -> Fields:
    report = use.report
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
