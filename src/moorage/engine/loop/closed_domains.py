"""The nodes and topology domains that inter-task rules are known to close to indexed classes."""

from moorage.engine.bitmaps.slots import Bitmap, except_for
from moorage.engine.constraints.conflicts import CLUSTER, domain_of
from moorage.engine.constraints.node_rules import NodeInfo


class ClosedDomains:
    def __init__(self) -> None:
        self.by_scope: dict[str, dict[str | None, Bitmap]] = {}

    def close(self, classes: Bitmap, node: NodeInfo, scope: str) -> None:
        domains, (_, value) = self.by_scope.setdefault(scope, {}), domain_of(node, scope)
        domains[value] = domains.get(value, 0) | classes

    def among(self, classes: Bitmap, node: NodeInfo) -> Bitmap:
        """Those to which the node is closed."""
        closed = 0
        for scope, domains in self.by_scope.items():
            closed |= domains.get(domain_of(node, scope)[1], 0)
        return classes & closed

    def reopen(self, classes: Bitmap, node: NodeInfo, scope: str) -> None:
        """A task that was in their way, within that scope, has left the node."""
        for each in self.by_scope if scope == CLUSTER else self.by_scope.keys() & (scope,):
            domains, (_, value) = self.by_scope[each], domain_of(node, each)
            if rest := except_for(domains.pop(value, 0), classes):
                domains[value] = rest
