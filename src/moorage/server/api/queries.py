"""Read-only queries of the engine. The docstrings of the async methods are their summaries in `/api/v1`."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from aiohttp import web
from msgspec.structs import replace

from moorage.config.names import ROOT, path_error
from moorage.engine.views.jobs import ENDED, JobReader, find_job
from moorage.engine.views.nodes import NodeReader
from moorage.engine.views.partitions import PartitionReader, read_partitions
from moorage.engine.views.queues import QueueReader
from moorage.engine.views.tasks import TaskReader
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
from moorage.server.http.responses import JSON, HttpError, Pacer, json_chunks, send
from moorage.server.http.settings import DriverInfo
from moorage.server.telemetry.observer import Observer
from moorage.server.telemetry.timeline import Sample

T = TypeVar("T")
V = TypeVar("V")
JobFilter = Callable[[JobReader], bool]

_FILTER_BATCH = 2000
_MAX_SEARCH_WORDS = 10


class QueryService:
    def __init__(self, runtime: Runtime, driver: DriverInfo, observer: Observer) -> None:
        self.runtime, self.engine, self.driver, self.observer = runtime, runtime.engine, driver, observer
        self.pacer = Pacer()
        self.instance = str(uuid.uuid4())
        self.started = 0.0 if driver.kind == "simulation" else runtime.now()
        self.streaming_to: list[str | None] = []
        self._explainer = whatif.Explainer(runtime)

    async def partitions(self) -> list[PartitionView]:
        """The totals of each partition."""
        return [partition.view() for partition in read_partitions(self.engine)]

    async def queues(self, query: params.QueueParams) -> Page[QueueView]:
        """Queues with their use, guarantee and maximum, each after its parent."""
        partitions = self._partitions(query.partition) if query.under == ROOT else [self.partition(query.partition)]
        found = [(partition, queue) for partition in partitions for queue in self.queue(partition, query.under).walk()]
        return await self._page(found, query, lambda each: each[0].queue_view(each[1]))

    async def usage(self, query: params.TimelineParams) -> list[Sample]:
        """Use by queue over time, oldest first. Each sample holds until the next."""
        self.observer.sample()
        timeline = self.observer.timelines.get(self.partition(query.partition).name)
        return timeline.since(self.runtime.now() - query.seconds if query.seconds else 0) if timeline else []

    async def jobs(self, query: params.JobParams) -> Page[JobReport]:
        """Live jobs from the newest, then those that have ended."""
        partitions = self._partitions(query.partition)
        found = [job for each in partitions for job in reversed([*each.past_jobs(), *each.live_jobs()])]
        for matches in _job_filters(query, self.runtime.outcomes):
            found = await self._filter(found, matches)
        return await self._page(found, query, self.report)

    async def job(self, job: str) -> JobReport:
        """One job, live or lately ended."""
        return self.report(self._job(job))

    async def tasks_of_job(self, job: str, query: params.TaskParams) -> Page[TaskView]:
        """A job's tasks that have not ended."""
        return await self._tasks(self._job(job).tasks(), query)

    async def explanation(self, job: str) -> Explanation:
        """Why a job waits and when it should start, or what became of it. Amounts in causes are thousandths."""
        record = self._job(job)
        if explanation := await self._explainer.explain(job):
            if self.runtime.outcomes.of(job):
                ended = self.report(record)
                return replace(explanation, state=ended.state, message=ended.message)
            return explanation
        raise HttpError(404, f"Job {quoted(job)} has just been forgotten")

    async def nodes(self, query: params.NodeParams) -> Page[NodeView]:
        """Nodes by name, with who holds their devices and CPUs."""
        partitions = self._partitions(query.partition)
        found = [(partition, node) for partition in partitions for node in partition.nodes()]
        label, is_label, value = query.search.strip().partition("=")
        if is_label:
            found = [each for each in found if each[1].labels.get(label) == value]
        elif part := label.casefold():
            found = [each for each in found if part in each[1].id.casefold()]
        return await self._page(found, query, lambda each: each[0].node_view(each[1]))

    async def node(self, node: str) -> NodeView:
        """One node."""
        partition, record = self._node(node)
        return partition.node_view(record)

    async def tasks_on_node(self, node: str, query: params.TaskParams) -> Page[TaskView]:
        """The tasks that hold resources on a node."""
        return await self._tasks(self._node(node)[1].tasks(), query)

    async def evictions(self, query: params.EvictionParams) -> Page[Preempt]:
        """Evictions with their causes, from the latest."""
        found = [*reversed(self.observer.evictions)]
        if query.job:
            found = [eviction for eviction in found if query.job in (eviction.job, eviction.for_job)]
        return await self._page(found, query, lambda eviction: eviction)

    async def preview_config(self, body: str, query: params.PreviewParams) -> ConfigPreview:
        """What loading the queues.yaml in the body would start, delay and evict."""
        return await whatif.preview_config(self.runtime, body, query.horizon)

    async def preview_job(self, body: Submit, query: params.PreviewParams) -> DryRun:
        """Where and when the job in the body, a line of a workload, would start if it were submitted now."""
        return await whatif.dry_run(self.runtime, body, query.horizon)

    def report(self, job: JobReader) -> JobReport:
        return report(job.view(), self.runtime.outcomes)

    def state_of(self, job: JobReader) -> JobState:
        return self.runtime.outcomes.true_state(job.id, job.state)

    def count_states(self, partition: PartitionReader) -> Counter[JobState]:
        # Scheduling waits for this, and the clusters with the most jobs have no outcomes to look up.
        if self.runtime.outcomes.is_empty():
            return partition.job_states() + partition.job_states(past=True)
        return Counter(map(self.state_of, partition.live_jobs() + partition.past_jobs()))

    def partition(self, name: str | None) -> PartitionReader:
        name = name or self.engine.policy.main_partition.name
        for partition in read_partitions(self.engine):
            if partition.name.lower() == name.lower():
                return partition
        raise HttpError(404, "Partition not found")

    def queue(self, partition: PartitionReader, path: str) -> QueueReader:
        if error := path_error(path):
            raise HttpError(400, error)
        if (queue := partition.queue(path.lower())) is None:
            raise HttpError(404, "Queue not found")
        return queue

    def first_leaves(self, count: int) -> list[str]:
        leaves = (queue.path for queue in self.partition(None).root.walk() if queue.policy.is_leaf)
        return list(islice(leaves, count))

    async def send_json(self, request: web.Request, value: object) -> web.StreamResponse:
        return await send(request, self.pacer.over(json_chunks(value)), JSON)

    def _partitions(self, name: str | None) -> list[PartitionReader]:
        return [self.partition(name)] if name else read_partitions(self.engine)

    def _job(self, job_id: str) -> JobReader:
        if job := find_job(self.engine, job_id):
            return job
        named = self.driver.kind == "kubernetes" and "/" not in job_id
        hint = "ids have the form NAMESPACE/APP-ID" if named else "one that ended long ago is forgotten"
        raise HttpError(404, f"There is no job {quoted(job_id)}; {hint}")

    def _node(self, node_id: str) -> tuple[PartitionReader, NodeReader]:
        for partition in read_partitions(self.engine):
            if node := partition.node(node_id):
                return partition, node
        raise HttpError(404, f"There is no node {quoted(node_id)}")

    async def _tasks(self, found: list[TaskReader], query: params.TaskParams) -> Page[TaskView]:
        if query.state:
            found = await self._filter(found, lambda task: task.state == query.state)
        return await self._page(found, query, TaskReader.view)

    async def _filter(self, items: list[T], matches: Callable[[T], bool]) -> list[T]:
        kept: list[T] = []
        async for start in self.pacer.over(range(0, len(items), _FILTER_BATCH)):
            kept += filter(matches, items[start : start + _FILTER_BATCH])
        return kept

    async def _page(self, found: Sequence[T], paging: params.Paging, view: Callable[[T], V]) -> Page[V]:
        shown = found[paging.offset : paging.offset + paging.limit]
        return Page([view(item) async for item in self.pacer.over(shown)], len(found), paging.offset)


QUERY_SERVICE = web.AppKey("query_service", QueryService)


def _job_filters(query: params.JobParams, outcomes: Outcomes) -> Iterable[JobFilter]:
    if query.user:
        yield lambda job: job.user == query.user
    if query.state == "waiting":
        yield lambda job: job.is_waiting
    elif query.state in ("active", "finished"):
        yield lambda job: (job.state in ENDED) == (query.state == "finished")
    elif query.state:
        yield lambda job: outcomes.true_state(job.id, job.state) == query.state
    if query.outcome:
        yield lambda job: (result := outcomes.of(job.id)) is not None and result.outcome == query.outcome
    if query.queue:
        prefix = f"{query.queue.lower()}."
        yield lambda job: f"{job.queue}.".startswith(prefix)
    for word in query.search.casefold().split()[:_MAX_SEARCH_WORDS]:
        yield partial(_mentions, word)


def _mentions(word: str, job: JobReader) -> bool:
    return word in f"{job.id} {job.user} {job.queue or ''} {job.tags.get('name', '')}".casefold()
