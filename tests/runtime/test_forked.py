import asyncio
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from moorage.model.errors import MoorageError
from moorage.runtime import forked as module
from moorage.runtime.forked import Busy, run_forked
from tests.support import eventually


def test_the_work_sees_the_state_and_cannot_change_it():
    state = [1, 2]
    assert asyncio.run(run_forked(lambda: (state.pop(), bytes(1 << 20))))[0] == 2
    assert state == [1, 2]


def test_its_error_is_raised_here():
    def fail():
        raise MoorageError("no such queue")

    with pytest.raises(MoorageError, match="no such queue"):
        asyncio.run(run_forked(fail))


def test_it_keeps_no_socket_of_the_server_open():
    with socket.socket() as own, pytest.raises(OSError, match="Bad file descriptor"):
        asyncio.run(run_forked(lambda: os.fstat(own.fileno())))


def test_work_that_takes_too_long_is_ended(monkeypatch):
    monkeypatch.setattr(module, "MAX_SECONDS", 1)
    with pytest.raises(Busy, match="more than 1 s"):
        asyncio.run(run_forked(lambda: time.sleep(100)))


def test_copies_are_limited_and_end_with_those_who_asked(monkeypatch):
    monkeypatch.setattr(module, "MAX_SECONDS", 1000)
    others = psutil.Process().children()

    async def many_calls():
        asking = [asyncio.create_task(run_forked(lambda: time.sleep(1000))) for _ in range(module.MAX_FORKS)]
        await asyncio.sleep(0)
        with pytest.raises(Busy, match="running already"):
            await run_forked(int)
        for task in asking:
            task.cancel()
        await asyncio.wait(asking)
        return await run_forked(int)

    assert asyncio.run(many_calls()) == 0
    eventually(lambda: psutil.Process().children() == others)


def test_it_answers_while_every_thread_of_the_loop_is_stuck():
    async def ask():
        loop, released = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, released.wait)
        try:
            return await asyncio.wait_for(run_forked(int), 60)
        finally:
            released.set()

    assert asyncio.run(ask()) == 0


def test_it_is_the_first_to_go_when_memory_runs_out():
    assert asyncio.run(run_forked(Path("/proc/self/oom_score_adj").read_text)) == "1000\n"
