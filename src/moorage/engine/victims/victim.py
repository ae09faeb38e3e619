"""What can be evicted as one, and the order in which it goes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import chain
from math import inf
from operator import attrgetter
from typing import Final

from msgspec import Struct

from moorage.devices.usage import Usage
from moorage.engine.state.jobs import PLACEHOLDER, Gang, Task
from moorage.engine.state.node import Node
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Demand, Types, Vector
from moorage.model.events import TaskGroup

NEVER_A_VICTIM: Final = 4

Cost = tuple[int, int, int]
"""The worst class and the highest priority among some victims, and their number of tasks. Lower is better."""


class VictimGroup(Struct, eq=False):
    """The victims of one queue that have the same class and hold the same types."""

    queue: Queue
    protection: int
    types: Types
    victims: dict[int, dict[Victim, None]] = {}
    """By priority."""
    priorities: list[int] = []
    """Ascending."""
    nodes: dict[int, int] = {}
    """For each priority, a bitmap of the nodes that its victims are on."""
    sizes: dict[Vector, int] = {}
    """How many victims there are of each size."""
    ordered: list[Victim] | None = None
    """Kept up to date only once it has been asked for, which most preemptions never do."""

    def in_order(self) -> list[Victim]:
        if self.ordered is None:
            self.ordered = sorted(chain(*self.victims.values()), key=by_order)
        return self.ordered


Exposed = dict[VictimGroup, float]
"""The groups that a preemptor may take victims from, each with the highest priority that it may evict."""


class Holding(Struct, eq=False):
    """What a victim holds on one node."""

    victim: Victim
    tasks: dict[Task, int]
    """With the serial of each one's allocation."""
    need: Vector

    def load(self) -> Usage:
        return sum([task.grant.load for task in self.tasks if task.grant])


class Victim(Struct, eq=False):
    """A task, or the placed members of a gang."""

    tasks: list[Task]
    gang: Gang | None
    elastic: list[Victim]
    """A gang's elastic tasks. Each is a victim of its own, but they also go when the gang goes."""
    demand: Demand
    """With `elastic`."""
    group: VictimGroup
    priority: int
    order: tuple[int, int, int, float, int]
    """Its `Cost`, then the newest first, since that has the least work to lose. A placeholder has none."""
    holdings: dict[Node, Holding] = {}

    def all_tasks(self) -> list[Task]:
        return [*self.tasks, *(each.tasks[0] for each in self.elastic)]


by_order = attrgetter("order")


def protection_of(spec: TaskGroup) -> int:
    """The class of a victim. The lowest goes first: ordinary, originator, opted out, both."""
    return NEVER_A_VICTIM if spec.required_node else spec.originator + 2 * (not spec.preemptible)


def newest_first(task: Task) -> tuple[float, int]:
    assert task.node
    return -(inf if task.state is PLACEHOLDER else task.started or 0.0), -task.node.tasks[task]


def without_followers(victims: Collection[Victim]) -> list[Victim]:
    """Leaves out the elastic tasks that go with a gang among these victims."""
    followers = {each for victim in victims for each in victim.elastic}
    return [victim for victim in victims if victim not in followers]


def cost_of(victims: Iterable[Victim]) -> Cost:
    protections, priorities, sizes, *_ = zip(*map(by_order, victims), strict=True)
    return max(protections), max(priorities), sum(sizes)
