"""Reading queues."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter

from msgspec import Struct

from moorage.config.policy import QueuePolicy
from moorage.engine.engine import Engine
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Task
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Vector
from moorage.engine.views.jobs import JobReader
from moorage.engine.views.tasks import STARTED
from moorage.model.reasons import JobState
from moorage.model.resources import NOTHING, Limit, Resources
from moorage.model.text.wording import natural_key
from moorage.model.views import ParentLimit, QueueView


class QueueReader(Struct, frozen=True, gc=False):
    """Two are equal if they read the same queue. One that was removed and made again is another queue."""

    partition: Partition
    record: Queue

    @property
    def path(self) -> str:
        return self.record.path

    @property
    def policy(self) -> QueuePolicy:
        return self.record.policy

    @property
    def managed(self) -> bool:
        """Whether the queue is in the configuration, and was not made by a placement rule."""
        return self.record.managed

    @property
    def exists(self) -> bool:
        return self.partition.tree.by_path.get(self.path) is self.record

    @property
    def priority(self) -> int | None:
        """The highest priority among its waiting tasks, with the offsets and fences applied."""
        if self.record.parent is None:
            return max((each for child in self.children() if (each := child.priority) is not None), default=None)
        queue_heap = self.partition.pending.heaps.get(self.record)
        return queue_heap.priority if queue_heap else None

    def children(self) -> list["QueueReader"]:
        return [QueueReader(self.partition, child) for child in self.record.children.values()]

    def path_to_root(self) -> list["QueueReader"]:
        return [QueueReader(self.partition, queue) for queue in self.record.path_to_root]

    def walk(self) -> Iterator["QueueReader"]:
        """This queue and those below it, each after its parent."""
        return (QueueReader(self.partition, queue) for queue in self.record.walk())

    def walk_by_name(self) -> Iterator["QueueReader"]:
        """Like `walk`, with each queue's children in the order of their names."""
        yield self
        for child in sorted(self.children(), key=lambda child: natural_key(child.path)):
            yield from child.walk_by_name()

    def jobs(self) -> list[JobReader]:
        return [JobReader(self.partition, job) for job in self.record.jobs.values()]

    def job_states(self) -> Counter[JobState]:
        return Counter(map(attrgetter("state"), self.record.jobs.values()))


class QueueTotals:
    """The sums over a partition's waiting, nominated and terminating tasks, made once for any number of views.

    A nominated task counts as waiting and not as using anything, since its victims still hold what it will get.
    """

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._nominated = [task for tasks in partition.nominations.values() for task in tasks]
        self._nominated_need = _need_by_queue(self._nominated)
        self._terminating_need = _need_by_queue(list(partition.terminating))

    def used(self, queue: Queue) -> Vector:
        return queue.used - self._nominated_need.get(queue, 0)

    def terminating(self, queue: Queue) -> Resources:
        return self._partition.lanes.unpack(self._terminating_need.get(queue, 0))

    def headroom(self, queue: Queue) -> dict[str, int]:
        """By resource type, the least that is left under its own maximum, those above it and the capacity."""
        partition, left = self._partition, dict[str, int]()
        for level in queue.path_to_root:
            used = partition.lanes.unpack(self.used(level))
            for name, bound in (level.max if level.parent else partition.capacity).items():
                left[name] = min(bound - used.get(name, 0), left.get(name, bound))
        return left

    def view(self, queue: Queue) -> QueueView:
        partition, (need, tasks) = self._partition, self._waiting
        return QueueView(
            path=queue.path,
            partition=partition.policy.name,
            leaf=queue.policy.is_leaf,
            dynamic=not queue.managed,
            draining=queue.draining,
            guaranteed=queue.policy.guaranteed,
            max=queue.max if queue.parent else Limit(partition.capacity),
            used=partition.lanes.unpack(self.used(queue)),
            pending=partition.lanes.unpack(need[queue]),
            max_jobs=queue.max_jobs,
            running_jobs=max(0, queue.running_jobs - self._stopped_jobs[queue]),
            waiting_tasks=tasks[queue],
            admitted_jobs=queue.running_jobs,
            limited_by=self._parent_limits(queue),
        )

    def _parent_limits(self, queue: Queue) -> dict[str, ParentLimit]:
        tightest: dict[str, ParentLimit] = {}
        for level in queue.path_to_root[:-1]:
            used = self._partition.lanes.unpack(self.used(level)) if level.max else NOTHING
            for name, bound in level.max.items():
                left = max(0, bound - used.get(name, 0))
                if name not in tightest or left < tightest[name].left:
                    tightest[name] = ParentLimit(level.path, left)
        return {name: limit for name, limit in tightest.items() if limit.queue != queue.path}

    @cached_property
    def _waiting(self) -> tuple[Counter[Queue], Counter[Queue]]:
        """By queue, what waiting tasks ask for, and their number. Gated tasks are counted, but ask for nothing yet."""
        needs = Counter(self._nominated_need)
        counts = Counter(queue for task in self._nominated for queue in task.job.queue.path_to_root)
        for leaf, queue_heap in self._partition.pending.heaps.items():
            if classes := queue_heap.classes.values():
                need = sum([each.unit_count * each.shape.need for each in classes])
                tasks = sum([each.unit_count * each.shape.count for each in classes])
                for queue in leaf.path_to_root:
                    needs[queue] += need
                    counts[queue] += tasks
        for job, gate in self._partition.gates.items():
            counts.update(dict.fromkeys(job.queue.path_to_root, len(gate.tasks)))
        return needs, counts

    @cached_property
    def _stopped_jobs(self) -> Counter[Queue]:
        """The jobs that count against `maxapplications` although none of their tasks runs, as after an eviction."""
        stopped = {job for job in self._partition.once_idle if not job.used}
        stopped |= {task.job for task in self._nominated}
        return Counter(
            queue
            for job in stopped
            if not any(task.state in STARTED for task in job.tasks.values())
            for queue in job.queue.path_to_root
        )


def queue_views(engine: Engine) -> Iterator[QueueView]:
    """Every queue, each after its parent."""
    for partition in engine.partitions.values():
        totals = QueueTotals(partition)
        yield from (totals.view(queue.record) for queue in QueueReader(partition, partition.tree.root).walk_by_name())


def _need_by_queue(tasks: list[Task]) -> dict[Queue, Vector]:
    needs: dict[Queue, Vector] = {}
    for task in tasks:
        for queue in task.job.queue.path_to_root:
            needs[queue] = needs.get(queue, 0) + task.shape.need
    return needs
