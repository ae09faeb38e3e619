"""Reserved nodes that rounds leave alone for a while.

Reservations are not owned, so each round works out anew those that hold anything back. Where every host or rack is a
pool of its own, that would be one for each of them at every start.
"""

from collections import OrderedDict
from math import inf

from moorage.engine.state.node import Node
from moorage.engine.state.reservation import ReservedNodes

MAX_REVIEWED = 8
"""Up to so many reservations in small pools are worked out in every round."""
REVIEW_SECONDS = 60.0


class DeferredNodes:
    def __init__(self) -> None:
        self.nodes: OrderedDict[Node, tuple[float, int]] = OrderedDict()
        """Each with when it is due, and the count of changes when it was deferred."""
        self.changes = 0
        """The owner counts the rounds that may have changed the order. Without one, a review would decide the same."""

    def take_from(self, open_nodes: dict[Node, None], reserved: ReservedNodes, now: float) -> None:
        """At the end of a round, when all the open nodes are reserved."""
        if len(open_nodes) + len(self.nodes) <= MAX_REVIEWED:
            return
        nodes = [node for node in open_nodes if reserved[node].is_in_small_pool]
        if len({reserved[node] for node in nodes}) + len(self.nodes) > MAX_REVIEWED:
            for node in nodes:
                del open_nodes[node]
                self.nodes.setdefault(node, (now + REVIEW_SECONDS, self.changes))

    def next_review(self) -> float:
        for due, changes in self.nodes.values():
            return due if changes < self.changes else inf
        return inf

    def take_due(self, now: float) -> list[Node]:
        """A few at a time, since a round asks each of its open nodes after each visit."""
        due: list[Node] = []
        while len(due) < MAX_REVIEWED and self.next_review() <= now:
            due.append(self.nodes.popitem(last=False)[0])
        return due
