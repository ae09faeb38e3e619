"""Where and when a unit could start, if it waited for the tasks in its way in the order of their deadlines."""

from collections.abc import Iterable
from math import inf
from operator import attrgetter

from msgspec import Struct

from moorage.devices.usage import Grant
from moorage.engine.partition.partition import Partition
from moorage.engine.placement.first_fit import allocatable, pack
from moorage.engine.placement.rejected_nodes import FilteredHeap
from moorage.engine.planning.planner import home_of, largest_first
from moorage.engine.state.jobs import Gang, Task, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import Availability, NodeShare
from moorage.engine.state.shapes import Shape

NO_SHARE: NodeShare = 0, 0
_deadline = attrgetter("deadline")


class _Offer(Struct, order=True):
    """The lowest is the best."""

    start: float
    is_new: bool
    ending: int
    name: str
    node: Node
    grant: Grant | None


class EarliestStart(Struct):
    start: float
    """By time limits; infinite where it is unknown."""
    shares: dict[Node, NodeShare]
    awaited: int = 0
    """For a gang, how many tasks must end first."""


def earliest(
    partition: Partition, unit: Unit, nodes: Iterable[Node], held: dict[Node, NodeShare]
) -> EarliestStart | None:
    """Between equal starts, the nodes that it has `held` before win."""
    if not isinstance(unit, Gang):
        return _seat_task(partition, unit.shape, nodes, held)
    domains: dict[str | None, list[Node]] = {}
    if label := unit.shape.same or unit.shape.tied_by:
        for node in nodes:
            if label in node.labels:
                domains.setdefault(node.labels[label], []).append(node)
    else:
        domains[None] = list(nodes)
    home = unit.shape.same and home_of(unit)
    places = [nodes for value, nodes in sorted(domains.items()) if home in (None, value)]
    # A member would move for an earlier start of its own, which gains nothing unless the whole gang's is earlier.
    kept = [only for nodes in places if 0 < len(only := list(filter(held.__contains__, nodes))) < len(nodes)]
    best, lowest = None, (inf, True, inf)
    for nodes in *kept, *places:
        earliest_start = _seat_gang(partition, unit, nodes, held, lowest[0])
        if (
            earliest_start
            and (
                rank := (earliest_start.start, not earliest_start.shares.keys() <= held.keys(), earliest_start.awaited)
            )
            < lowest
        ):
            best, lowest = earliest_start, rank
    return best


def availability(shape: Shape, node: Node, seat: NodeShare = NO_SHARE) -> Availability | None:
    """For one more member beside `seat`."""
    cache, key = node.cached().availability, (shape, seat)
    return cache[key] if key in cache else cache.put(key, _look_ahead(shape, node, seat))


def _look_ahead(shape: Shape, node: Node, seat: NodeShare) -> Availability | None:
    machine = node.machine
    if not shape.fits(node.allocatable - seat[0]) or node.penalty(shape) is None or shape in node.refused:
        return None
    if machine and not machine.choose(node.foreign_device_usage + seat[1], shape.request):
        return None
    room, device_usage = node.free - seat[0], node.device_usage + seat[1]
    short, grant = shape.short(room), machine.choose(device_usage, shape.request) if machine else None
    if not short and (grant or not machine):
        return 0.0, 0, grant
    count = 0
    for task in _by_deadline(node) if node.deadline_count else node.tasks:
        if task.shape.types & short or (machine and not grant and task.grant and task.grant.load):
            room += task.shape.need
            count += 1
            if machine:
                device_usage -= task.grant.load if task.grant else 0
                grant = machine.choose(device_usage, shape.request)
            if not (short := shape.short(room)) and (grant or not machine):
                return task.deadline, count, grant
    return None


def _by_deadline(node: Node) -> list[Task]:
    cache = node.cached()
    cache.by_deadline = cache.by_deadline or sorted(node.tasks, key=_deadline)
    return cache.by_deadline


def _seat_task(
    partition: Partition, shape: Shape, nodes: Iterable[Node], held: dict[Node, NodeShare]
) -> EarliestStart | None:
    now, timed, excludes = (
        partition.now,
        partition.deadline_count,
        partition.node_set.inter_task.filter_for(shape.constraints),
    )
    best: _Offer | None = None
    latest = fewest = inf
    for node in nodes:
        if (found := availability(shape, node)) is None:
            continue
        start, ending, grant = found
        if (
            start > latest
            or (start == latest and ending > fewest and node not in held)
            or (excludes and excludes(node))
        ):
            continue
        offer = _Offer(start if start > now else now, node not in held, ending, node.id, node, grant)
        if best is None or offer < best:
            best, latest, fewest = offer, offer.start, ending
            # With no deadlines only the number of tasks tells nodes apart, and a holder waits for at least one.
            if not timed and ending <= 1 and (node in held or not held):
                break
    return EarliestStart(best.start, {best.node: (shape.need, best.grant.load if best.grant else 0)}) if best else None


def _seat_gang(
    partition: Partition, gang: Gang, nodes: list[Node], held: dict[Node, NodeShare], latest: float
) -> EarliestStart | None:
    members = largest_first(partition.node_set, gang.shape)
    if len(members) == 1:
        return _seat_members(partition, [(*members[0], nodes)], held, latest)
    earliest_start = _seat_members(partition, [(shape, count, nodes) for shape, count in members], held)
    if earliest_start is None and (packed := pack(members, nodes, allocatable)):
        return _seat_members(partition, [(shape, 1, [node]) for shape, (node, _) in packed], held)
    return earliest_start


def _seat_members(
    partition: Partition, members: list[tuple[Shape, int, list[Node]]], held: dict[Node, NodeShare], latest: float = inf
) -> EarliestStart | None:
    """So many of each shape, each on the earliest of its nodes, and none after `latest`."""
    start = now = partition.now
    shares: dict[Node, NodeShare] = {}
    awaited: dict[Node, int] = {}
    inter_task = partition.node_set.inter_task
    if any(shape.constraints for shape, _, _ in members):
        inter_task = inter_task.overlay()

    def offers(shape: Shape, nodes: Iterable[Node]) -> list[_Offer]:
        return [
            _Offer(found[0] if found[0] > now else now, node not in held, found[1], node.id, node, found[2])
            for node in nodes
            if (found := availability(shape, node, shares.get(node, NO_SHARE))) and found[0] <= latest
        ]

    for shape, count, nodes in members:
        heap = FilteredHeap(offers(shape, nodes))
        for _ in range(count):
            heap.review(inter_task.filter_for(shape.constraints))
            if not heap.first_admitted():
                return None
            best = heap.drop_first()
            node, grant = best.node, best.grant
            awaited[node] = best.ending
            if shape.constraints:
                inter_task.add(shape.constraints, node)
            need, load = shares.get(node, NO_SHARE)
            start, shares[node] = max(start, best.start), (need + shape.need, load + (grant.load if grant else 0))
            for offer in offers(shape, (node,)):
                heap.put_back(offer)
    return EarliestStart(start, shares, sum(awaited.values()))
