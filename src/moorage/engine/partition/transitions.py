"""The changes of state of tasks and jobs, and the decisions that report them.

`TASK_TRANSITIONS` in `state/jobs.py` lists those that a task may make.

A job is new, accepted with its first task, running with its first start, completing while it has no task, and after
`COMPLETING_SECONDS` seconds of that completed. Until then, tasks added to it keep its place in the pending queue.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import (
    DONE,
    GATED,
    NOMINATED,
    PLACEHOLDER,
    RUNNING,
    TERMINATING,
    WAITING,
    Job,
    PastJob,
    Task,
    Unit,
)
from moorage.engine.state.runs import amend_run, current_run
from moorage.engine.state.timers import GateReview, Overdue
from moorage.engine.vectors import ALL
from moorage.model.decisions import EvictionCause, Finished, Hold, Nominate, Notice, Place, Preempt
from moorage.model.reasons import JobState
from moorage.model.runs import EndCause

COMPLETING_SECONDS = 30.0
PAST_JOBS_KEPT = 10_000
STATES_KEPT = 16
EVICTIONS_KEPT = 10
OVERDUE_AFTER_GRACE = 600.0


def begin(partition: Partition, task: Task, started: float) -> None:
    """An allocated task starts, or if it is only declared, becomes a placeholder."""
    job, node, spec = task.job, task.node, task.spec
    assert node is not None
    if task in partition.reservations:
        partition.drop_reservation(task)
    if spec.hold:
        task.move_to(PLACEHOLDER)
        partition.decisions.append(Hold(partition.now, job.id, task.name, node.id))
    else:
        task.move_to(RUNNING)
        task.started = started
        if spec.time_limit is not None:
            partition.set_deadline(task, started + spec.time_limit)
        if (grant := task.grant) is None:
            partition.decisions.append(Place(partition.now, job.id, task.name, node.id))
        else:
            claim = task.shape.request.claim
            place = Place(partition.now, job.id, task.name, node.id, grant.devices, grant.cpus, grant.numa, claim)
            partition.decisions.append(place)
        partition.runs.started_tasks.append(task)
    if job.state != "running":
        set_state(partition, job, "running")


def resize_run(partition: Partition, task: Task) -> None:
    """A task has been allocated again on its node. If its size has changed, that ends its run and starts another."""
    if (run := task.run) and run.resources != task.shape.resources:
        partition.runs.ended.append(current_run(task, partition.now, "resized"))
        task.run = replace(run, resources=task.shape.resources, spec=task.spec, start=partition.now, continued=True)
        partition.runs.started_tasks.append(task)


def enqueue(partition: Partition, tasks: Sequence[Task]) -> None:
    """Put waiting tasks, which differ only in their numbers, behind their job's gate or up for scheduling."""
    job = tasks[0].job
    if job.gate is None:
        return enqueue_eligible(partition, tasks)
    for task in tasks:
        task.move_to(GATED)
        job.gate.add(task, task.number, task.spec.time_limit)
        if task.gang:
            partition.changed_gangs[task.gang] = None
    return review_gate_at(partition, job, partition.now)


def review_gate_at(partition: Partition, job: Job, at: float) -> None:
    if job.gate and at < job.gate.review_at:
        job.gate.review_at = at
        partition.timers.add(at, GateReview(job, at))


def remove_gate(partition: Partition, job: Job) -> None:
    job.gate = None
    partition.gates.pop(job, None)


def enqueue_eligible(partition: Partition, tasks: Sequence[Task]) -> None:
    first = tasks[0]
    if gang := first.gang or first.elastic_gang:
        partition.changed_gangs[gang] = None
    elif first.spec.role:
        partition.replacements.update(dict.fromkeys(tasks))
    else:
        partition.pending.enqueue(tasks)


def dequeue(partition: Partition, task: Task) -> None:
    """The inverse of `enqueue`, for a task that is gated, waiting or nominated."""
    if task.state is NOMINATED:
        withdraw_nomination(partition, task.gang or task)
    if task.state is GATED and task.job.gate:
        del task.job.gate.tasks[task.number]
        task.move_to(WAITING)
    if task.job_entries:
        partition.pending.withdraw(task)
    elif task.gang:
        partition.changed_gangs[task.gang] = None
    else:
        partition.replacements.pop(task, None)


def return_to_waiting(partition: Partition, task: Task, since: float | None = None) -> None:
    """Take a task off its node. Its wait begins anew at `since`, or else goes on."""
    partition.release(task, "preempted" if task.state is TERMINATING else "requeued")
    if task.state is PLACEHOLDER:
        partition.decisions.append(Hold(partition.now, task.job.id, task.name, None))
    elif task.gang and task.state is RUNNING:
        task.gang.lost_member = True
    task.move_to(WAITING)
    if since is not None:
        task.since = since
        if task.gang:
            task.gang.since = since
    enqueue(partition, (task,))


def withdraw_nomination(partition: Partition, unit: Unit) -> None:
    for task in partition.nominations.pop(unit):
        partition.decisions.append(Nominate(partition.now, task.job.id, task.name, None))
        return_to_waiting(partition, task)
    if unit.job.state == "accepted" and not unit.job.used:
        partition.set_counts_as_running(unit.job, False)


