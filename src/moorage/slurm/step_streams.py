"""The standard streams of a step's tasks. A thread copies each that cannot simply be inherited."""

import os
import threading
from contextlib import suppress
from pathlib import Path

CHUNK_BYTES = 2**16


class Streams:
    def __init__(self, *, append: bool, label_width: int | None) -> None:
        self._append, self._label_width = append, label_width
        self._files: dict[str, int] = {}
        self._inputs: list[int] = []
        self._labellers: list[threading.Thread] = []
        self._writing = threading.Lock()

    def shared_input(self) -> int:
        """A pipe that gets a copy of standard input. The caller closes it."""
        readable, writable = os.pipe()
        self._inputs.append(writable)
        return readable

    def output(self, path: str | None, inherited: int, task: int) -> int:
        """The caller closes it."""
        if path and path not in self._files:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self._append else os.O_TRUNC)
            self._files[path] = os.open(path, flags, 0o666)
        target = self._files[path] if path else inherited
        if self._label_width is None:
            return os.dup(target)
        readable, writable = os.pipe()
        label = b"%*d: " % (self._label_width, task)
        self._labellers.append(threading.Thread(target=self._label, args=(readable, target, label), daemon=True))
        self._labellers[-1].start()
        return writable

    def start_input(self) -> None:
        if self._inputs:
            threading.Thread(target=self._copy_input, daemon=True).start()

    def finish(self) -> None:
        for labeller in self._labellers:
            labeller.join()

    def _copy_input(self) -> None:
        with suppress(OSError):
            while chunk := os.read(0, CHUNK_BYTES):
                for pipe in self._inputs:
                    with suppress(BrokenPipeError):
                        _write(pipe, chunk)
        for pipe in self._inputs:
            os.close(pipe)

    def _label(self, source: int, target: int, label: bytes) -> None:
        with suppress(BrokenPipeError), open(source, "rb") as lines:
            while line := lines.readline(CHUNK_BYTES):
                with self._writing:
                    _write(target, label + line.removesuffix(b"\n") + b"\n")


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
