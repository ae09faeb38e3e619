"""What a preemptor may take from whom."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from moorage.engine.state.jobs import NEVER_A_VICTIM, Task, Unit, VictimClass
from moorage.engine.state.plan import Plan
from moorage.engine.state.preemption_rights import guarantee_queue_of
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import ALL, Demand, Types, Vector, lanes_of
from moorage.model.decisions import EvictionCause


class VictimRules:
    """Those of a task that is tied to a node: anything of no higher priority. No queue has a say."""

    cause: EvictionCause = "required-node"

    def __init__(self, unit: Unit, plan: Plan) -> None:
        self.unit = unit
        self.plan = plan
        self.guarantee_queue: Queue | None = None
        self.named: Types = ALL
        """The types for which it may preempt."""

    def victim_classes(self) -> dict[VictimClass, Vector]:
        """Where victims may come from, each with a mask of the lanes in which they can be of help."""
        nodes = self.plan.node_set.candidates(self.unit.shape)
        victim_classes = (task.victim_class for node in nodes for task in node.tasks)
        return {
            victim_class: ALL for victim_class in victim_classes if _is_within(victim_class, self.unit.spec.priority)
        }

    def may_take(self, victim: Sequence[Task], plan: Plan, short: Types) -> bool:
        return True

    def guards(self, victim_class: VictimClass) -> list[Queue]:
        """The queues whose guarantees can save a victim in this victim class."""
        return []


class GuaranteeVictimRules(VictimRules):
    """Those of a unit that fits in a guarantee: what other queues have beyond theirs."""

    cause = "guarantee"

    def __init__(self, unit: Unit, plan: Plan) -> None:
        super().__init__(unit, plan)
        self.guarantee_queue = guarantee_queue_of(unit.job.queue, unit.shape.types)
        self.named = self.guarantee_queue.guarantee_mask if self.guarantee_queue else 0

    def fits_guarantee(self) -> bool:
        claim = self.guarantee_queue
        return claim is not None and not self.unit.shape.short(claim.guarantee - self.plan.used(claim)) & self.named

    def victim_classes(self) -> dict[VictimClass, Vector]:
        found: dict[VictimClass, Vector] = {}
        priority: float = self.unit.spec.priority
        inside_claim = True
        for queue in self.unit.job.queue.path_to_root:
            properties = queue.policy.properties
            if not queue.parent or properties.preemption_fence or self.plan.short(queue, self.unit.shape):
                break
            priority = properties.priority_offset + (0 if properties.priority_fence else priority)
            inside_claim = inside_claim and queue is not self.guarantee_queue
            if not inside_claim:
                for sibling in queue.parent.children.values():
                    if sibling is not queue and sibling.used:
                        self._collect(sibling, priority, 0, found)
        return found

    def _collect(self, queue: Queue, priority: float, safe: Types, found: dict[VictimClass, Vector]) -> None:
        if queue.guarantee_mask:
            above = queue.above_guarantee(self.plan.used(queue))
            if not above and queue.always_asked & queue.guarantee_mask:
                return
            safe |= queue.guarantee_mask ^ above
            if (asked := self.unit.shape.types) and not asked & ~safe:
                return
        properties = queue.policy.properties
        if properties.priority_fence and properties.priority_offset > priority:
            return
        priority = inf if properties.priority_fence else priority - properties.priority_offset
        if not properties.preemption_disabled:
            for victim_class in queue.victim_classes.values():
                if victim_class.allocated and _is_within(victim_class, priority):
                    found[victim_class] = ~lanes_of(safe)
        for child in queue.children.values():
            if child.used:
                self._collect(child, priority, safe, found)

    def may_take(self, victim: Sequence[Task], plan: Plan, short: Types) -> bool:
        """Each queue up to the preemptor's branch must be above its guarantee, and keep it in what is short."""
        for queue in self.guards(victim[0].victim_class):
            held, used = demand_of(victim), plan.used(queue)
            named = queue.guarantee_mask & held.types
            if named and (
                not queue.above_guarantee(used) & named or held.short(used - queue.guarantee) & named & short
            ):
                return False
        return True

    def guards(self, victim_class: VictimClass) -> list[Queue]:
        shared = self.unit.job.queue.path_to_root
        return [queue for queue in victim_class.queue.path_to_root if queue.guarantee_mask and queue not in shared]


def demand_of(victim: Sequence[Task]) -> Demand:
    return victim[0].shape if len(victim) == 1 else Demand(sum(task.shape.need for task in victim))


def _is_within(victim_class: VictimClass, priority: float) -> bool:
    return victim_class.protection != NEVER_A_VICTIM and victim_class.priority <= priority
