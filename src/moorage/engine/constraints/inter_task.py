"""The rules whose answer depends on who runs where.

A count is taken when a rule first asks for it, and kept current from then on, so a placement costs one update for each
count that includes the task. A plan holds only its differences from the `InterTaskState` that it was made from.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from msgspec import Struct

from moorage.engine.constraints.conflicts import conflict_scopes
from moorage.engine.constraints.domain_counts import CountQuery, DomainCounts, Layout, spread_query
from moorage.engine.constraints.filters import Check, CountCheck, Filter
from moorage.engine.constraints.node_rules import NodeInfo
from moorage.engine.constraints.overlay_counter import OverlayCounter, adjust
from moorage.engine.constraints.placed_terms import PlacedTerms
from moorage.engine.constraints.ports_and_volumes import PortsAndVolumes, PortsAndVolumesCheck
from moorage.engine.constraints.selector_index import PlacedIdentities, SelectorIndex
from moorage.engine.constraints.soft_rules import SoftRules, WeightedCounts
from moorage.model.constraints import UNCONSTRAINED, Constraints, Peers, Spread, Taint

# Counts that nothing asks for any more are forgotten, oldest first. One that is needed again is taken again.
MAX_QUERIES = 4096
MAX_LAYOUTS = 256
MAX_CHANGES_KEPT = 1000
REQUIRED_AFFINITY_WEIGHT = 1
"""How strongly a placed task's required affinity attracts its peers: kube-scheduler's `hardPodAffinityWeight`."""


class _Snapshot(Struct, frozen=True):
    """A node as it was when its tasks were counted."""

    id: str
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    schedulable: bool = True


class TaskChanges(list[tuple[Constraints, NodeInfo, bool]]):
    """The tasks that have come or gone since it was last cleared, each with its node and whether it has come."""

    @property
    def is_incomplete(self) -> bool:
        return len(self) >= MAX_CHANGES_KEPT

    def note(self, constraints: Constraints, node: NodeInfo, has_come: bool) -> None:
        if len(self) < MAX_CHANGES_KEPT:
            self.append((constraints, node, has_come))


class InterTaskState:
    def __init__(self, base: "InterTaskState | None" = None) -> None:
        self._base = base
        self.changes = TaskChanges()
        self._nodes: dict[str, _Snapshot] = base._nodes if base else {}
        self._domains: dict[Layout, dict[str, int]] = base._domains if base else {}
        """How many nodes each domain has."""
        self._tasks_on: dict[str, dict[Constraints, int]] = {}
        self._placed = PlacedIdentities()
        self._ports_and_volumes: PortsAndVolumes = PortsAndVolumes(base._ports_and_volumes if base else None)
        self._counts: dict[CountQuery, DomainCounts] = {}
        self._counting = SelectorIndex[DomainCounts]()
        self._bars: PlacedTerms = PlacedTerms(base._bars if base else None)
        self.barred = self._bars.sums
        """For each anti-affinity term of a placed task, the domains that it closes."""
        self._preferences: PlacedTerms = PlacedTerms(base._preferences if base else None)
        """For each preferred term of a placed task, its weight in each domain."""
        self._affinities: PlacedTerms = PlacedTerms(base._affinities if base else None)

    def overlay(self) -> "InterTaskState":
        """An overlay to add and remove tasks on, valid until the real ones change. An overlay's overlay is a copy."""
        if not self._base:
            return InterTaskState(self)
        copy = InterTaskState(self._base)
        for node, tasks in self._tasks_on.items():
            copy._tasks_on[node] = tasks.copy()
            copy._count_tasks_on(self._nodes[node], 1)
        return copy

    def add(self, constraints: Constraints, node: NodeInfo) -> None:
        if node.id not in self._nodes:
            self.set_node(node)
        adjust(self._tasks_on.setdefault(node.id, {}), constraints, 1)
        self._count(constraints, self._nodes[node.id], 1)
        self.changes.note(constraints, node, True)

    def remove(self, constraints: Constraints, node: NodeInfo) -> None:
        # The tasks of a removed node went with it.
        if node.id in self._nodes:
            adjust(self._tasks_on.setdefault(node.id, {}), constraints, -1)
            self._count(constraints, self._nodes[node.id], -1)
            self.changes.note(constraints, node, False)

    def set_node(self, node: NodeInfo) -> None:
        """Note a new node, or a change of labels or taints. Every node counts: an empty domain limits a spread."""
        old, new = self._nodes.get(node.id), _Snapshot(node.id, dict(node.labels), tuple(node.taints))
        if old != new:
            if old:
                self._count_node(old, -1)
            self._nodes[node.id] = new
            self._count_node(new, 1)

    def remove_node(self, node: NodeInfo) -> None:
        if node.id in self._nodes:
            self._count_node(self._nodes.pop(node.id), -1)
            self._tasks_on.pop(node.id, None)

    def filter_for(self, constraints: Constraints | None) -> Filter | None:
        """What excludes the task from a node, until the next change. None if nothing can."""
        if constraints is None and not self.barred and self._base is None:
            return None
        task = constraints or UNCONSTRAINED
        checks: list[Check] = [self._spread_check(spread, task) for spread in task.spread]
        if task.affinity:
            checks += self._affinity_checks(task)
        for peers in task.anti_affinity:
            query = CountQuery((peers,), Layout(peers.topology_key))
            checks.append(_avoid(query, "pod anti-affinity", peers, self._counts_for(query).by_domain))
        for peers, counts in self._bars.selecting(task.identity):
            checks.append(_avoid(peers, "another pod's anti-affinity", peers, counts))
        if task.ports or task.volumes:
            checks.append(PortsAndVolumesCheck(self._ports_and_volumes, task))
        return Filter(checks) if checks else None

    def soft_rules_for(self, task: Constraints) -> SoftRules | None:
        """What makes some nodes better for the task than others, until the next change. None if nothing does."""
        if not (task.preferred_affinity or task.preferred_spread or self._preferences.sums or self._base):
            return None
        selecting = self._preferences.selecting(task.identity)
        affinity = [WeightedCounts(peers.topology_key, sums, 1) for peers, sums in selecting]
        for term in task.preferred_affinity:
            key = term.peers.topology_key
            counts = self._counts_for(CountQuery((term.peers,), Layout(key))).by_domain
            affinity.append(WeightedCounts(key, counts, term.weight))
        spread = [(each, self._preferred_spread_counts(each, task)) for each in task.preferred_spread]
        if not (affinity or spread):
            return None
        # A required term states no preference, so it only adds to a score that some soft rule asks for.
        for peers, sums in self._affinities.selecting(task.identity):
            affinity.append(WeightedCounts(peers.topology_key, sums, REQUIRED_AFFINITY_WEIGHT))
        return SoftRules(affinity, spread)

    def nodes_with_peers(self, task: Constraints) -> set[str] | None:
        """At least those with a task that its anti-affinity or spread counts. None if another's rule counts it."""
        if next(self._bars.selecting(task.identity), None):
            return None
        terms = *task.anti_affinity, *(spread.peers for spread in task.spread)
        return {node for peers in terms for _, by_node in self._placed.candidates(peers) for node in by_node}

    def lacks_a_volume(self, task: Constraints) -> bool:
        return bool(task.volumes) and self._ports_and_volumes.closes_every_node(task)

    def nodes_using(self, volume_id: str) -> list[str]:
        return list(self._ports_and_volumes.nodes_by_volume.get(volume_id, ()))

    def volumes_attached_to(self, nodes: Iterable[NodeInfo]) -> list[str]:
        attached = self._ports_and_volumes.attached_volumes
        return [volume for node in nodes for volume in attached.get(node.id, ())]

    def is_barred_by_others(self, constraints: Constraints | None) -> bool:
        """Whether a placed task's anti-affinity applies to this one, by a term that this one does not have itself."""
        task = constraints or UNCONSTRAINED
        return bool(self.barred) and any(
            peers not in task.anti_affinity for peers, _ in self._bars.selecting(task.identity)
        )

    @staticmethod
    def blocks(constraints: Constraints | None, other: Constraints | None) -> bool:
        """Whether removing a task with `other` could open a node to this one."""
        return any(conflict_scopes(constraints or UNCONSTRAINED, other or UNCONSTRAINED))

    def _spread_check(self, spread: Spread, task: Constraints) -> Check:
        key = spread.peers.topology_key
        if not spread.peers.selector:
            # kube-scheduler counts no pods for an empty selector, so only the label is needed.
            return CountCheck(spread, "topology spread", key, OverlayCounter())
        domain_counts = self._counts_for(spread_query(spread, task))
        domains = self._domains_of(domain_counts.query.layout)
        fewest = domain_counts.fewest(domains) if len(domains) >= spread.min_domains else 0
        most = fewest + spread.max_skew - spread.peers.include(task.identity)
        return CountCheck(spread, "topology spread", key, domain_counts.by_domain, most=most)

    def _preferred_spread_counts(self, spread: Spread, task: Constraints) -> OverlayCounter[str]:
        if not spread.peers.selector:
            return OverlayCounter()
        return self._counts_for(spread_query(spread, task, is_preferred=True)).by_domain

    def _affinity_checks(self, task: Constraints) -> list[Check]:
        keys = [peers.topology_key for peers in task.affinity]
        counts = {key: self._counts_for(CountQuery(task.affinity, Layout(key))).by_domain for key in keys}
        is_first = not any(counter.occupied for counter in counts.values()) and all(
            peers.include(task.identity) for peers in task.affinity
        )
        least = 0 if is_first else 1
        return [
            CountCheck((task.affinity, key), "pod affinity", key, counter, least) for key, counter in counts.items()
        ]

    def _counts_for(self, query: CountQuery) -> DomainCounts:
        if domain_counts := self._counts.get(query):
            return domain_counts
        if len(self._counts) >= MAX_QUERIES and not self._base:
            self._counting.remove(self._counts.pop(next(iter(self._counts))))
        domain_counts = (
            self._base._counts_for(query).fork() if self._base else DomainCounts(query, OverlayCounter(), {})
        )
        for identity, by_node in self._placed.candidates(query.peers[0]):
            if query.counts(identity):
                for node, count in by_node.items():
                    domain_counts.change(self._nodes[node], count)
        self._counts[query] = domain_counts
        self._counting.add(domain_counts, query.peers[0])
        return domain_counts

    def _domains_of(self, layout: Layout) -> dict[str, int]:
        if layout not in self._domains:
            if len(self._domains) >= MAX_LAYOUTS:
                del self._domains[next(iter(self._domains))]
            sizes = Counter(map(layout.domain_of, self._nodes.values()))
            self._domains[layout] = {domain: size for domain, size in sizes.items() if domain is not None}
        return self._domains[layout]

    def _count_node(self, node: _Snapshot, by: int) -> None:
        for layout, sizes in self._domains.items():
            if (domain := layout.domain_of(node)) is not None:
                adjust(sizes, domain, by)
        self._count_tasks_on(node, by)

    def _count_tasks_on(self, node: _Snapshot, by: int) -> None:
        for constraints, count in self._tasks_on.get(node.id, {}).items():
            self._count(constraints, node, by * count)

    def _count(self, task: Constraints, node: _Snapshot, by: int) -> None:
        self._placed.change(task.identity, node.id, by)
        for domain_counts in self._counting.candidates(task.identity):
            if domain_counts.query.counts(task.identity):
                domain_counts.change(node, by)
        for peers in task.anti_affinity:
            self._bars.change(peers, node, by)
        for peers in task.affinity:
            self._affinities.change(peers, node, by)
        for term in task.preferred_affinity:
            self._preferences.change(term.peers, node, by * term.weight)
        if task.ports or task.volumes:
            self._ports_and_volumes.change(task, node.id, by)


def _avoid(rule: Hashable, phrase: str, peers: Peers, counts: OverlayCounter[str]) -> Check:
    return CountCheck(rule, phrase, peers.topology_key, counts, most=0, needs_label=False)
