"""What the world reports about nodes and tasks. No capacity or quota can refuse it."""

from itertools import islice

from moorage.engine.gangs.placeholders import (
    leave_placeholder,
    replace_placeholder,
    time_orphaned_placeholders,
    update_waiting_placeholders,
)
from moorage.engine.gates.drains import resume, update_drained_from
from moorage.engine.partition.new_tasks import shape_of
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import (
    COMPLETING_SECONDS,
    begin,
    dequeue,
    end,
    enqueue,
    mark_completing,
    mark_terminating,
    resize_run,
    return_to_waiting,
    withdraw_nomination,
)
from moorage.engine.planning.commit import recheck
from moorage.engine.state.jobs import NOMINATED, PLACEHOLDER, RUNNING, TERMINATING, WAITING, Job, Task
from moorage.engine.state.runs import amend_run
from moorage.model.decisions import Lost, Notice, RejectNode
from moorage.model.errors import MoorageError
from moorage.model.events import Resume, SetForeign, SetNode, TaskGroup


def force(partition: Partition, task: Task, node_id: str) -> None:
    """Record that a task which is not in the pending queue runs on a node, whatever that exceeds."""
    spec = task.spec
    _allocate_as_reported(partition, task, node_id, spec.devices, spec.cpus)
    begin(partition, task, partition.now if spec.since is None else min(spec.since, partition.now))
    if spec.leaving and not spec.hold:
        mark_terminating(partition, task)
    _recheck_node_of(partition, task)


def _allocate_as_reported(
    partition: Partition, task: Task, node_id: str, devices: tuple[str, ...], cpus: tuple[int, ...]
) -> None:
    node = partition.node_set.node(node_id)
    partition.allocate(task, node, node.force(task.shape.request, devices, cpus))
    partition.usage_changed[task.job] = None
    if partition.policy.quota_preemption:
        partition.maybe_over_quota.update(dict.fromkeys(task.job.queue.path_to_root))
    if task.gang:
        partition.changed_gangs[task.gang] = None


def _recheck_node_of(partition: Partition, task: Task) -> None:
    node = task.node
    if node and (node.machine or task.shape.overdrawn(node.free)):
        recheck(partition, node)


def set_node(partition: Partition, event: SetNode) -> None:
    try:
        node = partition.node_set.set_node(event, partition.now)
    except MoorageError as error:
        partition.decisions.append(RejectNode(partition.now, event.id, f"node {event.id}: {error}"))
    else:
        if node.tasks:
            recheck(partition, node)
        if partition.drains:
            update_drained_from(partition)


def remove_node(partition: Partition, node_id: str) -> None:
    node_set = partition.node_set
    node = node_set.nodes[node_id]
    if partition.drains:
        resume(partition, Resume(node_id, at=partition.now))
    for task in list(node.tasks):
        if task.state is NOMINATED:
            withdraw_nomination(partition, task.gang or task)
        elif task.state is not WAITING:
            if task.state is not PLACEHOLDER:
                partition.decisions.append(Lost(partition.now, task.job.id, task.name, node_id))
                amend_run(task, cause="lost")
            return_to_waiting(partition, task, partition.now)
    for foreign_id in list(node.foreign):
        node_set.remove_foreign(foreign_id, partition.now)
    partition.victims.changed.pop(node, None)
    if node.registered:
        node_set.remove_node(node)
    if partition.drains:
        update_drained_from(partition)


def set_foreign(partition: Partition, event: SetForeign) -> None:
    if not partition.lanes.has_room_for(event.resources):
        partition.decisions.append(RejectNode(partition.now, event.node, f"{event.id} uses too many resource types"))
        return
    partition.node_set.remove_foreign(event.id, partition.now)
    recheck(partition, partition.node_set.add_foreign(event))


def finish(partition: Partition, job: Job, count: int | None) -> None:
    running = (task for task in job.tasks.values() if task.state is RUNNING or task.state is TERMINATING)
    for task in list(islice(running, count)):
        end_task(partition, task, vacate=False)


def end_task(partition: Partition, task: Task, vacate: bool) -> None:
    gang = task.gang
    vacated = gang if vacate and not task.spec.hold else None
    if vacated:
        leave_placeholder(partition, task)
    end(partition, task)
    if task.job.placeholders:
        time_orphaned_placeholders(partition, task.job, vacated.rules.timeout if vacated else COMPLETING_SECONDS)


def cancel(partition: Partition, job: Job) -> None:
    job.succeeded = False
    for task in list(job.tasks.values()):
        end(partition, task, "cancelled")
    mark_completing(partition, job)


def requeue(partition: Partition, task: Task, avoid_node: bool) -> None:
    node = task.node
    if task.state is TERMINATING:
        return_to_waiting(partition, task, partition.now)
    elif task.state is RUNNING and node:
        partition.decisions.append(Lost(partition.now, task.job.id, task.name, node.id))
        refused = node.refused
        return_to_waiting(partition, task)
        if avoid_node:
            node.refused = (*refused, task.shape)
            node.invalidate()


def update(partition: Partition, task: Task, spec: TaskGroup) -> None:
    if task.spec.hold or spec.hold:
        return
    try:
        shape = shape_of(partition, spec)
    except MoorageError as error:
        partition.decisions.append(Notice(partition.now, task.job.id, str(error)))
        return
    state, deadline, grant = task.state, task.deadline, task.grant
    was_on = task.node.id if task.node and state is not NOMINATED else None
    if was_on:
        amend_run(task)
        partition.release(task, None if spec.node in (None, was_on) else "lost")
    else:
        dequeue(partition, task)
    if shape.alternatives:
        partition.with_alternatives[task] = None
        shape = task.shape if task.shape in shape.alternatives else shape
    task.spec, task.shape = spec, shape

    if was_on and spec.node in (None, was_on):
        devices, cpus = (grant.devices, grant.cpus) if grant else ((), ())
        _allocate_as_reported(partition, task, was_on, spec.devices or devices, spec.cpus or cpus)
        resize_run(partition, task)
        partition.set_deadline(task, deadline)
        if spec.leaving or state is TERMINATING:
            mark_terminating(partition, task)
        _recheck_node_of(partition, task)
    elif spec.node:
        if was_on:
            partition.decisions.append(Lost(partition.now, task.job.id, task.name, was_on))
        replace_placeholder(partition, task)
        force(partition, task, spec.node)
    else:
        enqueue(partition, (task,))
        if spec.claims and spec.role:
            update_waiting_placeholders(partition, task)
