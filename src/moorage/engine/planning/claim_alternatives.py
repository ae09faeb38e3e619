"""Tasks that would take any of several claims. Each has a shape, and a task waits as the first that could start.

Alternatives differ in what they are charged, so to quotas, gangs, preemption and reservations a task is one at a time.
"""

from collections.abc import Sequence

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import line_up, step_out
from moorage.engine.placement.first_fit import emptied, pack
from moorage.engine.planning.planner import is_possible
from moorage.engine.state.jobs import WAITING, Gang, Task
from moorage.engine.state.plan import Trial
from moorage.engine.state.quota import Account, first_refusing
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand


def choose_alternatives(partition: Partition) -> bool:
    """Says whether any task has changed its shape. The waiting members of a gang that are alike change together."""
    partition.undecided = {task: None for task in partition.undecided if task.shape.alternatives and _lives(task)}
    alike: dict[tuple[Shape, tuple[Account, ...], Gang | None], list[Task]] = {}
    for task in partition.undecided:
        if task.state is WAITING and task not in partition.heirs:
            alike.setdefault((task.shape.alternatives[0], task.job.accounts, task.gang), []).append(task)
    changed = False
    for (_, accounts, gang), tasks in alike.items():
        shape = _best(partition, tasks[0].shape, accounts, len(tasks) if gang else 1)
        for task in tasks:
            if task.shape is not shape:
                was_in_line = task.strand is not None
                step_out(partition, task)
                reshape(task, shape)
                # With a role, lining up would have it look for a hold again, in a round that may never come.
                if was_in_line:
                    partition.backlog.enqueue((task,))
                else:
                    line_up(partition, (task,))
                changed = True
    return changed


def choose_beside(partition: Partition, task: Task, hold: Task) -> None:
    """Make a task that takes over a hold the alternative that fits in the hold's place, or else anywhere."""
    if hold.shape in task.shape.alternatives:
        reshape(task, hold.shape)
    elif hold.node:
        trial = Trial(partition.fleet)
        trial.evict((hold,))
        here = (shape for shape in task.shape.alternatives if trial.admits(shape, hold.node))
        reshape(task, next(here, None) or _best(partition, task.shape, task.job.accounts, 1))


def reshape(task: Task, shape: Shape) -> None:
    task.shape, task.tier = shape, task.job.queue.tier(*task.tier.level, shape)


def _lives(task: Task) -> bool:
    return task.job.tasks.get(task.name) is task


def _best(partition: Partition, present: Shape, accounts: Sequence[Account], count: int) -> Shape:
    """If none can start, one that ever could, for that is the one to reserve and preempt for."""
    fleet = partition.fleet
    for shape in present.alternatives:
        if first_refusing(accounts, Demand(shape.need * count), needs_slot=False):
            continue
        if partition.choice.best(shape) and (
            count == 1 or pack([(shape, count)], fleet.candidates(shape), lambda node: (node.free, node.busy))
        ):
            return shape
    for shape in present, *present.alternatives:
        whole = Demand(shape.need * count)
        if any(whole.short(account.ceiling) & account.limited for account in accounts):
            continue
        if is_possible(fleet, shape) and (count == 1 or pack([(shape, count)], fleet.candidates(shape), emptied)):
            return shape
    return present
