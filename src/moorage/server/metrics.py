"""Prometheus metrics, under YuniKorn's names where it has them.

Gauges are read from the engine when they are scraped, so a queue that is gone leaves no series behind.
"""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from itertools import accumulate
from typing import Any, get_args

from aiohttp import web
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from moorage.engine.engine import Engine
from moorage.engine.views.partitions import PartitionReader, read_partitions
from moorage.model.decisions import EvictionCause
from moorage.model.quantity import UNIT, VCORE
from moorage.model.reasons import JobState
from moorage.server.api.queries import QUERY_SERVICE
from moorage.server.http.responses import send
from moorage.server.telemetry.counters import Counters, Histogram
from moorage.server.yunikorn.formats import BUCKETS, bucket

MAX_QUEUES = 1000
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_RANGES = ("[0,10%]", *(f"({tenth}0%,{tenth + 1}0%]" for tenth in range(1, BUCKETS)))
_LIVE_STATES: tuple[JobState, ...] = ("new", "accepted", "running", "completing")
_SCHEDULER = "yunikorn_scheduler"

Labels = tuple[str, ...]


async def scrape(request: web.Request) -> web.StreamResponse:
    service = request.app[QUERY_SERVICE]
    snapshot = _Snapshot(service.engine, service.observer.counters)
    await service.pacer.run(snapshot.take())
    # Thousands of series take too long to write on the loop, and the snapshot no longer touches the engine.
    text = await asyncio.to_thread(generate_latest, snapshot)
    return await send(request, service.pacer.over([text]), _TEXT)


class _Snapshot(Collector):
    def __init__(self, engine: Engine, counters: Counters) -> None:
        self._engine, self._counters = engine, counters
        self._jobs = Counter[str]()
        self._nodes = Counter[str]()
        self._node_use: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._free, self._stranded = Counter[str](), Counter[str]()
        self._queue_jobs, self._queue_ends, self._queue_waiting = (
            Counter[Labels](),
            Counter[Labels](),
            Counter[Labels](),
        )
        self._queue_amounts: defaultdict[Labels, float] = defaultdict(float)
        self._queue_tasks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._counted: list[Metric] = []

    def take(self) -> Iterator[None]:
        """Read the engine in small steps."""
        for partition in read_partitions(self._engine):
            self._jobs.update(partition.job_states())
            yield
            yield from self._read_nodes(partition)
            yield from self._read_queues(partition)
        self._counted = list(_counted(self._counters, self._jobs, self._nodes))

    def _read_nodes(self, partition: PartitionReader) -> Iterator[None]:
        nodes = partition.nodes()
        self._nodes.update(active=len(nodes), draining=sum(not node.schedulable for node in nodes))
        for capacity, used, free, count in partition.node_loads():
            for name, whole in capacity.items():
                if whole:
                    self._node_use[name][bucket(used.get(name, 0), whole)] += count
                    unused = max(0, free.get(name, 0))
                    self._free[name] += count * unused
                    self._stranded[name] += count * unused if unused < whole else 0
            yield

    def _read_queues(self, partition: PartitionReader) -> Iterator[None]:
        for queue in sorted(partition.root.walk(), key=lambda queue: not queue.managed)[:MAX_QUEUES]:
            view, path = partition.queue_view(queue), queue.path
            self._queue_waiting[path,] += view.waiting_tasks
            self._queue_amounts[path, "apps", "maxRunningApps"] += view.max_jobs
            idle = dict.fromkeys(view.guaranteed.keys() | view.max.keys(), 0)
            by_state: dict[str, Mapping[str, int]] = {
                "guaranteed": view.guaranteed,
                "max": view.max,
                "allocated": idle | {**view.used},
                "pending": idle | {**view.pending},
                "preempting": partition.terminating(queue),
            }
            for state, amounts in by_state.items():
                for name, amount in amounts.items():
                    self._queue_amounts[path, name, state] += amount if name == VCORE else amount / UNIT
            if view.leaf:
                states = queue.job_states()
                ends = self._counters.queues.get(queue, Counter())
                self._queue_jobs.update({(path, state): states[state] for state in _LIVE_STATES})
                self._queue_ends.update({(path, state): ends[state] for state in ("completed", "failed")})
                if queue.managed:
                    self._queue_tasks[_metric_name(path)].update(allocated=ends["allocated"], released=ends["released"])
            yield

    def collect(self) -> Iterator[Metric]:
        yield from self._counted
        yield _gauge("yunikorn_queue_app", "Live jobs.", ("queue", "state"), self._queue_jobs)
        yield _gauge("yunikorn_queue_app_total", "Jobs that have ended.", ("queue", "state"), self._queue_ends)
        yield _gauge(
            "yunikorn_queue_resource", "vcore is in millicores.", ("queue", "resource", "state"), self._queue_amounts
        )
        for word, tasks in self._queue_tasks.items():
            yield _gauge(f"yunikorn_{word}_queue_container", "Tasks started and ended.", ("state",), _single(tasks))
        for word, counts in {_metric_name(name): counts for name, counts in self._node_use.items()}.items():
            by_range = {(label,): counts[tenth] for tenth, label in enumerate(_RANGES)}
            yield _gauge(f"{_SCHEDULER}_{word}_node_usage_total", "Nodes by use.", ("range",), by_range)
        yield _gauge("moorage_queue_waiting_tasks", "Tasks in line.", ("queue",), self._queue_waiting)
        yield _gauge(
            "moorage_fragmentation_ratio",
            "The part of what is free that lies on partly used nodes.",
            ("resource",),
            {(name,): self._stranded[name] / free if free else 0 for name, free in self._free.items()},
        )
        yield _gauge("moorage_build_info", "Always 1.", ("version",), {(version("moorage"),): 1})
        yield from ProcessCollector(registry=None).collect()


