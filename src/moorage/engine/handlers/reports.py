"""What the world reports about nodes and tasks. No capacity or quota can refuse it."""

from itertools import islice

from moorage.engine.gangs.placeholders import leave_hold, remodel_holds, take_place_of_hold, watch_orphans
from moorage.engine.partition.new_tasks import shape_of
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import (
    LINGER,
    begin,
    end,
    go_idle,
    line_up,
    mark_leaving,
    step_out,
    wait_again,
    withdraw_promise,
)
from moorage.engine.planning.commit import recheck
from moorage.engine.state.jobs import HELD, LEAVING, PROMISED, RUNNING, WAITING, Job, Task, protection_of
from moorage.model.decisions import Lost, Notice, RejectNode
from moorage.model.errors import MoorageError
from moorage.model.events import SetForeign, SetNode, TaskGroup


def force(partition: Partition, task: Task, node_id: str) -> None:
    """Book a task that is not in line as running on a node."""
    spec = task.spec
    _book_as_reported(partition, task, node_id, spec.devices, spec.cpus)
    begin(partition, task, partition.now if spec.since is None else min(spec.since, partition.now))
    if spec.leaving and not spec.hold:
        mark_leaving(partition, task)
    _make_way(partition, task)


def _book_as_reported(
    partition: Partition, task: Task, node_id: str, devices: tuple[str, ...], cpus: tuple[int, ...]
) -> None:
    node = partition.fleet.node(node_id)
    partition.book(task, node, node.force(task.shape.request, devices, cpus))
    partition.relieved[task.job] = None
    if partition.policy.quota_preemption:
        partition.maybe_over_quota.update(dict.fromkeys(task.job.queue.lineage))
    if task.gang:
        partition.changed_gangs[task.gang] = None


def _make_way(partition: Partition, task: Task) -> None:
    node = task.node
    if node and (node.machine or task.shape.overdrawn(node.free)):
        recheck(partition, node)


def set_node(partition: Partition, event: SetNode) -> None:
    try:
        node = partition.fleet.set_node(event, partition.now)
    except MoorageError as error:
        partition.decisions.append(RejectNode(partition.now, event.id, f"node {event.id}: {error}"))
    else:
        if node.tasks:
            recheck(partition, node)


def remove_node(partition: Partition, node_id: str) -> None:
    fleet = partition.fleet
    node = fleet.nodes[node_id]
    for task in list(node.tasks):
        if task.state is PROMISED:
            withdraw_promise(partition, task.gang or task)
        elif task.state is not WAITING:
            if task.state is not HELD:
                partition.decisions.append(Lost(partition.now, task.job.id, task.name, node_id))
            wait_again(partition, task, partition.now)
    for foreign_id in list(node.foreign):
        fleet.remove_foreign(foreign_id, partition.now)
    if node.known:
        fleet.remove_node(node)


def set_foreign(partition: Partition, event: SetForeign) -> None:
    if not partition.lanes.has_room_for(event.resources):
        partition.decisions.append(RejectNode(partition.now, event.node, f"{event.id} uses too many resource types"))
        return
    partition.fleet.remove_foreign(event.id, partition.now)
    recheck(partition, partition.fleet.add_foreign(event))


def finish(partition: Partition, job: Job, count: int | None) -> None:
    running = (task for task in job.tasks.values() if task.state is RUNNING or task.state is LEAVING)
    for task in list(islice(running, count)):
        end_task(partition, task, vacate=False)


def end_task(partition: Partition, task: Task, vacate: bool) -> None:
    gang = task.gang
    vacated = gang if vacate and not task.spec.hold else None
    if vacated:
        leave_hold(partition, task)
    end(partition, task)
    if task.job.holds:
        watch_orphans(partition, task.job, vacated.rules.timeout if vacated else LINGER)


def cancel(partition: Partition, job: Job) -> None:
    for task in list(job.tasks.values()):
        end(partition, task)
    go_idle(partition, job)


def requeue(partition: Partition, task: Task, avoid_node: bool) -> None:
    node = task.node
    if task.state is LEAVING:
        wait_again(partition, task, partition.now)
    elif task.state is RUNNING and node:
        partition.decisions.append(Lost(partition.now, task.job.id, task.name, node.id))
        refused = node.refused
        wait_again(partition, task)
        if avoid_node:
            node.refused = (*refused, task.shape)
            node.memo.clear()


def update(partition: Partition, task: Task, spec: TaskGroup) -> None:
    if task.spec.hold or spec.hold:
        return
    try:
        shape = shape_of(partition, spec)
    except MoorageError as error:
        partition.decisions.append(Notice(partition.now, task.job.id, str(error)))
        return
    state, deadline, grant = task.state, task.deadline, task.grant
    was_on = task.node.id if task.node and state is not PROMISED else None
    if was_on:
        partition.release(task)
    else:
        step_out(partition, task)
    if shape.alternatives:
        partition.undecided[task] = None
        shape = task.shape if task.shape in shape.alternatives else shape
    task.spec, task.shape = spec, shape
    task.tier = task.job.queue.tier(protection_of(spec), spec.priority, shape)

    if was_on and spec.node in (None, was_on):
        devices, cpus = (grant.devices, grant.cpus) if grant else ((), ())
        _book_as_reported(partition, task, was_on, spec.devices or devices, spec.cpus or cpus)
        partition.set_deadline(task, deadline)
        if spec.leaving or state is LEAVING:
            mark_leaving(partition, task)
        _make_way(partition, task)
    elif spec.node:
        if was_on:
            partition.decisions.append(Lost(partition.now, task.job.id, task.name, was_on))
        take_place_of_hold(partition, task)
        force(partition, task, spec.node)
    else:
        line_up(partition, (task,))
        if spec.claims and spec.role:
            remodel_holds(partition, task)
