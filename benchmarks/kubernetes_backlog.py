"""A full cluster with a deep backlog of unlike pods, on a real API server: time to bind a freed node, and idle CPU.

    python -m benchmarks.kubernetes_backlog [--nodes 500] [--pods 20000] [--samples 40]

Each node is filled by one pod. The waiting pods differ in size, time limit, priority, namespace and node selector. A
sample deletes a running pod, and runs from the server's reply until a watch shows the next bind. Samples are taken
twice: while the scheduler is still writing the backlog's conditions and Events, and after that. CPU time includes the
scheduler's child processes. It needs the servers that scripts/test.py installs, and takes a few minutes.
"""

import argparse
import json
import random
import statistics
import time

import psutil

from benchmarks.kubernetes import ZONE, cluster
from tests.kubernetes.support.builders import pod
from tests.kubernetes.support.helpers import create_all, ready

NAMESPACES = [f"team-{number}" for number in range(10)]
PRIORITIES = [f"priority-{value}" for value in range(5)]
IDLE_SECONDS = 20
MAX_SETTLE_SECONDS = 900


def waiting_pod(number, rng):
    """It asks for more than half a node, so each freed node takes exactly one."""
    return pod(
        f"waiting-{number}",
        f"{rng.randint(16_001, 32_000)}m",
        resources={"memory": f"{rng.randint(1024, 200_000)}Mi"},
        namespace=rng.choice(NAMESPACES),
        labels={"applicationId": f"job-{number}"},
        restartPolicy="Never",
        activeDeadlineSeconds=rng.randint(3600, 86_400),
        priorityClassName=rng.choice(PRIORITIES),
        nodeSelector={ZONE: f"z{rng.randrange(3)}"} if rng.random() < 0.3 else {},
    )


def time_to_bind(api, node_number):
    version = api.call("GET", api.path("pods"), limit=1)["metadata"]["resourceVersion"]
    query = {"watch": "true", "fieldSelector": f"spec.nodeName=n{node_number}", "resourceVersion": version}
    with api.open("GET", "/api/v1/pods", timeoutSeconds=50, **query) as lines:
        api.delete("pods", f"running-{node_number}", gracePeriodSeconds=0)
        freed = time.monotonic()
        next(line for line in lines if json.loads(line)["type"] == "ADDED")
        return time.monotonic() - freed


def report(title, api, node_numbers):
    times = []
    for number in node_numbers:
        times.append(time_to_bind(api, number) * 1000)
        time.sleep(0.1)
    print(f"{title}: a freed node is bound after {statistics.median(times):.0f} ms (median), at most {max(times):.0f}")


def cpu_seconds(process):
    return sum(process.cpu_times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in process.children())


def wait_until_quiet(api, process):
    """Until no pod has been written for some seconds and no explanation is being computed."""
    query = {"watch": "true", "timeoutSeconds": 15}
    for _ in range(MAX_SETTLE_SECONDS // 5):
        version = api.call("GET", api.path("pods"), limit=1)["metadata"]["resourceVersion"]
        with api.open("GET", "/api/v1/pods", resourceVersion=version, **query) as lines:
            if next(iter(lines), None) is None and not process.children():
                return
        time.sleep(5)
    raise TimeoutError("the scheduler keeps writing")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--pods", type=int, default=20_000)
    parser.add_argument("--samples", type=int, default=40)
    options = parser.parse_args()
    rng, samples = random.Random(1), min(options.samples, options.nodes // 2)
    with cluster(options.nodes) as lab:
        api = lab.api
        for name in NAMESPACES:
            api.add_namespace(name)
        for value, name in enumerate(PRIORITIES):
            api.add_priority_class({"metadata": {"name": name}, "value": value})
        running = (pod(f"running-{n}", 32, nodeName=f"n{n}", restartPolicy="Never") for n in range(options.nodes))
        create_all(api, "pods", running)
        create_all(api, "pods", [waiting_pod(number, rng) for number in range(options.pods)])
        scheduler = ready(lab.start_scheduler())
        started, process = time.monotonic(), psutil.Process(scheduler.popen.pid)
        scheduler.wait_for(lambda: api.list("events", fieldSelector="reason=FailedScheduling", limit=1))
        print(f"the first pod is explained {time.monotonic() - started:.1f} s after the scheduler leads")
        report("while the backlog is being explained", api, range(samples))
        wait_until_quiet(api, process)
        before = cpu_seconds(process)
        time.sleep(IDLE_SECONDS)
        print(
            f"with nothing changing: {(cpu_seconds(process) - before) / IDLE_SECONDS:.1%} of a core;",
            f"{before:.0f} CPU s until then",
        )
        report("afterwards", api, range(samples, 2 * samples))


if __name__ == "__main__":
    main()
