"""When a unit should start, if every task runs to its time limit and the order stays as it is."""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from math import inf

from moorage.engine.partition.partition import Partition
from moorage.engine.planning.planner import is_possible, plan_unit
from moorage.engine.state.jobs import Job, Unit, tasks_of
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Trial


def forecast(partition: Partition, ahead: Iterable[Unit], unit: Unit) -> float | None:
    """Each unit starts in turn, none overtaking. None where a task without a limit stands in the way."""
    if not partition.timed or not _is_feasible(partition, unit):
        return None
    future = _Future(partition)
    for other in ahead:
        if _is_feasible(partition, other) and not future.start(other):
            return None
    return future.now if future.start(unit) else None


def _is_feasible(partition: Partition, unit: Unit) -> bool:
    within = not any(unit.shape.short(account.ceiling) & account.limited for account in unit.job.accounts)
    return within and is_possible(partition.fleet, unit.shape)


class _Future:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._trial = Trial(partition.fleet)
        self.now = partition.now
        booked = (booking for node in partition.fleet.nodes.values() for booking in node.tasks.items())
        self._ends = [(task.deadline, serial, task) for task, serial in booked if task.deadline < inf]
        heapify(self._ends)
        self._serial = partition.bookings
        self._tasks_ended: dict[Job, int] = {}

    def start(self, unit: Unit) -> bool:
        """Let time pass until the unit fits, and start it."""
        members = unit.shape.members or (unit.shape,)
        worth_trying = True
        while True:
            if worth_trying and self._is_admitted(unit):
                if plan := plan_unit(self._partition, unit, self._trial):
                    break
                worth_trying = False
            if not self._ends:
                return False
            node = self._end_next()
            worth_trying = worth_trying or any(member.fits(self._trial.free(node)) for member in members)
        for task in tasks_of(unit):
            self._serial += 1
            if task.spec.time_limit is not None:
                heappush(self._ends, (self.now + task.spec.time_limit, self._serial, task))
        self._trial = plan
        return True

    def _is_admitted(self, unit: Unit) -> bool:
        job, trial = unit.job, self._trial
        if any(trial.short(account, unit.shape) for account in job.accounts):
            return False
        for account in () if job.has_slot else job.accounts:
            if account.max_jobs:
                ended = sum(account in other.accounts for other in self._gone())
                begun = {
                    task.job for task in trial.placements if not task.job.has_slot and account in task.job.accounts
                }
                if job not in begun and account.jobs - ended + len(begun) >= account.max_jobs:
                    return False
        return True

    def _gone(self) -> Iterable[Job]:
        return (job for job, ended in self._tasks_ended.items() if job.has_slot and ended == len(job.tasks))

    def _end_next(self) -> Node:
        at, _, task = heappop(self._ends)
        self.now = max(self.now, at)
        self._tasks_ended[task.job] = self._tasks_ended.get(task.job, 0) + 1
        if task.node is None:
            return self._trial.unassign(task)[0]
        self._trial.evict((task,))
        return task.node
