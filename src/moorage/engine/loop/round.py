"""One walk through the pending classes in order, ranking again after each start.

All that it allocates has passed its quotas, its nodes and the reservations ahead of it, just before. A class that
cannot start is ruled out, with all the classes that would fail for the same reason, until that reason changes.
"""

from enum import Enum
from math import inf

from moorage.engine.backfill.quota_reservations import QuotaReservation
from moorage.engine.backfill.reservations import Reservations
from moorage.engine.bitmaps.slots import Bitmap
from moorage.engine.gangs.lifecycle import regroup_changed
from moorage.engine.loop.candidates import Candidates
from moorage.engine.loop.failures import Failures
from moorage.engine.loop.gang_timeouts import GangTimeouts
from moorage.engine.loop.preemptor_visit import preempt_or_rule_out
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import begin
from moorage.engine.pending.classes import PendingClass, QueueHeap
from moorage.engine.planning import commit
from moorage.engine.planning.claim_alternatives import choose_alternatives
from moorage.engine.planning.planner import plan_unit
from moorage.engine.planning.topology import nodes_with_room
from moorage.engine.state.jobs import Gang, Task, Unit
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import first_refusing
from moorage.engine.state.reservation import NOTHING_RESERVED

MIN_FAILURES_IN_A_ROW = 32
"""After so many active classes have failed, the next ones go to the index untried, where few visits rule out all."""
UNTRIED_PER_FAILURE = 16
MAX_STARTS_RETRIED = 16
"""Failed preemptors are retried after each of a round's first starts. Past so many, they wait for its end."""
STEPS_PER_PREEMPTOR = 4
"""A search for victims takes as long as several other visits."""
MAX_DEFERRED_TRIED = 3
"""A unit that has found so many nodes reserved leaves the deferred ones until their review."""


class Outcome(Enum):
    STARTED = "started"
    NO_ROOM = "no room"
    RULED_OUT = "ruled out"
    """It has no room, and the candidates know that already."""


STARTED, NO_ROOM, RULED_OUT = Outcome


