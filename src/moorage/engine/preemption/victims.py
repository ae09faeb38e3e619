"""Choosing the fewest and least precious tasks whose eviction lets a whole unit start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import filterfalse
from math import inf
from typing import Any

from moorage.engine.constraints.inter_task import InterTaskState
from moorage.engine.gangs.lifecycle import placed_tasks
from moorage.engine.partition.partition import Partition
from moorage.engine.preemption.eligibility import VictimRules
from moorage.engine.state.jobs import PLACEHOLDER, RUNNING, Task, VictimClass
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import Cost, EvictionCost
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, Types, Vector, at_least_zero, lanes_of, larger_of

Victim = list[Task]
"""What goes as one: a task, or a whole gang."""


def victims_among(tasks: Iterable[Task]) -> list[Victim]:
    victims: dict[object, Victim] = {}
    for task in tasks:
        if (task.state is RUNNING or task.state is PLACEHOLDER) and (task.gang or task) not in victims:
            victims[task.gang or task] = placed_tasks(task.gang) if task.gang else [task]
    return list(victims.values())


def newest_first(victim: Victim) -> tuple[float, int]:
    """The newest has the least work to lose. A placeholder has none."""
    task = victim[0]
    assert task.node
    return -(inf if task.state is PLACEHOLDER else task.started or 0.0), -task.node.tasks[task]


def _usual_order(victim: Victim) -> Any:
    return victim[0].victim_class.level, len(victim), newest_first(victim)


def _largest_first(victim: Victim) -> Any:
    return -sum(task.shape.need for task in victim), _usual_order(victim)


def _cost(victims: list[Victim]) -> Cost:
    protections, priorities = zip(*[victim[0].victim_class.level for victim in victims], strict=True)
    return max(protections), max(priorities), sum(map(len, victims))


class Eviction:
    """A plan, and the victims taken on it so far."""

    def __init__(
        self, partition: Partition, rules: VictimRules, victim_classes: dict[VictimClass, Vector], plan: Plan
    ) -> None:
        self._partition = partition
        self._rules = rules
        self._victim_classes = victim_classes
        self.plan = plan
        self.victims: list[Victim] = []
        self._taken: set[Task] = set()
        self.short: Types = 0
        """Every type that has been found short."""
        for queue in rules.unit.job.queue.path_to_root:
            self.short |= rules.plan.short(queue, rules.unit.shape)
        self._for_quota = bool(self.short)

    def cost(self) -> tuple[int, ...]:
        return _cost(self.victims) if self.victims else ()

    def seat(self, task: Task, nodes: Iterable[Node], hopeless: set[Node]) -> bool:
        """Assign the task in free capacity, or else on the node where that costs least.

        Nodes that too few victims are on are added to `hopeless`, and those already in it are not looked at.
        """
        shape = task.shape
        fit = self._partition.choice.best(shape, self.plan)
        if fit is None and self._victim_classes and (found := self._cheapest_node(shape, nodes, hopeless)):
            node, victims, short = found
            for victim in victims:
                self._take(victim)
            self.victims += victims
            self.short |= short
            fit = self.plan.fit(shape, node)
        if fit:
            self.plan.assign(task, fit)
        return fit is not None

    def complete(self) -> bool:
        """With every member placed, say whether the plan can be carried out."""
        if self.short and not self.short & self._rules.named:
            return False
        if len(self.plan.placements) == 1 and not self._for_quota:
            return True  # The search of its one node has seen to the rest.
        if not self._relieve_quota():
            return False
        self._put_back()
        return self._is_fair()

    def _relieve_quota(self) -> bool:
        """Take victims on any node until the preemptor's queues are within their maxima."""
        if self._overdrawn():
            for victim in self._everywhere():
                victim = [task for task in victim if task not in self._taken]
                if self._is_of_use(victim, self._overdrawn()) and self._rules.may_take(victim, self.plan, self.short):
                    self._take(victim)
                    self.victims.append(victim)
                    if not self._overdrawn():
                        return True
            return False
        return True

    def _put_back(self) -> None:
        """Spare, last first, each victim that the plan turns out not to need."""
        placed: dict[Node, list[Task]] = {}
        for task, (node, _) in self.plan.placements.items():
            placed.setdefault(node, []).append(task)

        def holds(victim: Victim) -> bool:
            nodes = dict.fromkeys(task.node for task in victim if task.node in placed)
            return not self._overdrawn() and all(self._replan(placed[node], node) for node in nodes if node)

        self.victims = self._needed(self.victims, holds, [])

    def _is_fair(self) -> bool:
        """A type may have turned out to be short only after a victim that holds it was chosen."""
        check = self._rules.plan.copy()
        for victim in self.victims:
            if not self._rules.may_take(victim, check, self.short):
                return False
            check.evict(victim)
        return True

    def _replan(self, tasks: list[Task], node: Node) -> bool:
        """Whether the tasks still fit on their node, maybe on other devices."""
        plan = self.plan
        before = {task: plan.unassign(task) for task in tasks}
        for task in tasks:
            if fit := plan.admits(task.shape, node):
                plan.assign(task, fit)
                continue
            for each in tasks:
                if each in plan.placements:
                    plan.unassign(each)
                plan.assign(each, before[each])
            return False
        return True

    def _cheapest_node(
        self, shape: Shape, nodes: Iterable[Node], hopeless: set[Node]
    ) -> tuple[Node, list[Victim], Types] | None:
        best, lowest = None, None
        rest = filterfalse(hopeless.__contains__, nodes)
        contenders: Iterator[Node] = rest
        could_free = self._could_free(shape, self._victim_classes)
        while node := next(contenders, None):
            if node.penalty(shape) is None or not could_free(node):
                hopeless.add(node)
                continue
            short, is_unchanged = self._node_short(shape, node), node not in self.plan.touched
            if (short or self.short) and not (short | self.short) & self._rules.named:
                continue
            # Small victims can use up what a queue may lose, and leave too little for the large one that would do.
            victims = self._clear(shape, node, short, _usual_order) or self._clear(shape, node, short, _largest_first)
            if not victims:
                continue
            cost = _cost(victims)
            if lowest is None or cost < lowest:
                best, lowest = (node, victims, short), cost
                contenders = self._may_beat(shape, lowest, rest)
            elif is_unchanged:
                self._note_price(shape, node, cost)
        return best

    def _note_price(self, shape: Shape, node: Node, cost: Cost) -> None:
        """Only if nothing but the node itself, and which victim classes are exposed, decides its victims."""
        if self.plan.filter_for(shape) or any(
            task.state is not RUNNING or task.gang or task.elastic_gang for task in node.tasks
        ):
            return
        victim_classes = frozenset(task.victim_class for task in node.tasks)
        if self._stands(price := EvictionCost(cost, victim_classes, victim_classes.intersection(self._victim_classes))):
            node.cached().eviction_costs.put(shape, price)

    def _could_free(self, shape: Shape, victim_classes: dict[VictimClass, Vector]) -> Callable[[Node], bool]:
        free, mask = self.plan.free, victim_classes.get
        return lambda node: shape.fits(
            free(node) + sum([task.shape.need & mask(task.victim_class, 0) for task in node.tasks])
        )

    def _may_beat(self, shape: Shape, cost: Cost, nodes: Iterator[Node]) -> Iterator[Node]:
        """The nodes that pass a quick test for being cheaper: they need only cheaper victims, or fewer of them."""
        cheaper = {
            victim_class: mask for victim_class, mask in self._victim_classes.items() if victim_class.level < cost[:2]
        }
        equal = {
            victim_class: mask for victim_class, mask in self._victim_classes.items() if victim_class.level <= cost[:2]
        }
        with_cheaper, fewer = self._could_free(shape, cheaper), cost[2] - 1
        largest = reduce(larger_of, {victim_class.largest & mask for victim_class, mask in equal.items()})
        rest, touched = Demand(at_least_zero(shape.need - fewer * largest)), self.plan.touched
        if fewer <= 1 and not cheaper:  # So few nodes will pass that it pays to keep track of them.
            if not (roomy := touched.keys() | self._partition.node_set.with_room(rest)):
                return
            nodes = filter(roomy.__contains__, nodes)
        has_filter = self.plan.filter_for(shape) is not None
        for node in nodes:
            price = node.cache and node.cache.eviction_costs.get(shape)
            if price and price.cost >= cost and not (has_filter or node in touched) and self._stands(price):
                continue
            if cheaper and with_cheaper(node):
                yield node
            elif rest.fits(node.free) or node in touched:
                free = self.plan.free(node)
                short = shape.short(free)
                lane = lanes_of(short & -short)
                sizes = sorted(
                    [task.shape.need & lane for task in node.tasks if task.victim_class in equal], reverse=True
                )
                if not shape.short(free + sum(sizes[:fewer])) & lane:
                    yield node

    def _stands(self, price: EvictionCost) -> bool:
        exposed = price.exposed
        return price.victim_classes & self._victim_classes.keys() == exposed and not any(
            map(self._rules.guards, exposed)
        )

    def _clear(self, shape: Shape, node: Node, short: Types, order: Callable[[Victim], Any]) -> list[Victim]:
        """The victims that make capacity on one node, or none if there are not enough. The plan is left as it was."""
        plan = self.plan
        taken: list[Victim] = []
        lacking, fit = short, None
        candidates = [
            task for task in node.tasks if task.victim_class in self._victim_classes and task not in self._taken
        ]
        for victim in sorted(victims_among(candidates), key=order):
            here = victim
            if victim[0].gang or victim[0].elastic_gang:
                victim = [task for task in victim if task not in self._taken]
                here = [task for task in victim if task.node is node]
            helps = self._is_of_use(here, lacking) or self._is_in_the_way(here, shape, node)
            if helps and self._rules.may_take(victim, plan, short | self.short):
                self._take(victim)
                taken.append(victim)
                if fit := plan.admits(shape, node):
                    break
                lacking = self._node_short(shape, node)
        if fit and len(taken) > 1:
            taken = self._needed(taken[:-1], lambda _: plan.admits(shape, node) is not None, taken[-1:])
        for victim in taken:
            self._unevict(victim)
        return taken if fit else []

    def _needed(
        self, victims: list[Victim], holds_without: Callable[[Victim], bool], needed: list[Victim]
    ) -> list[Victim]:
        """Those that cannot be spared, and after them those known to be `needed`."""
        for victim in reversed(victims):
            # An elastic task that was chosen by itself cannot stay when its gang goes.
            if not ((gang := victim[0].elastic_gang) and any(other[0].gang is gang for other in needed)):
                self._unevict(victim)
                if holds_without(victim):
                    continue
                self._take(victim)
            needed.append(victim)
        return needed[::-1]

    def _everywhere(self) -> list[Victim]:
        queues = dict.fromkeys(victim_class.queue for victim_class in self._victim_classes)
        tasks = (task for queue in queues for task in queue.tasks() if task.victim_class in self._victim_classes)
        return sorted(victims_among(tasks), key=_usual_order)

    def _node_short(self, shape: Shape, node: Node) -> Types:
        short = shape.short(self.plan.free(node))
        if node.machine and node.machine.choose(device_usage := self.plan.device_usage(node), shape.request) is None:
            short |= self._partition.lanes.types(node.machine.short_types(device_usage, shape.request))
        return short

    def _overdrawn(self) -> Types:
        unit, overdrawn = self._rules.unit, 0
        for queue in unit.job.queue.path_to_root:
            if queue.limited_mask:
                overdrawn |= queue.exceeded(self.plan.used(queue)) & unit.shape.types
        return overdrawn

    def _is_of_use(self, tasks: Iterable[Task], short: Types) -> bool:
        return any(task.shape.types & short for task in tasks)

    def _is_in_the_way(self, tasks: Iterable[Task], shape: Shape, node: Node) -> bool:
        excludes = self.plan.filter_for(shape)
        return bool(excludes and excludes(node)) and any(
            InterTaskState.blocks(shape.constraints, t.spec.constraints) for t in tasks
        )

    def _take(self, victim: Victim) -> None:
        self.plan.evict(victim)
        self._taken.update(victim)

    def _unevict(self, victim: Victim) -> None:
        self.plan.unevict(victim)
        self._taken.difference_update(victim)
