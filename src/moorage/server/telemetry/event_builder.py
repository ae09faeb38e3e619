"""Turns an engine's events and decisions into event log entries and counters."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from msgspec import Struct

from moorage.engine.engine import Engine
from moorage.engine.partition.partition import Partition
from moorage.engine.partition.transitions import PAST_JOBS_KEPT
from moorage.engine.state.jobs import Job
from moorage.engine.state.queues import Queue
from moorage.engine.vectors import Vector, larger_of
from moorage.model import decisions as decided
from moorage.model import events
from moorage.model.reasons import JobState
from moorage.model.resources import Resources
from moorage.model.runs import Run
from moorage.model.text.sentences import describe_eviction
from moorage.runtime.outcomes import Outcomes
from moorage.server.telemetry.counters import Counters
from moorage.server.telemetry.event_log import MAX_ENTRIES, Entry, EventKind, EventLog

_REACHED: dict[JobState, EventKind] = {
    "accepted": "job-accepted",
    "running": "job-running",
    "completing": "job-completing",
    "completed": "job-completed",
    "failed": "job-failed",
}
_ENDED_AS: dict[str | None, EventKind] = {"preempted": "task-evicted", "lost": "task-lost", "requeued": "task-lost"}


class _TrackedJob(Struct, gc=False):
    """A live job, and how much of its history is in the event log."""

    job: Job
    partition: Partition
    last_logged: tuple[float, JobState]
    next_number: int = 0
    size: int = 0
    peak: Vector = 0


class EventBuilder:
    def __init__(self, engine: Engine, event_log: EventLog, counters: Counters, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self._engine, self._log, self._counters = engine, event_log.add, counters
        self._tracked: dict[str, _TrackedJob] = {}
        self._idle: OrderedDict[str, _TrackedJob] = OrderedDict()
        self._past_peaks: OrderedDict[str, Vector] = OrderedDict()
        self._nodes: dict[str, tuple[Resources, bool]] = {}
        self._foreign: dict[str, events.SetForeign] = {}
        self._sync_queues()

    def peak(self, job: str) -> Vector:
        """The most of each type that the job has held."""
        return self._tracked[job].peak if job in self._tracked else self._past_peaks.get(job, 0)

    def on_decisions(self, event: events.Event, decisions: Sequence[decided.Decision]) -> None:
        while self._idle and _is_removed(tracked := next(iter(self._idle.values()))):
            self._close(tracked)
        if isinstance(event, events.Submit):
            self._submitted(event.id)
        elif not isinstance(event, events.Slice):
            self._reported(event, decisions)
        touched = {}
        for decision in decisions:
            if isinstance(decision, decided.RejectNode):
                self._counters.nodes["failed"] += 1
            elif isinstance(decision, decided.Reject):
                self._rejected(decision)
            elif not isinstance(decision, decided.RejectConfig) and (known := self._tracked.get(decision.job)):
                touched[decision.job] = known
                self._decided(known, decision)
        for run in self._engine.runs:
            if known := self._tracked.get(run.job):
                touched[run.job] = known
                (self._run_started if run.end is None else self._run_ended)(known, run)
        for tracked in touched.values():
            self._log_state_changes(tracked)

    def _submitted(self, job_id: str) -> None:
        job, tracked, now = self._engine.job(job_id), self._tracked.get(job_id), self._engine.now
        if tracked and tracked.job is not job:
            self._close(tracked)
            tracked = None
        if job is None:
            return
        if tracked is None:
            partition = next(each for each in self._engine.partitions.values() if job_id in each.jobs)
            tracked = self._tracked[job_id] = _TrackedJob(job, partition, job.log[0])
            self._counters.jobs["new"] += 1
            self._add_queues(reversed(job.queue.path_to_root))
            self._log(Entry(now, "job-added", job_id), Entry(now, "queue-joined", job.queue.path, job_id))
        added = takewhile(lambda task: task.number >= tracked.next_number, reversed(job.tasks.values()))
        requested = [
            Entry(now, "task-requested", job_id, task.name, task.shape.resources) for task in islice(added, MAX_ENTRIES)
        ]
        self._log_state_changes(tracked)
        self._log(*reversed(requested))

    def _reported(self, event: events.Event, decisions: Sequence[decided.Decision]) -> None:
        now = self._engine.now
        match event:
            case events.End() | events.Cancel() | events.Update() | events.Finish():
                if tracked := self._tracked.get(event.job):
                    ended = sum(isinstance(decision, decided.Finished) for decision in decisions)
                    if tracked.size - len(tracked.job.tasks) > ended:
                        self._log(
                            Entry(now, "task-withdrawn", event.job, event.task if type(event) is events.End else "")
                        )
                    if not ended:
                        self._log_state_changes(tracked)
            case events.SetNode():
                self._sync_node(event.id)
            case events.RemoveNode() if self._nodes.pop(event.id, None):
                self._counters.nodes["decommissioned"] += 1
                self._forget_foreign()
                self._log(Entry(now, "node-removed", event.id))
            case events.SetForeign():
                if event.id not in self._foreign:
                    self._log(Entry(now, "node-allocated", event.node, event.id, event.resources))
                self._foreign[event.id] = event
            case events.RemoveForeign() if use := self._foreign.pop(event.id, None):
                self._log(Entry(now, "node-released", use.node, use.id, use.resources))
            case events.Configure():
                # A reload ends idle jobs out of turn, if their queue becomes a parent or their partition goes.
                for tracked in [each for name, each in self._tracked.items() if self._engine.job(name) is not each.job]:
                    self._close(tracked)
                self._sync_queues()

    def _decided(self, tracked: _TrackedJob, decision: decided.Decision) -> None:
        job, at = tracked.job, decision.at
        if isinstance(decision, decided.Place):
            task = job.tasks[decision.task]
            if task.grant and decision.numa and task.started == at:
                self._counters.aligned[task.grant.aligned] += 1
        elif isinstance(decision, decided.Preempt):
            self._counters.evictions[decision.cause] += 1
        elif isinstance(decision, decided.Lost):
            self._counters.tasks["error"] += 1
        elif isinstance(decision, decided.Drop):
            self._log(Entry(at, "task-timed-out", job.id, decision.task))
        elif isinstance(decision, decided.Notice):
            self._log(Entry(at, "job-notice", job.id, message=decision.message))

    def _run_started(self, tracked: _TrackedJob, run: Run) -> None:
        at, resources = self._engine.now, run.resources
        self._log(
            Entry(at, "node-allocated", run.node, run.task, resources),
            Entry(at, "user-allocated", run.user, run.queue, resources),
            Entry(at, "task-started", run.job, run.task, resources),
        )
        if not run.continued:
            self._counters.tasks["allocated"] += 1
            self._counters.queues[tracked.job.queue]["allocated"] += 1
            # A task that was already running when it was reported has no wait to count.
            if run.wait or not run.spec.node:
                self._counters.waits.add(run.wait)

    def _run_ended(self, tracked: _TrackedJob, run: Run) -> None:
        at, resources = self._engine.now, run.resources
        message = describe_eviction(run.eviction) if run.eviction and run.cause == "preempted" else ""
        self._log(
            Entry(at, "user-released", run.user, run.queue, resources),
            Entry(at, _ENDED_AS.get(run.cause, "task-ended"), run.job, run.task, resources, message),
            Entry(at, "node-released", run.node, run.task, resources),
        )
        if run.cause != "resized":
            self._counters.tasks["released"] += 1
            self._counters.queues[tracked.job.queue]["released"] += 1

    def _rejected(self, reject: decided.Reject) -> None:
        self._counters.jobs["rejected"] += 1
        self._log(Entry(reject.at, "job-rejected", reject.job, message=reject.reason))

    def _log_state_changes(self, tracked: _TrackedJob) -> None:
        job = tracked.job
        tracked.size, tracked.next_number = len(job.tasks), job.next_number
        if job.used and job.used != tracked.peak:
            tracked.peak = larger_of(tracked.peak, job.used) if tracked.peak else job.used
        if job.log[-1] is not tracked.last_logged:
            unlogged = list(takewhile(lambda change: change is not tracked.last_logged, reversed(job.log)))
            self._log(*[Entry(at, _REACHED[state], job.id) for at, state in reversed(unlogged) if state != "new"])
            tracked.last_logged = job.log[-1]
            self._idle.pop(job.id, None)
            if job.state == "completing":
                self._idle[job.id] = tracked

    def _close(self, tracked: _TrackedJob) -> None:
        job, now = tracked.job, self._engine.now
        state = self._outcomes.true_state(job.id, "failed" if job.failed else "completed")
        del self._tracked[job.id]
        self._idle.pop(job.id, None)
        self._past_peaks[job.id] = tracked.peak
        if len(self._past_peaks) > PAST_JOBS_KEPT:
            self._past_peaks.popitem(last=False)
        self._counters.jobs[state] += 1
        if job.queue in self._counters.queues:
            self._counters.queues[job.queue][state] += 1
        self._log(
            Entry(now, _REACHED[state], job.id),
            Entry(now, "queue-left", job.queue.path, job.id),
            Entry(now, "job-removed", job.id),
        )
        self._remove_queues(
            queue for queue in job.queue.path_to_root if tracked.partition.tree.by_path.get(queue.path) is not queue
        )

    def _sync_node(self, node_id: str) -> None:
        nodes = (partition.node_set.nodes.get(node_id) for partition in self._engine.partitions.values())
        if node := next((node for node in nodes if node and node.registered), None):
            now, before = self._engine.now, self._nodes.get(node_id)
            self._nodes[node_id] = node.capacity, node.schedulable
            if before is None or before[0] != node.capacity:
                self._log(Entry(now, "node-resized" if before else "node-added", node_id, resources=node.capacity))
            if before is None or before[1] != node.schedulable:
                self._log(Entry(now, "node-schedulable", node_id, message=f"schedulable: {node.schedulable}".lower()))

    def _forget_foreign(self) -> None:
        """Drop the foreign pods of removed nodes. It sweeps only when half are stale, so mass removal stays cheap."""
        allocated = [partition.node_set.foreign for partition in self._engine.partitions.values()]
        if len(self._foreign) > 2 * sum(map(len, allocated)):
            self._foreign = {
                name: self._foreign[name] for names in allocated for name in names if name in self._foreign
            }

    def _sync_queues(self) -> None:
        present = {
            queue: None for partition in self._engine.partitions.values() for queue in partition.tree.root.walk()
        }
        self._remove_queues([queue for queue in self._counters.queues if queue not in present])
        self._add_queues(present)

    def _add_queues(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if queue not in self._counters.queues:
                self._counters.queues[queue] = Counter()
                self._log(
                    Entry(self._engine.now, "queue-added" if queue.managed else "dynamic-queue-added", queue.path)
                )

    def _remove_queues(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if self._counters.queues.pop(queue, None) is not None:
                kind: EventKind = "queue-removed" if queue.managed else "dynamic-queue-removed"
                self._log(Entry(self._engine.now, kind, queue.path))


def _is_removed(tracked: _TrackedJob) -> bool:
    return tracked.partition.jobs.get(tracked.job.id) is not tracked.job
