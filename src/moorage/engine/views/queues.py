"""Views of partitions and queues."""

from collections import Counter
from collections.abc import Iterator

from moorage.engine.engine import Engine
from moorage.engine.partition.partition import Partition
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Vector
from moorage.model.resources import Limit
from moorage.model.views import PartitionView, QueueView


class Waiting:
    """What is in the pending queue in each queue of a partition, counted once for any number of views."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._totals: dict[Queue, tuple[Vector, int]] = {}
        for leaf, branch in partition.pending.branches.items():
            if branch.lines:
                need = sum([line.units * line.shape.need for line in branch.lines.values()])
                tasks = sum([line.units * (sum(line.shape.members.values()) or 1) for line in branch.lines.values()])
                for queue in leaf.path_to_root:
                    other_need, other_tasks = self._totals.get(queue, (0, 0))
                    self._totals[queue] = other_need + need, other_tasks + tasks

    def view(self, queue: Queue) -> QueueView:
        partition = self._partition
        need, tasks = self._totals.get(queue, (0, 0))
        return QueueView(
            path=queue.path,
            partition=partition.policy.name,
            leaf=queue.policy.is_leaf,
            dynamic=not queue.managed,
            draining=queue.draining,
            guaranteed=queue.policy.guaranteed,
            max=queue.max if queue.parent else Limit(partition.capacity),
            used=partition.lanes.unpack(queue.used),
            pending=partition.lanes.unpack(need),
            max_jobs=queue.max_jobs,
            running_jobs=queue.running_jobs,
            waiting_tasks=tasks,
        )


def queue_views(engine: Engine) -> Iterator[QueueView]:
    """Every queue, each after its parent."""
    for partition in engine.partitions.values():
        yield from map(Waiting(partition).view, partition.tree.root.walk())


def partition_view(partition: Partition) -> PartitionView:
    root = Waiting(partition).view(partition.tree.root)
    return PartitionView(
        name=root.partition,
        capacity=partition.capacity,
        used=root.used,
        pending=root.pending,
        nodes=len(partition.node_set.by_name()),
        running_jobs=root.running_jobs,
        running_tasks=allocated_tasks(partition),
        waiting_tasks=root.waiting_tasks,
    )


def allocated_tasks(partition: Partition) -> int:
    return sum([len(node.tasks) for node in partition.node_set.nodes.values()])


def leaving_by_queue(partition: Partition) -> Counter[Queue]:
    """The vector of what victims still hold."""
    leaving = Counter[Queue]()
    for task in partition.terminating:
        for queue in task.job.queue.path_to_root:
            leaving[queue] += task.shape.need
    return leaving
