"""Changes to a submitted job: its hold, throttle, time limit, priority and queue."""

from heapq import heappush

from msgspec.structs import replace

from moorage.config.placement import Refused, place
from moorage.engine.gangs.lifecycle import regroup_changed
from moorage.engine.gates.review import gate_of, gate_waiting_tasks
from moorage.engine.handlers import reports
from moorage.engine.handlers.queue_limits import policy_at, time_limit_in
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import leave_queue, notify
from moorage.engine.state.gates import Gate
from moorage.engine.state.jobs import NOMINATED, RUNNING, Job, Task
from moorage.model.decisions import Accept
from moorage.model.events import Submit, TaskGroup, UpdateJob


def update_job(partition: Partition, job: Job, event: UpdateJob) -> None:
    """Apply the whole update, or change nothing and give a notice."""
    try:
        path = job.queue.path if event.queue is None else _new_queue(partition, job, event.queue)
        specs = _new_specs(partition, job, event, path)
    except Refused as refusal:
        return notify(partition, job, f"It was not changed: {refusal}.")
    # Behind the gate a task is in no index, so anything about it may change.
    gate = gate_of(partition, job)
    gate_waiting_tasks(partition, job)
    gate.max_running = event.max_running or gate.max_running
    if event.held is not None:
        _set_held(job, gate, event.held, event.tasks)
    if path != job.queue.path:
        regroup_changed(partition)
        _move(partition, job, path)
    if specs:
        gate.time_limit = 0
    for task in list(job.tasks.values()) if specs else ():
        spec = specs[id(task.spec)]
        reports.update(partition, task, spec)
        if task.state is RUNNING and task.started is not None and spec.time_limit is not None:
            partition.set_deadline(task, task.started + spec.time_limit)
    return None


def _new_queue(partition: Partition, job: Job, name: str) -> str:
    asked = Submit(job.id, queue=name, user=job.user, tags=job.tags, at=partition.now)
    path = place(partition.policy.rules, partition.tree.by_path, asked, job.groups)
    if path != job.queue.path and any(task.node and task.state is not NOMINATED for task in job.tasks.values()):
        raise Refused("it has running tasks, so it cannot change its queue")
    return path


def _new_specs(partition: Partition, job: Job, event: UpdateJob, path: str) -> dict[int, TaskGroup]:
    """The new specs by the `id` of the present ones, so that equal tasks stay equal. Empty if nothing changes."""
    if event.time_limit is None and event.priority is None and path == job.queue.path:
        return {}
    specs = {id(task.spec): task.spec for task in job.tasks.values()}
    for key, spec in specs.items():
        limit = spec.time_limit if event.time_limit is None else event.time_limit
        if not event.as_requested and (event.time_limit is not None or path != job.queue.path):
            limit = time_limit_in(policy_at(partition, path), limit)
        priority = spec.priority if event.priority is None else event.priority
        specs[key] = replace(spec, time_limit=limit, priority=priority, node=None, devices=(), cpus=(), leaving=False)
    return specs


def _set_held(job: Job, gate: Gate[Task], held: bool, names: tuple[str, ...]) -> None:
    if not names:
        gate.held = held
    for task in filter(None, map(job.tasks.get, names)):
        if held:
            gate.held_tasks[task] = None
        elif task in gate.held_tasks:
            del gate.held_tasks[task]
            heappush(gate.numbers, task.number)


def _move(partition: Partition, job: Job, path: str) -> None:
    if job.counts_as_running:
        partition.set_counts_as_running(job, False)
    partition.usage_changed.pop(job, None)
    leave_queue(partition, job)
    job.queue, job.search_text = partition.tree.leaf(path), None
    job.queue.jobs[job.id] = job
    partition.tree.open_quotas(job)
    partition.decisions.append(Accept(partition.now, job.id, path))
