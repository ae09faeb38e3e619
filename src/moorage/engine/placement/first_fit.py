"""Fitting members onto nodes in any way at all, where the order of node choice would spread them too thin."""

from collections.abc import Callable, Sequence
from itertools import chain, islice, permutations

from moorage.devices.usage import Usage
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector

MAX_BACKTRACKING = 2000
"""How many more nodes are asked after the first dead end. That is exact for small gangs, and quick for all."""
MAX_ORDERS = 6
"""On one machine each member's devices are chosen without a look at the next, so another order may fit."""

Room = tuple[Vector, Usage]


def allocatable(node: Node) -> Room:
    return node.allocatable, node.foreign_device_usage


def pack(
    members: list[tuple[Shape, int]], nodes: list[Node], room_of: Callable[[Node], Room]
) -> list[tuple[Shape, Fit]] | None:
    """First fit with backtracking, the member with the fewest nodes first. Inter-task rules are ignored."""
    if len(members) < 2:
        return _first_fit(members, {shape: nodes for shape, _ in members}, room_of, patience=0)
    options = {shape: [n for n in nodes if _fit(shape, n, room_of(n))] for shape, _ in members}
    machines = [node for node in chain(*options.values()) if node.machine]
    order_matters = all(options.values()) and len(set(machines)) < len(machines)
    orders = permutations(sorted(members, key=lambda member: len(options[member[0]])))
    tries = (_first_fit(order, options, room_of, MAX_BACKTRACKING) for order in orders)
    return next(filter(None, islice(tries, MAX_ORDERS if order_matters else 1)), None)


def _first_fit(
    members: Sequence[tuple[Shape, int]],
    options: dict[Shape, list[Node]],
    room_of: Callable[[Node], Room],
    patience: int,
) -> list[tuple[Shape, Fit]] | None:
    queue = [shape for shape, count in members for _ in range(count)]
    rooms: dict[Node, Room] = {}
    placed: list[tuple[int, Room, Fit]] = []
    index, has_failed = 0, False
    while len(placed) < len(queue):
        shape = queue[len(placed)]
        if has_failed and (patience := patience - 1) < 0:
            return None
        if index < len(options[shape]):
            node = options[shape][index]
            free, device_usage = room = rooms.get(node) or room_of(node)
            if fit := _fit(shape, node, room):
                placed.append((index, room, fit))
                rooms[node] = free - shape.need, device_usage + (fit[1].load if fit[1] else 0)
                # Equal members take their nodes in order, or every dead end would be met in each permutation.
                index = index if queue[len(placed) % len(queue)] is shape else 0
            else:
                index += 1
        elif placed:
            index, room, (node, _) = placed.pop()
            rooms[node], index, has_failed = room, index + 1, True
        else:
            return None
    return [(shape, fit) for shape, (_, _, fit) in zip(queue, placed, strict=True)]


def _fit(shape: Shape, node: Node, room: Room) -> Fit | None:
    return node.fit(shape, *room) if shape.fits(room[0]) and node.penalty(shape) is not None else None
