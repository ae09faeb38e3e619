"""Tasks with alternative claims. Each claim has a shape, and a task waits with the first that could start.

The claims are charged differently, so quotas, gangs, preemption and reservations see one shape at a time.
"""

from collections.abc import Sequence

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import dequeue, enqueue
from moorage.engine.placement.first_fit import pack
from moorage.engine.placement.member_room import allocatable
from moorage.engine.planning.planner import is_possible
from moorage.engine.state.jobs import WAITING, Gang, Task
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import Quota, could_ever_admit, first_refusing
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand


def choose_alternatives(partition: Partition) -> bool:
    """Says whether any task has changed its shape. The waiting members of a gang that are alike change together."""
    partition.with_alternatives = {
        task: None for task in partition.with_alternatives if task.shape.alternatives and _is_listed(task)
    }
    alike: dict[tuple[Shape, tuple[Quota, ...], Gang | None], list[Task]] = {}
    for task in partition.with_alternatives:
        if task.state is WAITING and task not in partition.replacements:
            alike.setdefault((task.shape.alternatives[0], task.job.quotas, task.gang), []).append(task)
    changed = False
    for (_, quotas, gang), tasks in alike.items():
        shape = _best(partition, tasks[0].shape, quotas, len(tasks) if gang else 1)
        for task in tasks:
            if task.shape is not shape:
                was_pending = task.job_entries is not None
                dequeue(partition, task)
                task.shape = shape
                # `enqueue` would send a task with a role back to look for a placeholder, which needs another round.
                if was_pending:
                    partition.pending.enqueue((task,))
                else:
                    enqueue(partition, (task,))
                changed = True
    return changed


def choose_beside(partition: Partition, task: Task, placeholder: Task) -> None:
    """Give a task that replaces a placeholder the alternative that fits on the placeholder's node, or else anywhere."""
    if placeholder.shape in task.shape.alternatives:
        task.shape = placeholder.shape
    elif placeholder.node:
        plan = Plan(partition.node_set)
        plan.evict((placeholder,))
        here = (shape for shape in task.shape.alternatives if plan.admits(shape, placeholder.node))
        task.shape = next(here, None) or _best(partition, task.shape, task.job.quotas, 1)


def _is_listed(task: Task) -> bool:
    return task.job.tasks.get(task.name) is task


def _best(partition: Partition, present: Shape, quotas: Sequence[Quota], count: int) -> Shape:
    """The first alternative that can start now, or else one that could ever start, to reserve and preempt for."""
    node_set = partition.node_set
    for shape in present.alternatives:
        if first_refusing(quotas, Demand(shape.need * count), needs_slot=False):
            continue
        if partition.choice.best(shape) and (
            count == 1
            or pack([(shape, count)], node_set.candidates(shape), lambda node: (node.free, node.device_usage))
        ):
            return shape
    for shape in present, *present.alternatives:
        whole = Demand(shape.need * count)
        if not could_ever_admit(quotas, whole):
            continue
        if is_possible(node_set, shape) and (
            count == 1 or pack([(shape, count)], node_set.candidates(shape), allocatable)
        ):
            return shape
    return present
