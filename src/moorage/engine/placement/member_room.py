"""How many members of a gang one node holds, alone and in combination."""

from collections.abc import Callable, Hashable, Sequence
from itertools import product

from msgspec import Struct

from moorage.devices.usage import Usage
from moorage.engine.constraints.ports_and_volumes import compete
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector, copies_in
from moorage.model.constraints import UNCONSTRAINED, Constraints

Room = tuple[Vector, Usage]
"""What is free on a node, and which of its devices are in use."""
Counts = tuple[int, ...]
"""A number for each kind of member."""
Allows = Callable[[Shape, Node], bool]


class Patterns(Struct, eq=False):
    """The combinations of members that fit on a node together."""

    orders: dict[Counts, tuple[int, ...]]
    """For each combination, its members' kinds in an order in which the node gives all of them their devices."""
    maximal: list[Counts]


def allocatable(node: Node) -> Room:
    return node.allocatable, node.foreign_device_usage


def room_after(room: Room, shape: Shape, fit: Fit) -> Room:
    return room[0] - shape.need, room[1] + (fit[1].load if fit[1] else 0)


class MemberRoom:
    """Kinds of member are known by their positions in `members`.

    Of the rules between members, only those that keep two of them off one node are applied.
    """

    def __init__(self, members: Sequence[tuple[Shape, int]], allows: Allows | None = None) -> None:
        self.shapes = [shape for shape, _ in members]
        self.counts: Counts = tuple([count for _, count in members])
        self.steps = 0
        """How many combinations `patterns` has tried."""
        self._allows = allows
        rules = [shape.constraints for shape in self.shapes if shape.constraints]
        self._has_conflicts = any(each.anti_affinity or each.ports for each in rules)
        self._labels = list({peers.topology_key: None for each in rules for peers in each.anti_affinity})
        self._conflicts: dict[tuple[int, int], tuple[bool, list[str]]] = {}
        self._copies: dict[Hashable, int] = {}
        self._patterns: dict[Hashable, Patterns] = {}

    def may_use(self, kind: int, node: Node) -> bool:
        shape = self.shapes[kind]
        if node.penalty(shape) is None or shape in node.refused:
            return False
        return self._allows is None or self._allows(shape, node)

    def conflict(self, kind: int, other: int, node: Node) -> bool:
        """Whether an anti-affinity or a host port keeps two such members from sharing the node."""
        if not self._has_conflicts:
            return False
        if (kind, other) not in self._conflicts:
            pair = (self.shapes[each].constraints or UNCONSTRAINED for each in (kind, other))
            self._conflicts[kind, other] = _conflict(*pair)
        everywhere, labels = self._conflicts[kind, other]
        return everywhere or any(label in node.labels for label in labels)

    def copies(self, kind: int, node: Node, room: Room) -> int:
        """How many members of one kind the node holds, up to the number that the gang has."""
        key = kind, node.machine, room
        copies = self._copies.get(key)
        if copies is None:
            shape, usage = self.shapes[kind], room[1]
            copies = copies_in(room[0], shape.need, self.counts[kind])
            if machine := node.machine:
                most, copies = copies, 0
                while copies < most and (grant := machine.choose(usage, shape.request)):
                    copies, usage = copies + 1, usage + grant.load
            self._copies[key] = copies
        if not copies or not self.may_use(kind, node):
            return 0
        return 1 if self.conflict(kind, kind, node) else copies

    def patterns(self, node: Node, room: Room, max_steps: int) -> Patterns:
        """Nodes that are alike to this gang get the same object. It is incomplete once `steps` is past `max_steps`."""
        kinds = [kind for kind, shape in enumerate(self.shapes) if shape.fits(room[0]) and self.may_use(kind, node)]
        key = tuple(kinds), node.machine, room, *[label in node.labels for label in self._labels]
        if key not in self._patterns:
            orders = self._combinations(kinds, node, room, max_steps)
            maximal = [counts for counts in orders if not any(_plus_one(counts, kind) in orders for kind in kinds)]
            found = Patterns(orders, maximal)
            self._patterns[key] = self._patterns.setdefault((node.machine, *orders.items()), found)
        return self._patterns[key]

    def _combinations(self, kinds: list[int], node: Node, room: Room, max_steps: int) -> dict[Counts, tuple[int, ...]]:
        # A machine chooses each member's devices without a look at the next, so there every order is tried.
        none: Counts = (0,) * len(self.shapes)
        orders: dict[Counts, tuple[int, ...]] = {none: ()}
        latest: dict[tuple[Counts, Room], tuple[int, ...]] = {(none, room): ()}
        while latest and self.steps <= max_steps:
            before, latest = latest, {}
            for ((counts, left), order), kind in product(before.items(), kinds):
                if counts[kind] == self.counts[kind] or (order and kind < order[-1] and not node.machine):
                    continue
                self.steps += 1
                if self.steps > max_steps:
                    break
                shape = self.shapes[kind]
                fit = node.fit(shape, *left)
                if fit and not any(counts[other] and self.conflict(kind, other, node) for other in kinds):
                    grown = _plus_one(counts, kind)
                    latest.setdefault((grown, room_after(left, shape, fit)), (*order, kind))
                    orders.setdefault(grown, (*order, kind))
        return orders


def _plus_one(counts: Counts, kind: int) -> Counts:
    return (*counts[:kind], counts[kind] + 1, *counts[kind + 1 :])


def _conflict(one: Constraints, other: Constraints) -> tuple[bool, list[str]]:
    """Whether two tasks can share no node at all, and the labels of the nodes that they cannot share."""
    labels = [
        peers.topology_key
        for first, second in ((one, other), (other, one))
        for peers in first.anti_affinity
        if peers.include(second.identity)
    ]
    return compete(Constraints(ports=one.ports), Constraints(ports=other.ports)), labels
