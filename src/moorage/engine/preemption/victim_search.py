"""Finding victims for one right: by the cheapest nodes, and where that fails by two more thorough searches."""

from collections.abc import Iterator
from itertools import accumulate, islice
from operator import sub

from moorage.engine.planning.gang_search import depends_on_order, needs_search
from moorage.engine.planning.planner import plan_unit, required_domains
from moorage.engine.planning.topology import nodes_with_room
from moorage.engine.preemption.blockers import has_wide_rules, most_copies_on, node_of_volume, withheld_volume
from moorage.engine.preemption.cheapest_nodes import by_cheapest_nodes, could_afford, offers_for_task
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.preemption.fit_test import FitTest
from moorage.engine.preemption.selection import Eviction, Selection
from moorage.engine.state.jobs import Gang, Task
from moorage.engine.state.node import Node
from moorage.engine.state.queues import Queue
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import ALL, Demand, Types, Vector, at_least_zero, copies_in, each_type, lanes_of
from moorage.engine.victims.victim import Victim, by_order

FEW_VICTIMS = 11
"""With no more exposed victims than this, every set of them is tried."""
MAX_SETS_TRIED = 200
"""With more."""


def find_eviction(rights: Rights) -> Eviction | None:
    """A plan after which the whole unit fits. Reserved nodes are open to it, so it may need no victim."""
    unit = rights.unit
    if (rights.has_filter and withheld_volume(rights)) or (rights.blocking_queues and unrelieved_maximum(rights)):
        return None
    if isinstance(unit, Gang):
        if not could_hold_all(rights):
            return None
        plan = plan_unit(rights.partition, unit, rights.base)
        if plan and (eviction := Selection(rights).finish(plan.placements)):
            return eviction
    eviction = _search(rights)
    if eviction is None and rights.claim and _could_straddle(rights) and could_hold_all(rights):
        return _search(rights.straddling())
    return eviction


def unrelieved_maximum(rights: Rights) -> tuple[Queue, Vector] | None:
    """A queue whose maximum the unit would pass even without all the exposed victims, and what it would then use."""
    shape = rights.unit.shape
    for queue in rights.blocking_queues:
        freed = (victim.demand.need for victim in rights.victims(queue.limited_mask, queue))
        for used in accumulate(freed, sub, initial=rights.base.used(queue)):
            if not shape.short(queue.max_vector - used) & queue.limited_mask:
                break
        else:
            return queue, used
    return None


def could_hold_all(rights: Rights, types: Types = ALL, with_rules: bool = True) -> bool:
    """False if, in these types alone, some kind of member would lack a place even without all the exposed victims."""
    freeable, with_rules = rights.prices.freeable(rights.exposed, rights.base), with_rules and rights.has_filter
    return all(_could_hold(rights, *kind, types, freeable, with_rules) for kind in rights.shapes.items())


def _could_hold(
    rights: Rights, shape: Shape, count: int, types: Types, freeable: dict[Node, Vector], with_rules: bool
) -> bool:
    demand = Demand(shape.need if types == ALL else shape.need & lanes_of(types))
    same, totals = rights.unit.shape.same, dict[str | None, int]()
    copies: dict[Vector, int] = {}

    def rooms() -> Iterator[tuple[Node, Vector]]:
        yield from freeable.items()
        yield from ((n, rights.base.free(n)) for n in nodes_with_room([demand], rights.base) if n not in freeable)

    for node, free in rooms():
        if demand.fits(free) and node.penalty(shape) is not None:
            if free not in copies:
                copies[free] = copies_in(free, demand.need, count)
            domain = node.labels.get(same) if same else ""
            here = most_copies_on(rights, shape, node, copies[free]) if with_rules else copies[free]
            totals[domain] = totals.get(domain, 0) + here
            if totals[domain] >= count and domain is not None:
                return True
    return False


def _could_straddle(rights: Rights) -> bool:
    guards, types = rights.guards, rights.unit.shape.types
    return any(
        guard.guarantee_mask & group.types & types & guards.straddling_types(guard)
        for group in rights.exposed
        for guard in guards.of(group.queue)
    )


def _search(rights: Rights) -> Eviction | None:
    unit, node_set = rights.unit, rights.partition.node_set
    most_freed = rights.guards.most_freed(rights.exposed, unit.shape)
    if isinstance(unit, Gang):
        if not (rights.exposed and could_afford(rights, node_set.by_name(), most_freed)):
            return None
    elif not (unit.shape.fits(most_freed) or _has_room(Demand(at_least_zero(unit.shape.need - most_freed)), rights)):
        return None
    if eviction := by_cheapest_nodes(rights, most_freed):
        return eviction
    if not (rights.exposed and could_hold_all(rights)):
        return None
    if isinstance(unit, Gang) and (rights.has_filter or needs_search(node_set, unit.shape)):
        selection = _shortest_prefix(rights)
        if selection is None and not depends_on_order(rights.shapes):
            return None
        if selection and (plan := plan_unit(rights.partition, unit, selection.plan)):
            eviction = selection.finish(plan.placements)
    return eviction or _SetSearch(rights, most_freed).run()


def _has_room(demand: Demand, rights: Rights) -> bool:
    """Where room is common, the first few nodes show it, and nothing need be listed."""
    base = rights.base
    return any(map(demand.fits, map(base.free, base.node_set.by_name()[:8]))) or bool(nodes_with_room([demand], base))


