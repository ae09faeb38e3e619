"""The event batch and the event stream."""

import asyncio
from contextlib import suppress

from aiohttp import web

from moorage.model.codec import encoder
from moorage.server.api.queries import DESK
from moorage.server.http.responses import JSON, Refusal, write
from moorage.server.telemetry.event_log import Entry, Happening
from moorage.server.yunikorn.forms import Fields, nanoseconds, present, units

MAX_BATCH = 10_000
MAX_STREAMS = 100
MAX_STREAMS_PER_CLIENT = 15
_STREAM_PIECE = 250
_GATHER_SECONDS = 0.05

_APPLICATION, _NODE, _QUEUE, _USER = 2, 3, 4, 5
_NONE, _SET, _ADD, _REMOVE = range(4)
_CODES: dict[Happening, tuple[int, int, int]] = {
    "job-added": (_APPLICATION, _ADD, 203),
    "job-accepted": (_APPLICATION, _SET, 204),
    "job-running": (_APPLICATION, _SET, 206),
    "job-completing": (_APPLICATION, _SET, 207),
    "job-completed": (_APPLICATION, _SET, 208),
    "job-failed": (_APPLICATION, _SET, 210),
    "job-rejected": (_APPLICATION, _SET, 202),
    "job-removed": (_APPLICATION, _REMOVE, 0),
    "job-notice": (_APPLICATION, _NONE, 0),
    "task-asked": (_APPLICATION, _ADD, 201),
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
    "node-booked": (_NODE, _ADD, 303),
    "node-released": (_NODE, _REMOVE, 303),
    "queue-added": (_QUEUE, _ADD, 0),
    "queue-removed": (_QUEUE, _REMOVE, 0),
    "dynamic-queue-added": (_QUEUE, _ADD, 401),
    "dynamic-queue-removed": (_QUEUE, _REMOVE, 401),
    "queue-joined": (_QUEUE, _ADD, 405),
    "queue-left": (_QUEUE, _REMOVE, 405),
    "user-charged": (_USER, _ADD, 603),
    "user-credited": (_USER, _REMOVE, 603),
}


def _record(entry: Entry) -> Fields:
    kind, change, detail = _CODES[entry.what]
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
        raise Refusal(400, f'"{name}" must be a whole number of 0 or more')
    return int(text) if text else None


async def batch(request: web.Request) -> web.StreamResponse:
    desk = request.app[DESK]
    journal, start, count = desk.observer.journal, _number(request, "start"), _number(request, "count")
    if count == 0:
        raise Refusal(400, '0 is not a valid value for "count"')
    entries = journal.read(journal.start if start is None else start, min(count or MAX_BATCH, MAX_BATCH))
    return await desk.send_json(
        request,
        {
            "InstanceUUID": desk.instance,
            "LowestID": journal.start,
            "HighestID": max(0, journal.end - 1),
            "EventRecords": map(_record, entries),
        },
    )


async def stream(request: web.Request) -> web.StreamResponse:
    """A stream holds only its place in the journal. It ends if the journal has moved past that."""
    desk = request.app[DESK]
    journal, client = desk.observer.journal, request.remote
    position = max(journal.start, journal.end - (_number(request, "count") or 0))
    if len(desk.streaming_to) >= MAX_STREAMS or desk.streaming_to.count(client) >= MAX_STREAMS_PER_CLIENT:
        raise Refusal(503, "Too many streaming connections")
    desk.streaming_to.append(client)
    response = web.StreamResponse(headers={"Content-Type": JSON})
    try:
        with suppress(ConnectionError):
            await response.prepare(request)
            await write(request, response, encoder.encode_lines([{"InstanceUUID": desk.instance}]))
            while position >= journal.start:
                if position == journal.end:
                    await journal.reach(position)
                    await asyncio.sleep(_GATHER_SECONDS)
                await desk.pacer.take_turn()
                entries = journal.read(position, _STREAM_PIECE)
                position += len(entries)
                await write(request, response, encoder.encode_lines(map(_record, entries)))
    finally:
        desk.streaming_to.remove(client)
    return response
