"""Tasks that keep a preemptor out by a rule and that it may not evict. Knowing of them spares a search."""

from collections.abc import Iterator

from moorage.engine.constraints.conflicts import always_conflict
from moorage.engine.preemption.eligibility import Rights
from moorage.engine.state.jobs import TERMINATING, Task
from moorage.engine.state.node import Node
from moorage.engine.state.shapes import Shape
from moorage.model.constraints import UNCONSTRAINED, Constraints, Volume


def most_copies_on(rights: Rights, shape: Shape, node: Node, by_capacity: int) -> int:
    """How many tasks of the shape the node could have at most, once every exposed victim had left."""
    own = shape.constraints or UNCONSTRAINED
    if any(always_conflict(own, rules, node) and _stays(rights, task, node) for task, rules in _constrained(node)):
        return 0
    return 1 if by_capacity > 1 and always_conflict(own, own, node) else by_capacity


def withheld_volume(rights: Rights) -> Volume | None:
    """A volume that the unit must have alone in the cluster, and that a task which stays is using."""
    return next((volume for volume, task, node in _volume_users(rights) if _stays(rights, task, node)), None)


def node_of_volume(rights: Rights) -> Node | None:
    """The only node that a lone task can take, since it must evict the task there that has its exclusive volume."""
    for _, task, node in _volume_users(rights) if isinstance(rights.unit, Task) and not rights.quota_short else ():
        if not (task.gang or task.elastic_gang or task.state is TERMINATING):
            return node
    return None


def has_wide_rules(rights: Rights) -> bool:
    """Whether a task on one node can keep the unit off another, or be needed by it there."""
    node_set = rights.partition.node_set
    return node_set.has_wide_rules(rights.unit.shape) or bool(node_set.sharing_volumes(rights.unit.shape))


def _volume_users(rights: Rights) -> Iterator[tuple[Volume, Task, Node]]:
    node_set = rights.partition.node_set
    for shape in rights.shapes:
        for volume in (shape.constraints or UNCONSTRAINED).volumes:
            for node_id in node_set.inter_task.nodes_using(volume.id) if volume.exclusive == "cluster" else ():
                for task, rules in _constrained(node := node_set.nodes[node_id]):
                    if any(each.id == volume.id for each in rules.volumes):
                        yield volume, task, node


def _constrained(node: Node) -> Iterator[tuple[Task, Constraints]]:
    return ((task, rules) for task in node.tasks if (rules := task.spec.constraints))


def _stays(rights: Rights, task: Task, node: Node) -> bool:
    """An elastic task may go with its gang, which need not be on this node."""
    if task.state is TERMINATING or task.elastic_gang:
        return False
    return not any(task in holding.tasks for holding in rights.prices.holdings(node, rights.exposed))
