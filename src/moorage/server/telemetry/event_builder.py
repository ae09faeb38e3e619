"""Turns an engine's events and decisions into event log entries and counters."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from moorage.engine.engine import Engine
from moorage.engine.views.job_watch import JobWatch
from moorage.engine.views.jobs import find_job
from moorage.engine.views.nodes import find_node
from moorage.engine.views.partitions import read_partitions
from moorage.engine.views.queues import QueueReader
from moorage.model import decisions as decided
from moorage.model import events
from moorage.model.reasons import JobState
from moorage.model.resources import NOTHING, Resources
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


_PEAKS_KEPT = 10_000


class EventBuilder:
    def __init__(self, engine: Engine, event_log: EventLog, counters: Counters, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self._engine, self._log, self._counters = engine, event_log.add, counters
        self._tracked: dict[str, JobWatch] = {}
        self._idle: OrderedDict[str, JobWatch] = OrderedDict()
        self._past_peaks: OrderedDict[str, Resources] = OrderedDict()
        self._nodes: dict[str, tuple[Resources, bool]] = {}
        self._foreign: dict[str, events.SetForeign] = {}
        self._sync_queues()

    def peak(self, job: str) -> Resources:
        """The most of each type that the job has held."""
        return self._tracked[job].peak if job in self._tracked else self._past_peaks.get(job, NOTHING)

    def on_decisions(self, event: events.Event, decisions: Sequence[decided.Decision]) -> None:
        while self._idle and (tracked := next(iter(self._idle.values()))).is_gone:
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
        job, tracked, now = find_job(self._engine, job_id), self._tracked.get(job_id), self._engine.now
        if tracked and not tracked.reads(job):
            self._close(tracked)
            tracked = None
        if job is None or not job.is_live:
            return
        if tracked is None:
            tracked = self._tracked[job_id] = JobWatch(job)
            self._counters.jobs["new"] += 1
            if tracked.queue not in self._counters.queues:
                self._add_queues(reversed(tracked.queue.path_to_root()))
            self._log(Entry(now, "job-added", job_id), Entry(now, "queue-joined", tracked.queue.path, job_id))
        requested = [Entry(now, "task-requested", job_id, *task) for task in tracked.added_tasks(MAX_ENTRIES)]
        self._log_state_changes(tracked)
        self._log(*requested)

    def _reported(self, event: events.Event, decisions: Sequence[decided.Decision]) -> None:
        now = self._engine.now
        match event:
            case events.End() | events.Cancel() | events.Update() | events.Finish():
                if tracked := self._tracked.get(event.job):
                    ended = sum(isinstance(decision, decided.Finished) for decision in decisions)
                    if tracked.removed_tasks > ended:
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
                for tracked in [
                    each for name, each in self._tracked.items() if not each.reads(find_job(self._engine, name))
                ]:
                    self._close(tracked)
                self._sync_queues()

    def _decided(self, job: JobWatch, decision: decided.Decision) -> None:
        at = decision.at
        if isinstance(decision, decided.Place):
            if decision.numa and (aligned := job.is_aligned(decision.task, at)) is not None:
                self._counters.aligned[aligned] += 1
        elif isinstance(decision, decided.Preempt):
            self._counters.evictions[decision.cause] += 1
        elif isinstance(decision, decided.Lost):
            self._counters.tasks["error"] += 1
        elif isinstance(decision, decided.Drop):
            self._log(Entry(at, "task-timed-out", job.id, decision.task))
        elif isinstance(decision, decided.Notice):
            self._log(Entry(at, "job-notice", job.id, message=decision.message))

    def _run_started(self, tracked: JobWatch, run: Run) -> None:
        at, resources = self._engine.now, run.resources
        self._log(
            Entry(at, "node-allocated", run.node, run.task, resources),
            Entry(at, "user-allocated", run.user, run.queue, resources),
            Entry(at, "task-started", run.job, run.task, resources),
        )
        if not run.continued:
            self._counters.tasks["allocated"] += 1
            self._counters.queues[tracked.queue]["allocated"] += 1
            # A task that was already running when it was reported has no wait to count.
            if run.wait or not run.spec.node:
                self._counters.waits.add(run.wait)

    def _run_ended(self, tracked: JobWatch, run: Run) -> None:
        at, resources = self._engine.now, run.resources
        message = describe_eviction(run.eviction) if run.eviction and run.cause == "preempted" else ""
        self._log(
            Entry(at, "user-released", run.user, run.queue, resources),
            Entry(at, _ENDED_AS.get(run.cause, "task-ended"), run.job, run.task, resources, message),
            Entry(at, "node-released", run.node, run.task, resources),
        )
        if run.cause != "resized":
            self._counters.tasks["released"] += 1
            self._counters.queues[tracked.queue]["released"] += 1

    def _rejected(self, reject: decided.Reject) -> None:
        self._counters.jobs["rejected"] += 1
        self._log(Entry(reject.at, "job-rejected", reject.job, message=reject.reason))

    def _log_state_changes(self, job: JobWatch) -> None:
        if changes := job.catch_up():
            self._log(*[Entry(at, _REACHED[state], job.id) for at, state in changes if state != "new"])
            self._idle.pop(job.id, None)
            if changes[-1][1] == "completing":
                self._idle[job.id] = job

    def _close(self, job: JobWatch) -> None:
        now = self._engine.now
        state = self._outcomes.true_state(job.id, "failed" if job.failed else "completed")
        del self._tracked[job.id]
        self._idle.pop(job.id, None)
        self._past_peaks[job.id] = job.peak
        if len(self._past_peaks) > _PEAKS_KEPT:
            self._past_peaks.popitem(last=False)
        self._counters.jobs[state] += 1
        if job.queue in self._counters.queues:
            self._counters.queues[job.queue][state] += 1
        self._log(
            Entry(now, _REACHED[state], job.id),
            Entry(now, "queue-left", job.queue.path, job.id),
            Entry(now, "job-removed", job.id),
        )
        if not job.queue.exists:
            self._remove_queues(queue for queue in job.queue.path_to_root() if not queue.exists)

    def _sync_node(self, node_id: str) -> None:
        if (node := find_node(self._engine, node_id)) and node.registered:
            now, before = self._engine.now, self._nodes.get(node_id)
            self._nodes[node_id] = node.capacity, node.schedulable
            if before is None or before[0] != node.capacity:
                self._log(Entry(now, "node-resized" if before else "node-added", node_id, resources=node.capacity))
            if before is None or before[1] != node.schedulable:
                self._log(Entry(now, "node-schedulable", node_id, message=f"schedulable: {node.schedulable}".lower()))

    def _forget_foreign(self) -> None:
        """Drop the foreign pods of removed nodes. It sweeps only when half are stale, so mass removal stays cheap."""
        allocated = [partition.foreign_ids for partition in read_partitions(self._engine)]
        if len(self._foreign) > 2 * sum(map(len, allocated)):
            self._foreign = {
                name: self._foreign[name] for names in allocated for name in names if name in self._foreign
            }

    def _sync_queues(self) -> None:
        present = {queue: None for partition in read_partitions(self._engine) for queue in partition.root.walk()}
        self._remove_queues([queue for queue in self._counters.queues if queue not in present])
        self._add_queues(present)

    def _add_queues(self, queues: Iterable[QueueReader]) -> None:
        for queue in queues:
            if queue not in self._counters.queues:
                self._counters.queues[queue] = Counter()
                self._log(
                    Entry(self._engine.now, "queue-added" if queue.managed else "dynamic-queue-added", queue.path)
                )

    def _remove_queues(self, queues: Iterable[QueueReader]) -> None:
        for queue in queues:
            if self._counters.queues.pop(queue, None) is not None:
                kind: EventKind = "queue-removed" if queue.managed else "dynamic-queue-removed"
                self._log(Entry(self._engine.now, kind, queue.path))
