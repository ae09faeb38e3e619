"""Device plugins and exclusive CPUs, where the kubelet picks: NodeResourceTopology objects say how, and from what."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from moorage.devices.locations import Location, locate_devices
from moorage.kubernetes.api.index import Index
from moorage.kubernetes.api.objects import Node, Object, Part, Pod
from moorage.kubernetes.api.quantity import amounts_of, capped, quantity_value
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.engine_link import Apply
from moorage.kubernetes.context.labels import task_name
from moorage.kubernetes.context.plugin import Plugin
from moorage.model.events import Observe, SetForeign, SetNode, TaskGroup
from moorage.model.quantity import UNIT, VCORE, resource_name
from moorage.model.resources import NOTHING, Resources
from moorage.model.topology import Container, Device, NumaNode, TopologyPolicy, TopologyScope

PATH = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies"
MAX_UNITS = 1024
"""Of one resource type on one node. More are time slices or virtual functions, and are only counted."""

_POLICIES: dict[str, TopologyPolicy] = {
    "besteffort": "best-effort",
    "restricted": "restricted",
    "singlenumanode": "single-numa-node",
}
_DEVICE_TYPE = re.compile(r"[^/]{1,253}/[^/]{1,63}")
_NOTHING_PINNED = (Container(NOTHING),)

Unit = tuple[Location, bool]
"""A device's NUMA nodes, and whether it is healthy."""


class Attribute(Part):
    name: str
    value: str = ""


class Cost(Part):
    name: str
    value: int = 0


class ZoneResource(Part):
    name: str
    capacity: str | int = 0
    allocatable: str | int = 0
    available: str | int = 0

    def counts(self) -> tuple[int, int, int]:
        """How many there are, can be given and are given."""
        sizes = self.capacity, self.allocatable, self.available
        capacity, allocatable, available = (max(0, int(quantity_value(str(size)))) for size in sizes)
        return max(capacity, allocatable), allocatable, max(0, allocatable - available)


class Zone(Part):
    name: str
    type: str = ""
    costs: tuple[Cost, ...] = ()
    resources: tuple[ZoneResource, ...] = ()

    def counts(self) -> dict[str, tuple[int, int, int]]:
        """Of CPUs and devices. Memory is left to the kubelet."""
        pinned = (each for each in self.resources if each.name == "cpu" or _DEVICE_TYPE.fullmatch(each.name))
        return {resource_name(each.name): each.counts() for each in pinned}


class Topology(Object):
    zones: tuple[Zone, ...] = ()
    attributes: tuple[Attribute, ...] = ()
    topology_policies: tuple[str, ...] = ()

    def numa_nodes(self) -> dict[int, Zone]:
        named = ((re.fullmatch(r"node-([0-9]{1,4})", zone.name), zone) for zone in self.zones if zone.type == "Node")
        return dict(sorted(((int(name[1]), zone) for name, zone in named if name), key=lambda item: item[0]))

    def manager(self) -> tuple[TopologyPolicy, TopologyScope]:
        """Attributes go before the older `topologyPolicies`, whose values read like `RestrictedPodLevel`."""
        settings = {attribute.name: attribute.value for attribute in self.attributes}
        older = "".join(self.topology_policies[:1]).lower()
        policy = settings.get("topologyManagerPolicy", older).replace("-", "")
        scope = settings.get("topologyManagerScope", "pod" if older.endswith("podlevel") else "container")
        known = (name for spelling, name in _POLICIES.items() if policy.startswith(spelling))
        return next(known, "none"), "pod" if scope == "pod" else "container"


class NodeTopology(Plugin):
    def __init__(self, cluster: Cluster, apply: Apply) -> None:
        super().__init__(cluster)
        self._apply = apply
        reports = cluster.watch(PATH, Topology, optional=True)
        self._reports = reports.items
        self._pods = Index(cluster.pods, lambda pod: [pod.spec.node_name] if pod.spec.node_name else ())
        self._described: set[str] = set()
        """The nodes that have, or once had, a topology."""
        self._observations: dict[str, Observe] = {}
        """The last that the engine was given, by node."""
        self._fresh: dict[str, None] = {}
        reports.handlers.append(self._on_report)
        cluster.nodes.handlers.append(self._on_node)

    def amend_node(self, node: Node, event: SetNode) -> SetNode:
        report = self._reports.get(node.key)
        policy, scope = report.manager() if report else ("none", "container")
        if not report or policy == "none":
            if node.key in self._described:
                return replace(event, numa=(), devices=(), topology_policy="none")
            return event
        self._described.add(node.key)
        zones = report.numa_nodes()
        event = replace(event, numa=tuple(_numa_nodes(zones)), devices=(), topology_policy=policy, topology_scope=scope)
        return with_units(event, dict(_units(zones, node)))

    def amend_task(self, pod: Pod, task: TaskGroup) -> TaskGroup:
        return replace(task, containers=pinned_containers(pod)) if self._reports else task

    def amend_foreign(self, pod: Pod, event: SetForeign) -> SetForeign:
        return replace(event, containers=pinned_containers(pod)) if self._reports else event

    def caught_up(self) -> None:
        fresh, self._fresh = self._fresh, {}
        for node in fresh:
            event = self._observation(node) if node in self.cluster.nodes.items else None
            if event and event != self._observations.get(node):
                self._observations[node] = event
                self._apply(event)

    def _observation(self, node: str) -> Observe:
        report = self._reports.get(node)
        used = {}
        for numa, zone in (report.numa_nodes() if report else {}).items():
            try:
                used[numa] = Resources({name: min(n[2], 2**20) * UNIT for name, n in zone.counts().items()})
            except ValueError:
                continue  # The node is closed, and the log says why.
        admitted = (pod for pod in self._pods[node] if pod.status.start_time or pod.status.phase == "Running")
        # The engine knows a pod by one of these, as a task or as foreign use.
        names = (name for pod in admitted if not pod.is_finished for name in (task_name(pod), pod.metadata.uid))
        return Observe(node, used, tuple(sorted(names)), at=0)

    def _on_report(self, old: Topology | None, new: Topology | None) -> None:
        report = new or old
        assert report
        self._fresh[report.key] = None
        self.cluster.retranslate_node(report.key)
        if not old and len(self._reports) == 1:
            for key in self.cluster.pods.items:
                self.cluster.retranslate_pod(key)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old and not new:
            self._observations.pop(old.key, None)
        elif new and not old and new.key in self._reports:
            self._fresh[new.key] = None


