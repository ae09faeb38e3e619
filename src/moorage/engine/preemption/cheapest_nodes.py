"""The usual way to find victims: each member takes free room, or else the node where evictions cost least."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import islice

from moorage.engine.placement.member_room import MemberRoom
from moorage.engine.planning.planner import members_by_shape, required_domains
from moorage.engine.planning.topology import DomainRoom, by_domain, levels_of, nodes_with_room
from moorage.engine.preemption.blockers import node_of_volume
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.preemption.selection import Eviction, Selection, is_in_the_way, short_on
from moorage.engine.state.jobs import Gang, Task
from moorage.engine.state.node import Node, Size
from moorage.engine.state.queues import Queue
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Types, Vector, at_least_zero
from moorage.engine.victims.node_prices import Offer
from moorage.engine.victims.node_victims import victims_on
from moorage.engine.victims.victim import Cost, Holding, Victim, cost_of

DOMAINS_COMPARED = 3
"""Of the racks or other domains that look cheapest, so many are planned in full."""
MANY_EQUAL_TASKS = 32
"""For so many, it pays to price every node for their shape."""

_UNPRICED: Cost = (-1, 0, 0)


def by_cheapest_nodes(rights: Rights, most_freed: Vector) -> Eviction | None:
    unit, node_set = rights.unit, rights.partition.node_set
    if rights.has_filter and (only := node_of_volume(rights)):
        return _Placer(rights, most_freed, [only]).run()
    if isinstance(unit, Task):
        return _Placer(rights, most_freed, node_set.candidates(unit.shape) if unit.shape.required_node else None).run()
    labels = levels_of(unit) or ((unit.shape.tied_by,) if unit.shape.tied_by else ())
    domains = _Domains(rights, unit, most_freed) if labels else None
    for level in range(len(labels) + (bool(labels) and not unit.shape.same)):
        assert domains
        plans = (_Placer(rights, most_freed, nodes).run() for nodes in domains.cheapest_first(labels, level))
        if found := list(islice(filter(None, plans), DOMAINS_COMPARED)):
            return min(found, key=lambda eviction: cost_of(eviction.victims) if eviction.victims else _UNPRICED)
    return None if unit.shape.same else _Placer(rights, most_freed, None).run()


class _Domains:
    """Ranks domains by the prices of their nodes for a gang's most numerous kind of member."""

    def __init__(self, rights: Rights, gang: Gang, most_freed: Vector) -> None:
        base, prices = rights.base, rights.prices
        shape, self._count = max(rights.shapes.items(), key=lambda kind: kind[1])
        self._rights, self._gang, self._most_freed = rights, gang, most_freed
        self._members = members = MemberRoom([(shape, self._count)])
        self._freeable = prices.freeable(rights.exposed, base)
        large_enough = [node for node, room in self._freeable.items() if shape.fits(room)]
        self._offers = prices.among(large_enough, shape, rights.exposed, base)
        self._copies = {node: members.copies(0, node, base.room(node)) for node in nodes_with_room([shape], base)}

    def cheapest_first(self, labels: tuple[str, ...], level: int) -> Iterator[list[Node]]:
        """The domains of one level that could hold the gang. Past the widest level, that is the whole cluster."""
        rights, same, ranked = self._rights, self._gang.shape.same, []
        if same and level == len(labels) - 1:
            domains = [nodes for nodes in required_domains(self._gang, rights.partition.node_set) if nodes]
        else:
            by_path = by_domain(rights.partition.node_set.by_name(), labels[level:])
            domains = [nodes for path, nodes in by_path.items() if None not in (*path[:1], *path[-1:] * bool(same))]
        for number, nodes in enumerate(domains):
            if cost := self._estimate(nodes):
                ranked.append((cost, number))
        for cost, number in sorted(ranked):
            nodes = domains[number]
            if could_afford(rights, nodes, self._most_freed):
                yield self._narrowed(nodes, labels[:level], cost)

    def _estimate(self, nodes: list[Node]) -> Cost | None:
        offers, copies = self._offers, self._copies
        missing = self._count - sum([copies[node] for node in nodes if node in copies])
        cost, tasks = _UNPRICED, 0
        for price, _, node in sorted([offers[node] for node in nodes if node in offers]) if missing > 0 else ():
            cost, tasks = price, tasks + price[2]
            missing -= self._members.copies(0, node, self._cleared(node)) - copies.get(node, 0)
            if missing <= 0:
                break
        return (cost[0], cost[1], tasks) if missing <= 0 else None

    def _cleared(self, node: Node) -> tuple[Vector, int]:
        return self._freeable[node], node.foreign_device_usage

    def _narrowed(self, nodes: list[Node], labels: tuple[str, ...], cost: Cost) -> list[Node]:
        """The fewest narrower domains that need no dearer victims than the whole domain does."""
        if not labels or len(self._rights.shapes) > 1:
            return nodes
        offers, base = self._offers, self._rights.base
        cheap = {node for node in nodes if node in offers and offers[node][0][:2] <= cost[:2]}
        room = DomainRoom(self._members, nodes, lambda node: self._cleared(node) if node in cheap else base.room(node))
        return sorted(room.fewest(nodes, labels))


