"""Where and when a unit could start, if it waited for the tasks in its way in the order of their deadlines."""

from collections.abc import Callable, Iterable
from itertools import chain, islice, repeat
from math import inf
from operator import itemgetter

from msgspec import Struct

from moorage.devices.usage import Grant
from moorage.engine.backfill.availability import Blockers, availability
from moorage.engine.partition.partition import Partition
from moorage.engine.placement.rejected_nodes import FilteredHeap
from moorage.engine.planning.planner import home_of, largest_first, plan_unit
from moorage.engine.state.jobs import Gang, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.node_cache import NodeShare
from moorage.engine.state.plan import Plan
from moorage.engine.state.reservation import NO_SHARE, EarliestStart, is_expected_to_end
from moorage.engine.state.shapes import Shape

MAX_POOL_SCANNED = 24
"""In a larger pool, nodes are considered in the order of their tasks' deadlines."""
MAX_NODES_COMPARED = 128
"""With equal or unknown starts, nodes differ only in how many tasks must end, and so many are enough to choose from."""

Held = dict[Node, NodeShare]
_node_of, _deadline_and_node = itemgetter(4), itemgetter(0, 4)


class _Offer(Struct, order=True):
    """The lowest is the best."""

    start: float
    is_new: bool
    awaited: int
    name: str
    node: Node
    grant: Grant | None


def earliest(partition: Partition, unit: Unit, is_usable: Callable[[Node], bool], held: Held) -> EarliestStart | None:
    """On the usable nodes of the unit's pool. Between equal starts, the nodes that it has `held` before win."""
    shape, node_set = unit.shape, partition.node_set
    pool = node_set.pool_of(shape)
    if len(pool) > MAX_POOL_SCANNED and partition.deadline_count:
        with_room = [node for member in shape.members or (shape,) for node in node_set.nodes_with_room(member)]
        first = {*held, *(with_room if shape.members else sorted(with_room)[:MAX_NODES_COMPARED])}
        if shape.members or node_set.inter_task.filter_for(shape.constraints):
            found = _in_growing_batches(partition, unit, first, is_usable, held)
        else:
            found = earliest_among(partition, unit, _soonest(partition, shape, first, is_usable), held)
        if found:
            return found
    usable, count = (node for node in pool if node not in held and is_usable(node)), MAX_NODES_COMPARED + shape.count
    compared = {node: None for node in held if node in pool and is_usable(node)}
    if not shape.members:  # The search for one task often ends at its first few nodes.
        searches = (chain(compared, islice(usable, count)) for _ in range(0, len(pool), count))
        return next(filter(None, (_for_task(partition, shape, nodes, held) for nodes in searches)), None)
    compared |= dict.fromkeys(islice(usable, count))
    while (found := earliest_among(partition, unit, compared, held)) is None:
        if not (more := dict.fromkeys(islice(usable, count := 3 * count))):
            break
        compared |= more
    return found


def _in_growing_batches(
    partition: Partition, unit: Unit, unasked: set[Node], is_usable: Callable[[Node], bool], held: Held
) -> EarliestStart | None:
    """The earliest known start. Nodes are added to the first ones in the order of their tasks' deadlines."""
    shape, pool = unit.shape, partition.node_set.pool_of(unit.shape)
    deadlines, seen, step = partition.deadlines(), 0, 8 * shape.count
    asked, nodes, found = set[Node](), list[Node](), None
    while seen < len(deadlines):
        unasked.update(map(_node_of, deadlines[seen : seen + step]))
        seen, step, unasked = seen + step, 3 * step, unasked - asked
        asked |= unasked
        # For one task, only the best of the nodes so far can win.
        nodes = nodes if shape.members else list(found.shares) if found else []
        nodes += filter(is_usable, pool.keys() & unasked)
        found = earliest_among(partition, unit, nodes, held)
        # No node that is left out has anything ending sooner than the next deadline.
        following = deadlines[seen][0] if seen < len(deadlines) else inf
        has_enough = len(asked) >= MAX_NODES_COMPARED + shape.count
        if found and (found.start < following or (has_enough and found.start == following < inf)):
            return found
    return None


def _soonest(partition: Partition, shape: Shape, first: set[Node], is_usable: Callable[[Node], bool]) -> list[Node]:
    """The nodes with the earliest known start for a task without rules between tasks, which needs no batches."""
    now, pool, asked = partition.now, partition.node_set.pool_of(shape), set[Node]()
    start, nodes = inf, list[Node]()
    for deadline, node in chain(zip(repeat(-inf), first), map(_deadline_and_node, partition.deadlines())):
        if deadline >= start and (deadline > start or len(asked) > MAX_NODES_COMPARED):
            break
        if node not in asked:
            asked.add(node)
            if node in pool and (found := availability(shape, node)) and found[0] <= start and is_usable(node):
                if now < start > found[0]:
                    start, nodes = max(found[0], now), []
                nodes.append(node)
    return nodes if start < inf else []


