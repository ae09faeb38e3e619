"""Which gangs have too little capacity, counted for all of them at once.

Each gang has a binary counter, stored across bitmaps: one bitmap for each binary digit. It starts as far below its
overflow as the gang has members. Each place for a member on a node adds one, so the gangs that could fit overflow.
A gang with several kinds of member can be counted once for each of its `Shape.places`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, reduce
from math import inf
from operator import or_

from msgspec import Struct

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.bitmaps.vector_index import VectorIndex
from moorage.engine.constraints.conflicts import domain_of
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import COUNTER_DIGITS, PlaceCount, PlaceSize, by_places, smallest_member
from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.node import Node, by_name
from moorage.engine.state.node_cache import BoundedCache, NodeCache
from moorage.engine.state.reservation import Reservation, ReservedNodes
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, Vector, join, one_of_each, rounded_down, split

MAX_PLACES_ON_A_NODE = 16
"""A gang with more places than this on one node is taken to fit."""
MAX_NODES_COUNTED = 100
"""Where more nodes have something free, only the gangs are counted that are about as large as the one in hand."""

Places = list[Bitmap]
"""The gangs that have room on a node for one member, those of two or more that have it for two, and so on."""


@lru_cache(maxsize=4096)
def _divided(free: Vector, parts: int) -> Vector:
    return join([amount // parts for amount in split(free)])


def _sizes(partition: Partition, position: int) -> VectorIndex[PendingClass]:
    return partition.pending.index.column(PlaceSize(position) if position else smallest_member)


class SharedRule(Struct):
    """An inter-task rule that the counted members of some gangs have."""

    excludes: Callable[[Node], object]
    scope: str | None
    """If it keeps them apart from one another, the scope of the domains that can each have only one."""

    def applied_to(self, by_node: dict[Node, Places]) -> Iterator[Places]:
        single: dict[str, list[Bitmap]] = {}
        for node, places in by_node.items():
            if places and not self.excludes(node):
                if self.scope and (domain := domain_of(node, self.scope)[1]) is not None:
                    single.setdefault(domain, []).append(places[0])
                else:
                    yield places
        yield from ([reduce(or_, each)] for each in single.values())


class GangPlaces:
    """The places for some gangs. It follows the nodes, but knows no gang that has come later."""

    def __init__(self, partition: Partition, position: int, gangs: Bitmap, nodes: Iterable[Node]) -> None:
        self.gangs = gangs
        self.position = position
        self._partition = partition
        self.sizes = _sizes(partition, position)
        self._counts = partition.pending.index.column(PlaceCount(position))
        self.spec_version = partition.node_set.spec_version
        self._change_seq = partition.node_set.change_seq
        self.by_node: dict[Node, tuple[NodeCache, Places]] = {}
        """Only the nodes that have any place, each with the state in which it had them."""
        self._beside: dict[Node, tuple[Reservation, NodeCache, Places]] = {}
        """The same for the capacity that a reservation leaves to tasks which end late."""
        self._read(nodes)

    def catch_up(self) -> None:
        node_set = self._partition.node_set
        self._read([node for node, (state, _) in self.by_node.items() if node.cache is not state])
        if self._change_seq != node_set.change_seq:
            self._read([node for node in node_set.changed_since(self._change_seq) if node not in self.by_node])
            self._change_seq = node_set.change_seq

    def nodes_for(self, gang: Bitmap) -> list[Node]:
        return sorted([node for node, (_, places) in self.by_node.items() if places[0] & gang], key=by_name)

    def short(self, same: str | None, reserved: ReservedNodes, among: Bitmap, rule: SharedRule | None = None) -> Bitmap:
        """Among the gangs that must stay within one value of that label, or among all if there is none."""
        grouping = self._partition.pending.index.grouping(by_places)
        short = among & self.gangs & grouping["same", same] if same else among & self.gangs
        domains: dict[str | None, dict[Node, Places]] = {}
        for node, (_, places) in self.by_node.items():
            if places[0] & short and (same is None or same in node.labels):
                bound = self._bound(node, places, reserved[node]) if node in reserved else places
                domains.setdefault(same and node.labels[same], {})[node] = bound
        start = [grouping[self.position, digit] & short for digit in range(COUNTER_DIGITS)] if domains else []
        for domain in domains.values():
            counters = start.copy()
            for places in rule.applied_to(domain) if rule else domain.values():
                if len(places) == MAX_PLACES_ON_A_NODE:
                    short = except_for(short, places[-1])
                for carry in places:
                    if not (carry := carry & short):
                        break
                    for digit, counter in enumerate(counters):
                        counters[digit] = counter ^ carry
                        if not (carry := counter & carry):
                            break
                    else:
                        short ^= carry
                if not short:
                    return 0
        return short

    def _read(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if places := self._places_in(node.free, node):
                self.by_node[node] = node.cached(), places
            elif self.by_node.pop(node, None):
                self._beside.pop(node, None)

    def _places_in(self, free: Vector, node: Node) -> Places:
        places, fitting = [], self.sizes.fitting(free) & self.gangs
        fitting = fitting and self._partition.pending.index.pools.allowed_on(node, fitting, self.spec_version)
        while fitting:
            places.append(fitting)
            if len(places) == MAX_PLACES_ON_A_NODE:
                break
            if fitting := except_for(fitting, self._counts.fitting(len(places))):
                fitting &= self.sizes.fitting(_divided(free, len(places) + 1))
        return places

    def _bound(self, node: Node, places: Places, reservation: Reservation) -> Places:
        known = self._beside.get(node)
        if not (known and known[0] is reservation and known[1] is node.cache):
            spare = node.free - reservation.withheld(node, inf)[0]
            known = self._beside[node] = reservation, node.cached(), self._places_in(spare, node)
        in_time = self._partition.pending.index.maybe_ending_within(reservation.start - self._partition.now)
        if not in_time:
            return known[2]
        beside = [*known[2], *[0] * (len(places) - len(known[2]))]
        return [gangs & in_time | spare for gangs, spare in zip(places, beside, strict=False)]


class GangCapacity:
    """Keeps the places of the gangs that have lacked capacity, while few nodes have any."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._places: BoundedCache[tuple[int, Vector], GangPlaces] = BoundedCache()
        """By position, and by the least that the members need."""

    def known(self, shape: Shape, position: int, bit: Bitmap) -> GangPlaces | None:
        """The places that are kept for a gang."""
        for floor in _floors(shape.places[position][0]) if self._places else ():
            if (places := self._places.get(key := (position, floor))) and places.gangs & bit:
                if places.spec_version == self._partition.node_set.spec_version:
                    places.catch_up()
                    if len(places.by_node) <= MAX_NODES_COUNTED:
                        return places
                del self._places[key]
        return None

    def find(self, shape: Shape, position: int) -> GangPlaces:
        """The places of a gang, and of the others with its resource types."""
        partition, index = self._partition, self._partition.pending.index
        for floor in _floors(shape.places[position][0]):
            if len(nodes := partition.node_set.with_room(Demand(floor))) <= MAX_NODES_COUNTED:
                break
        gangs = index.grouping(by_places)[position] & _sizes(partition, position).at_least(floor)
        return self._places.put((position, floor), GangPlaces(partition, position, gangs, nodes))

    def for_gang(self, shape: Shape, position: int, bit: Bitmap) -> GangPlaces:
        return self.known(shape, position, bit) or self.find(shape, position)

    def forget(self, slots: Bitmap) -> None:
        for places in self._places.values():
            places.gangs = except_for(places.gangs, slots)


@lru_cache(maxsize=1024)
def _floors(size: Vector) -> tuple[Vector, Vector]:
    return one_of_each(size), rounded_down(size)
