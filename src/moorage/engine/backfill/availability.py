"""What has to end before one node can take a task."""

from collections.abc import Iterable

from moorage.engine.constraints.conflicts import CLUSTER, NODE, Domain, conflict_scopes, domain_of
from moorage.engine.constraints.filters import CountCheck, Filter
from moorage.engine.state.jobs import Task
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import Availability, NodeShare
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.reservation import NO_SHARE, is_expected_to_end
from moorage.engine.state.shapes import Shape
from moorage.model.constraints import UNCONSTRAINED


def availability(shape: Shape, node: Node, beside: NodeShare = NO_SHARE) -> Availability | None:
    """When the node has capacity and devices for one more task, beside those that the same holder has reserved."""
    cache, key = (node.cache or node.cached()).availability, shape if beside is NO_SHARE else (shape, beside)
    return cache[key] if key in cache else cache.put(key, _look_ahead(shape, node, beside))


def is_available_before(shape: Shape, node: Node, latest: float) -> bool:
    """On most nodes nothing at all ends so soon, which is quicker to see."""
    if (not node.tasks or node.tasks_by_deadline()[0].deadline >= latest) and not shape.fits(node.free):
        return False
    found = availability(shape, node)
    return found is not None and found[0] < latest


def _look_ahead(shape: Shape, node: Node, beside: NodeShare) -> Availability | None:
    if not shape.fits(node.allocatable - beside[0]) or node.penalty(shape) is None or shape in node.refused:
        return None
    machine, free, device_usage = node.machine, node.free - beside[0], node.device_usage + beside[1]
    short, count = shape.short(free), 0
    grant = machine.choose(device_usage, shape.request) if machine else None
    lacks_devices = machine is not None and grant is None
    if not (short or lacks_devices):
        return 0.0, 0, grant
    for task in node.tasks_by_deadline() if node.deadline_count else node.tasks:
        holds = task.shape.types & short or (lacks_devices and task.grant and task.grant.load)
        if holds and (not task.spec.service or is_expected_to_end(task)):
            free += task.shape.need
            count += 1
            short = shape.short(free)
            if machine:
                device_usage -= task.grant.load if task.grant else 0
                lacks_devices = (grant := machine.choose(device_usage, shape.request)) is None
            if not (short or lacks_devices):
                return task.deadline, count, grant
    return None


class Blockers:
    """The running tasks that keep a shape off nodes through inter-task rules. It is valid until anything changes."""

    def __init__(self, node_set: NodeSet, shape: Shape) -> None:
        self._node_set = node_set
        self._shape = shape
        self._in_domain: dict[Domain, list[Task]] = {}
        self._without: dict[tuple[Task, ...], Filter | None] = {}
        self._excludes = node_set.inter_task.filter_for(shape.constraints)

    def not_before(self) -> float:
        """When the tasks will have ended that keep it off every node, by a volume that it must have alone."""
        node_set, latest = self._node_set, 0.0
        for volume in (self._shape.constraints or UNCONSTRAINED).volumes:
            for node_id in node_set.inter_task.nodes_using(volume.id) if volume.exclusive == "cluster" else ():
                for task in node_set.nodes[node_id].tasks:
                    if any(each.id == volume.id for each in (task.spec.constraints or UNCONSTRAINED).volumes):
                        latest = max(latest, task.deadline)
        return latest

    def of(self, node: Node) -> tuple[Task, ...] | None:
        """None if the node would stay closed without all of them that are expected to end."""
        if not (tasks := self.around(node)):
            return None
        if tasks not in self._without:
            later = Plan(self._node_set)
            later.evict(tasks)
            self._without[tasks] = later.filter_for(self._shape)
        excludes = self._without[tasks]
        return None if excludes and excludes(node) else tasks

    def around(self, node: Node) -> tuple[Task, ...]:
        tasks: list[Task] = []
        for check in self._excludes.checks if self._excludes else ():
            if isinstance(check, CountCheck):
                tasks += self._tasks_in(node, check.key) if check.exclusion(node) else ()
            else:
                tasks += self._tasks_in(node, NODE) + self._tasks_in(node, CLUSTER)
        return tuple(dict.fromkeys(tasks))

    def _nodes_in(self, node: Node, scope: str) -> Iterable[Node]:
        node_set, volumes = self._node_set, (self._shape.constraints or UNCONSTRAINED).volumes
        if scope == CLUSTER:
            return [node_set.nodes[id] for volume in volumes for id in node_set.inter_task.nodes_using(volume.id)]
        return [node] if scope == NODE else node_set.domains(scope).get(node.labels.get(scope, ""), [])

    def _tasks_in(self, node: Node, scope: str) -> list[Task]:
        if (domain := domain_of(node, scope)) not in self._in_domain:
            nodes = self._nodes_in(node, scope)
            own = self._shape.constraints or UNCONSTRAINED
            if scope not in (NODE, CLUSTER) and (ids := self._node_set.inter_task.nodes_with_peers(own)) is not None:
                nodes = [node for node in nodes if node.id in ids]
            self._in_domain[domain] = [
                task
                for each in nodes
                for task in each.tasks
                if task.spec.constraints and is_expected_to_end(task)
                if scope in conflict_scopes(own, task.spec.constraints)
            ]
        return self._in_domain[domain]
