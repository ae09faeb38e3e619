"""The nodes that one round reserves. Each holder starts from its reservation of the last round, if it had one."""

from math import inf

from moorage.engine.backfill.availability import is_available_before
from moorage.engine.backfill.earliest_start import earliest, earliest_among
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Unit
from moorage.engine.state.node import Node, by_name
from moorage.engine.state.reservation import EarliestStart, Reservation, ReservedNodes

NODES_PER_RESERVED = 10
MAX_HOLDERS = 16
"""Each costs time in every round. Past so many, only a pool without any reservation gets one."""
SMALL_POOLS_PER_CLUSTER = 4
"""A pool is small if the cluster has at least so many times its nodes."""


class NodeReservations:
    """With `binding` off, they are only for show and leave no trace."""

    def __init__(self, partition: Partition, binding: bool) -> None:
        self._partition = partition
        self._binding = binding
        self.by_node = ReservedNodes()
        self.by_unit: dict[Unit, Reservation] = {}
        self.next_expiry = inf
        self._stalled: set[Node] = set()

    def is_exhausted(self, pool: dict[Node, None]) -> bool:
        """One reservation is always allowed in a pool, and more while they hold only a small part of its nodes."""
        by_node = self.by_node
        if len(self.by_unit) >= MAX_HOLDERS:
            return not by_node.keys().isdisjoint(pool.keys())
        if len(by_node) * NODES_PER_RESERVED < len(pool):
            return False
        return 0 < len(by_node.keys() & pool.keys()) * NODES_PER_RESERVED >= len(pool)

    def reserve(self, unit: Unit, pool: dict[Node, None]) -> Reservation | None:
        partition = self._partition
        previous = partition.reservations.get(unit)
        if previous and previous.shape is not unit.shape:
            previous = None
        reservation = self._best(unit, pool, previous)
        if reservation is not previous or (reservation and reservation.expiry <= partition.now):
            reservation = self._unexpired(unit, pool, reservation, previous)
        if reservation:
            self.by_unit[unit] = reservation
            self.by_node.add(reservation)
            if reservation.expiry < self.next_expiry:
                self.next_expiry = reservation.expiry
        if self._binding and reservation:
            partition.reservations[unit] = reservation
        elif self._binding:
            partition.reservations.pop(unit, None)
        return reservation

    def _unexpired(
        self, unit: Unit, pool: dict[Node, None], reservation: Reservation | None, previous: Reservation | None
    ) -> Reservation | None:
        """The reservation, or if that has expired, the one that would have followed it."""
        now = self._partition.now
        # Had it been made as soon as it was due, that is when it would have begun.
        since = now if previous else min(now, unit.since + unit.job.queue.order.reserve_after)
        while reservation:
            if reservation is not previous:
                is_kept = previous and previous.shares.keys() == reservation.shares.keys()
                reservation.set_since(previous.since if previous and is_kept else since)
            since, previous = reservation.expiry, None
            if since > now:
                return reservation
            self._stalled.update(reservation.shares)
            if self._binding:
                for node in reservation.shares:
                    node.stalled = True
            reservation = self._best(unit, pool, None)
        return None

    def _is_usable(self, node: Node) -> bool:
        return not (node.stalled or node in self.by_node or node in self._stalled)

    def _best(self, unit: Unit, pool: dict[Node, None], previous: Reservation | None) -> Reservation | None:
        partition, node_set = self._partition, self._partition.node_set
        found: EarliestStart | None = None
        contested: list[Node] = []
        if previous:
            if is_timed := partition.deadline_count or previous.start < inf:
                contested = self._earlier_nodes(previous, pool)
            usable = contested and list(filter(self._is_usable, contested))
            if not usable and self._is_unchanged(previous):
                if self._binding and is_timed:
                    previous.change_seq, previous.contested_nodes = node_set.change_seq, contested
                return previous
            if usable and (label := unit.shape.same):
                domains = node_set.domains(label)
                usable = [
                    node for value in {n.labels.get(label, "") for n in usable} for node in domains.get(value, ())
                ]
            nodes = filter(self._is_usable, sorted({*previous.shares, *usable}, key=by_name))
            found = earliest_among(partition, unit, nodes, previous.shares)
        if found is None or (
            previous and partition.deadline_count and found.start > max(previous.start, partition.now)
        ):
            found = earliest(partition, unit, self._is_usable, previous.shares if previous else {})
            contested = list(self.by_node)
        if found is None:
            return None
        has_rules = unit.shape.has_constraints or node_set.inter_task.barred
        read = [*found.shares, *node_set.sharing_volumes(unit.shape)] if has_rules else found.shares
        return Reservation(
            unit.job.id,
            unit.shape,
            unit.since,
            found.start,
            found.shares,
            found.constraints,
            is_in_small_pool=len(pool) * SMALL_POOLS_PER_CLUSTER <= len(node_set.nodes),
            change_seq=node_set.change_seq,
            version=node_set.spec_version,
            node_caches={node: node.cache or node.cached() for node in read},
            had_wide_rules=bool(has_rules) and node_set.has_wide_rules(unit.shape),
            contested_nodes=contested and list(filter(self.by_node.__contains__, contested)),
        )

    def _earlier_nodes(self, previous: Reservation, pool: dict[Node, None]) -> list[Node]:
        """Only a node where something has ended, or that was reserved for others, can have overtaken those held."""
        changed = self._partition.node_set.changed_since(previous.change_seq)
        members, earlier = previous.shape.members or (previous.shape,), []
        for node in {*previous.contested_nodes, *changed} if previous.contested_nodes else changed:
            for member in members if node in pool and node not in previous.shares else ():
                if is_available_before(member, node, previous.start):
                    earlier.append(node)
                    break
        return earlier

    def _is_unchanged(self, previous: Reservation) -> bool:
        node_set = self._partition.node_set
        if previous.version != node_set.spec_version or previous.had_wide_rules:
            return False
        for node, cache in previous.node_caches.items():
            if node.cache is not cache or (node in previous.shares and not self._is_usable(node)):
                return False
        shape = previous.shape
        if shape.has_constraints and not all(map(previous.node_caches.__contains__, node_set.sharing_volumes(shape))):
            return False
        return not (node_set.inter_task.barred and node_set.has_wide_rules(shape))
