"""Committing a plan, and checking what is only planned for a node when that node changes."""

from collections.abc import Iterable

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import begin, return_to_waiting, withdraw_nomination
from moorage.engine.state.jobs import NOMINATED, PLACEHOLDER, Gang, Task, Unit, by_number
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.terminations import Terminations


def start(partition: Partition, unit: Unit, plan: Plan) -> None:
    """Commit a plan that needs no eviction."""
    begin_unit(partition, unit, allocate_unit(partition, unit, plan.placements))


def recheck(partition: Partition, node: Node) -> None:
    """After a change to the node, its placeholders and nominated tasks wait again if their room is gone."""
    for task in [task for task in reversed(node.tasks) if task.state is PLACEHOLDER or task.state is NOMINATED]:
        if task.node is node:
            later = without(partition, (other for other in node.tasks if other in partition.terminating))
            if task.state is NOMINATED:
                if not still_fits(later, task):
                    withdraw_nomination(partition, task.gang or task)
                continue
            # A task may come for its placeholder before the victims have left, so that needs its capacity now as well.
            now = without(partition, (other for other in node.tasks if other.state is NOMINATED))
            if not (still_fits(later, task) and still_fits(now, task)):
                return_to_waiting(partition, task)


def after_terminations(partition: Partition) -> Plan:
    """The state once the terminating tasks have left, except those that are overdue."""
    node_set = partition.node_set
    if not partition.terminating:
        return Plan(node_set)
    if partition.terminations is None or partition.terminations.version != node_set.version:
        partition.terminations = Terminations(node_set)
    return partition.terminations.plan(partition.terminating, partition.overdue)


def without(partition: Partition, tasks: Iterable[Task]) -> Plan:
    plan = Plan(partition.node_set)
    plan.evict(tasks)
    return plan


def allocate_unit(partition: Partition, unit: Unit, placements: dict[Task, Fit]) -> list[Task]:
    """Returns the tasks in the plan's order, in which their inter-task rules admit them."""
    if unit.job_entries:
        partition.pending.withdraw(unit)
    for task in sorted(placements, key=by_number):
        partition.allocate(task, *placements[task])
    partition.pending.rerank(unit.job)
    if isinstance(unit, Gang):
        partition.changed_gangs[unit] = None
    return list(placements)


def begin_unit(partition: Partition, unit: Unit, tasks: list[Task]) -> None:
    for task in sorted(tasks, key=by_number):
        begin(partition, task, partition.now)
    if isinstance(unit, Gang):
        partition.changed_gangs[unit] = None


def still_fits(plan: Plan, task: Task) -> bool:
    """Whether a task that the plan counts is on a node that it may use, and that has capacity and devices for it."""
    node = task.node
    assert node
    if node.penalty(task.shape) is None or task.shape.overdrawn(plan.free(node)):
        return False
    return not (node.machine and task.grant and node.machine.overbooked(plan.device_usage(node), task.grant))
