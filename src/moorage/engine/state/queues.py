"""The live tree of queues, and the accounts that a job in it is charged to."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING

from moorage.config.dynamic import after_reload, dynamic_queue
from moorage.config.policy import Allowance, QueuePolicy
from moorage.engine.pending.job_orders import JOB_ORDERS, Fifo
from moorage.engine.state.jobs import Job, Task, Tier
from moorage.engine.state.quota import Account
from moorage.engine.vectors import ALL, LANE, WIDTH, Demand, Lanes, Types, Vector, larger_of
from moorage.model.resources import NOTHING, UNLIMITED, Limit, Resources

if TYPE_CHECKING:
    from moorage.engine.pending.heaps import Waitlist

WILDCARD = "*"
MAX_IDLE_TIERS = 64


class Queue(Account):
    __slots__ = (
        "_first_whole",
        "_forbidden",
        "_tidy_at",
        "_wholes",
        "allowances",
        "always_asked",
        "children",
        "claimants",
        "draining",
        "guarantee",
        "guarantee_trip",
        "guaranteed",
        "lineage",
        "managed",
        "name",
        "order",
        "parent",
        "policy",
        "remembers",
        "residents",
        "tiers",
    )

    def __init__(self, policy: QueuePolicy, parent: Queue | None) -> None:
        super().__init__(policy.path)
        self.policy = policy
        self.name = policy.path.rpartition(".")[2]
        self.parent = parent
        self.lineage: tuple[Queue, ...] = (self, *(parent.lineage if parent else ()))
        """Itself, then its ancestors up to the root."""
        self.children: dict[str, Queue] = {}
        self.managed = True
        self.draining = False
        self.guarantee: Vector = 0
        self.guaranteed: Types = 0
        self.guarantee_trip: Vector = 0
        self.order = Fifo(self)
        self.remembers = False
        """That of its order, where every booking can read it quickly."""
        self.residents: dict[str, Job] = {}
        self.allowances: dict[tuple[str | None, str | None], Account] = {}
        """By user and group, of which one is None."""
        self.tiers: dict[tuple[int, int], Tier] = {}
        self._tidy_at = MAX_IDLE_TIERS
        self.always_asked: Types = ALL
        """Every task in or below it asks for these."""
        self.claimants: Waitlist = {}
        """Lines that may preempt once this queue's guarantee has room for them."""
        self._first_whole = inf
        self._wholes: list[float] = []
        """A whole share, in the lanes after the first."""
        self._forbidden: Vector = 0

    def walk(self) -> Iterator[Queue]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def tasks(self) -> Iterator[Task]:
        return (task for job in self.residents.values() if job.used for task in job.tasks.values())

    def effective_max(self) -> Limit:
        """The least maximum along the path, for each type that any level names."""
        return self.max & (self.parent.effective_max() if self.parent else UNLIMITED)

    def weigh(self, lanes: Lanes, capacity: Resources) -> None:
        """Fix what a whole share is: for each type the guarantee, else the nearest maximum, else the cluster."""
        whole = dict(capacity.items())
        for queue in reversed(self.lineage):
            whole.update(queue.max.items())
        whole.update(self.policy.guaranteed.items())
        by_shift = {lanes.shift(name): amount for name, amount in whole.items()}
        shifts = range(0, max(by_shift, default=0) + 1, WIDTH)
        self._first_whole, *self._wholes = [float(by_shift.get(shift) or inf) for shift in shifts]
        self._forbidden = sum([LANE << shift for shift, amount in by_shift.items() if not amount])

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

    def tier(self, protection: int, priority: int, demand: Demand) -> Tier:
        tier = self.tiers.get((protection, priority))
        if tier is None:
            if len(self.tiers) >= self._tidy_at:
                self._drop_idle_tiers()
            tier = self.tiers[protection, priority] = Tier(self, protection, priority)
        if (tier.largest + demand.probe) & demand.types != demand.types:
            tier.largest = larger_of(tier.largest, demand.need)
        if self.always_asked & demand.types != self.always_asked:
            for queue in self.lineage:
                queue.always_asked &= demand.types
        return tier

    def _drop_idle_tiers(self) -> None:
        """Where each job has a priority of its own, such as its deadline, they would pile up."""
        in_use = [task.tier for job in self.residents.values() for task in job.tasks.values()]
        self.tiers = {tier.level: tier for tier in dict.fromkeys(in_use)}
        self._tidy_at = 2 * len(self.tiers) + MAX_IDLE_TIERS + len(in_use) // MAX_IDLE_TIERS


