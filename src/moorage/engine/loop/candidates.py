"""Which indexed classes need a visit. A class is ruled out by what has stopped it, until that changes."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from math import inf

from moorage.engine.backfill.feasibility import Feasibility
from moorage.engine.backfill.quota_reservations import QuotaReservation
from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.loop.victim_watch import VictimWatch
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import smallest_member
from moorage.engine.pending.quota_refusals import QuotaRefusals
from moorage.engine.state.node import Node
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import Quota
from moorage.engine.state.reservation import NOTHING_RESERVED, ReservedNodes
from moorage.engine.vectors import ALL, Types, Vector, join, split

MAX_OPEN_NODES = 24
"""Past so many, trying classes again costs less than asking each node after each start."""
MAX_NODES_ASKED = 200


@lru_cache(maxsize=4096)
def _divided(free: Vector, parts: int) -> Vector:
    return join([amount // parts for amount in split(free)])


class Candidates:
    """Each attribute is a set of classes with a known obstacle. Forgetting one is always safe: it costs a visit."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._index = index = partition.pending.index
        self.refusals = QuotaRefusals(index)
        self.feasibility = Feasibility(partition)

        self.no_room: Bitmap = 0
        """They fit on no node, unless on one of the open nodes."""
        self.open_nodes: dict[Node, None] = {}
        """Nodes that have changed, or whose free capacity is reserved."""
        self.no_node: Bitmap = 0
        """An inter-task rule of theirs closes every node, whatever is free."""
        self.barred: Bitmap = 0
        """The classes with no room that another task's anti-affinity may keep out."""
        self.no_member_fits: Bitmap = 0
        """Gangs with a timeout of which not even one member could start."""
        self.behind_timeout: Bitmap = 0
        """Gangs with a timeout in a leaf where another gang's is running."""
        self._no_victims: dict[Types | Queue, Bitmap] = {}
        """By what must change before they try again."""
        self.victim_watch = VictimWatch(partition, self.fitting)
        self._held: dict[Quota, tuple[Bitmap, QuotaReservation]] = {}
        """The classes that each quota's reservation holds back, with that reservation."""
        self.all_held: Bitmap = 0
        self._startable_by_node: dict[Node, tuple[Vector, Bitmap]] = {}
        """For this round, with what was free on each open node."""
        self._members = index.column(smallest_member)

        self.startable: Bitmap = 0
        """The latest candidates that may start without preempting."""

    def find(self, reserved: ReservedNodes, passed: Bitmap, held: Bitmap) -> Bitmap:
        """The classes that may start, preempt or begin a timeout, but for those that this round has stopped."""
        index = self._index
        if index.has_grown:
            index.has_grown = False
            self._startable_by_node.clear()
        self.catch_up()
        startable = except_for(index.all, self.refusals.all | self.all_held | self.no_node | passed | held)
        if no_room := startable & self.no_room:
            startable ^= no_room
            fitting = 0
            for node in self.open_nodes:
                free, on_node = self._startable_by_node.get(node) or (None, 0)
                if free != node.free or (on_node and node in reserved):
                    on_node = self._startable_on(node, reserved)
                    self._startable_by_node[node] = node.free, on_node
                fitting |= on_node
            startable |= no_room & fitting
        found = self.startable = startable
        if index.may_preempt:
            ruled_out = self.refusals.beyond_preemption
            for failed in self._no_victims.values():
                ruled_out |= failed
            if except_for(index.may_preempt, ruled_out) & self.victim_watch.classes:
                ruled_out |= self.victim_watch.ruled_out()
            found |= except_for(index.may_preempt, ruled_out)
        if index.has_gang_timeout:
            found |= except_for(index.has_gang_timeout, self.no_member_fits | self.behind_timeout)
        return found

    def only_node(self, slot: int) -> Node | None:
        """For one of the latest candidates: the one node that it could fit on, if that is known."""
        bit, only = 1 << slot, None
        for node, (_, fitting) in self._startable_by_node.items() if self.no_room & bit else ():
            if fitting & bit:
                if only:
                    return None
                only = node
        return only

    def catch_up(self) -> None:
        """With the classes that have been added to the index."""
        index = self._index
        if index.recycled:
            self.forget(index.recycled)
            index.recycled = 0

    def forget(self, slots: Bitmap) -> None:
        self.retry_nodes(slots)
        self.refusals.forget(slots)
        self.behind_timeout = except_for(self.behind_timeout, slots)
        self.release_quotas([quota for quota, (held, _) in self._held.items() if held & slots])

    def retry_nodes(self, slots: Bitmap) -> None:
        """Forget what nodes have had against these classes."""
        kept = ~slots
        self.no_room &= kept
        self.no_node &= kept
        self.barred &= kept
        self.no_member_fits &= kept
        self.feasibility.forget(slots)
        self.victim_watch.classes &= kept
        self._no_victims = {key: rest for key, failed in self._no_victims.items() if (rest := failed & kept)}

    def open(self, nodes: Collection[Node]) -> None:
        """A round begins, and these may have gained capacity."""
        self._startable_by_node.clear()
        if len(nodes) + len(self.open_nodes) > MAX_NODES_ASKED:
            self.no_room = self.no_member_fits = 0
            self.open_nodes.clear()
            return
        if self.no_member_fits:
            for node in nodes:
                self.no_member_fits = except_for(self.no_member_fits, self.fitting(node.free))
        self.open_nodes.update(dict.fromkeys(nodes))
        if len(self.open_nodes) > MAX_OPEN_NODES:
            self.close_nodes(NOTHING_RESERVED, 0)

    def close_nodes(self, reserved: ReservedNodes, failed: Bitmap) -> None:
        """A round has ended, in which the classes in `failed` found no room. Only reserved nodes stay open."""
        self.catch_up()
        if self._index.has_grown:
            self._startable_by_node.clear()
        nodes, self.open_nodes = self.open_nodes | dict.fromkeys(reserved) if failed else self.open_nodes, {}
        no_room = self.no_room & self._index.all
        for node in nodes if no_room else ():
            free, fitting = self._startable_by_node.get(node) or (None, 0)
            if free != node.free or node in reserved:
                fitting = self._startable_on(node, NOTHING_RESERVED)
            if fitting := no_room & fitting:
                if node in reserved and except_for(fitting, self.refusals.all):
                    self.open_nodes[node] = None
                else:
                    self.no_room = except_for(self.no_room, except_for(fitting, failed))

    def fitting(self, free: Vector) -> Bitmap:
        """The classes of which a member may fit in so much."""
        return self._members.fitting(free)

    def fitting_on(self, node: Node, reserved: ReservedNodes, parts: int = 1) -> Bitmap:
        """The classes of which so many members may fit on a node, beside what is withheld from tasks that end late."""
        fitting = self._members.fitting(node.free if parts == 1 else _divided(node.free, parts))
        if fitting and node in reserved:
            reservation = reserved[node]
            spare = node.free - reservation.withheld(node, inf)[0]
            beside = self._members.fitting(spare if parts == 1 else _divided(spare, parts))
            if fitting != beside:
                fitting &= beside | self._index.maybe_ending_within(reservation.start - self._partition.now)
        return fitting

    def found_no_victims(self, classes: Bitmap, until: Types | Queue) -> None:
        self._no_victims[until] = self._no_victims.get(until, 0) | classes

    def retry_preemption(self, types: Types, queues: Collection[Queue]) -> bool:
        """Tasks with these types have come or gone, and these queues use less. Says whether any class cares."""
        concerned: list[Types | Queue]
        concerned = [key for key in self._no_victims if isinstance(key, int) and (key & types or types == ALL)]
        if types == ALL:
            self.victim_watch.classes = 0
        elif self.victim_watch.classes:
            self.victim_watch.note_usage(queues)
        for key in [*concerned, *queues]:
            self._no_victims.pop(key, None)
        return bool(concerned or types)

    def is_without_victims(self, classes: Bitmap) -> bool:
        if any(failed & classes for failed in self._no_victims.values()):
            return True
        return bool(self.victim_watch.classes & classes and self.victim_watch.ruled_out() & classes)

    def roomless(self, reserved: ReservedNodes) -> Bitmap:
        """The classes that fit on no node, even with its reserved room."""
        roomless = except_for(self.no_room, self.barred)
        for node in *self.open_nodes, *reserved:
            roomless = except_for(roomless, self.fitting(node.free))
        return roomless

    def lacks_victims(self) -> bool:
        return bool(self._no_victims or self.victim_watch.classes)

    def hold(self, classes: Bitmap, reservation: QuotaReservation) -> None:
        """They stay behind it until it expires or loses its holder, or the quota's usage or classes change."""
        quota = reservation.quota
        self._held[quota] = self._held.get(quota, (0, None))[0] | classes, reservation
        self.all_held |= classes
        self._index.watched.setdefault(quota, False)

    def release_quotas(self, quotas: Iterable[Quota]) -> None:
        for quota in quotas:
            if quota in self._held:
                self.all_held = except_for(self.all_held, self._held.pop(quota)[0])
                del self._index.watched[quota]

    def release_changed_quotas(self, now: float) -> bool:
        """Says whether any classes have been released."""
        self._index.catch_up()
        watched = self._index.watched
        changed = [
            quota
            for quota, (_, reservation) in self._held.items()
            if watched[quota] or reservation.expiry <= now or reservation.has_lost_holder()
        ]
        self.release_quotas(changed)
        return bool(changed)

    def next_expiry(self) -> float:
        return min([reservation.expiry for _, reservation in self._held.values()], default=inf)

    def _startable_on(self, node: Node, reserved: ReservedNodes) -> Bitmap:
        fitting = self.fitting_on(node, reserved)
        return fitting and fitting & self._index.pools.allowed_on(node, self._partition.node_set.spec_version)