def _shortest_prefix(rights: Rights) -> Selection | None:
    """The first so many victims in their order that make room for the gang, guarantees aside."""
    selection, victims = Selection(rights), list(rights.victims())
    taken: list[list[Victim]] = []

    def fits_with(count: int) -> bool:
        while len(taken) < count:
            taken.append(selection.take(victims[len(taken)]))
        while len(taken) > count:
            selection.spare(taken.pop())
        return plan_unit(rights.partition, rights.unit, selection.plan) is not None

    too_few, enough = 0, len(victims)
    if not fits_with(enough):
        return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if fits_with(middle) else (middle, enough)
    fits_with(enough)
    return selection


class _SetSearch:
    """Tries sets of victims depth first, in their order, and leaves a branch as soon as a guarantee forbids it."""

    def __init__(self, rights: Rights, most_freed: Vector) -> None:
        self._rights = rights
        self._most_freed = most_freed
        self._first = list(islice(rights.victims(), MAX_SETS_TRIED))
        self._budget = 1 << FEW_VICTIMS + 2 if len(self._first) <= FEW_VICTIMS else MAX_SETS_TRIED

    def run(self) -> Eviction | None:
        for nodes in self._areas():
            self._budget -= 1
            if self._budget < 0:
                break
            if nodes is not None and not could_afford(self._rights, nodes, self._most_freed):
                continue
            short, guards = self._surely_short(nodes), self._rights.guards
            victims = [each for each in self._candidates(nodes) if not guards.refusal_of_all((each,), short, ALL)]
            if victims and self._could_do(victims, nodes):
                selection = self._selection_on(nodes)
                if eviction := self._extend(selection, FitTest(self._rights, selection.plan), victims, short):
                    return eviction
        return None

    def _selection_on(self, nodes: list[Node] | None) -> Selection:
        selection = Selection(self._rights)
        selection.plan.candidate_nodes = nodes
        return selection

    def _could_do(self, victims: list[Victim], nodes: list[Node] | None) -> bool:
        """False if there would be too little room even without all of them."""
        selection = self._selection_on(nodes)
        for victim in victims:
            selection.take(victim)
        return FitTest(self._rights, selection.plan).could_fit()

    def _areas(self) -> Iterator[list[Node] | None]:
        rights = self._rights
        if isinstance(rights.unit, Gang):
            yield from required_domains(rights.unit, rights.partition.node_set)
            return
        if rights.has_filter and (only := node_of_volume(rights)):
            yield [only]
            return
        shape = rights.unit.shape
        nodes = [node for _, _, node in offers_for_task(rights, self._most_freed)]
        if rights.quota_short:
            nodes += sorted(set(nodes_with_room([shape], rights.base)).difference(nodes))
        yield from ([node] for node in nodes)

    def _candidates(self, nodes: list[Node] | None) -> list[Victim]:
        rights = self._rights
        if len(self._first) <= FEW_VICTIMS:
            return self._first
        if isinstance(rights.unit, Gang) and not (rights.has_filter and has_wide_rules(rights)):
            nodes = self._fit_for_a_member(nodes)
        if nodes is None:
            return self._first
        found = {holding.victim for node in nodes for holding in rights.prices.holdings(node, rights.exposed)}
        for queue in rights.blocking_queues:
            found.update(islice(rights.victims(rights.quota_short, queue), FEW_VICTIMS))
        return sorted((victim for victim in found if not rights.is_own(victim)), key=by_order)[:MAX_SETS_TRIED]

    def _fit_for_a_member(self, nodes: list[Node] | None) -> list[Node] | None:
        """Those of the nodes on which victims can be of use, unless they are very many."""
        rights = self._rights
        freeable = rights.prices.freeable(rights.exposed, rights.base)
        useful = (
            node
            for node in (freeable if nodes is None else filter(freeable.__contains__, nodes))
            if any(shape.fits(freeable[node]) and node.penalty(shape) is not None for shape in rights.shapes)
        )
        return few if len(few := list(islice(useful, MAX_SETS_TRIED))) < MAX_SETS_TRIED else nodes

    def _surely_short(self, nodes: list[Node] | None) -> Types:
        rights = self._rights
        short = rights.quota_short
        for types in each_type(rights.unit.shape.types):
            if nodes is not None and isinstance(rights.unit, Task):
                short |= rights.unit.shape.short(rights.base.free(nodes[0]))
            elif not all(_could_hold(rights, *kind, types, {}, with_rules=False) for kind in rights.shapes.items()):
                short |= types
        # A guarantee evicts only if a type that it names is short.
        if (claim := rights.claim) and not claim.devices and claim.named.bit_count() == 1:
            short |= claim.named if short or not rights.has_filter else 0
        return short

    def _extend(self, selection: Selection, fit_test: FitTest, rest: list[Victim], short: Types) -> Eviction | None:
        for position, victim in enumerate(rest):
            self._budget -= 1
            if self._budget < 0:
                break
            if victim in selection.victims or not self._rights.guards.allows_one_more(selection.victims, victim, short):
                continue
            added = selection.take(victim)
            for each in added:
                fit_test.update(each)
            if selection.fits_quota() and (placements := fit_test.find()):
                eviction = selection.copy().finish(placements)
            else:
                eviction = self._extend(selection, fit_test, rest[position + 1 :], short)
            if eviction:
                return eviction
            selection.spare(added)
            for each in added:
                fit_test.update(each)
        return None
