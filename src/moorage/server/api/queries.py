"""Read-only queries of the engine and its history. The async methods' docstrings are their summaries in `/api/v1`."""

import uuid
from collections import Counter
from functools import partial
from itertools import islice

from aiohttp import web
from msgspec.structs import replace

from moorage.accounting import lookup
from moorage.accounting.history import History
from moorage.config.names import ROOT, path_error
from moorage.engine.views.jobs import find_job
from moorage.engine.views.nodes import NodeReader
from moorage.engine.views.partitions import PartitionReader, read_partitions
from moorage.engine.views.queues import QueueReader
from moorage.engine.views.tasks import TaskReader
from moorage.model.decisions import Preempt
from moorage.model.errors import quoted
from moorage.model.events import Submit
from moorage.model.history import TraceCursor, TracePart, TraceQuery, UsageQuery, UsageReport
from moorage.model.reasons import Explanation, JobState
from moorage.model.text.periods import read_period
from moorage.model.views import (
    Attempt,
    ConfigPreview,
    DryRun,
    GpuModelView,
    JobPage,
    JobReport,
    NodeView,
    Page,
    PartitionView,
    QueueView,
    Sample,
    TaskView,
)
from moorage.runtime import whatif
from moorage.runtime.loop import Runtime
from moorage.server.api import params
from moorage.server.api.job_lists import JobLists
from moorage.server.api.node_lists import ListedNode, gpu_models, list_nodes, select_nodes
from moorage.server.http.responses import JSON, HttpError, Pacer, json_chunks, send
from moorage.server.http.settings import DriverInfo
from moorage.server.telemetry.observer import Observer