def evict(
    partition: Partition,
    tasks: Iterable[Task],
    cause: EvictionCause,
    for_job: str | None = None,
    queue: str | None = None,
    short: tuple[str, ...] = (),
) -> None:
    for task in tasks:
        job, node = task.job, task.node
        assert node
        if task.gang in partition.nominations:
            withdraw_nomination(partition, task.gang)
        if task.state is PLACEHOLDER:
            return_to_waiting(partition, task, partition.now)
            continue
        decision = Preempt(partition.now, job.id, task.name, node.id, cause, for_job, queue, short)
        job.evictions = (*job.evictions[1 - EVICTIONS_KEPT :], decision)
        partition.decisions.append(decision)
        amend_run(task, eviction=decision)
        mark_terminating(partition, task)
    partition.dirty = True


def mark_terminating(partition: Partition, task: Task) -> None:
    assert task.node
    if task.state is not TERMINATING:
        due = partition.now + task.spec.grace_period + OVERDUE_AFTER_GRACE
        partition.timers.add(due, Overdue(task, task.attempt))
    task.move_to(TERMINATING)
    partition.terminating[task] = partition.victims.changed[task.node] = None
    partition.victims.note_priority(task.job.queue, task.spec.priority)
    partition.set_deadline(task, partition.now)
    # Its capacity counts as freed from now on, which may give its own queue a claim.
    partition.usage_changed[task.job] = None
    partition.changed_types |= task.shape.types or ALL
    if task.spec.constraints:
        partition.node_set.inter_task.changes.note(task.spec.constraints, task.node, has_come=False)
    if task.gang:
        partition.changed_gangs[task.gang] = None


def end(partition: Partition, task: Task, cause: EndCause = "ended") -> None:
    """The task is gone for good, whatever state it was in."""
    job, state, gang = task.job, task.state, task.gang
    if state is RUNNING or state is TERMINATING:
        partition.decisions.append(Finished(partition.now, job.id, task.name, partition.release(task, cause).id))
        if state is RUNNING and job.queue.tracks_usage and task.started is not None:
            job.queue.order.finished(job.user, partition.now - task.started)
    elif state is PLACEHOLDER:
        partition.release(task, cause)
        partition.decisions.append(Hold(partition.now, job.id, task.name, None))
    else:
        dequeue(partition, task)
        job.succeeded = job.succeeded and task.spec.hold
    task.move_to(DONE)
    if job.gate is not None:
        job.gate.held_tasks.pop(task, None)
        review_gate_at(partition, job, partition.now)
    if task in partition.reservations:
        partition.drop_reservation(task)
    del job.tasks[task.name]
    if task.spec.hold:
        holds = job.placeholders[task.spec.role]
        del holds[task]
        if not holds:
            del job.placeholders[task.spec.role]
    if gang:
        del gang.members[task]
        # One more member of a whole gang has finished: the common case, and nothing about the gang changes.
        if state is not RUNNING or gang.broken_since is not None or not gang.members:
            partition.changed_gangs[gang] = None
    elif task.elastic_gang:
        del task.elastic_gang.elastic_tasks[task]
        if not task.elastic_gang.elastic_tasks:
            partition.changed_gangs[task.elastic_gang] = None
    if not job.tasks:
        mark_completing(partition, job)


def notify(partition: Partition, job: Job, message: str) -> None:
    job.message = message
    partition.decisions.append(Notice(partition.now, job.id, message))


def set_state(partition: Partition, job: Job, state: JobState) -> None:
    job.state = state
    job.log.append((partition.now, state))
    if len(job.log) > STATES_KEPT:
        del job.log[STATES_KEPT // 2]


def mark_completing(partition: Partition, job: Job) -> None:
    if job.counts_as_running:
        partition.set_counts_as_running(job, False)
    if job.state != "completing":
        set_state(partition, job, "completing")
        partition.completing[job] = partition.now
    if job.gate is not None:
        remove_gate(partition, job)
    for follower in partition.dependents.pop(job.id, ()) if partition.dependents else ():
        if follower.gate:
            follower.gate.unchecked.append(job.id)
            review_gate_at(partition, follower, partition.now)


def retire_idle_jobs(partition: Partition) -> None:
    due = []
    for job, since in partition.completing.items():
        if since + COMPLETING_SECONDS > partition.now:
            break
        due.append((job, since + COMPLETING_SECONDS))
    for job, at in due:
        retire(partition, job, at)


def retire(partition: Partition, job: Job, at: float) -> None:
    """Replace a job that has no task by a `PastJob`. Its id may then start a new job."""
    queue = job.queue
    partition.completing.pop(job, None)
    del partition.jobs[job.id]
    leave_queue(partition, job)
    log: list[tuple[float, JobState]] = [*job.log, (at, "failed" if job.failed else "completed")]
    remember(
        partition,
        PastJob(
            job.id,
            queue.path,
            job.user,
            job.groups,
            job.submitted,
            log,
            job.next_number,
            job.evictions,
            job.message,
            job.succeeded,
        ),
    )


def leave_queue(partition: Partition, job: Job) -> None:
    queue = job.queue
    del queue.jobs[job.id]
    if len(job.quotas) > len(queue.path_to_root):
        partition.tree.close_quotas(job)
    if not queue.jobs:
        for gone in partition.tree.prune(queue):
            partition.pending.forget(gone)


def remember(partition: Partition, job: PastJob) -> None:
    partition.past.pop(job.id, None)
    partition.past[job.id] = job
    if len(partition.past) > PAST_JOBS_KEPT:
        partition.past.popitem(last=False)
