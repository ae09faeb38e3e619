"""A task's log, which its supervisor writes. No log outgrows its limit, and all of them together leave free disk space.

The task is never stopped or held up for its output. What is left out is counted, in the log and in the result. Free
space is read from the disk itself, so nothing has to be remembered across a restart.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from moorage.host.api.jobs import LOG_LOSS

TAIL_BYTES = 64 * 2**10
RESERVE_BYTES = 256 * 2**20
RESERVE_SHARE = 0.05
# Those whose logs are larger than the reserve stop this many reserves early, so that the others still get theirs.
HEAVY_RESERVES = 4
RECOUNT_SECONDS = 10

_LOW_DISK = "the state's disk is low on space"


class Log:
    def __init__(self, path: Path, owner: int, limit: int) -> None:
        self.loss = ""
        """What has been left out and why, in words."""
        self._path, self._owner, self._limit = path, owner, limit
        self._file: int | None = None
        self._gap = self._left_out = 0
        self._cause = ""
        self._tail = b""
        self._owners_bytes, self._counted_at = 0, -math.inf

    def add(self, output: bytes) -> None:
        try:
            output, cause = self._store(output)
        except OSError as error:
            cause = f"the log cannot be written ({error.strerror})"
        if output:
            if not self._gap:
                with suppress(OSError):
                    self._append(f"\nmoorage: output is left out from here on, because {cause}\n".encode())
            self._gap, self._cause = self._gap + len(output), cause
            self._tail = (self._tail + output)[-TAIL_BYTES:]

    def close(self) -> None:
        """The last lines often say why a task failed, so they are kept even beyond the limit."""
        if self._gap:
            with suppress(OSError):
                self._close_gap(self._tail if self._disk_has_space(len(self._tail)) else b"")
        if left_out := self._left_out + self._gap:
            self.loss = f"{left_out:,} {LOG_LOSS}, because {self._cause}"
        if self._file is not None:
            os.close(self._file)

    def _store(self, output: bytes) -> tuple[bytes, str]:
        """What could not be stored, and why."""
        space = self._limit - os.fstat(self._open()).st_size
        if space > 0:
            if not self._disk_has_space(len(output)):
                return output, _LOW_DISK
            if self._gap:
                self._close_gap(self._tail)
            self._append(output[:space])
        return output[max(space, 0) :], f"a log may have at most {self._limit:,} bytes (`moorage serve --log-limit`)"

    def _close_gap(self, tail: bytes) -> None:
        missing = self._gap - len(tail)
        self._append(f"moorage: {missing:,} bytes were left out\n".encode() + tail)
        self._left_out, self._gap, self._tail = self._left_out + missing, 0, b""

    def _open(self) -> int:
        if self._file is None:
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.fchown(self._file, self._owner, -1)
        return self._file

    def _append(self, output: bytes) -> None:
        self._owners_bytes += len(output)
        while output:
            output = output[os.write(self._open(), output) :]

    def _disk_has_space(self, size: int) -> bool:
        disk = os.statvfs(self._open())
        reserve = min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize * RESERVE_SHARE)
        free = disk.f_bavail * disk.f_frsize - size
        # A file system that states no size, such as ramfs, has no reserve.
        if not reserve or free >= HEAVY_RESERVES * reserve:
            return True
        return free >= reserve and self._held_by_owner() <= reserve

    def _held_by_owner(self) -> int:
        if time.monotonic() > self._counted_at + RECOUNT_SECONDS:
            self._owners_bytes = 0
            for entry in os.scandir(self._path.parent):
                with suppress(FileNotFoundError):
                    if entry.stat().st_uid == self._owner:
                        self._owners_bytes += entry.stat().st_size
            self._counted_at = time.monotonic()
        return self._owners_bytes
