"""The loop that chooses. Everything that it books has passed a check of quota and of the node, just before.

A *round* walks the open lines in order, ranking again after each start. A line that cannot start is parked on
whatever stopped it, and costs nothing more until that changes. Rounds repeat until one starts nothing.
"""

from collections.abc import Iterator
from math import inf

from moorage.engine.backfill.reservations import Reservations, may_reserve
from moorage.engine.gangs.lifecycle import regroup_changed, repairs_in_order, time_gathering
from moorage.engine.gangs.placeholders import settle_heirs
from moorage.engine.loop.wakeups import Wakeups
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import begin
from moorage.engine.pending.active_set import join
from moorage.engine.pending.heaps import Branch, Line, Waitlist
from moorage.engine.planning import commit
from moorage.engine.planning.claim_alternatives import choose_alternatives
from moorage.engine.planning.planner import plan_unit
from moorage.engine.preemption.eligibility import GuaranteeRights
from moorage.engine.preemption.over_quota import deadline_of, enforce_quotas, review_quotas
from moorage.engine.preemption.preempt import Hopeless, carry_out, plan_eviction, rights_of
from moorage.engine.state.jobs import Gang, Task, Unit
from moorage.engine.state.plan import Trial
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import Account, first_refusing
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector


class Scheduler:
    """Lasts until the next reload."""

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.wakeups = Wakeups(partition)
        self._backlog = partition.backlog
        self._agenda = partition.backlog.agenda
        self._in_round = False
        self._bookings = 0
        """How many bookings there had been when this round began."""
        self._bookings_at_first_pass: int | None = None
        """And when it first passed a line over. What started before that has changed nothing for any line."""
        self._reservations = Reservations(partition)
        self._stuck_repairs: list[Gang] = []
        """They reserve ahead of every line."""
        self._holding: set[Branch] = set()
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
        if partition.stirred or self._in_round:
            return partition.now
        return min(partition.timers.next_due(), partition.patience.next_due(), self._alarm)

    def run(self, budget: float) -> None:
        """Schedule until nothing more can be done, the budget is spent, or a driver has to stop victims."""
        partition = self.partition
        if partition.timers.fire(partition.now) or self._alarm <= partition.now:
            partition.stirred = True
        while budget > 0:
            leaving = len(partition.leaving)
            if partition.stirred:
                self._begin_round()
            elif self._in_round:
                budget = self._walk(budget)
            elif partition.patience.fire(partition.now):
                partition.stirred = True
            else:
                break
            regroup_changed(partition)
            if len(partition.leaving) > leaving:
                break
        if not self._in_round:
            self.wakeups.set_timers()

    def _begin_round(self) -> None:
        partition, agenda = self.partition, self._agenda
        partition.stirred, self._in_round = False, True
        regroup_changed(partition)
        if partition.promises:
            commit.keep_promises(partition)
        if partition.heirs:
            settle_heirs(partition)
        if partition.undecided:
            choose_alternatives(partition)
        if partition.over_quota or partition.maybe_over_quota:
            review_quotas(partition)
            enforce_quotas(partition, self._cuts_tried)
        regroup_changed(partition)

        self.wakeups.catch_up()
        partition.choice.learn()
        if self._next_round:
            agenda.wake(self._next_round)
        if self._would_gather or self._gathering:
            self._gathering = {leaf: gang for leaf, gang in self._gathering.items() if gang.strand}
            for leaf in [leaf for leaf in self._would_gather if leaf not in self._gathering]:
                agenda.wake(self._would_gather.pop(leaf))
        self._stuck_repairs.clear()
        self._holding.clear()
        self._reservations.clear()
        self._bookings, self._bookings_at_first_pass = partition.bookings, None
        for gang in repairs_in_order(partition) if partition.repairs else ():
            if first_refusing(gang.job.accounts, gang.shape, needs_slot=False) is None and not self._start_gang(gang):
                self._stuck_repairs.append(gang)

    def _walk(self, budget: float) -> float:
        partition, backlog, agenda, reservations = self.partition, self._backlog, self._agenda, self._reservations
        now, choice, ripe, repairs = partition.now, partition.choice, backlog.ripe.members, self._stuck_repairs
        while True:  # Python 3.11 would not specialise this function during a loop that has a condition.
            if not (agenda.hopeful or agenda.urgent or agenda.crowds):
                break
            if budget <= 0 or partition.stirred:
                return budget
            line = agenda.first_with_crowds(now) if agenda.crowds else agenda.first(now)
            if line is None:
                break
            shape = line.shape
            account = first_refusing(line.accounts, shape, line.needs_slot) if line.accounts else None
            if account is not None or shape.full:
                budget -= self._pass_over(line, account)
            elif type(unit := line.key[3].units[0]) is not Task:
                budget -= self._visit_gang(line, unit)
            elif (fit := choice.best(shape, reservations.trial_for(unit) if reservations.by_node else None)) is None:
                self._found_no_room(shape)
                budget -= self._pass_over(line, None)
            elif not ((ripe or repairs) and self._reserve_ahead_of(unit) and fit[0] in reservations.by_node):
                node, grant = fit
                backlog.withdraw(unit)
                partition.book(unit, node, grant)
                begin(partition, unit, now)
                leaf = line.branch
                if leaf.follows_usage:
                    leaf.rerank_job(unit.job, now)
                if not agenda.moved:  # Or else the leaf is among them.
                    leaf.rerank()
                budget -= 1
        self._end_round()
        return budget

    def _end_round(self) -> None:
        partition = self.partition
        self._in_round = False
        held_back = self._next_round or self.wakeups.reserved
        if partition.bookings != self._bookings and (
            (held_back and partition.bookings != self._bookings_at_first_pass)
            or self.wakeups.gated
            or partition.repairs
            or partition.undecided
        ):
            partition.stirred = True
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

    def _visit_gang(self, line: Line, gang: Gang) -> int:
        """Returns the steps that it has taken."""
        if not self._start_gang(gang):
            return self._pass_over(line, None)
        regroup_changed(self.partition)
        return sum(line.shape.members.values())

    def _start_gang(self, gang: Gang) -> bool:
        partition, reservations = self.partition, self._reservations
        trial = plan_unit(partition, gang, reservations.trial_for(gang))
        if trial is None:
            if gang.strand and not (reservations.by_node and plan_unit(partition, gang, Trial(partition.fleet))):
                self.wakeups.found_full(gang.shape)
            return False
        if self._reserve_ahead_of(gang) and not reservations.by_node.keys().isdisjoint(trial.touched):
            return self._start_gang(gang)
        commit.start(partition, gang, trial)
        return True

    def _reserve_ahead_of(self, unit: Unit) -> bool:
        """Draw up the reservations that bind a unit which fits beside those so far. Says whether there are more."""
        return not self._reservations.is_exhausted and self._reservations.draw_up(self._holders_ahead_of(unit))

    def _holders_ahead_of(self, unit: Unit) -> Iterator[Unit]:
        """Whatever ranks ahead of the unit in hand cannot start. Of that, each leaf's first that may reserve."""
        while self._stuck_repairs:
            yield self._stuck_repairs.pop(0)
        if unit.strand is None:
            return
        partition, ripe = self.partition, self._backlog.ripe
        for line in ripe.read(unit.strand.line, partition.now):
            if line.branch in self._holding:
                ripe.skip(line.branch)
            elif may_reserve(partition.fleet, line):
                self._holding.add(line.branch)
                ripe.skip(line.branch)
                if self._bookings_at_first_pass is None:
                    self._bookings_at_first_pass = partition.bookings
                yield line.first()

    def _pass_over(self, line: Line, account: Account | None) -> int:
        """The line's first unit cannot simply start. That counts as a step, unless each round may visit it again."""
        agenda, shape = self._agenda, line.shape
        if shape.alternatives and choose_alternatives(self.partition):
            regroup_changed(self.partition)
            return 0
        held_back = account is None and not shape.full
        if self._bookings_at_first_pass is None:
            self._bookings_at_first_pass = self.partition.bookings
        if held_back or line in agenda.urgent:
            if line.claims and self._preempt(line):
                return 1
            if line.gathers:
                self._gather(line)
        agenda.close(line)
        join(line, account.parked if account else self._next_round if held_back else shape.parked)
        return 0 if line.ripe or line.gathers or line in self._next_round or shape in self.wakeups.reserved else 1

    def _preempt(self, line: Line) -> bool:
        partition = self.partition
        rights = rights_of(partition, line.first())
        if isinstance(rights, GuaranteeRights) and rights.claim and not rights.has_claim():
            join(line, rights.claim.claimants)
            return False
        line.hopeless = line.hopeless or Hopeless()
        if rights is None or (plan := plan_eviction(partition, rights, line.hopeless)) is None:
            join(line, self._next_round)
            return False
        # The next unit of the line may have a claim too, whether or not its shape fits anywhere.
        self._agenda.urgent[line] = None
        carry_out(partition, rights, plan)
        return True

    def _gather(self, line: Line) -> None:
        """Only one gang of a leaf gathers at a time, as only one could be holding the room that there is."""
        gang, partition = line.first(), self.partition
        leaf = gang.job.queue
        assert isinstance(gang, Gang)
        if leaf not in self._gathering and any(
            first_refusing(line.accounts, member, line.needs_slot) is None and partition.choice.best(member)
            for member in line.shape.members
        ):
            self._gathering[leaf] = gang
            time_gathering(partition, gang)
        join(line, self._would_gather.setdefault(leaf, {}))
