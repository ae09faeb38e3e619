"""Records the events of a live engine, so that the simulator can replay it to the same decisions."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.model.codec import RECORDING_VERSION, encoder
from moorage.model.decisions import Decision
from moorage.model.errors import MoorageError
from moorage.model.events import Configure, Event, SetForeign, Submit

MAX_BYTES = 1 << 30
_HEADER_START = b'{"type":"recording"'

log = logging.getLogger(__name__)


def decisions_path(recording: Path) -> Path:
    """Where the live decisions lie, in the form that `simulate --decisions` writes."""
    return recording.with_name(recording.name + ".decisions")


class Recorder:
    """A listener for a runtime whose engine has had no event yet.

    A replay needs every event from the first, so a full recording stops growing instead of dropping its start.
    Recording never gets in the way of scheduling: a full disk ends it too.
    """

    def __init__(self, path: Path, engine: Engine, max_bytes: int = MAX_BYTES) -> None:
        self._path = path
        self._engine = engine
        self._bytes_left = max_bytes
        _rotate(path)
        self._events = _create(path)
        self._decisions = _create(decisions_path(path))
        self._events.write(encoder.encode({"type": "recording", "version": RECORDING_VERSION}) + b"\n")
        self(Configure(at=engine.now, yaml=engine.policy.text), ())

    def __call__(self, event: Event, decisions: Sequence[Decision]) -> None:
        if self._events.closed:
            return
        events, decided = encoder.encode_lines([self._without_secrets(event)]), encoder.encode_lines(decisions)
        self._bytes_left -= len(events) + len(decided)
        if self._bytes_left < 0:
            self._stop("it is full")
            return
        try:
            for file, lines in (self._events, events), (self._decisions, decided):
                file.write(lines)
                file.flush()
        except OSError as error:
            self._stop(str(error))

    def close(self) -> None:
        for file in self._events, self._decisions:
            with suppress(OSError):
                file.close()

    def _stop(self, cause: str) -> None:
        log.warning("The recording %s ends here, and replays up to this point: %s", self._path, cause)
        self.close()

    def _without_secrets(self, event: Event) -> Event:
        """Tags are free text from users, so only those that a decision can depend on are kept."""
        if isinstance(event, Submit) and event.tags:
            read = self._tags_read_by_rules()
            kept = {name: value for name, value in event.tags.items() if name.lower() in read or _is_namespace(name)}
            return replace(event, tags=kept)
        if isinstance(event, SetForeign) and event.tags:
            return replace(event, tags={})
        return event

    def _tags_read_by_rules(self) -> set[str]:
        names = set()
        rules = [rule for partition in self._engine.policy.partitions for rule in partition.rules]
        while rules:
            rule = rules.pop()
            if rule.name == "tag":
                names.add(rule.value.lower())
            if rule.parent:
                rules.append(rule.parent)
        return names


def _is_namespace(tag: str) -> bool:
    return tag.lower().partition(".")[0] == "namespace"


def _rotate(path: Path) -> None:
    """Keep the recording of the run before, which after a crash is the one that matters."""
    previous = path.with_name(path.name + ".previous")
    for file in path, previous:
        if file.exists() and not (file.is_file() and _start_of(file) in (_HEADER_START, b"")):
            raise MoorageError(f"{file} exists and is not a recording; choose another file")
    # A start that failed before it decided anything must not push that one out.
    decided = decisions_path(path)
    is_empty = previous.exists() and decided.exists() and not decided.stat().st_size
    for old, new in (path, previous), (decided, decisions_path(previous)):
        with suppress(FileNotFoundError):
            if is_empty:
                old.unlink()
            else:
                old.replace(new)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_HEADER_START))


def _create(path: Path) -> BinaryIO:
    path.touch(0o600, exist_ok=False)
    return path.open("ab")
