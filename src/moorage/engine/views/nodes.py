"""Views of nodes, with who holds their devices and CPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from moorage.devices.machine import Machine
from moorage.devices.usage import Grant
from moorage.engine.engine import Engine
from moorage.engine.partition.partition import Partition
from moorage.engine.state.node import Node
from moorage.engine.vectors import Vector
from moorage.model.quantity import UNIT, VCORE
from moorage.model.resources import NOTHING, Resources
from moorage.model.views import DeviceView, Holder, NodeView, NumaView


def node_capacity(engine: Engine, node_id: str) -> Resources:
    nodes = (partition.node_set.nodes.get(node_id) for partition in engine.partitions.values())
    return next((node.capacity for node in nodes if node), NOTHING)


def used_by_tasks(node: Node) -> Vector:
    return node.allocatable - node.free


def used_by_others(node: Node) -> Vector:
    return node.size.vector - node.allocatable


def reservers(partition: Partition) -> dict[Node, str]:
    """The job that each node was being kept for when the scheduler last had to know."""
    firsts = (line.first() for lines in partition.pending.may_reserve.by_leaf() for line in lines)
    return {node: unit.job.id for unit in firsts if unit.reservation for node in unit.reservation.shares}


def node_view(partition: Partition, node: Node, reserved_for: str | None) -> NodeView:
    numa, devices = _hardware(node, node.machine) if node.machine else ((), ())
    return NodeView(
        id=node.id,
        partition=partition.policy.name,
        schedulable=node.schedulable,
        capacity=node.size.capacity,
        used=partition.lanes.unpack(used_by_tasks(node)),
        foreign=partition.lanes.unpack(used_by_others(node)),
        tasks=len(node.tasks),
        labels=node.labels,
        topology_policy=node.topology_policy,
        numa=numa,
        devices=devices,
        reserved_for=reserved_for,
    )


def _hardware(node: Node, machine: Machine) -> tuple[tuple[NumaView, ...], tuple[DeviceView, ...]]:
    layout = machine.layout
    on_device: defaultdict[str, list[Holder]] = defaultdict(list)
    on_numa: defaultdict[int, list[Holder]] = defaultdict(list)
    for who, grant in _grants(node):
        if grant.devices:
            for device, amount in machine.used(grant.load).items():
                on_device[device].append(Holder(*who, amount / UNIT))
        homes = (zone.id for cpu in grant.cpus for zone in layout.zones if zone.slots >> layout.cpu_slots[cpu] & 1)
        for home, cpus in Counter(homes).items():
            on_numa[home].append(Holder(*who, cpus))
    return (
        tuple(
            NumaView(
                id=numa.id,
                socket=numa.id if numa.socket is None else numa.socket,
                cpus=(zone.slots & layout.pools.get(VCORE, 0)).bit_count(),
                memory=numa.memory,
                holders=tuple(on_numa[numa.id]),
            )
            for numa, zone in zip(layout.numa, layout.zones, strict=True)
        ),
        tuple(
            DeviceView(d.id, d.resource, d.numa, d.healthy, d.memory, d.model, tuple(on_device[d.id]))
            for d in layout.devices
        ),
    )


def _grants(node: Node) -> Iterator[tuple[tuple[str, str | None, str | None, str | None], Grant]]:
    for task in node.tasks:
        if task.grant:
            yield (task.name, task.job.id, task.job.user, task.job.queue.path), task.grant
    for name, use in node.foreign.items():
        if use.grant:
            yield (name, None, None, None), use.grant
