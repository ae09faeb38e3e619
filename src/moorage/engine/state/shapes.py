"""What a task or gang needs of nodes. Equal needs share one shape, so that a result for one is valid for all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import reduce

from moorage.devices.usage import Request, request_of
from moorage.engine.constraints.gang_affinity import shared_label
from moorage.engine.constraints.node_filter import ANY_NODES, Selector, node_filter_of
from moorage.engine.constraints.node_rules import fit_key, static_key
from moorage.engine.vectors import Demand, Lanes, Vector, larger_of, smaller_of
from moorage.model.constraints import Constraints
from moorage.model.events import GangSpec, TaskGroup
from moorage.model.resources import Resources

# Two copies of one shape are slower but still right, so one that nothing waits for may be forgotten.
MAX_IDLE = 2048
MAX_NUMBERED = 16_384


class Shape(Demand):
    """A request with its node rules, which do not change once `Shapes` has made it."""

    __slots__ = (
        "alternatives",
        "constraints",
        "count",
        "filter",
        "has_constraints",
        "members",
        "node_filters",
        "pending_classes",
        "places",
        "pool",
        "request",
        "required_node",
        "resources",
        "same",
        "selector",
        "tied_by",
    )
    request: Request

    def __init__(self, resources: Resources, need: int) -> None:
        super().__init__(need)
        self.resources = resources
        self.selector: Selector = ()
        self.required_node: str | None = None
        self.constraints: Constraints | None = None
        self.filter: int | None = None
        """Shapes with equal filters may use the same nodes, capacity and inter-task rules aside."""
        self.node_filters = ANY_NODES
        """Its filter, or the different ones of a gang's members."""
        self.alternatives: tuple[Shape, ...] = ()
        """If its tasks have several claims to choose from, a shape for each, this one among them."""
        self.pool = 0
        """Shapes with equal pools may use the same nodes, however much they ask for."""
        self.has_constraints = False
        self.pending_classes = 0
        """How many have this shape. It is not forgotten while there are any."""

        self.count = 1
        self.members: dict[Shape, int] = {}
        """For a gang, how many members have each shape."""
        self.places: dict[int, tuple[Vector, int]] = {}
        """For a gang, some sizes, each with how many places of at least that size it needs. The key is a position that
        other gangs use for the same purpose. The first size is that of its most numerous members, and the last has the
        smallest amounts of any."""
        self.same: str | None = None
        self.tied_by: str | None = None
        """The node label of an affinity between its members."""


class Shapes:
    """Makes each shape once."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._known: dict[Hashable, Shape] = {}
        self._tidy_at = MAX_IDLE
        self._numbers: dict[Hashable, int] = {}
        self._numbered = 0
        self.largest = Demand(0)
        """No shape so far needs more of any type."""

    def of_task(self, spec: TaskGroup, resources: Resources) -> Shape:
        """A task's shape. With several claims to choose from, it is that of the first."""
        if not spec.claims:
            return self._of_request(spec, request_of(spec, resources))
        shapes = tuple(
            self._of_request(spec, request_of(spec, resources + claim.resources, claim if claim.needs else None))
            for claim in spec.claims
        )
        for shape in shapes if len(shapes) > 1 else ():
            shape.alternatives = shapes
        return shapes[0]

    def _of_request(self, spec: TaskGroup, request: Request) -> Shape:
        resources = request.resources
        selector = tuple(sorted((k, frozenset(v)) for k, v in spec.selector.items())) if spec.selector else ()
        constraints = spec.constraints
        key = request, selector, spec.required_node, constraints and fit_key(constraints), spec.claims
        shape = self._known.get(key)
        if shape is None:
            shape = self._remember(key, Shape(resources, self._lanes.pack(resources)))
            shape.request, shape.selector, shape.required_node = request, selector, spec.required_node
            shape.constraints = constraints
            node_filter = selector, spec.required_node, constraints and static_key(constraints), request.claim
            if any(node_filter):
                shape.filter, shape.node_filters = self._number(node_filter), frozenset([node_filter_of(*node_filter)])
            shape.pool, shape.has_constraints = self._number((shape.filter, shape.types)), constraints is not None
        return shape

    def of_gang(self, members: Iterable[Shape], rules: GangSpec) -> Shape:
        counts = Counter(members)
        key = tuple(counts.items()), rules.same
        shape = self._known.get(key)
        if shape is None:
            need = sum(member.need * count for member, count in counts.items())
            shape = self._remember(key, Shape(self._lanes.unpack(need), need))
            shape.members, shape.same = counts, rules.same
            shape.count, shape.has_constraints = counts.total(), any(member.constraints for member in counts)
            shape.node_filters = frozenset([each for member in counts for each in member.node_filters])
            pools = frozenset([member.pool for member in counts])
            shape.pool = self._number(pools) if len(pools) > 1 else next(iter(pools))
            shape.places = _places(counts)
            shape.tied_by = shared_label(member.constraints for member in counts)
        return shape

    def _number(self, key: Hashable) -> int:
        """Filters and pools are looked up all the time, and a number is quicker to hash than what it stands for."""
        if (number := self._numbers.get(key)) is None:
            if len(self._numbers) >= MAX_NUMBERED:
                self._numbers.clear()
            number = self._numbers[key] = self._numbered = self._numbered + 1
        return number

    def _remember(self, key: Hashable, shape: Shape) -> Shape:
        if len(self._known) >= self._tidy_at:
            members = {each for known in self._known.values() if known.pending_classes for each in known.members}
            for unwanted in [key for key, each in self._known.items() if not (each.pending_classes or each in members)]:
                del self._known[unwanted]
            self._tidy_at = 2 * len(self._known) + MAX_IDLE
        if not shape.fits(self.largest.need):
            self.largest = Demand(larger_of(self.largest.need, shape.need))
        self._known[key] = shape
        return shape


def most_numerous(members: dict[Shape, int]) -> Shape:
    return max(members, key=lambda member: (members[member], member.need))


def _places(members: dict[Shape, int]) -> dict[int, tuple[Vector, int]]:
    """Of several kinds: the most numerous, the largest other, and one place of the smallest amounts for each member."""
    kinds = [(member.need, count) for member, count in members.items()]
    if len(kinds) == 1:
        return {0: kinds[0]}
    most = kinds.pop(list(members).index(most_numerous(members)))
    smallest = reduce(smaller_of, [member.need for member in members])
    return {1: most, 2: max(kinds), 3: (smallest, sum(members.values()))}
