"""Turns what an engine hears and decides into journal entries and tallies."""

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
from moorage.model.resources import NOTHING, Resources
from moorage.model.text.sentences import describe_eviction
from moorage.runtime.outcomes import Outcomes
from moorage.server.telemetry.counters import Tallies
from moorage.server.telemetry.event_log import MAX_ENTRIES, Entry, Happening, Journal

_REACHED: dict[JobState, Happening] = {
    "accepted": "job-accepted",
    "running": "job-running",
    "completing": "job-completing",
    "completed": "job-completed",
    "failed": "job-failed",
}


class _Story(Struct, gc=False):
    """How much of a live job's history has been told."""

    job: Job
    partition: Partition
    told: tuple[float, JobState]
    next_number: int = 0
    size: int = 0
    running: dict[str, Resources] = {}
    peak: Vector = 0


class Chronicler:
    def __init__(self, engine: Engine, journal: Journal, tallies: Tallies, endings: Outcomes) -> None:
        self._outcomes = endings
        self._engine, self._note, self._tallies = engine, journal.add, tallies
        self._stories: dict[str, _Story] = {}
        self._idle: OrderedDict[str, _Story] = OrderedDict()
        self._past_peaks: OrderedDict[str, Vector] = OrderedDict()
        self._nodes: dict[str, tuple[Resources, bool]] = {}
        self._foreign: dict[str, events.SetForeign] = {}
        self._review_queues()

    def peak(self, job: str) -> Vector:
        """The most of each type that the job has held."""
        return self._stories[job].peak if job in self._stories else self._past_peaks.get(job, 0)

    def on_decisions(self, event: events.Event, decisions: Sequence[decided.Decision]) -> None:
        while self._idle and _has_retired(story := next(iter(self._idle.values()))):
            self._close(story)
        if isinstance(event, events.Submit):
            self._submitted(event.id)
        elif not isinstance(event, events.Slice):
            self._reported(event, decisions)
        touched = {}
        for decision in decisions:
            if isinstance(decision, decided.RejectNode):
                self._tallies.nodes["failed"] += 1
            elif isinstance(decision, decided.Reject):
                self._rejected(decision)
            elif not isinstance(decision, decided.RejectConfig) and (known := self._stories.get(decision.job)):
                touched[decision.job] = known
                self._decided(known, decision)
        for story in touched.values():
            self._catch_up(story)

    def _submitted(self, job_id: str) -> None:
        job, story, now = self._engine.job(job_id), self._stories.get(job_id), self._engine.now
        if story and story.job is not job:
            self._close(story)
            story = None
        if job is None:
            return
        if story is None:
            partition = next(each for each in self._engine.partitions.values() if job_id in each.jobs)
            story = self._stories[job_id] = _Story(job, partition, job.log[0])
            self._tallies.jobs["new"] += 1
            self._meet_queues(reversed(job.queue.lineage))
            self._note(Entry(now, "job-added", job_id), Entry(now, "queue-joined", job.queue.path, job_id))
        added = takewhile(lambda task: task.number >= story.next_number, reversed(job.tasks.values()))
        asked = [
            Entry(now, "task-asked", job_id, task.name, task.shape.resources) for task in islice(added, MAX_ENTRIES)
        ]
        self._catch_up(story)
        self._note(*reversed(asked))

    def _reported(self, event: events.Event, decisions: Sequence[decided.Decision]) -> None:
        now = self._engine.now
        match event:
            case events.End() | events.Cancel() | events.Update() | events.Finish():
                if story := self._stories.get(event.job):
                    ended = sum(isinstance(decision, decided.Finished) for decision in decisions)
                    if story.size - len(story.job.tasks) > ended:
                        self._note(
                            Entry(now, "task-withdrawn", event.job, event.task if type(event) is events.End else "")
                        )
                    if not ended:
                        self._catch_up(story)
            case events.SetNode():
                self._review_node(event.id)
            case events.RemoveNode() if self._nodes.pop(event.id, None):
                self._tallies.nodes["decommissioned"] += 1
                self._forget_foreign()
                self._note(Entry(now, "node-removed", event.id))
            case events.SetForeign():
                if event.id not in self._foreign:
                    self._note(Entry(now, "node-booked", event.node, event.id, event.resources))
                self._foreign[event.id] = event
            case events.RemoveForeign() if use := self._foreign.pop(event.id, None):
                self._note(Entry(now, "node-released", use.node, use.id, use.resources))
            case events.Configure():
                # A reload ends idle jobs out of turn, if their queue becomes a parent or their partition goes.
                for story in [each for name, each in self._stories.items() if self._engine.job(name) is not each.job]:
                    self._close(story)
                self._review_queues()

    def _decided(self, story: _Story, decision: decided.Decision) -> None:
        job, at = story.job, decision.at
        if isinstance(decision, decided.Place):
            self._started(story, decision)
        elif isinstance(decision, decided.Finished):
            self._stopped(story, decision, "task-ended")
        elif isinstance(decision, decided.Preempt):
            self._tallies.evictions[decision.cause] += 1
            self._stopped(story, decision, "task-evicted", describe_eviction(decision))
        elif isinstance(decision, decided.Lost):
            self._tallies.tasks["error"] += 1
            self._stopped(story, decision, "task-lost")
        elif isinstance(decision, decided.Drop):
            self._note(Entry(at, "task-timed-out", job.id, decision.task))
        elif isinstance(decision, decided.Notice):
            self._note(Entry(at, "job-notice", job.id, message=decision.message))

    def _started(self, story: _Story, place: decided.Place) -> None:
        job, tallies, at = story.job, self._tallies, place.at
        task = job.tasks.get(place.task)
        resources = story.running[place.task] = task.shape.resources if task else NOTHING
        tallies.tasks["allocated"] += 1
        tallies.queues[job.queue]["allocated"] += 1
        # One that was found running did not wait here.
        if task and (task.spec.node is None or task.since < at == task.started):
            tallies.waits.add(at - task.since)
            if task.grant and place.numa:
                tallies.aligned[task.grant.aligned] += 1
        self._note(
            Entry(at, "node-booked", place.node, place.task, resources),
            Entry(at, "user-charged", job.user, job.queue.path, resources),
            Entry(at, "task-started", job.id, place.task, resources),
        )

    def _stopped(
        self, story: _Story, stop: decided.Finished | decided.Preempt | decided.Lost, what: Happening, message: str = ""
    ) -> None:
        job, resources = story.job, story.running.pop(stop.task, None)
        if resources is not None:
            self._tallies.tasks["released"] += 1
            self._tallies.queues[job.queue]["released"] += 1
            self._note(
                Entry(stop.at, "user-credited", job.user, job.queue.path, resources),
                Entry(stop.at, what, job.id, stop.task, resources, message),
                Entry(stop.at, "node-released", stop.node, stop.task, resources),
            )

    def _rejected(self, reject: decided.Reject) -> None:
        self._tallies.jobs["rejected"] += 1
        self._note(Entry(reject.at, "job-rejected", reject.job, message=reject.reason))

    def _catch_up(self, story: _Story) -> None:
        job = story.job
        story.size, story.next_number = len(job.tasks), job.next_number
        if job.used and job.used != story.peak:
            story.peak = larger_of(story.peak, job.used) if story.peak else job.used
        if job.log[-1] is not story.told:
            untold = list(takewhile(lambda change: change is not story.told, reversed(job.log)))
            self._note(*[Entry(at, _REACHED[state], job.id) for at, state in reversed(untold) if state != "new"])
            story.told = job.log[-1]
            self._idle.pop(job.id, None)
            if job.state == "completing":
                self._idle[job.id] = story

    def _close(self, story: _Story) -> None:
        job, now = story.job, self._engine.now
        state = self._outcomes.true_state(job.id, "failed" if job.failed else "completed")
        del self._stories[job.id]
        self._idle.pop(job.id, None)
        self._past_peaks[job.id] = story.peak
        if len(self._past_peaks) > PAST_JOBS_KEPT:
            self._past_peaks.popitem(last=False)
        self._tallies.jobs[state] += 1
        if job.queue in self._tallies.queues:
            self._tallies.queues[job.queue][state] += 1
        self._note(
            Entry(now, _REACHED[state], job.id),
            Entry(now, "queue-left", job.queue.path, job.id),
            Entry(now, "job-removed", job.id),
        )
        self._part_with(
            queue for queue in job.queue.lineage if story.partition.tree.by_path.get(queue.path) is not queue
        )

    def _review_node(self, node_id: str) -> None:
        nodes = (partition.fleet.nodes.get(node_id) for partition in self._engine.partitions.values())
        if node := next((node for node in nodes if node and node.known), None):
            now, before = self._engine.now, self._nodes.get(node_id)
            self._nodes[node_id] = node.capacity, node.schedulable
            if before is None or before[0] != node.capacity:
                self._note(Entry(now, "node-resized" if before else "node-added", node_id, resources=node.capacity))
            if before is None or before[1] != node.schedulable:
                self._note(Entry(now, "node-schedulable", node_id, message=f"schedulable: {node.schedulable}".lower()))

    def _forget_foreign(self) -> None:
        """It went with its node. Sweeping only when half is stale keeps the removal of many nodes cheap."""
        booked = [partition.fleet.foreign for partition in self._engine.partitions.values()]
        if len(self._foreign) > 2 * sum(map(len, booked)):
            self._foreign = {name: self._foreign[name] for names in booked for name in names if name in self._foreign}

    def _review_queues(self) -> None:
        present = {
            queue: None for partition in self._engine.partitions.values() for queue in partition.tree.root.walk()
        }
        self._part_with([queue for queue in self._tallies.queues if queue not in present])
        self._meet_queues(present)

    def _meet_queues(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if queue not in self._tallies.queues:
                self._tallies.queues[queue] = Counter()
                self._note(
                    Entry(self._engine.now, "queue-added" if queue.managed else "dynamic-queue-added", queue.path)
                )

    def _part_with(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if self._tallies.queues.pop(queue, None) is not None:
                what: Happening = "queue-removed" if queue.managed else "dynamic-queue-removed"
                self._note(Entry(self._engine.now, what, queue.path))


def _has_retired(story: _Story) -> bool:
    return story.partition.jobs.get(story.job.id) is not story.job