def earliest_among(partition: Partition, unit: Unit, nodes: Iterable[Node], held: Held) -> EarliestStart | None:
    if not isinstance(unit, Gang):
        return _for_task(partition, unit.shape, nodes, held)
    domains: dict[str | None, list[Node]] = {}
    if label := unit.shape.same or unit.shape.tied_by:
        for node in nodes:
            if label in node.labels:
                domains.setdefault(node.labels[label], []).append(node)
    else:
        domains[None] = list(nodes)
    home = unit.shape.same and home_of(unit)
    choices = [nodes for value, nodes in sorted(domains.items()) if home in (None, value)]
    # A member would move for an earlier start of its own, which gains nothing unless the whole gang's is earlier.
    kept = [only for nodes in choices if 0 < len(only := list(filter(held.__contains__, nodes))) < len(nodes)]
    best, lowest = None, (inf, True, inf)
    for nodes in *kept, *choices:
        found = _for_gang(partition, unit, nodes, held, lowest[0])
        if found and (rank := (found.start, not found.shares.keys() <= held.keys(), found.awaited)) < lowest:
            best, lowest = found, rank
    return best


def _for_task(partition: Partition, shape: Shape, nodes: Iterable[Node], held: Held) -> EarliestStart | None:
    """Where no task has a deadline, the nodes must be those held and then the others by name."""
    now, excludes = partition.now, partition.node_set.inter_task.filter_for(shape.constraints)
    blockers = excludes and Blockers(partition.node_set, shape)
    soonest = max(now, blockers.not_before()) if blockers else now
    best: _Offer | None = None
    for node in nodes:
        if (found := availability(shape, node)) is None or (best and found[0] > best.start):
            continue
        offer = _Offer(found[0] if found[0] > soonest else soonest, node not in held, found[1], node.id, node, found[2])
        if (best is None or offer < best) and blockers and excludes and excludes(node):
            if (tasks := blockers.of(node)) is None:
                continue
            offer.start = max(offer.start, *[task.deadline for task in tasks])
            offer.awaited = max(offer.awaited, len(tasks))
        if best is None or offer < best:
            best = offer
            # With no deadlines only the number of tasks tells nodes apart, and a holder waits for at least one.
            if not partition.deadline_count and (offer.awaited <= 1 or not offer.is_new):
                break
    if best is None:
        return None
    shares = {best.node: (shape.need, best.grant.load if best.grant else 0)}
    return EarliestStart(
        best.start, shares, best.awaited, [(shape.constraints, best.node)] if shape.constraints else []
    )


def _for_gang(partition: Partition, gang: Gang, nodes: list[Node], held: Held, latest: float) -> EarliestStart | None:
    node_set = partition.node_set
    members = [(shape, count, nodes) for shape, count in largest_first(node_set, gang.shape)]
    is_simple = len(members) == 1 and not members[0][0].constraints and not node_set.inter_task.barred
    found = _member_by_member(partition, members, held, latest if is_simple else inf)
    if found or is_simple or not gang.shape.fits(sum([node.size.vector for node in nodes])):
        return found
    # Members of several kinds, or with inter-task rules, can fit in a way that one at a time does not find.
    emptied = Plan(node_set)
    emptied.evict([task for node in nodes for task in node.tasks if is_expected_to_end(task)])
    emptied.candidate_nodes = sorted(nodes)
    if (plan := plan_unit(partition, gang, emptied)) is None:
        return None
    placed = [(task.shape, 1, [node]) for task, (node, _) in plan.placements.items()]
    if found := _member_by_member(partition, placed, held, inf, with_rules=False):
        for shape in gang.shape.members:
            if excludes := node_set.inter_task.filter_for(shape.constraints):
                blockers = Blockers(node_set, shape)
                closed = (node for member, _, (node,) in placed if member is shape and excludes(node))
                found.start = max([found.start, *(task.deadline for node in closed for task in blockers.around(node))])
    return found


def _member_by_member(
    partition: Partition,
    members: list[tuple[Shape, int, list[Node]]],
    held: Held,
    latest: float,
    with_rules: bool = True,
) -> EarliestStart | None:
    """So many of each shape, each on the earliest of its nodes, and none after `latest`."""
    now = partition.now
    found = EarliestStart(now, {}, 0, [])
    shares, awaited = found.shares, dict[Node, int]()
    inter_task = partition.node_set.inter_task
    if any(shape.constraints for shape, _, _ in members):
        inter_task = inter_task.overlay()

    def offers(shape: Shape, nodes: Iterable[Node]) -> list[_Offer]:
        return [
            _Offer(ready[0] if ready[0] > now else now, node not in held, ready[1], node.id, node, ready[2])
            for node in nodes
            if (ready := availability(shape, node, shares.get(node, NO_SHARE))) and ready[0] <= latest
        ]

    for shape, count, nodes in members:
        first_offers = offers(shape, nodes)
        if len(first_offers) < count and not any(
            shape.fits(each.node.allocatable - shape.need) for each in first_offers
        ):
            return None
        heap = FilteredHeap(first_offers)
        has_rules = with_rules and (inter_task is not partition.node_set.inter_task or inter_task.filter_for(None))
        for _ in range(count):
            if has_rules:
                heap.review(inter_task.filter_for(shape.constraints))
            if not heap.first_admitted():
                return None
            best = heap.drop_first()
            node, grant = best.node, best.grant
            awaited[node] = best.awaited
            if shape.constraints:
                inter_task.add(shape.constraints, node)
                found.constraints.append((shape.constraints, node))
            need, load = shares.get(node, NO_SHARE)
            found.start = max(found.start, best.start)
            shares[node] = need + shape.need, load + (grant.load if grant else 0)
            for offer in offers(shape, (node,)) if shape.fits(node.allocatable - need - shape.need) else ():
                heap.put_back(offer)
    found.awaited = sum(awaited.values())
    return found