class QueueTree:
    def __init__(self, lanes: Lanes, policy: QueuePolicy) -> None:
        self._lanes = lanes
        self.capacity = NOTHING
        """The cluster's size, and so the root's maximum. It weighs shares but is no quota."""
        self.root = Queue(policy, None)
        self.by_path = {self.root.path: self.root}
        self.load(policy)

    def stranded_by(self, policy: QueuePolicy) -> Iterator[Queue]:
        """The leaves with tasks that this configuration would turn into parents."""
        queue = self.by_path.get(policy.path)
        if queue:
            if not policy.is_leaf and any(job.tasks for job in queue.residents.values()):
                yield queue
            for child in policy.children:
                yield from self.stranded_by(child)

    def load(self, policy: QueuePolicy) -> None:
        """Make the tree what a fresh load would give, and keep the other queues while they have jobs."""
        self._load(self.root, policy)
        for queue in list(self.by_path.values()):
            queue.allowances.clear()
            queue.parked.clear()
            queue.claimants.clear()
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
        queue.guarantee, queue.guaranteed, queue.guarantee_trip = self._lanes.bound(policy.guaranteed)
        # Lanes are made now, so that admitting a job later cannot run into the limit on them.
        for later in (*policy.user_limits.values(), *policy.group_limits.values()):
            self._lanes.bound(later.max)
        if policy.template:
            self._lanes.types(policy.template.max & policy.template.guaranteed)
        queue.policy = policy
        queue.weigh(self._lanes, self.capacity)
        order = JOB_ORDERS[policy.properties.job_order]
        if type(queue.order) is not order:
            queue.order, queue.remembers = order(queue), order.remembers

    def set_capacity(self, capacity: Resources, now: float) -> None:
        self.capacity = capacity
        for queue in self.by_path.values():
            queue.order.settle(now)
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
        return queue

    def prune(self, leaf: Queue) -> list[Queue]:
        """Delete and return the dynamic and draining queues that have nothing left in them, from `leaf` upwards."""
        deleted = []
        for queue in leaf.lineage:
            if queue.residents or queue.children or (queue.managed and not queue.draining):
                break
            if queue.parent and self.by_path.pop(queue.path, None):
                deleted.append(queue.parent.children.pop(queue.name))
        return deleted

    def open_accounts(self, job: Job) -> None:
        """Set the job's accounts, and charge its user's and group's with what it has already."""
        job.accounts, group = job.queue.lineage, chosen_group(job)
        for queue in job.queue.lineage:
            if (users := queue.policy.user_limits) and (allowance := users.get(job.user) or users.get(WILDCARD)):
                self._open_account(job, queue, job.user, None, allowance)
            if group and group in (groups := queue.policy.group_limits):
                self._open_account(job, queue, None, group, groups[group])
        note_quotas(job)

    def _open_account(self, job: Job, queue: Queue, user: str | None, group: str | None, allowance: Allowance) -> None:
        account = queue.allowances.get((user, group))
        if account is None:
            account = queue.allowances[user, group] = Account(queue.path, user, group)
            account.set_limits(self._lanes, allowance.max, allowance.max_jobs)
        account.holders += 1
        account.used += job.used
        account.jobs += job.has_slot
        job.accounts += (account,)

    def close_accounts(self, job: Job) -> None:
        """Forget the user's and group's accounts that only this finished job kept open."""
        for account in job.accounts[len(job.queue.lineage) :]:
            account.holders -= 1
            if not account.holders:
                del self.by_path[account.path].allowances[account.user, account.group]


def note_quotas(job: Job) -> None:
    quotas, is_capped = [], False
    for account in job.accounts:
        if account.max_jobs:
            is_capped = True
        elif not account.limited:
            continue
        quotas.append(account)
    job.quotas, job.is_capped = tuple(quotas), is_capped


def chosen_group(job: Job) -> str | None:
    """The one group that a job is charged to: from its leaf upwards, the first with a limit that it is in."""
    for queue in job.queue.lineage:
        for group in queue.policy.group_limits:
            if group == WILDCARD or group in job.groups:
                return group
    return None
