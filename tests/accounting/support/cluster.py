"""A scheduler with a history and a clock that the test moves, and a world that outlives its restarts."""

import asyncio
import functools
from functools import partial

from msgspec import Struct

from moorage.accounting import lookup
from moorage.accounting.history import History
from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Finished, Lost, Place, Preempt
from moorage.model.history import UsageQuery
from moorage.runtime.loop import Runtime

GPU = "nvidia.com/gpu"
EPOCH = 1_790_000_000.0
TEAMS = """
partitions:
  - queues:
      - name: root
        submitacl: '*'
        queues:
          - name: spot
          - name: lab
            resources: {guaranteed: {nvidia.com/gpu: 8}}
            queues:
              - {name: a, resources: {guaranteed: {nvidia.com/gpu: 4}}}
              - {name: b, resources: {guaranteed: {nvidia.com/gpu: 4}}}
"""


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


class Task(Struct):
    """A task as the world knows it, from the decisions and its own events alone."""

    job: dict
    name: str
    resources: dict
    since: float
    node: str | None = None
    started: float = 0
    leaving: bool = False
    parts: list = []
    """The start and size of each part of its present attempt."""


class Held(Struct):
    job: dict
    start: float
    end: float
    resources: dict
    lost: bool


class Cluster:
    def __init__(self, database, keep_days=None):
        self.now, self.tasks = EPOCH, {}
        self.held, self.starts, self.evictions = [], [], []
        self._database, self.keep_days = database, keep_days
        self.boot()

    def boot(self):
        """Start a scheduler, and tell it what runs and waits. An earlier one is left as it is, as by a crash."""
        self.runtime = Runtime(Engine(), lambda: self.now)
        self.history = History(self.runtime, self._database, self.keep_days)
        self.runtime.listeners.append(self.history)
        self.apply(type="config", yaml=TEAMS)
        for name in "n1", "n2":
            self.apply(type="node", id=name, capacity={"vcore": 64, "memory": "256Gi", GPU: 4})
        for task in self.tasks.values():
            where = {"node": task.node, "since": task.started, "leaving": task.leaving} if task.node else {}
            group = {"name": task.name, "resources": task.resources, "since": task.since} | where
            self.apply(**task.job, tasks=[group])
        self.history.start()

    def submit(self, job, queue="spot", user="ann", gpus=1, count=1, **fields):
        header = {"type": "job", "id": job, "queue": f"root.{queue}", "user": user, "submitted": self.now, **fields}
        resources = {GPU: gpus, "vcore": 2, "memory": "8Gi"}
        names = [f"{job}-{n}" for n in range(count)]
        self.tasks |= {name: Task(header, name, resources, self.now) for name in names}
        self.apply(**header, tasks=[{"name": name, "resources": resources} for name in names])
        self.wait(0)

    def end(self, name, **fields):
        self.apply(type="end", job=self.tasks[name].job["id"], task=name, **fields)
        del self.tasks[name]

    def resize(self, name, vcore):
        task = self.tasks[name]
        task.resources = task.resources | {"vcore": vcore}
        task.parts.append((self.now, task.resources))
        self.apply(type="update", job=task.job["id"], task={"name": name, "resources": task.resources})

    def let_victims_go(self):
        for task in [task for task in self.tasks.values() if task.leaving]:
            self._stop(task)
            self.apply(type="requeue", job=task.job["id"], task=task.name)

    def wait(self, seconds):
        self.now = round(self.now + seconds, 3)
        for _ in range(20):  # A slice ends after each preemption.
            self.apply(type="slice")

    def apply(self, **fields):
        for decision in self.runtime.apply(event_from({"at": self.now, **fields})):
            task = self.tasks.get(getattr(decision, "task", None))
            if isinstance(decision, Place) and task and not task.node:
                task.node, task.started, task.parts = decision.node, self.now, [(self.now, task.resources)]
                self.starts.append((task.job, self.now, self.now - task.since))
            elif isinstance(decision, Preempt):
                task.leaving = True
            elif isinstance(decision, Finished | Lost) and task:
                self._stop(task)

    def parts(self, task):
        ends = [*(start for start, _ in task.parts[1:]), self.now]
        return [(start, end, size) for (start, size), end in zip(task.parts, ends, strict=True)]

    def _stop(self, task):
        self.held += [Held(task.job, *part, task.leaving) for part in self.parts(task)]
        if task.leaving:
            self.evictions.append((task.job, self.now))
        task.node, task.leaving, task.since = None, False, self.now

    async def usage(self, since=0, until=1e12, **fields):
        await self.history.flush(patience=None)
        return await self.history.usage(UsageQuery(since=since, until=until, **{"limit": 1000} | fields))

    async def read(self, query, **arguments):
        await self.history.flush(patience=None)
        return await self.history.read(partial(query, **arguments))

    async def attempts(self, job):
        page = await self.read(lookup.attempts, job_id=job, offset=0, limit=100)
        rows = [(run.attempt, run.start - EPOCH, run.end and run.end - EPOCH, run.cause) for run in page.items]
        return sorted(rows, key=lambda row: row[:2])
