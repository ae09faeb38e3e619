"""What an asker may take from whom."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from moorage.engine.pending.pending_queue import claim_queue
from moorage.engine.state.jobs import NEVER_A_VICTIM, Task, Tier, Unit
from moorage.engine.state.plan import Trial
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import ALL, Demand, Types, Vector, lanes_of
from moorage.model.decisions import EvictionCause


class Rights:
    """Those of a task that is tied to a node: anything of no higher priority. No queue has a say."""

    cause: EvictionCause = "required-node"

    def __init__(self, unit: Unit, trial: Trial) -> None:
        self.unit = unit
        self.trial = trial
        self.claim: Queue | None = None
        self.named: Types = ALL
        """The types for which it may preempt."""

    def tiers(self) -> dict[Tier, Vector]:
        """Where victims may come from, each with a mask of the lanes in which they can be of help."""
        nodes = self.trial.fleet.candidates(self.unit.shape)
        tiers = (task.tier for node in nodes for task in node.tasks)
        return {tier: ALL for tier in tiers if _is_within(tier, self.unit.spec.priority)}

    def may_take(self, victim: Sequence[Task], trial: Trial, short: Types) -> bool:
        return True

    def guards(self, tier: Tier) -> list[Queue]:
        """The queues whose guarantees can save a victim in this tier."""
        return []


class GuaranteeRights(Rights):
    """Those of a unit that fits in a guarantee: what other queues have beyond theirs."""

    cause = "guarantee"

    def __init__(self, unit: Unit, trial: Trial) -> None:
        super().__init__(unit, trial)
        self.claim = claim_queue(unit.job.queue, unit.shape)
        self.named = self.claim.guaranteed if self.claim else 0

    def has_claim(self) -> bool:
        claim = self.claim
        return claim is not None and not self.unit.shape.short(claim.guarantee - self.trial.used(claim)) & self.named

    def tiers(self) -> dict[Tier, Vector]:
        found: dict[Tier, Vector] = {}
        priority: float = self.unit.spec.priority
        inside_claim = True
        for queue in self.unit.job.queue.lineage:
            properties = queue.policy.properties
            if not queue.parent or properties.preemption_fence or self.trial.short(queue, self.unit.shape):
                break
            priority = properties.priority_offset + (0 if properties.priority_fence else priority)
            inside_claim = inside_claim and queue is not self.claim
            if not inside_claim:
                for sibling in queue.parent.children.values():
                    if sibling is not queue and sibling.used:
                        self._collect(sibling, priority, 0, found)
        return found

    def _collect(self, queue: Queue, priority: float, safe: Types, found: dict[Tier, Vector]) -> None:
        if queue.guaranteed:
            above = (self.trial.used(queue) + queue.guarantee_trip) & queue.guaranteed
            if not above and queue.always_asked & queue.guaranteed:
                return
            safe |= queue.guaranteed ^ above
            if (asked := self.unit.shape.types) and not asked & ~safe:
                return
        properties = queue.policy.properties
        if properties.priority_fence and properties.priority_offset > priority:
            return
        priority = inf if properties.priority_fence else priority - properties.priority_offset
        if not properties.preemption_disabled:
            for tier in queue.tiers.values():
                if tier.booked and _is_within(tier, priority):
                    found[tier] = ~lanes_of(safe)
        for child in queue.children.values():
            if child.used:
                self._collect(child, priority, safe, found)

    def may_take(self, victim: Sequence[Task], trial: Trial, short: Types) -> bool:
        """Each queue up to the asker's branch must be above its guarantee, and keep it in what is short."""
        for queue in self.guards(victim[0].tier):
            held, used = demand_of(victim), trial.used(queue)
            named = queue.guaranteed & held.types
            if named and (
                not (used + queue.guarantee_trip) & named or held.short(used - queue.guarantee) & named & short
            ):
                return False
        return True

    def guards(self, tier: Tier) -> list[Queue]:
        shared = self.unit.job.queue.lineage
        return [queue for queue in tier.queue.lineage if queue.guaranteed and queue not in shared]


def demand_of(victim: Sequence[Task]) -> Demand:
    return victim[0].shape if len(victim) == 1 else Demand(sum(task.shape.need for task in victim))


def _is_within(tier: Tier, priority: float) -> bool:
    return tier.protection != NEVER_A_VICTIM and tier.priority <= priority
