"""Preemptors that wait for their victims. The room is allocated to them at once, so that nobody else takes it."""

from collections import deque
from collections.abc import Iterable
from functools import cache
from math import inf

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import dequeue, withdraw_nomination
from moorage.engine.planning.commit import after_terminations, allocate_unit, begin_unit, start, still_fits, without
from moorage.engine.planning.planner import plan_unit
from moorage.engine.state.jobs import NOMINATED, Gang, Task, Unit, by_number
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.timers import NominationRetry
from moorage.model.decisions import Nominate

# A victim can hang in its shutdown, so its preemptor checks this often whether waiting is still worthwhile.
RETRY_SECONDS = 60.0


def nominate(partition: Partition, unit: Unit, placements: dict[Task, Fit], must_wait: bool) -> None:
    """Commit a plan that counts on terminating tasks. With `must_wait`, one of them is known to be in its way."""
    tasks = partition.nominations[unit] = allocate_unit(partition, unit, placements)
    for task in tasks:
        task.move_to(NOMINATED)
    # If the room is free already, the unit starts without a nomination.
    if not must_wait and (not partition.terminating or _can_start(without(partition, tasks), tasks)):
        begin_unit(partition, unit, partition.nominations.pop(unit))
        return
    for task in sorted(tasks, key=by_number):
        assert task.node
        partition.decisions.append(Nominate(partition.now, task.job.id, task.name, task.node.id))
    if not _is_local(partition, tasks):
        partition.nonlocal_nominations[unit] = None
    _set_retry_timer(partition, unit, tasks)


def _set_retry_timer(partition: Partition, unit: Unit, tasks: list[Task]) -> None:
    partition.timers.add(partition.now + RETRY_SECONDS, NominationRetry(unit, tasks, partition.nominations))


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
    _set_retry_timer(partition, unit, tasks)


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
    node_set = partition.node_set
    change_seq, *before = partition.nominations_checked
    if before == [node_set.version, node_set.releases] and partition.terminating:
        return
    partition.nominations_checked = node_set.change_seq, node_set.version, node_set.releases
    units = _worth_checking(partition, node_set.changed_since(change_seq))
    if partition.terminating and all(_waits_for_room(unit, partition.nominations[unit]) for unit in units):
        units = []
    present = _without_nominations(partition, units)
    for unit in units:
        tasks = partition.nominations[unit]
        if _can_start(present, tasks):
            begin_unit(partition, unit, partition.nominations.pop(unit))
            partition.victims.changed.update({task.node: None for task in tasks if task.node})
            partition.usage_changed[unit.job] = None  # Its queue has more possible victims.
        elif partition.terminating:
            present.unevict(tasks)
        else:
            withdraw_nomination(partition, unit)
            present = _without_nominations(partition, units)
    has_room = cache(partition.choice.best)
    for unit, tasks in list(partition.nominations.items()):
        if isinstance(unit, Gang):
            blocked = {task.shape for task in tasks if _lacks_room(task)}
            may_move = all(map(has_room, blocked)) and any(map(has_room, unit.shape.members))
        else:
            may_move = has_room(unit.shape) is not None
        if may_move and _start_elsewhere(partition, unit):
            has_room.cache_clear()


def _lacks_room(task: Task) -> bool:
    return task.node is not None and task.shape.overdrawn(task.node.free) != 0


def _waits_for_room(unit: Unit, tasks: list[Task]) -> bool:
    """A quick test: one of its nodes is still overfull, and not because of another nomination."""
    return any(task.node and _nominated_on([task.node]).keys() == {unit} for task in filter(_lacks_room, tasks))


def _worth_checking(partition: Partition, changed: Iterable[Node]) -> list[Unit]:
    """The nominations that changes on these nodes can have let start, and those beside them, oldest first."""
    nominations = partition.nominations
    nonlocal_ones = {unit: None for unit in partition.nonlocal_nominations if unit in nominations}
    partition.nonlocal_nominations = nonlocal_ones
    if partition.terminating and not nonlocal_ones:
        affected = _nominated_on(changed)
        nonlocal_ones.update({unit: None for unit in affected if not _is_local(partition, nominations[unit])})
        if not nonlocal_ones and len(affected) < len(nominations):
            beside = _nominated_on({task.node for unit in affected for task in nominations[unit] if task.node})
            return sorted(beside, key=beside.__getitem__)
    return list(nominations)


def _nominated_on(nodes: Iterable[Node]) -> dict[Unit, int]:
    """Each with the serial of one of its allocations."""
    return {task.gang or task: n for node in nodes for task, n in node.tasks.items() if task.state is NOMINATED}


def _is_local(partition: Partition, tasks: list[Task]) -> bool:
    filter_for = partition.node_set.inter_task.filter_for
    return not any(quota.exceeded(quota.used) for quota in tasks[0].job.limiting_quotas) and not any(
        filter_for(shape.constraints) for shape in {task.shape for task in tasks}
    )


def stop_counting_on(partition: Partition, task: Task) -> None:
    """A terminating task is overdue. The preemptors that wait for it give up at their next retry."""
    assert task.node
    partition.overdue[task] = None
    partition.set_deadline(task, inf)  # No reservation may count on its ending now.
    partition.node_set.note_change(task.node)


def _without_nominations(partition: Partition, units: list[Unit]) -> Plan:
    return without(partition, (task for unit in units for task in partition.nominations.get(unit, ())))


def _can_start(present: Plan, tasks: list[Task]) -> bool:
    """Whether the tasks fit beside what `present` counts. If so, they are left counted in it."""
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
        if over_quota or not still_fits(present, task):
            break
        if not turns:
            return True
        barred = 0
    present.evict(counted)
    return False
