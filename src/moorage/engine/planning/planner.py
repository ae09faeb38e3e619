"""Finding nodes for all the members of a gang."""

from collections.abc import Iterator
from math import inf

from moorage.engine.constraints.gang_affinity import turns
from moorage.engine.partition.partition import Partition
from moorage.engine.placement.first_fit import allocatable, pack
from moorage.engine.planning.gang_search import Members, fails_in_any_order, needs_search, search
from moorage.engine.planning.topology import home_of as home_of
from moorage.engine.planning.topology import nodes_with_room, preferred_node_sets, tightest_domains
from moorage.engine.state.jobs import Gang, Task, Unit, tasks_of
from moorage.engine.state.node import Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape


def largest_first(node_set: NodeSet, shape: Shape) -> list[tuple[Shape, int]]:
    """A shape's members with their counts, by their largest fraction of the cluster. A task is its own one member.

    However large, a member with an affinity comes after those that it must join.
    """
    if len(shape.members) < 2:
        return list(shape.members.items()) or [(shape, 1)]
    capacity = node_set.lanes.unpack(node_set.capacity)

    def size(member: tuple[Shape, int]) -> list[float]:
        resources = member[0].resources.items()
        return sorted(
            (amount / capacity[name] if name in capacity else inf for name, amount in resources), reverse=True
        )

    members = sorted(shape.members.items(), key=size, reverse=True)
    if shape.tied_by:
        turn = turns(member.constraints for member in shape.members)
        members.sort(key=lambda member: turn(member[0].constraints))
    return members


def members_by_shape(node_set: NodeSet, unit: Unit) -> Members:
    members: Members = {shape: [] for shape, _ in largest_first(node_set, unit.shape)}
    for task in tasks_of(unit):
        members[task.shape].append(task)
    return members


def plan_unit(partition: Partition, unit: Unit, base: Plan) -> Plan | None:
    """A copy of `base` with the whole unit assigned, on `base.candidate_nodes` if those are set."""
    members = members_by_shape(partition.node_set, unit)
    for nodes in _node_sets(unit, base):
        if plan := _plan_on(partition, unit, members, nodes, base):
            plan.candidate_nodes = base.candidate_nodes
            return plan
    return None


def _plan_on(partition: Partition, unit: Unit, members: Members, nodes: list[Node] | None, base: Plan) -> Plan | None:
    plan = base.copy()
    plan.candidate_nodes = nodes
    if (stuck := first_without_room(partition, members, plan)) is None:
        return plan
    if isinstance(unit, Task) or not needs_search(partition.node_set, unit.shape):
        return None
    if stuck.shape is next(iter(members)) and fails_in_any_order(partition.node_set, unit.shape, stuck.shape):
        return None
    return search(members, sorted(nodes_with_room(members, base)) if nodes is None else nodes, base)


def _node_sets(unit: Unit, base: Plan) -> Iterator[list[Node] | None]:
    """The sets of nodes to try in turn, where None is all of them."""
    if isinstance(unit, Gang):
        if unit.rules.levels:
            yield from preferred_node_sets(unit, base)
            if not unit.shape.tied_by:
                return
        if label := unit.shape.same or unit.shape.tied_by:
            yield from tightest_domains(unit, label, base)
    if not unit.shape.same:
        yield base.candidate_nodes


def first_without_room(partition: Partition, members: Members, plan: Plan) -> Task | None:
    """Assign members until one has no place."""
    for shape, tasks in members.items():
        picks = partition.choice.picks(shape, plan)
        for task in tasks:
            fit = next(picks, None)
            if fit is None:
                return task
            plan.assign(task, fit)
    return None


def required_domains(unit: Unit, node_set: NodeSet) -> list[list[Node] | None]:
    """The sets of nodes of which the unit must stay within one, where None is all of them."""
    if isinstance(unit, Task) or not unit.shape.same:
        return [None]
    by_value, home = node_set.domains(unit.shape.same), home_of(unit)
    return [by_value[value] for value in sorted(by_value)] if home is None else [by_value.get(home, [])]


def is_possible(node_set: NodeSet, shape: Shape) -> bool:
    """Whether the shape would fit on the schedulable nodes if none of our tasks ran."""
    if shape not in node_set.possible and not shape.members:
        nodes = (node for node in node_set.pool_of(shape) if node.fit(shape, *allocatable(node)))
        return node_set.possible.put(shape, next(nodes, None) is not None)
    if shape not in node_set.possible:
        members = largest_first(node_set, shape)
        places = node_set.domains(shape.same).values() if shape.same else [node_set.candidates(shape)]
        node_set.possible.put(shape, any(pack(members, nodes, allocatable) for nodes in places))
    return node_set.possible[shape]
