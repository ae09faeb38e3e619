"""What each page shows. The pages use the same queries as `/api/v1`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urlencode

from aiohttp import web
from msgspec import Meta
from msgspec.structs import replace

from moorage.config.names import DEFAULT_PARTITION, ROOT
from moorage.model.quantity import round_quantity
from moorage.model.reasons import AwaitingTurn, Wait
from moorage.model.text import sentences
from moorage.model.text.wording import counted
from moorage.model.views import NodeView, QueueView
from moorage.server.api import params
from moorage.server.api.queries import QUERY_SERVICE, QueryService
from moorage.server.http.responses import read_query, send
from moorage.server.pages import drawing, wording

if TYPE_CHECKING:
    from jinja2 import Environment, Template

Context = dict[str, Any]
ContextBuilder = Callable[[QueryService, web.Request], Awaitable[Context]]

_HERE = Path(__file__).parent
_HTML = "text/html; charset=utf-8"
_PERIODS = ((900, "15 min"), (3600, "1 h"), (86_400, "24 h"), (604_800, "7 d"), (None, "All"))
_REFRESH_SECONDS = 10


class OverviewParams(params.QueueParams, frozen=True, kw_only=True):
    resource: params.Text | None = None
    seconds: params.Duration | None = None


class NodePageParams(params.NodeParams, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=50)] = 24


def routes() -> Iterator[web.RouteDef]:
    for path, template, content in (
        ("/", "queues.html", _queues),
        ("/queues/{queue}", "queues.html", _queues),
        ("/jobs", "jobs.html", _jobs),
        ("/jobs/{job}", "job.html", _job),
        ("/nodes", "nodes.html", _nodes),
        ("/nodes/{node}", "node.html", _node),
        ("/evictions", "evictions.html", _evictions),
    ):
        yield web.get(path, partial(_page, template, content))
    for file in (_HERE / "static").iterdir():
        yield web.get(f"/static/{file.name}", partial(_static, file))


async def error_page(status: int, message: str) -> web.Response:
    page = (await _template("error.html")).render(title=HTTPStatus(status).phrase, message=message)
    return web.Response(text=page, headers={"Content-Type": _HTML})


async def _static(file: Path, request: web.Request) -> web.StreamResponse:
    return web.FileResponse(file, headers={"Cache-Control": "no-cache"})


async def _page(template: str, content: ContextBuilder, request: web.Request) -> web.StreamResponse:
    service = request.app[QUERY_SERVICE]
    now = service.runtime.now()
    version = f'"{service.observer.version}-{now // _REFRESH_SECONDS:.0f}"'
    if request.headers.get("If-None-Match") == version:
        return web.Response(status=304)
    shown = await content(service, request)
    chunks = (await _template(template)).generate(
        shown,
        driver=service.driver,
        clock=wording.Clock(now),
        colour=drawing.Palette(service.first_leaves(drawing.COLOURS)),
        here=partial(_current_url, request),
        filtered=any(request.query.values()),
    )
    return await send(request, (chunk.encode() async for chunk in service.pacer.over(chunks)), _HTML, {"ETag": version})


async def _queues(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, OverviewParams)
    partition = service.partition(query.partition)
    name, under = partition.name, request.match_info.get("queue", ROOT)
    page = await service.queues(replace(query, partition=name, under=under))
    top = (await service.queues(params.QueueParams(partition=name, under=under)) if page.offset else page).items[0]
    resources = drawing.main_resources(top.used, top.pending, offered=partition.capacity)[:6]
    resource = query.resource or next((each for each in resources if each in top.used), next(iter(resources), ""))
    samples = await service.usage(params.TimelineParams(partition=name, seconds=query.seconds))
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
        "periods": _PERIODS,
        "chart": drawing.use_over_time(samples, top.path, resource, start, now),
    }


async def _jobs(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, params.JobParams)
    return {"query": query, "page": await service.jobs(query)}


async def _job(service: QueryService, request: web.Request) -> Context:
    query, job = read_query(request, params.TaskParams), request.match_info["job"]
    view, explanation = await service.job(job), await service.explanation(job)
    return {
        "query": query,
        "job": view,
        "explanation": explanation,
        "details": [_details(wait, wording.Clock(explanation.at)) for wait in explanation.waits[:1]],
        "page": await service.tasks_of_job(job, query),
        "evictions": await service.evictions(params.EvictionParams(job=job, limit=5)),
    }


def _details(wait: Wait, clock: wording.Clock) -> str:
    """All that is said of a wait but its cause and its start, which the page sets apart."""
    cause = sentences.describe(wait.cause, clock.at)
    return sentences.describe_wait(replace(wait, expected_start=None), clock.at).removeprefix(cause)


async def _nodes(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, NodePageParams)
    return {"query": query, "page": await service.nodes(query)}


async def _node(service: QueryService, request: web.Request) -> Context:
    query, node = read_query(request, params.TaskParams), request.match_info["node"]
    return {"query": query, "node": await service.node(node), "page": await service.tasks_on_node(node, query)}


async def _evictions(service: QueryService, request: web.Request) -> Context:
    query = read_query(request, params.EvictionParams)
    return {"query": query, "page": await service.evictions(query)}


def _segment(text: str) -> str:
    return quote(text, safe="")


def _url(path: str, /, **query: object) -> str:
    words = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{words}" if words else path


def _current_url(request: web.Request, **changes: object) -> str:
    return _url(request.rel_url.raw_path, **{**request.query, **changes})


def _queue_url(path: str, partition: str) -> str:
    page = "/" if path == ROOT else f"/queues/{_segment(path)}"
    return _url(page, partition=partition != DEFAULT_PARTITION and partition)


def _jobs_url(queue: QueueView, state: str | None = None) -> str:
    return _url(
        "/jobs",
        queue=queue.path != ROOT and queue.path,
        state=state,
        partition=queue.partition != DEFAULT_PARTITION and queue.partition,
    )


def _queues_on(nodes: Iterable[NodeView]) -> list[str]:
    holders = [
        *(holder for node in nodes for numa in node.numa for holder in numa.holders),
        *(holder for node in nodes for device in node.devices for holder in device.holders),
    ]
    return sorted({holder.queue for holder in holders if holder.queue})


async def _template(name: str) -> "Template":
    """Most servers on a host never show a page, so the templates are compiled on first use, and off the loop."""
    templates = _templates() if _templates.cache_info().currsize else await asyncio.to_thread(_templates)
    return templates.get_template(name)


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, FileSystemLoader

    templates = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        segment=_segment,
        quantity=round_quantity,
        label=wording.label,
        amounts=wording.amounts,
        counted=counted,
        plain_state=wording.plain_state,
    )
    templates.globals.update(
        describe=sentences.describe,
        describe_wait=sentences.describe_wait,
        describe_eviction=sentences.describe_eviction,
        its_turn=AwaitingTurn(),
        gauge=drawing.gauge,
        main_resources=drawing.main_resources,
        sockets_of=drawing.sockets_of,
        queues_on=_queues_on,
        queue_url=_queue_url,
        jobs_url=_jobs_url,
    )
    for name in templates.list_templates():
        templates.get_template(name)
    return templates
