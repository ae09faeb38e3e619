"""What each user and group holds against its limits, as a tree of the queues that its jobs are in."""

from collections.abc import Iterator

from msgspec import Struct

from moorage.config.names import ANYONE
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Job
from moorage.engine.state.queues import Queue, chosen_group
from moorage.engine.vectors import Vector
from moorage.engine.views.partitions import PartitionReader
from moorage.model.resources import UNLIMITED, Limit, Resources


class QueueUse(Struct, frozen=True):
    path: str
    used: Resources
    running_jobs: list[str]
    max: Limit
    max_jobs: int
    children: list["QueueUse"]


class _Level(Struct):
    used: Vector = 0
    running: list[str] = []
    children: dict[Queue, None] = {}


class OwnerUse:
    """The use of one user or one group."""

    def __init__(self, partition: Partition, name: str, is_group: bool) -> None:
        self.name, self.is_group = name, is_group
        self.groups: dict[str, str] = {}
        """For a user: by running job, the group that it is charged to."""
        self._partition = partition
        self._levels: dict[Queue, _Level] = {partition.tree.root: _Level()}

    def tree(self) -> QueueUse:
        return self._subtree(self._partition.tree.root)

    def add(self, job: Job) -> None:
        for queue in reversed(job.queue.path_to_root):
            level = self._levels.get(queue) or self._levels.setdefault(queue, _Level())
            level.used += job.used
            if job.counts_as_running:
                level.running.append(job.id)
            if queue.parent:
                self._levels[queue.parent].children[queue] = None
        if job.counts_as_running and not self.is_group and (group := chosen_group(job)):
            self.groups[job.id] = group

    def _subtree(self, queue: Queue) -> QueueUse:
        level, policy = self._levels[queue], queue.policy
        if self.is_group:
            limit = policy.group_limits.get(self.name)
        else:
            limit = policy.user_limits.get(self.name) or policy.user_limits.get(ANYONE)
        bounds = (limit.max, limit.max_jobs) if limit else (UNLIMITED, 0)
        used = self._partition.lanes.unpack(level.used)
        return QueueUse(queue.path, used, level.running, *bounds, list(map(self._subtree, level.children)))


def count_use(reader: PartitionReader, found: dict[str, OwnerUse], of_groups: bool, only: str | None) -> Iterator[None]:
    """Fill `found` in small steps."""
    for job in list(reader.record.jobs.values()):
        name = chosen_group(job) if of_groups else job.user
        if name and only in (None, name):
            if name not in found:
                found[name] = OwnerUse(reader.record, name, of_groups)
            found[name].add(job)
        yield
