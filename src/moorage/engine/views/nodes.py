"""Reading nodes, with who holds their devices and CPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache

from msgspec import Struct

from moorage.devices.machine import Machine
from moorage.devices.usage import Grant, Usage
from moorage.engine.engine import Engine
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import NOMINATED
from moorage.engine.state.node import Node
from moorage.engine.vectors import Vector, amount_in
from moorage.engine.views.tasks import TaskReader
from moorage.model.events import SetForeign
from moorage.model.quantity import UNIT, VCORE
from moorage.model.resources import NOTHING, Resources
from moorage.model.text.wording import natural_key
from moorage.model.topology import Device, is_gpu
from moorage.model.views import DeviceView, GpuCount, Holder, NodeView, NumaView

# Where a node's GPUs do not name their model, a label may: that of GPU feature discovery, of a cloud or of a trace.
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "accelerator",
    "model",
)


class NodeReader(Struct, frozen=True, gc=False):
    partition: Partition
    record: Node

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def labels(self) -> Mapping[str, str]:
        return self.record.labels

    @property
    def registered(self) -> bool:
        """False if only tasks on it have been reported."""
        return self.record.registered

    @property
    def schedulable(self) -> bool:
        return self.record.schedulable

    @property
    def capacity(self) -> Resources:
        return self.record.capacity

    @property
    def used(self) -> Resources:
        """What Moorage's own tasks use."""
        return self.partition.lanes.unpack(used_vector(self.partition, self.record))

    @property
    def free(self) -> Resources:
        """Negative where the node is overcommitted."""
        return self.partition.lanes.unpack(self.record.free)

    def tasks(self) -> list[TaskReader]:
        return list(map(TaskReader, self.record.tasks))

    def foreign(self) -> list[SetForeign]:
        return [use.report for use in self.record.foreign.values()]

    def gpus(self) -> list[GpuCount]:
        """By model. A GPU is free only if all of it is, and only on a node that is schedulable."""
        node = self.record
        label = next((node.labels[name] for name in _MODEL_LABELS if node.labels.get(name)), None)
        counts = _listed_gpus(node.machine, node.device_usage) if node.machine else ()
        for resource in _only_counted_gpus(node.machine, node.capacity):
            free = max(0, amount_in(node.free, self.partition.lanes.shift(resource)))
            counts += ((None, resource, node.capacity[resource] // UNIT, free // UNIT, 0),)
        by_model: dict[str, GpuCount] = {}
        for model, resource, total, free, failed in counts:
            name = model or label or resource
            known = by_model.get(name) or GpuCount(name, 0, 0, 0)
            free = known.free + free * node.schedulable
            by_model[name] = GpuCount(name, known.total + total, free, known.failed + failed)
        return list(by_model.values())

    def view(self, reserved_for: str | None) -> NodeView:
        partition, node = self.partition, self.record
        numa, devices = _hardware(node, node.machine) if node.machine else ((), ())
        return NodeView(
            id=node.id,
            partition=partition.policy.name,
            schedulable=node.schedulable,
            capacity=node.capacity,
            used=self.used,
            foreign=self.used_by_others,
            tasks=len(node.tasks),
            labels=node.labels,
            topology_policy=node.topology_policy,
            numa=numa,
            devices=devices,
            reserved_for=reserved_for,
            gpus=tuple(self.gpus()),
        )

    @property
    def used_by_others(self) -> Resources:
        return self.partition.lanes.unpack(self.record.size.vector - self.record.allocatable)


def find_node(engine: Engine, node_id: str) -> NodeReader | None:
    for partition in engine.partitions.values():
        if node := partition.node_set.nodes.get(node_id):
            return NodeReader(partition, node)
    return None


def node_capacity(engine: Engine, node_id: str) -> Resources:
    node = find_node(engine, node_id)
    return node.capacity if node else NOTHING


def used_vector(partition: Partition, node: Node) -> Vector:
    """Nominated tasks are left out: what they are allocated, their victims still hold."""
    nominated = [task.shape.need for task in node.tasks if task.state is NOMINATED] if partition.nominations else ()
    return node.allocatable - node.free - sum(nominated)


def _hardware(node: Node, machine: Machine) -> tuple[tuple[NumaView, ...], tuple[DeviceView, ...]]:
    layout = machine.layout
    on_device: defaultdict[str, list[Holder]] = defaultdict(list)
    on_numa: defaultdict[int, list[Holder]] = defaultdict(list)
    for who, grant in _grants(node):
        if grant.devices:
            for device, amount in machine.used(grant.load).items():
                on_device[device].append(Holder(*who, amount / UNIT))
        for zone in layout.zones if grant.cpus else ():
            if cpus := tuple(cpu for cpu in grant.cpus if zone.slots >> layout.cpu_slots[cpu] & 1):
                on_numa[zone.id].append(Holder(*who, len(cpus), cpus))
    numbers, counts = {}, Counter[str]()
    for each in sorted(layout.devices, key=lambda device: (device.address, natural_key(device.id))):
        numbers[each.id] = counts[each.resource]
        counts[each.resource] += 1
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
            DeviceView(d.id, d.resource, d.numa, d.healthy, d.memory, d.model, tuple(on_device[d.id]), numbers[d.id])
            for d in layout.devices
        ),
    )


def _grants(node: Node) -> Iterator[tuple[tuple[str, str | None, str | None, str | None], Grant]]:
    for task in node.tasks:
        if task.grant and task.state is not NOMINATED:
            yield (task.name, task.job.id, task.job.user, task.job.queue.path), task.grant
    for name, use in node.foreign.items():
        if use.grant:
            yield (name, None, None, None), use.grant


@lru_cache(maxsize=4096)
def _listed_gpus(machine: Machine, usage: Usage) -> tuple[tuple[str | None, str, int, int, int], ...]:
    """For each model and resource type, how many GPUs there are, how many are free and how many have failed."""
    taken, kinds = machine.used(usage), dict[tuple[str | None, str], list[Device]]()
    for device in machine.layout.devices:
        if is_gpu(device.resource):
            kinds.setdefault((device.model, device.resource), []).append(device)
    return tuple(
        (*kind, len(gpus), sum(gpu.healthy and gpu.id not in taken for gpu in gpus), sum(not g.healthy for g in gpus))
        for kind, gpus in kinds.items()
    )


@lru_cache(maxsize=4096)
def _only_counted_gpus(machine: Machine | None, capacity: Resources) -> list[str]:
    """The GPU types of which a node states a number but no devices."""
    listed = {device.resource for device in machine.layout.devices} if machine else ()
    return [name for name in capacity if is_gpu(name) and name not in listed]
