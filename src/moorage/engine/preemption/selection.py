"""A set of victims under construction, and the steps that make it a plan that is sufficient, minimal and allowed."""

from collections.abc import Iterable

from msgspec import Struct

from moorage.engine.constraints.inter_task import InterTaskState
from moorage.engine.planning.gang_search import depends_on_order
from moorage.engine.preemption.blockers import node_of_volume
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.preemption.fit_test import FitTest, Placements
from moorage.engine.state.jobs import Gang
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, Types
from moorage.engine.victims.victim import Victim, without_followers


class Eviction(Struct, frozen=True):
    """Once the victims have left, the unit fits at `placements`."""

    victims: list[Victim]
    placements: Placements
    short: Types


class Selection:
    def __init__(self, rights: Rights) -> None:
        self.rights = rights
        self.plan = rights.base.copy()
        self.victims: dict[Victim, None] = {}
        """In the order in which they were taken. A gang comes after its elastic tasks."""

    def take(self, victim: Victim) -> list[Victim]:
        """Returns what it has added, for `spare`."""
        added = [each for each in (*victim.elastic, victim) if each not in self.victims]
        for each in added:
            self.plan.evict(each.tasks)
            self.victims[each] = None
        return added

    def spare(self, victims: Iterable[Victim]) -> None:
        for victim in victims:
            self.plan.unevict(victim.tasks)
            del self.victims[victim]

    def copy(self) -> "Selection":
        other = Selection(self.rights)
        other.plan, other.victims = self.plan.copy(), self.victims.copy()
        return other

    def quota_lacks(self, queue: Queue) -> Types:
        return self.plan.short(queue, self.rights.unit.shape)

    def fits_quota(self) -> bool:
        return not any(map(self.quota_lacks, self.rights.blocking_queues))

    def finish(self, placements: Placements) -> Eviction | None:
        """The unit fits at `placements`, which are not assigned on the plan. None if no allowed plan comes of it."""
        rights, fitted_quota = self.rights, self.fits_quota()
        self.plan.candidate_nodes = [only] if rights.has_filter and (only := node_of_volume(rights)) else None
        if not (fitted_quota or self._relieve_quota(placements)):
            return None
        if depends_on_order(rights.shapes) and (len(placements) > 1 or not fitted_quota):
            # A later victim may have been what an earlier member's affinity or spread relied on.
            placements = FitTest(rights, self.plan).find() or {}
        if placements and len(self.victims) > 1:
            placements = self._put_back(placements)
        if not placements:
            return None
        by_node = _short_by_node(placements, rights.base)
        short, victims = _union(by_node.values(), rights.quota_short), without_followers(self.victims)
        # As in kube-scheduler, a lone task evicts on other nodes only for quota.
        serve = isinstance(rights.unit, Gang) or all(
            victim.demand.types & rights.quota_short or any(task.node in by_node for task in victim.all_tasks())
            for victim in victims
        )
        if serve and rights.covers(by_node) and not rights.guards.refusal_of_all(victims, short, short):
            return Eviction(victims, placements, short)
        return None

    def _relieve_quota(self, placements: Placements) -> bool:
        """Take victims on any node until the unit fits the maxima of its queues."""
        rights, guards = self.rights, self.rights.guards
        short = _union(_short_by_node(placements, rights.base).values(), rights.quota_short)
        for queue in rights.blocking_queues:
            candidates = rights.victims(self.quota_lacks(queue), queue)
            while lacking := self.quota_lacks(queue):
                if (victim := next(candidates, None)) is None:
                    return False
                used = {guard: self.plan.used(guard) for guard in guards.of(victim.group.queue)}
                if victim.demand.types & lacking and not guards.refusal(victim, used, short, short):
                    self.take(victim)
        return True

    def _put_back(self, placements: Placements) -> Placements:
        """Spare, last first, each victim without which the unit still fits somewhere."""
        order, fit_test = list(self.victims), FitTest(self.rights, self.plan)
        in_hand: _InHand | None = _InHand(self.rights, placements)
        spared = True
        while spared:
            spared, following = False, set[Victim]()
            for victim in reversed(order):
                if victim not in self.victims or victim in following:
                    continue
                stays = in_hand is not None and in_hand.fits_beside(victim, self.plan)
                if self._quota_spares(victim) and (stays or fit_test.could_fit(victim)):
                    self.spare((victim,))
                    fit_test.update(victim)
                    if stays or fit_test.is_exact:
                        in_hand, spared = in_hand if stays else None, True
                        continue
                    if found := fit_test.find():
                        in_hand, spared = _InHand(self.rights, found), True
                        continue
                    self.take(victim)
                    fit_test.update(victim)
                following.update(victim.elastic)
            # A task that stays can satisfy an affinity, and so make another victim needless.
            spared = spared and depends_on_order(self.rights.shapes)
        self.victims = {victim: None for victim in order if victim in self.victims}
        return in_hand.placements if in_hand else fit_test.find() or {}

    def _quota_spares(self, victim: Victim) -> bool:
        if not self.rights.blocking_queues:
            return True
        job, need = victim.tasks[0].job, sum([task.shape.need for task in victim.tasks])
        self.plan.charge(job, need)
        fits = self.fits_quota()
        self.plan.charge(job, -need)
        return fits


class _InHand:
    """The placement that is known to work."""

    def __init__(self, rights: Rights, placements: Placements) -> None:
        self.placements = placements
        self._rights = rights
        self._is_fragile = depends_on_order(rights.shapes)
        self._by_node: dict[Node, Placements] = {}
        for task, fit in placements.items():
            self._by_node.setdefault(fit[0], {})[task] = fit
        self._needs = {node: Demand(sum([task.shape.need for task in here])) for node, here in self._by_node.items()}

    def fits_beside(self, victim: Victim, plan: Plan) -> bool:
        """True if it surely still works when the victim stays."""
        for node, holding in victim.holdings.items():
            if node not in self._needs:
                continue
            if not self._needs[node].fits(plan.free(node) - holding.need):
                return False
            if node.machine:
                grants = [grant for _, grant in self._by_node[node].values() if grant]
                usage = plan.device_usage(node) + holding.load() + sum([grant.load for grant in grants])
                if any(node.machine.overbooked(usage, grant) for grant in grants):
                    return False
        return not (self._is_fragile or (self._rights.has_filter and is_in_the_way(victim, self._rights.shapes)))


def is_in_the_way(victim: Victim, shapes: Iterable[Shape]) -> bool:
    """Whether an inter-task rule may keep one of the shapes away from the victim."""
    rules = {task.spec.constraints for task in victim.tasks}
    return any(InterTaskState.blocks(shape.constraints, other) for shape in shapes for other in rules)


def short_on(node: Node, shapes: list[Shape], plan: Plan) -> Types:
    """The types that the node lacks for these tasks together, in number or in alignment."""
    demand = shapes[0] if len(shapes) == 1 else Demand(sum([shape.need for shape in shapes]))
    short = demand.short(plan.free(node))
    if machine := node.machine:
        usage = plan.device_usage(node)
        for shape in shapes:
            if grant := machine.choose(usage, shape.request):
                usage += grant.load
            else:
                short |= plan.node_set.lanes.types(machine.short_types(usage, shape.request))
    return short


def _short_by_node(placements: Placements, base: Plan) -> dict[Node, Types]:
    shapes: dict[Node, list[Shape]] = {}
    for task, (node, _) in placements.items():
        shapes.setdefault(node, []).append(task.shape)
    return {node: short_on(node, here, base) for node, here in shapes.items()}


def _union(each: Iterable[Types], types: Types) -> Types:
    for more in each:
        types |= more
    return types
