"""Binding pods with claim templates, beside kube-scheduler and across a killed leader, on a real API server.

    python -m benchmarks.dra [race failover] [--nodes 500] [--pods 2000]

It needs the servers that scripts/test.py installs. Each node has 8 GPUs and 4 NICs, and each pod claims 2 GPUs by a
CEL selector, which fills the cluster. Pods and claims exist before the scheduler starts. The rate runs from the first
bind to the last, and CPU time includes start-up. kube-scheduler has its rate limit lifted. Every run ends with a check
that no device was given twice.
"""

import argparse
import time
from contextlib import contextmanager

import psutil

from benchmarks.kubernetes import bind_times, cluster, job_pod
from tests.kubernetes.support.claims import GPUS, add_classes, add_template, audit, exact, server_slices, using, wants
from tests.kubernetes.support.helpers import create_all
from tests.kubernetes.support.lab import eventually

LARGE = f'device.capacity["{GPUS}"].memory.compareTo(quantity("40Gi")) >= 0'


@contextmanager
def gpu_cluster(nodes):
    with cluster(nodes) as lab:
        add_classes(lab.api)
        create_all(lab.api, "resourceslices", [each for n in range(nodes) for each in server_slices(f"n{n}")])
        add_template(lab.api, "pair", wants(gpu=exact(2, LARGE)))
        yield lab


def add_pods(api, pods, scheduler_name):
    """Returns the version of the list once each has its claim."""
    create_all(api, "pods", [job_pod(n, schedulerName=scheduler_name, **using("pair")) for n in range(pods)])
    eventually(lambda: time.sleep(1) or all("resourceClaimStatuses" in pod["status"] for pod in api.list("pods")), 600)
    return api.call("GET", api.path("pods"), limit=1)["metadata"]["resourceVersion"]


def race(scheduler_name, nodes, pods):
    """Pods a second, and CPU seconds."""
    with gpu_cluster(nodes) as lab:
        version = add_pods(lab.api, pods, scheduler_name)
        started = time.monotonic()
        scheduler = lab.start_scheduler() if scheduler_name == "moorage" else lab.start_kube_scheduler()
        times = bind_times(lab.api, version, pods)
        cpu = sum(psutil.Process(scheduler.popen.pid).cpu_times()[:2])
        scheduler.kill()
        audit(lab.api)
    rate, seconds = (pods - 1) / (times[-1] - times[0]), times[-1] - started
    print(f"{scheduler_name}: {rate:.0f} pods/s, done {seconds:.1f} s after its start, on {cpu:.1f} CPU s", flush=True)
    return rate, cpu


def failover(nodes, pods):
    """Two replicas start together, and the leader is killed when a third of the pods are bound."""
    with gpu_cluster(nodes) as lab:
        api = lab.api
        version = add_pods(api, pods, "moorage")
        replicas = lab.start_scheduler(), lab.start_scheduler()
        leader = eventually(lambda: next((each for each in replicas if "leading" in each.log()), None))
        bind_times(api, version, pods // 3)
        leader.kill()
        killed = time.monotonic()
        bound = len(api.placements())
        stranded = sum("allocation" in claim["status"] for claim in api.list("resourceclaims")) - bound
        last = bind_times(api, version, pods)[-1]
        audit(api)
    print(
        f"failover: killed with {bound:,} pods bound and {stranded} more allocated; all {pods:,} bound",
        f"{last - killed:.1f} s later, no device twice",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", nargs="*", default=["race", "failover"])
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--pods", type=int, default=2000)
    options = parser.parse_args()
    if unknown := set(options.scenes) - {"race", "failover"}:
        parser.error(f"there is no scene {min(unknown)}")
    if not 3 <= options.pods <= 4 * options.nodes:
        parser.error("it takes at least 3 pods, and a node holds 4")
    if "race" in options.scenes:
        ours, theirs = (race(name, options.nodes, options.pods) for name in ("moorage", "default-scheduler"))
        print(f"{ours[0] / theirs[0]:.1f}x the speed on {ours[1] / theirs[1]:.2f} of the CPU", flush=True)
    if "failover" in options.scenes:
        failover(options.nodes, options.pods)


if __name__ == "__main__":
    main()
