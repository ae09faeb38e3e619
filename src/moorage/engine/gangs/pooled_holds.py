"""Holds with the role `*`, of which only the total is known. Any late task of an open gang draws its size from them."""

from collections import Counter

from msgspec.structs import replace

from moorage.engine.partition.new_tasks import new_tasks
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import end
from moorage.engine.state.jobs import Task
from moorage.model.events import ANY_ROLE
from moorage.model.resources import Resources


def draw_from_pool(partition: Partition, task: Task) -> Task | None:
    """Release the task's size from the pool. Returns the last of the released holds, for the task to replace.

    None if too little is left to cover any one of the task's resource types.
    """
    pool = _in_drawing_order(list(task.job.placeholders.get(ANY_ROLE, ())))
    size = owed = task.shape.resources
    drawn: list[tuple[Task, Resources]] = []
    for hold in pool:
        held = hold.spec.resources
        if any(name in owed for name in held):
            drawn.append((hold, _excess(held, owed)))
            owed = _excess(owed, held)
    if len(owed) == len(size):
        return None
    for hold, rest in drawn:
        if rest:
            (smaller,) = new_tasks(partition, task.job, replace(hold.spec, resources=rest, count=1))
            assert hold.gang
            smaller.gang, hold.gang.members[smaller] = hold.gang, None
    for hold, _ in drawn[:-1]:
        end(partition, hold)
    return drawn[-1][0]


def _in_drawing_order(pool: list[Task]) -> list[Task]:
    """The remainders of earlier draws, then node by node, so that the released capacity is in one piece."""
    counts = Counter(hold.node for hold in pool)
    return sorted(pool, key=lambda hold: (-counts[hold.node], hold.node.id) if hold.node else (-len(pool) - 1, ""))


def _excess(first: Resources, second: Resources) -> Resources:
    return Resources({name: max(amount - second.get(name, 0), 0) for name, amount in first.items()})
