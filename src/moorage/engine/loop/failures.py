"""What one class's lack of room says about others, so that thousands of unlike ones are ruled out by a few visits."""

from math import inf

from moorage.engine.bitmaps.slots import Bitmap
from moorage.engine.constraints.conflicts import ReservedDomains
from moorage.engine.constraints.filters import Filter
from moorage.engine.loop.candidates import Candidates
from moorage.engine.loop.gang_capacity import GangPlaces, SharedRule
from moorage.engine.loop.single_rules import SingleRule, single_rules
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import by_shape, smallest_member
from moorage.engine.pending.classes import PendingClass
from moorage.engine.pending.rule_index import ALL_MEMBERS, MOST_MEMBERS
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.reservation import ReservedNodes
from moorage.engine.state.shapes import Shape, most_numerous

MIN_CANDIDATES_GENERALISED = 4
"""With fewer candidates left, visiting each costs less than working out which of them must fail too."""


class Failures:
    """For one round. `plan` is always the present as the failed class sees it, behind the reservations so far."""

    def __init__(self, partition: Partition, candidates: Candidates) -> None:
        self._partition = partition
        self._candidates = candidates
        self.no_room: Bitmap = 0
        self.held: Bitmap = 0
        """Classes that a reservation holds back for this round only."""
        self._counted: dict[GangPlaces, object] = {}
        """What the latest count of each went by."""

    def add(self, pending_class: PendingClass, plan: Plan, generalise: bool) -> None:
        partition, candidates, shape = self._partition, self._candidates, pending_class.shape
        assert pending_class.slot is not None
        index, failed, has_room = partition.pending.index, 1 << pending_class.slot, True
        if generalise and candidates.startable.bit_count() >= MIN_CANDIDATES_GENERALISED:
            if shape.members and self._lacks_places(shape, failed, plan.reserved):
                return
            # A task that is a candidate for an open node has the capacity there.
            alike = 0 if shape.members or candidates.no_room & failed else self._without_capacity(shape, plan)
            no_shorter = self._no_shorter(pending_class, plan)
            if has_room := not alike:
                alike = index.grouping(by_shape)[shape]
                if shape.has_constraints:
                    self._share_rules(pending_class, plan, no_shorter)
            failed |= alike & no_shorter
        rules = [member.constraints for member in shape.members or (shape,)]
        if has_room and plan.reserved.with_constraints and any(map(plan.reserved_domains, rules)):
            self.held |= failed
            return
        inter_task = partition.node_set.inter_task
        self._rule_out(failed, by_a_rule=has_room and bool(shape.has_constraints or inter_task.barred))
        if has_room and inter_task.barred and any(map(inter_task.is_barred_by_others, rules)):
            candidates.barred |= failed

    def count_places(self, gang: PendingClass, plan: Plan) -> GangPlaces | None:
        """Before a gang is planned, rule out the gangs that are known to lack places. Returns its known places."""
        assert gang.slot is not None
        shape, bit, candidates = gang.shape, 1 << gang.slot, self._candidates
        places = candidates.gang_capacity.known(shape, min(shape.places), bit)
        if places and self._count(places, shape, plan.reserved) & bit:
            return places
        if (
            candidates.kept_out & bit
            and shape.has_constraints
            and candidates.startable.bit_count() >= MIN_CANDIDATES_GENERALISED
        ):
            self._share_rules(gang, plan, self._no_shorter(gang, plan))
        return places

    def _no_shorter(self, pending_class: PendingClass, plan: Plan) -> Bitmap:
        """The classes that the reservations bind at least as much."""
        if any(reservation.start < inf for reservation in plan.reserved.values()):
            return self._partition.pending.index.lasting_at_least(pending_class.time_limit)
        return -1

    def _count(self, places: GangPlaces, shape: Shape, reserved: ReservedNodes) -> Bitmap:
        """Rule out and return the candidates that are short of places."""
        state = shape.same, self._partition.allocations, len(reserved)
        if self._counted.get(places) == state:
            return 0
        self._counted[places] = state
        return self._rule_out(places.short(shape.same, reserved, self._candidates.startable), by_a_rule=False)

    def _rule_out(self, classes: Bitmap, by_a_rule: bool) -> Bitmap:
        self.no_room |= classes
        self._candidates.no_room |= classes
        if by_a_rule:
            self._candidates.kept_out |= classes
        return classes

    def _lacks_places(self, gang: Shape, bit: Bitmap, reserved: ReservedNodes) -> bool:
        capacity = self._candidates.gang_capacity
        return any(
            self._count(capacity.for_gang(gang, position, bit), gang, reserved) & bit
            for position, (size, _) in gang.places.items()
            if size
        )

    def _without_capacity(self, shape: Shape, plan: Plan) -> Bitmap:
        """If no node has enough free for the task, whatever else they lack: the classes that need no less.

        If only the nodes of its pool are full, the classes of that pool.
        """
        index, node_set = self._partition.pending.index, self._partition.node_set
        pool, has_room_elsewhere = node_set.pool_of(shape), False

        def has_room(node: Node) -> bool:
            nonlocal has_room_elsewhere
            has_room_elsewhere |= (fits := shape.fits(plan.free(node)))
            return fits and node in pool

        if node_set.any_with_room(shape, has_room):
            return 0
        return index.column(smallest_member).at_least(shape.need) & (
            index.pools[shape] if has_room_elsewhere else index.all
        )

    def _share_rules(self, pending_class: PendingClass, plan: Plan, no_shorter: Bitmap) -> None:
        """Rule out the classes that share an inter-task rule with it, wherever that rule closes nodes."""
        index, inter_task = self._partition.pending.index, self._partition.node_set.inter_task
        shape, candidates = pending_class.shape, self._candidates
        member = most_numerous(shape.members) if shape.members else shape
        if member.constraints is None or pending_class.first().spec.claims or inter_task.filter_for(None):
            return
        assert pending_class.slot is not None
        bit = 1 << pending_class.slot
        for members in (ALL_MEMBERS, MOST_MEMBERS) if len(shape.members) > 1 else (ALL_MEMBERS,):
            for rule in single_rules(member.constraints, members, index.rules, inter_task):
                if inter_task.lacks_a_volume(rule.constraints):
                    candidates.no_node |= rule.classes
                elif rule.classes & bit and rule.classes & candidates.startable != bit:
                    self._share_rule(rule, shape, bit, plan, no_shorter)

    def _share_rule(self, rule: SingleRule, shape: Shape, bit: Bitmap, plan: Plan, no_shorter: Bitmap) -> None:
        if excludes := self._partition.node_set.inter_task.filter_for(rule.constraints):
            self._rule_out(self._kept_out(rule, excludes, shape, bit, plan, is_lasting=True), by_a_rule=True)
            if plan.reserved.with_constraints and (closed := plan.reserved_domains(rule.constraints)):
                both = Filter([*excludes.checks, ReservedDomains(closed)])
                self.held |= self._kept_out(rule, both, shape, bit, plan, is_lasting=False) & no_shorter

    def _kept_out(
        self, rule: SingleRule, excludes: Filter, shape: Shape, bit: Bitmap, plan: Plan, is_lasting: bool
    ) -> Bitmap:
        """The classes for which the rule closes too many of the nodes that have capacity."""
        candidates, index, node_set = self._candidates, self._partition.pending.index, self._partition.node_set
        closed = list(filter(excludes, candidates.open_nodes)) if rule.members == ALL_MEMBERS else []
        for node in closed if is_lasting else ():
            candidates.exclude(rule.sharing([node]), node, rule.scope)
        if shape.members:
            return self._short_under(rule, excludes, shape, bit, plan.reserved)
        if candidates.no_room & bit:
            return 0 if is_lasting else rule.sharing(closed) & candidates.only_for(closed)
        pool = node_set.pool_of(shape)
        if node_set.any_with_room(shape, lambda node: node in pool and not excludes(node)):
            return 0
        sharing = rule.sharing(pool) & index.pools[shape]
        if is_lasting and all(map(excludes, pool)):
            candidates.no_node |= sharing
            return sharing
        return sharing & index.column(smallest_member).at_least(shape.need)

    def _short_under(
        self, rule: SingleRule, excludes: Filter, gang: Shape, bit: Bitmap, reserved: ReservedNodes
    ) -> Bitmap:
        shared, short = SharedRule(excludes, rule.scope if rule.apart & bit else None), 0
        among = self._candidates.startable & (rule.apart if shared.scope else rule.classes)
        for position, (size, _) in gang.places.items():
            if size and not short & bit and (rule.members == ALL_MEMBERS or position == min(gang.places)):
                places = self._candidates.gang_capacity.for_gang(gang, position, bit)
                short |= places.short(gang.same, reserved, among & rule.sharing(places.by_node), shared)
        return short
