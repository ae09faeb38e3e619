"""Binding speed beside kube-scheduler, failover time, and memory, on a real API server.

    python -m benchmarks.kubernetes [plain anti-affinity spread soft gangs pod-groups failover memory history]
        [--nodes N] [--pods N]

It needs the servers that scripts/test.py installs. Each run has a fresh cluster whose nodes and pods exist before the
scheduler starts. The rate runs from the first bind to the last, and CPU time includes start-up. kube-scheduler has
its rate limit lifted; it knows no gangs, so it binds their pods singly. In `soft`, each pod has a preferred
anti-affinity by host and a ScheduleAnyway spread by zone. In `pod-groups`, every ten pods have a scheduler-plugins
PodGroup. `history` binds one pod to a job, with and without the recording of the history, three times each.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import create_all, group, member, ready
from tests.kubernetes.support.lab import Lab, eventually
from tests.kubernetes.support.operators import COSCHEDULING, create, custom, in_group, install

PODS_PER_JOB = 50
PODS_PER_GROUP = 10
MAX_WATCHES = 1000
NO_HISTORY = "from moorage.accounting.history import History\nHistory.start = lambda *_, **__: None"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"


def rules_of(workload, job):
    peers = {"labelSelector": {"matchLabels": {"applicationId": job}}}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [peers | {"topologyKey": HOST}]}
    even = peers | {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    shy = {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": peers | {"topologyKey": HOST}}
        ]
    }
    return {
        "soft": {
            "affinity": {"podAntiAffinity": shy},
            "topologySpreadConstraints": [even | {"whenUnsatisfiable": "ScheduleAnyway"}],
        },
        "anti-affinity": {"affinity": {"podAntiAffinity": apart}},
        "spread": {"topologySpreadConstraints": [even]},
        "gangs": {"annotations": member("worker", group("worker", PODS_PER_JOB))},
    }.get(workload, {})


def job_pod(number, workload="plain", **spec):
    job = f"job-{number // PODS_PER_JOB}"
    if workload == "history":
        return pod(f"job{number}-0", labels={"applicationId": f"job{number}"}, **spec)
    if workload == "pod-groups":
        return in_group(COSCHEDULING, f"group-{number // PODS_PER_GROUP}", f"{job}-{number}", **spec)
    return pod(f"{job}-{number}", labels={"applicationId": job}, **rules_of(workload, job), **spec)


@contextmanager
def cluster(nodes):
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        create_all(lab.api, "nodes", [node(f"n{n}", 32, "256Gi", labels={ZONE: f"z{n % 3}"}) for n in range(nodes)])
        yield lab


def bind_times(api, version, count):
    """The server drops a watch that falls behind, so this resumes it."""
    times = []
    for _ in range(MAX_WATCHES):
        query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "resourceVersion": version}
        with api.open("GET", api.path("pods"), **query) as lines:
            for line in lines:
                times += [time.monotonic()] * line.startswith(b'{"type":"ADDED"')
                if len(times) == count:
                    return times
        version = json.loads(line)["object"]["metadata"]["resourceVersion"]
    raise TimeoutError(f"only {len(times)} of {count} pods were bound")


def check(workload, placements):
    by_job = {}
    for name, place in placements.items():
        by_job.setdefault(name.rpartition("-")[0], []).append(int(place[1:]))
    assert max(Counter(placements.values()).values()) <= 32
    for places in by_job.values():
        zones = [sum(place % 3 == zone for place in places) for zone in range(3)]
        assert workload not in ("anti-affinity", "soft") or len(set(places)) == len(places)
        assert workload != "spread" or max(zones) - min(zones) <= 1


def race(workload, scheduler_name, nodes, pods, **environment):
    """Pods a second, and CPU seconds."""
    with cluster(nodes) as lab:
        if workload == "pod-groups":
            install(lab.api, COSCHEDULING)
            for first in range(0, pods, PODS_PER_GROUP):
                size = min(PODS_PER_GROUP, pods - first)
                spec = {"minMember": size, "minResources": {"cpu": size}}
                create(lab.api, custom(COSCHEDULING, f"group-{first // PODS_PER_GROUP}", spec))
        create_all(lab.api, "pods", [job_pod(n, workload, schedulerName=scheduler_name) for n in range(pods)])
        version = lab.api.call("GET", lab.api.path("pods"), limit=1)["metadata"]["resourceVersion"]
        scheduler = lab.start_scheduler(**environment) if scheduler_name == "moorage" else lab.start_kube_scheduler()
        times = bind_times(lab.api, version, pods)
        cpu = sum(psutil.Process(scheduler.popen.pid).cpu_times()[:2])
        scheduler.kill()
        check(workload, lab.api.placements())
    return (pods - 1) / (times[-1] - times[0]), cpu


def cost_of_history(nodes, pods):
    """The product has no switch for the history, so a start-up hook of Python's keeps it from starting."""
    with tempfile.TemporaryDirectory() as hooks:
        Path(hooks, "sitecustomize.py").write_text(NO_HISTORY)
        trials = [
            [race("history", "moorage", nodes, pods, **env) for env in ({}, {"PYTHONPATH": hooks})] for _ in range(3)
        ]
    (rate, cpu), (bare_rate, bare_cpu) = (map(median, zip(*side, strict=True)) for side in zip(*trials, strict=True))
    print(
        f"history: {rate:.0f} pods/s on {cpu:.2f} CPU s; without it {bare_rate:.0f} on {bare_cpu:.2f};",
        f"{rate / bare_rate - 1:+.1%} in speed, {cpu / bare_cpu - 1:+.1%} in CPU",
    )


