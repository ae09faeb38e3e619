"""The sets of nodes on which to try a gang that requires or prefers to share a rack, a block or another domain."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from moorage.engine.placement.member_room import MemberRoom, Room
from moorage.engine.planning.gang_search import lasting_rules
from moorage.engine.state.jobs import NOMINATED, Gang
from moorage.engine.state.node import Node
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, Vector, amount_in, at_least_zero

Path = tuple[str | None, ...]
"""A domain's label values from its own level outwards. Racks in two blocks are two racks, even with one name."""


def home_of(gang: Gang) -> str | None:
    """The value of its `same` label on the nodes that its placed members are on."""
    node = _placed_on(gang)
    return node.labels.get(gang.rules.same) if node and gang.rules.same else None


def _placed_on(gang: Gang) -> Node | None:
    return next((member.node for member in gang.members if member.node and member.state is not NOMINATED), None)


def levels_of(gang: Gang) -> tuple[str, ...]:
    """The labels of its topology, narrowest first. The required one, if any, is the last."""
    levels, same = gang.rules.levels, gang.rules.same
    if same is None:
        return levels
    return (*(levels[: levels.index(same)] if same in levels else levels), same)


def nodes_with_room(shapes: Iterable[Demand], plan: Plan) -> list[Node]:
    """The plan's candidate nodes that have the capacity for at least one of the shapes, in no fixed order."""
    shapes, altered = list(shapes), plan.altered()
    if plan.candidate_nodes is None:
        roomy = set[Node]().union(*map(plan.node_set.with_room, shapes)).difference(altered)
    else:
        roomy, altered = set(), plan.candidate_nodes
    unsure = [(node, plan.free(node)) for node in altered if node.registered]
    return [*roomy, *[node for node, free in unsure if any(shape.fits(free) for shape in shapes)]]


def by_domain(nodes: Iterable[Node], labels: Sequence[str]) -> dict[Path, list[Node]]:
    domains: dict[Path, list[Node]] = {}
    for node in nodes:
        domains.setdefault(tuple(map(node.labels.get, labels)), []).append(node)
    return domains


def tightest_domains(gang: Gang, label: str, plan: Plan) -> Iterator[list[Node]]:
    """The nodes with room in each domain that has enough in total, the domain with the least first."""
    home, ranked = home_of(gang), []
    for (value,), nodes in by_domain(nodes_with_room(gang.shape.members, plan), (label,)).items():
        if value is not None and home in (None, value) and gang.shape.fits(free := _free_in(gang.shape, nodes, plan)):
            ranked.append((_times_over(gang.shape, free, plan), value, nodes))
    return (sorted(nodes) for *_, nodes in sorted(ranked))


def preferred_node_sets(gang: Gang, plan: Plan) -> Iterator[list[Node]]:
    """One domain of the narrowest level, then of each wider one, and inside each as few narrower domains as will do."""
    shape, labels = gang.shape, levels_of(gang)
    nodes = nodes_with_room(shape.members, plan)
    if (required := home_of(gang)) is not None:
        nodes = [node for node in nodes if node.labels.get(labels[-1]) == required]
    room = DomainRoom(MemberRoom(list(shape.members.items()), lasting_rules(shape.members, plan)), nodes, plan.room)
    placed_on = _placed_on(gang)
    for level in range(len(labels)) if room.holds(nodes) else ():
        home = tuple(map(placed_on.labels.get, labels[level:])) if placed_on else (None,)
        ranked = []
        for path, domain in by_domain(nodes, labels[level:]).items():
            is_labelled = path[0] is not None and not (shape.same and path[-1] is None)
            if is_labelled and (home[0] is None or path == home) and room.holds(domain):
                fewest = room.fewest(domain, labels[:level])
                spans = [len(by_domain(fewest, labels[each:])) for each in reversed(range(level))]
                free = _free_in(shape, domain, plan)
                ranked.append((spans, _times_over(shape, free, plan), _sortable(path), domain))
        for *_, domain in sorted(ranked):
            yield from room.widening(domain, labels[:level])
    if not shape.same and room.holds(nodes):
        yield from room.widening(nodes, labels)


class DomainRoom:
    """How many members each node holds, and from that the fewest domains that hold a gang."""

    def __init__(self, members: MemberRoom, nodes: Iterable[Node], room_of: Callable[[Node], Room]) -> None:
        rooms = [(node, room_of(node)) for node in nodes]
        self._kinds = [
            (count, {node: members.copies(kind, node, room) for node, room in rooms})
            for kind, count in enumerate(members.counts)
        ]
        self._kinds.sort(key=lambda kind: -kind[0])

    def holds(self, nodes: list[Node]) -> bool:
        """Whether they have room for each kind of member alone."""
        return all(sum(map(copies.__getitem__, nodes)) >= count for count, copies in self._kinds)

    def fewest(self, nodes: list[Node], labels: Sequence[str], spare: int = 0) -> list[Node]:
        """The nodes of as few domains as hold the most numerous kind with `spare` more, and each other kind."""
        chosen: dict[Node, None] = {}
        for count, copies in self._kinds:
            if sum(map(copies.__getitem__, chosen)) < count:
                chosen.update(dict.fromkeys(_fewest(nodes, labels, copies, count + spare)))
        return list(chosen)

    def widening(self, nodes: list[Node], labels: Sequence[str]) -> Iterator[list[Node]]:
        """`fewest`, then ever more of the nodes, since kinds that fit one by one may not fit together."""
        most = sum(map(self._kinds[0][1].__getitem__, nodes)) - self._kinds[0][0]
        spares = (0, *(1 << power for power in range(most.bit_length()))) if labels else ()
        last = None
        for chosen in map(sorted, chain((self.fewest(nodes, labels, spare) for spare in spares), [nodes])):
            if chosen != last:
                yield (last := chosen)


def _fewest(nodes: list[Node], labels: Sequence[str], copies: dict[Node, int], count: int) -> list[Node]:
    """The largest domains of the widest level are filled until one holds the rest, and the tightest such takes it."""
    if not labels:
        return nodes
    domains = sorted(
        (path == (None,), -sum(map(copies.__getitem__, domain)), path, domain)
        for path, domain in by_domain(nodes, labels[-1:]).items()
    )
    chosen: list[Node] = []
    for position, (_, minus_room, _, domain) in enumerate(domains):
        if -minus_room >= count:
            enough = (each for each in domains[position:] if -each[1] >= count)
            tightest = min(enough, key=lambda each: (each[0], -each[1]))
            return chosen + _fewest(tightest[3], labels[:-1], copies, count)
        if minus_room:
            chosen += domain
            count += minus_room
    return chosen


def _sortable(path: Path) -> list[tuple[bool, str | None]]:
    return [(value is None, value) for value in reversed(path)]


def _free_in(shape: Shape, nodes: list[Node], plan: Plan) -> Vector:
    """A node with room for one kind of member may be overfull in a type that only another kind asks for."""
    free = map(plan.free, nodes)
    return sum(free if len(shape.members) == 1 else map(at_least_zero, free))


def _times_over(shape: Shape, free: Vector, plan: Plan) -> float:
    shift = plan.node_set.lanes.shift
    return min([amount_in(free, shift(name)) / amount for name, amount in shape.resources.items()], default=0)
