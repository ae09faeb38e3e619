"""When a unit should start, if every task runs to its time limit and the order stays as it is."""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from math import inf

from moorage.engine.partition.partition import Partition
from moorage.engine.planning.planner import is_possible, plan_unit
from moorage.engine.state.jobs import Job, Unit, tasks_of
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan


def forecast(partition: Partition, ahead: Iterable[Unit], unit: Unit) -> float | None:
    """Each unit starts in turn, none overtaking. None where a task without a limit stands in the way."""
    if not partition.deadline_count or not _is_feasible(partition, unit):
        return None
    future = _Future(partition)
    for other in ahead:
        if _is_feasible(partition, other) and not future.start(other):
            return None
    return future.now if future.start(unit) else None


def _is_feasible(partition: Partition, unit: Unit) -> bool:
    within = not any(quota.short(unit.shape, 0) for quota in unit.job.quotas)
    return within and is_possible(partition.node_set, unit.shape)


class _Future:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._plan = Plan(partition.node_set)
        self.now = partition.now
        allocated = (booking for node in partition.node_set.nodes.values() for booking in node.tasks.items())
        self._ends = [(task.deadline, serial, task) for task, serial in allocated if task.deadline < inf]
        heapify(self._ends)
        self._serial = partition.allocations
        self._tasks_ended: dict[Job, int] = {}

    def start(self, unit: Unit) -> bool:
        """Let time pass until the unit fits, and start it."""
        members = unit.shape.members or (unit.shape,)
        worth_trying = True
        while True:
            if worth_trying and self._is_admitted(unit):
                if placed := plan_unit(self._partition, unit, self._plan):
                    break
                worth_trying = False
            if not self._ends:
                return False
            node = self._end_next()
            worth_trying = worth_trying or any(member.fits(self._plan.free(node)) for member in members)
        for task in tasks_of(unit):
            self._serial += 1
            if task.spec.time_limit is not None:
                heappush(self._ends, (self.now + task.spec.time_limit, self._serial, task))
        self._plan = placed
        return True

    def _is_admitted(self, unit: Unit) -> bool:
        job, plan = unit.job, self._plan
        if any(plan.short(quota, unit.shape) for quota in job.quotas):
            return False
        for quota in () if job.counts_as_running else job.quotas:
            if quota.max_jobs:
                ended = sum(quota in other.quotas for other in self._gone())
                begun = {
                    task.job for task in plan.placements if not task.job.counts_as_running and quota in task.job.quotas
                }
                if job not in begun and quota.running_jobs - ended + len(begun) >= quota.max_jobs:
                    return False
        return True

    def _gone(self) -> Iterable[Job]:
        return (job for job, ended in self._tasks_ended.items() if job.counts_as_running and ended == len(job.tasks))

    def _end_next(self) -> Node:
        at, _, task = heappop(self._ends)
        self.now = max(self.now, at)
        self._tasks_ended[task.job] = self._tasks_ended.get(task.job, 0) + 1
        if task.node is None:
            return self._plan.unassign(task)[0]
        self._plan.evict((task,))
        return task.node
