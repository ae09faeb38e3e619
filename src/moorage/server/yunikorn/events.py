"""The event batch and the event stream."""

import asyncio
from contextlib import suppress

from aiohttp import web

from moorage.model.codec import encoder
from moorage.server.api.queries import QUERY_SERVICE
from moorage.server.http.responses import JSON, HttpError, write
from moorage.server.telemetry.event_log import Entry, EventKind
from moorage.server.yunikorn.formats import Fields, nanoseconds, present, units

MAX_BATCH = 10_000
MAX_STREAMS = 100
MAX_STREAMS_PER_CLIENT = 15
_STREAM_BATCH = 250
_GATHER_SECONDS = 0.05

_APPLICATION, _NODE, _QUEUE, _USER = 2, 3, 4, 5
_NONE, _SET, _ADD, _REMOVE = range(4)
_CODES: dict[EventKind, tuple[int, int, int]] = {
    "job-added": (_APPLICATION, _ADD, 203),
    "job-accepted": (_APPLICATION, _SET, 204),
    "job-running": (_APPLICATION, _SET, 206),
    "job-completing": (_APPLICATION, _SET, 207),
    "job-completed": (_APPLICATION, _SET, 208),
    "job-failed": (_APPLICATION, _SET, 210),
    "job-rejected": (_APPLICATION, _SET, 202),
    "job-removed": (_APPLICATION, _REMOVE, 0),
    "job-notice": (_APPLICATION, _NONE, 0),
    "task-requested": (_APPLICATION, _ADD, 201),
    "task-withdrawn": (_APPLICATION, _REMOVE, 100),
    "task-timed-out": (_APPLICATION, _REMOVE, 102),
    "task-started": (_APPLICATION, _ADD, 200),
    "task-ended": (_APPLICATION, _REMOVE, 500),
    "task-evicted": (_APPLICATION, _REMOVE, 501),
    "task-lost": (_APPLICATION, _REMOVE, 504),
    "node-added": (_NODE, _ADD, 0),
    "node-resized": (_NODE, _SET, 304),
    "node-schedulable": (_NODE, _SET, 302),
    "node-removed": (_NODE, _REMOVE, 300),
    "node-allocated": (_NODE, _ADD, 303),
    "node-released": (_NODE, _REMOVE, 303),
    "queue-added": (_QUEUE, _ADD, 0),
    "queue-removed": (_QUEUE, _REMOVE, 0),
    "dynamic-queue-added": (_QUEUE, _ADD, 401),
    "dynamic-queue-removed": (_QUEUE, _REMOVE, 401),
    "queue-joined": (_QUEUE, _ADD, 405),
    "queue-left": (_QUEUE, _REMOVE, 405),
    "user-allocated": (_USER, _ADD, 603),
    "user-released": (_USER, _REMOVE, 603),
}


def _record(entry: Entry) -> Fields:
    kind, change, detail = _CODES[entry.kind]
    amounts = {name: {"value": value} for name, value in units(entry.resources).items()}
    return {
        "type": kind,
        "objectID": entry.subject,
        "timestampNano": nanoseconds(entry.at),
        "resource": present(resources=amounts),
    } | present(message=entry.message, eventChangeType=change, eventChangeDetail=detail, referenceID=entry.reference)


def _number(request: web.Request, name: str) -> int | None:
    text = request.query.get(name)
    if text and not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise HttpError(400, f'"{name}" must be a whole number of 0 or more')
    return int(text) if text else None


async def batch(request: web.Request) -> web.StreamResponse:
    service = request.app[QUERY_SERVICE]
    event_log, start, count = service.observer.event_log, _number(request, "start"), _number(request, "count")
    if count == 0:
        raise HttpError(400, '0 is not a valid value for "count"')
    entries = event_log.read(event_log.start if start is None else start, min(count or MAX_BATCH, MAX_BATCH))
    return await service.send_json(
        request,
        {
            "InstanceUUID": service.instance,
            "LowestID": event_log.start,
            "HighestID": max(0, event_log.end - 1),
            "EventRecords": map(_record, entries),
        },
    )


async def stream(request: web.Request) -> web.StreamResponse:
    """A stream keeps only its position in the event log, and ends if that entry has been overwritten."""
    service = request.app[QUERY_SERVICE]
    event_log, client = service.observer.event_log, request.remote
    position = max(event_log.start, event_log.end - (_number(request, "count") or 0))
    if len(service.streaming_to) >= MAX_STREAMS or service.streaming_to.count(client) >= MAX_STREAMS_PER_CLIENT:
        raise HttpError(503, "Too many streaming connections")
    service.streaming_to.append(client)
    response = web.StreamResponse(headers={"Content-Type": JSON})
    try:
        with suppress(ConnectionError):
            await response.prepare(request)
            await write(request, response, encoder.encode_lines([{"InstanceUUID": service.instance}]))
            while position >= event_log.start:
                if position == event_log.end:
                    await event_log.wait_for(position)
                    await asyncio.sleep(_GATHER_SECONDS)
                await service.pacer.take_turn()
                entries = event_log.read(position, _STREAM_BATCH)
                position += len(entries)
                await write(request, response, encoder.encode_lines(map(_record, entries)))
    finally:
        service.streaming_to.remove(client)
    return response
