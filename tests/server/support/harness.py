"""A real server on loopback, in a thread of its own, over an engine whose clock the test moves."""

import asyncio
import http.client
import json
import threading
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

from moorage.accounting.history import History
from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Preempt
from moorage.model.errors import MoorageError
from moorage.model.events import Requeue, Slice
from moorage.runtime.loop import Runtime
from moorage.server.app import serving
from moorage.server.http.settings import Listen
from moorage.server.telemetry.observer import Observer

GPU = "nvidia.com/gpu"
ANY_PORT = Listen(port=0)

TWO_TEAMS = """
partitions:
  - name: default
    preemption: {enabled: true, quotapreemptionenabled: true}
    queues:
      - name: root
        submitacl: '*'
        queues:
          - name: team-a
            resources: {guaranteed: {nvidia.com/gpu: 2}, max: {nvidia.com/gpu: 4}}
          - name: team-b
            resources: {guaranteed: {nvidia.com/gpu: 2}, max: {nvidia.com/gpu: 4}}
"""


def gpu_node(name, gpus=4):
    return {
        "type": "node",
        "id": name,
        "capacity": {"vcore": 16, "memory": "64Gi"},
        "numa": [{"id": 0, "cpus": 8}, {"id": 1, "cpus": 8}],
        "devices": [{"id": f"gpu{n}", "resource": GPU, "numa": [2 * n // gpus]} for n in range(gpus)],
    }


def job(name, queue="root.team-a", gpus=1, user="user1", **group):
    tasks = [{"resources": {"vcore": 1, GPU: gpus}, **group}]
    return {"type": "job", "id": name, "queue": queue, "user": user, "tasks": tasks}


def config(text):
    return {"type": "config", "yaml": text}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Server:
    def __init__(self, listen=ANY_PORT, driver=None, database=None, now=0.0):
        """`database` is where the history goes, by default a new file."""
        self.now = now
        self.victims_leave = True
        self.engine = Engine()
        self.runtime = Runtime(self.engine, lambda: self.now)
        self.observer = Observer(self.runtime)
        self._loop = asyncio.new_event_loop()
        self._stack = AsyncExitStack()
        database = database or Path(self._stack.enter_context(TemporaryDirectory()), "history.sqlite")
        self.history = History(self.runtime, database)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.url = self._await(self._serve(listen, driver))
        except MoorageError:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._await(self._stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, listen, driver):
        await self._stack.enter_async_context(self.history.running())
        self.history.start()
        return await self._stack.enter_async_context(serving(self.runtime, self.history, listen, driver, self.observer))

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def apply(self, *lines, at=None):
        """Move the clock on, apply the events, and schedule. With `victims_leave`, they do so at once."""
        self._await(self._play(lines, self.now if at is None else at))

    async def _play(self, lines, at):
        self._settle(at)
        for line in lines:
            self.runtime.apply(event_from({**line, "at": at}))
        self._settle(at)

    def _settle(self, until):
        while (due := self.engine.next_wakeup(housekeeping=True)) is not None and due <= until:
            self.now = max(due, self.now)
            self.history.sample_if_due(self.now)
            for decision in self.runtime.apply(Slice(at=self.now)):
                if isinstance(decision, Preempt) and self.victims_leave:
                    self.runtime.apply(Requeue(at=self.now, job=decision.job, task=decision.task))
        self.now = until
        self.history.sample_if_due(until)

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)

    def request(self, path, body=None, method=None, **headers):
        connection = self.connect()
        try:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method or ("GET" if body is None else "POST"), path, body, named)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def get(self, path):
        reply = self.request(path)
        assert reply.status == 200, reply.body
        return reply.json()
