"""Choosing the fewest and least precious tasks whose eviction lets a whole unit start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import filterfalse
from math import inf
from typing import Any

from msgspec import Struct

from moorage.engine.constraints.inter_task import Neighbours
from moorage.engine.gangs.lifecycle import placed_tasks
from moorage.engine.partition.partition import Partition
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.state.jobs import HELD, RUNNING, Task, Tier
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Trial
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Types, Vector, lanes_of, larger_of

Victim = list[Task]
"""What goes as one: a task, or a whole gang."""
Cost = tuple[int, int, int]
"""The worst class and the highest priority among victims, and the number of tasks."""


class _Price(Struct, frozen=True):
    """What room for a shape has cost on a node that was not the cheapest. It lasts until the node changes."""

    cost: Cost
    tiers: frozenset[Tier]
    exposed: frozenset[Tier]
    """Those of the node's tiers that victims could come from."""


def victims_among(tasks: Iterable[Task]) -> list[Victim]:
    victims: dict[object, Victim] = {}
    for task in tasks:
        if (task.state is RUNNING or task.state is HELD) and (task.gang or task) not in victims:
            victims[task.gang or task] = placed_tasks(task.gang) if task.gang else [task]
    return list(victims.values())


def newest_first(victim: Victim) -> tuple[float, int]:
    """The newest has the least work to lose. A hold has none."""
    task = victim[0]
    assert task.node
    return -(inf if task.state is HELD else task.started or 0.0), -task.node.tasks[task]


def _usual_order(victim: Victim) -> Any:
    return victim[0].tier.level, len(victim), newest_first(victim)


def _largest_first(victim: Victim) -> Any:
    return -sum(task.shape.need for task in victim), _usual_order(victim)


def _cost(victims: list[Victim]) -> Cost:
    protections, priorities = zip(*[victim[0].tier.level for victim in victims], strict=True)
    return max(protections), max(priorities), sum(map(len, victims))


