"""Scores decisions on public traces, by the protocols of published results. It exits 1 if a floor is missed.

    python -m benchmarks.quality packing DIRECTORY [default cpu250 ...] [--seeds 1 2 3]
    python -m benchmarks.quality waiting DIRECTORY [KTH CTC SDSC]

packing: DIRECTORY has the openb_*.csv files of cluster-trace-gpu-v2023 in alibaba/clusterdata. As for FGD (USENIX ATC
2023), pods arrive one at a time in random order and never leave; one that fits must be placed, and one that does not is
dropped. The score is the share of all GPUs that is allocated when demand reaches 100%.

waiting: DIRECTORY has the cleaned KTH, CTC and SDSC SP2 logs of the Parallel Workloads Archive, as KTH*.swf.gz and so
on. As in jad-darrous/predictsim, there is one pool of processors, and slowdown is max(1, (wait + run) / max(run, 10)).
"""

import argparse
import csv
import gzip
import random
import statistics
import sys
from pathlib import Path

from benchmarks.support.audit import WHOLE, Accounting, Violation, audit
from benchmarks.support.command import Failed, simulate
from benchmarks.support.events import GPU, config, job

# Percent of the cluster's GPUs allocated when demand reaches 100%: FGD (USENIX ATC 2023), mean of ten orders.
FGD = {"default": 95.23, "cpu250": 93.20, "gpushare100": 86.64, "gpuspec33": 87.84, "multigpu50": 97.09}
# Mean bounded slowdown and the longest wait in days under EASY backfilling, as we reproduced it.
EASY = {"KTH": (92.7, 3.0), "CTC": (48.8, 3.5), "SDSC": (87.8, 5.3)}


def rows(directory, name):
    with (directory / f"openb_{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def gpu_demand(pod):
    return int(pod["num_gpu"]) * int(pod["gpu_milli"])


def cpu_and_memory(row):
    return {"vcore": f"{row['cpu_milli']}m", "memory": f"{row['memory_mib']}Mi"}


def arrivals(pods, capacity, rng):
    """Shuffle, then draw more at random until demand is just past the cluster's size."""
    shuffled, order, demand = iter(rng.sample(pods, len(pods))), [], 0
    while demand < capacity * 1.005:
        order.append(next(shuffled, {}) or rng.choice(pods))
        demand += gpu_demand(order[-1])
    return order


def fits(accounting, task, node):
    if not accounting.has_capacity(("node", node["id"]), task.needs):
        return False
    if "selector" in task.group and node["labels"]["model"] not in task.group["selector"]["model"]:
        return False
    need = task.needs.get(GPU, 0)
    free = sum(
        accounting.has_capacity(("device", node["id"], d["id"]), {GPU: min(need, WHOLE)}) for d in node["devices"]
    )
    return free >= -(-need // WHOLE)


def packing(directory, name, seed):
    nodes = rows(directory, "node_list_gpu_node")
    capacity = sum(int(node["gpu"]) for node in nodes) * WHOLE
    pods = arrivals(rows(directory, f"pod_list_{name}"), capacity, random.Random(seed))
    events = [config([{"name": "all"}], nodesortpolicy={"type": "least-fragmentation"})]
    for node in nodes:
        devices = [{"id": f"gpu{i}", "resource": GPU} for i in range(int(node["gpu"]))]
        details = {"capacity": cpu_and_memory(node), "labels": {"model": node["model"]}, "devices": devices}
        events.append({"at": 0, "type": "node", "id": node["sn"], **details})
    for i, pod in enumerate(pods):
        group = {"resources": cpu_and_memory(pod)}
        if gpu_demand(pod):
            group["resources"][GPU] = f"{gpu_demand(pod) / WHOLE:g}"
        if pod.get("gpu_spec"):
            group["selector"] = {"model": pod["gpu_spec"].split("|")}
        events.append(job(i, "root.all", [group], at=i + 1, patience=0))
    placed = {d["task"]: d for d in simulate(events)[0] if d["type"] == "place"}
    accounting, demand, allocated, samples = Accounting(events), 0, 0, []
    for i, pod in enumerate(pods):
        demand += gpu_demand(pod)
        if decision := placed.get(f"j{i}-0"):
            if decision["at"] != i + 1:
                raise Violation(f"placed after its patience ran out: {decision}")
            accounting.place(decision)
            allocated += gpu_demand(pod)
        elif any(fits(accounting, accounting.tasks[f"j{i}-0"], node) for node in accounting.nodes.values()):
            raise Violation(f"j{i} was refused although it fits")
        if round(100 * demand / capacity) == 100:
            samples.append(100 * allocated / capacity)
    return statistics.mean(samples)


def waiting(directory, name):
    events, size = [config([{"name": "all", "properties": {"application.sort.policy": "responsive"}}])], 0
    with gzip.open(next(directory.glob(f"{name}*")), "rt", errors="replace") as log:
        for line in log:
            if line.startswith("; MaxProcs:"):
                size = int(line.split(":")[1])
                events.append({"at": 0, "type": "node", "id": "pool", "capacity": {"vcore": size}})
            elif (fields := line.split()) and not line.startswith(";"):
                number, at, run, given, asked, limit = (int(fields[i]) for i in (0, 1, 3, 4, 7, 8))
                if 0 < max(given, asked) <= size and run > 0 and limit > 0 and at >= 0:
                    cores = asked if asked > 0 else given
                    group = {"resources": {"vcore": cores}, "duration": min(run, limit), "time_limit": limit}
                    events.append(job(number, "root.all", [group], at, user=f"u{fields[11]}"))
    decisions = simulate(events)[0]
    audit(events, decisions)
    starts = {d["job"]: d["at"] for d in decisions if d["type"] == "place"}
    jobs = [(starts[e["id"]] - e["at"], e["tasks"][0]["duration"]) for e in events if e["type"] == "job"]
    slowdown = statistics.mean(max(1, (wait + run) / max(run, 10)) for wait, run in jobs)
    return slowdown, max(wait for wait, _ in jobs) / 86400


def report_packing(directory, names, seeds):
    margins = []
    for name in names or FGD:
        score = statistics.mean(packing(directory, name, seed) for seed in seeds)
        margins.append(score - FGD[name])
        print(f"{name:12} {score:.2f}% of GPUs allocated, FGD {FGD[name]:.2f}%")
    print(f"against FGD: mean {statistics.mean(margins):+.2f} points (floor +0.3), worst {min(margins):+.2f} (-0.2)")
    return statistics.mean(margins) >= 0.3 and min(margins) >= -0.2


def report_waiting(directory, names):
    ratios = []
    for name in names or EASY:
        slowdown, days = waiting(directory, name)
        ratios.append((slowdown / EASY[name][0], days / EASY[name][1]))
        print(f"{name:5} slowdown {slowdown:.1f}, longest wait {days:.1f} days; EASY {EASY[name]}")
    mean, worst = statistics.geometric_mean(r[0] for r in ratios), max(r[1] for r in ratios)
    print(f"against EASY: slowdown {mean:.2f}x (at most 0.5), longest wait {worst:.2f}x (at most 2)")
    return mean <= 0.5 and worst <= 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["packing", "waiting"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", help=f"{', '.join(FGD)}; or {', '.join(EASY)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    args = parser.parse_args()
    try:
        if args.measure == "packing":
            met = report_packing(args.directory, args.names, args.seeds)
        else:
            met = report_waiting(args.directory, args.names)
    except (Failed, Violation) as error:
        sys.exit(str(error))
    sys.exit(not met)
