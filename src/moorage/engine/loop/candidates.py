"""Which indexed classes need a visit. A class is ruled out by what has stopped it, until that changes."""

from collections.abc import Collection
from functools import reduce
from math import inf
from operator import or_

from moorage.engine.backfill.feasibility import Feasibility
from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.loop.closed_domains import ClosedDomains
from moorage.engine.loop.deferred_nodes import DeferredNodes
from moorage.engine.loop.gang_capacity import GangCapacity
from moorage.engine.loop.preemptors import Preemptors
from moorage.engine.loop.quota_holds import QuotaHolds
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import smallest_member
from moorage.engine.pending.quota_refusals import QuotaRefusals
from moorage.engine.state.node import Node
from moorage.engine.state.reservation import NOTHING_RESERVED, Reservation, ReservedNodes
from moorage.engine.vectors import Vector, largest_of

MAX_OPEN_NODES = 24
"""Past so many, trying classes again costs less than asking each node after each start."""
MAX_NODES_ASKED = 200
MAX_NODES_LISTED = 1000
MAX_ROOMS = 16


class Candidates:
    """Each attribute is a set of classes with a known obstacle. Forgetting one is always safe: it costs a visit."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._index = index = partition.pending.index
        self.refusals = QuotaRefusals(index)
        self.feasibility = Feasibility(partition)
        self.gang_capacity = GangCapacity(partition)

        self.no_room: Bitmap = 0
        """They fit on no node, unless on an open or a deferred one."""
        self.open_nodes: dict[Node, None] = {}
        """Nodes that have changed, or whose free capacity is reserved."""
        self.deferred = DeferredNodes()
        self.no_node: Bitmap = 0
        """An inter-task rule of theirs closes every node, whatever is free."""
        self.kept_out: Bitmap = 0
        """The classes with no room that may lack it only because of an inter-task rule."""
        self.barred: Bitmap = 0
        """The classes with no room that another task's anti-affinity may keep out."""
        self.closed = ClosedDomains()
        self.no_member_fits: Bitmap = 0
        """Gangs with a timeout of which not even one member could start."""
        self.behind_timeout: Bitmap = 0
        """Gangs with a timeout in a leaf where another gang's is running."""
        self._members = index.column(smallest_member)
        self.fitting = self._members.fitting
        """The classes of which a member may fit in so much."""
        self.preemptors = Preemptors(partition, self.fitting, self.closed)
        self.holds = QuotaHolds(index)
        self._startable_by_node: dict[Node, tuple[Vector, Reservation | None, Bitmap]] = {}
        """For this round, with what was free and reserved on each open node."""

        self._largest_rooms: tuple[object, list[Vector] | None] = None, None
        """What is free on the emptiest nodes, with the state in which it was."""

        self.startable: Bitmap = 0
        """The latest candidates that may start without preempting."""

    def find(self, reserved: ReservedNodes, stopped: Bitmap) -> Bitmap:
        """The classes that may start, preempt or begin a timeout. Those in `stopped` cannot start in this round."""
        index = self._index
        if index.has_grown:
            index.has_grown = False
            self._startable_by_node.clear()
            self.catch_up()
        startable = index.all
        if stopped := stopped | self.no_node | self.holds.all | self.refusals.all:
            startable ^= startable & stopped
        if no_room := startable & self.no_room:
            fitting = 0
            for node in self.open_nodes:
                fitting |= self._startable_on(node, reserved)
            startable ^= no_room ^ (no_room & fitting)
        found = self.startable = startable
        if index.may_preempt:
            watch = self.preemptors.watch
            preemptors = except_for(index.may_preempt, self.refusals.beyond_preemption | self.preemptors.ruled_out())
            # A start would only give the watch more to work out, so it is not asked while one may come first.
            if preemptors & watch.classes and (not startable or watch.is_up_to_date()):
                preemptors = except_for(preemptors, watch.ruled_out())
            found |= preemptors
        if index.has_gang_timeout:
            found |= except_for(index.has_gang_timeout, self.no_member_fits | self.behind_timeout)
        return found

    def nodes_for(self, slot: int) -> list[Node] | None:
        """For one of the latest candidates: the only nodes that it could fit on, if those are known."""
        if not self.no_room & (bit := 1 << slot):
            return None
        nodes = []
        for node, (_, _, fitting) in self._startable_by_node.items():
            if fitting & bit:
                nodes.append(node)
        return nodes

    def only_for(self, nodes: Collection[Node]) -> Bitmap:
        """Of the latest candidates, those that could fit on none but these open nodes."""
        elsewhere = [fitting for node, (_, _, fitting) in self._startable_by_node.items() if node not in nodes]
        return except_for(self.no_room & self.startable, reduce(or_, elsewhere, 0))

    def exclude(self, classes: Bitmap, node: Node, scope: str) -> None:
        """An inter-task rule keeps them off an open node, and off the others of its domain."""
        self.closed.close(classes, node, scope)
        if known := self._startable_by_node.get(node):
            free, reservation, fitting = known
            self.kept_out |= classes & fitting
            self._startable_by_node[node] = free, reservation, except_for(fitting, classes)

    def catch_up(self) -> None:
        """With the classes that have been added to the index."""
        index = self._index
        if index.recycled:
            self.forget(index.recycled)
            index.recycled = 0

    def forget(self, slots: Bitmap) -> None:
        self.retry_nodes(slots)
        self.refusals.forget(slots)
        self.gang_capacity.forget(slots)
        self.behind_timeout = except_for(self.behind_timeout, slots)
        self.closed.by_scope.clear()
        self.holds.forget(slots)
        self.preemptors.forget(slots)
        self.preemptors.limit.forget(slots)

    def retry_nodes(self, slots: Bitmap) -> None:
        """Forget what nodes have had against these classes."""
        self.no_room = except_for(self.no_room, slots)
        self.retry_rules(slots, 0)
        self.feasibility.forget(slots)

    def retry_rules(self, anywhere: Bitmap, on_open_nodes: Bitmap) -> None:
        """Inter-task rules may now admit these classes."""
        if anywhere:
            self.no_room = except_for(self.no_room, anywhere & self.kept_out)
            self.kept_out = except_for(self.kept_out, anywhere)
            self.barred = except_for(self.barred, anywhere)
            self.preemptors.watch.classes = except_for(self.preemptors.watch.classes, anywhere)
        slots = anywhere | on_open_nodes
        self.no_node = except_for(self.no_node, slots)
        self.no_member_fits = except_for(self.no_member_fits, slots)
        # What would fit once our tasks had ended can stop doing so by an end only if it follows other tasks.
        self.feasibility.forget(slots & (self.feasibility.infeasible | self._index.rules.following_any()))

    def open(self, nodes: Collection[Node]) -> None:
        """A round begins, and these may have gained capacity."""
        self._startable_by_node.clear()
        open_nodes = self.open_nodes
        if len(nodes) + len(open_nodes) > MAX_NODES_ASKED:
            self.no_room = self.no_member_fits = 0
            open_nodes.clear()
            self.deferred.nodes.clear()
            return
        for node in nodes:
            open_nodes[node] = None
            self.deferred.nodes.pop(node, None)
            if self.no_member_fits:
                self.no_member_fits = except_for(self.no_member_fits, self.fitting(node.free))
        if len(open_nodes) > MAX_OPEN_NODES:
            self.close_nodes(NOTHING_RESERVED, 0)

    def close_nodes(self, reserved: ReservedNodes, failed: Bitmap) -> None:
        """A round has ended, in which the classes in `failed` found no room. Only reserved nodes stay open."""
        if self._index.has_grown:
            self._startable_by_node.clear()
            self.catch_up()
        nodes, self.open_nodes = self.open_nodes | dict.fromkeys(reserved) if failed else self.open_nodes, {}
        no_room = self.no_room & self._index.all
        for node in nodes if no_room else ():
            if fitting := no_room & self._startable_on(node, NOTHING_RESERVED):
                if node not in reserved:
                    self.no_room = except_for(self.no_room, except_for(fitting, failed))
                elif except_for(fitting, self.refusals.all):
                    self.open_nodes[node] = None
                else:
                    self.no_room = except_for(self.no_room, fitting)
        if reserved:
            self.deferred.take_from(self.open_nodes, reserved, self._partition.now)

    def roomless(self, reserved: ReservedNodes) -> Bitmap:
        """The classes that fit on no node, even with its reserved room."""
        roomless = self._beside_reservations(except_for(self.no_room, self.kept_out | self.barred), reserved)
        # A class that a rule or a quota has stopped has not shown whether any node has room for it.
        if untested := (self.kept_out | self.no_node | self.refusals.all) & self._index.may_preempt:
            roomless |= except_for(untested, self._fitting_some_node())
        return roomless

    def unable_to_start(self, reserved: ReservedNodes) -> Bitmap:
        """The classes that fit on no node, even with its reserved room, or only where an inter-task rule forbids."""
        return self.no_node | self._beside_reservations(self.no_room, reserved, self.closed)

    def _beside_reservations(
        self, no_room: Bitmap, reserved: ReservedNodes, closed: ClosedDomains | None = None
    ) -> Bitmap:
        pools, spec_version = self._index.pools, self._partition.node_set.spec_version
        for node in self.open_nodes | reserved | self.deferred.nodes:
            if fitting := no_room & self.fitting(node.free):
                no_room ^= pools.allowed_on(
                    node, fitting ^ closed.among(fitting, node) if closed else fitting, spec_version
                )
        return no_room

    def _fitting_some_node(self) -> Bitmap:
        partition, nodes = self._partition, self._partition.node_set.by_name()
        if (state := (partition.allocations, partition.node_set.change_seq)) != self._largest_rooms[0]:
            rooms = largest_of([node.free for node in nodes], MAX_ROOMS) if len(nodes) <= MAX_NODES_LISTED else None
            self._largest_rooms = state, rooms
        return -1 if (rooms := self._largest_rooms[1]) is None else reduce(or_, map(self.fitting, rooms), 0)

    def _startable_on(self, node: Node, reserved: ReservedNodes) -> Bitmap:
        known, reservation = self._startable_by_node.get(node), reserved.get(node)
        if known and known[0] == node.free and known[1] is reservation:
            return known[2]
        if fitting := self._members.fitting(node.free):
            # What is withheld from tasks that end late may still serve those that end in time.
            if reservation and fitting != (
                beside := self._members.fitting(node.free - reservation.withheld(node, inf)[0])
            ):
                fitting &= beside | self._index.maybe_ending_within(reservation.start - self._partition.now)
            fitting = self._index.pools.allowed_on(node, fitting, self._partition.node_set.spec_version)
            if self.closed.by_scope and (kept_out := self.closed.among(fitting, node)):
                self.kept_out |= kept_out
                fitting ^= kept_out
        self._startable_by_node[node] = node.free, reservation, fitting
        return fitting