class Eviction:
    """A trial, and the victims taken on it so far."""

    def __init__(self, partition: Partition, rights: Rights, tiers: dict[Tier, Vector], trial: Trial) -> None:
        self._partition = partition
        self._rights = rights
        self._tiers = tiers
        self.trial = trial
        self.victims: list[Victim] = []
        self._taken: set[Task] = set()
        self.short: Types = 0
        """Every type that has been found short."""
        for queue in rights.unit.job.queue.lineage:
            self.short |= rights.trial.short(queue, rights.unit.shape)
        self._for_quota = bool(self.short)

    def cost(self) -> tuple[int, ...]:
        return _cost(self.victims) if self.victims else ()

    def seat(self, task: Task, nodes: Iterable[Node], hopeless: set[Node]) -> bool:
        """Assign the task in free room, or else on the node where that costs least.

        Nodes that too few victims are on are added to `hopeless`, and those already in it are not looked at.
        """
        shape = task.shape
        fit = self._partition.choice.best(shape, self.trial)
        if fit is None and self._tiers and (found := self._cheapest_node(shape, nodes, hopeless)):
            node, victims, short = found
            for victim in victims:
                self._take(victim)
            self.victims += victims
            self.short |= short
            fit = self.trial.fit(shape, node)
        if fit:
            self.trial.assign(task, fit)
        return fit is not None

    def complete(self) -> bool:
        """With every member seated, say whether the plan can be carried out."""
        if self.short and not self.short & self._rights.named:
            return False
        if len(self.trial.placements) == 1 and not self._for_quota:
            return True  # The search of its one node has seen to the rest.
        if not self._relieve_quota():
            return False
        self._put_back()
        return self._is_fair()

    def _relieve_quota(self) -> bool:
        """Take victims on any node until the asker's queues are within their maxima."""
        if self._overdrawn():
            for victim in self._everywhere():
                victim = [task for task in victim if task not in self._taken]
                if self._is_of_use(victim, self._overdrawn()) and self._rights.may_take(victim, self.trial, self.short):
                    self._take(victim)
                    self.victims.append(victim)
                    if not self._overdrawn():
                        return True
            return False
        return True

    def _put_back(self) -> None:
        """Spare, last first, each victim that the plan turns out not to need."""
        seated: dict[Node, list[Task]] = {}
        for task, (node, _) in self.trial.placements.items():
            seated.setdefault(node, []).append(task)

        def holds(victim: Victim) -> bool:
            nodes = dict.fromkeys(task.node for task in victim if task.node in seated)
            return not self._overdrawn() and all(self._reseat(seated[node], node) for node in nodes if node)

        self.victims = self._needed(self.victims, holds, [])

    def _is_fair(self) -> bool:
        """A type may have turned out to be short only after a victim that holds it was chosen."""
        check = self._rights.trial.copy()
        for victim in self.victims:
            if not self._rights.may_take(victim, check, self.short):
                return False
            check.evict(victim)
        return True

    def _reseat(self, tasks: list[Task], node: Node) -> bool:
        """Whether the tasks still fit on their node, maybe on other devices."""
        trial = self.trial
        before = {task: trial.unassign(task) for task in tasks}
        for task in tasks:
            if fit := trial.admits(task.shape, node):
                trial.assign(task, fit)
                continue
            for each in tasks:
                if each in trial.placements:
                    trial.unassign(each)
                trial.assign(each, before[each])
            return False
        return True

    def _cheapest_node(
        self, shape: Shape, nodes: Iterable[Node], hopeless: set[Node]
    ) -> tuple[Node, list[Victim], Types] | None:
        best, lowest = None, None
        rest = filterfalse(hopeless.__contains__, nodes)
        contenders: Iterator[Node] = rest
        could_free = self._could_free(shape, self._tiers)
        while node := next(contenders, None):
            if node.penalty(shape) is None or not could_free(node):
                hopeless.add(node)
                continue
            short, as_booked = self._node_short(shape, node), node not in self.trial.touched
            if (short or self.short) and not (short | self.short) & self._rights.named:
                continue
            # Small victims can use up what a queue may lose, and leave too little for the large one that would do.
            victims = self._clear(shape, node, short, _usual_order) or self._clear(shape, node, short, _largest_first)
            if not victims:
                continue
            cost = _cost(victims)
            if lowest is None or cost < lowest:
                best, lowest = (node, victims, short), cost
                contenders = self._may_beat(shape, lowest, rest)
            elif as_booked:
                self._note_price(shape, node, cost)
        return best

    def _note_price(self, shape: Shape, node: Node, cost: Cost) -> None:
        """Only if nothing but the node itself, and which tiers are exposed, decides its victims."""
        if self.trial.gate(shape) or any(task.state is not RUNNING or task.gang or task.follows for task in node.tasks):
            return
        tiers = frozenset(task.tier for task in node.tasks)
        if self._stands(price := _Price(cost, tiers, tiers.intersection(self._tiers))):
            node.remember((_Price, shape), price)

    def _could_free(self, shape: Shape, tiers: dict[Tier, Vector]) -> Callable[[Node], bool]:
        free, mask = self.trial.free, tiers.get
        return lambda node: shape.fits(free(node) + sum([task.shape.need & mask(task.tier, 0) for task in node.tasks]))

    def _may_beat(self, shape: Shape, cost: Cost, nodes: Iterator[Node]) -> Iterator[Node]:
        """The nodes that pass a quick test for being cheaper: they need only cheaper victims, or fewer of them."""
        cheaper = {tier: mask for tier, mask in self._tiers.items() if tier.level < cost[:2]}
        equal = {tier: mask for tier, mask in self._tiers.items() if tier.level <= cost[:2]}
        with_cheaper, fewer = self._could_free(shape, cheaper), cost[2] - 1
        probe = shape.probe + fewer * reduce(larger_of, {tier.largest & mask for tier, mask in equal.items()})
        touched, types = self.trial.touched, shape.types
        if fewer <= 1 and not cheaper:  # So few nodes will pass that it pays to keep track of them.
            if not (roomy := touched.keys() | self._partition.fleet.with_room(probe, types)):
                return
            nodes = filter(roomy.__contains__, nodes)
        key, has_gate = (_Price, shape), self.trial.gate(shape) is not None
        for node in nodes:
            price: _Price | None = node.memo.get(key)
            if price and price.cost >= cost and not (has_gate or node in touched) and self._stands(price):
                continue
            if cheaper and with_cheaper(node):
                yield node
            elif (node.free + probe) & types == types or node in touched:
                free = self.trial.free(node)
                short = shape.short(free)
                lane = lanes_of(short & -short)
                sizes = sorted([task.shape.need & lane for task in node.tasks if task.tier in equal], reverse=True)
                if not shape.short(free + sum(sizes[:fewer])) & lane:
                    yield node

    def _stands(self, price: _Price) -> bool:
        exposed = price.exposed
        return price.tiers & self._tiers.keys() == exposed and not any(map(self._rights.guards, exposed))

    def _clear(self, shape: Shape, node: Node, short: Types, order: Callable[[Victim], Any]) -> list[Victim]:
        """The victims that make room on one node, or none if there are not enough. The trial is left as it was."""
        trial = self.trial
        taken: list[Victim] = []
        lacking, fit = short, None
        candidates = [task for task in node.tasks if task.tier in self._tiers and task not in self._taken]
        for victim in sorted(victims_among(candidates), key=order):
            here = victim
            if victim[0].gang or victim[0].follows:
                victim = [task for task in victim if task not in self._taken]
                here = [task for task in victim if task.node is node]
            helps = self._is_of_use(here, lacking) or self._is_in_the_way(here, shape, node)
            if helps and self._rights.may_take(victim, trial, short | self.short):
                self._take(victim)
                taken.append(victim)
                if fit := trial.admits(shape, node):
                    break
                lacking = self._node_short(shape, node)
        if fit and len(taken) > 1:
            taken = self._needed(taken[:-1], lambda _: trial.admits(shape, node) is not None, taken[-1:])
        for victim in taken:
            self._spare(victim)
        return taken if fit else []

    def _needed(
        self, victims: list[Victim], holds_without: Callable[[Victim], bool], needed: list[Victim]
    ) -> list[Victim]:
        """Those that cannot be spared, and after them those known to be `needed`."""
        for victim in reversed(victims):
            # An extra that was chosen by itself cannot stay when its gang goes.
            if not ((gang := victim[0].follows) and any(other[0].gang is gang for other in needed)):
                self._spare(victim)
                if holds_without(victim):
                    continue
                self._take(victim)
            needed.append(victim)
        return needed[::-1]

    def _everywhere(self) -> list[Victim]:
        queues = dict.fromkeys(tier.queue for tier in self._tiers)
        tasks = (task for queue in queues for task in queue.tasks() if task.tier in self._tiers)
        return sorted(victims_among(tasks), key=_usual_order)

    def _node_short(self, shape: Shape, node: Node) -> Types:
        short = shape.short(self.trial.free(node))
        if node.machine and node.machine.choose(busy := self.trial.busy(node), shape.request) is None:
            short |= self._partition.lanes.types(node.machine.short_types(busy, shape.request))
        return short

    def _overdrawn(self) -> Types:
        unit, overdrawn = self._rights.unit, 0
        for queue in unit.job.queue.lineage:
            if queue.limited:
                overdrawn |= (self.trial.used(queue) + queue.trip) & queue.limited & unit.shape.types
        return overdrawn

    def _is_of_use(self, tasks: Iterable[Task], short: Types) -> bool:
        return any(task.shape.types & short for task in tasks)

    def _is_in_the_way(self, tasks: Iterable[Task], shape: Shape, node: Node) -> bool:
        gate = self.trial.gate(shape)
        return bool(gate and gate(node)) and any(
            Neighbours.blocks(shape.constraints, t.spec.constraints) for t in tasks
        )

    def _take(self, victim: Victim) -> None:
        self.trial.evict(victim)
        self._taken.update(victim)

    def _spare(self, victim: Victim) -> None:
        self.trial.spare(victim)
        self._taken.difference_update(victim)
