"""How fast the server answers on a large cluster, and for how long it holds up scheduling.

    python benchmarks/server.py [--nodes 5000] [--tasks 100000] [--jobs 100000]

The scheduler is live throughout: tasks end and others start in their place. A fifth of the tasks wait. The client is
another process. "Held up" is the longest gap between two turns of the scheduler's loop, in its own CPU time and by
the clock; on a busy machine only the first says anything about the server.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from moorage.accounting.history import History
from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Place
from moorage.model.events import Requeue, Slice
from moorage.runtime.loop import Runtime
from moorage.server.app import serving
from moorage.server.http.settings import Listen

GPU = "nvidia.com/gpu"
QUEUES = 20
TEAMS = [{"name": f"team{n}", "resources": {"max": {"vcore": 1_000_000}}} for n in range(QUEUES)]
CONFIG = json.dumps({"partitions": [{"queues": [{"name": "root", "submitacl": "*", "queues": TEAMS}]}]})


def workload(nodes, tasks, jobs):
    yield {"type": "config", "yaml": CONFIG}
    numa = [{"id": n, "cpus": 32} for n in range(2)]
    devices = [{"id": f"gpu{n}", "resource": GPU, "numa": [n // 4]} for n in range(8)]
    for n in range(nodes):
        capacity = {"vcore": 64, "memory": "512Gi", "pods": tasks * 4 // 5 // nodes}
        yield {"type": "node", "id": f"node{n}", "capacity": capacity, "numa": numa, "devices": devices}
    for n in range(jobs):
        resources = {"vcore": 2, "memory": f"{1 + n % 8}Gi", GPU: 0.5, "pods": 1}
        group = {"count": tasks // jobs, "resources": resources, "time_limit": 3600}
        yield {"type": "job", "id": f"job{n}", "queue": f"team{n % QUEUES}", "user": f"user{n % 200}", "tasks": [group]}


def fetch(url, times, body=None):
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        with build_opener(ProxyHandler({})).open(url, body) as reply:
            size = len(reply.read())
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), size


def stall(url, seconds):
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"GET /ws/v1/events/stream?count=100000 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        time.sleep(seconds)
    return seconds, 0


async def longest_gap(runtime, running, until):
    """Keep the scheduler in work until the client has finished."""
    cpu = wall = 0.0
    while not until.done():
        before = time.thread_time(), time.perf_counter()
        place = running.pop(0)
        runtime.apply(Requeue(at=runtime.now(), job=place.job, task=place.task))
        await asyncio.sleep(0)
        for _ in range(20):
            await asyncio.sleep(0.0005)
            after = time.thread_time(), time.perf_counter()
            cpu, wall, before = max(cpu, after[0] - before[0]), max(wall, after[1] - before[1]), after
    return cpu, wall


async def measure(options, client):
    runtime, running = Runtime(Engine()), []
    directory = TemporaryDirectory()
    history = History(runtime, Path(directory.name, "history.sqlite"))
    async with history.running(), serving(runtime, history, Listen(port=0)) as url:
        history.start()
        runtime.listeners.append(lambda _, decisions: running.extend(d for d in decisions if type(d) is Place))
        gc.disable()
        for line in workload(options.nodes, options.tasks, options.jobs):
            runtime.apply(event_from({**line, "at": runtime.now()}))
        while (due := runtime.engine.next_wakeup()) is not None and due <= runtime.now():
            runtime.apply(Slice(at=runtime.now()))
        gc.collect()
        gc.enable()
        await history.flush(patience=None)
        scheduling = asyncio.create_task(runtime.run())
        last = f"job{options.jobs - 1}"
        paths = (
            *("/", "/jobs", "/jobs?search=user7+team7", "/jobs?state=waiting", "/jobs/job0", f"/jobs/{last}"),
            *("/nodes", "/nodes/node1", "/evictions", "/api/v1/queues", "/api/v1/jobs?limit=1000"),
            *(f"/api/v1/jobs/{last}/explanation", f"/api/v1/jobs/{last}/tasks", "/api/v1/nodes"),
            *("/api/v1/nodes?limit=250", "/metrics", "/ws/v1/partitions", "/ws/v1/partition/default/queues"),
            *("/ws/v1/events/batch", "/ws/v1/scheduler/node-utilizations", "/ws/v1/partition/default/usage/users"),
        )
        whole = ("partition/default/nodes", "partition/default/applications/active", "scheduler/healthcheck")
        trials = [
            *((path, fetch, url + path, 3) for path in paths),
            *((f"/ws/v1/{path}", fetch, f"{url}/ws/v1/{path}", 1) for path in whole),
            ("a preview", fetch, f"{url}/api/v1/previews/config?horizon=600", 1, CONFIG.encode() + b"\n"),
            ("a stalled event stream", stall, url, 2),
        ]
        print(f"{'':48}{'answer ms':>10}{'kB':>8}{'held up: CPU ms':>17}{'clock ms':>10}")
        for title, *call in (trial for trial in trials if options.only in trial[0]):
            asking = asyncio.get_running_loop().run_in_executor(client, *call)
            cpu, wall = await longest_gap(runtime, running, asking)
            seconds, size = await asking
            print(
                f"{title:48}{seconds * 1000:10.0f}{size / 1000:8.0f}{cpu * 1000:17.0f}{wall * 1000:10.0f}", flush=True
            )
        scheduling.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("nodes", 5000), ("tasks", 100_000), ("jobs", 100_000):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", default="", help="measure the routes that contain this")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        client.submit(int).result()
        asyncio.run(measure(parser.parse_args(), client))


if __name__ == "__main__":
    main()
