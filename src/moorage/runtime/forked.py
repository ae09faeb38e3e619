"""Runs work on a copy of this process, so that it can neither change the live engine nor hold it up."""

import asyncio
import gc
import os
import pickle
import signal
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from moorage.model.errors import MoorageError

T = TypeVar("T")
MAX_SECONDS = 60
MAX_FORKS = 3

_forks: set[object] = set()
# The loop's own few threads may all be waiting for a directory or a GPU.
_readers = ThreadPoolExecutor(MAX_FORKS)


class Busy(MoorageError):
    """It may work if it is tried again later."""


class ForkedCall(Generic[T]):
    """A forked child that sees the memory of this instant, computes one value and ends."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._reader, writer = os.pipe()
        try:
            with warnings.catch_warnings():
                # The child only computes, so it needs no lock that another thread may hold.
                warnings.simplefilter("ignore", DeprecationWarning)
                self._pid = os.fork()
            if not self._pid:
                _run_child(work, writer)
        except OSError as error:
            os.close(self._reader)
            raise Busy(f"cannot copy the scheduler's state: {error.strerror}") from None
        finally:
            os.close(writer)

    def result(self) -> T:
        """Wait for the value, or raise what the work raised."""
        with os.fdopen(self._reader, "rb") as pipe:
            answer = pipe.read()
        if os.waitpid(self._pid, 0)[1]:
            raise Busy(f"the answer needs more than {MAX_SECONDS} s, or more memory than there is")
        outcome: T | Exception = pickle.loads(answer)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def abandon(self) -> None:
        os.kill(self._pid, signal.SIGKILL)


async def run_forked(work: Callable[[], T]) -> T:
    if len(_forks) >= MAX_FORKS:
        raise Busy(f"{MAX_FORKS} previews or checks are running already; try again in a moment")
    copy = ForkedCall(work)
    _forks.add(copy)
    waiting = asyncio.get_running_loop().run_in_executor(_readers, copy.result)
    try:
        return await asyncio.shield(waiting)
    finally:
        _forks.discard(copy)
        # The reader is never cancelled, for it is also what reaps the copy.
        if not waiting.done():
            waiting.add_done_callback(asyncio.Future.exception)
            with suppress(ProcessLookupError):
                copy.abandon()


def _run_child(work: Callable[[], object], pipe: int) -> NoReturn:
    status = 1
    try:
        # A collection would touch, and so copy, every page that is still shared with the parent.
        gc.disable()
        # The parent's sockets, locks and signal handlers must not outlive their use there.
        signal.set_wakeup_fd(-1)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(MAX_SECONDS)
        # In a container the limit on open files may be a billion, which is too many to close one by one.
        highest = max(int(path.name) for path in Path("/proc/self/fd").iterdir())
        os.closerange(3, pipe)
        os.closerange(pipe + 1, highest + 1)
        os.nice(5)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, the kernel takes the copy first.
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        with os.fdopen(pipe, "wb") as file:
            pickle.dump(outcome, file)
        status = 0
    finally:
        os._exit(status)
