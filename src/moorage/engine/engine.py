"""The scheduler's interface. It is told the time and leaves no tie to chance, so a run can be repeated exactly."""

from collections.abc import Callable, Iterator, Sequence
from math import inf

from moorage.config.load import ConfigError, default_policy, load_policy
from moorage.config.policy import Policy
from moorage.engine.backfill.starvation import DAY
from moorage.engine.gangs.lifecycle import regroup_changed
from moorage.engine.handlers.reload import reload, reload_error
from moorage.engine.handlers.router import Router
from moorage.engine.loop.scheduler import Scheduler
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import COMPLETING_SECONDS, retire_idle_jobs
from moorage.engine.state.job_orders import UserFair
from moorage.engine.state.jobs import Job
from moorage.engine.state.queues import Queue
from moorage.engine.state.runs import RunLog
from moorage.model import events
from moorage.model.decisions import Decision, RejectConfig
from moorage.model.errors import MoorageError
from moorage.model.reasons import Cause, Explanation, Wait

# An engine that only keeps the accounting, as a standby's does, still has to clear its change logs.
MAX_UNSCHEDULED = 200_000


class Engine:
    def __init__(self, policy: Policy | None = None) -> None:
        self.now = 0.0
        self.partitions: dict[str, Partition] = {}
        self.runs = RunLog()
        """The runs that started or ended in the latest call to `apply` or `schedule`. Read them before the next."""
        self._schedulers: dict[Partition, Scheduler] = {}
        self._decisions: list[Decision] = []
        self._unscheduled = 0
        self.policy = policy or default_policy()
        if refusal := self._load(self.policy):
            raise MoorageError(refusal)

    def __reduce__(self) -> tuple[Callable[[bytes], "Engine"], tuple[bytes]]:
        """For `pickle` and `copy.deepcopy`. The copy shares nothing with this engine, and decides as it would."""
        from moorage.engine import pickling

        return pickling.loads, (pickling.dumps(self),)

    def apply(self, event: events.Event) -> list[Decision]:
        """Apply an event and return its immediate decisions. Unknown, late and repeated events change nothing."""
        runs = self.runs
        if runs.ended or runs.started_tasks:
            runs.clear()
        if event.at > self.now:
            self._advance(event.at)
        if route := self._routes.get(type(event)):
            if partition := route(event):
                partition.dirty = True
                if partition.changed_gangs:
                    regroup_changed(partition)
                self._unscheduled += 1
                if self._unscheduled > MAX_UNSCHEDULED:
                    self._catch_up()
        elif isinstance(event, events.Slice):
            return self.schedule(event.at, event.budget)
        elif isinstance(event, events.Configure):
            self._configure(event.yaml)
        elif isinstance(event, events.Restore):
            self._restore(event)
        else:
            raise TypeError(f"{event!r} is not an event")
        return self._take_decisions() if self._decisions else []

    def schedule(self, now: float, budget: int | None = None) -> list[Decision]:
        """Fire the timers that are due, and start, reserve and preempt what can be.

        It returns early after `budget` steps, and after a preemption. `next_wakeup` then says that there is more.
        """
        runs = self.runs
        if runs.ended or runs.started_tasks:
            runs.clear()
        if now > self.now:
            self._advance(now)
        self._unscheduled = 0
        for scheduler in self._schedulers.values():
            scheduler.run(budget or inf)
        return self._take_decisions() if self._decisions else []

    def next_wakeup(self, housekeeping: bool = False) -> float | None:
        """When to call `schedule`, if no event comes first. With `housekeeping`, also to let idle jobs complete."""
        due = inf
        for partition, scheduler in self._schedulers.items():
            if (own := scheduler.next_wakeup(housekeeping)) < due:
                due = own
            if housekeeping and partition.completing:
                due = min(due, next(iter(partition.completing.values())) + COMPLETING_SECONDS)
        return None if due == inf else due

    def job(self, job_id: str) -> Job | None:
        for partition in self.partitions.values():
            if job := partition.jobs.get(job_id):
                return job
        return None

    def may_administer(self, user: str, groups: Sequence[str], queue_path: str) -> bool:
        """Whether the `adminacl` of the queue, or of one above it, admits the user."""
        queues = self._default.tree.by_path
        names = queue_path.split(".")
        paths = (".".join(names[: depth + 1]) for depth in range(len(names)))
        return any(queues[path].policy.admin_acl.admits(user, groups) for path in paths if path in queues)

    def explain(self, job_id: str, look_ahead: bool = True) -> Explanation | None:
        """Why a job waits, or what became of it. It changes nothing.

        With `look_ahead`, it plays the future on a copy of the engine, to find when the job should start.
        """
        from moorage.engine.explain.explain import explain
        from moorage.engine.playback import may_have_expected_start, with_expected_starts

        explanation = next(filter(None, (explain(partition, job_id) for partition in self.partitions.values())), None)
        if explanation and look_ahead and may_have_expected_start(self, explanation):
            load, arguments = self.__reduce__()
            return with_expected_starts(load(*arguments), explanation)
        return explanation

    def causes(self, job_ids: Sequence[str]) -> Iterator[tuple[str, Cause]]:
        """Those of the jobs that wait, each with its first cause. For many, this takes far less than `explain`."""
        from moorage.engine.explain.explain import causes

        for partition in self.partitions.values():
            yield from causes(partition, job_ids)

    def survey(self) -> Iterator[Wait]:
        """All that waits, in order, each with its cause. It changes nothing, and must be read before the next event."""
        from moorage.engine.explain.explain import survey

        for partition in self.partitions.values():
            yield from survey(partition)

    def check(self) -> list[str]:
        """Recount everything from the raw records, and list what does not agree."""
        from moorage.engine.invariants import violations

        return [violation for partition in self.partitions.values() for violation in violations(partition)]

    def memory(self) -> events.Restore:
        """What only this engine knows. Apply it to a successor, after telling that of the tasks that run."""
        usage, over_quota = {}, {}
        for name, partition, queue in self._queues():
            if isinstance(order := queue.order, UserFair) and order.usage:
                usage[name] = {user: order.decayed(each, self.now) for user, each in order.usage.items()}
            if queue in partition.over_quota:
                over_quota[name] = partition.over_quota[queue]
        return events.Restore(at=self.now, usage=usage, over_quota_since=over_quota)

    def _restore(self, event: events.Restore) -> None:
        for name, partition, queue in self._queues():
            if isinstance(queue.order, UserFair):
                for user, past in event.usage.get(name, {}).items():
                    queue.order.restore(user, past, event.at, self.now)
                partition.pending.rerank_users(queue)
            if name in event.over_quota_since:
                partition.over_quota[queue] = event.over_quota_since[name]
        for partition in self.partitions.values():
            partition.pending.rerank_all()
            partition.dirty = True

    def _queues(self) -> Iterator[tuple[str, Partition, Queue]]:
        """Every queue, with the name that `Restore` has for it and with its partition."""
        for name, partition in self.partitions.items():
            prefix = "" if partition is self._default else f"[{name}]"
            for path, queue in partition.tree.by_path.items():
                yield prefix + path, partition, queue

    def _configure(self, text: str) -> None:
        if text == self.policy.text:
            return
        try:
            refusal = self._load(load_policy(text))
        except ConfigError as error:
            refusal = str(error)
        if refusal:
            self._decisions.append(RejectConfig(self.now, refusal))

    def _load(self, policy: Policy) -> str | None:
        """Load the whole policy, or change nothing and return the reason."""
        wanted = {partition.name: partition for partition in policy.partitions}
        for name in {**self.partitions, **wanted}:
            if refusal := reload_error(self.partitions.get(name), wanted.get(name)):
                return refusal
        known, self.partitions, self.policy = self.partitions, {}, policy
        for name, partition_policy in wanted.items():
            if partition := known.get(name):
                reload(partition, partition_policy)
                self._schedulers[partition].forget_obstacles()
                partition.dirty = True
            self.partitions[name] = partition or Partition(partition_policy, self.now, self._decisions, self.runs)
        self._schedulers = {each: self._schedulers.get(each) or Scheduler(each) for each in self.partitions.values()}
        self._default = self.partitions[policy.main_partition.name]
        self._routes = Router(list(self.partitions.values()), self._default).routes
        return None

    def _advance(self, now: float) -> None:
        if now // DAY != self.now // DAY:
            for scheduler in self._schedulers.values():
                scheduler.begin_day(now // DAY * DAY)
        self.now = now
        for partition in self.partitions.values():
            partition.now = partition.pending.now = now
            if partition.completing:
                retire_idle_jobs(partition)

    def _catch_up(self) -> None:
        self._unscheduled = 0
        for scheduler in self._schedulers.values():
            scheduler.catch_up()

    def _take_decisions(self) -> list[Decision]:
        decisions = self._decisions.copy()
        self._decisions.clear()
        return decisions
