"""The life of a gang: waiting in the pending queue as one unit, losing members, and timing out."""

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import end, evict, notify
from moorage.engine.pending.pending_queue import batches
from moorage.engine.state.gang_states import GangState, gang_state
from moorage.engine.state.jobs import NOMINATED, PLACEHOLDER, RUNNING, WAITING, Gang, Task
from moorage.engine.state.timers import DegradedTimeout, GangTimeout, PlaceholderTimeout
from moorage.model.decisions import Drop
from moorage.model.events import GangSpec, TaskGroup


def form_gang(partition: Partition, tasks: list[Task], rules: GangSpec) -> Gang:
    first = tasks[0]
    members, rest = tasks[: rules.min], tasks[rules.min or len(tasks) :]
    # Capacity is held only so that the gang can be whole, so a placeholder is never an elastic task.
    members += [task for task in rest if task.spec.hold]
    elastic_tasks = [task for task in rest if not task.spec.hold]
    gang = Gang(first.job, rules, first.number, first.spec, first.shape, min(task.since for task in members))
    gang.members, gang.elastic_tasks = dict.fromkeys(members), dict.fromkeys(elastic_tasks)
    for task in members:
        task.gang = gang
    for task in elastic_tasks:
        task.elastic_gang = gang
    first.job.gangs[gang] = partition.changed_gangs[gang] = None
    return gang


def regroup_changed(partition: Partition) -> None:
    while partition.changed_gangs:
        gangs, partition.changed_gangs = partition.changed_gangs, {}
        for gang in gangs:
            _regroup(partition, gang)


def _regroup(partition: Partition, gang: Gang) -> None:
    """Update the gang's state, queue entry and timers from the states of its members."""
    if gang.job_entries:
        partition.pending.withdraw(gang)
    partition.degraded_gangs.pop(gang, None)
    states = {member.state for member in gang.members}
    placed = RUNNING in states or PLACEHOLDER in states
    partition.victims.forget(gang)

    gang.state = gang_state(states)
    if gang.state is GangState.PENDING or gang.state is GangState.DEGRADED:
        _describe_waiting(partition, gang)
        if gang.state is GangState.DEGRADED:
            partition.degraded_gangs[gang] = None
        else:
            partition.pending.enqueue((gang,))
    else:
        partition.drop_reservation(gang)

    if not placed or not states & {WAITING, NOMINATED}:
        gang.broken_since, gang.lost_member = None, False
    elif gang.broken_since is None:
        gang.broken_since = partition.now
        partition.timers.add(partition.now + gang.rules.timeout, DegradedTimeout(gang, partition.now))

    if PLACEHOLDER not in states:
        gang.placeholders_since = None
    elif gang.placeholders_since is None:
        gang.placeholders_since = partition.now
        partition.timers.add(partition.now + gang.rules.timeout, PlaceholderTimeout(gang, partition.now))

    waiting_elastic = [task for task in gang.elastic_tasks if task.state is WAITING]
    if gang.state is GangState.RUNNING:
        for batch in batches(task for task in waiting_elastic if not task.job_entries):
            partition.pending.enqueue(batch)
    else:
        for task in waiting_elastic:
            if task.job_entries:
                partition.pending.withdraw(task)
    if not gang.members and not gang.elastic_tasks:
        gang.job.gangs.pop(gang, None)


def _describe_waiting(partition: Partition, gang: Gang) -> None:
    waiting = gang.waiting()
    specs = {id(task.spec): task.spec for task in waiting}.values()
    limits = [spec.time_limit for spec in specs if spec.time_limit is not None]
    gang.shape = partition.shapes.of_gang((task.shape for task in waiting), gang.rules)
    gang.spec = TaskGroup(
        gang.shape.resources,
        priority=max(spec.priority for spec in specs),
        time_limit=max(limits) if len(limits) == len(specs) else None,
        may_preempt=all(spec.may_preempt for spec in specs),
        critical=all(spec.critical for spec in specs),
    )


def degraded_in_order(partition: Partition) -> list[Gang]:
    """The gang that has been broken longest goes first."""
    return sorted(partition.degraded_gangs, key=lambda gang: (gang.broken_since, gang.job.serial, gang.number))


def placed_tasks(gang: Gang) -> list[Task]:
    """The tasks that are evicted with the gang."""
    return [task for task in (*gang.members, *gang.elastic_tasks) if task.state is RUNNING or task.state is PLACEHOLDER]


def give_up_degraded(partition: Partition, gang: Gang) -> None:
    if gang.lost_member and gang.rules.evict_if_broken:
        notify(partition, gang.job, "Its gang did not become whole again in time, so all of it waits again.")
        evict(partition, placed_tasks(gang), "broken-gang")
    else:
        notify(partition, gang.job, "No room was found again for its gang in time, so the rest of it starts singly.")
        _split_off(partition, gang, gang.waiting())


def expire_placeholders(partition: Partition, gang: Gang) -> None:
    gang.placeholders_since = None
    if not gang.lost_member:
        unused = [member for member in gang.members if member.state is PLACEHOLDER]
        notify(partition, gang.job, f"{len(unused)} declared members never came, so their room is no longer held.")
        for placeholder in unused:
            end(partition, placeholder)


def start_gang_timeout(partition: Partition, gang: Gang) -> None:
    """Start the timeout of a gang with a `style`, which has come to the front of its queue and fits only in part."""
    partition.timers.add(partition.now + gang.rules.timeout, GangTimeout(gang, gang.since))


def time_out(partition: Partition, gang: Gang) -> None:
    job = gang.job
    if gang.rules.style == "soft":
        notify(partition, job, "Its gang did not fit whole in time, so its tasks now start singly.")
        _split_off(partition, gang, list(gang.members))
        return
    notify(partition, job, "Its gang did not fit whole in time.")
    job.failed = True
    for task in [task for task in job.tasks.values() if task.started is None or task.state is WAITING]:
        if not task.spec.hold:
            partition.decisions.append(Drop(partition.now, job.id, task.name, "gang-timeout"))
        end(partition, task)


def _split_off(partition: Partition, gang: Gang, members: list[Task]) -> None:
    """Turn waiting members into ordinary tasks. Those that are only declared are dropped."""
    if gang.job_entries:
        partition.pending.withdraw(gang)
    for task in members:
        if task.spec.hold:
            end(partition, task)
        else:
            del gang.members[task]
            task.gang = None
            partition.pending.enqueue((task,))
    partition.changed_gangs[gang] = None
