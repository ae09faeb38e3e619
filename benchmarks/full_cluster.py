"""Times `moorage simulate` on a full cluster with a deep and varied backlog, and audits every decision.

    python -m benchmarks.full_cluster [KIND ...] [--seed 1]

Each workload runs at two sizes. A start must cost about as much in the larger as in the smaller, and little in itself.
Times are whole process; rates are rescaled to the machine on which YuniKorn was timed. It exits 1 if a floor is missed.
"""

import argparse
import random
import shlex
import sys

from benchmarks.support.audit import Violation, audit
from benchmarks.support.command import Failed, machine_slowness, simulate
from benchmarks.support.events import GPU, config, job, write_events
from benchmarks.support.mixes import MIXES, mix

MAX_GROWTH = 15


def machine(index, gpus=0, numa=False):
    labels = {"host": f"n{index}", "rack": f"r{index // 32}"}
    event = {"at": 0, "type": "node", "id": f"n{index}", "labels": labels}
    event["capacity"] = {"vcore": 64, "memory": "512Gi"} | ({GPU: gpus} if gpus and not numa else {})
    if numa:
        event["numa"] = [{"id": 0, "cpus": 32}, {"id": 1, "cpus": 32}]
        event["devices"] = [{"id": f"gpu{i}", "resource": GPU, "numa": [i // 4]} for i in range(gpus)]
    return event


def any_size(rng):
    return {"vcore": rng.randint(1, 32), "memory": f"{rng.randint(1000, 250_000)}Mi"}


def anti_affinity(label):
    term = {"topology_key": "host", "selector": [{"key": "app", "values": [label]}]}
    return {"identity": {"labels": {"app": label}}, "anti_affinity": [term]}


def unlike(rng, scale):
    """Five queues on 100 nodes, and no two requests alike."""
    yield config([{"name": f"q{q}"} for q in range(5)])
    yield from map(machine, range(100))
    for i in range(2000 * scale):
        yield job(i, f"root.q{i % 5}", [{"resources": any_size(rng), "duration": rng.randint(100, 1000)}])


def quota(rng, scale):
    """The same behind each queue's maximum, on a cluster with free capacity."""
    yield config([{"name": f"q{q}", "resources": {"max": {"vcore": 800}}} for q in range(5)])
    yield from map(machine, range(100))
    for i in range(2000 * scale):
        yield job(i, f"root.q{i % 5}", [{"resources": any_size(rng), "duration": rng.randint(100, 1000)}])


def backfill(rng, scale):
    """Every job has its own time limit, and one in ten needs a whole node."""
    yield config([{"name": f"q{q}"} for q in range(5)])
    yield from map(machine, range(100))
    for i in range(2000 * scale):
        duration, size = rng.randint(100, 1000), {"vcore": 64} if rng.random() < 0.1 else any_size(rng)
        group = {"resources": size, "duration": duration, "time_limit": duration + rng.randrange(3000)}
        yield job(i, f"root.q{i % 5}", [group])


def users(rng, scale):
    """`user-fair`, with a limit on each of many users."""
    limits = [{"limit": "each", "users": ["*"], "maxresources": {"vcore": 64}}]
    yield config([{"name": "all", "limits": limits, "properties": {"application.sort.policy": "user-fair"}}])
    yield from map(machine, range(100))
    for i in range(2000 * scale):
        group = {"resources": {"vcore": rng.choice([4, 16, 32, 64])}, "duration": rng.randint(100, 1000)}
        yield job(i, "root.all", [group | {"time_limit": 3600}], user=f"u{rng.randrange(600 * scale)}")


def priorities(rng, scale):
    """Every job has its own priority, and a second queue claims its guarantee late."""
    yield config([{"name": name, "resources": {"guaranteed": {"vcore": 3200}}} for name in "ab"])
    yield from map(machine, range(100))
    for i in range(2000 * scale):
        group = {"resources": {"vcore": 16}, "priority": rng.randrange(10**6), "duration": rng.randint(100, 1000)}
        yield job(i, *(("root.a", [group], 0) if i < 1000 * scale else ("root.b", [group], 100)))


def replicas(rng, scale):
    """Each job keeps its three tasks on separate nodes."""
    yield config([{"name": "all"}])
    yield from map(machine, range(100))
    for i in range(700 * scale):
        group = {"count": 3, "resources": {"vcore": 16}, "duration": rng.randint(100, 1000)}
        yield job(i, "root.all", [group | {"constraints": anti_affinity(f"j{i}")}])


def gangs(rng, scale):
    """Gangs of every size wait for 200 GPU nodes."""
    yield config([{"name": f"q{q}"} for q in range(5)])
    yield from (machine(i, gpus=8) for i in range(200))
    for i in range(400 * scale):
        size = {GPU: rng.choice([1, 2, 4, 8]), "vcore": rng.randint(1, 32), "memory": f"{rng.randint(1, 200)}Gi"}
        group = {"count": rng.randint(2, 16), "resources": size, "duration": rng.randint(100, 1000)}
        yield job(i, f"root.q{i % 5}", [group | {"time_limit": rng.choice([1000, 2000, 4000])}], gang=True)


def training(rng, scale):
    """Everything at once on a GPU cluster that grows too: guarantees, limits, NUMA, racks, gangs and preemption."""
    nodes = 128 * scale
    limits = [{"limit": "each", "users": ["*"], "maxresources": {GPU: nodes}}]
    team = {"resources": {"guaranteed": {GPU: nodes * 8 // 12}}, "limits": limits}
    yield config([{"name": f"t{t}", "properties": {"application.sort.policy": "user-fair"}, **team} for t in range(10)])
    yield from (machine(i, gpus=8, numa=True) for i in range(nodes))
    for i in range(5 * nodes):
        group = {"duration": rng.randint(600, 3600), "time_limit": rng.choice([3600, 7200, 14_400])}
        kind, gang = rng.random(), False
        if kind < 0.5:
            size = {GPU: rng.choice([1, 1, 2, 4]), "vcore": rng.choice([2, 4, 8]), "memory": "32Gi"}
            group |= {"resources": size, "aligned": rng.random() < 0.3}
        elif kind < 0.7:
            size = {"vcore": rng.choice([1, 2, 4]), "memory": "8Gi"}
            group |= {"resources": size, "count": rng.randint(1, 4), "constraints": anti_affinity(f"j{i}")}
        elif kind < 0.85:
            size, gang = {GPU: rng.choice([2, 4]), "vcore": 8, "memory": "64Gi"}, True
            group |= {"resources": size, "count": rng.choice([2, 4])}
        else:
            size, gang = {GPU: 8, "vcore": 32, "memory": "256Gi"}, {"same": "rack"}
            group |= {"resources": size, "count": rng.choice([2, 2, 4, 8])}
        t = min(9, int(rng.expovariate(0.35)))
        yield job(i, f"root.t{t}", [group], i * 3600 // (5 * nodes), user=f"u{t}-{rng.randrange(10)}", gang=gang)


def takeback(rng, scale):
    """A gang claims a quarter of a cluster full of small gangs. A second one lacks victims while small jobs pass."""
    nodes = 200 * scale
    owners = [{"name": name, "resources": {"guaranteed": {GPU: nodes * 4}}} for name in "ab"]
    yield config([*owners, {"name": "spot"}], nodesortpolicy={"type": "binpacking"})
    yield from (machine(i, gpus=8) for i in range(nodes))
    for i in range(nodes // 2):
        group = {"count": 16, "resources": {GPU: 1, "vcore": 4}, "priority": 5 * (i < nodes * 3 // 10)}
        yield job(i, "root.spot", [group], gang=True)
    for i, name in enumerate("ab"):
        yield job(nodes + i, f"root.{name}", [{"count": nodes // 4, "resources": {GPU: 8, "vcore": 32}}], 10, gang=True)
    for i in range(200):
        yield job(2 * nodes + i, "root.spot", [{"resources": {"vcore": 1}, "duration": rng.randint(1, 9)}], 100 + i)


KINDS = {k.__name__: k for k in (unlike, quota, backfill, users, priorities, replicas, gangs, training, takeback)}
# Starts a second at the larger size.
FLOORS = dict.fromkeys(KINDS, 4000) | {"training": 1500}


def workload(name):
    return KINDS.get(name) or mix(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=f"{', '.join(KINDS)}; mixes; or TRAIT+TRAIT...")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=30, help="seconds for one run")
    parser.add_argument("--write", type=int, metavar="SCALE", help="print the workload at this size, and time nothing")
    parser.add_argument("--peer", type=shlex.split, help="a command to time too, at the smaller size")
    args = parser.parse_args()
    if args.write:
        return write_events(workload(args.kinds[0])(random.Random(args.seed), args.write), sys.stdout)
    slowness = machine_slowness()
    short = []
    names = MIXES if args.kinds == ["mixes"] else args.kinds
    for name in names:
        kind, floor = workload(name), FLOORS.get(name, 0)
        print(f"{name:10} ", end="", flush=True)
        try:
            times = []
            for scale in (1, 10):
                events = list(kind(random.Random(args.seed), scale))
                decisions, seconds = simulate(events, timeout=args.timeout)
                starts = audit(events, decisions)["place"]
                times.append(seconds)
                print(f"{starts:6} starts in {seconds:5.2f} s; ", end="", flush=True)
                if args.peer and scale == 1:
                    print(f"peer {simulate(events, command=args.peer)[1] / seconds:.1f}x as long; ", end="")
        except (Failed, Violation) as error:
            print(error)
            short.append(name)
            continue
        growth, rate = times[1] / times[0], starts / seconds * slowness
        print(f"growth {growth:.0f}x (at most {MAX_GROWTH}), {rate:.0f} a second (floor {floor})")
        if growth > MAX_GROWTH or rate < floor:
            short.append(name)
    print(f"{len(names) - len(short)} of {len(names)} hold; short: {', '.join(short) or 'none'}")
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
