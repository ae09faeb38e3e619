"""How many tasks of some kind run in each domain of the cluster."""

from collections.abc import Mapping

from msgspec import Struct

from moorage.engine.constraints.node_rules import NodeInfo, barring_taint
from moorage.engine.constraints.overlay_counter import OverlayCounter, adjust
from moorage.model.constraints import AnyOf, Constraints, Identity, Peers, Rule, Spread, Toleration, selects_node


class Layout(Rule, frozen=True):
    """Which nodes count, and the label that divides them into domains."""

    key: str
    other_keys: tuple[str, ...] = ()
    affinity: AnyOf | None = None
    tolerations: tuple[Toleration, ...] | None = None

    def domain_of(self, node: NodeInfo) -> str | None:
        if self.other_keys and not all(key in node.labels for key in self.other_keys):
            return None
        if self.affinity is not None and not selects_node(self.affinity, node.id, node.labels):
            return None
        if self.tolerations is not None and barring_taint(self.tolerations, node):
            return None
        return node.labels.get(self.key)


class CountQuery(Rule, frozen=True):
    """Asks how many tasks that all of `peers` include run in each domain."""

    peers: tuple[Peers, ...]
    layout: Layout
    count_leaving: bool = True

    def counts(self, identity: Identity) -> bool:
        return (self.count_leaving or not identity.leaving) and all(each.include(identity) for each in self.peers)


def spread_query(spread: Spread, constraints: Constraints, is_preferred: bool = False) -> CountQuery:
    key = spread.peers.topology_key
    siblings = constraints.preferred_spread if is_preferred else constraints.spread
    layout = Layout(
        key,
        other_keys=tuple(
            each.peers.topology_key for each in siblings if each.needs_label and each.peers.topology_key != key
        ),
        affinity=constraints.nodes.affinity if spread.honour_affinity else None,
        tolerations=constraints.nodes.tolerations if spread.honour_taints else None,
    )
    return CountQuery((spread.peers,), layout, count_leaving=False)


class DomainCounts(Struct, eq=False):
    """The result of a `CountQuery`, kept up to date."""

    query: CountQuery
    by_domain: OverlayCounter[str]
    domains_by_count: dict[int, int]
    """How many occupied domains have each count. A spread keeps the counts close together, so this is small."""

    def fork(self) -> "DomainCounts":
        return DomainCounts(self.query, OverlayCounter(self.by_domain), dict(self.domains_by_count))

    def change(self, node: NodeInfo, by: int) -> None:
        domain = self.query.layout.domain_of(node)
        if domain is None:
            return
        after = self.by_domain.change(domain, by)
        if after:
            adjust(self.domains_by_count, after, 1)
        if after - by:
            adjust(self.domains_by_count, after - by, -1)

    def fewest(self, domains: Mapping[str, int]) -> int:
        """The count in the emptiest of the layout's domains."""
        return min(self.domains_by_count, default=0) if self.by_domain.occupied == len(domains) else 0
