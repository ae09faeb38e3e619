"""Keeps the nodes that a filter has refused out of later searches, for as long as it would refuse them again.

Without this, the n-th task of a group with anti-affinity would pass over the n best nodes once more, and a spread would
pass over whole zones. Refused nodes wait in one heap for each closed domain. A domain that opens hands back its nodes
one at a time, and only when they are the best, so the others are still in place when it closes again.
"""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from moorage.engine.constraints.filters import Check, Filter
from moorage.engine.constraints.node_rules import NodeInfo


class Entry(Protocol):
    """A node with its rank. The lowest is the best."""

    @property
    def node(self) -> NodeInfo: ...
    def __lt__(self, other: Any, /) -> bool: ...


E = TypeVar("E", bound=Entry)


class Source(Protocol[E]):
    """Nodes in the order of choice."""

    def first(self) -> E | None: ...
    def drop_first(self) -> object: ...
    def put_back(self, entry: E) -> None: ...


class _DomainHeap(Struct, Generic[E], eq=False):
    rule: Hashable
    domain: str | None
    entries: list[E] = []
    ticket: int | None = None
    """Identifies its current entry in `RejectedNodes._open`. None while the domain is closed."""


class RejectedNodes(Generic[E]):
    def __init__(self) -> None:
        self.size = 0
        self.refusals = 0
        self._checks: dict[Hashable, Check] = {}
        self._stamps: dict[Hashable, object] = {}
        self._by_rule: dict[Hashable, dict[str | None, _DomainHeap[E]]] = {}
        self._open: list[tuple[E, int, _DomainHeap[E]]] = []
        self._tickets = 0

    def review(self, excludes: Filter | None) -> None:
        """Apply this filter from now on."""
        if not (excludes or self._checks):
            return
        self._checks = {check.rule: check for check in excludes.checks} if excludes else {}
        stamps = {rule: check.stamp() for rule, check in self._checks.items()}
        for rule, rejected in self._by_rule.items():
            if stamps.get(rule) != self._stamps.get(rule):
                for domain_heap in rejected.values():
                    if domain_heap.ticket is None and not self._is_closed(domain_heap):
                        self._offer(domain_heap)
        self._stamps = stamps

    def first(self, source: Source[E]) -> E | None:
        """Make the best node that the filter admits the source's first, and return it."""
        while True:
            entry = source.first()
            if self._open and (entry is None or self._open[0][0] < entry):
                self._release_to(source)
            elif entry and self._hold(entry):
                source.drop_first()
            else:
                return entry

    def _hold(self, entry: E) -> bool:
        for rule, check in self._checks.items():
            if check.exclusion(entry.node):
                rejected, domain = self._by_rule.setdefault(rule, {}), check.domain_of(entry.node)
                domain_heap = rejected.get(domain) or rejected.setdefault(domain, _DomainHeap(rule, domain))
                heappush(domain_heap.entries, entry)
                domain_heap.ticket = None
                self.size += 1
                self.refusals += 1
                return True
        return False

    def _release_to(self, source: Source[E]) -> None:
        _, ticket, domain_heap = heappop(self._open)
        if domain_heap.ticket != ticket:
            return
        domain_heap.ticket = None
        if self._is_closed(domain_heap):
            return
        source.put_back(heappop(domain_heap.entries))
        self.size -= 1
        if domain_heap.entries:
            self._offer(domain_heap)
        else:
            del self._by_rule[domain_heap.rule][domain_heap.domain]
            if not self._by_rule[domain_heap.rule]:
                del self._by_rule[domain_heap.rule]

    def _is_closed(self, domain_heap: _DomainHeap[E]) -> bool:
        check, node = self._checks.get(domain_heap.rule), domain_heap.entries[0].node
        # A node that has moved to another domain says nothing about this one.
        return bool(check and check.domain_of(node) == domain_heap.domain and check.exclusion(node))

    def _offer(self, domain_heap: _DomainHeap[E]) -> None:
        domain_heap.ticket = self._tickets = self._tickets + 1
        heappush(self._open, (domain_heap.entries[0], domain_heap.ticket, domain_heap))


class FilteredHeap(Generic[E]):
    """A heap from which only the entries that the filter admits come out."""

    def __init__(self, entries: list[E]) -> None:
        heapify(entries)
        self._heap = entries
        self._by_rule: RejectedNodes[E] | None = None

    def review(self, excludes: Filter | None) -> None:
        if excludes and not self._by_rule:
            self._by_rule = RejectedNodes()
        if self._by_rule:
            self._by_rule.review(excludes)

    def first_admitted(self) -> E | None:
        return self._by_rule.first(self) if self._by_rule else self.first()

    def first(self) -> E | None:
        return self._heap[0] if self._heap else None

    def drop_first(self) -> E:
        return heappop(self._heap)

    def put_back(self, entry: E) -> None:
        heappush(self._heap, entry)
