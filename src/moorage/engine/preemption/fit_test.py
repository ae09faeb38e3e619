"""Whether a unit fits as victims are taken and spared, answered mostly by counting instead of by planning."""

from functools import cached_property

from moorage.engine.placement.member_room import MemberRoom, Room
from moorage.engine.planning.planner import plan_unit
from moorage.engine.planning.topology import nodes_with_room
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.state.jobs import Task
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.plan import Plan
from moorage.engine.vectors import WIDTH, Demand, Vector, at_least_zero, join
from moorage.engine.victims.victim import Victim

MAX_PLANNED = 20_000
"""Members and nodes, summed over the plans of one test. Past that, the unit counts as not fitting."""

Placements = dict[Task, Fit]


class FitTest:
    """Each node adds a vector: a lane for the members of each kind that it holds, and above those what is free."""

    def __init__(self, rights: Rights, plan: Plan) -> None:
        self.is_exact = len(rights.shapes) == 1 and not rights.has_filter
        """If so, `could_fit` is never true in vain."""
        self._rights = rights
        self._plan = plan
        self._members = MemberRoom(list(rights.shapes.items()))
        self._kinds = range(len(rights.shapes))
        self._same = rights.unit.shape.same
        total = rights.unit.shape.need << len(self._kinds) * WIDTH if len(self._kinds) > 1 else 0
        self._need = Demand(join(self._members.counts) + total)
        self._totals: dict[str | None, Vector] = {}
        self._enough: set[str | None] = set()
        self._budget = MAX_PLANNED

    def could_fit(self, returning: Victim | None = None) -> bool:
        """False if the unit surely does not fit, were an evicted victim to stay after all."""
        counted, lost = self._counted, dict[str | None, Vector]()
        for node, holding in returning.holdings.items() if returning else ():
            if counted.get(node):
                free, usage = self._plan.room(node)
                left = self._worth_of(node, (free - holding.need, usage + holding.load() if node.machine else 0))
                domain = self._domain(node)
                lost[domain] = lost.get(domain, 0) + counted[node] - left
        return any(self._need.fits(self._totals[domain] - lost.get(domain, 0)) for domain in self._enough)

    def find(self) -> Placements | None:
        if not self.could_fit() or (self._budget < 0 and not self.is_exact):
            return None
        self._budget -= sum(self._members.counts) + len(self._counted)
        plan = plan_unit(self._rights.partition, self._rights.unit, self._plan)
        return plan.placements if plan else None

    def update(self, victim: Victim) -> None:
        """The victim has been taken or spared."""
        if "_counted" in self.__dict__:
            allowed = self._plan.candidate_nodes
            for node in victim.holdings:
                if allowed is None or node in self._allowed:
                    self._count(node, self._counted)

    @cached_property
    def _allowed(self) -> set[Node]:
        return set(self._plan.candidate_nodes or ())

    @cached_property
    def _counted(self) -> dict[Node, Vector]:
        counted: dict[Node, Vector] = {}
        for node in nodes_with_room(self._rights.shapes, self._plan):
            self._count(node, counted)
        return counted

    def _count(self, node: Node, counted: dict[Node, Vector]) -> None:
        domain = self._domain(node)
        if self._same and domain is None:
            return
        before = counted.pop(node, 0)
        if after := self._worth_of(node, self._plan.room(node)):
            counted[node] = after
        self._totals[domain] = total = self._totals.get(domain, 0) + after - before
        (self._enough.add if self._need.fits(total) else self._enough.discard)(domain)

    def _worth_of(self, node: Node, room: Room) -> Vector:
        if len(self._kinds) == 1:
            return self._members.copies(0, node, room)
        copies = join([self._members.copies(kind, node, room) for kind in self._kinds])
        return copies and copies + (at_least_zero(room[0]) << len(self._kinds) * WIDTH)

    def _domain(self, node: Node) -> str | None:
        return node.labels.get(self._same) if self._same else None
