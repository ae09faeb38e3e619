"""Reading a partition: the way to all other readers."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from itertools import islice, repeat
from operator import attrgetter

from moorage.engine.engine import Engine
from moorage.engine.explain.causes import job_limit_cause, quota_cause
from moorage.engine.partition.partition import Partition
from moorage.engine.state.plan import Plan
from moorage.engine.vectors import Lanes
from moorage.engine.views.job_batches import JobBatch, newest_first
from moorage.engine.views.jobs import JobReader
from moorage.engine.views.nodes import NodeReader, used_vector
from moorage.engine.views.queues import QueueReader, QueueTotals
from moorage.engine.views.tasks import TaskReader
from moorage.model.reasons import Cause, JobState
from moorage.model.resources import Resources
from moorage.model.views import NodeView, PartitionView, QueueView

_unpack = lru_cache(maxsize=1024)(Lanes.unpack)
"""Successive samples of the queues mostly hold the same amounts, and share them."""


class PartitionReader:
    """A reader caches its sums, so make a new one for each request."""

    def __init__(self, partition: Partition) -> None:
        self.record = partition
        self.name = partition.policy.name
        self.policy = partition.policy
        self.root = QueueReader(partition, partition.tree.root)
        self._limit_causes: dict[object, Cause | None] = {}

    @property
    def capacity(self) -> Resources:
        return self.record.capacity

    def view(self) -> PartitionView:
        root = self.queue_view(self.root)
        return PartitionView(
            name=self.name,
            capacity=self.capacity,
            used=root.used,
            pending=root.pending,
            nodes=self.node_count,
            running_jobs=root.running_jobs,
            running_tasks=self.allocated_tasks,
            waiting_tasks=root.waiting_tasks,
        )

    def queue(self, path: str) -> QueueReader | None:
        queue = self.record.tree.by_path.get(path)
        return None if queue is None else QueueReader(self.record, queue)

    def queue_view(self, queue: QueueReader) -> QueueView:
        return self._totals.view(queue.record)

    def headroom(self, queue: QueueReader) -> dict[str, int]:
        return self._totals.headroom(queue.record)

    def terminating(self, queue: QueueReader) -> Resources:
        """What the queue's victims still hold."""
        return self._totals.terminating(queue.record)

    def used_by_queue(self, most: int) -> dict[str, Resources]:
        """The root and the queues that use anything. Of more than `most`, the deepest are left out."""
        queues = [self.record.tree.root]
        for queue in queues:
            queues += islice(filter(self._totals.used, queue.children.values()), most - len(queues))
        return {queue.path: _unpack(self.record.lanes, self._totals.used(queue)) for queue in queues}

    def live_jobs(self) -> list[JobReader]:
        """In the order of submission."""
        return list(map(JobReader, repeat(self.record), self.record.jobs.values()))

    def past_jobs(self) -> list[JobReader]:
        """The latest to have ended, in the order of their ends."""
        return list(map(JobReader, repeat(self.record), self.record.past.values()))

    def job_batches(self, past: bool = False) -> list[JobBatch]:
        return newest_first(self.record, past)

    def live_job(self, job_id: str) -> JobReader | None:
        job = self.record.jobs.get(job_id)
        return None if job is None else JobReader(self.record, job)

    def job_states(self, past: bool = False) -> Counter[JobState]:
        """How many of the live jobs, or of the past ones, are in each state."""
        return Counter(map(attrgetter("state"), (self.record.past if past else self.record.jobs).values()))

    @property
    def allocated_tasks(self) -> int:
        allocated = sum([len(node.tasks) for node in self.record.node_set.nodes.values()])
        return allocated - sum(map(len, self.record.nominations.values()))

    def limit_cause(self, task: TaskReader) -> Cause | None:
        """The quota or job limit that stops a waiting task. Unlike an explanation, this is quick to find."""
        unit = task.record.gang or task.record
        if unit.job_entries is None:
            return None
        if (pending_class := unit.job_entries.pending_class) not in self._limit_causes:
            cause = quota_cause(self.record, unit, Plan(self.record.node_set)) or job_limit_cause(unit, Counter())
            self._limit_causes[pending_class] = cause
        return self._limit_causes[pending_class]

    def nodes(self) -> list[NodeReader]:
        """The registered ones, by name."""
        return list(map(NodeReader, repeat(self.record), self.record.node_set.by_name()))

    def node(self, node_id: str) -> NodeReader | None:
        node = self.record.node_set.nodes.get(node_id)
        return None if node is None else NodeReader(self.record, node)

    def node_view(self, node: NodeReader) -> NodeView:
        return node.view(self.reservations.get(node.id))

    @property
    def node_count(self) -> int:
        return len(self.record.node_set.by_name())

    @property
    def foreign_ids(self) -> Collection[str]:
        return self.record.node_set.foreign.keys()

    def node_loads(self) -> Iterator[tuple[Resources, Resources, Resources, int]]:
        """Each combination of capacity, use by our tasks and free capacity, and how many nodes have it."""
        partition, unpack = self.record, self.record.lanes.unpack
        loads = Counter((node.size, used_vector(partition, node), node.free) for node in partition.node_set.by_name())
        return ((size.capacity, unpack(used), unpack(free), count) for (size, used, free), count in loads.items())

    @cached_property
    def reservations(self) -> dict[str, str]:
        """By node, the job that it was reserved for when the scheduler last had to know."""
        return {node.id: each.job_id for each in self.record.reservations.values() for node in each.shares}

    @cached_property
    def _totals(self) -> QueueTotals:
        return QueueTotals(self.record)


def read_partitions(engine: Engine) -> list[PartitionReader]:
    return list(map(PartitionReader, engine.partitions.values()))


def admitted_jobs(engine: Engine) -> int:
    """How many jobs have started and still have tasks."""
    return sum([partition.tree.root.running_jobs for partition in engine.partitions.values()])
