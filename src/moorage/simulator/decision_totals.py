"""What the decisions say that run records do not: admissions, refusals and dropped tasks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from moorage.model.decisions import Accept, Decision, Drop, Preempt, Reject, RejectConfig, RejectNode


class DecisionTotals:
    def __init__(self) -> None:
        self.queue_of: dict[str, str] = {}
        self.accepted = Counter[str]()
        """Jobs, by queue."""
        self.dropped = Counter[str]()
        """Tasks, by queue."""
        self.jobs_with_drops: set[str] = set()
        self.evictions: list[Preempt] = []
        self.rejections: dict[str, Reject] = {}
        self.refusals: list[RejectConfig | RejectNode] = []

    def add(self, decisions: Sequence[Decision]) -> None:
        groups: Iterator[tuple[type, Iterator[Any]]] = groupby(decisions, type)
        for kind, group in groups:
            if kind is Accept:
                for accept in group:
                    self.queue_of[accept.job] = accept.queue
                    self.accepted[accept.queue] += 1
            elif kind is Preempt:
                self.evictions += group
            elif kind is Drop:
                for drop in group:
                    self.dropped[self.queue_of[drop.job]] += 1
                    self.jobs_with_drops.add(drop.job)
            elif kind is Reject:
                self.rejections.update((reject.job, reject) for reject in group)
            elif kind is RejectConfig or kind is RejectNode:
                self.refusals += group
