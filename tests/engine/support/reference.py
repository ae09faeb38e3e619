"""The scheduling rules, done the slow and obvious way: no index, no running sum, and a fresh sort for every choice.

It shares only the reading of a configuration and the placement rules with the engine. It leaves out preemption,
devices, holds and constraints, which have properties of their own. `reference_rules` chooses; this applies events.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from math import inf, log

from moorage.config.dynamic import after_reload, dynamic_queue
from moorage.config.load import ConfigError, default_policy, load_policy
from moorage.config.placement import RECOVERY_QUEUE, Refused, place
from moorage.model import decisions, events
from tests.engine.support.reference_rules import DAY, Round, path_to_root, reserve_after, share, total

LINGER = 30
HALF_LIFE = 24 * 3600


@dataclass(eq=False)
class Queue:
    policy: object
    managed: bool = True
    draining: bool = False
    usage: dict = field(default_factory=dict)
    last_runs: dict = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    id: str
    known: bool = False
    capacity: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)
    schedulable: bool = True
    joined: float = 0
    last_end: float = 0
    stalled: bool = False


@dataclass(eq=False)
class Job:
    id: str
    serial: int
    path: str
    user: str
    groups: tuple
    tasks: dict = field(default_factory=dict)
    has_slot: bool = False
    idle_since: float | None = None


@dataclass(eq=False)
class Gang:
    rules: events.GangSpec
    number: int
    since: float
    broken_since: float | None = None
    reservation: object = None


@dataclass(eq=False)
class Task:
    job: Job
    name: str
    number: int
    spec: events.TaskGroup
    since: float
    gives_up: float
    gang: Gang | None = None
    follows: Gang | None = None
    node: Node | None = None
    started: float | None = None
    allocation_serial: int = 0
    leaving_since: float | None = None
    reservation: object = None


class Reference:
    def __init__(self):
        self.now = 0.0
        self.queues, self.nodes, self.foreign, self.jobs, self.numbers = {}, {}, {}, {}, {}
        self.met_a_near_tie = False
        """The rules have left a choice open, so the engine may rightly have chosen otherwise."""
        self.seen = Counter()
        """How often the rarer rules came into play."""
        self.overdue, self.last_ends = None, {}
        self._serial = count(1)
        self._decisions = []
        self._alarm, self._is_holding_back = inf, False
        self._load(default_policy())

    def job(self, job_id):
        return self.jobs.get(job_id)

    def tasks(self):
        return [task for job in self.jobs.values() for task in job.tasks.values()]

    def gangs(self):
        """The members of each gang."""
        members = {}
        for task in self.tasks():
            if task.gang:
                members.setdefault(task.gang, []).append(task)
        return members

    def apply(self, event):
        self._advance(event.at)
        getattr(self, "_on_" + type(event).__struct_config__.tag.replace("-", "_"))(event)
        self._alarm = self.now
        return self._finish_step()

    def schedule(self, now, budget=None):
        self._advance(now)
        for gang, members in sorted(self.gangs().items(), key=lambda item: item[0].broken_since or 0):
            if gang.broken_since is not None and gang.broken_since + gang.rules.timeout <= now:
                self._evict([*members, *(task for task in self.tasks() if task.follows is gang)])
        self._alarm = now
        if self._decisions:
            return self._finish_step()
        while True:
            round = Round(self)
            if not round.run() and not self._drop_the_impatient():
                self._alarm = round.next_expiry()
                self._is_holding_back = bool(round.reserved or round.quotas_for_nodes or round.quotas_for_refused)
                return self._finish_step()

    def next_wakeup(self):
        times = [gang.broken_since + gang.rules.timeout for gang in self.gangs() if gang.broken_since is not None]
        for task in self.tasks():
            if task.node is None:
                times.append((task.gang or task).since + reserve_after(self.queues[task.job.path]))
                times.append(task.gives_up if task.started is None else inf)
        if any(task.node is None for task in self.tasks()) and self._is_holding_back:
            times.append((self.now // DAY + 1) * DAY)
        due = min([self._alarm, *(time for time in times if time > self.now)])
        return None if due == inf else due

    def start(self, task, node):
        task.node, task.started, task.allocation_serial, task.job.has_slot = node, self.now, next(self._serial), True
        task.reservation = None
        self._decide(decisions.Place, task.job.id, task.name, node.id)

    def _on_config(self, event):
        try:
            self._load(load_policy(event.yaml))
        except ConfigError as error:
            self._decide(decisions.RejectConfig, str(error))

    def _on_node(self, event):
        node = self._node(event.id)
        if not node.known:
            node.known, node.joined = True, self.now
        for name in "capacity", "labels", "schedulable":
            if getattr(event, name) is not None:
                setattr(node, name, getattr(event, name))

    def _on_remove_node(self, event):
        node = self.nodes.pop(event.id, None)
        for task in sorted(
            (task for task in self.tasks() if node and task.node is node), key=lambda t: t.allocation_serial
        ):
            self._decide(decisions.Lost, task.job.id, task.name, node.id)
            self._wait_again(task)
        self.foreign = {id: use for id, use in self.foreign.items() if use.node != event.id}

    def _on_foreign(self, event):
        self._on_remove_foreign(event)
        self.foreign[event.id] = event
        self._node(event.node)

    def _on_remove_foreign(self, event):
        if use := self.foreign.pop(event.id, None):
            self._something_ended(self.nodes[use.node])

    def _on_job(self, event):
        if (idle := self.jobs.get(event.id)) and not idle.tasks and self._starts_anew(idle, event):
            del self.jobs[event.id]
            self._prune()
        job = self.jobs.get(event.id) or self._accept(event)
        if job is None:
            return
        gives_up = inf if event.patience is None else self.now + event.patience
        first = self.numbers.get(job.id, 0)
        specs = [spec for spec in event.tasks for _ in range(spec.count)]
        gang = Gang(event.gang, first, self.now) if event.gang else None
        self.numbers[job.id], job.idle_since = first + len(specs), None
        for index, spec in enumerate(specs):
            name = f"{job.id}-{first + index}"
            task = job.tasks[name] = Task(job, name, first + index, spec, self.now, gives_up)
            if gang:
                task.gang, task.follows = (gang, None) if index < (gang.rules.min or inf) else (None, gang)
            if spec.node:
                self.start(task, self._node(spec.node))

    def _on_finish(self, event):
        for task in [task for task in self._tasks_of(event) if task.node][: event.count]:
            self._end(task)

    def _on_end(self, event):
        for task in self._tasks_of(event):
            if task.name == event.task:
                self._end(task)

    def _on_cancel(self, event):
        for task in self._tasks_of(event):
            self._end(task)

    def _on_requeue(self, event):
        for task in self._tasks_of(event):
            if task.name == event.task and task.leaving_since is not None:
                self._wait_again(task)
            elif task.name == event.task and task.node:
                self._decide(decisions.Lost, task.job.id, task.name, task.node.id)
                self._release(task)

    def _starts_anew(self, idle, event):
        try:
            moves = (
                event.gang and place(self.policy.rules, self.queues, event, event.groups or (event.user,)) != idle.path
            )
        except Refused:
            moves = not any(spec.node for spec in event.tasks) or idle.path != RECOVERY_QUEUE
        return idle.user != event.user or moves

    def _accept(self, event):
        groups = event.groups or (event.user,)
        try:
            path = place(self.policy.rules, self.queues, event, groups)
        except Refused as refusal:
            if not any(spec.node for spec in event.tasks):
                self.numbers.pop(event.id, None)
                return self._decide(decisions.Reject, event.id, str(refusal))
            path = RECOVERY_QUEUE
        self._make_queue(path, is_leaf=True)
        self._decide(decisions.Accept, event.id, path)
        return self.jobs.setdefault(event.id, Job(event.id, next(self._serial), path, event.user, groups))

    def _make_queue(self, path, is_leaf):
        if path not in self.queues:
            above, _, name = path.rpartition(".")
            parent = self._make_queue(above, is_leaf=False)
            self.queues[path] = Queue(dynamic_queue(parent.policy, name, is_leaf), managed=False)
        return self.queues[path]

    def _load(self, policy):
        (self.policy,) = policy.partitions
        declared, unread = {}, [self.policy.root]
        while unread:
            each = unread.pop()
            declared[each.path] = each
            unread += each.children
        for path in sorted({*declared, *self.queues}):
            queue = self.queues.setdefault(path, Queue(declared.get(path)))
            order = queue.policy.properties.job_order
            if path in declared:
                queue.policy, queue.managed, queue.draining = declared[path], True, False
            elif queue.managed:
                queue.draining = True
            else:
                queue.policy = after_reload(queue.policy, self.queues[path.rpartition(".")[0]].policy)
            if queue.policy.properties.job_order != order:
                queue.usage, queue.last_runs = {}, {}

    def _node(self, node_id):
        return self.nodes.setdefault(node_id, Node(node_id))

    def _tasks_of(self, event):
        return list(self.jobs[event.job].tasks.values()) if event.job in self.jobs else []

    def _something_ended(self, node):
        node.last_end, node.stalled = self.now, False

    def _release(self, task):
        self._something_ended(task.node)
        for path in path_to_root(task.job.path):
            self.last_ends[path] = self.last_ends[path, "user", task.job.user] = self.now
        self.last_ends |= dict.fromkeys(Round(self).quotas(task.job), self.now)
        task.node = task.leaving_since = None

    def _wait_again(self, task):
        self._release(task)
        task.since = (task.gang or task).since = self.now

    def _evict(self, tasks):
        for task in tasks:
            if task.node and task.leaving_since is None:
                task.leaving_since = self.now
                self._decide(decisions.Preempt, task.job.id, task.name, task.node.id, "broken-gang")

    def _end(self, task):
        job = task.job
        if task.node:
            self._decide(decisions.Finished, job.id, task.name, task.node.id)
            if task.leaving_since is None:
                self.queues[job.path].last_runs.setdefault(job.user, []).append(max(self.now - task.started, 0.001))
            self._release(task)
        del job.tasks[task.name]
        if not job.tasks:
            job.has_slot, job.idle_since = False, self.now

    def _drop_the_impatient(self):
        impatient = [task for task in self.tasks() if task.started is None and task.gives_up <= self.now]
        self.met_a_near_tie |= len({task.job for task in impatient}) > 1
        for task in impatient:
            self._decide(decisions.Drop, task.job.id, task.name, "patience")
            self._end(task)
        return bool(impatient)

    def _advance(self, now):
        if now // DAY > self.now // DAY:
            self.overdue = Round(self).most_overdue(now // DAY * DAY)
        if now > self.now:
            kept = 0.5 ** ((now - self.now) / HALF_LIFE)
            for path, queue in self.queues.items():
                if queue.policy.properties.job_order == "user-fair":
                    here = [task for task in self.tasks() if task.node and task.job.path == path]
                    for user in {*queue.usage, *(task.job.user for task in here)}:
                        present = share(self, path, total(task for task in here if task.job.user == user))
                        queue.usage[user] = queue.usage.get(user, 0) * kept + present * (1 - kept) * HALF_LIFE / log(2)
            self.now = now
            self.jobs = {id: j for id, j in self.jobs.items() if j.idle_since is None or now < j.idle_since + LINGER}
            self._prune()

    def _prune(self):
        for path, queue in sorted(self.queues.items(), reverse=True):
            in_use = any(f"{job.path}.".startswith(f"{path}.") for job in self.jobs.values())
            if not in_use and (queue.draining or not queue.managed):
                del self.queues[path]

    def _decide(self, kind, *fields):
        self._decisions.append(kind(self.now, *fields))

    def _finish_step(self):
        self._prune()
        for gang, members in self.gangs().items():
            waits = any(task.node is None for task in members)
            if not waits or any(task.leaving_since is not None for task in members):
                gang.reservation = None
            if not waits or not any(task.node and task.leaving_since is None for task in members):
                gang.broken_since = None
            elif gang.broken_since is None:
                gang.broken_since = self.now
        made, self._decisions = self._decisions, []
        return made
