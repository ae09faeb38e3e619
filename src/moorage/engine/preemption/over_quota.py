"""Preemption that brings a queue back under its own maximum, once its grace is over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import evict
from moorage.engine.planning.commit import without
from moorage.engine.state.jobs import Task
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import GUARD, Demand, Types, Vector, amount_in
from moorage.engine.victims.victim import NEVER_A_VICTIM, Victim

if TYPE_CHECKING:
    from fractions import Fraction

HOUR = 3600

Excess = dict[int, "Fraction"]
"""What a queue has to give up, by lane."""
Tasks = list[Task]
"""A victim's tasks, without the elastic ones that were taken before."""


def deadline_of(partition: Partition, queue: Queue) -> float | None:
    delay = queue.policy.properties.quota_preemption_delay
    since = partition.over_quota.get(queue)
    return None if since is None or delay is None else since + delay


def review_quotas(partition: Partition) -> None:
    """Start the grace of queues that have gone over their maximum, and clear that of queues that fit again."""
    plan = without(partition, partition.terminating)
    for queue in [*partition.over_quota, *partition.maybe_over_quota]:
        enforced = partition.policy.quota_preemption and queue.policy.properties.quota_preemption_delay is not None
        if enforced and _exceeded(queue, plan):
            partition.over_quota.setdefault(queue, partition.now)
        else:
            partition.over_quota.pop(queue, None)
    partition.maybe_over_quota.clear()


def enforce_quotas(partition: Partition, tried: dict[Queue, Vector]) -> None:
    """`tried` is each queue's usage when nothing more could be taken from it, which is not worth trying again."""
    for queue in sorted(partition.over_quota, key=lambda queue: (-len(queue.path_to_root), queue.path)):
        deadline = deadline_of(partition, queue)
        if deadline is not None and deadline <= partition.now and tried.get(queue) != queue.used:
            tried[queue] = queue.used
            cut = OverQuotaEviction(partition, queue)
            if victims := cut.choose():
                short = tuple(partition.lanes.names(cut.exceeded))
                evict(partition, [task for victim in victims for task in victim], "quota", None, queue.path, short)
    for queue in tried.keys() - partition.over_quota.keys():
        del tried[queue]


def demand_of(victim: Tasks) -> Demand:
    return victim[0].shape if len(victim) == 1 else Demand(sum(task.shape.need for task in victim))


def _exceeded(queue: Queue, plan: Plan) -> Types:
    return queue.exceeded(plan.used(queue))


class OverQuotaEviction:
    def __init__(self, partition: Partition, queue: Queue) -> None:
        from fractions import Fraction  # Few runs cut a quota, and all would pay for the import.

        self._now = partition.now
        self._top = queue
        self._groups = partition.node_prices.catch_up().groups
        self._plan = plan = without(partition, partition.terminating)
        self.exceeded = _exceeded(queue, plan)
        self._shifts = [partition.lanes.shift(name) for name in partition.lanes.names(self.exceeded)]
        self._excess = {shift: amount_in(plan.used(queue) - queue.max_vector, shift) for shift in self._shifts}
        self._to_give_up: dict[Queue, Excess] = {}
        self._candidates: dict[Queue, list[Victim]] = {}
        self._taken: set[Task] = set()
        self._apportion(queue, {shift: Fraction(excess) for shift, excess in self._excess.items()})

    def choose(self) -> list[Tasks]:
        plan, victims = self._plan, []
        while (over := _exceeded(self._top, plan)) and (victim := self._next(self._top, over)):
            victims.append(victim)
            plan.evict(victim)
            self._taken.update(victim)
            need = demand_of(victim).need
            for queue in self._path(victim):
                for shift in self._shifts:
                    self._to_give_up[queue][shift] -= amount_in(need, shift)

        needed: list[Tasks] = []
        gangs = Counter(victim[0].gang for victim in victims)
        for victim in reversed(victims):
            plan.unevict(victim)
            leader = victim[0].elastic_gang
            if _exceeded(self._top, plan) & demand_of(victim).types or (leader and gangs[leader]):
                plan.evict(victim)
                needed.append(victim)
            else:
                gangs[victim[0].gang] -= 1
        return needed[::-1]

    def _apportion(self, queue: Queue, excess: Excess) -> None:
        """Share what a queue must give up among its children by what each uses above its guarantee."""
        self._to_give_up[queue] = excess
        above = {
            child: {shift: max(0, amount_in(self._plan.used(child) - child.guarantee, shift)) for shift in excess}
            for child in queue.children.values()
            if child.used
        }
        totals = {shift: sum(amounts[shift] for amounts in above.values()) or 1 for shift in excess}
        for child, amounts in above.items():
            self._apportion(child, {shift: excess[shift] * amounts[shift] / totals[shift] for shift in excess})

    def _next(self, queue: Queue, over: Types) -> Tasks | None:
        """One of the queue's own tasks, or else one from the child that has the most left to give up."""
        if queue not in self._candidates:
            groups = () if queue.policy.properties.preemption_disabled else self._groups.get(queue, {}).values()
            victims = (victim for group in groups if group.protection != NEVER_A_VICTIM for victim in group.in_order())
            self._candidates[queue] = sorted(victims, key=self._order, reverse=True)
        candidates = self._candidates[queue]
        while candidates:
            victim = [task for task in candidates.pop().all_tasks() if task not in self._taken]
            if victim and demand_of(victim).types & over and self._keeps_guarantees(victim):
                return victim

        def remaining(child: Queue) -> Any:
            shares = (
                excess / self._excess[shift]
                for shift, excess in self._to_give_up[child].items()
                if over >> shift & GUARD
            )
            return -max(shares), child.name

        for child in sorted((child for child in queue.children.values() if child in self._to_give_up), key=remaining):
            if found := self._next(child, over):
                return found
        return None

    def _order(self, victim: Victim) -> Any:
        demand, first = victim.demand, victim.tasks[0]
        matching = (demand.types & self.exceeded).bit_count() / (demand.types.bit_count() or 1)
        hours = 0 if first.started is None else (self._now - first.started) // HOUR
        shares = [
            amount_in(demand.need, shift) / (amount_in(self._top.max_vector, shift) or 1) for shift in self._shifts
        ]
        return victim.group.protection, -matching, victim.priority, hours, sorted(shares)[::-1], victim.order[3:]

    def _keeps_guarantees(self, victim: Tasks) -> bool:
        demand = demand_of(victim)
        return not any(
            demand.short(self._plan.used(queue) - queue.guarantee) & queue.guarantee_mask & self.exceeded
            for queue in self._path(victim)
        )

    def _path(self, victim: Tasks) -> Iterable[Queue]:
        path_to_root = victim[0].job.queue.path_to_root
        return path_to_root[: path_to_root.index(self._top) + 1]
