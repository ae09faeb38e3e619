"""The state of one partition, and the two operations through which all booking goes."""

from __future__ import annotations

from collections import OrderedDict
from math import inf

from moorage.config.policy import PartitionPolicy
from moorage.devices.usage import Grant
from moorage.engine.pending.pending_queue import Backlog, units_in_line
from moorage.engine.placement.node_order import node_choice
from moorage.engine.state.jobs import Gang, Job, PastJob, Task, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.node_set import Fleet
from moorage.engine.state.queues import Queue, QueueTree
from moorage.engine.state.shapes import Shapes
from moorage.engine.state.timers import Timers
from moorage.engine.vectors import Lanes
from moorage.model.decisions import Decision
from moorage.model.resources import Resources


class Partition:
    def __init__(self, policy: PartitionPolicy, now: float, decisions: list[Decision]) -> None:
        self.policy = policy
        self.now = now
        self.decisions = decisions
        self.lanes = Lanes()
        self.shapes = Shapes(self.lanes)
        self.fleet = Fleet(self.lanes, policy)
        self.choice = node_choice(self.fleet, policy.node_order)
        self.tree = QueueTree(self.lanes, policy.root)
        self.backlog = Backlog(self.tree.root, policy.preemption, now)
        self.timers = Timers()
        self.patience = Timers()
        """These fire only when all that can start at their instant has started."""

        self.jobs: dict[str, Job] = {}
        """In the order of submission."""
        self.completing: OrderedDict[Job, float] = OrderedDict()
        """Jobs with no task left, and since when."""
        self.past: OrderedDict[str, PastJob] = OrderedDict()
        self.submissions = 0
        self.bookings = 0
        self.timed = 0
        """How many booked tasks have a deadline."""

        self.leaving: dict[Task, None] = {}
        self.promises: dict[Unit, list[Task]] = {}
        self.repairs: dict[Gang, None] = {}
        """Running gangs with members that wait. They are not in line: they go before it."""
        self.heirs: dict[Task, None] = {}
        """Tasks that are about to take over a hold."""
        self.undecided: dict[Task, None] = {}
        """Tasks that have alternative shapes. Those that no longer do are dropped as a round begins."""
        self.over_quota: dict[Queue, float] = {}
        """Queues above their own maximum, and since when."""

        # What has happened since the scheduler last looked.
        self.stirred = False
        self.relieved: dict[Job, None] = {}
        self.changed_gangs: dict[Gang, None] = {}
        self.maybe_over_quota: dict[Queue, None] = {}

    @property
    def capacity(self) -> Resources:
        return self.lanes.unpack(self.fleet.capacity)

    def book(self, task: Task, node: Node, grant: Grant | None) -> None:
        """Charge a task to its node and accounts. This checks nothing; see `Scheduler` and `facts` for who may."""
        job, need = task.job, task.shape.need
        task.node = node
        node.tasks[task] = self.bookings = self.bookings + 1
        node.free = free = node.free - need
        node.rank = node.size.ranks.get(free) or node.size.rank(free)
        if grant is not None:
            task.grant = grant
            node.busy += grant.load
        if node.memo:
            node.memo.clear()
        if self.fleet.fullest_first:
            self.fleet.log(node)
        task.tier.booked += 1
        job.used += need
        for account in job.accounts:
            account.used += need
        if task.spec.constraints is not None:
            self.fleet.neighbours.add(task.spec.constraints, node)
            self.fleet.neighbours_changed = True
        if job.queue.remembers:
            job.queue.order.charge(job, need, self.now)
        if not job.has_slot:
            self.set_slot(job, True)

    def release(self, task: Task) -> Node:
        """The inverse of `book`."""
        job, need, node = task.job, task.shape.need, task.node
        assert node
        del node.tasks[task]
        task.tier.booked -= 1
        job.used -= need
        for account in job.accounts:
            account.used -= need
        if task.spec.constraints is not None:
            self.fleet.neighbours.remove(task.spec.constraints, node)
            self.fleet.neighbours_changed = True
        if job.queue.remembers:
            job.queue.order.charge(job, -need, self.now)
        self.fleet.give_back(node, need, task.grant, self.now)
        if task.deadline != inf:
            self.set_deadline(task, inf)
        task.node = None
        if task.grant is not None:
            task.grant = None
        if self.leaving:
            self.leaving.pop(task, None)
        self.relieved[job] = None
        return node

    def set_deadline(self, task: Task, deadline: float) -> None:
        node, change = task.node, (deadline != inf) - (task.deadline != inf)
        assert node
        task.deadline = deadline
        self.timed += change
        node.timed += change
        if node.memo:
            node.memo.clear()

    def set_slot(self, job: Job, has_slot: bool) -> None:
        """Count the job against `maxapplications`, or stop doing so."""
        job.has_slot = has_slot
        change = 1 if has_slot else -1
        for account in job.accounts:
            account.jobs += change
        if job.is_capped:
            self.backlog.refile(units_in_line(job))
            self.relieved[job] = None
