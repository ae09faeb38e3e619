"""What each user and group holds, as a tree of the queues that their jobs are in."""

from collections.abc import Iterator

from msgspec import Struct

from moorage.config.names import ANYONE
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Job
from moorage.engine.state.queues import Queue, chosen_group
from moorage.engine.vectors import Vector
from moorage.server.yunikorn.formats import Fields, present, units


class _Level(Struct):
    used: Vector = 0
    running: list[str] = []
    children: dict[Queue, None] = {}


class Usage:
    """The usage of one user or one group."""

    def __init__(self, partition: Partition, name: str, is_group: bool) -> None:
        self._partition, self._name, self._is_group = partition, name, is_group
        self._levels: dict[Queue, _Level] = {partition.tree.root: _Level()}
        self._groups: dict[str, str] = {}

    def add(self, job: Job) -> None:
        for queue in reversed(job.queue.path_to_root):
            level = self._levels.get(queue) or self._levels.setdefault(queue, _Level())
            level.used += job.used
            if job.counts_as_running:
                level.running.append(job.id)
            if queue.parent:
                self._levels[queue.parent].children[queue] = None
        if job.counts_as_running and not self._is_group and (group := chosen_group(job)):
            self._groups[job.id] = group

    def fields(self) -> Fields:
        root = self._partition.tree.root
        if self._is_group:
            return present(groupName=self._name, applications=self._levels[root].running, queues=self._tree(root))
        return present(userName=self._name, groups=self._groups, queues=self._tree(root))

    def _tree(self, queue: Queue) -> Fields:
        level, policy = self._levels[queue], queue.policy
        if self._is_group:
            allowance = policy.group_limits.get(self._name)
        else:
            allowance = policy.user_limits.get(self._name) or policy.user_limits.get(ANYONE)
        return present(
            queuePath=queue.path,
            resourceUsage=units(self._partition.lanes.unpack(level.used)),
            runningApplications=level.running,
            maxResources=allowance and units(allowance.max),
            maxApplications=allowance and allowance.max_jobs,
            children=[self._tree(child) for child in level.children],
        )


def count_usage(partition: Partition, found: dict[str, Usage], of_groups: bool, only: str | None) -> Iterator[None]:
    """Fill `found` in small steps."""
    for job in list(partition.jobs.values()):
        name = chosen_group(job) if of_groups else job.user
        if name and only in (None, name):
            if name not in found:
                found[name] = Usage(partition, name, of_groups)
            found[name].add(job)
        yield
