"""The search for a gang's placement, for when taking the best node for each member in turn has failed.

`pack` settles capacity, devices and the rules within one node. Rules that span nodes, such as a spread over zones, are
settled by a depth-first search, in which `pack` both rules out branches and proposes a way to finish them.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence

from moorage.engine.constraints.filters import Check, CountCheck, Filter
from moorage.engine.placement.first_fit import MAX_STEPS, Packing, pack
from moorage.engine.placement.member_room import Allows, MemberRoom
from moorage.engine.state.jobs import Task
from moorage.engine.state.node import Fit, Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.model.constraints import UNCONSTRAINED, Spread

MAX_NODES_ASKED = 20_000
"""The budget of the depth-first search, beyond a few passes over the nodes and members. About 0.1 s."""

Members = dict[Shape, list[Task]]


def needs_search(node_set: NodeSet, gang: Shape) -> bool:
    """False if it makes no difference to the others which node a member takes: all are equal, with one rule at most."""
    return len(gang.members) > 1 or bool(gang.same and gang.tied_by) or _has_several_rules(node_set, *gang.members)


def fails_in_any_order(node_set: NodeSet, gang: Shape, first: Shape) -> bool:
    """The gang's first kind of member has found too few places. True if no other order of placing could help."""
    if _has_several_rules(node_set, first) or (first.constraints and first.constraints.affinity):
        return False
    others = [(each.constraints or UNCONSTRAINED).identity for each in gang.members if each is not first]
    return not any(any(map(spread.peers.include, others)) for spread in (first.constraints or UNCONSTRAINED).spread)


def _has_several_rules(node_set: NodeSet, member: Shape) -> bool:
    if not (rules := member.constraints):
        return False
    apart = {peers.topology_key for peers in rules.anti_affinity if peers.include(rules.identity)}
    spans_nodes = sum(len(node_set.domains(label)) < len(node_set.by_name()) for label in apart)
    return spans_nodes + len(rules.spread) + len(rules.affinity) > 1


def depends_on_order(shapes: Iterable[Shape]) -> bool:
    """Whether placing one task can open a node to another, and so evicting one can close it."""
    return any(shape.constraints and (shape.constraints.affinity or shape.constraints.spread) for shape in shapes)


def lasting_rules(shapes: Iterable[Shape], plan: Plan) -> Allows | None:
    """Applies the inter-task rules whose refusal of a node no further member can lift. Valid until the plan changes."""
    filters = {
        shape: Filter(list(filter(_is_lasting, excludes.checks)))
        for shape in shapes
        if (excludes := plan.filter_for(shape))
    }
    return (lambda shape, node: shape not in filters or not filters[shape](node)) if filters else None


def _is_lasting(check: Check) -> bool:
    return not (isinstance(check, CountCheck) and (check.least or isinstance(check.rule, Spread)))


def search(members: Members, nodes: Sequence[Node], base: Plan) -> Plan | None:
    """A copy of `base` with all the members assigned to these nodes."""
    return _Search(members, nodes, base).run()


class _Search:
    def __init__(self, members: Members, nodes: Sequence[Node], base: Plan) -> None:
        self._members = members
        self._nodes = nodes
        self._base = base
        self._plan = base.copy()
        self._unplaced = {shape: tasks[::-1] for shape, tasks in members.items()}
        self._size = sum(map(len, members.values()))
        self._budget = MAX_NODES_ASKED + 4 * (len(members) * len(nodes) + self._size)
        self._any_order = depends_on_order(members) or any(node.machine for node in nodes)
        self._room = MemberRoom([(shape, len(tasks)) for shape, tasks in members.items()])
        self._fields: dict[Hashable, int] = {}
        self._seen: set[int] = set()

    def run(self) -> Plan | None:
        stack = [self._branch(0, 0, try_packing=True)]
        while stack and self._budget > 0:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif isinstance(step, Plan):
                return step
            else:
                stack.append(self._branch(*step))
        return None

    def _branch(self, state: int, start: int, try_packing: bool) -> Iterator[Plan | tuple[int, int, bool]]:
        """Yields a whole plan, or else places each possible next member in turn and yields the branch that follows.

        `state` has a field that counts the members for each kind, node and choice of devices.
        """
        plan, nodes = self._plan, self._nodes
        counts = [(shape, len(tasks)) for shape, tasks in self._unplaced.items() if tasks]
        if not counts:
            yield plan
        if try_packing:
            self._budget -= len(nodes) * len(counts)
            packing = pack(counts, nodes, plan.room, lasting_rules((shape for shape, _ in counts), plan))
            if packing is None:
                return
            if finished := self._finish(packing):
                yield finished
        # The rare kinds go first, since `pack` is at its best with one numerous kind left.
        counts.sort(key=lambda each: len(self._members[each[0]]))
        for shape, _ in counts if self._any_order else counts[:1]:
            for position, fit in self._distinct_fits(shape, start):
                field = self._fields.setdefault((shape, fit), len(self._fields))
                after = state + (1 << field * self._size.bit_length())
                if after not in self._seen:
                    self._seen.add(after)
                    task = self._unplaced[shape].pop()
                    plan.assign(task, fit)
                    yield after, position, not self._unplaced[shape]
                    plan.unassign(task)
                    self._unplaced[shape].append(task)

    def _distinct_fits(self, shape: Shape, start: int) -> Iterator[tuple[int, Fit]]:
        """One node of each sort. The scan goes on where the last member went, so a long run of members is linear."""
        tried: set[Hashable] = set()
        for offset in range(len(self._nodes)):
            position = (start + offset) % len(self._nodes)
            self._budget -= 1
            if (fit := self._plan.admits(shape, self._nodes[position])) and (sort := self._sort(fit[0])) not in tried:
                tried.add(sort)
                yield position, fit

    def _sort(self, node: Node) -> Hashable:
        """Equal for nodes that are interchangeable for the rest of the search."""
        plan = self._plan
        self._budget -= len(self._members)
        if plan.touched.get(node, 0) != self._base.touched.get(node, 0):
            return node
        sort: list[Hashable] = [self._room.patterns(node, plan.room(node), MAX_STEPS)]
        for shape in self._members:
            if shape.constraints and shape.constraints.volumes:
                return node
            for check in excludes.checks if (excludes := plan.filter_for(shape)) else ():
                sort.append(check.exclusion(node))
                if isinstance(check, CountCheck) and (value := check.domain_of(node)) is not None:
                    is_alone = len(plan.node_set.domains(check.key)[value]) == 1
                    sort.append(check.counts[value] if is_alone else value)
        return node if self._room.steps > MAX_STEPS else tuple(sort)

    def _finish(self, packing: Packing) -> Plan | None:
        """The plan with the packing added, if the inter-task rules admit its members in some order."""
        plan = self._plan.copy()
        unplaced = {shape: tasks.copy() for shape, tasks in self._unplaced.items()}
        turns, refused = deque(packing), 0
        while refused < len(turns) and self._budget > 0:
            shape, fit = turns.popleft()
            self._budget -= 1
            if (excludes := plan.filter_for(shape)) and excludes(fit[0]):
                turns.append((shape, fit))
                refused += 1
            else:
                plan.assign(unplaced[shape].pop(), fit)
                refused = 0
        return None if turns else plan
