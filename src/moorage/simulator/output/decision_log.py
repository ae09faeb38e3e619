"""The decision log."""

from collections.abc import Sequence
from typing import BinaryIO

from moorage.model.codec import encoder
from moorage.model.decisions import Decision

_DECISIONS_PER_WRITE = 1024


class DecisionLog:
    """Writes decisions in bulk."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._unwritten: list[Decision] = []

    def write(self, decisions: Sequence[Decision]) -> None:
        self._unwritten += decisions
        if len(self._unwritten) >= _DECISIONS_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        for start in range(0, len(self._unwritten), _DECISIONS_PER_WRITE):
            self._file.write(encoder.encode_lines(self._unwritten[start : start + _DECISIONS_PER_WRITE]))
        self._unwritten.clear()
