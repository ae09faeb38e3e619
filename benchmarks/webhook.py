"""How long the admission webhook takes to answer, at rest and while the scheduler binds a burst of pods.

Run it as `python -m benchmarks.webhook`. It needs the servers that scripts/test.py installs. Times are a client's,
over TLS, from sending a review of a new pod to having read the answer.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.lab import Lab, eventually
from tests.kubernetes.support.webhook import Webhook

PAUSE_SECONDS = 0.002


def review_of(stored_pod):
    requester = {"username": "user1", "groups": ["team-a", "system:authenticated"]}
    request = {"uid": "1", "kind": {"kind": "Pod"}, "namespace": "default", "userInfo": requester, "object": stored_pod}
    return json.dumps({"request": request}).encode()


def milliseconds_until(is_over, connection, review):
    times = []
    while not is_over():
        started = time.perf_counter()
        answer = connection.request("POST", "/mutate", body=review)
        times.append((time.perf_counter() - started) * 1000)
        assert answer.json()["response"]["patch"]
        time.sleep(PAUSE_SECONDS)
    return times


def report(title, times):
    percentiles = statistics.quantiles(times, n=100, method="inclusive")
    print(f"{title}: {len(times)} answers, median {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms, ", end="")
    print(f"longest {max(times):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab, ThreadPoolExecutor(8) as threads:
        api = lab.api
        review = review_of(api.create("pods", pod("sample", schedulerName="default-scheduler"), dryRun="All"))
        connection = Webhook(lab).wait_until_called().connect()
        deadline = time.monotonic() + 3
        report("at rest", milliseconds_until(lambda: time.monotonic() > deadline, connection, review))

        list(threads.map(lambda i: api.create("nodes", node(f"node-{i}", cpu=64)), range(options.nodes)))
        list(threads.map(lambda i: api.create("pods", pod(f"pod-{i}")), range(options.pods)))
        lab.start_scheduler().wait_for(lambda: any(api.node_of(f"pod-{i}") for i in range(8)))
        started = time.monotonic()
        burst = threads.submit(eventually, lambda: api.node_of(f"pod-{options.pods - 1}"), 600)
        times = milliseconds_until(burst.done, connection, review)
        seconds = time.monotonic() - started
        report(f"while {len(api.placements())} pods were bound in {seconds:.1f} s", times)


if __name__ == "__main__":
    main()
