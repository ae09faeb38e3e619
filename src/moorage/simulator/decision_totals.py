"""What the decisions say that run records do not: admissions, refusals and dropped tasks."""

from collections import defaultdict
from collections.abc import Sequence

from moorage.model.decisions import Accept, Decision, Drop, Finished, Place, Preempt, Reject, RejectConfig, RejectNode

_IN_RUN_RECORDS = frozenset((Place, Finished))


class DecisionTotals:
    def __init__(self) -> None:
        self.queue_of: dict[str, str] = {}
        self.accepted = defaultdict[str, int](int)
        """Jobs, by queue."""
        self.dropped = defaultdict[str, int](int)
        """Tasks, by queue."""
        self.jobs_with_drops: set[str] = set()
        self.evictions: list[Preempt] = []
        self.rejections: dict[str, Reject] = {}
        self.refusals: list[RejectConfig | RejectNode] = []

    def add(self, decisions: Sequence[Decision]) -> Sequence[Preempt]:
        """Returns the evictions among the decisions."""
        victims: list[Preempt] = []
        for decision in decisions:
            if type(decision) in _IN_RUN_RECORDS:
                continue
            if type(decision) is Accept:
                self.queue_of[decision.job] = decision.queue
                self.accepted[decision.queue] += 1
            elif type(decision) is Preempt:
                self.evictions.append(decision)
                victims.append(decision)
            elif type(decision) is Drop:
                self.dropped[self.queue_of[decision.job]] += 1
                self.jobs_with_drops.add(decision.job)
            elif type(decision) is Reject:
                self.rejections[decision.job] = decision
            elif isinstance(decision, RejectConfig | RejectNode):
                self.refusals.append(decision)
        return victims
