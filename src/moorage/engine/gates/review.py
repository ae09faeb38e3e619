"""Decides which of a job's tasks are eligible.

Every task of a job with a gate passes through that gate on its way to the pending queue, and a review lets it out. A
review is a timer, so the scheduling loop knows nothing of gates, and a job without one pays nothing.
"""

from itertools import groupby
from math import inf

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import (
    dequeue,
    end,
    enqueue,
    enqueue_eligible,
    notify,
    remove_gate,
    review_gate_at,
)
from moorage.engine.state.gates import Gate
from moorage.engine.state.jobs import NOMINATED, WAITING, Job, Task
from moorage.model.decisions import Drop
from moorage.model.events import Dependency, Submit


def gate_of(partition: Partition, job: Job) -> Gate[Task]:
    """The job's gate, which is made if it has none. It is reviewed before anything more starts."""
    if job.gate is None:
        job.gate = partition.gates[job] = Gate()
        gate_waiting_tasks(partition, job)
    review_gate_at(partition, job, partition.now)
    return job.gate


def add_rules(partition: Partition, job: Job, event: Submit) -> None:
    """They apply to all of the job's tasks that have not started."""
    gate = gate_of(partition, job)
    gate.held = gate.held or event.held
    gate.max_running = event.max_running or gate.max_running
    for dependency in event.after:
        gate.after.setdefault(dependency.job, []).append(dependency)
        gate.unchecked.append(dependency.job)


def gate_waiting_tasks(partition: Partition, job: Job) -> None:
    for task in job.tasks.values():
        if task.state is WAITING or task.state is NOMINATED:
            dequeue(partition, task)
            enqueue(partition, (task,))


def review(partition: Partition, job: Job) -> None:
    gate = job.gate
    assert gate
    gate.review_at = inf
    if failed := _failed_dependency(partition, job, gate):
        return _drop(partition, job, failed)
    closes_at = partition.drained_from - gate.time_limit
    is_blocked = bool(gate.held or gate.after)
    was_open, gate.is_open = gate.is_open, not (is_blocked or partition.now >= closes_at)
    if is_blocked:
        gate.eligible_since = inf
    elif gate.eligible_since == inf or (was_open and gate.max_running):
        gate.eligible_since = partition.now
    if gate.is_open:
        _let_out(partition, job, gate, partition.now if was_open else gate.eligible_since)
        review_gate_at(partition, job, closes_at)
    elif was_open:
        gate_waiting_tasks(partition, job)
    gate.arrivals.clear()
    if gate.is_open and not (gate.tasks or gate.held_tasks or gate.max_running or closes_at < inf):
        remove_gate(partition, job)
    return None


def _let_out(partition: Partition, job: Job, gate: Gate[Task], since: float) -> None:
    """The throttle counts the tasks that are past the gate, since each of those may start."""
    limit = gate.max_running if gate.max_running and not job.gangs else inf
    eligible: list[Task] = []
    while len(job.tasks) - len(gate.tasks) < limit and (task := gate.pop_first()):
        task.move_to(WAITING)
        if task not in gate.arrivals:
            # A wait leaves out what the job's own rules cost, but a drain is the cluster's doing and counts.
            task.since = max(task.since, since)
            if task.gang:
                task.gang.since = max(task.gang.since, since)
        eligible.append(task)
    for _, batch in groupby(eligible, lambda task: (id(task.spec), id(task.shape), task.since, task.gang)):
        enqueue_eligible(partition, list(batch))


def _failed_dependency(partition: Partition, job: Job, gate: Gate[Task]) -> Dependency | None:
    """Removes the dependencies that are met. One on a job that the partition does not know never will be."""
    while gate.unchecked:
        name = gate.unchecked.pop()
        earlier = partition.jobs.get(name) or partition.past.get(name)
        if isinstance(earlier, Job) and earlier.state != "completing" and earlier is not job:
            partition.dependents.setdefault(name, {})[job] = None
            continue
        for dependency in gate.after.pop(name, ()):
            if earlier is None or earlier is job or not dependency.is_met(earlier.succeeded):
                return dependency
    return None


def _drop(partition: Partition, job: Job, failed: Dependency) -> None:
    outcome = {"success": "a success", "failure": "a failure", "any": "the end"}[failed.on]
    notify(partition, job, f"It was to follow {outcome} of job {failed.job}, which will not come.")
    for task in [task for task in job.tasks.values() if task.node is None or task.state is NOMINATED]:
        partition.decisions.append(Drop(partition.now, job.id, task.name, "dependency"))
        end(partition, task)
    remove_gate(partition, job)
