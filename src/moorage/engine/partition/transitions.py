"""The changes of state of tasks and jobs, and the decisions that report them.

    waiting -> running -> done          waiting -> held -> done
    waiting -> promised -> running      running -> leaving -> waiting

A job is new, accepted with its first task, running with its first start, completing while it has no task, and after
`LINGER` seconds of that completed. Until then, tasks added to it keep its place in line.
"""

from collections.abc import Iterable, Sequence

from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import DONE, HELD, LEAVING, PROMISED, RUNNING, WAITING, Job, PastJob, Task, Unit
from moorage.model.decisions import EvictionCause, Finished, Hold, Nominate, Notice, Place, Preempt
from moorage.model.reasons import JobState

LINGER = 30.0
PAST_JOBS_KEPT = 10_000
STATES_KEPT = 16
EVICTIONS_KEPT = 10


def begin(partition: Partition, task: Task, started: float) -> None:
    """A booked task starts, or if it is only declared, its room is now held."""
    job, node, spec = task.job, task.node, task.spec
    assert node is not None
    if task.reservation is not None:
        task.reservation = None
    if spec.hold:
        task.state = HELD
        partition.decisions.append(Hold(partition.now, job.id, task.name, node.id))
    else:
        task.state, task.started = RUNNING, started
        if spec.time_limit is not None:
            partition.set_deadline(task, started + spec.time_limit)
        if (grant := task.grant) is None:
            partition.decisions.append(Place(partition.now, job.id, task.name, node.id))
        else:
            place = Place(partition.now, job.id, task.name, node.id, grant.devices, grant.cpus, grant.numa)
            partition.decisions.append(place)
    if job.state != "running":
        set_state(partition, job, "running")


def line_up(partition: Partition, tasks: Sequence[Task]) -> None:
    """Give waiting tasks, which differ only in their numbers, their way to a node."""
    first = tasks[0]
    if gang := first.gang or first.follows:
        partition.changed_gangs[gang] = None
    elif first.spec.role:
        partition.heirs.update(dict.fromkeys(tasks))
    else:
        partition.backlog.enqueue(tasks)


def step_out(partition: Partition, task: Task) -> None:
    """The inverse of `line_up`, for a task that is waiting or promised."""
    if task.state is PROMISED:
        withdraw_promise(partition, task.gang or task)
    if task.strand:
        partition.backlog.withdraw(task)
    elif task.gang:
        partition.changed_gangs[task.gang] = None
    else:
        partition.heirs.pop(task, None)


def wait_again(partition: Partition, task: Task, since: float | None = None) -> None:
    """Take a task off its node. Its wait begins anew at `since`, or else goes on."""
    partition.release(task)
    if task.state is HELD:
        partition.decisions.append(Hold(partition.now, task.job.id, task.name, None))
    elif task.gang and task.state is RUNNING:
        task.gang.lost_member = True
    task.state = WAITING
    if since is not None:
        task.since = since
        if task.gang:
            task.gang.since = since
    line_up(partition, (task,))


def withdraw_promise(partition: Partition, unit: Unit) -> None:
    for task in partition.promises.pop(unit):
        partition.decisions.append(Nominate(partition.now, task.job.id, task.name, None))
        wait_again(partition, task)
    if unit.job.state == "accepted" and not unit.job.used:
        partition.set_slot(unit.job, False)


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
        if task.gang in partition.promises:
            withdraw_promise(partition, task.gang)
        if task.state is HELD:
            wait_again(partition, task, partition.now)
            continue
        decision = Preempt(partition.now, job.id, task.name, node.id, cause, for_job, queue, short)
        job.evictions = (*job.evictions[1 - EVICTIONS_KEPT :], decision)
        partition.decisions.append(decision)
        mark_leaving(partition, task)
    partition.stirred = True


def mark_leaving(partition: Partition, task: Task) -> None:
    task.state = LEAVING
    partition.leaving[task] = None
    partition.set_deadline(task, partition.now)
    # Its room counts as freed from now on, which may give its own queue a claim.
    partition.relieved[task.job] = None
    if task.gang:
        partition.changed_gangs[task.gang] = None


def end(partition: Partition, task: Task) -> None:
    """The task is gone for good, whatever state it was in."""
    job, state, gang = task.job, task.state, task.gang
    if state is RUNNING or state is LEAVING:
        partition.decisions.append(Finished(partition.now, job.id, task.name, partition.release(task).id))
        if state is RUNNING and job.queue.remembers and task.started is not None:
            job.queue.order.finished(task, partition.now - task.started)
    elif state is HELD:
        partition.release(task)
        partition.decisions.append(Hold(partition.now, job.id, task.name, None))
    else:
        step_out(partition, task)
    task.state = DONE
    if task.reservation is not None:
        task.reservation = None
    del job.tasks[task.name]
    if task.spec.hold:
        holds = job.holds[task.spec.role]
        del holds[task]
        if not holds:
            del job.holds[task.spec.role]
    if gang:
        del gang.members[task]
        # One more member of a whole gang has finished: the common case, and nothing about the gang changes.
        if state is not RUNNING or gang.broken_since is not None or not gang.members:
            partition.changed_gangs[gang] = None
    elif task.follows:
        del task.follows.extras[task]
        if not task.follows.extras:
            partition.changed_gangs[task.follows] = None
    if not job.tasks:
        go_idle(partition, job)


def notify(partition: Partition, job: Job, message: str) -> None:
    job.message = message
    partition.decisions.append(Notice(partition.now, job.id, message))


def set_state(partition: Partition, job: Job, state: JobState) -> None:
    job.state = state
    job.log.append((partition.now, state))
    if len(job.log) > STATES_KEPT:
        del job.log[STATES_KEPT // 2]


def go_idle(partition: Partition, job: Job) -> None:
    if job.has_slot:
        partition.set_slot(job, False)
    if job.state != "completing":
        set_state(partition, job, "completing")
        partition.completing[job] = partition.now


def retire_idle_jobs(partition: Partition) -> None:
    completing = partition.completing
    while completing:
        job = next(iter(completing))
        if completing[job] + LINGER > partition.now:
            return
        retire(partition, job, completing[job] + LINGER)


def retire(partition: Partition, job: Job, at: float) -> None:
    """Forget a job that has no task, but for a note of it. Its id may then start a new one."""
    queue = job.queue
    partition.completing.pop(job, None)
    del partition.jobs[job.id], queue.residents[job.id]
    if len(job.accounts) > len(queue.lineage):
        partition.tree.close_accounts(job)
    if not queue.residents:
        for gone in partition.tree.prune(queue):
            partition.backlog.forget(gone)
    log: list[tuple[float, JobState]] = [*job.log, (at, "failed" if job.failed else "completed")]
    remember(
        partition,
        PastJob(
            job.id, queue.path, job.user, job.groups, job.submitted, log, job.next_number, job.evictions, job.message
        ),
    )


def remember(partition: Partition, job: PastJob) -> None:
    partition.past.pop(job.id, None)
    partition.past[job.id] = job
    if len(partition.past) > PAST_JOBS_KEPT:
        partition.past.popitem(last=False)
