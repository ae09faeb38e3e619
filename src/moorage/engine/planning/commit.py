"""Committing a trial. Room that victims have yet to leave is booked for the asker at once, so nobody else takes it."""

from collections import deque
from collections.abc import Iterable

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import begin, step_out, wait_again, withdraw_promise
from moorage.engine.planning.planner import plan_unit
from moorage.engine.state.jobs import HELD, PROMISED, Gang, Task, Unit, by_number
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Trial
from moorage.model.decisions import Nominate

# A victim can hang in its shutdown, so its asker looks this often for room that has opened elsewhere.
LOOK_AGAIN_AFTER = 60.0


def start(partition: Partition, unit: Unit, trial: Trial) -> None:
    """Commit a trial that has taken nothing from anybody."""
    _begin(partition, unit, _book(partition, unit, trial))


def promise(partition: Partition, unit: Unit, trial: Trial, must_wait: bool) -> None:
    """Commit a trial that counts on tasks leaving. With `must_wait`, it is known that one of them is in its way."""
    tasks = partition.promises[unit] = _book(partition, unit, trial)
    for task in tasks:
        task.state = PROMISED
    # With nothing leaving, the plan is one for the present. A promise would only be withdrawn and made again.
    if not must_wait and (not partition.leaving or _can_start(after_departures(partition, tasks), tasks)):
        _begin(partition, unit, partition.promises.pop(unit))
        return
    for task in tasks:
        assert task.node
        partition.decisions.append(Nominate(partition.now, task.job.id, task.name, task.node.id))
    _look_again_later(partition, unit, tasks)


def _look_again_later(partition: Partition, unit: Unit, tasks: list[Task]) -> None:
    partition.timers.add(
        partition.now + LOOK_AGAIN_AFTER,
        lambda: partition.promises.get(unit) is tasks,
        lambda: _look_elsewhere(partition, unit),
    )


def _look_elsewhere(partition: Partition, unit: Unit) -> None:
    """Start the unit in free room if there is any. Otherwise its promise stands, and keeps its age."""
    tasks = partition.promises[unit]
    trial = after_departures(partition, tasks)
    admitted = not any(trial.short(account, unit.shape) for account in unit.job.accounts)
    if admitted and (plan := plan_unit(partition, unit, trial)):
        withdraw_promise(partition, unit)
        for task in tasks:
            step_out(partition, task)
        start(partition, unit, plan)
    else:
        _look_again_later(partition, unit, tasks)


def keep_promises(partition: Partition) -> None:
    """Start, oldest first, those whose room is now really free and is not owed to an older one."""
    present = _without_promises(partition)
    for unit, tasks in list(partition.promises.items()):
        if _can_start(present, tasks):
            _begin(partition, unit, partition.promises.pop(unit))
        elif partition.leaving:
            present.spare(tasks)
        else:
            withdraw_promise(partition, unit)
            present = _without_promises(partition)


def recheck(partition: Partition, node: Node) -> None:
    """The node has changed under us. Room that was only held or promised there is planned again if it is gone."""
    for task in [task for task in reversed(node.tasks) if task.state is HELD or task.state is PROMISED]:
        if task.node is node:
            later = after_departures(partition, (other for other in node.tasks if other in partition.leaving))
            if task.state is PROMISED:
                if not _stands(later, task):
                    withdraw_promise(partition, task.gang or task)
                continue
            # A task may come for its hold before the victims have left, so that needs its room now as well.
            now = after_departures(partition, (other for other in node.tasks if other.state is PROMISED))
            if not (_stands(later, task) and _stands(now, task)):
                wait_again(partition, task)


def after_departures(partition: Partition, tasks: Iterable[Task] | None = None) -> Trial:
    """The state once the tasks that are leaving have left."""
    trial = Trial(partition.fleet)
    trial.evict(partition.leaving if tasks is None else tasks)
    return trial


def _book(partition: Partition, unit: Unit, trial: Trial) -> list[Task]:
    if unit.strand:
        partition.backlog.withdraw(unit)
    tasks = sorted(trial.placements, key=by_number)
    for task in tasks:
        partition.book(task, *trial.placements[task])
    partition.backlog.rerank(unit.job)
    if isinstance(unit, Gang):
        partition.changed_gangs[unit] = None
    return tasks


def _begin(partition: Partition, unit: Unit, tasks: list[Task]) -> None:
    for task in tasks:
        begin(partition, task, partition.now)
    if isinstance(unit, Gang):
        partition.changed_gangs[unit] = None


def _without_promises(partition: Partition) -> Trial:
    return after_departures(partition, (task for tasks in partition.promises.values() for task in tasks))


def _can_start(present: Trial, tasks: list[Task]) -> bool:
    """If so, the tasks are left counted in `present`."""
    counted: list[Task] = []
    turns, barred = deque(tasks), 0
    while barred < len(turns):
        task = turns.popleft()
        assert task.node
        if (gate := present.gate(task.shape)) and gate(task.node):
            turns.append(task)  # A spread or an affinity may admit it after other members.
            barred += 1
            continue
        over_quota = any(present.short(account, task.shape) for account in task.job.quotas)
        present.spare((task,))
        counted.append(task)
        if over_quota or not _stands(present, task):
            break
        if not turns:
            return True
        barred = 0
    present.evict(counted)
    return False


def _stands(trial: Trial, task: Task) -> bool:
    """Whether a task that the trial counts is on a node that it may use, and that has room and devices for it."""
    node = task.node
    assert node
    if node.penalty(task.shape) is None or task.shape.overdrawn(trial.free(node)):
        return False
    return not (node.machine and task.grant and node.machine.overbooked(trial.busy(node), task.grant))
