"""All the nodes of a partition, and which of them have changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from itertools import chain, islice
from typing import TYPE_CHECKING

from moorage.config.policy import DEFAULT_NODE_WEIGHTS, PartitionPolicy
from moorage.devices.usage import EMPTY_GRANT, Grant, Request
from moorage.engine.constraints.conflicts import NODE
from moorage.engine.constraints.filters import CountCheck
from moorage.engine.constraints.inter_task import InterTaskState
from moorage.engine.constraints.node_filter import Label, NodeFilter
from moorage.engine.constraints.node_rules import NodeInfo
from moorage.engine.state.node import Foreign, Node, Size, by_name
from moorage.engine.state.node_cache import BoundedCache
from moorage.engine.vectors import Demand, Lanes, Vector, rounded_down
from moorage.model.events import SetForeign, SetNode
from moorage.model.quantity import GPU, UNIT, VCORE, thousandths
from moorage.model.resources import Resources
from moorage.model.topology import Device, NumaNode, TopologyPolicy, TopologyScope, is_gpu

if TYPE_CHECKING:
    from moorage.devices.machine import Machine
    from moorage.engine.state.jobs import Task
    from moorage.engine.state.shapes import Shape

MAX_ROOMS_KEPT = 256
NODES_SAMPLED = 64
MAX_NODES_AVOIDED = 32
"""A task that avoids no more nodes than this shares a node index, and passes over them in each search."""

_Layout = tuple[tuple[NumaNode, ...], tuple[Device, ...], TopologyPolicy, TopologyScope]


class NodeSet:
    def __init__(self, lanes: Lanes, policy: PartitionPolicy) -> None:
        self.lanes = lanes
        self.nodes: dict[str, Node] = {}
        self.foreign: dict[str, Node] = {}
        self.capacity: Vector = 0
        self.inter_task = InterTaskState()
        self.spec_version = 0
        """Counts the changes of which nodes there are, and of their capacities, labels, taints and devices."""
        self.version = 0
        """Counts every change but the allocation and release of tasks."""
        self.releases = 0
        self.change_seq = 0
        """The end of the change log, to give to `changed_since` later."""
        self.possible: BoundedCache[Shape, bool] = BoundedCache()
        """Whether each shape would fit if none of our tasks ran, until `version` changes."""
        self._changes: list[Node] = []
        self._forgotten = 0
        self._last_asked: tuple[int, int, dict[Node, None]] = 0, 0, {}
        self._with_room: dict[Vector, tuple[int, Collection[Node]]] = {}
        self._views: dict[Hashable, dict[str, list[Node]]] = {}
        self._pools: BoundedCache[Hashable, dict[Node, None]] = BoundedCache()
        self._wider_pools: BoundedCache[Hashable, dict[Node, None]] = BoundedCache()
        self.set_policy(policy)

    def set_policy(self, policy: PartitionPolicy) -> None:
        self._weights = policy.node_weights or DEFAULT_NODE_WEIGHTS
        self.fullest_first = policy.node_order != "fair"
        self._sizes: dict[Resources, Size] = {}
        for node in self.nodes.values():
            node.size = self._sizes.get(node.capacity) or self._new_size(node.capacity)
            self._changed(node)

    def changed_since(self, change_seq: int) -> Collection[Node]:
        """The nodes that may have gained capacity or a better rank, each once, removed ones among them.

        Unless the emptiest node comes first, every placement improves a rank, so this then has every changed node.
        From a position that the log no longer holds, such as -1, it is all the nodes.
        """
        if change_seq < self._forgotten:
            return self.nodes.values()
        # Many indexes tend to have last been read at one position.
        if self._last_asked[:2] != (change_seq, self.change_seq):
            self._last_asked = change_seq, self.change_seq, dict.fromkeys(self._changes[change_seq - self._forgotten :])
        return self._last_asked[2]

    def with_room(self, demand: Demand) -> set[Node]:
        """The registered nodes on which `demand` fits."""
        change_seq, before = self._with_room.pop(demand.need, (-1, ()))
        maybe = chain(before, self.changed_since(change_seq))
        nodes = {node for node in maybe if demand.fits(node.free) and node.registered}
        if len(self._with_room) >= MAX_ROOMS_KEPT:
            del self._with_room[next(iter(self._with_room))]
        self._with_room[demand.need] = self.change_seq, nodes
        return nodes

    def nodes_with_room(self, demand: Demand) -> list[Node]:
        """Like `with_room`, for a demand that may not come again. Demands of about one size share their work."""
        return [node for node in self.with_room(Demand(rounded_down(demand.need))) if demand.fits(node.free)]

    def any_with_room(self, demand: Demand, is_wanted: Callable[[Node], object]) -> bool:
        """Where many nodes have room, a few that had it before show that, and none need be listed."""
        _, before = self._with_room.get(rounded_down(demand.need), (-1, ()))
        few = islice(before, NODES_SAMPLED) if len(before) > NODES_SAMPLED else ()
        if any(demand.fits(node.free) and node.registered and is_wanted(node) for node in few):
            return True
        return any(map(is_wanted, self.nodes_with_room(demand)))

    def has_forgotten(self, change_seq: int) -> bool:
        return change_seq < self._forgotten

    def log(self, node: Node) -> None:
        self._changes.append(node)
        self.change_seq += 1
        if not self.change_seq % 4096 and (surplus := len(self._changes) - 2 * len(self.nodes) - 4096) > 0:
            del self._changes[:surplus]
            self._forgotten += surplus

    def release(self, node: Node, need: Vector, grant: Grant | None, now: float) -> None:
        node.set_free(node.free + need)
        if grant is not None:
            node.device_usage -= grant.load
        node.last_end = now
        self.releases += 1
        if node.stalled or node.refused:
            node.stalled, node.refused = False, ()
        self.log(node)
        if not (node.registered or node.tasks or node.foreign):
            self.nodes.pop(node.id, None)

    def note_change(self, node: Node) -> None:
        """Something about the node has changed that is neither an allocation nor a release."""
        self._changed(node)

    def regrant(self, node: Node, user: Task | Foreign, old: Grant, new: Grant) -> None:
        if new is not old:
            user.grant = new
            node.device_usage += new.load - old.load
            if isinstance(user, Foreign):
                node.foreign_device_usage += new.load - old.load
            self._changed(node)

    def node(self, node_id: str) -> Node:
        """The node of that id. Use of a node can be reported before the node itself, and must be allocated even so."""
        node = self.nodes.get(node_id)
        if node is None:
            node = self.nodes[node_id] = Node(node_id)
        return node

    def set_node(self, event: SetNode, now: float) -> Node:
        node = self.nodes.get(event.id) or Node(event.id)
        declared = node.declared if event.capacity is None else event.capacity
        layout, machine = None, node.machine
        described = event.numa is not None or event.devices is not None or event.topology_policy or event.topology_scope
        if described or (node.numa and declared != node.declared):
            layout, machine = _layout_after(node, event, declared)
        capacity = declared if machine is None else _capacity(declared, machine)
        size = self._sizes.get(capacity) or self._new_size(capacity)

        # Nothing above has changed anything, and nothing below can fail.
        self.nodes[event.id] = node
        if not node.registered:
            # Nothing is known of its past, so it must not look as if nothing had ended there for hours.
            node.registered, node.registered_at = True, now
        node.declared = declared
        if layout:
            node.numa, node.devices, node.topology_policy, node.topology_scope = layout
        if event.schedulable is not None:
            node.schedulable = event.schedulable
        if event.labels is not None:
            node.labels = event.labels
        if event.taints is not None:
            node.taints = event.taints
        growth = size.vector - node.size.vector
        node.size = size
        node.free += growth
        node.allocatable += growth
        self.capacity += growth
        if machine is not node.machine:
            _move_to(node, machine)
        if event.labels is not None or event.taints is not None:
            self.inter_task.set_node(node)
        self._spec_changed(node)
        return node

    def remove_node(self, node: Node) -> None:
        """Its tasks and foreign users must have been released."""
        self.nodes.pop(node.id, None)
        self.capacity -= node.size.vector
        node.registered = False
        self.inter_task.remove_node(node)
        self._spec_changed(node)

    def add_foreign(self, report: SetForeign) -> Node:
        node = self.foreign[report.id] = self.node(report.node)
        use = node.foreign[report.id] = Foreign(report, self.lanes.pack(report.resources))
        _grant_foreign(node, use)
        node.device_usage += use.grant.load if use.grant else 0
        node.free -= use.need
        node.allocatable -= use.need
        if report.constraints:
            self.inter_task.add(report.constraints, node)
        self._changed(node)
        return node

    def remove_foreign(self, foreign_id: str, now: float) -> None:
        if node := self.foreign.pop(foreign_id, None):
            use = node.foreign.pop(foreign_id)
            node.allocatable += use.need
            node.foreign_device_usage -= use.grant.load if use.grant else 0
            if use.report.constraints:
                self.inter_task.remove(use.report.constraints, node)
            self.release(node, use.need, use.grant, now)
            self._changed(node)

    def by_name(self) -> list[Node]:
        return self.domains(None).get("", [])

    def domains(self, label: str | None) -> dict[str, list[Node]]:
        """The registered nodes by their value of a label, each list in the order of names."""
        if label not in self._views:
            domains = self._views[label] = {}
            for _, node in sorted(self.nodes.items()):
                value = "" if label is None else node.labels.get(label)
                if node.registered and value is not None:
                    domains.setdefault(value, []).append(node)
        return self._views[label]

    def candidates(self, shape: Shape) -> list[Node]:
        """The nodes that the shortest list of label values in the shape's filter leaves, in the order of names."""
        node_filter, *others = shape.node_filters
        if others or not node_filter.accepted:
            return self.by_name()
        label, values = node_filter.accepted[0]
        return sorted([node for value in values for node in self._with_label(label, value)], key=by_name)

    def wider_filter(self, shape: Shape) -> NodeFilter | None:
        """A task's filter without the label values that it refuses, if few nodes have them and it lists no others."""
        (node_filter,) = shape.node_filters
        if node_filter.accepted or not node_filter.refused:
            return None
        refused = sum(len(self._with_label(label, value)) for label, value in node_filter.refused)
        return node_filter.without_labels() if refused <= MAX_NODES_AVOIDED else None

    def pool_of(self, shape: Shape) -> dict[Node, None]:
        """The nodes that some member of the shape may run on and that have all its types, in the order of names."""
        if (pool := self._pools.get(shape.pool)) is None:
            pool, *others = map(self._pool_of_task, {each.pool: each for each in shape.members or (shape,)}.values())
            pool = dict.fromkeys(sorted({*chain(pool, *others)}, key=by_name)) if others else pool
            self._pools.put(shape.pool, pool)
        return pool

    def _pool_of_task(self, shape: Shape) -> dict[Node, None]:
        """Tasks that differ only in the label values that they list share the test of each node."""
        (node_filter,) = shape.node_filters
        key = (rest := node_filter.without_labels()), shape.types
        if (wider := self._wider_pools.get(key)) is None:
            suitable = (n for n in self.by_name() if n.passes(rest) and all(t in n.capacity for t in shape.resources))
            wider = self._wider_pools.put(key, dict.fromkeys(suitable))
        if node_filter.accepted:
            return {node: None for node in self.candidates(shape) if node in wider and node_filter.admits_labels(node)}
        pool = wider.copy()
        for label, value in node_filter.refused:
            for node in self._with_label(label, value):
                pool.pop(node, None)
        return pool

    def _with_label(self, label: Label, value: str) -> list[Node]:
        if label is None:
            return [self.nodes[value]] if value in self.nodes else []
        return self.domains(label).get(value, [])

    def is_alone_in(self, node: NodeInfo, scope: str) -> bool:
        """Whether the node's domain of that scope has no other node."""
        return scope == NODE or len(self.domains(scope).get(node.labels.get(scope, ""), ())) == 1

    def has_wide_rules(self, shape: Shape) -> bool:
        """Whether a task on one node can decide if the shape may run on another, by anything but a volume."""
        for member in shape.members or (shape,):
            if (rules := member.constraints) and (rules.affinity or rules.spread):
                return True
            for check in excludes.checks if (excludes := self.inter_task.filter_for(rules)) else ():
                if type(check) is CountCheck and len(self.domains(check.key)) < len(self.by_name()):
                    return True
        return False

    def sharing_volumes(self, shape: Shape) -> list[Node]:
        """The nodes on which one of the shape's volumes is in use."""
        return [
            self.nodes[node_id]
            for member in shape.members or (shape,)
            if member.constraints
            for volume in member.constraints.volumes
            for node_id in self.inter_task.nodes_using(volume.id)
        ]

    def gpu_share(self, memory: int) -> Resources:
        """The share that gives this many bytes on every GPU large enough to give them: NVIDIA's, if there are any."""
        machines = {node.machine for node in self.nodes.values() if node.machine}
        gpus = [d for machine in machines for d in machine.devices if is_gpu(d.resource) and d.memory >= memory]
        smallest = min(gpus, key=lambda gpu: (gpu.resource != GPU, gpu.resource, gpu.memory), default=None)
        return Resources({smallest.resource: thousandths(memory, smallest.memory)} if smallest else {GPU: UNIT})

    def _spec_changed(self, node: Node) -> None:
        node.accepts_any = node.registered and node.schedulable and not node.taints
        node.filter_cache.clear()
        node.refused = ()
        self.spec_version += 1
        self._views.clear()
        self._pools.clear()
        self._wider_pools.clear()
        self._changed(node)

    def _changed(self, node: Node) -> None:
        node.set_free(node.free)
        self.version += 1
        self.possible.clear()
        self.log(node)

    def _new_size(self, capacity: Resources) -> Size:
        if len(self._sizes) > len(self.nodes):
            self._sizes.clear()
        weighted = [(name, weight) for name, weight in sorted(self._weights.items()) if name in capacity]
        weighted_lanes = tuple((self.lanes.shift(name), float(capacity[name]), weight) for name, weight in weighted)
        total = sum(weight for _, weight in weighted) or 1.0
        size = Size(capacity, self.lanes.pack(capacity), weighted_lanes, -total if self.fullest_first else total)
        self._sizes[capacity] = size
        return size


