"""Finding nodes for all the members of a gang."""

from collections.abc import Iterator
from math import inf

from moorage.engine.constraints.gang_affinity import turns
from moorage.engine.partition.partition import Partition
from moorage.engine.placement.first_fit import allocatable, pack
from moorage.engine.state.jobs import NOMINATED, Gang, Task, Unit, tasks_of
from moorage.engine.state.node import Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Vector, amount_in, at_least_zero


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


def members_by_shape(node_set: NodeSet, unit: Unit) -> dict[Shape, list[Task]]:
    members: dict[Shape, list[Task]] = {shape: [] for shape, _ in largest_first(node_set, unit.shape)}
    for task in tasks_of(unit):
        members[task.shape].append(task)
    return members


def plan_unit(partition: Partition, unit: Unit, base: Plan) -> Plan | None:
    """A copy of `base` with the whole unit assigned."""
    members = members_by_shape(partition.node_set, unit)
    for nodes in domains(unit, base, with_room=True):
        if (allowed := base.candidate_nodes) is not None:
            nodes = allowed if nodes is None else sorted(set(nodes).intersection(allowed))
        plan = base.copy()
        plan.candidate_nodes = nodes
        stuck = first_without_room(partition, members, plan)
        if stuck is None:
            plan.candidate_nodes = allowed
            return plan
        # Only members of another shape can have taken capacity that this one needed and they did not.
        if stuck.shape is not next(iter(members)) and (packed := _packed(members, nodes, base)):
            return packed
    return None


def _packed(members: dict[Shape, list[Task]], nodes: list[Node] | None, base: Plan) -> Plan | None:
    counts = [(shape, len(tasks)) for shape, tasks in members.items()]
    shares = pack(
        counts, base.node_set.by_name() if nodes is None else nodes, lambda n: (base.free(n), base.device_usage(n))
    )
    if shares is None:
        return None
    plan, unplaced = base.copy(), {shape: iter(tasks) for shape, tasks in members.items()}
    for shape, fit in shares:
        if (excludes := plan.filter_for(shape)) and excludes(fit[0]):
            return None
        plan.assign(next(unplaced[shape]), fit)
    return plan


def first_without_room(partition: Partition, members: dict[Shape, list[Task]], plan: Plan) -> Task | None:
    """Assign members until one has no place."""
    for shape, tasks in members.items():
        picks = partition.choice.picks(shape, plan)
        for task in tasks:
            fit = next(picks, None)
            if fit is None:
                return task
            plan.assign(task, fit)
    return None


def domains(unit: Unit, plan: Plan, with_room: bool = False) -> Iterator[list[Node] | None]:
    """The sets of nodes to try in turn, tightest first, where None is all of them."""
    shape = unit.shape
    if isinstance(unit, Gang) and (label := shape.same or next(iter(unit.rules.levels), shape.tied_by)):
        by_value = plan.node_set.domains(label)
        if (home := home_of(unit)) is not None:
            yield by_value.get(home, [])
        else:
            shifts = [(plan.node_set.lanes.shift(name), amount) for name, amount in shape.resources.items()]
            rooms = _rooms(shape, label, plan)
            if not with_room:
                rooms = dict.fromkeys(by_value, 0) | rooms
            copies = {
                value: min((amount_in(room, shift) / amount for shift, amount in shifts), default=0)
                for value, room in rooms.items()
                if not with_room or shape.fits(room)
            }
            yield from (by_value[value] for value in sorted(copies, key=lambda value: (copies[value], value)))
    if not shape.same:
        yield None


def home_of(gang: Gang) -> str | None:
    """The label value of the nodes that its placed members are on."""
    label = gang.rules.same or next(iter(gang.rules.levels), None)
    placed = next((member.node for member in gang.members if member.node and member.state is not NOMINATED), None)
    return placed.labels.get(label) if placed and label else None


def _rooms(shape: Shape, label: str, plan: Plan) -> dict[str, Vector]:
    """By label value, all that is free on the nodes where any member fits."""
    altered, rooms = plan.altered(), dict[str, Vector]()
    for node in set(altered).union(*[plan.node_set.with_room(member) for member in shape.members]):
        free = plan.free(node) if node in altered else node.free
        if node in altered and not (node.registered and any(member.fits(free) for member in shape.members)):
            continue
        if (value := node.labels.get(label)) is not None:
            overdrawn = len(shape.members) > 1 and shape.overdrawn(free)
            rooms[value] = rooms.get(value, 0) + (at_least_zero(free) if overdrawn else free)
    return rooms


def is_possible(node_set: NodeSet, shape: Shape) -> bool:
    """Whether the shape would fit on the schedulable nodes if none of our tasks ran."""
    if shape not in node_set.possible:
        members = largest_first(node_set, shape)
        places = node_set.domains(shape.same).values() if shape.same else [node_set.candidates(shape)]
        node_set.possible.put(shape, any(pack(members, nodes, allocatable) for nodes in places))
    return node_set.possible[shape]
