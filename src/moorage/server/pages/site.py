"""What each page shows. The pages ask the same desk as `/api/v1` does."""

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
from moorage.server.api.queries import DESK, Desk
from moorage.server.http.responses import read_query, send
from moorage.server.pages import drawing, wording

if TYPE_CHECKING:
    from jinja2 import Environment, Template

Shown = dict[str, Any]
Content = Callable[[Desk, web.Request], Awaitable[Shown]]

_HERE = Path(__file__).parent
_HTML = "text/html; charset=utf-8"
_SPANS = ((900, "15 min"), (3600, "1 h"), (86_400, "24 h"), (604_800, "7 d"), (None, "All"))
_AGEING_SECONDS = 10


class AboutOverview(params.AboutQueues, frozen=True, kw_only=True):
    resource: params.Text | None = None
    seconds: params.Span | None = None


class AboutMachines(params.AboutNodes, frozen=True, kw_only=True):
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


async def refusal_page(status: int, message: str) -> web.Response:
    page = (await _template("refusal.html")).render(title=HTTPStatus(status).phrase, message=message)
    return web.Response(text=page, headers={"Content-Type": _HTML})


async def _static(file: Path, request: web.Request) -> web.StreamResponse:
    return web.FileResponse(file, headers={"Cache-Control": "no-cache"})


async def _page(template: str, content: Content, request: web.Request) -> web.StreamResponse:
    desk = request.app[DESK]
    now = desk.runtime.now()
    version = f'"{desk.observer.version}-{now // _AGEING_SECONDS:.0f}"'
    if request.headers.get("If-None-Match") == version:
        return web.Response(status=304)
    shown = await content(desk, request)
    pieces = (await _template(template)).generate(
        shown,
        site=desk.site,
        clock=wording.Clock(now),
        colour=drawing.Palette(desk.first_leaves(drawing.COLOURS)),
        here=partial(_amended, request),
        filtered=any(request.query.values()),
    )
    return await send(request, (piece.encode() async for piece in desk.pacer.over(pieces)), _HTML, {"ETag": version})


async def _queues(desk: Desk, request: web.Request) -> Shown:
    question = read_query(request, AboutOverview)
    partition = desk.partition(question.partition)
    name, under = partition.policy.name, request.match_info.get("queue", ROOT)
    page = await desk.queues(replace(question, partition=name, under=under))
    top = (await desk.queues(params.AboutQueues(partition=name, under=under)) if page.offset else page).items[0]
    resources = drawing.main_resources(top.used, top.pending, offered=partition.capacity)[:6]
    resource = question.resource or next((each for each in resources if each in top.used), next(iter(resources), ""))
    samples = await desk.usage(params.AboutUsage(partition=name, seconds=question.seconds))
    now = desk.runtime.now()
    start = now - question.seconds if question.seconds else min(samples[0].at if samples else now, now - 1)
    return {
        "question": question,
        "partition": {"name": name, "capacity": partition.capacity, "nodes": len(partition.fleet.by_name())},
        "partitions": [(each, each) for each in desk.engine.partitions],
        "top": top,
        "page": page,
        "resources": resources,
        "resource": resource,
        "resource_choices": [(each, wording.label(each)) for each in resources],
        "spans": _SPANS,
        "chart": drawing.use_over_time(samples, top.path, resource, start, now),
    }


async def _jobs(desk: Desk, request: web.Request) -> Shown:
    question = read_query(request, params.AboutJobs)
    return {"question": question, "page": await desk.jobs(question)}


async def _job(desk: Desk, request: web.Request) -> Shown:
    question, job = read_query(request, params.AboutTasks), request.match_info["job"]
    view, explanation = await desk.job(job), await desk.explanation(job)
    return {
        "question": question,
        "job": view,
        "explanation": explanation,
        "details": [_details(wait, wording.Clock(explanation.at)) for wait in explanation.waits[:1]],
        "page": await desk.tasks_of_job(job, question),
        "evictions": await desk.evictions(params.AboutEvictions(job=job, limit=5)),
    }


def _details(wait: Wait, clock: wording.Clock) -> str:
    """All that is said of a wait but its cause and its start, which the page sets apart."""
    cause = sentences.describe(wait.cause, clock.at)
    return sentences.describe_wait(replace(wait, expected_start=None), clock.at).removeprefix(cause)


async def _nodes(desk: Desk, request: web.Request) -> Shown:
    question = read_query(request, AboutMachines)
    return {"question": question, "page": await desk.nodes(question)}


async def _node(desk: Desk, request: web.Request) -> Shown:
    question, node = read_query(request, params.AboutTasks), request.match_info["node"]
    return {"question": question, "node": await desk.node(node), "page": await desk.tasks_on_node(node, question)}


async def _evictions(desk: Desk, request: web.Request) -> Shown:
    question = read_query(request, params.AboutEvictions)
    return {"question": question, "page": await desk.evictions(question)}


def _segment(text: str) -> str:
    return quote(text, safe="")


def _address(path: str, /, **query: object) -> str:
    words = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{words}" if words else path


def _amended(request: web.Request, **changes: object) -> str:
    return _address(request.rel_url.raw_path, **{**request.query, **changes})


def _queue_address(path: str, partition: str) -> str:
    page = "/" if path == ROOT else f"/queues/{_segment(path)}"
    return _address(page, partition=partition != DEFAULT_PARTITION and partition)


def _jobs_address(queue: QueueView, state: str | None = None) -> str:
    return _address(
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
        queue_address=_queue_address,
        jobs_address=_jobs_address,
    )
    for name in templates.list_templates():
        templates.get_template(name)
    return templates
