"""The nodes that one round reserves. Each holder starts from its reservation of the last round, if it had one."""

from math import inf

from moorage.engine.backfill.availability import availability
from moorage.engine.backfill.earliest_start import earliest, earliest_among
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Unit
from moorage.engine.state.node import Node
from moorage.engine.state.reservation import EarliestStart, Reservation, ReservedNodes
from moorage.engine.state.shapes import Shape

NODES_PER_RESERVED = 10


class NodeReservations:
    """With `binding` off, they are only for show and leave no trace."""

    def __init__(self, partition: Partition, binding: bool) -> None:
        self._partition = partition
        self._binding = binding
        self.by_node = ReservedNodes()
        self.by_unit: dict[Unit, Reservation] = {}
        self._stalled: set[Node] = set()

    def is_exhausted(self, shape: Shape) -> bool:
        """One reservation is always allowed in a pool, and more while they hold only a small part of its nodes."""
        if not self.by_node:
            return False
        pool = self._partition.node_set.pool_of(shape)
        if len(self.by_node) * NODES_PER_RESERVED < len(pool):
            return False
        return 0 < sum(map(pool.__contains__, self.by_node)) * NODES_PER_RESERVED >= len(pool)

    def reserve(self, unit: Unit) -> Reservation | None:
        reservations = self._partition.reservations
        reservation = self._unexpired(unit, reservations.get(unit))
        if reservation:
            self.by_unit[unit] = reservation
            self.by_node.add(reservation)
        if self._binding and reservation:
            reservations[unit] = reservation
        elif self._binding:
            reservations.pop(unit, None)
        return reservation

    def _unexpired(self, unit: Unit, previous: Reservation | None) -> Reservation | None:
        now = self._partition.now
        if previous and previous.shape is not unit.shape:
            previous = None
        # Had it been made as soon as it was due, that is when it would have begun.
        since = now if previous else min(now, unit.since + unit.job.queue.order.reserve_after)
        while reservation := self._best(unit, previous):
            if reservation is not previous:
                is_kept = previous and previous.shares.keys() == reservation.shares.keys()
                reservation.since = previous.since if previous and is_kept else since
            since, previous = reservation.expiry(), None
            if since > now:
                return reservation
            self._stalled.update(reservation.shares)
            if self._binding:
                for node in reservation.shares:
                    node.stalled = True
        return None

    def _is_usable(self, node: Node) -> bool:
        return not (node.stalled or node in self.by_node or node in self._stalled)

    def _best(self, unit: Unit, previous: Reservation | None) -> Reservation | None:
        partition, node_set = self._partition, self._partition.node_set
        found: EarliestStart | None = None
        contested: list[Node] = []
        if previous:
            contested = self._earlier_nodes(previous)
            usable = list(filter(self._is_usable, contested))
            if not usable and self._is_unchanged(previous):
                if self._binding:
                    previous.change_seq, previous.contested_nodes = node_set.change_seq, contested
                return previous
            if usable and (label := unit.shape.same):
                domains = node_set.domains(label)
                usable = [
                    node for value in {n.labels.get(label, "") for n in usable} for node in domains.get(value, ())
                ]
            nodes = filter(self._is_usable, sorted({*previous.shares, *usable}))
            found = earliest_among(partition, unit, nodes, previous.shares)
        if found is None or (
            previous and partition.deadline_count and found.start > max(previous.start, partition.now)
        ):
            found = earliest(partition, unit, self._is_usable, previous.shares if previous else {})
            contested = list(self.by_node)
        if found is None:
            return None
        reservation = Reservation(unit.job.id, unit.shape, unit.since, found.start, found.shares, found.constraints)
        reservation.change_seq, reservation.version = node_set.change_seq, node_set.spec_version
        reservation.node_caches = [node.cached() for node in found.shares]
        reservation.contested_nodes = [node for node in contested if node in self.by_node]
        return reservation

    def _earlier_nodes(self, previous: Reservation) -> list[Node]:
        """Only a node where something has ended, or that was reserved for others, can have overtaken those held."""
        node_set = self._partition.node_set
        if not (self._partition.deadline_count or previous.start < inf):
            return []
        members, earlier = previous.shape.members or (previous.shape,), []
        for node in {*previous.contested_nodes, *node_set.changed_since(previous.change_seq)}:
            for member in members if node not in previous.shares else ():
                if (ready := availability(member, node)) and ready[0] < previous.start:
                    earlier.append(node)
                    break
        return earlier

    def _is_unchanged(self, previous: Reservation) -> bool:
        node_set = self._partition.node_set
        if previous.version != node_set.spec_version or previous.constraints or node_set.inter_task.filter_for(None):
            return False
        for node, cache in zip(previous.shares, previous.node_caches, strict=True):
            if node.cache is not cache or not self._is_usable(node):
                return False
        return True
