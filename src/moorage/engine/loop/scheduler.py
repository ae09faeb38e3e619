"""The loop that chooses. Everything that it books has passed a check of quota and of the node, just before.

A *round* walks the open lines in order, index again after each start. A line that cannot start is parked on
whatever stopped it, and costs nothing more until that changes. Rounds repeat until one starts nothing.
"""

from collections.abc import Iterator
from math import inf

from moorage.engine.backfill.reservations import Reservations, may_reserve
from moorage.engine.gangs.lifecycle import degraded_in_order, regroup_changed, start_gang_timeout
from moorage.engine.gangs.placeholders import match_replacements
from moorage.engine.loop.timers import fire
from moorage.engine.loop.wakeups import Wakeups
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import begin
from moorage.engine.pending.active_set import join
from moorage.engine.pending.heaps import PendingClass, QueueHeap, Waitlist
from moorage.engine.planning import commit
from moorage.engine.planning.claim_alternatives import choose_alternatives
from moorage.engine.planning.planner import plan_unit
from moorage.engine.preemption.over_quota import deadline_of, enforce_quotas, review_quotas
from moorage.engine.preemption.preempt import try_preempt
from moorage.engine.state.jobs import Gang, Task, Unit
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import Quota, first_refusing
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector


class Scheduler:
    """Lasts until the next reload."""

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.wakeups = Wakeups(partition)
        self._pending = partition.pending
        self._active_set = partition.pending.active_set
        self._in_round = False
        self._allocations = 0
        """How many allocations there had been when this round began."""
        self._bookings_at_first_pass: int | None = None
        """And when it first passed a line over. What started before that has changed nothing for any line."""
        self._reservations = Reservations(partition)
        self._stuck_degraded: list[Gang] = []
        """They reserve ahead of every line."""
        self._holding: set[QueueHeap] = set()
        """Leaves that have had their one holder in this round."""
        self._next_round: Waitlist = {}
        """Lines stopped by a reservation or by a lack of victims: any change may help them."""
        self._gathering: dict[Queue, Gang] = {}
        self._would_gather: dict[Queue, Waitlist] = {}
        self._cuts_tried: dict[Queue, Vector] = {}
        self._alarm = inf
        """When a reservation runs out or a queue's grace ends."""

    def next_wakeup(self) -> float:
        partition = self.partition
        if partition.dirty or self._in_round:
            return partition.now
        return min(partition.timers.next_due(), partition.patience.next_due(), self._alarm)

    def run(self, budget: float) -> None:
        """Schedule until nothing more can be done, the budget is spent, or a driver has to stop victims."""
        partition = self.partition
        while timer := partition.timers.pop_due(partition.now):
            fire(partition, timer)
        if self._alarm <= partition.now:
            partition.dirty = True
        while budget > 0:
            leaving = len(partition.terminating)
            if partition.dirty:
                self._begin_round()
            elif self._in_round:
                budget = self._walk(budget)
            elif timer := partition.patience.pop_due(partition.now):
                while timer:
                    fire(partition, timer)
                    timer = partition.patience.pop_due(partition.now)
            else:
                break
            regroup_changed(partition)
            if len(partition.terminating) > leaving:
                break
        if not self._in_round:
            self.wakeups.set_timers()

    def _begin_round(self) -> None:
        partition, active_set = self.partition, self._active_set
        partition.dirty, self._in_round = False, True
        regroup_changed(partition)
        if partition.nominations:
            commit.start_nominated(partition)
        if partition.replacements:
            match_replacements(partition)
        if partition.with_alternatives:
            choose_alternatives(partition)
        if partition.over_quota or partition.maybe_over_quota:
            review_quotas(partition)
            enforce_quotas(partition, self._cuts_tried)
        regroup_changed(partition)

        self.wakeups.catch_up()
        partition.choice.learn()
        if self._next_round:
            active_set.wake(self._next_round)
        if self._would_gather or self._gathering:
            self._gathering = {leaf: gang for leaf, gang in self._gathering.items() if gang.job_entries}
            for leaf in [leaf for leaf in self._would_gather if leaf not in self._gathering]:
                active_set.wake(self._would_gather.pop(leaf))
        self._stuck_degraded.clear()
        self._holding.clear()
        self._reservations.clear()
        self._allocations, self._bookings_at_first_pass = partition.allocations, None
        for gang in degraded_in_order(partition) if partition.degraded_gangs else ():
            if first_refusing(gang.job.quotas, gang.shape, needs_slot=False) is None and not self._start_gang(gang):
                self._stuck_degraded.append(gang)

    def _walk(self, budget: float) -> float:
        partition, pending, active_set, reservations = (
            self.partition,
            self._pending,
            self._active_set,
            self._reservations,
        )
        now, choice, ripe, degraded_gangs = (
            partition.now,
            partition.choice,
            pending.may_reserve.members,
            self._stuck_degraded,
        )
        while True:  # Python 3.11 would not specialise this function during a loop that has a condition.
            if not (active_set.hopeful or active_set.urgent or active_set.crowds):
                break
            if budget <= 0 or partition.dirty:
                return budget
            line = active_set.first_with_crowds(now) if active_set.crowds else active_set.first(now)
            if line is None:
                break
            shape = line.shape
            quota = first_refusing(line.quotas, shape, line.needs_slot) if line.quotas else None
            if quota is not None or shape.full:
                budget -= self._pass_over(line, quota)
            elif type(unit := line.key[3].units[0]) is not Task:
                budget -= self._visit_gang(line, unit)
            elif (fit := choice.best(shape, reservations.plan_for(unit) if reservations.by_node else None)) is None:
                self._found_no_room(shape)
                budget -= self._pass_over(line, None)
            elif not ((ripe or degraded_gangs) and self._reserve_ahead_of(unit) and fit[0] in reservations.by_node):
                node, grant = fit
                pending.withdraw(unit)
                partition.allocate(unit, node, grant)
                begin(partition, unit, now)
                leaf = line.branch
                if leaf.follows_usage:
                    leaf.rerank_job(unit.job, now)
                if not active_set.moved:  # Or else the leaf is among them.
                    leaf.rerank()
                budget -= 1
        self._end_round()
        return budget

    def _end_round(self) -> None:
        partition = self.partition
        self._in_round = False
        held_back = self._next_round or self.wakeups.reserved
        if partition.allocations != self._allocations and (
            (held_back and partition.allocations != self._bookings_at_first_pass)
            or self.wakeups.filtered
            or partition.degraded_gangs
            or partition.with_alternatives
        ):
            partition.dirty = True
        self._alarm = inf
        if held_back:
            self._alarm = min((each.expiry() for each in self._reservations.by_unit.values()), default=inf)
        for queue in partition.over_quota:
            deadline = deadline_of(partition, queue)
            if deadline is not None and partition.now < deadline < self._alarm:
                self._alarm = deadline

    def _found_no_room(self, shape: Shape) -> None:
        reservations = self._reservations
        if not (reservations.by_node and self.partition.choice.best(shape)):
            self.wakeups.found_full(shape)
        elif not reservations.may_backfill(min(shape.lines)):
            # Not even its shortest line can slip in before a holder, so the others need not try in this round.
            self.wakeups.found_reserved(shape)

    def _visit_gang(self, line: PendingClass, gang: Gang) -> int:
        """Returns the steps that it has taken."""
        if not self._start_gang(gang):
            return self._pass_over(line, None)
        regroup_changed(self.partition)
        return sum(line.shape.members.values())

    def _start_gang(self, gang: Gang) -> bool:
        partition, reservations = self.partition, self._reservations
        plan = plan_unit(partition, gang, reservations.plan_for(gang))
        if plan is None:
            if gang.job_entries and not (reservations.by_node and plan_unit(partition, gang, Plan(partition.node_set))):
                self.wakeups.found_full(gang.shape)
            return False
        if self._reserve_ahead_of(gang) and not reservations.by_node.keys().isdisjoint(plan.touched):
            return self._start_gang(gang)
        commit.start(partition, gang, plan)
        return True

    def _reserve_ahead_of(self, unit: Unit) -> bool:
        """Draw up the reservations that bind a unit which fits beside those so far. Says whether there are more."""
        return not self._reservations.is_exhausted and self._reservations.draw_up(self._holders_ahead_of(unit))

    def _holders_ahead_of(self, unit: Unit) -> Iterator[Unit]:
        """Whatever ranks ahead of the unit in hand cannot start. Of that, each leaf's first that may reserve."""
        while self._stuck_degraded:
            yield self._stuck_degraded.pop(0)
        if unit.job_entries is None:
            return
        partition, ripe = self.partition, self._pending.may_reserve
        for line in ripe.read(unit.job_entries.pending_class, partition.now):
            if line.branch in self._holding:
                ripe.skip(line.branch)
            elif may_reserve(partition.node_set, line):
                self._holding.add(line.branch)
                ripe.skip(line.branch)
                if self._bookings_at_first_pass is None:
                    self._bookings_at_first_pass = partition.allocations
                yield line.first()

    def _pass_over(self, line: PendingClass, quota: Quota | None) -> int:
        """The line's first unit cannot simply start. That counts as a step, unless each round may visit it again."""
        active_set, shape = self._active_set, line.shape
        if shape.alternatives and choose_alternatives(self.partition):
            regroup_changed(self.partition)
            return 0
        held_back = quota is None and not shape.full
        if self._bookings_at_first_pass is None:
            self._bookings_at_first_pass = self.partition.allocations
        if held_back or line in active_set.urgent:
            if line.may_preempt and self._preempt(line):
                return 1
            if line.has_gang_timeout:
                self._gather(line)
        active_set.close(line)
        join(line, quota.parked if quota else self._next_round if held_back else shape.parked)
        return (
            0
            if line.may_reserve or line.has_gang_timeout or line in self._next_round or shape in self.wakeups.reserved
            else 1
        )

    def _preempt(self, line: PendingClass) -> bool:
        if failure := try_preempt(self.partition, line.first()):
            join(line, failure.retry_queue.blocked_preemptors if failure.retry_queue else self._next_round)
            return False
        # The next unit of the line may have a claim too, whether or not its shape fits anywhere.
        self._active_set.urgent[line] = None
        return True

    def _gather(self, line: PendingClass) -> None:
        """Only one gang of a leaf gathers at a time, as only one could be holding the capacity that there is."""
        gang, partition = line.first(), self.partition
        leaf = gang.job.queue
        assert isinstance(gang, Gang)
        if leaf not in self._gathering and any(
            first_refusing(line.quotas, member, line.needs_slot) is None and partition.choice.best(member)
            for member in line.shape.members
        ):
            self._gathering[leaf] = gang
            start_gang_timeout(partition, gang)
        join(line, self._would_gather.setdefault(leaf, {}))
