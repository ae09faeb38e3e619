"""`/api/v1`. One table gives both the routes and their OpenAPI description."""

import re
from collections.abc import Awaitable, Callable, Iterator
from functools import cache, partial
from typing import Any, get_type_hints

import msgspec
from aiohttp import web
from msgspec import Struct

from moorage.model.codec import decoder
from moorage.model.resources import Amounts
from moorage.model.views import Page
from moorage.server.api.queries import QUERY_SERVICE, QueryService
from moorage.server.http.parameters import read_query
from moorage.server.http.responses import HttpError, Problem, read_body

PREFIX = "/api/v1"


class Operation(Struct, frozen=True):
    """A route that `handler` serves. Its docstring and the types of `query`, `body` and its result describe it."""

    method: str
    path: str
    handler: Callable[..., Awaitable[object]]


OPERATIONS = (
    Operation("GET", "/partitions", QueryService.partitions),
    Operation("GET", "/queues", QueryService.queues),
    Operation("GET", "/usage", QueryService.usage),
    Operation("GET", "/usage/totals", QueryService.usage_totals),
    Operation("GET", "/usage/trace", QueryService.usage_trace),
    Operation("GET", "/jobs", QueryService.jobs),
    Operation("GET", "/jobs/{job}", QueryService.job),
    Operation("GET", "/jobs/{job}/tasks", QueryService.tasks_of_job),
    Operation("GET", "/jobs/{job}/attempts", QueryService.attempts),
    Operation("GET", "/jobs/{job}/explanation", QueryService.explanation),
    Operation("GET", "/nodes", QueryService.nodes),
    Operation("GET", "/nodes/{node}", QueryService.node),
    Operation("GET", "/nodes/{node}/tasks", QueryService.tasks_on_node),
    Operation("GET", "/gpus", QueryService.gpus),
    Operation("GET", "/warnings", QueryService.warnings),
    Operation("GET", "/evictions", QueryService.evictions),
    Operation("POST", "/previews/config", QueryService.preview_config),
    Operation("POST", "/previews/job", QueryService.preview_job),
)


def routes() -> Iterator[web.RouteDef]:
    yield web.get(f"{PREFIX}/openapi.json", _describe)
    for operation in OPERATIONS:
        yield web.route(operation.method, PREFIX + operation.path, partial(_serve, operation))


@cache
def _types(operation: Operation) -> dict[str, Any]:
    return get_type_hints(operation.handler)


async def _serve(operation: Operation, request: web.Request) -> web.StreamResponse:
    service, types = request.app[QUERY_SERVICE], _types(operation)
    arguments: dict[str, object] = dict(request.match_info)
    if "query" in types:
        arguments["query"] = read_query(request, types["query"])
    if "body" in types:
        arguments["body"] = _decode(await read_body(request), types["body"])
    result = await operation.handler(service, **arguments)
    if isinstance(result, Page):
        result = msgspec.structs.asdict(result) | {"items": iter(result.items)}
    return await service.send_json(request, iter(result) if isinstance(result, list) else result)


def _decode(body: bytes, kind: type) -> object:
    try:
        return body.decode() if kind is str else decoder(kind).decode(body)
    except (UnicodeDecodeError, msgspec.DecodeError, RecursionError) as error:
        raise HttpError(400, f"Bad body: {error}") from None


async def _describe(request: web.Request) -> web.StreamResponse:
    return await request.app[QUERY_SERVICE].send_json(request, description())


@cache
def description() -> dict[str, Any]:
    kinds = [Problem, *(kind for operation in OPERATIONS for kind in _types(operation).values())]
    schemas, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}", schema_hook=_amounts_schema
    )
    schema_of = dict(zip(kinds, schemas, strict=True))

    def content(kind: type) -> dict[str, Any]:
        return {"text/plain" if kind is str else "application/json": {"schema": schema_of[kind]}}

    def describe(operation: Operation) -> dict[str, Any]:
        types = _types(operation)
        in_query = components[types["query"].__name__]["properties"].items() if "query" in types else ()
        return {
            "operationId": operation.handler.__name__,
            "summary": operation.handler.__doc__,
            "parameters": [
                *(
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                    for name in re.findall(r"{(\w+)}", operation.path)
                ),
                *({"name": name, "in": "query", "schema": schema} for name, schema in in_query),
            ],
            **({"requestBody": {"content": content(types["body"])}} if "body" in types else {}),
            "responses": {
                "200": {"description": "The result.", "content": content(types["return"])},
                "default": {"description": "An error.", "content": content(Problem)},
            },
        }

    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Moorage",
            "version": "1",
            "description": "No route changes anything. Times are seconds since the epoch, or since a simulation began.",
        },
        "paths": {PREFIX + operation.path: {operation.method.lower(): describe(operation)} for operation in OPERATIONS},
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"token": []}],
    }


def _amounts_schema(kind: type) -> dict[str, Any]:
    if not issubclass(kind, Amounts):
        raise NotImplementedError
    return {
        "type": "object",
        "description": "Quantities by resource type, written as in queues.yaml.",
        "additionalProperties": {"type": ["string", "number"]},
        "examples": [{"vcore": "0.5", "memory": "4Gi"}],
    }
