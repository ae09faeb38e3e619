"""What the scheduler does next, in steps that each take little time.

In order: it refiles jobs after a reload, fires the timers that are due, and runs rounds until one changes nothing.
"""

from math import inf

from moorage.engine.backfill.starvation import DAY, longest_waiting, units_ahead_of_all
from moorage.engine.gangs.lifecycle import regroup_changed
from moorage.engine.gangs.placeholders import match_replacements
from moorage.engine.handlers.reload import refile_some
from moorage.engine.loop.candidates import Candidates
from moorage.engine.loop.gang_timeouts import GangTimeouts
from moorage.engine.loop.round import Round
from moorage.engine.loop.timers import fire, set_some_timers
from moorage.engine.loop.victim_indexing import VictimIndexing
from moorage.engine.loop.wakeups import Wakeups
from moorage.engine.partition.partition import Partition
from moorage.engine.planning.claim_alternatives import choose_alternatives
from moorage.engine.planning.nominations import start_nominated
from moorage.engine.preemption.over_quota import deadline_of, enforce_quotas, review_quotas
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Vector


class Scheduler:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self.candidates = Candidates(partition)
        self._wakeups = Wakeups(partition, self.candidates)
        self._gang_timeouts = GangTimeouts(partition, self.candidates)
        self._victim_indexing = VictimIndexing(partition)
        self._round: Round | None = None
        self._holds_back = False
        """Whether a reservation keeps any unit from starting. Only then can a new reservation let one start."""
        self._alarm = inf
        """When a reservation expires or a queue's grace ends."""
        self._is_dropping = False
        """Some of the tasks whose patience ends at this instant have been dropped, and the others must follow."""
        self._evictions_tried: dict[Queue, Vector] = {}

    def next_wakeup(self, housekeeping: bool) -> float:
        partition = self._partition
        if partition.dirty or self._round or partition.to_refile or partition.pending.without_timer:
            return partition.now
        due = self._alarm
        if partition.timers.earliest < due or partition.patience.earliest < due:
            due = min(partition.timers.next_due(), partition.patience.next_due(), due)
        if self.candidates.deferred.nodes:
            due = min(due, max(self.candidates.deferred.next_review(), partition.now))
        if self._holds_back and (midnight := (partition.now // DAY + 1) * DAY) < due:
            due = midnight
        if (self._holds_back or housekeeping) and partition.reserve_timers.earliest < due:
            due = min(due, partition.reserve_timers.next_due())
        return due

    def run(self, budget: float) -> None:
        """Schedule until nothing more can be done, the budget is spent, or a driver has to stop victims."""
        partition = self._partition
        now, terminating = partition.now, len(partition.terminating)
        if self._alarm <= now:
            partition.dirty, self._alarm = True, inf
        timers, reserve_timers, patience = partition.timers, partition.reserve_timers, partition.patience
        deferred, order = self.candidates.deferred, partition.pending.index.order
        while budget > 0:
            if partition.to_refile:
                budget -= refile_some(partition)
            elif (
                (timers.earliest <= now and (timer := timers.pop_due(now)))
                or (reserve_timers.earliest <= now and (timer := reserve_timers.pop_due(now)))
                or (self._is_dropping and (timer := patience.pop_due(now)))
            ):
                budget -= fire(partition, timer)
            elif len(partition.terminating) > terminating:
                break
            elif partition.dirty:
                deferred.changes += 1
                self._begin_round()
            elif self._round:
                if order.slots_to_review:
                    budget -= order.review_some(now)
                elif partition.pending.preemptor_count and self._victim_indexing.is_due():
                    budget -= self._victim_indexing.index_some()
                else:
                    budget, is_over = self._round.walk(budget)
                    if is_over:
                        self._end_round()
            elif deferred.nodes and deferred.next_review() <= now:
                self._begin_round()
            elif patience.earliest <= now and patience.next_due() <= now:
                self._is_dropping = True
            elif partition.pending.without_timer:
                set_some_timers(partition)
                budget -= 1
            else:
                break
        if partition.changed_gangs:
            regroup_changed(partition)

    def begin_day(self, midnight: float) -> None:
        unit = longest_waiting(self._partition, midnight)
        self._partition.longest_waiting = (unit, unit.since) if unit else None
        self._partition.dirty |= self._holds_back

    def forget_obstacles(self) -> None:
        """The configuration has changed."""
        self.candidates.forget(-1)
        self._evictions_tried.clear()
        self._round = None

    def catch_up(self) -> None:
        """For an engine that does not schedule, whose notes of what has changed would otherwise pile up."""
        partition = self._partition
        while partition.to_refile:
            refile_some(partition)
        self._wakeups.catch_up()
        while partition.pending.without_timer:
            set_some_timers(partition)

    def _begin_round(self) -> None:
        partition = self._partition
        if self._round:
            self._round.abandon()
        partition.dirty = self._is_dropping = False
        if partition.changed_gangs:
            regroup_changed(partition)
        if partition.nominations:
            start_nominated(partition)
        if partition.replacements:
            match_replacements(partition)
        if partition.with_alternatives:
            choose_alternatives(partition)
        if partition.over_quota or partition.maybe_over_quota:
            review_quotas(partition)
            enforce_quotas(partition, self._evictions_tried)
        if partition.changed_gangs:
            regroup_changed(partition)

        self._wakeups.catch_up()
        partition.choice.learn()
        if self._gang_timeouts.timed:
            self._gang_timeouts.forget_departed()
        if not (partition.pending.class_count or partition.degraded_gangs or partition.over_quota):
            self._round, self._holds_back, self._alarm = None, False, inf
            return
        self._round = Round(partition, self.candidates, self._gang_timeouts)
        for unit in units_ahead_of_all(partition) if partition.degraded_gangs or partition.longest_waiting else ():
            self._round.start_ahead_of_all(unit)

    def _end_round(self) -> None:
        partition, ended = self._partition, self._round
        assert ended
        self._round = None
        # A start that the round has not followed may have helped a preemptor which `finish` then frees.
        had_preemptors = bool(partition.changed_types) and self.candidates.preemptors.has_obstacles()
        self._holds_back, has_reordered, self._alarm = ended.finish()
        if has_reordered:
            partition.dirty = True
        elif ended.has_started_any():
            self.candidates.deferred.changes += 1
            is_woken = bool(partition.pending.index.all) and self._wakeups.after_task_changes()
            if self._gang_timeouts.timed:
                is_woken |= self._gang_timeouts.forget_departed()
            is_woken |= had_preemptors and bool(partition.pending.index.may_preempt)
            if is_woken or partition.degraded_gangs or partition.with_alternatives:
                partition.dirty = True
        for queue in partition.over_quota:
            deadline = deadline_of(partition, queue)
            if deadline is not None and partition.now < deadline < self._alarm:
                self._alarm = deadline
