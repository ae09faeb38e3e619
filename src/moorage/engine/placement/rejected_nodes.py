"""Keeps the nodes that a gate has refused out of later searches, for as long as it would refuse them again.

Without this, the n-th task of a group with anti-affinity would pass over the n best nodes once more, and a spread would
pass over whole zones. Refused nodes wait in one heap for each closed domain. A domain that opens hands back its nodes
one at a time, and only when they are the best, so the others are still in place when it closes again.
"""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from moorage.engine.constraints.filters import Check, Gate
from moorage.engine.constraints.node_rules import Site


class Entry(Protocol):
    """It sorts in the order of choice."""

    @property
    def node(self) -> Site: ...
    def __lt__(self, other: Any, /) -> bool: ...


E = TypeVar("E", bound=Entry)


class Source(Protocol[E]):
    """Nodes in the order of choice."""

    def first(self) -> E | None: ...
    def drop_first(self) -> object: ...
    def put_back(self, entry: E) -> None: ...


class _Pen(Struct, Generic[E], eq=False):
    rule: Hashable
    domain: str | None
    entries: list[E] = []
    ticket: int | None = None
    """Marks its place among the open pens. None while it is closed."""


class Pens(Generic[E]):
    def __init__(self) -> None:
        self.size = 0
        self.refusals = 0
        self._checks: dict[Hashable, Check] = {}
        self._stamps: dict[Hashable, object] = {}
        self._pens: dict[Hashable, dict[str | None, _Pen[E]]] = {}
        self._open: list[tuple[E, int, _Pen[E]]] = []
        self._tickets = 0

    def review(self, gate: Gate | None) -> None:
        """Judge by this gate from now on."""
        if not (gate or self._checks):
            return
        self._checks = {check.rule: check for check in gate.checks} if gate else {}
        stamps = {rule: check.stamp() for rule, check in self._checks.items()}
        for rule, pens in self._pens.items():
            if stamps.get(rule) != self._stamps.get(rule):
                for pen in pens.values():
                    if pen.ticket is None and not self._is_closed(pen):
                        self._offer(pen)
        self._stamps = stamps

    def first(self, source: Source[E]) -> E | None:
        """Make the best node that the gate admits the source's first, and return it."""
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
                pens, domain = self._pens.setdefault(rule, {}), check.domain_of(entry.node)
                pen = pens.get(domain) or pens.setdefault(domain, _Pen(rule, domain))
                heappush(pen.entries, entry)
                pen.ticket = None
                self.size += 1
                self.refusals += 1
                return True
        return False

    def _release_to(self, source: Source[E]) -> None:
        _, ticket, pen = heappop(self._open)
        if pen.ticket != ticket:
            return
        pen.ticket = None
        if self._is_closed(pen):
            return
        source.put_back(heappop(pen.entries))
        self.size -= 1
        if pen.entries:
            self._offer(pen)
        else:
            del self._pens[pen.rule][pen.domain]
            if not self._pens[pen.rule]:
                del self._pens[pen.rule]

    def _is_closed(self, pen: _Pen[E]) -> bool:
        check, node = self._checks.get(pen.rule), pen.entries[0].node
        # A node that has moved to another domain says nothing about this one.
        return bool(check and check.domain_of(node) == pen.domain and check.exclusion(node))

    def _offer(self, pen: _Pen[E]) -> None:
        pen.ticket = self._tickets = self._tickets + 1
        heappush(self._open, (pen.entries[0], pen.ticket, pen))


class Sieve(Generic[E]):
    """A heap from which only the entries that the gate admits come out."""

    def __init__(self, entries: list[E]) -> None:
        heapify(entries)
        self._heap = entries
        self._pens: Pens[E] | None = None

    def review(self, gate: Gate | None) -> None:
        if gate and not self._pens:
            self._pens = Pens()
        if self._pens:
            self._pens.review(gate)

    def first_admitted(self) -> E | None:
        return self._pens.first(self) if self._pens else self.first()

    def first(self) -> E | None:
        return self._heap[0] if self._heap else None

    def drop_first(self) -> E:
        return heappop(self._heap)

    def put_back(self, entry: E) -> None:
        heappush(self._heap, entry)