def _layout_after(node: Node, event: SetNode, declared: Resources) -> tuple[_Layout, Machine | None]:
    from moorage.devices.machine import machine_for  # A twentieth of the start-up, where no node needs it.

    numa = node.numa if event.numa is None else event.numa
    devices = node.devices if event.devices is None else event.devices
    layout = numa, devices, event.topology_policy or node.topology_policy, event.topology_scope or node.topology_scope
    return layout, machine_for(*layout, declared.get(VCORE, 0)) if numa or devices else None


def _capacity(declared: Resources, machine: Machine) -> Resources:
    return Resources({VCORE: machine.cpus * UNIT, **(declared + machine.capacity)})


def _grant_foreign(node: Node, use: Foreign) -> None:
    report, known = use.report, use.grant or EMPTY_GRANT
    request = Request(report.resources, containers=report.containers, claim=report.claim)
    use.grant = node.force(request, report.devices or known.devices, report.cpus or known.cpus)
    node.foreign_device_usage += use.grant.load if use.grant else 0


def _move_to(node: Node, machine: Machine | None) -> None:
    """Grant the devices in use again, because a device usage is valid only on the machine that it was made for."""
    node.machine, node.device_usage, node.foreign_device_usage = machine, 0, 0
    for task in node.tasks:
        devices, cpus = (task.grant.devices, task.grant.cpus) if task.grant else (task.spec.devices, task.spec.cpus)
        if task.spec.claims:
            devices += task.spec.devices  # A claim keeps its devices even while the node does not list them.
        task.grant = node.force(task.shape.request, devices, cpus)
        node.device_usage += task.grant.load if task.grant else 0
    for use in node.foreign.values():
        _grant_foreign(node, use)
        node.device_usage += use.grant.load if use.grant else 0