def _counted(counters: Counters, live_jobs: Counter[str], nodes: Counter[str]) -> Iterator[Metric]:
    jobs = counters.jobs
    submissions = {"new": jobs["new"], "accepted": jobs["new"], "rejected": jobs["rejected"]}
    yield _counter(f"{_SCHEDULER}_application_submission", "Jobs submitted.", "result", submissions)
    states = _chosen(live_jobs + jobs, "running", "completing", "completed", "failed")
    yield _gauge(f"{_SCHEDULER}_application_total", "Live jobs, and all that have ended.", ("state",), _single(states))
    tasks = _chosen(counters.tasks, "allocated", "released", "error")
    yield _counter(f"{_SCHEDULER}_container_allocation_attempt", "Tasks started, ended and lost.", "state", tasks)
    nodes_by_state = _chosen(nodes + counters.nodes, "active", "draining", "failed", "decommissioned")
    yield _gauge(
        f"{_SCHEDULER}_node", "Nodes. Those that are draining are active too.", ("state",), _single(nodes_by_state)
    )
    for name, help_text, histogram in (
        ("scheduling_latency", "a slice of scheduling", counters.slices),
        ("scheduling_cycle", "a slice of scheduling", counters.slices),
        ("trynode_latency", "a slice, for each task that it started", counters.starts),
        ("trypreemption_latency", "a slice that evicted", counters.preemptions),
    ):
        yield _histogram(f"{_SCHEDULER}_{name}_milliseconds", f"Seconds, despite the name, of {help_text}.", histogram)
    yield _histogram("moorage_task_wait_seconds", "From a task's submission or eviction to its start.", counters.waits)
    causes = _chosen(counters.evictions, *get_args(EvictionCause))
    yield _counter("moorage_evictions", "Tasks evicted.", "cause", causes)
    aligned = {"true": counters.aligned[True], "false": counters.aligned[False]}
    yield _counter("moorage_numa_placements", "Starts, by whether they span the fewest NUMA nodes.", "aligned", aligned)


def _chosen(counts: Counter[str], *names: str) -> dict[str, int]:
    return {name: counts[name] for name in names}


def _single(values: Mapping[str, int]) -> dict[Labels, int]:
    return {(label,): value for label, value in values.items()}


def _metric_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name)


def _gauge(name: str, help_text: str, labels: Labels, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(name, help_text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _counter(name: str, help_text: str, label: str, values: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(name, help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histogram(name: str, help_text: str, histogram: Histogram) -> Metric:
    bounds = [*(f"{bound:g}" for bound in histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(name, help_text, buckets, histogram.total)