class Round:
    def __init__(self, partition: Partition, candidates: Candidates, gang_timeouts: GangTimeouts) -> None:
        self._partition = partition
        self._index = partition.pending.index
        self._candidates = candidates
        self._gang_timeouts = gang_timeouts
        self._reservations: Reservations | None = None
        self._reserved = NOTHING_RESERVED
        self._found: Bitmap | None = None
        """The candidates, or None when they have to be found again."""
        self._failures = Failures(partition, candidates)
        self._allocations = partition.allocations
        self._allocations_when_reserved: int | None = None
        self._blocked_since_start = 0, 0
        """The partition's count of allocations, and how many classes have been blocked at that count."""
        self._untried_to_block: tuple[QueueHeap, int] | None = None

    def start_ahead_of_all(self, unit: Unit) -> None:
        """Start a unit whatever its rank, or else have it reserve before any pending class."""
        is_refused = first_refusing(unit.job.limiting_quotas, unit.shape, needs_slot=not unit.job.counts_as_running)
        if is_refused or self._start(unit, None) is not STARTED:
            self._reserving().put_ahead_of_all(unit)

    def walk(self, budget: float) -> tuple[float, bool]:
        """Returns what is left of the budget, and whether the round is over."""
        partition, pending, index = self._partition, self._partition.pending, self._index
        while True:  # Python 3.11 would not specialise this function during a loop that has a condition.
            if budget <= 0 or partition.dirty:
                return budget, False
            first = pending.first_active()
            if self._untried_to_block and self._block_untried(first):
                budget -= 1
                continue
            if index.all and (found := self._find()):
                blocked = index.first(found, partition.now)
                if first is None or blocked.rank(partition.now) < first.rank(partition.now):
                    first = blocked
            if first is None:
                return budget, True
            # Most starts of a burst go this way. A visit would decide the same, and make a burst 6% slower.
            if (
                first.slot is None
                and not (index.may_reserve or self._reservations)
                and type(unit := first.first()) is Task
                and not (first.quotas and first_refusing(first.quotas, first.shape, first.needs_slot))
                and (fit := partition.choice.best(first.shape))
            ):
                self._start_task(unit, fit)
                budget -= 1
            else:
                budget -= self._visit(first)

    def finish(self) -> tuple[bool, bool, float]:
        """Returns whether reservations hold anything back, whether another round is needed now, and when otherwise."""
        candidates, allocations = self._candidates, self._partition.allocations
        due = candidates.preemptors.end_round(is_complete=True) if self._index.may_preempt else inf
        if self._index.watched:
            due = min(due, candidates.holds.next_expiry())
        if candidates.open_nodes or self._reserved:
            candidates.close_nodes(self._reserved, self._failures.no_room)
        if not (candidates.open_nodes or self._failures.held or candidates.deferred.nodes):
            return bool(self._index.watched), False, due
        # A start may have moved a holder behind what it holds back.
        has_reordered = self._allocations_when_reserved not in (None, allocations)
        return True, has_reordered, min(due, self._reservations.next_expiry()) if self._reservations else due

    def abandon(self) -> None:
        """An event or a preemption has cut the round short. What has changed so far stays open for the next."""
        if self._index.may_preempt:
            self._candidates.preemptors.end_round(is_complete=False)
        if self._failures.no_room:
            self._candidates.open_nodes.update(dict.fromkeys(self._reserved))

    def has_started_any(self) -> bool:
        return self._partition.allocations != self._allocations

    def _find(self) -> Bitmap:
        if self._found is None or self._index.has_grown:
            if self._retries_preemptors():
                self._candidates.preemptors.follow_tasks()
            self._found = self._candidates.find(self._reserved, self._failures.no_room | self._failures.held)
        return self._found

    def _retries_preemptors(self) -> bool:
        return bool(self._index.may_preempt) and self._partition.allocations <= self._allocations + MAX_STARTS_RETRIED

    def _is_startable(self, slot: int) -> bool:
        self._found = None
        self._find()
        return bool(self._candidates.startable & 1 << slot)

    def _reserving(self) -> Reservations:
        if self._reservations is None:
            candidates = self._candidates
            self._reservations = Reservations(
                self._partition,
                candidates.refusals,
                candidates.feasibility,
                only_competitors=bool(candidates.deferred.nodes),
            )
            self._reserved = self._reservations.nodes.by_node
        return self._reservations

    def _visit(self, pending_class: PendingClass) -> int:
        """Start the class's first unit, or rule the class out. Returns the steps that this counts as."""
        unit, slot = pending_class.first(), pending_class.slot
        quotas = pending_class.quotas
        quota = first_refusing(quotas, pending_class.shape, pending_class.needs_slot) if quotas else None
        may_start = quota is None and (slot is None or self._candidates.startable & 1 << slot)
        outcome = self._start(unit, pending_class) if may_start else None
        if outcome is STARTED:
            return unit.shape.count
        partition = self._partition
        if unit.shape.alternatives and choose_alternatives(partition):
            self._regroup()
            self._found = None
            return 1
        if slot is None:
            self._block(pending_class)
        if quota:
            self._candidates.refusals.update(quota)
        elif isinstance(outcome, QuotaReservation):
            self._hold_back(pending_class, outcome)
        elif outcome is NO_ROOM and (slot is None or self._is_startable(slot)):
            plan = self._reserving().plan_for(unit) if self._reserved else partition.present
            self._failures.add(pending_class, plan, generalise=slot is not None)
        elif outcome is RULED_OUT and not (pending_class.may_preempt or pending_class.has_gang_timeout):
            return 1
        self._found = None
        steps = 1
        if pending_class.may_preempt:
            steps = STEPS_PER_PREEMPTOR
            if preempt_or_rule_out(partition, self._candidates, pending_class, self._reserved):
                self._regroup()
                return max(steps, unit.shape.count)
        if pending_class.has_gang_timeout:
            self._gang_timeouts.consider(pending_class)
        return steps

    def _block(self, pending_class: PendingClass) -> None:
        partition = self._partition
        partition.pending.block(pending_class)
        self._candidates.catch_up()
        allocations, count = self._blocked_since_start
        count = count + 1 if allocations == partition.allocations else 1
        self._blocked_since_start = partition.allocations, count
        if count >= MIN_FAILURES_IN_A_ROW and not self._untried_to_block:
            self._untried_to_block = pending_class.leaf, count * UNTRIED_PER_FAILURE

    def _block_untried(self, first: PendingClass | None) -> bool:
        """Says whether the first active class was one of those to block."""
        assert self._untried_to_block
        leaf, count = self._untried_to_block
        if first is None or first.leaf is not leaf or not count:
            self._untried_to_block = None
            return False
        self._untried_to_block = leaf, count - 1
        self._block(first)
        return True

    def _start(self, unit: Unit, pending_class: PendingClass | None) -> Outcome | QuotaReservation:
        """Start a unit that its quotas admit, or return the reservation on a quota that is in its way."""
        partition, slot = self._partition, None if pending_class is None else pending_class.slot
        quotas, attempts = unit.job.limiting_quotas, 0
        while True:
            attempts += 1
            only = self._without_deferred(unit) if attempts > MAX_DEFERRED_TRIED else None
            placement = (
                self._best_node(unit, slot, only) if isinstance(unit, Task) else self._plan(unit, pending_class, only)
            )
            if placement is None or isinstance(placement, Outcome):
                return placement or NO_ROOM
            if not (self._index.may_reserve or self._reservations):
                break
            reservations, candidates = self._reservations or self._reserving(), self._candidates
            rank = [] if pending_class is None else pending_class.rank(partition.now)
            held = reservations.holding_back(unit, rank) if quotas else None
            passed_by = candidates.holds.all | candidates.startable if self._found else candidates.holds.all
            nodes = placement.touched if isinstance(placement, Plan) else placement[:1]
            has_more = not held and reservations.reserve_nodes(rank, passed_by, nodes, quotas)
            while reservations.lasting_holds:
                candidates.holds.add(*reservations.lasting_holds.pop())
            if self._allocations_when_reserved is None and (held or self._reserved):
                self._allocations_when_reserved = partition.allocations
            if has_more:
                self._found = None
                if self._reserved.with_constraints or not self._reserved.keys().isdisjoint(nodes):
                    if slot is None or self._is_startable(slot):
                        continue
                    return RULED_OUT
                held = reservations.holding_back(unit, rank) if quotas else None
            if held:
                return held
            break
        if isinstance(placement, Plan):
            commit.start(partition, unit, placement)
            self._regroup()
            self._found = None
        elif type(unit) is Task:
            found, self._found = self._found, None
            self._start_task(unit, placement)
            # The rest of the class is likely to fit too. A start makes candidates only of preemptors.
            is_indexed = pending_class and pending_class.slot is not None
            if is_indexed and self._index.all & (found or 0) == found and not self._retries_preemptors():
                self._found = found
        if quotas:
            if self._reservations:
                self._reservations.note_start(quotas)
            if self._candidates.holds.release(quotas):
                self._found = None
        return STARTED

    def _without_deferred(self, unit: Unit) -> list[Node] | None:
        """The nodes with room for a member that are not deferred. None if no node is."""
        if not (deferred := self._candidates.deferred.nodes):
            return None
        with_room = nodes_with_room(unit.shape.members or (unit.shape,), self._partition.present)
        return sorted(set(with_room) - deferred.keys())

    def _plan(self, gang: Gang, pending_class: PendingClass | None, only: list[Node] | None) -> Plan | Outcome | None:
        partition, shape = self._partition, gang.shape
        plan = Plan.behind(partition.node_set, self._reserved, gang, partition.now)
        if pending_class and pending_class.slot is not None:
            before, bit = self._failures.no_room, 1 << pending_class.slot
            places = self._failures.count_places(pending_class, plan)
            if self._failures.no_room != before:
                self._found = None
                if self._failures.no_room & bit:
                    return RULED_OUT
            # The order of domains goes by all that is free in them.
            has_domains = shape.same or shape.tied_by or gang.rules.levels
            if places and only is None and len(shape.members) == 1 and not has_domains:
                only = places.nodes_for(bit)
        plan.candidate_nodes = only
        return plan_unit(partition, gang, plan)

    def _regroup(self) -> None:
        regroup_changed(self._partition)
        if self._reservations:
            self._reservations.forget_ranks()

    def _best_node(self, task: Task, slot: int | None, only: list[Node] | None) -> Fit | None:
        partition, reserved = self._partition, self._reserved
        nodes = slot is not None and self._candidates.nodes_for(slot)
        # On a full cluster there is seldom a choice. On a node with devices, the node order also chooses those.
        if nodes and len(nodes) == 1 and (node := nodes[0]).machine is None:
            is_bound = node in reserved or reserved.with_constraints
            return (self._reserving().plan_for(task) if is_bound else partition.present).admits(task.shape, node)
        plan = self._reserving().plan_for(task) if reserved else None
        if nodes or only is not None:
            plan = (plan or partition.present).copy()
            plan.candidate_nodes = nodes or only
        return partition.choice.best(task.shape, plan)

    def _start_task(self, task: Task, fit: Fit) -> None:
        partition = self._partition
        partition.pending.withdraw(task)
        partition.allocate(task, fit[0], fit[1])
        begin(partition, task, partition.now)
        partition.pending.rerank(task.job, True)
        if self._found or (self._index.may_preempt and self._retries_preemptors()):
            self._found = None

    def _hold_back(self, pending_class: PendingClass, reservation: QuotaReservation) -> None:
        """All the candidates rank behind the class in hand, so the reservation binds them too."""
        self._found, reservations = None, self._reserving()
        self._find()
        held = reservations.also_held_back(reservation, pending_class, self._candidates.startable)
        if reservations.outlasts_the_round(reservation, pending_class.leaf):
            self._candidates.holds.add(held, reservation)
        else:
            self._failures.held |= held
