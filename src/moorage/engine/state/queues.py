"""The live tree of queues, and the quotas that a job in it is charged to."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from math import inf
from operator import attrgetter

from moorage.config.dynamic import after_reload, dynamic_queue
from moorage.config.policy import Allowance, QueuePolicy
from moorage.engine.state.job_orders import JOB_ORDERS, Fifo, JobOrder
from moorage.engine.state.jobs import Job
from moorage.engine.state.node_cache import BoundedCache
from moorage.engine.state.quota import Quota
from moorage.engine.vectors import LANE, WIDTH, Lanes, Types, Vector
from moorage.model.resources import NOTHING, UNLIMITED, Limit, Resources

_stage = attrgetter("stage")

WILDCARD = "*"


class Queue(Quota):
    __slots__ = (
        "_first_whole",
        "_forbidden",
        "_wholes",
        "children",
        "draining",
        "guarantee",
        "guarantee_bias",
        "guarantee_mask",
        "guaranteed_on_path",
        "has_limits_on_path",
        "jobs",
        "managed",
        "name",
        "order",
        "parent",
        "path_to_root",
        "policy",
        "tracks_usage",
        "user_quotas",
    )

    def __init__(self, policy: QueuePolicy, parent: Queue | None) -> None:
        super().__init__(policy.path)
        self.policy = policy
        self.name = policy.path.rpartition(".")[2]
        self.parent = parent
        self.path_to_root: tuple[Queue, ...] = (self, *(parent.path_to_root if parent else ()))
        """Itself, then its ancestors up to the root."""
        self.children: dict[str, Queue] = {}
        self.managed = True
        self.draining = False
        self.guarantee: Vector = 0
        self.guarantee_mask: Types = 0
        self.guarantee_bias: Vector = 0
        self.guaranteed_on_path: Types = 0
        """The types that its own guarantee names, or that of a queue above it."""
        self.has_limits_on_path = False
        """Whether it or a queue above it has a maximum, or limits on users or groups."""
        self.order: JobOrder = Fifo(self, self.path_to_root[-1])
        self.tracks_usage = False
        """A copy of `order.tracks_usage`, which every allocation reads."""
        self.jobs: dict[str, Job] = {}
        self.user_quotas: dict[tuple[str | None, str | None], Quota] = {}
        """The quotas of users and groups, by user and group, of which one is None."""
        self._first_whole = inf
        self._wholes: list[float] = []
        """The amounts that count as a share of 1, in the lanes after the first."""
        self._forbidden: Vector = 0

    def walk(self) -> Iterator[Queue]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def effective_max(self) -> Limit:
        """The least maximum along the path, for each type that any level names."""
        return self.max & (self.parent.effective_max() if self.parent else UNLIMITED)

    def weigh(self, lanes: Lanes, capacity: Resources) -> None:
        """Set what a share of 1 is: for each type the guarantee, else the nearest maximum, else the cluster."""
        whole = dict(capacity.items())
        for queue in reversed(self.path_to_root):
            whole.update(queue.max.items())
        whole.update(self.policy.guaranteed.items())
        by_shift = {lanes.shift(name): amount for name, amount in whole.items()}
        shifts = range(0, max(by_shift, default=0) + 1, WIDTH)
        self._first_whole, *self._wholes = [float(by_shift.get(shift) or inf) for shift in shifts]
        self._forbidden = sum([LANE << shift for shift, amount in by_shift.items() if not amount])

    def above_guarantee(self, used: Vector) -> Types:
        """The guaranteed types of which `used` is more than the guarantee."""
        return (used + self.guarantee_bias) & self.guarantee_mask

    def share(self, used: Vector) -> float:
        """The largest fraction of a whole share that `used` is in any type."""
        largest = (used & LANE) / self._first_whole
        if self._forbidden and used & self._forbidden and largest < 1:
            largest = 1.0
        for whole in self._wholes:
            used >>= WIDTH
            if used <= LANE:
                fraction = used / whole
                return fraction if fraction > largest else largest
            fraction = (used & LANE) / whole
            if fraction > largest:
                largest = fraction
        return largest


class QueueTree:
    def __init__(self, lanes: Lanes, policy: QueuePolicy) -> None:
        self._lanes = lanes
        self.capacity = NOTHING
        """The cluster's size, and so the root's maximum. It weighs shares but is no quota."""
        self.root = Queue(policy, None)
        self.by_path = {self.root.path: self.root}
        self.placements: BoundedCache[Hashable, str] = BoundedCache()
        """What the placement rules gave for each request, until a queue comes or goes or the configuration changes."""
        self.adjusts_priorities = False
        """Whether any queue since the last load has had a priority offset or fence."""
        self.load(policy)

    def busy_leaves_made_parents(self, policy: QueuePolicy) -> Iterator[Queue]:
        """The leaves with tasks that this configuration would turn into parents."""
        queue = self.by_path.get(policy.path)
        if queue:
            if not policy.is_leaf and any(job.tasks for job in queue.jobs.values()):
                yield queue
            for child in policy.children:
                yield from self.busy_leaves_made_parents(child)

    def load(self, policy: QueuePolicy) -> None:
        """Make the tree what a fresh load would give, and keep the other queues while they have jobs."""
        self.placements.clear()
        self.adjusts_priorities = False
        self._load(self.root, policy)
        for queue in list(self.by_path.values()):
            for (user, group), quota in queue.user_quotas.items():
                allowance = _allowance(queue, user, group)
                quota.set_limits(self._lanes, *((allowance.max, allowance.max_jobs) if allowance else (UNLIMITED, 0)))
            self.prune(queue)

    def _load(self, queue: Queue, policy: QueuePolicy) -> None:
        self.set_policy(queue, policy)
        declared = {child.path: child for child in policy.children} if queue.managed and not queue.draining else {}
        for child in queue.children.values():
            if child.path not in declared:
                child.draining = child.managed
                self._load(child, child.policy if child.managed else after_reload(child.policy, policy))
        for path, child_policy in declared.items():
            child = self.by_path.get(path) or self._add(queue, child_policy)
            child.managed, child.draining = True, False
            self._load(child, child_policy)

    def set_policy(self, queue: Queue, policy: QueuePolicy) -> None:
        queue.set_limits(self._lanes, policy.max, policy.max_jobs)
        queue.guarantee, queue.guarantee_mask, queue.guarantee_bias = self._lanes.bound(policy.guaranteed)
        queue.guaranteed_on_path = queue.guarantee_mask | (queue.parent.guaranteed_on_path if queue.parent else 0)
        # Lanes are made now, so that admitting a job later cannot run into the limit on them.
        for later in (*policy.user_limits.values(), *policy.group_limits.values()):
            self._lanes.bound(later.max)
        if policy.template:
            self._lanes.types(policy.template.max & policy.template.guaranteed)
        has_limits = bool(queue.limited_mask or queue.max_jobs or policy.user_limits or policy.group_limits)
        queue.has_limits_on_path = has_limits or bool(queue.parent and queue.parent.has_limits_on_path)
        queue.policy = policy
        self.adjusts_priorities |= policy.properties.adjusts_priorities
        queue.weigh(self._lanes, self.capacity)
        order = JOB_ORDERS[policy.properties.job_order]
        if type(queue.order) is not order:
            queue.order, queue.tracks_usage = order(queue, self.root), order.tracks_usage

    def set_capacity(self, capacity: Resources, now: float) -> None:
        self.capacity = capacity
        for queue in self.by_path.values():
            queue.order.flush_usage(now)
            queue.weigh(self._lanes, capacity)

    def leaf(self, path: str) -> Queue:
        """The queue at `path`, made as a dynamic one if it is missing."""
        return self.by_path.get(path) or self._make(path, is_leaf=True)

    def _make(self, path: str, is_leaf: bool) -> Queue:
        above, _, name = path.rpartition(".")
        parent = self.by_path.get(above) or self._make(above, is_leaf=False)
        queue = self._add(parent, dynamic_queue(parent.policy, name, is_leaf))
        queue.managed = False
        self.set_policy(queue, queue.policy)
        return queue

    def _add(self, parent: Queue, policy: QueuePolicy) -> Queue:
        queue = self.by_path[policy.path] = Queue(policy, parent)
        parent.children[queue.name] = queue
        self.placements.clear()
        return queue

    def prune(self, leaf: Queue) -> list[Queue]:
        """Delete and return the dynamic and draining queues that have nothing left in them, from `leaf` upwards."""
        deleted = []
        for queue in leaf.path_to_root:
            if queue.jobs or queue.children or (queue.managed and not queue.draining):
                break
            if queue.parent and self.by_path.pop(queue.path, None):
                deleted.append(queue.parent.children.pop(queue.name))
                self.placements.clear()
        return deleted

    def open_quotas(self, job: Job) -> None:
        """Set the job's quotas, and charge its user's and group's with what it has already."""
        job.quotas = job.queue.path_to_root
        if not job.queue.has_limits_on_path:
            job.limiting_quotas, job.is_capped = (), False
            return
        group = chosen_group(job)
        for queue in job.queue.path_to_root:
            if queue.policy.user_limits and (allowance := _allowance(queue, job.user, None)):
                self._open_quota(job, queue, job.user, None, allowance)
            if group and (allowance := _allowance(queue, None, group)):
                self._open_quota(job, queue, None, group, allowance)
        update_limiting_quotas(job)

    def _open_quota(self, job: Job, queue: Queue, user: str | None, group: str | None, allowance: Allowance) -> None:
        quota = queue.user_quotas.get((user, group))
        if quota is None:
            quota = queue.user_quotas[user, group] = Quota(queue.path, user, group)
            quota.set_limits(self._lanes, allowance.max, allowance.max_jobs)
        quota.job_count += 1
        if job.counts_as_running:
            quota.used += job.used
            quota.used_by_services += job.used_by_services
            quota.running_job_ids[job.id] = None
        job.quotas += (quota,)

    def close_quotas(self, job: Job) -> None:
        """Take the job out of its user's and group's quotas, and forget those that only it kept open."""
        for quota in job.quotas[len(job.queue.path_to_root) :]:
            quota.job_count -= 1
            if job.counts_as_running:
                quota.used -= job.used
                quota.used_by_services -= job.used_by_services
                del quota.running_job_ids[job.id]
            if not quota.job_count:
                del self.by_path[quota.path].user_quotas[quota.user, quota.group]


def _allowance(queue: Queue, user: str | None, group: str | None) -> Allowance | None:
    if user is None:
        return queue.policy.group_limits.get(group or "")
    return queue.policy.user_limits.get(user) or queue.policy.user_limits.get(WILDCARD)


def update_limiting_quotas(job: Job) -> None:
    quotas, is_capped = [], False
    for quota in job.quotas:
        if quota.max_jobs:
            is_capped = True
        elif not quota.limited_mask:
            continue
        quotas.append(quota)
    if len(quotas) > 1:
        quotas.sort(key=_stage)
    job.limiting_quotas, job.is_capped = tuple(quotas), is_capped


def chosen_group(job: Job) -> str | None:
    """The one group that a job is charged to: from its leaf upwards, the first with a limit that it is in."""
    for queue in job.queue.path_to_root:
        for group in queue.policy.group_limits:
            if group == WILDCARD or group in job.groups:
                return group
    return None
