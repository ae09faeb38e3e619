"""Gang planning and preemption on large, full clusters, in CPU time of the engine alone.

    python -m benchmarks.preemption [CASE ...]

Each case fills a cluster and then submits the work that is timed. Victims stop 30 s after they are told to.
"""

import argparse
import gc
import random
import time
from collections import Counter

from benchmarks.support.events import GPU, config
from moorage import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Place, Preempt
from moorage.model.events import Requeue

CASES = {}
WHOLE_NODE = {GPU: 8, "vcore": 32}
APART = {
    "identity": {"labels": {"app": "train"}},
    "anti_affinity": [{"topology_key": "host", "selector": [{"key": "app", "values": ["train"]}]}],
}


def case(function):
    CASES[function.__name__.replace("_", "-")] = function
    return function


def cluster(size, lender=None, **owner):
    owner = {"name": "owner", "resources": {"guaranteed": {GPU: size * 4}}} | owner
    yield config([owner, {"name": "lender", **(lender or {})}], nodesortpolicy={"type": "binpacking"})
    for i in range(size):
        labels = {"host": f"n{i}", "rack": f"r{i // 16}", "block": f"b{i // 256}"}
        capacity = {GPU: 8, "vcore": 64, "memory": "512Gi"}
        yield {"at": 0, "type": "node", "id": f"n{i}", "capacity": capacity, "labels": labels}


def job(name, queue, *tasks, gang=False, at=0):
    return {"at": at, "type": "job", "id": name, "queue": f"root.{queue}", "tasks": list(tasks), "gang": gang}


def fill(size, queue="lender", gang=False, priorities=1):
    """Tasks of one GPU on every GPU, sixteen to a job."""
    rng = random.Random(1)
    for i in range(size // 2):
        tasks = {"count": 16, "resources": {GPU: 1, "vcore": 4}, "priority": -rng.randrange(priorities)}
        yield job(f"old{i}", queue, tasks, gang=gang)


def unlike(count, **fields):
    rng = random.Random(2)
    for i in range(count):
        size = {GPU: rng.choice([1, 2, 4]), "vcore": rng.randint(1, 16), "memory": f"{rng.randint(1, 99_000)}Mi"}
        yield job(f"new{i}", "owner", {"resources": size, **fields}, at=1)


def large_gang(*extra, gang=True, **fields):
    return job("new", "owner", {"count": 512 - len(extra), "resources": WHOLE_NODE, **fields}, *extra, gang=gang, at=1)


@case
def gang_evicts_gangs():
    """512 members, 2,000 nodes"""
    return *cluster(2000), *fill(2000, gang=True), large_gang()


@case
def gang_evicts_tasks():
    """512 members, 2,000 nodes"""
    return *cluster(2000), *fill(2000), large_gang()


@case
def mixed_gang_evicts():
    """a launcher and 511 workers with anti-affinity, 2,000 nodes"""
    return *cluster(2000), *fill(2000, gang=True), large_gang({"resources": {"vcore": 40}}, constraints=APART)


@case
def gang_evicts_in_levels():
    """512 members, three levels, 2,000 nodes"""
    return *cluster(2000), *fill(2000, gang=True), large_gang(gang={"prefer_same": ["host", "rack", "block"]})


@case
def gang_lacks_victims():
    """512 members, 2,000 nodes, a lender that may lose one node too few"""
    lender = {"resources": {"guaranteed": {GPU: (2000 - 511) * 8}}}
    return *cluster(2000, lender), *fill(2000, gang=True), large_gang()


@case
def gang_starts_in_levels():
    """512 members, three levels, 5,000 idle nodes"""
    return *cluster(5000), large_gang(gang={"prefer_same": ["host", "rack", "block"]})


@case
def equal_tasks():
    """2,000 tasks, 1,280 nodes"""
    return *cluster(1280), *fill(1280), job("new", "owner", {"count": 2000, "resources": {GPU: 2, "vcore": 8}}, at=1)


@case
def unlike_tasks():
    """2,000 tasks of different sizes, 1,280 nodes"""
    return *cluster(1280), *fill(1280), *unlike(2000)


@case
def unlike_priorities():
    """the same, against victims of many priorities"""
    return *cluster(1280), *fill(1280, priorities=10**6), *unlike(2000)


@case
def priority_under_a_maximum():
    """500 urgent tasks in a queue at its maximum, 1,280 nodes"""
    owner = {"resources": {"max": {GPU: 640 * 8}}, "properties": {"preemption.priority": "enabled"}}
    return *cluster(1280, **owner), *fill(640, "owner"), *unlike(500, priority=1)


def run(events):
    """Returns the CPU time of planning and evicting, that of the starts once victims have left, and the counts."""
    engine, counts, victims = Engine(), Counter(), []

    def schedule(now):
        began = time.process_time()
        while (due := engine.next_wakeup()) is not None and due <= now:
            for decision in engine.schedule(now):
                counts[type(decision)] += now > 0 and (isinstance(decision, Preempt) or decision.job.startswith("new"))
                victims.extend([decision] if isinstance(decision, Preempt) else ())
        return time.process_time() - began

    for now in 0, 1:
        for event in events:
            if event["at"] == now:
                engine.apply(event_from(event))
        planning = schedule(now)
    planning += schedule(31)
    starting = 0
    for number, victim in enumerate(victims.copy(), 1):
        engine.apply(Requeue(at=61, job=victim.job, task=victim.task))
        if number % 10 == 0 or number == len(victims):
            starting += schedule(61)
    return planning, starting, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    for name in parser.parse_args().cases or CASES:
        gc.collect()
        gc.disable()
        planning, starting, counts = run(CASES[name]())
        print(
            f"{name:25} {planning * 1000:6.0f} ms, then {starting * 1000:5.0f} ms as victims leave: "
            f"{counts[Place]:4} started, {counts[Preempt]:4} evicted ({CASES[name].__doc__})",
            flush=True,
        )


if __name__ == "__main__":
    main()