class QueryService:
    def __init__(self, runtime: Runtime, driver: DriverInfo, observer: Observer, history: History) -> None:
        self.runtime, self.engine, self.driver = runtime, runtime.engine, driver
        self.observer, self.history = observer, history
        self.pacer = Pacer()
        self.job_lists = JobLists(runtime, history, self.pacer)
        self.explainer = whatif.Explainer(runtime)
        self.instance = str(uuid.uuid4())
        self.started = 0.0 if driver.kind == "simulation" else runtime.now()
        self.streaming_to: list[str | None] = []

    async def warnings(self) -> list[str]:
        """What needs an operator's attention, such as a refused configuration or an unavailable history."""
        found, refusal = [line for source in self.runtime.warnings for line in source()], self.observer.config_error
        if refusal and self.driver.kind == "simulation":  # A live driver reports its own, with the file's name.
            found.append(f"The latest configuration was refused: {refusal}")
        return [*found, self.history.warning] if self.history.warning else found

    async def partitions(self) -> list[PartitionView]:
        """The totals of each partition."""
        return [partition.view() for partition in read_partitions(self.engine)]

    async def queues(self, query: params.QueueParams) -> Page[QueueView]:
        """Queues with their use, guarantee and maximum, each after its parent."""
        found = [
            (partition, queue)
            for partition in (
                self.all_or_one(query.partition) if query.under == ROOT else [self.partition(query.partition)]
            )
            for queue in self.queue(partition, query.under).walk_by_name()
        ]
        return await self.pacer.page(found, query.offset, query.limit, lambda each: each[0].queue_view(each[1]))

    async def usage(self, query: params.TimelineParams) -> list[Sample]:
        """Use by queue over time, oldest first. Each sample holds until the next."""
        since = self.runtime.now() - query.seconds if query.seconds else 0
        return await self.history.timeline(self.partition(query.partition).name, since)

    async def usage_totals(self, query: params.UsageParams) -> UsageReport:
        """GPU-hours, CPU-hours, memory, waits and the hours lost to preemption in a period, by user, queue or job."""
        since, until = self._period(query)
        wanted = UsageQuery(since=since, until=until, user=query.user, queue=query.queue, by=query.by)
        return await self.history.usage(replace(wanted, offset=query.offset, limit=query.limit))

    async def usage_trace(self, query: params.TraceParams) -> TracePart:
        """A part of the period's jobs as a workload. For the next, give its `next` as `after_time` and `after_job`."""
        since, until = self._period(query)
        after = None if query.after_time is None else TraceCursor(query.after_time, query.after_job)
        wanted = TraceQuery(since=since, until=until, user=query.user, queue=query.queue, nodes=query.nodes)
        return await self.history.trace(replace(wanted, after=after))

    async def jobs(self, query: params.JobParams) -> JobPage:
        """Active jobs from the newest, then those that have ended from the latest."""
        return await self.job_lists.page(query, self.all_or_one(query.partition))

    async def job(self, job: str) -> JobReport:
        """One job, active or ended."""
        if report := await self.job_lists.find(job):
            peak_memory, cpu_seconds = self.runtime.measured(job)
            return replace(report, peak_memory=peak_memory, cpu_seconds=cpu_seconds)
        is_bare = self.driver.kind == "kubernetes" and "/" not in job
        hint = "ids begin with NAMESPACE/" if is_bare else "one that ended before the history began is not known"
        raise HttpError(404, f"There is no job {quoted(job)}; {hint}")

    async def tasks_of_job(self, job: str, query: params.TaskParams) -> Page[TaskView]:
        """A job's tasks that have not ended."""
        if not (reader := find_job(self.engine, job)):
            await self.job(job)
        return await self._tasks(reader.tasks() if reader else [], query)

    async def attempts(self, job: str, query: params.Paging) -> Page[Attempt]:
        """Each run of a job's tasks: the failed ones first, then from the latest."""
        page = await self.history.read(partial(lookup.attempts, job_id=job, offset=query.offset, limit=query.limit))
        if not page.total and not find_job(self.engine, job):
            await self.job(job)
        return page

    async def explanation(self, job: str) -> Explanation:
        """Why a job waits and when it should start, or what became of it. Amounts in causes are thousandths."""
        return await self._or_outcome(job, await self.explainer.explain(job))

    async def explanation_at_once(self, job: str) -> tuple[Explanation, bool]:
        """With whether the expected start is yet to come. A simulation's pages do not ask again, so they wait."""
        if self.driver.kind == "simulation":
            return await self.explanation(job), False
        explanation, is_incomplete = await self.explainer.explain_at_once(job)
        return await self._or_outcome(job, explanation), is_incomplete

    async def _or_outcome(self, job: str, explanation: Explanation | None) -> Explanation:
        if explanation and (explanation.running or explanation.waiting):
            return explanation
        report = await self.job(job)
        explanation = explanation or Explanation(job, self.runtime.now(), report.state, report.queue)
        return replace(explanation, state=report.state, message=report.message)

    async def nodes(self, query: params.NodeParams) -> Page[NodeView]:
        """Nodes, with who holds their devices and CPUs."""
        found = await select_nodes(await list_nodes(self.all_or_one(query.partition), self.pacer), query, self.pacer)
        return await self.pacer.page(found, query.offset, query.limit, ListedNode.view)

    async def gpus(self, query: params.PartitionParams) -> list[GpuModelView]:
        """Free GPUs by model, and the nodes counted by how many whole GPUs each has free."""
        return gpu_models(await list_nodes(self.all_or_one(query.partition), self.pacer))

    async def node(self, node: str) -> NodeView:
        """One node."""
        partition, reader = self._node(node)
        return partition.node_view(reader)

    async def tasks_on_node(self, node: str, query: params.TaskParams) -> Page[TaskView]:
        """The tasks that hold resources on a node."""
        return await self._tasks(self._node(node)[1].tasks(), query)

    async def evictions(self, query: params.EvictionParams) -> Page[Preempt]:
        """Evictions with their causes, from the latest."""
        return await self.history.read(
            partial(lookup.evictions, job_id=query.job, offset=query.offset, limit=query.limit)
        )

    async def preview_config(self, body: str, query: params.PreviewParams) -> ConfigPreview:
        """What loading the queues.yaml in the body would start, delay and evict."""
        return await whatif.preview_config(self.runtime, body, query.horizon)

    async def preview_job(self, body: Submit, query: params.PreviewParams) -> DryRun:
        """Where and when the job in the body, a line of a workload, would start if it were submitted now."""
        return await whatif.dry_run(self.runtime, body, query.horizon)

    def count_states(self, partition: PartitionReader) -> Counter[JobState]:
        # Scheduling waits for this, and the clusters with the most jobs have no outcomes to look up.
        if self.runtime.outcomes.is_empty():
            return partition.job_states() + partition.job_states(past=True)
        return Counter(map(self.job_lists.state_of, partition.live_jobs() + partition.past_jobs()))

    def partition(self, name: str | None) -> PartitionReader:
        name = name or self.engine.policy.main_partition.name
        for partition in read_partitions(self.engine):
            if partition.name.lower() == name.lower():
                return partition
        raise HttpError(404, "Partition not found")

    def all_or_one(self, partition: str | None) -> list[PartitionReader]:
        return [self.partition(partition)] if partition else read_partitions(self.engine)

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

    def _period(self, query: params.PeriodParams) -> tuple[float, float]:
        period = query.period or ("all" if self.driver.kind == "simulation" else None)
        return read_period(period, query.since, query.until, self.runtime.now())

    def _node(self, node_id: str) -> tuple[PartitionReader, NodeReader]:
        for partition in read_partitions(self.engine):
            if node := partition.node(node_id):
                return partition, node
        raise HttpError(404, f"There is no node {quoted(node_id)}")

    async def _tasks(self, tasks: list[TaskReader], query: params.TaskParams) -> Page[TaskView]:
        if query.state:
            tasks = await self.pacer.filter(tasks, lambda task: task.state == query.state)
        return await self.pacer.page(tasks, query.offset, query.limit, TaskReader.view)


QUERY_SERVICE = web.AppKey("query_service", QueryService)
