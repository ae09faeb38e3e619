"""The engine through `moorage simulate`, on generated workloads of many kinds, and its two latencies.

    python -m benchmarks.engine [CASE ...]

Times are of the whole process. Name some cases to run only those.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.support.command import measure
from benchmarks.support.events import GPU, config, write_events
from moorage import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Place, Preempt

CASES = {}


def case(function):
    CASES[function.__name__.replace("_", "-")] = function
    return function


def nodes(count, more=lambda index: {}, **capacity):
    capacity = capacity or {"vcore": 64, "memory": "256Gi"}
    return [{"at": 0, "type": "node", "id": f"n{i}", "capacity": capacity, **more(i)} for i in range(int(count))]


def job(index, queue, resources, at=0, user="nobody", gang=False, **group):
    tasks = [{"resources": resources, **group}]
    return {"at": at, "type": "job", "id": f"j{index}", "queue": queue, "user": user, "gang": gang, "tasks": tasks}


def request(rng):
    cores = rng.choice([1, 2, 3, 4, 6, 8])
    return {"vcore": cores, "memory": f"{cores * rng.choice([1, 2, 4])}Gi"}


def stream(rng, count, seconds, make):
    """Jobs that arrive at random over some seconds."""
    return [make(i, at) for i, at in enumerate(sorted(round(rng.uniform(0, seconds), 1) for _ in range(int(count))))]


@case
def one_task_jobs(rng, scale):
    """100,000 jobs of one task at once, on 5,000 nodes that hold most of them"""
    jobs = [job(i, f"root.q{i % 20}", request(rng)) for i in range(int(100_000 * scale))]
    return [config([{"name": f"q{i}"} for i in range(20)]), *nodes(5000 * scale), *jobs]


@case
def queues(rng, scale):
    """5,000 queues, and 20,000 jobs that keep 500 nodes full"""
    orgs = max(1, int(50 * scale))
    tree = [{"name": f"o{o}", "queues": [{"name": f"t{t}"} for t in range(100)]} for o in range(orgs)]

    def make(i, at):
        leaf = f"root.o{rng.randrange(orgs)}.t{rng.randrange(100)}"
        return job(i, leaf, request(rng), int(at), count=3, duration=rng.randint(30, 300))

    return [config(tree), *nodes(500 * scale), *stream(rng, 20_000 * scale, 1000, make)]


@case
def users(rng, scale):
    """10,000 users with limits under user-fair, and 30,000 jobs"""
    limits = [{"users": ["*"], "maxresources": {"vcore": 8}, "maxapplications": 2}]
    queue = {"name": "all", "limits": limits, "properties": {"application.sort.policy": "user-fair"}}

    def make(i, at):
        user = f"u{rng.randrange(int(10_000 * scale))}"
        return job(i, "root.all", request(rng), int(at), user, duration=rng.randint(30, 300))

    return [config([queue]), *nodes(300 * scale), *stream(rng, 30_000 * scale, 1000, make)]


@case
def resource_types(rng, scale):
    """50 resource types, and 50,000 tasks on 2,000 nodes"""
    types = [f"example.com/r{i}" for i in range(48)]
    cluster = nodes(2000 * scale, vcore=128, memory="512Gi", **dict.fromkeys(types, 16))
    jobs = [
        job(i, f"root.q{i % 20}", request(rng) | dict.fromkeys(rng.sample(types, 3), 1), count=25)
        for i in range(int(2000 * scale))
    ]
    return [config([{"name": f"q{i}"} for i in range(20)]), *cluster, *jobs]


@case
def binpacking(rng, scale):
    """50,000 tasks of 5,000 sizes packed onto 3,000 nodes"""

    def size():
        return {"vcore": f"{rng.randint(100, 7000)}m", "memory": f"{rng.randint(200, 28_000)}Mi"}

    jobs = [job(i, f"root.q{i % 20}", size(), count=10) for i in range(int(5000 * scale))]
    queues = config([{"name": f"q{i}"} for i in range(20)], nodesortpolicy={"type": "binpacking"})
    return [queues, *nodes(3000 * scale), *jobs]


@case
def selectors(rng, scale):
    """50,000 tasks that each select two of 40 pools, on 4,000 nodes"""
    cluster = nodes(4000 * scale, lambda i: {"labels": {"pool": f"p{i % 40}"}})
    jobs = [
        job(i, "root.all", request(rng), count=10, selector={"pool": [f"p{p}" for p in rng.sample(range(40), 2)]})
        for i in range(int(5000 * scale))
    ]
    return [config([{"name": "all"}]), *cluster, *jobs]


@case
def gangs(rng, scale):
    """5,000 gangs with time limits, a third of them within a rack, that keep 500 nodes full"""
    cluster = nodes(500 * scale, lambda i: {"labels": {"rack": f"r{i // 20}"}}, vcore=64, **{GPU: 8})

    def make(i, at):
        gpus, seconds = rng.choice([1, 2, 4, 8]), rng.randint(60, 600)
        rules = {"same": "rack"} if i % 3 == 0 else True
        group = {"count": rng.choice([2, 2, 4, 8, 16]), "duration": seconds, "time_limit": 2 * seconds}
        return job(i, f"root.q{i % 5}", {"vcore": 4 * gpus, GPU: gpus}, int(at), gang=rules, **group)

    return [config([{"name": f"q{i}"} for i in range(5)]), *cluster, *stream(rng, 5000 * scale, 10_000, make)]


@case
def devices(rng, scale):
    """20,000 tasks that choose GPUs and CPUs on 500 two-socket nodes"""
    machine = {
        "numa": [{"id": 0, "cpus": 32}, {"id": 1, "cpus": 32}],
        "devices": [{"id": f"gpu{i}", "resource": GPU, "numa": [i // 4]} for i in range(8)],
    }

    def make(i, at):
        gpus = rng.choice([0.25, 0.5, 1, 1, 2, 4])
        return job(i, "root.all", {"vcore": 4, GPU: gpus}, int(at), count=4, duration=rng.randint(60, 600))

    return [config([{"name": "all"}]), *nodes(500 * scale, lambda _: machine), *stream(rng, 5000 * scale, 2500, make)]


@case
def reloads(rng, scale):
    """20 reloads of 200 queues, with 30,000 tasks running and 20,000 waiting"""

    def queues(at):
        return config([{"name": f"q{i}", "resources": {"max": {"vcore": 10**6 + at}}} for i in range(200)], at)

    jobs = [job(i, f"root.q{i % 200}", request(rng), count=10) for i in range(int(5000 * scale))]
    return [queues(0), *nodes(1900 * scale), *jobs, *map(queues, range(1, 21))]


@case
def preemption(rng, scale):
    """Ten teams take their guarantees back, again and again, from work that fills 500 nodes"""
    count = int(500 * scale)
    owner = {"resources": {"guaranteed": {"vcore": count * 4}}, "properties": {"preemption.delay": "1s"}}
    queues = config([{"name": "spot"}, *({"name": f"t{t}", **owner} for t in range(10))])
    filler = [job(f"s{i}", "root.spot", request(rng), count=20) for i in range(count)]

    def make(i, at):
        return job(i, f"root.t{i % 10}", request(rng), int(at) + 1, count=2, duration=rng.randint(5, 30))

    return [queues, *nodes(count), *filler, *stream(rng, 3000 * scale, 3000, make)]


@case
def million(rng, scale):
    """A million tasks of 10,000 jobs in 200 queues, on 50,000 nodes"""
    tree = [{"name": f"o{o}", "queues": [{"name": f"t{t}"} for t in range(20)]} for o in range(10)]
    jobs = [job(i, f"root.o{i % 10}.t{i // 10 % 20}", request(rng), count=100) for i in range(int(10_000 * scale))]
    return [config(tree), *nodes(50_000 * scale, vcore=96, memory="384Gi"), *jobs]


def write_case(name, seed, scale, path):
    with path.open("w") as file:
        write_events(CASES[name](random.Random(seed), scale), file)


def run_case(name, seed, scale, directory):
    workload, log = Path(directory, f"{name}.jsonl"), Path(directory, "decisions.jsonl")
    # In another process, because a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_case, name, seed, scale, workload).result()
    cost = measure("simulate", workload, "--decisions", log)
    with log.open("rb") as lines:
        placed = sum(line.startswith(b'{"type":"place"') for line in lines)
    print(f"{name:15} {placed:9,} placed {cost}  {CASES[name].__doc__}", flush=True)


def engine_after(events):
    engine = Engine()
    for event in events:
        engine.apply(event_from(event))
    engine.schedule(0)
    gc.collect()
    return engine


def timed_step(engine, event, kind):
    """Milliseconds from a submission to its decisions, and how many of that kind there were."""
    at, event = event["at"], event_from(event)
    started = time.perf_counter()
    decisions = engine.apply(event) + engine.schedule(at)
    return (time.perf_counter() - started) * 1000, sum(isinstance(decision, kind) for decision in decisions)


def report(what, steps):
    times, counts = zip(*steps, strict=True)
    tasks = f"{min(counts)} to {max(counts)} tasks"
    print(f"{what}: first {times[0]:.1f} ms, median {statistics.median(times):.1f} ms; {tasks}")


def latencies(rng):
    spread = [job(f"s{i}", "root.a", request(rng), count=20) for i in range(1000)]
    engine = engine_after([config([{"name": "a"}]), *nodes(5000), *spread])
    steps = (timed_step(engine, job(i, "root.a", request(rng), gang=True, count=1000), Place) for i in range(7))
    report("A gang of 1,000 on 5,000 nodes", steps)

    owner = {"name": "owner", "resources": {"guaranteed": {"vcore": 10_000}}}
    running = [
        job(
            f"s{i}",
            "root.spot",
            {"vcore": 3, "memory": f"{rng.randint(1, 12)}Gi"},
            count=100,
            priority=-rng.randrange(3),
        )
        for i in range(1000)
    ]
    engine = engine_after([config([{"name": "spot"}, owner]), *nodes(5000, vcore=60, memory="256Gi"), *running])
    claims = (job(i, "root.owner", {"vcore": rng.choice([4, 8, 16])}, at=100, since=0) for i in range(7))
    report("A preemption among 100,000 running tasks", (timed_step(engine, claim, Preempt) for claim in claims))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join([*CASES, "latencies"]))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--keep", metavar="DIRECTORY", help="leave the workloads there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.cases or [*CASES, "latencies"]:
            if name == "latencies":
                latencies(random.Random(arguments.seed))
            else:
                run_case(name, arguments.seed, arguments.scale, arguments.keep or directory)


if __name__ == "__main__":
    main()
