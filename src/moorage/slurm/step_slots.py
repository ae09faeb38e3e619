"""How the steps of one job share it, through locks on the bytes of a file. The locks end with their srun."""

import fcntl
import os
import time
from contextlib import suppress

from moorage.slurm.session import print_notice

RETRY_SECONDS = 0.1
_TURN, _FIRST_CPU, _FIRST_GPU = 0, 1, 2**32


class Slots:
    def __init__(self, path: str, cpus: int, gpus: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._cpus, self._gpus = cpus, gpus

    def next_step(self) -> int:
        """The file has a byte for each step so far."""
        os.write(self._file, b".")
        return os.lseek(self._file, 0, os.SEEK_CUR) - 1

    def take(self, cpus: int, gpus: int) -> list[int]:
        """Waits until so many are free at once, and returns the positions of the GPUs among the job's."""
        has_waited = False
        while True:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
            taken = self._lock_some(_FIRST_GPU, self._gpus, gpus)
            if len(taken) == gpus and len(self._lock_some(_FIRST_CPU, self._cpus, cpus)) == cpus:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
                return taken
            fcntl.lockf(self._file, fcntl.LOCK_UN)
            if not has_waited:
                print_notice("waiting for the job's other steps to free CPUs or GPUs; --overlap would share them")
                has_waited = True
            time.sleep(RETRY_SECONDS)

    def _lock_some(self, first: int, total: int, wanted: int) -> list[int]:
        taken: list[int] = []
        for position in range(total):
            if len(taken) < wanted:
                with suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + position)
                    taken.append(position)
        return taken
