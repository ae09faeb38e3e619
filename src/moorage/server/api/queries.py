"""Answers questions about the engine. The docstrings of the public questions are their summaries in `/api/v1`."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import TypeVar

from aiohttp import web
from msgspec.structs import replace

from moorage.config.names import ROOT, path_fault
from moorage.engine.partition.partition import Partition
from moorage.engine.state.jobs import Job, PastJob, Task
from moorage.engine.state.node import Node
from moorage.engine.state.queues import Queue
from moorage.engine.views import jobs, nodes, queues
from moorage.model.decisions import Preempt
from moorage.model.errors import quoted
from moorage.model.events import Submit
from moorage.model.reasons import Explanation, JobState
from moorage.model.views import (
    ConfigPreview,
    DryRun,
    NodeView,
    Page,
    PartitionView,
    QueueView,
    TaskView,
)
from moorage.runtime import whatif
from moorage.runtime.loop import Runtime
from moorage.runtime.outcomes import Outcomes
from moorage.server.api import params
from moorage.server.api.job_view import JobReport, report
from moorage.server.http.responses import JSON, Pacer, Refusal, json_pieces, send
from moorage.server.http.settings import Site
from moorage.server.telemetry.collector import Observer
from moorage.server.telemetry.timeline import Sample

T = TypeVar("T")
V = TypeVar("V")
JobTest = Callable[[Job | PastJob], bool]

_SIEVE = 2000
_WORDS_SOUGHT = 10


class Desk:
    def __init__(self, runtime: Runtime, site: Site, observer: Observer) -> None:
        self.runtime, self.engine, self.site, self.observer = runtime, runtime.engine, site, observer
        self.pacer = Pacer()
        self.instance = str(uuid.uuid4())
        self.started = 0.0 if site.kind == "simulation" else runtime.now()
        self.streaming_to: list[str | None] = []
        self._explainer = whatif.Explainer(runtime)

    async def partitions(self) -> list[PartitionView]:
        """The totals of each partition."""
        return [queues.partition_view(partition) for partition in self.engine.partitions.values()]

    async def queues(self, question: params.AboutQueues) -> Page[QueueView]:
        """Queues with their use, guarantee and maximum, each after its parent."""
        partitions = (
            self._partitions(question.partition) if question.under == ROOT else [self.partition(question.partition)]
        )
        tops = [(queues.Waiting(partition), self.queue(partition, question.under)) for partition in partitions]
        found = [(waiting, queue) for waiting, top in tops for queue in top.walk()]
        return await self._page(found, question, lambda each: each[0].view(each[1]))

    async def usage(self, question: params.AboutUsage) -> list[Sample]:
        """Use by queue over time, oldest first. Each sample holds until the next."""
        self.observer.sample()
        timeline = self.observer.timelines.get(self.partition(question.partition).policy.name)
        return timeline.since(self.runtime.now() - question.seconds if question.seconds else 0) if timeline else []

    async def jobs(self, question: params.AboutJobs) -> Page[JobReport]:
        """Live jobs from the newest, then those that have ended."""
        partitions = self._partitions(question.partition)
        found: list[Job | PastJob] = []
        ends = []
        for partition in partitions:
            candidates = jobs.all_jobs(partition)
            for test in _job_tests(question, self.runtime.outcomes):
                candidates = await self._sift(candidates, test)
            found += candidates
            ends.append((len(found), partition))

        def view(place: int) -> JobReport:
            return self.report(next(partition for end, partition in ends if place < end), found[place])

        return await self._page(range(len(found)), question, view)

    async def job(self, job: str) -> JobReport:
        """One job, live or lately ended."""
        return self.report(*self._job(job))

    async def tasks_of_job(self, job: str, question: params.AboutTasks) -> Page[TaskView]:
        """A job's tasks that have not ended."""
        _, record = self._job(job)
        return await self._tasks(record.tasks.values() if isinstance(record, Job) else (), question)

    async def explanation(self, job: str) -> Explanation:
        """Why a job waits and when it should start, or what became of it. Amounts in causes are thousandths."""
        partition, record = self._job(job)
        if explanation := await self._explainer.explain(job):
            if self.runtime.outcomes.of(job):
                ended = self.report(partition, record)
                return replace(explanation, state=ended.state, message=ended.message)
            return explanation
        raise Refusal(404, f"Job {quoted(job)} has just been forgotten")

    async def nodes(self, question: params.AboutNodes) -> Page[NodeView]:
        """Nodes by name, with who holds their devices and CPUs."""
        partitions = self._partitions(question.partition)
        found = [(partition, node) for partition in partitions for node in partition.fleet.by_name()]
        reserved = {node: job for partition in partitions for node, job in nodes.reservers(partition).items()}
        label, is_label, value = question.search.strip().partition("=")
        if is_label:
            found = [each for each in found if each[1].labels.get(label) == value]
        elif part := label.casefold():
            found = [each for each in found if part in each[1].id.casefold()]
        return await self._page(found, question, lambda each: nodes.node_view(*each, reserved.get(each[1])))

    async def node(self, node: str) -> NodeView:
        """One node."""
        partition, record = self._node(node)
        return nodes.node_view(partition, record, nodes.reservers(partition).get(record))

    async def tasks_on_node(self, node: str, question: params.AboutTasks) -> Page[TaskView]:
        """The tasks that have room on a node."""
        return await self._tasks(self._node(node)[1].tasks, question)

    async def evictions(self, question: params.AboutEvictions) -> Page[Preempt]:
        """Evictions with their causes, from the latest."""
        found = [*reversed(self.observer.evictions)]
        if question.job:
            found = [eviction for eviction in found if question.job in (eviction.job, eviction.for_job)]
        return await self._page(found, question, lambda eviction: eviction)

    async def preview_config(self, body: str, question: params.AboutFuture) -> ConfigPreview:
        """What loading the queues.yaml in the body would start, delay and evict."""
        return await whatif.preview_config(self.runtime, body, question.horizon)

    async def preview_job(self, body: Submit, question: params.AboutFuture) -> DryRun:
        """Where and when the job in the body, a line of a workload, would start if it were submitted now."""
        return await whatif.dry_run(self.runtime, body, question.horizon)

    def report(self, partition: Partition, job: Job | PastJob) -> JobReport:
        return report(jobs.job_view(partition, job), self.runtime.outcomes)

    def state_of(self, job: Job | PastJob) -> JobState:
        return self.runtime.outcomes.true_state(job.id, job.state)

    def count_states(self, jobs: list[Job | PastJob]) -> Counter[JobState]:
        # Scheduling waits for this, and the clusters with the most jobs have no endings to look up.
        return Counter(map(attrgetter("state") if self.runtime.outcomes.is_empty() else self.state_of, jobs))

    def partition(self, name: str | None) -> Partition:
        known = {each.lower(): partition for each, partition in self.engine.partitions.items()}
        name = name or self.engine.policy.main_partition.name
        if name.lower() not in known:
            raise Refusal(404, "Partition not found")
        return known[name.lower()]

    def queue(self, partition: Partition, path: str) -> Queue:
        if fault := path_fault(path):
            raise Refusal(400, fault)
        if path.lower() not in partition.tree.by_path:
            raise Refusal(404, "Queue not found")
        return partition.tree.by_path[path.lower()]

    def first_leaves(self, count: int) -> list[str]:
        leaves = (queue.path for queue in self.partition(None).tree.root.walk() if queue.policy.is_leaf)
        return list(islice(leaves, count))

    async def send_json(self, request: web.Request, value: object) -> web.StreamResponse:
        return await send(request, self.pacer.over(json_pieces(value)), JSON)

    def _partitions(self, name: str | None) -> list[Partition]:
        return [self.partition(name)] if name else list(self.engine.partitions.values())

    def _job(self, job_id: str) -> tuple[Partition, Job | PastJob]:
        for table in attrgetter("jobs"), attrgetter("past"):
            for partition in self.engine.partitions.values():
                if job := table(partition).get(job_id):
                    return partition, job
        named = self.site.kind == "kubernetes" and "/" not in job_id
        hint = "ids have the form NAMESPACE/APP-ID" if named else "one that ended long ago is forgotten"
        raise Refusal(404, f"There is no job {quoted(job_id)}; {hint}")

    def _node(self, node_id: str) -> tuple[Partition, Node]:
        for partition in self.engine.partitions.values():
            if node := partition.fleet.nodes.get(node_id):
                return partition, node
        raise Refusal(404, f"There is no node {quoted(node_id)}")

    async def _tasks(self, tasks: Iterable[Task], question: params.AboutTasks) -> Page[TaskView]:
        found = list(tasks)
        if question.state:
            found = await self._sift(found, lambda task: task.state == question.state)
        return await self._page(found, question, jobs.task_view)

    async def _sift(self, items: list[T], test: Callable[[T], bool]) -> list[T]:
        kept: list[T] = []
        async for start in self.pacer.over(range(0, len(items), _SIEVE)):
            kept += filter(test, items[start : start + _SIEVE])
        return kept

    async def _page(self, found: Sequence[T], paging: params.Paging, view: Callable[[T], V]) -> Page[V]:
        shown = found[paging.offset : paging.offset + paging.limit]
        return Page([view(item) async for item in self.pacer.over(shown)], len(found), paging.offset)


DESK = web.AppKey("desk", Desk)


def _job_tests(question: params.AboutJobs, endings: Outcomes) -> Iterable[JobTest]:
    if question.user:
        yield lambda job: job.user == question.user
    if question.state == "waiting":
        yield jobs.is_waiting
    elif question.state in ("active", "finished"):
        yield lambda job: (job.state in jobs.ENDED) == (question.state == "finished")
    elif question.state:
        yield lambda job: endings.true_state(job.id, job.state) == question.state
    if question.outcome:
        yield lambda job: (ending := endings.of(job.id)) is not None and ending.outcome == question.outcome
    if question.queue:
        prefix = f"{question.queue.lower()}."
        yield lambda job: f"{jobs.queue_path(job)}.".startswith(prefix)
    for word in question.search.casefold().split()[:_WORDS_SOUGHT]:
        yield partial(_mentions, word)


def _mentions(word: str, job: Job | PastJob) -> bool:
    return word in f"{job.id} {job.user} {jobs.queue_path(job) or ''} {jobs.given_name(job) or ''}".casefold()
