"""What has to end before one node can take a task."""

from collections.abc import Iterable
from operator import attrgetter

from moorage.engine.constraints.conflicts import CLUSTER, NODE, Domain, conflict_scopes, domain_of
from moorage.engine.constraints.filters import CountCheck
from moorage.engine.state.jobs import Task
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import Availability, NodeShare
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.reservation import NO_SHARE, is_expected_to_end
from moorage.engine.state.shapes import Shape
from moorage.model.constraints import UNCONSTRAINED

_deadline = attrgetter("deadline")


def availability(shape: Shape, node: Node, beside: NodeShare = NO_SHARE) -> Availability | None:
    """Of capacity and devices for one more task, beside those that the same holder has reserved there."""
    cache, key = (node.cache or node.cached()).availability, (shape, beside)
    return cache[key] if key in cache else cache.put(key, _look_ahead(shape, node, beside))


def _look_ahead(shape: Shape, node: Node, beside: NodeShare) -> Availability | None:
    machine = node.machine
    if not shape.fits(node.allocatable - beside[0]) or node.penalty(shape) is None or shape in node.refused:
        return None
    free, device_usage = node.free - beside[0], node.device_usage + beside[1]
    short, grant = shape.short(free), machine.choose(device_usage, shape.request) if machine else None
    if not short and (grant or not machine):
        return 0.0, 0, grant
    count = 0
    for task in _by_deadline(node) if node.deadline_count else node.tasks:
        holds_devices = machine and not grant and task.grant and task.grant.load
        if (task.shape.types & short or holds_devices) and is_expected_to_end(task):
            free += task.shape.need
            count += 1
            if machine:
                device_usage -= task.grant.load if task.grant else 0
                grant = machine.choose(device_usage, shape.request)
            if not (short := shape.short(free)) and (grant or not machine):
                return task.deadline, count, grant
    return None


def _by_deadline(node: Node) -> list[Task]:
    cache = node.cached()
    cache.by_deadline = cache.by_deadline or sorted(node.tasks, key=_deadline)
    return cache.by_deadline


class Blockers:
    """The running tasks that keep a shape off nodes through inter-task rules. It is valid until anything changes."""

    def __init__(self, node_set: NodeSet, shape: Shape) -> None:
        self._node_set = node_set
        self._shape = shape
        self._in_domain: dict[Domain, list[Task]] = {}

    def of(self, node: Node) -> list[Task] | None:
        """None if the node would stay closed without all of them that are expected to end."""
        tasks = self.around(node)
        later = Plan(self._node_set)
        later.evict(tasks)
        excludes = later.filter_for(self._shape)
        return tasks if tasks and not (excludes and excludes(node)) else None

    def around(self, node: Node) -> list[Task]:
        excludes = self._node_set.inter_task.filter_for(self._shape.constraints)
        scopes: list[str] = []
        for check in excludes.checks if excludes else ():
            if check.exclusion(node):
                scopes += [check.key] if isinstance(check, CountCheck) else self._volume_scopes()
        return list(dict.fromkeys(task for scope in scopes for task in self._tasks_in(node, scope)))

    def _volume_scopes(self) -> list[str]:
        volumes = (self._shape.constraints or UNCONSTRAINED).volumes
        return [NODE, CLUSTER] if any(volume.exclusive == "cluster" for volume in volumes) else [NODE]

    def _tasks_in(self, node: Node, scope: str) -> list[Task]:
        _, value = domain = domain_of(node, scope)
        if domain not in self._in_domain:
            nodes: Iterable[Node] = [node]
            if scope != NODE:
                nodes = self._node_set.domains(None if scope == CLUSTER else scope).get(value or "", [])
            own = self._shape.constraints or UNCONSTRAINED
            self._in_domain[domain] = [
                task
                for each in nodes
                for task in each.tasks
                if task.spec.constraints and is_expected_to_end(task)
                if scope in conflict_scopes(own, task.spec.constraints)
            ]
        return self._in_domain[domain]