def failover(lab, leader):
    """Seconds from killing the leader, just after a renewal, to the standby's first bind."""
    ready(lab.start_scheduler())
    renewal = lab.api.get("leases", "moorage", "moorage")
    while lab.api.get("leases", "moorage", "moorage") == renewal:
        time.sleep(0.02)
    leader.kill()
    killed = time.monotonic()
    lab.api.create("pods", pod("after-failover"))
    eventually(lambda: lab.api.node_of("after-failover"))
    return time.monotonic() - killed


def full_cluster(nodes, pods):
    """Nine pods in ten run already, and the scheduler binds the rest."""
    with cluster(nodes) as lab:
        running = pods * 9 // 10
        create_all(lab.api, "pods", (job_pod(n, nodeName=f"n{n % nodes}") for n in range(running)))
        create_all(lab.api, "pods", (job_pod(n) for n in range(running, pods)))
        version = lab.api.call("GET", lab.api.path("pods"), limit=1)["metadata"]["resourceVersion"]
        started, leader = time.monotonic(), lab.start_scheduler()
        first_bind = bind_times(lab.api, version, pods - running)[0] - started
        status = Path(f"/proc/{leader.popen.pid}/status").read_text()
        peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
        print(
            f"{nodes:,} nodes, {pods:,} pods: peak {peak:.0f} MiB, first bind {first_bind:.1f} s after the start,",
            f"the standby binds {failover(lab, leader):.1f} s after the leader is killed",
        )


def main():
    races = ["plain", "anti-affinity", "spread", "soft", "gangs", "pod-groups"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*races, "failover", "memory"])
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=3000)
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*races, "failover", "memory", "history"}:
        parser.error(f"there is no workload {min(unknown)}")
    for workload in options.workloads:
        if workload == "memory":
            full_cluster(5000, 50_000)
        elif workload == "history":
            cost_of_history(options.nodes, options.pods)
        elif workload == "failover":
            full_cluster(options.nodes, options.pods)
        else:
            rate, cpu = race(workload, "moorage", options.nodes, options.pods)
            peer_rate, peer_cpu = race(workload, "default-scheduler", options.nodes, options.pods)
            print(
                f"{workload}: {rate:.0f} pods/s on {cpu:.1f} CPU s; kube-scheduler {peer_rate:.0f} on {peer_cpu:.1f};",
                f"{rate / peer_rate:.1f}x the speed on {cpu / peer_cpu:.2f} of the CPU",
                flush=True,
            )


if __name__ == "__main__":
    main()
