"""What a simulation replays, and its native form: JSON Lines of events."""

import re
from operator import attrgetter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from moorage.model.codec import RECORDING_VERSION, event_decoder
from moorage.model.errors import MoorageError
from moorage.model.events import Event, Slice, TaskGroup

_FIRST_LINE = re.compile(rb"\s*[^\n]*")
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


class Skipped(Struct):
    """Rows of a trace that cannot be used, all for one cause."""

    cause: str
    rows: int = 0
    lines: list[int] = []
    """The line numbers of the first few rows."""


class Workload(Struct, frozen=True):
    events: list[Event]
    """Sorted by time."""
    source: str = "the workload"
    is_recording: bool = False
    notes: tuple[str, ...] = ()
    """What the reader had to assume."""
    skipped: tuple[Skipped, ...] = ()
    real_waits: dict[str, float] = {}
    """By job, how long it waited on the cluster that wrote the trace."""


def workload_from_events(events: list[Event], source: str = "the workload") -> Workload:
    if Slice in set(map(type, events)):
        return Workload(events, source, is_recording=True)
    return Workload(sorted(events, key=attrgetter("at")), source)


def unplaced(group: TaskGroup) -> TaskGroup:
    """Tasks that were reported as running, as if they had just been submitted."""
    return replace(group, node=None, devices=(), cpus=(), leaving=False, since=None) if group.node else group


class _Header(Struct):
    type: str = ""
    version: int = 0


def parse_workload(content: bytes, source: str) -> Workload:
    first = _FIRST_LINE.match(content)
    assert first
    try:
        header = msgspec.json.decode(first[0], type=_Header)
    except _DECODE_ERRORS:
        header = _Header()  # Decoding it as an event says what is wrong with it.
    if header.type != "recording":
        return workload_from_events(_decode(content, 0, source), source)
    if not 1 <= header.version <= RECORDING_VERSION:
        raise MoorageError(
            f"{source} is a recording of version {header.version}, and this Moorage reads up to version "
            f"{RECORDING_VERSION}; replay it with the release that wrote it"
        )
    whole_lines, _, unfinished = content.rpartition(b"\n")
    notes = ("The recording stops in the middle of its last line, which is left out.",) if unfinished.strip() else ()
    return Workload(_decode(whole_lines, first.end(), source), source, is_recording=True, notes=notes)


def _decode(content: bytes, start: int, source: str) -> list[Event]:
    try:
        return event_decoder.decode_lines(memoryview(content)[start:])
    except _DECODE_ERRORS as error:
        file_error = str(error)
    # Only a second, slower reading can name the line.
    lines = content[start:].split(b"\n")
    first_number = content.count(b"\n", 0, start) + 1
    for index, line in enumerate(lines):
        try:
            if line.strip():
                event_decoder.decode(line)
        except _DECODE_ERRORS as error:
            problem = _describe(error, is_last=not any(map(bytes.strip, lines[index + 1 :])))
            raise MoorageError(f"{source}, line {first_number + index}: {problem}") from None
    raise MoorageError(f"{source}: {file_error}")


def _describe(error: Exception, is_last: bool) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if isinstance(error, UnicodeDecodeError):
        return "this is not UTF-8; save the workload in that encoding"
    if "truncated" not in str(error):
        return str(error)[:400]
    if is_last:
        return "the file ends in the middle of an event; copy it again, or delete this line"
    return "the event is not complete; write each one whole on its own line"
