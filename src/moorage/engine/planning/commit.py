"""Committing a plan. What victims still hold is allocated to the preemptor at once, so that nobody else takes it."""

from collections import deque
from collections.abc import Iterable

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import begin, dequeue, return_to_waiting, withdraw_nomination
from moorage.engine.planning.planner import plan_unit
from moorage.engine.state.jobs import NOMINATED, PLACEHOLDER, Gang, Task, Unit, by_number
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.state.timers import NominationRetry
from moorage.model.decisions import Nominate

# A victim can hang in its shutdown, so its preemptor checks this often whether waiting is still worthwhile.
LOOK_AGAIN_AFTER = 60.0


def start(partition: Partition, unit: Unit, plan: Plan) -> None:
    """Commit a plan that has taken nothing from anybody."""
    _begin(partition, unit, _allocate(partition, unit, plan.placements))


def nominate(partition: Partition, unit: Unit, placements: dict[Task, Fit], must_wait: bool) -> None:
    """Commit a plan that counts on tasks leaving. With `must_wait`, it is known that one of them is in its way."""
    tasks = partition.nominations[unit] = _allocate(partition, unit, placements)
    for task in tasks:
        task.move_to(NOMINATED)
    # With nothing leaving, the plan is one for the present. A nomination would only be withdrawn and made again.
    if not must_wait and (not partition.terminating or _can_start(without(partition, tasks), tasks)):
        _begin(partition, unit, partition.nominations.pop(unit))
        return
    for task in tasks:
        assert task.node
        partition.decisions.append(Nominate(partition.now, task.job.id, task.name, task.node.id))
    _look_again_later(partition, unit, tasks)


def _look_again_later(partition: Partition, unit: Unit, tasks: list[Task]) -> None:
    partition.timers.add(partition.now + LOOK_AGAIN_AFTER, NominationRetry(unit, tasks, partition.nominations))


def retry_nomination(partition: Partition, unit: Unit) -> None:
    """Start the unit in free room, or let it choose other victims if it waits for one that is overdue."""
    if _start_elsewhere(partition, unit):
        return
    tasks = partition.nominations[unit]
    if partition.overdue:
        later = after_terminations(partition)
        later.evict(tasks)
        if not _can_start(later, tasks):
            withdraw_nomination(partition, unit)
            return
    _look_again_later(partition, unit, tasks)


def _start_elsewhere(partition: Partition, unit: Unit) -> bool:
    tasks = partition.nominations[unit]
    plan = without(partition, tasks)
    if any(plan.short(quota, unit.shape) for quota in unit.job.quotas):
        return False
    if placed := plan_unit(partition, unit, plan):
        withdraw_nomination(partition, unit)
        for task in tasks:
            dequeue(partition, task)
        start(partition, unit, placed)
    return placed is not None


def start_nominated(partition: Partition) -> None:
    """Start, oldest first, those whose room is now really free and is not owed to an older one.

    The others then get the first chance at room that has come free elsewhere.
    """
    present = _without_nominations(partition)
    for unit, tasks in list(partition.nominations.items()):
        if _can_start(present, tasks):
            _begin(partition, unit, partition.nominations.pop(unit))
            partition.victims.changed.update({task.node: None for task in tasks if task.node})
        elif partition.terminating:
            present.unevict(tasks)
        else:
            withdraw_nomination(partition, unit)
            present = _without_nominations(partition)
    has_room: dict[Shape, bool] = {}
    for unit in list(partition.nominations):
        shape = unit.shape
        if shape not in has_room:
            has_room[shape] = any(map(partition.choice.best, shape.members or (shape,)))
        if has_room[shape] and _start_elsewhere(partition, unit):
            has_room.clear()


def stop_counting_on(partition: Partition, task: Task) -> None:
    """A terminating task is overdue. The preemptors that wait for it give up when they next look again."""
    assert task.node
    partition.overdue[task] = None
    partition.node_set.note_change(task.node)


def recheck(partition: Partition, node: Node) -> None:
    """The node has changed under us. Capacity that was only held or nominated there is planned again if it is gone."""
    for task in [task for task in reversed(node.tasks) if task.state is PLACEHOLDER or task.state is NOMINATED]:
        if task.node is node:
            later = without(partition, (other for other in node.tasks if other in partition.terminating))
            if task.state is NOMINATED:
                if not _stands(later, task):
                    withdraw_nomination(partition, task.gang or task)
                continue
            # A task may come for its placeholder before the victims have left, so that needs its capacity now as well.
            now = without(partition, (other for other in node.tasks if other.state is NOMINATED))
            if not (_stands(later, task) and _stands(now, task)):
                return_to_waiting(partition, task)


def after_terminations(partition: Partition) -> Plan:
    """The state once the terminating tasks have left, except those that are overdue."""
    leaving, overdue = partition.terminating, partition.overdue
    return without(partition, [task for task in leaving if task not in overdue] if overdue else leaving)


def without(partition: Partition, tasks: Iterable[Task]) -> Plan:
    plan = Plan(partition.node_set)
    plan.evict(tasks)
    return plan


def _allocate(partition: Partition, unit: Unit, placements: dict[Task, Fit]) -> list[Task]:
    if unit.job_entries:
        partition.pending.withdraw(unit)
    tasks = sorted(placements, key=by_number)
    for task in tasks:
        partition.allocate(task, *placements[task])
    partition.pending.rerank(unit.job)
    if isinstance(unit, Gang):
        partition.changed_gangs[unit] = None
    return tasks


def _begin(partition: Partition, unit: Unit, tasks: list[Task]) -> None:
    for task in tasks:
        begin(partition, task, partition.now)
    if isinstance(unit, Gang):
        partition.changed_gangs[unit] = None


def _without_nominations(partition: Partition) -> Plan:
    return without(partition, (task for tasks in partition.nominations.values() for task in tasks))


def _can_start(present: Plan, tasks: list[Task]) -> bool:
    """If so, the tasks are left counted in `present`."""
    counted: list[Task] = []
    turns, barred = deque(tasks), 0
    while barred < len(turns):
        task = turns.popleft()
        assert task.node
        if (excludes := present.filter_for(task.shape)) and excludes(task.node):
            turns.append(task)  # A spread or an affinity may admit it after other members.
            barred += 1
            continue
        over_quota = any(present.short(quota, task.shape) for quota in task.job.limiting_quotas)
        present.unevict((task,))
        counted.append(task)
        if over_quota or not _stands(present, task):
            break
        if not turns:
            return True
        barred = 0
    present.evict(counted)
    return False


def _stands(plan: Plan, task: Task) -> bool:
    """Whether a task that the plan counts is on a node that it may use, and that has capacity and devices for it."""
    node = task.node
    assert node
    if node.penalty(task.shape) is None or task.shape.overdrawn(plan.free(node)):
        return False
    return not (node.machine and task.grant and node.machine.overbooked(plan.device_usage(node), task.grant))
