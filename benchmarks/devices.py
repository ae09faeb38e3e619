"""How long it takes to choose devices on one machine, and to choose nodes under `least-fragmentation`.

The machines have 34 NUMA nodes and 16 GPUs, and every memo is emptied before each choice. All times are CPU time.
"""

import random
import statistics
import time

from moorage.config.load import load_policy
from moorage.devices import allocator, machine
from moorage.devices.machine import machine_for
from moorage.devices.usage import Request
from moorage.engine.engine import Engine
from moorage.model.decisions import Place
from moorage.model.events import Finish, SetNode, Submit, TaskGroup
from moorage.model.quantity import GPU, UNIT, VCORE
from moorage.model.resources import NOTHING, Resources
from moorage.model.topology import Device, NumaNode

NIC = "moorage.io/rdma"
SAMPLES = 400
PACKING = """
partitions:
  - name: default
    nodesortpolicy: {type: least-fragmentation}
    queues: [{name: root, submitacl: "*", queues: [{name: all}]}]
"""


def gpus(place):
    paths = [(f"root{number // 4}", f"switch{number // 2}") for number in range(16)]
    return [Device(f"gpu{n}", GPU, place(n), pcie=paths[n], switch_links=18) for n in range(16)]


def nics(place):
    return [Device(f"nic{n}", NIC, place(2 * n), pcie=(f"root{n // 2}", f"switch{n}")) for n in range(8)]


MACHINES = {
    "CPUs on 2 nodes, GPU memory on 32": (
        [NumaNode(id, 72 if id < 2 else 0) for id in range(34)],
        gpus(lambda n: (n // 8, 2 + 2 * n, 3 + 2 * n)) + nics(lambda n: (n // 8,)),
    ),
    "CPUs on all 34, a GPU on every other": (
        [NumaNode(id, 8, socket=id // 9) for id in range(34)],
        gpus(lambda n: (2 * n,)) + nics(lambda n: (2 * n,)),
    ),
}


def milliseconds(host, rng):
    fullness = rng.random() / 2
    devices = [device.id for device in host.devices if rng.random() < fullness]
    cpus = [cpu for cpu in range(host.cpus) if rng.random() < fullness]
    usage = host.force(0, Request(NOTHING), devices, cpus).load
    count = rng.choice([1, 2, 4, 8])
    amounts = {GPU: count, VCORE: count * rng.choice([0, 4, 8]), NIC: rng.choice([0, count // 2])}
    request = Request(Resources({name: amount * UNIT for name, amount in amounts.items()}))
    times = []
    for _ in range(3):
        for memo in machine._slot_request, machine._choose, allocator.width:
            memo.cache_clear()
        start = time.thread_time()
        host.choose(usage, request)
        times.append(1000 * (time.thread_time() - start))
    return min(times)


def task(rng):
    gpu = rng.choice([0, 100, 250, 300, 500, 700, 1000, 1000, 1000, 2000, 4000])
    return TaskGroup(Resources({GPU: gpu, VCORE: rng.choice([1, 2, 4, 8, 12]) * UNIT}))


def singles(count, rng):
    return [Submit(f"j{number}", [task(rng)], "root.all", at=0) for number in range(count)]


def burst(count, rng):
    return [Submit("many", [task(rng) for _ in range(count)], "root.all", at=0)]


def gangs(count, size):
    member = TaskGroup(Resources({GPU: UNIT, VCORE: 4 * UNIT}), size)
    return [Submit(f"j{number}", [member], "root.all", gang=True, at=0) for number in range(count)]


def placements_per_second(nodes, events):
    engine = Engine(load_policy(PACKING))
    devices = tuple(Device(f"gpu{n}", GPU) for n in range(8))
    for number in range(nodes):
        engine.apply(SetNode(f"n{number}", Resources({VCORE: 96 * UNIT}), devices=devices, at=0))
    start, placed = time.process_time(), 0
    for event in events:
        placed += sum(isinstance(decision, Place) for decision in engine.apply(event) + engine.schedule(0))
    return placed, placed / (time.process_time() - start)


def time_packing():
    rng = random.Random(1)
    churn = [event for job in singles(5000, rng) for event in (job, Finish(job.id, at=0))]
    runs = {
        "1 node, jobs come and go": (1, churn),
        "500 nodes, mixed tasks one by one": (500, singles(4000, rng)),
        "5,000 nodes, mixed tasks one by one": (5000, singles(40_000, rng)),
        "5,000 nodes, mixed tasks at once": (5000, burst(40_000, rng)),
        "5,000 nodes, gangs of 1,000": (5000, gangs(40, 1000)),
    }
    print(f"\n{'least-fragmentation':38}  placed  per second")
    for name, run in runs.items():
        print("{:38} {:7,} {:11,.0f}".format(name, *placements_per_second(*run)))


def time_choices():
    print(f"{'machine':38} {'policy':17} median     p99 slowest (ms)")
    for name, description in MACHINES.items():
        for policy in "none", "best-effort", "restricted", "single-numa-node":
            host, rng = machine_for(*description, policy), random.Random(1)
            times = sorted(milliseconds(host, rng) for _ in range(SAMPLES))
            figures = statistics.median(times), times[SAMPLES * 99 // 100], times[-1]
            print(f"{name:38} {policy:15}", *(f"{figure:7.3f}" for figure in figures))


def main():
    time_choices()
    time_packing()


if __name__ == "__main__":
    main()
