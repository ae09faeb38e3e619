"""The affinity terms of placed tasks, which apply to the tasks that come after them."""

from collections.abc import Iterator

from moorage.engine.constraints.node_rules import NodeInfo
from moorage.engine.constraints.overlay_counter import OverlayCounter
from moorage.engine.constraints.selector_index import SelectorIndex
from moorage.model.constraints import Identity, Peers


class PlacedTerms:
    """For each term, a sum in each domain where a task with that term runs. One with a `base` is an overlay."""

    def __init__(self, base: "PlacedTerms | None" = None) -> None:
        self.sums: dict[Peers, OverlayCounter[str]] = {}
        self._base = base
        self._index = SelectorIndex[Peers]()

    def change(self, peers: Peers, node: NodeInfo, by: int) -> None:
        if (domain := node.labels.get(peers.topology_key)) is None:
            return
        if peers not in self.sums:
            self.sums[peers] = OverlayCounter(self._base.sums.get(peers) if self._base else None)
            self._index.add(peers, peers)
        self.sums[peers].change(domain, by)
        # An overlay keeps a counter that has become empty, because it hides the one in the base.
        if not self.sums[peers] and not self._base:
            del self.sums[peers]
            self._index.remove(peers)

    def selecting(self, identity: Identity) -> Iterator[tuple[Peers, OverlayCounter[str]]]:
        if self._base:
            yield from (term for term in self._base.selecting(identity) if term[0] not in self.sums)
        for peers in self._index.candidates(identity):
            if peers.include(identity):
                yield peers, self.sums[peers]
