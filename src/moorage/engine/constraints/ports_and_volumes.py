"""Who holds which host ports and volumes."""

from collections.abc import Hashable

from msgspec import Struct

from moorage.engine.constraints.node_rules import NodeInfo
from moorage.engine.constraints.overlay_counter import OverlayCounter, adjust
from moorage.model.constraints import ATTACH_LIMIT, EVERY_ADDRESS, Constraints, HostPort, Volume, integer_in


class PortsAndVolumes:
    def __init__(self, base: "PortsAndVolumes | None" = None) -> None:
        self._ports: OverlayCounter[Hashable] = OverlayCounter(base._ports if base else None)
        """By node, protocol, port and address; the address None sums all addresses."""
        self._users: OverlayCounter[Hashable] = OverlayCounter(base._users if base else None)
        """By node (None sums all nodes) and volume."""
        self._sole_users: OverlayCounter[Hashable] = OverlayCounter(base._sole_users if base else None)
        self._attached: OverlayCounter[Hashable] = OverlayCounter(base._attached if base else None)
        """By node, driver and volume; the volume None counts the distinct ones."""

        self.nodes_by_volume: dict[str, dict[str, int]] = {}
        """How many tasks use each volume on each node. In an overlay, only the differences."""
        self.attached_volumes: dict[str, dict[str, int]] = {}
        """The same by node, for the volumes that have a driver."""

    def change(self, constraints: Constraints, node: str, by: int) -> None:
        for port in constraints.ports:
            for address in (port.address, None):
                self._ports.change((node, port.protocol, port.port, address), by)
        for volume in constraints.volumes:
            adjust(nodes := self.nodes_by_volume.setdefault(volume.id, {}), node, by)
            if not nodes:
                del self.nodes_by_volume[volume.id]
            for place in (node, None):
                self._users.change((place, volume.id), by)
            if volume.exclusive:
                self._sole_users.change((node if volume.exclusive == "node" else None, volume.id), by)
            if volume.driver:
                adjust(self.attached_volumes.setdefault(node, {}), volume.id, by)
                if not self.attached_volumes[node]:
                    del self.attached_volumes[node]
                users = self._attached.change((node, volume.driver, volume.id), by)
                self._attached.change((node, volume.driver, None), (users > 0) - (users - by > 0))

    def exclusion(self, constraints: Constraints, node: NodeInfo) -> str | None:
        for port in constraints.ports:
            if self._is_taken(port, node.id):
                return f"host port {port.port} in use"
        unattached: dict[str, set[str]] = {}
        for volume in constraints.volumes:
            if self._is_barred(volume, node.id):
                return f"volume {volume.id} in use"
            if volume.driver and not self._attached[node.id, volume.driver, volume.id]:
                unattached.setdefault(volume.driver, set()).add(volume.id)
        for driver, volumes in unattached.items():
            limit = integer_in(node.labels.get(ATTACH_LIMIT + driver))
            if limit is not None and self._attached[node.id, driver, None] + len(volumes) > limit:
                return f"attach limit of {driver}"
        return None

    def closes_every_node(self, constraints: Constraints) -> bool:
        return any(map(self._is_barred_everywhere, constraints.volumes))

    def stamp(self, constraints: Constraints) -> object:
        """A node that refuses the task goes on doing so while this stays equal."""
        users = {volume: self._users[None, volume.id] for volume in constraints.volumes}
        # Volumes that nobody uses yet are alike, which spares tasks that each have their own from asking again.
        volumes = [(volume, count) if count else volume.driver for volume, count in users.items()]
        return self, constraints.ports, self._ports.falls, volumes, len({each.id for each in users}), self._users.falls

    def _is_taken(self, port: HostPort, node: str) -> bool:
        addresses = (None,) if port.address == EVERY_ADDRESS else (port.address, EVERY_ADDRESS)
        return any(self._ports[node, port.protocol, port.port, address] for address in addresses)

    def _is_barred(self, volume: Volume, node: str) -> bool:
        in_the_way = self._users if volume.exclusive == "node" else self._sole_users
        return bool(in_the_way[node, volume.id]) or self._is_barred_everywhere(volume)

    def _is_barred_everywhere(self, volume: Volume) -> bool:
        in_the_way = self._users if volume.exclusive == "cluster" else self._sole_users
        return bool(in_the_way[None, volume.id])


class PortsAndVolumesCheck(Struct):
    ports_and_volumes: PortsAndVolumes
    task: Constraints
    rule: Hashable = "ports and volumes"

    def exclusion(self, node: NodeInfo) -> str | None:
        return self.ports_and_volumes.exclusion(self.task, node)

    def domain_of(self, node: NodeInfo) -> str:
        return node.id

    def stamp(self) -> object:
        return self.ports_and_volumes.stamp(self.task)


def cannot_share_a_node(one: Constraints, other: Constraints) -> bool:
    """Because of a port or an exclusive volume."""
    for mine in one.ports:
        for theirs in other.ports:
            is_same_port = mine.port == theirs.port and mine.protocol == theirs.protocol
            if is_same_port and (mine.address == theirs.address or EVERY_ADDRESS in (mine.address, theirs.address)):
                return True
    return bool(one.volumes and other.volumes) and any(
        mine.id == theirs.id and (mine.exclusive or theirs.exclusive)
        for mine in one.volumes
        for theirs in other.volumes
    )


def compete(one: Constraints, other: Constraints) -> bool:
    """Whether the two tasks may stand in each other's way over a port, a volume or an attach limit."""
    return cannot_share_a_node(one, other) or any(
        mine.driver and mine.driver == theirs.driver and mine.id != theirs.id
        for mine in one.volumes
        for theirs in other.volumes
    )
