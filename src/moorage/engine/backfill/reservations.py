"""Who holds a reservation in one round, and whom it binds.

Reservations follow from the order and are not owned, so each round has its own. They are made only when a unit that
ranks behind their holders fits beside those made so far.
"""

from collections.abc import Collection

from moorage.engine.backfill.feasibility import Feasibility, is_feasible
from moorage.engine.backfill.node_reservations import NodeReservations
from moorage.engine.backfill.quota_reservations import QuotaReservation, refusing_earlier, reserve_quota
from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import by_types
from moorage.engine.pending.classes import PendingClass, QueueHeap, SortKey
from moorage.engine.pending.quota_refusals import QuotaRefusals
from moorage.engine.state.jobs import Unit
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.quota import Quota, first_refusing
from moorage.engine.state.shapes import Shape

Rank = list[SortKey]

MAX_CONSIDERED = 12
"""After so many classes, a round considers only those that compete with the unit in hand, and so many at a time."""


class Reservations:
    def __init__(
        self,
        partition: Partition,
        refusals: QuotaRefusals,
        feasibility: Feasibility,
        binding: bool = True,
        only_competitors: bool = False,
    ) -> None:
        self._partition = partition
        self._index = partition.pending.index
        self._refusals = refusals
        self._feasibility = feasibility
        self.nodes = NodeReservations(partition, binding)
        self._considered = MAX_CONSIDERED if only_competitors else 0
        self._ahead_of_all: list[Unit] = []
        """The units that go before all pending classes and have yet to reserve their nodes."""
        self._plans: dict[tuple[float, float | None], Plan] = {}
        self._settled: Bitmap = 0
        """Classes that have had their turn to reserve nodes, or will get none."""
        self._unconsidered: tuple[Bitmap, Rank] = 0, []
        """Classes that were behind the latest unit in hand, and the rank of their first. Starts only move them back."""
        self._claimed: dict[QueueHeap, dict[Node, None]] = {}
        """The nodes that each leaf's holders could use."""
        self.lasting_holds: list[tuple[Bitmap, QuotaReservation]] = []
        """Classes that were found held back when their turn came to reserve nodes. The owner may take them out."""
        self._for_refused: dict[Quota, QuotaReservation] = {}
        self._for_nodes: dict[Quota, QuotaReservation] = {}

    def plan_for(self, unit: Unit) -> Plan:
        """The present as a unit behind the reservations so far sees it."""
        partition = self._partition
        if (key := (partition.now, unit.spec.time_limit)) not in self._plans:
            self._plans[key] = Plan.behind(partition.node_set, self.nodes.by_node, unit, partition.now)
        return self._plans[key]

    def put_ahead_of_all(self, unit: Unit) -> None:
        """Have a unit that cannot start reserve before any pending class."""
        quotas, needs_slot = unit.job.limiting_quotas, not unit.job.counts_as_running
        if not first_refusing(quotas, unit.shape, needs_slot):
            self._ahead_of_all.append(unit)
        # What runs must be able to finish, or `maxapplications` would never admit the unit.
        elif not (needs_slot and any(map(Quota.has_no_slot, quotas))) and is_feasible(self._partition, unit):
            self._reserve_quotas(unit)

    def note_start(self, quotas: tuple[Quota, ...]) -> None:
        """With more in use, a quota may refuse a unit that ranks ahead of its holder, or admit the holder later."""
        for quota in quotas:
            self._for_refused.pop(quota, None)

    def forget_ranks(self) -> None:
        """Units have been enqueued, which can move a job or a queue forward."""
        self._unconsidered = 0, []

    def reserve_nodes(
        self, ahead_of: Rank | None, passed_by: Bitmap = 0, nodes: Collection[Node] = (), quotas: Collection[Quota] = ()
    ) -> bool:
        """For the holders ahead of a rank, where nothing can start, or for all. Says whether any is new.

        `passed_by` has classes that are known not to be ahead of it, or to be held back by a quota. `nodes` and
        `quotas` are what the unit of that rank would take.
        """
        index, now, made = self._index, self._partition.now, len(self.nodes.by_unit)
        while self._ahead_of_all:
            unit = self._ahead_of_all.pop(0)
            if not self.nodes.is_exhausted(pool := self._partition.node_set.pool_of(unit.shape)):
                self._reserve_nodes(unit, pool)
        eligible, on_nodes, last = except_for(index.may_reserve, passed_by), None, 0
        while eligible := except_for(eligible, self._feasibility.infeasible | self._refusals.all | self._settled):
            if nodes and self._considered >= MAX_CONSIDERED:
                if on_nodes is None:
                    on_nodes, last = self._able_to_use(nodes, eligible), self._considered + MAX_CONSIDERED
                eligible = self._competitors(eligible, on_nodes, nodes, quotas)
                if not eligible or self._considered == last:
                    break
            if (
                ahead_of is not None
                and ahead_of <= self._unconsidered[1]
                and not except_for(eligible, self._unconsidered[0])
            ):
                break
            first = index.first(eligible, now)
            rank = first.rank(now)
            if ahead_of is not None and rank >= ahead_of:
                self._unconsidered = eligible, rank
                break
            self._consider(first, rank, eligible)
            # The leaves that are left rank behind the one that the rank is in.
            if ahead_of and rank[:-1] == ahead_of[:-1] and self._is_settled(first.leaf):
                break
        return len(self.nodes.by_unit) > made

    def holding_back(self, unit: Unit, rank: Rank, was_passed_over: bool = False) -> QuotaReservation | None:
        """A reservation on one of the unit's quotas that it would be in the way of.

        One that was made after the unit had been passed over may have a holder that ranks behind it.
        """
        partition = self._partition
        for quota in unit.job.limiting_quotas:
            if quota not in self._for_refused and quota.short(partition.shapes.largest, quota.used):
                self._reserve(quota, rank)
            if (held := self._for_nodes.get(quota)) and held.holds_back(partition, unit):
                return held
            held = self._for_refused.get(quota)
            if (
                held
                and held.holds_back(partition, unit)
                and not (was_passed_over and self._rank_of(held.holder) > rank)
            ):
                return held
        return None

    def also_held_back(self, reservation: QuotaReservation, held: PendingClass, behind: Bitmap) -> Bitmap:
        """A class that a reservation on a quota holds back, with those of the classes behind it that it does too."""
        assert held.slot is not None
        index, bit = self._index, 1 << held.slot
        if not (others := except_for(behind & index.by_quota[reservation.quota], bit)):
            return bit
        others = except_for(others, index.maybe_ending_within(reservation.start - self._partition.now))
        if reservation.returned is not None:
            return bit | index.exceeding(others, reservation.spare(), reservation.types)
        # The holder needs the last of `maxapplications`, which its own job's other classes would only share.
        own = sum([1 << each.slot for each in reservation.holder.job.entries_by_class if each.slot is not None])
        return bit | except_for(others & index.needs_slot, own)

    def outlasts_the_round(self, reservation: QuotaReservation, leaf: QueueHeap) -> bool:
        """Whether the holder stays ahead of what it holds back in a leaf, for as long as the quota's classes stay.

        Within one leaf the order changes only with its classes and usage, and with time for users who have tasks there.
        """
        quota, index, job = reservation.quota, self._index, reservation.holder.job
        is_leaf_max = quota is leaf.queue and not leaf.queue.children
        if reservation.is_for_nodes:
            return False
        if job.queue.order.ranks_users and not quota.user:
            return is_leaf_max and not job.queue.order.changes_with_time(job.user)
        return is_leaf_max or not except_for(index.by_quota[quota], index.order.in_leaf(leaf))

    def next_expiry(self) -> float:
        expiry = self.nodes.next_expiry
        for each in *self._for_refused.values(), *self._for_nodes.values():
            expiry = min(expiry, each.expiry)
        return expiry

    def _able_to_use(self, nodes: Collection[Node], among: Bitmap) -> Bitmap:
        others, spec_version = among, self._partition.node_set.spec_version
        for node in nodes:
            if not (others := others ^ self._index.pools.allowed_on(node, others, spec_version)):
                break
        return among ^ others

    def _competitors(
        self, among: Bitmap, on_nodes: Bitmap, nodes: Collection[Node], quotas: Collection[Quota]
    ) -> Bitmap:
        """The classes that could still reserve one of the nodes or quotas."""
        found = 0 if all(map(self.nodes.by_node.__contains__, nodes)) else on_nodes
        for quota in quotas:
            if quota not in self._for_nodes:
                found |= self._index.by_quota[quota]
        return among & found

    def _consider(self, pending_class: PendingClass, rank: Rank, eligible: Bitmap) -> None:
        """In each leaf the first class reserves, and so does the first that competes with no holder for a node."""
        index, node_set, shape = self._index, self._partition.node_set, pending_class.shape
        if pending_class.quotas and (quota := first_refusing(pending_class.quotas, shape, pending_class.needs_slot)):
            self._refusals.update(quota)
            return
        pool, leaf, unit = node_set.pool_of(shape), pending_class.leaf, pending_class.first()
        if self.nodes.is_exhausted(pool):
            self._considered += 1
            self._settled |= index.pools[shape]
        elif leaf in self._claimed and (shared := next(filter(self._claimed[leaf].__contains__, pool), None)):
            self._considered += 1
            self._settled |= index.order.in_leaf(leaf) & self._sharing(shape, shared, eligible)
        elif pending_class.quotas and (held := self.holding_back(unit, rank, was_passed_over=True)):
            # It waits for a quota, and would only keep a node idle.
            self._settled |= (classes := self.also_held_back(held, pending_class, eligible))
            if self.outlasts_the_round(held, leaf):
                self.lasting_holds.append((classes, held))
        elif self._feasibility.holds_for(pending_class):
            self._considered += 1
            self._claimed[leaf] = self._claimed[leaf] | pool if leaf in self._claimed else pool
            in_leaf = index.order.in_leaf(leaf)
            self._settled |= in_leaf if len(pool) == len(node_set.nodes) else in_leaf & index.pools[shape]
            if unit not in self.nodes.by_unit:
                self._reserve_nodes(unit, pool)
            if self.nodes.is_exhausted(pool):
                self._settled |= index.pools[shape]

    def _sharing(self, shape: Shape, node: Node, among: Bitmap) -> Bitmap:
        """Classes that have the node in their pools, as the shape has."""
        index, spec_version = self._index, self._partition.node_set.spec_version
        if shape.members:
            return index.pools[shape]
        alike = except_for(among & index.grouping(by_types)[shape.types], index.gangs)
        return index.pools[shape] | index.pools.allowed_on(node, alike, spec_version)

    def _is_settled(self, leaf: QueueHeap) -> bool:
        return (classes := self._index.order.in_leaf(leaf)) & self._settled == classes

    def _rank_of(self, unit: Unit) -> Rank:
        assert unit.job_entries
        return unit.job_entries.pending_class.rank(self._partition.now)

    def _reserve_nodes(self, unit: Unit, pool: dict[Node, None]) -> None:
        if reservation := self.nodes.reserve(unit, pool):
            for quota in unit.job.limiting_quotas:
                if quota not in self._for_nodes:
                    self._for_nodes[quota] = QuotaReservation(quota, unit, reservation.start, is_for_nodes=True)

    def _reserve_quotas(self, unit: Unit) -> None:
        """All of them, until the last that refuses the unit admits it."""
        partition, quotas = self._partition, unit.job.limiting_quotas
        found = [reserve_quota(partition, quota, unit) for quota in quotas if quota.short(unit.shape, quota.used)]
        if made := [each for each in found if each]:
            start, expiry = max(each.start for each in made), max(each.expiry for each in made)
            for quota in quotas:
                self._for_nodes.setdefault(quota, QuotaReservation(quota, unit, start, expiry, is_for_nodes=True))

    def _reserve(self, quota: Quota, ahead_of: Rank) -> None:
        """For the first class that this quota refuses. A class must get past a user's limit before a queue's."""
        index, refusals, now = self._index, self._refusals, self._partition.now
        if not index.may_reserve & index.by_quota[quota]:
            return
        refused = refusals.update(quota) & index.may_reserve
        while eligible := except_for(refused, refusals.before(quota.stage) | self._feasibility.infeasible):
            first = index.first(eligible, now)
            if first.rank(now) >= ahead_of:
                break
            if earlier := refusing_earlier(first.first(), quota):
                refusals.update(earlier)
            elif self._feasibility.holds_for(first):
                if reservation := reserve_quota(self._partition, quota, first.first()):
                    self._for_refused[quota] = reservation
                break
