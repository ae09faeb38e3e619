"""Times `moorage simulate`, whole process, against YuniKorn's core on the same workloads, and audits every decision.

    python -m benchmarks.bursts [KIND ...] [--seed 1]

YuniKorn's times (support/yunikorn_times.json) were recorded at seed 1, and are rescaled to this machine by a fixed
piece of work. It exits 1 if a workload misses its floor.
"""

import argparse
import random
import shlex
import statistics
import sys

from benchmarks.support.audit import Violation, audit
from benchmarks.support.command import YUNIKORN, Failed, machine_slowness, simulate
from benchmarks.support.events import GPU, config, job, node, write_events


def tree(rng, orgs, teams, cores):
    """Two levels of queues with uneven guarantees, a maximum, and a limit on every user."""
    share = cores // (orgs * teams)
    queues = [
        {
            "name": f"org{o}",
            "queues": [
                {
                    "name": f"team{t}",
                    "properties": {"application.sort.policy": rng.choice(["fifo", "fair"])},
                    "resources": {
                        "guaranteed": {"vcore": max(1, int(share * rng.uniform(0.3, 1)))},
                        "max": {"vcore": max(96, share * 6)},
                    },
                    "limits": [{"limit": "each", "users": ["*"], "maxresources": {"vcore": max(64, share * 4)}}],
                }
                for t in range(teams)
            ],
        }
        for o in range(orgs)
    ]
    return queues, [f"root.org{o}.team{t}" for o in range(orgs) for t in range(teams)]


def mixed_nodes(count):
    for i in range(count):
        if i % 5 == 0:
            yield node(i, vcore=96, memory="768Gi", **{GPU: 8})
        else:
            cores = (32, 64, 96)[i % 3]
            yield node(i, vcore=cores, memory=f"{cores * 4}Gi")


def common_shape(rng, gpu_share):
    if rng.random() < gpu_share:
        gpus = rng.choice([1, 1, 1, 2, 4, 8])
        return {"vcore": gpus * rng.choice([4, 8]), "memory": f"{gpus * rng.choice([32, 64])}Gi", GPU: gpus}
    cores = rng.choice([1, 1, 2, 2, 4, 8])
    return {"vcore": cores, "memory": f"{cores * rng.choice([1, 2, 3, 4, 6])}Gi"}


def uniform(rng, nodes, jobs, tasks_each):
    yield config([{"name": q, "resources": {"guaranteed": {"vcore": 10}}} for q in "ab"])
    cores = rng.randint(11, 16)
    for i in range(nodes):
        yield node(i, vcore=cores, memory=f"{cores * 4}Gi")
    for i in range(jobs):
        yield job(i, f"root.{'ab'[i % 2]}", [{"count": tasks_each, "resources": {"vcore": 1, "memory": "4Gi"}}])


def flat(rng, scale):
    """Two queues, equal nodes, 100 jobs of 500 equal tasks: the fastest shape we found for YuniKorn."""
    yield from uniform(rng, int(5000 * scale), int(100 * scale), 500)


def wide(rng, scale):
    """The shape of YuniKorn's own benchmark, two very large jobs, at twice its size."""
    yield from uniform(rng, int(5000 * scale), 2, int(10_000 * scale))


def burst(rng, nodes, jobs, shape):
    queues, leaves = tree(rng, 10, 20, nodes * 70)
    yield config(queues, preemption={"enabled": False})
    yield from mixed_nodes(nodes)
    for i in range(jobs):
        driver = {"resources": {"vcore": 1, "memory": "2Gi"}, "originator": True}
        workers = {"count": rng.randint(1, 28), "resources": shape()}
        yield job(i, rng.choice(leaves), [driver, workers], user=f"u{rng.randrange(300)}")


def tenants(rng, scale):
    """200 queues and 2,000 jobs at once on a mixed cluster with capacity for nearly all."""
    yield from burst(rng, int(2000 * scale), int(2000 * scale), lambda: common_shape(rng, 0.02))


