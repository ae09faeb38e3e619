"""Whether a kubelet may be given a placed task now. It knows nothing of placeholders, nominations and unsent tasks."""

from collections.abc import Collection, Iterator

from moorage.devices.admission import admissions
from moorage.devices.machine import Machine
from moorage.devices.usage import EMPTY_GRANT, Grant, Usage
from moorage.engine.engine import Engine
from moorage.engine.state.jobs import NOMINATED, PLACEHOLDER, TERMINATING, Task
from moorage.engine.state.node import Node
from moorage.model.decisions import Place
from moorage.model.events import Regrant, TaskGrant


class Admission:
    """The tasks that have devices or CPUs on one node, and that its kubelet has yet to admit."""

    def __init__(self, node: Node, machine: Machine, unsent: Collection[tuple[str, str]]) -> None:
        self._node, self._machine = node, machine
        pinned = [task for task in node.tasks if _grant(task).load]
        self._nominated = [task for task in pinned if task.state is NOMINATED]
        self._pending = {
            (task.job.id, task.name): task
            for task in pinned
            if task.state is PLACEHOLDER or (task.state is not NOMINATED and (task.job.id, task.name) in unsent)
        }
        self._admitted = node.device_usage - _load(*self._pending.values(), *self._nominated)
        self._victims = _load(*(task for task in pinned if task.state is TERMINATING))

    def is_gang_member(self, job: str, name: str) -> bool:
        return self._pending[job, name].gang is not None

    def is_possible(self) -> bool:
        """Whether the kubelet would admit all of them in some order."""
        return next(self._outcomes(self._admitted, list(self._pending.values())), None) is not None

    def starting_with(self, job: str, name: str) -> Regrant | None:
        """The grants that change if this task is next. None if the kubelet would refuse it, or then another."""
        first = self._pending.get((job, name))
        grant = first and self._machine.choose_again(self._admitted, first.shape.request, _grant(first))
        if first is None or (grant and grant.load == _grant(first).load):
            return Regrant(self._node.id, at=0)
        others = [task for task in self._pending.values() if task is not first]
        if not grant or (outcome := next(self._outcomes(self._admitted + grant.load, others), None)) is None:
            return None
        changed = ((task, new) for task, new in (outcome | {first: grant}).items() if new.load != _grant(task).load)
        grants = tuple(TaskGrant(task.job.id, task.name, new.devices, new.cpus) for task, new in changed)
        return Regrant(self._node.id, grants, at=0)

    def _outcomes(self, usage: Usage, tasks: list[Task]) -> Iterator[dict[Task, Grant]]:
        """Nominated tasks come last, when their victims have gone."""
        later = [(task.shape.request, _grant(task)) for task in self._nominated]
        for grants in admissions(self._machine, usage, [(task.shape.request, _grant(task)) for task in tasks]):
            after = usage + sum(grant.load for grant in grants) - self._victims
            if (nominations := next(admissions(self._machine, after, later), None)) is not None:
                yield dict(zip(tasks + self._nominated, grants + nominations, strict=True))


def admission_at(engine: Engine, place: Place, unsent: Collection[tuple[str, str]]) -> Admission | None:
    """`unsent` has the job and name of each task that is placed there and not bound. None if no order matters."""
    job = engine.job(place.job)
    task = job.tasks.get(place.task) if job else None
    node = task.node if task else None
    return Admission(node, node.machine, unsent) if node and node.machine and node.topology_policy != "none" else None


def _grant(task: Task) -> Grant:
    return task.grant or EMPTY_GRANT


def _load(*tasks: Task) -> Usage:
    return sum(_grant(task).load for task in tasks)