def with_units(event: SetNode, located: Mapping[str, list[Unit]]) -> SetNode:
    """Turn the node's counts of these resource types into devices. Its own count says how many can be given."""
    counts, devices = dict(event.capacity or NOTHING), list(event.devices or ())
    for resource, units in located.items():
        left = min(counts.pop(resource, 0) // UNIT, MAX_UNITS)
        for number, (numa, is_healthy) in enumerate(units):
            devices.append(Device(f"{resource}#{number}", resource, numa, is_healthy and left > 0))
            left -= devices[-1].healthy
        devices += [Device(f"{resource}#{len(units) + number}", resource) for number in range(left)]
    return replace(event, capacity=Resources(counts), devices=tuple(devices))


def _units(zones: Mapping[int, Zone], node: Node) -> Iterator[tuple[str, list[Unit]]]:
    """A device is listed in each zone that it is on, which shows when the zones count more than the node has."""
    counts = {numa: zone.counts() for numa, zone in zones.items()}
    costs = {numa: {cost.name: cost.value for cost in zone.costs} for numa, zone in zones.items()}
    capacity, allocatable = amounts_of(node.status.capacity), amounts_of(node.status.allocatable)

    def distance(one: int, other: int) -> int:
        return costs[one].get(zones[other].name, 0)

    for resource in dict.fromkeys(name for found in counts.values() for name in found if name != VCORE):
        healthy = {numa: found[resource][1] for numa, found in counts.items() if resource in found}
        failed = {numa: counts[numa][resource][0] - count for numa, count in healthy.items()}
        listed = sum(healthy.values()) + sum(failed.values())
        if listed <= MAX_UNITS:
            surplus = listed - capacity.get(resource, 0) // UNIT
            healthy_surplus = max(0, min(surplus, sum(healthy.values()) - allocatable.get(resource, 0) // UNIT))
            units = [(numa, True) for numa in locate_devices(healthy, healthy_surplus, distance)]
            units += [(numa, False) for numa in locate_devices(failed, surplus - healthy_surplus, distance)]
            yield resource, sorted(units, key=lambda unit: unit[0])


def _numa_nodes(zones: Mapping[int, Zone]) -> Iterator[NumaNode]:
    cpus = {numa: zone.counts().get(VCORE, (0, 0, 0)) for numa, zone in zones.items()}
    # Without the static CPU manager, exporters list no CPU as allocatable.
    pins = any(allocatable for _, allocatable, _ in cpus.values())
    for numa, zone in zones.items():
        capacity, allocatable, _ = cpus[numa] if pins else (0, 0, 0)
        costs = {cost.name: cost.value for cost in zone.costs if 0 <= cost.value <= 255}
        distances = tuple(costs[other.name] for other in zones.values() if other.name in costs)
        distances = distances if len(distances) == len(zones) else ()
        yield NumaNode(numa, min(capacity, 2**20), reserved=min(capacity - allocatable, 2**20), distances=distances)


def pinned_containers(pod: Pod) -> tuple[Container, ...]:
    """What each container gets to itself. Never empty, which would mean that the pod's whole CPUs are exclusive."""
    spec, containers = pod.spec, []
    may_pin = pod.status.qos_class == "Guaranteed" and not spec.resources
    for position, container in enumerate(spec.init_containers + spec.containers):
        amounts = amounts_of(container.resources.requests)
        pinned = {name: size for name, size in amounts.items() if "/" in name or (may_pin and name == VCORE)}
        if own := capped({name: size for name, size in pinned.items() if size % UNIT == 0}):
            is_init = position < len(spec.init_containers) and container.restart_policy != "Always"
            containers.append(Container(own, is_init))
    return tuple(containers) or _NOTHING_PINNED
