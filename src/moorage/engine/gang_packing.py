"""Fitting members onto nodes in any way at all, where the order of node choice would spread them too thin."""

from collections.abc import Callable

from moorage.devices.usage import Usage
from moorage.engine.fleet import Fit, Node
from moorage.engine.shapes import Shape
from moorage.engine.vectors import Vector

MAX_SECOND_THOUGHTS = 2000
"""How many more nodes are asked after the first dead end. That is exact for small gangs, and quick for all."""

Room = tuple[Vector, Usage]


def emptied(node: Node) -> Room:
    return node.emptied, node.foreign_busy


def pack(
    members: list[tuple[Shape, int]], nodes: list[Node], room_of: Callable[[Node], Room]
) -> list[tuple[Shape, Fit]] | None:
    """First fit with backtracking, the member with the fewest nodes to choose from first. Neighbours are ignored."""
    options = {shape: nodes for shape, _ in members}
    patience = 0
    if len(members) > 1:
        options = {shape: [n for n in nodes if _fit(shape, n, room_of(n))] for shape, _ in members}
        patience = MAX_SECOND_THOUGHTS
    queue = [shape for shape, count in sorted(members, key=lambda each: len(options[each[0]])) for _ in range(count)]
    rooms: dict[Node, Room] = {}
    seated: list[tuple[int, Room, Fit]] = []
    index, has_failed = 0, False
    while len(seated) < len(queue):
        shape = queue[len(seated)]
        if has_failed and (patience := patience - 1) < 0:
            return None
        if index < len(options[shape]):
            node = options[shape][index]
            free, busy = room = rooms.get(node) or room_of(node)
            if fit := _fit(shape, node, room):
                seated.append((index, room, fit))
                rooms[node] = free - shape.need, busy + (fit[1].load if fit[1] else 0)
                # Equal members take their nodes in order, or every dead end would be met in each permutation.
                index = index if queue[len(seated) % len(queue)] is shape else 0
            else:
                index += 1
        elif seated:
            index, room, (node, _) = seated.pop()
            rooms[node], index, has_failed = room, index + 1, True
        else:
            return None
    return [(shape, fit) for shape, (_, _, fit) in zip(queue, seated, strict=True)]


def _fit(shape: Shape, node: Node, room: Room) -> Fit | None:
    return node.fit(shape, *room) if shape.fits(room[0]) and node.penalty(shape) is not None else None
