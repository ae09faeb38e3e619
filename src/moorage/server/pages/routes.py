"""Serves the pages, their static files and their downloads."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from aiohttp import web
from msgspec.structs import replace

from moorage.config.names import DEFAULT_PARTITION, ROOT
from moorage.model.history import MAX_USAGE_ROWS
from moorage.model.quantity import round_quantity
from moorage.model.reasons import AwaitingTurn
from moorage.model.text import sentences
from moorage.model.text.durations import describe_duration
from moorage.model.text.usage import format_hours, usage_csv
from moorage.model.text.wording import counted, natural_key, number_ranges
from moorage.model.views import JobReport, NodeView, QueueView
from moorage.server.api import params
from moorage.server.api.queries import QUERY_SERVICE, QueryService
from moorage.server.http.parameters import read_query
from moorage.server.http.responses import send
from moorage.server.pages import contents, drawing, wording

if TYPE_CHECKING:
    from jinja2 import Environment, Template

ContextBuilder = Callable[[QueryService, web.Request], Awaitable[contents.Context]]

_HERE = Path(__file__).parent
_HTML = "text/html; charset=utf-8"
_REFRESH_SECONDS = 10


def routes() -> Iterator[web.RouteDef]:
    for path, content in (
        ("/", contents.queues),
        ("/queues/{queue}", contents.queues),
        ("/jobs", contents.jobs),
        ("/jobs/{job}", contents.job),
        ("/nodes", contents.nodes),
        ("/nodes/{node}", contents.node),
        ("/usage", contents.usage),
        ("/evictions", contents.evictions),
    ):
        yield web.get(path, partial(_page, f"{content.__name__}.html", content))
    yield web.get("/usage.csv", _usage_csv)
    yield web.get("/usage.jsonl", _trace)
    for file in (_HERE / "static").iterdir():
        yield web.get(f"/static/{file.name}", partial(_static, file))


async def error_page(status: int, message: str) -> web.Response:
    page = (await _template("error.html")).render(title=HTTPStatus(status).phrase, message=message)
    return web.Response(text=page, headers={"Content-Type": _HTML})


async def _static(file: Path, request: web.Request) -> web.StreamResponse:
    return web.FileResponse(file, headers={"Cache-Control": "no-cache"})


async def _page(template: str, content: ContextBuilder, request: web.Request) -> web.StreamResponse:
    service = request.app[QUERY_SERVICE]
    now, warnings = service.runtime.now(), await service.warnings()
    version = f'"{service.instance}-{service.observer.version}-{now // _REFRESH_SECONDS:.0f}-{hash(tuple(warnings))}"'
    if request.headers.get("If-None-Match") == version:
        return web.Response(status=304)
    shown = await content(service, request)
    chunks = (await _template(template)).generate(
        shown,
        driver=service.driver,
        warnings=warnings,
        clock=wording.Clock(now),
        colour=drawing.Palette(service.first_leaves(drawing.COLOURS)),
        here=partial(_current_url, request),
        filtered=any(request.query.values()),
    )
    return await send(request, (chunk.encode() async for chunk in service.pacer.over(chunks)), _HTML, {"ETag": version})


async def _usage_csv(request: web.Request) -> web.StreamResponse:
    service, query = request.app[QUERY_SERVICE], read_query(request, params.UsageParams)

    async def parts() -> AsyncIterator[bytes]:
        offset, more = 0, True
        while more:
            report = await service.usage_totals(replace(query, offset=offset, limit=MAX_USAGE_ROWS))
            yield (await asyncio.to_thread(usage_csv, report, headings=not offset)).encode()
            offset, more = offset + len(report.rows), report.more

    return await send(request, parts(), "text/csv; charset=utf-8", _download(f"usage-by-{query.by}.csv"))


async def _trace(request: web.Request) -> web.StreamResponse:
    service, query = request.app[QUERY_SERVICE], read_query(request, params.TraceParams)

    async def parts() -> AsyncIterator[bytes]:
        part = await service.usage_trace(query)
        yield part.lines.encode()
        while part.next:
            part = await service.usage_trace(replace(query, after_time=part.next.submitted, after_job=part.next.job))
            yield part.lines.encode()

    return await send(request, parts(), "application/jsonl", _download("trace.jsonl"))


def _download(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def _segment(text: str) -> str:
    return quote(text, safe="")


def _url(path: str, /, **query: object) -> str:
    words = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{words}" if words else path


def _current_url(request: web.Request, path: str | None = None, /, **changes: object) -> str:
    return _url(path or request.rel_url.raw_path, **{**request.query, **changes})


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
    return sorted({holder.queue for holder in holders if holder.queue}, key=natural_key)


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
        device_kind=wording.device_kind,
        amounts=wording.amounts,
        counted=counted,
        plain_state=JobReport.plain_state,
        awaits_a_person=wording.awaits_a_person,
        state_name=wording.state_name,
        task_counts=wording.task_counts,
        duration=describe_duration,
        hours=format_hours,
        ranges=number_ranges,
    )
    templates.globals.update(
        describe=sentences.describe,
        describe_wait=sentences.describe_wait,
        describe_eviction=sentences.describe_eviction,
        is_date=lambda text: not text or re.fullmatch(r"\d{4}-\d\d-\d\d", text),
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
