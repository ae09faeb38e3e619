"""What each page shows. The pages use the same queries as `/api/v1`."""

from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from aiohttp import web
from msgspec import Meta
from msgspec.structs import asdict, replace

from moorage.accounting.database import HistoryError
from moorage.config.names import ROOT
from moorage.model.events import Outcome
from moorage.model.history import Text
from moorage.model.quantity import MEMORY, VCORE
from moorage.model.reasons import Cause, JobState, Wait
from moorage.model.text import sentences
from moorage.model.text.usage import usage_notes
from moorage.model.views import Page
from moorage.runtime.forked import Busy
from moorage.server.api import params
from moorage.server.api.node_lists import ListedNode, gpu_models, list_nodes, select_nodes
from moorage.server.api.queries import QueryService
from moorage.server.http.parameters import read_query
from moorage.server.pages import drawing, wording

Context = dict[str, Any]

_CHART_PERIODS = ((900, "15 min"), (3600, "1 h"), (86_400, "24 h"), (604_800, "7 d"), (None, "All"))
_USAGE_PERIODS = (
    ("today", "Today"),
    ("7d", "Last 7 days"),
    ("30d", "Last 30 days"),
    ("this-month", "This month"),
    ("last-month", "Last month"),
    ("all", "All time"),
)
_JOB_STATES = ("waiting", "running", "finished", *get_args(Outcome), "rejected")
_NODE_STATES = (
    ("", "Any state"),
    ("schedulable", "Schedulable"),
    ("cordoned", "Cordoned"),
    ("failed-gpu", "GPU failed"),
)
_NODE_ORDERS = (
    ("", "By name"),
    ("free-gpus", "Most free GPUs"),
    ("free-cpus", "Most free CPUs"),
    ("free-memory", "Most free memory"),
    ("tasks", "Most tasks"),
)
_MAX_CELLS = 2500


class OverviewParams(params.QueueParams, frozen=True, kw_only=True):
    resource: Text | None = None
    seconds: params.Duration | None = None


class JobsPageParams(params.JobParams, frozen=True, kw_only=True):
    state: JobState | Outcome | Literal["waiting", "active", "finished"] | None = None  # type: ignore[assignment]


class JobPageParams(params.TaskParams, frozen=True, kw_only=True):
    attempts: Annotated[int, Meta(ge=0, le=2**31)] = 0


class NodesPageParams(params.NodeParams, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=50)] = 24


class UsagePageParams(params.UsageParams, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


async def queues(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, OverviewParams)
    partition = service.partition(query.partition)
    name, under = partition.name, request.match_info.get("queue", ROOT)
    page = await service.queues(replace(query, partition=name, under=under))
    top = partition.queue_view(service.queue(partition, under))
    samples = await service.usage(params.TimelineParams(partition=name, seconds=query.seconds))
    resources = drawing.main_resources(top.used, top.pending, offered=partition.capacity)[:6]
    ever_used = set(top.used).union(*{sample.used.get(top.path, ()) for sample in samples})
    resource = query.resource or next((each for each in resources if each in ever_used), next(iter(resources), ""))
    now = service.runtime.now()
    start = now - query.seconds if query.seconds else min(samples[0].at if samples else now, now - 1)
    return {
        "query": query,
        "partition": {"name": name, "capacity": partition.capacity, "nodes": partition.node_count},
        "partitions": [(each.name, each.name) for each in service.engine.policy.partitions],
        "top": top,
        "page": page,
        "resources": resources,
        "resource": resource,
        "resource_choices": [(each, wording.label(each)) for each in resources],
        "periods": _CHART_PERIODS,
        "chart": drawing.use_over_time(samples, top.path, resource, start, now),
    }


async def jobs(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, JobsPageParams)
    # The API's state `failed` takes in every outcome but `completed`. Here each outcome can be chosen by itself.
    is_outcome = query.state in get_args(Outcome) and query.state != "completed"
    by_outcome: Context = {"state": None, "outcome": query.state} if is_outcome else {}
    page = await service.jobs(params.JobParams(**asdict(query) | by_outcome))
    causes: dict[str, Cause] = {}
    with suppress(Busy):
        causes = await service.explainer.causes([job.id for job in page.items if job.waiting])
    states = [("", "Any state"), *((state, wording.state_name(state)) for state in _JOB_STATES)]
    return {"query": query, "page": page, "causes": causes, "states": states}


async def job(service: QueryService, request: web.Request) -> Context:
    query, job_id = read_query(request, JobPageParams), request.match_info["job"]
    report = await service.job(job_id)
    explanation, awaits_start = await service.explanation_at_once(job_id) if report.ended is None else (None, False)
    context: Context = {
        "query": query,
        "job": report,
        "explanation": explanation,
        "awaits_start": awaits_start,
        "details": explanation and [_details(wait, wording.Clock(explanation.at)) for wait in explanation.waits[:1]],
        "page": await service.tasks_of_job(job_id, query),
    }
    if not service.history.warning:
        with suppress(HistoryError):
            context["attempts"] = await service.attempts(
                job_id, params.Paging(offset=query.attempts, limit=query.limit)
            )
            context["evictions"] = await service.evictions(params.EvictionParams(job=job_id, limit=5))
    return context


def _details(wait: Wait, clock: wording.Clock) -> str:
    """The description of a wait without its cause and its expected start, which the page shows separately."""
    cause = sentences.describe(wait.cause, clock.at)
    return sentences.describe_wait(replace(wait, expected_start=None), clock.at).removeprefix(cause)


async def nodes(service: QueryService, request: web.Request) -> Context:
    query, pacer = read_query(request, NodesPageParams), service.pacer
    partitions = service.all_or_one(query.partition)
    everything = await list_nodes(partitions, pacer)
    found, models = await select_nodes(everything, query, pacer), gpu_models(everything)
    free = [listed.node.free async for listed in pacer.over(everything) if listed.node.schedulable]
    sizes = sorted({size for model in models for size in model.nodes_by_free if size} | {1})
    return {
        "query": query,
        "page": await pacer.page(found, query.offset, query.limit, ListedNode.view),
        "node_count": len(everything),
        "cordoned": len(everything) - len(free),
        "free_resources": [
            (name, sum(max(0, each.get(name, 0)) for each in free), sum(p.capacity.get(name, 0) for p in partitions))
            for name in (VCORE, MEMORY)
        ],
        "models": models,
        "cells": [drawing.node_cell(listed) async for listed in pacer.over(found[:_MAX_CELLS])],
        "model_choices": [("", "Any model"), *((model.model, model.model) for model in models)],
        "free_choices": [("", "Free or not"), *((size, f"{size} or more free") for size in sizes)],
        "state_choices": _NODE_STATES,
        "orders": _NODE_ORDERS,
    }


async def node(service: QueryService, request: web.Request) -> Context:
    query, node_id = read_query(request, params.TaskParams), request.match_info["node"]
    return {"query": query, "node": await service.node(node_id), "page": await service.tasks_on_node(node_id, query)}


async def evictions(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, params.EvictionParams)
    return {"query": query, "page": await service.evictions(query)}


async def usage(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, UsagePageParams)
    report = await service.usage_totals(query)
    default = "all" if service.driver.kind == "simulation" or query.since or query.until else "30d"
    return {
        "query": query,
        "report": report,
        "page": Page(report.rows, query.offset + len(report.rows) + report.more, query.offset, not report.more),
        "notes": usage_notes(report),
        "unit": "GPU" if report.total.gpu_hours else "CPU",
        "periods": [("" if value == default else value, text) for value, text in _USAGE_PERIODS],
    }
