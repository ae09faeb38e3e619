"""Runs one function on all cores, in processes that inherit the input instead of receiving it."""

import gc
import os
import signal
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import get_context, parent_process
from threading import Thread
from typing import Any, TypeVar

from moorage.model.errors import MoorageError

Argument = TypeVar("Argument")
Value = TypeVar("Value")
Progress = Callable[[int, int], None]
"""Takes the number of calls asked for so far, and how many of them are done."""

_function: Callable[[Any], Any]


@contextmanager
def parallel(
    function: Callable[[Argument], Value], progress: Progress
) -> Iterator[Callable[[Collection[Argument]], dict[Argument, Value]]]:
    asked = done = 0

    def call_all(arguments: Collection[Argument]) -> dict[Argument, Value]:
        nonlocal asked, done
        futures = {argument: pool.submit(_call, argument) for argument in arguments}
        asked += len(futures)
        progress(asked, done)
        for future in as_completed(futures.values()):
            future.result()
            done += 1
            progress(asked, done)
        return {argument: future.result() for argument, future in futures.items()}

    gc.freeze()  # Or each worker's collector would touch, and so copy, every inherited page.
    pool = ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("fork"), _start_worker, (function,))
    try:
        yield call_all
    except BrokenProcessPool:
        raise MoorageError("a replay was killed, perhaps for lack of memory; use fewer cores with `taskset`") from None
    finally:
        pool.shutdown(cancel_futures=True)
        gc.unfreeze()


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _call(argument: Any) -> Any:
    gc.collect()  # The engine of the call before.
    return _function(argument)
