"""The state of one partition, and the two operations through which all allocation goes."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from math import inf

from moorage.config.policy import PartitionPolicy
from moorage.devices.usage import Grant
from moorage.engine.pending.eligibility_timer import Eligibility
from moorage.engine.pending.pending_queue import PendingQueue, pending_units
from moorage.engine.placement.node_order import node_choice
from moorage.engine.state.gates import Gate
from moorage.engine.state.jobs import RUNNING, TERMINATING, Gang, Job, PastJob, Task, Unit
from moorage.engine.state.node import Node
from moorage.engine.state.node_set import NodeSet
from moorage.engine.state.plan import Plan
from moorage.engine.state.queues import Queue, QueueTree
from moorage.engine.state.reservation import Reservation
from moorage.engine.state.runs import RunLog, current_run
from moorage.engine.state.shapes import Shapes
from moorage.engine.state.terminations import Terminations
from moorage.engine.state.timers import Timer, Timers
from moorage.engine.vectors import ALL, Lanes, Types, Vector
from moorage.engine.victims.node_prices import NodePrices
from moorage.engine.victims.victim_index import VictimIndex
from moorage.model.decisions import Decision
from moorage.model.events import Drain
from moorage.model.resources import Resources
from moorage.model.runs import EndCause

Deadline = tuple[float, int, int, Task, Node]
"""A task's deadline, its job's serial and its number, which make the order total, then the task and its node."""


class Partition:
    def __init__(self, policy: PartitionPolicy, now: float, decisions: list[Decision], runs: RunLog) -> None:
        self.policy = policy
        self.now = now
        self.decisions = decisions
        self.runs = runs
        self.lanes = Lanes()
        self.shapes = Shapes(self.lanes)
        self.node_set = NodeSet(self.lanes, policy)
        self.present = Plan(self.node_set)
        """A plan with no changes, to be read and copied only."""
        self.choice = node_choice(self.node_set, policy.node_order)
        self.tree = QueueTree(self.lanes, policy.root)
        self.pending = PendingQueue(self.tree.root, policy.preemption, now)
        self.reservations: dict[Unit, Reservation] = {}
        """Each unit's latest reservation. Which of them bind is settled anew in each round."""
        self.longest_waiting: tuple[Unit, float] | None = None
        """The unit that goes ahead of all pending ones today, with the start of its wait."""
        self.to_refile: deque[Job | Unit] = deque()
        """What a reload may have put in the wrong quotas or classes. Nothing is scheduled until it is refiled."""
        self.timers: Timers[Timer | Eligibility] = Timers()
        self.reserve_timers: Timers[Eligibility] = Timers()
        """Timers of units that gain only the right to reserve. That starts nothing unless something is held back."""
        self.patience: Timers[Timer] = Timers()
        """Timers for `patience`. They fire only when all that can start at their instant has started."""

        self.jobs: dict[str, Job] = {}
        """In the order of submission."""
        self.completing: OrderedDict[Job, float] = OrderedDict()
        """Jobs with no task left, and since when."""
        self.once_idle: dict[Job, None] = {}
        """The jobs that count as running and have at some time held nothing, as after an eviction."""
        self.past: OrderedDict[str, PastJob] = OrderedDict()
        self.submissions = 0
        self.allocations = 0
        self.deadline_count = 0
        """How many allocated tasks have a deadline."""
        self._deadlines: list[Deadline] | None = None

        self.terminating: dict[Task, None] = {}
        self.overdue: dict[Task, None] = {}
        """Terminating tasks that are long past their grace period, so that no preemptor counts on them."""
        self.terminations: Terminations | None = None
        self.victims = VictimIndex(self.node_set)
        self.node_prices = NodePrices(self.victims, self.tree.root)
        self.nominations: dict[Unit, list[Task]] = {}
        self.nominations_checked = 0, 0, 0
        """The node set's `change_seq`, `version` and `releases` when they were last checked."""
        self.nonlocal_nominations: dict[Unit, None] = {}
        """The nominated units that may wait for a victim on another node, because of a quota or an inter-task rule."""
        self.degraded_gangs: dict[Gang, None] = {}
        """Running gangs with members that wait. They are not in the pending queue: they go before it."""
        self.replacements: dict[Task, None] = {}
        """Tasks that are about to take over a placeholder."""
        self.with_alternatives: dict[Task, None] = {}
        """Tasks that have alternative shapes. Those that no longer do are dropped as a round begins."""
        self.over_quota: dict[Queue, float] = {}
        """Queues above their own maximum, and since when."""
        self.gates: dict[Job, Gate[Task]] = {}
        """The gates of the jobs that have one."""
        self.dependents: dict[str, dict[Job, None]] = {}
        """By the id of an unfinished job, the jobs that follow it."""
        self.drains: dict[tuple[str, str | None], Drain] = {}
        """By node and device."""
        self.drained_from = inf
        """From when every node is drained."""
        self.lowest_priority = 0
        """No allocated task that can be evicted has a lower one. `PriorityFloor` raises it again."""

        # What has happened since the scheduler last looked.
        self.dirty = False
        self.changed_types: Types = 0
        """The resource types of the tasks that have been allocated, been released or started terminating."""
        self.service_changes = 0
        self.usage_changed: dict[Job, None] = {}
        self.unreserved: dict[Node, None] = {}
        """Nodes in small pools whose holders have started or left."""
        self.changed_gangs: dict[Gang, None] = {}
        self.maybe_over_quota: dict[Queue, None] = {}

    @property
    def capacity(self) -> Resources:
        return self.lanes.unpack(self.node_set.capacity)

    def allocate(self, task: Task, node: Node, grant: Grant | None) -> None:
        """Charge a task to its node and quotas. This checks nothing: a round checks first, and a report is believed."""
        job, need = task.job, task.shape.need
        task.node = node
        node.tasks[task] = self.allocations = self.allocations + 1
        node.set_free(node.free - need)
        if grant is not None:
            task.grant = grant
            node.device_usage += grant.load
        if self.node_set.fullest_first:
            self.node_set.log(node)
        self.victims.changed[node] = None
        if task.spec.priority < self.lowest_priority:
            self.lowest_priority = task.spec.priority
        job.used += need
        for quota in job.quotas:
            quota.used += need
        if task.spec.constraints is not None:
            self.node_set.inter_task.add(task.spec.constraints, node)
        if task.spec.service:
            self._count_service(task, need)
        self.changed_types |= task.shape.types or ALL
        if job.queue.tracks_usage:
            job.queue.order.charge(job.user, need, self.now)
        if not job.counts_as_running:
            self.set_counts_as_running(job, True)

    def release(self, task: Task, cause: EndCause | None) -> Node:
        """The inverse of `allocate`. Without `cause`, the task's run goes on: it is about to be allocated again."""
        job, need, node = task.job, task.shape.need, task.node
        assert node
        if cause and (task.state is RUNNING or task.state is TERMINATING):
            self.runs.ended.append(current_run(task, self.now, cause))
            task.attempt, task.run = task.attempt + 1, None
        del node.tasks[task]
        job.used -= need
        if not job.used:
            self.once_idle[job] = None
        for quota in job.quotas:
            quota.used -= need
            quota.last_end = self.now
        if task.spec.constraints is not None:
            self.node_set.inter_task.remove(task.spec.constraints, node)
        if task.spec.service:
            self._count_service(task, -need)
        self.changed_types |= task.shape.types or ALL
        if job.queue.tracks_usage:
            job.queue.order.charge(job.user, -need, self.now)
        self.node_set.release(node, need, task.grant, self.now)
        if task.deadline != inf:
            self.set_deadline(task, inf)
        task.node = None
        if task.grant is not None:
            task.grant = None
        if self.terminating and task in self.terminating:
            del self.terminating[task]
            self.terminations = None
            if cause:
                self.overdue.pop(task, None)
        self.usage_changed[job] = None
        return node

    def drop_reservation(self, unit: Unit) -> None:
        if (reservation := self.reservations.pop(unit, None)) and reservation.is_in_small_pool:
            self.unreserved.update(dict.fromkeys(reservation.shares))

    def set_deadline(self, task: Task, deadline: float) -> None:
        node, change = task.node, (deadline != inf) - (task.deadline != inf)
        assert node
        if (deadlines := self._deadlines) is not None:
            if task.deadline != inf:
                del deadlines[bisect_left(deadlines, (task.deadline, task.job.serial, task.number))]
            if deadline != inf:
                insort(deadlines, (deadline, task.job.serial, task.number, task, node))
        task.deadline = deadline
        self.deadline_count += change
        node.deadline_count += change
        node.cache = None

    def deadlines(self) -> list[Deadline]:
        """The allocated tasks that have a deadline, in order. The list is kept only from the first call on."""
        if self._deadlines is None:
            self._deadlines = sorted(
                (task.deadline, task.job.serial, task.number, task, node)
                for node in self.node_set.nodes.values()
                for task in node.tasks
                if task.deadline < inf
            )
        return self._deadlines

    def _count_service(self, task: Task, amount: Vector) -> None:
        if task.spec.time_limit is None:
            self.service_changes += 1
            task.job.used_by_services += amount
            for quota in task.job.quotas:
                quota.used_by_services += amount

    def set_counts_as_running(self, job: Job, counts: bool) -> None:
        """Count the job against `maxapplications`, or stop doing so."""
        job.counts_as_running = counts
        if not counts:
            self.once_idle.pop(job, None)
        for quota in job.quotas:
            if counts:
                quota.running_job_ids[job.id] = None
            else:
                del quota.running_job_ids[job.id]
        if job.is_capped:
            self.pending.refile(pending_units(job))
            self.usage_changed[job] = None
