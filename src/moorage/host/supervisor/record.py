"""The supervisor's side of a run's record file."""

import os
import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from moorage.host.supervisor import linux
from moorage.host.supervisor.messages import RESULT_BYTES, VERSION, Launch, Record, RunResult, Usage


class RecordFile:
    def __init__(self, launch: Launch) -> None:
        self._record = Record(os.getpid(), None, VERSION, Usage(), None, launch.cpus, launch.devices, launch.memory)
        # It is written at full length from the start, so that a disk that fills up still has space for the result.
        self._length = len(msgspec.json.encode(self._record)) + RESULT_BYTES
        self._file = os.open(launch.record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self) -> None:
        os.pwrite(self._file, msgspec.json.encode(self._record).ljust(self._length), 0)

    def note_main_process(self, pid: int) -> None:
        self._try_to_write(replace(self._record, main_process=(pid, linux.start_ticks(pid) or 0)))

    def note_usage(self, usage: Usage) -> None:
        self._try_to_write(replace(self._record, usage=usage))

    def finish(self, result: RunResult, usage: Usage) -> None:
        while not self._try_to_write(replace(self._record, outcome=result, usage=usage)):
            time.sleep(1)
        os.close(self._file)

    def _try_to_write(self, record: Record) -> bool:
        """A copy-on-write file system that is full refuses even to overwrite."""
        self._record = record
        with suppress(OSError):
            self.write()
            return True
        return False