def shapes(rng, scale):
    """Like tenants, but no two jobs ask for the same resources."""

    def unique():
        return {"vcore": f"{rng.randint(200, 6000)}m", "memory": f"{rng.randint(256, 20_000)}Mi"}

    yield from burst(rng, int(2000 * scale), int(2000 * scale), unique)


def backlog(rng, scale):
    """Demand is twice the CPUs and several times the GPUs, so most tasks fit nowhere."""
    yield from burst(rng, int(300 * scale), int(800 * scale), lambda: common_shape(rng, 0.15))


def churn(rng, scale):
    """Ten minutes of arrivals and ends on a cluster that runs full, until all the work is done."""
    nodes = int(200 * scale)
    queues, leaves = tree(rng, 5, 10, nodes * 70)
    yield config(queues, preemption={"enabled": False})
    yield from mixed_nodes(nodes)
    for i, at in enumerate(sorted(rng.randrange(600) for _ in range(int(2500 * scale)))):
        group = {"count": rng.randint(1, 15), "resources": common_shape(rng, 0.03), "duration": rng.randint(20, 300)}
        yield job(i, rng.choice(leaves), [group], at, user=f"u{rng.randrange(100)}")


def reclaim(rng, scale):
    """One queue fills the cluster, then ten others claim their guarantees: half of it."""
    nodes = int(200 * scale)
    owner = {"resources": {"guaranteed": {"vcore": nodes * 16 // 20}}, "properties": {"preemption.delay": "1s"}}
    yield config([{"name": "spot"}] + [{"name": f"team{t}", **owner} for t in range(10)])
    for i in range(nodes):
        yield node(i, vcore=16, memory="64Gi")
    for i in range(nodes // 5):
        yield job(i, "root.spot", [{"count": 40, "resources": {"vcore": 2, "memory": f"{rng.choice([2, 4, 8])}Gi"}}])
    for t in range(10):
        group = {"count": nodes * 16 // 20 // 4, "resources": {"vcore": 4, "memory": "4Gi"}}
        yield job(nodes + t, f"root.team{t}", [group], at=2)


KINDS = {kind.__name__: kind for kind in (flat, wide, tenants, shapes, backlog, churn, reclaim)}


def timed(events, runs, expected):
    """The number of starts, and the median seconds."""
    logs, seconds = zip(*(simulate(events) for _ in range(runs)), strict=True)
    counts = audit(events, logs[0])
    if any(log != logs[0] for log in logs):
        raise Violation("two runs decided differently")
    if any(counts[name] != count for name, count in expected.items()):
        raise Violation(f"expected {expected}, got {dict(counts)}")
    return counts["place"], statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--write", type=float, metavar="SCALE", help="print the workload at this size; time nothing")
    parser.add_argument("--peer", type=shlex.split, help="a command to time now, in place of the recorded times")
    args = parser.parse_args()
    if args.write:
        return write_events(KINDS[args.kinds[0]](random.Random(args.seed), args.write), sys.stdout)
    slowness, short, ratios = machine_slowness(), [], []
    for kind in args.kinds:
        events, recorded = list(KINDS[kind](random.Random(args.seed), 1)), YUNIKORN["workloads"][kind]
        try:
            placed, ours = timed(events, args.runs, recorded.get("decisions", {}))
        except (Failed, Violation) as error:
            print(f"{kind:8} {error}")
            short.append(kind)
            continue
        theirs = simulate(events, command=args.peer)[1] if args.peer else recorded["seconds"] * slowness
        ratios.append(theirs / ours)
        print(f"{kind:8} {placed:6} placed in {ours:5.2f} s, YuniKorn {theirs:5.1f} s: ", end="")
        print(f"{ratios[-1]:5.1f}x (floor {recorded['floor']}x)")
        if ratios[-1] < recorded["floor"]:
            short.append(kind)
    print(f"geometric mean {statistics.geometric_mean(ratios) if ratios else 0:.1f}x; short: {short or 'none'}")
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