def could_afford(rights: Rights, nodes: list[Node], most_freed: Vector) -> bool:
    """False if what is free on the nodes and what guarantees leave to take do not add up to the unit."""
    shape = rights.unit.shape
    return shape.fits(most_freed) or shape.fits(most_freed + sum(map(at_least_zero, map(rights.base.free, nodes))))


def offers_for_task(rights: Rights, most_freed: Vector) -> Iterator[Offer]:
    """The cheapest first, without the nodes that guarantees rule out whatever their victims are."""
    shape, base = rights.unit.shape, rights.base
    covered: dict[tuple[Size, Types], bool] = {}

    def is_wanted(node: Node) -> bool:
        free = base.free(node)
        key = node.size, shape.short(free)
        if key not in covered:
            covered[key] = rights.covers({node: key[1]})
        if not (covered[key] or (node.machine and rights.covers({node: short_on(node, [shape], base)}))):
            return False
        return shape.fits(free + most_freed)

    if rights.unit.spec.count >= MANY_EQUAL_TASKS:
        offers = rights.prices.ascending(shape, rights.exposed, base)
    else:
        offers = rights.prices.ascending_for_one(shape, rights.exposed, base, is_wanted)
    return (offer for offer in offers if is_wanted(offer[2]))


class _Placer:
    """Places a unit's members on some nodes, or on any, and takes victims as it goes."""

    def __init__(self, rights: Rights, most_freed: Vector, nodes: list[Node] | None) -> None:
        self._rights = rights
        self._most_freed = most_freed
        self._nodes = nodes
        self._allowed = None if nodes is None else set(nodes)
        self._selection = Selection(rights)
        self._plan = self._selection.plan
        self._plan.candidate_nodes = nodes
        self._short = rights.quota_short
        self._overshoots = False
        """The last victims may be more than guarantees allow, since they can make earlier ones needless."""

    def run(self) -> Eviction | None:
        rights, selection, plan = self._rights, self._selection, self._plan
        unit = rights.unit
        members = {unit.shape: [unit]} if isinstance(unit, Task) else members_by_shape(plan.node_set, unit)
        for shape, tasks in members.items():
            waiting = tasks[::-1]
            while waiting:
                before = len(waiting)
                self._use_free_room(shape, waiting)
                if waiting and rights.exposed:
                    self._evict_for(shape, waiting)
                if len(waiting) == before:
                    if self._overshoots or not selection.victims:
                        return None
                    self._overshoots = True
        victims = list(selection.victims)
        is_local = not any(victim.elastic or len(victim.holdings) > 1 for victim in victims)
        if isinstance(unit, Task) and is_local and not (rights.has_filter or rights.quota_short):
            return Eviction(victims, plan.placements, self._short)  # The choice on its one node was the whole plan.
        return selection.finish({task: plan.unassign(task) for task in list(plan.placements)})

    def _use_free_room(self, shape: Shape, waiting: list[Task]) -> None:
        choice, plan = self._rights.partition.choice, self._plan
        if len(waiting) == 1:
            fits = filter(None, [choice.best(shape, plan if plan.touched or self._nodes is not None else None)])
        else:
            fits = filter(None, choice.picks(shape, plan))
        while waiting and (fit := next(fits, None)):
            plan.assign(waiting.pop(), fit)

    def _evict_for(self, shape: Shape, waiting: list[Task]) -> None:
        """A node is listed at its remembered price, and listed again if it turns out dearer for this plan."""
        rights, selection, plan = self._rights, self._selection, self._plan
        if self._nodes is None and isinstance(rights.unit, Task):
            offers = offers_for_task(rights, self._most_freed)
        elif self._nodes is None:
            offers = rights.prices.ascending(shape, rights.exposed, rights.base)
        else:
            offers = iter(sorted(rights.prices.among(self._nodes, shape, rights.exposed, rights.base).values()))
        changed = {node: None for victim in selection.victims for node in victim.holdings}
        heap: list[Offer] = sorted((_UNPRICED, node.id, node) for node in changed if self._may_use(node))
        newest: Offer | None = None
        while waiting:
            if newest is None and (newest := next(offers, None)):
                heappush(heap, newest)
            if not heap:
                return
            listed, _, node = offer = heappop(heap)
            newest = None if offer is newest else newest
            if (found := self._victims_for(shape, node)) is None:
                continue
            victims, short = found
            if victims and (cost := cost_of(victims)) > listed:
                heappush(heap, (cost, node.id, node))
                continue
            self._short |= short
            freed = {each: None for victim in victims for part in selection.take(victim) for each in part.holdings}
            for each in {node: None} | freed:
                before = len(waiting)
                while waiting and self._may_use(each) and (fit := plan.admits(shape, each)):
                    plan.assign(waiting.pop(), fit)
                if waiting and self._may_use(each) and (each in freed or len(waiting) < before):
                    heappush(heap, (_UNPRICED, each.id, each))

    def _may_use(self, node: Node) -> bool:
        return self._allowed is None or node in self._allowed

    def _victims_for(self, shape: Shape, node: Node) -> tuple[list[Victim], Types] | None:
        """The victims that make room for one member, and what is short. The plan is left as it was."""
        rights, selection, plan = self._rights, self._selection, self._plan
        if node.penalty(shape) is None or shape in node.refused:
            return None
        if not shape.fits(plan.free(node) + self._most_freed):
            return None
        holdings = [
            holding
            for holding in rights.prices.holdings(node, rights.exposed)
            if holding.victim not in selection.victims and not rights.is_own(holding.victim)
        ]
        short = short_on(node, [shape], plan) if holdings else 0
        if not (self._overshoots or rights.covers({node: short | self._short})):
            return None
        victims = self._clear(shape, node, holdings, short)
        if victims is None and len(holdings) > 1:
            # Small victims can use up what a queue may lose, and leave too little for the large one that would do.
            victims = self._clear(shape, node, sorted(holdings, key=lambda holding: -holding.need), short)
        return None if victims is None else (victims, short)

    def _clear(self, shape: Shape, node: Node, holdings: list[Holding], short: Types) -> list[Victim] | None:
        selection, plan, guards = self._selection, self._plan, self._rights.guards
        short, used = short | self._short, dict[Queue, Vector]()

        def may_take(victim: Victim) -> bool:
            if self._overshoots or not guards.of(victim.group.queue):
                return True
            guards.count(victim, used, plan, 0)
            if guards.refusal(victim, used, short, short):
                return False
            guards.count(victim, used, plan, -1)
            return True

        if not self._rights.has_filter:
            return victims_on(node, shape, plan.room(node), holdings, may_take)
        taken: list[Victim] = []
        for victim in [holding.victim for holding in holdings]:
            if not ((excludes := plan.filter_for(shape)) and excludes(node)):
                break
            if victim not in selection.victims and is_in_the_way(victim, (shape,)) and may_take(victim):
                taken += selection.take(victim)
        rest = (holding for holding in holdings if holding.victim not in selection.victims)
        for victim in victims_on(node, shape, plan.room(node), rest, may_take) or ():
            taken += selection.take(victim)
        fits = plan.admits(shape, node)
        selection.spare(taken)
        return taken if fits else None
