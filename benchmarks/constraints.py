"""The engine's CPU time per task under each kind of rule, with as many tasks as nodes, at two sizes.

Zones are runs of neighbouring names and the nodes are unevenly loaded, so a rule often refuses the best node.
"""

import argparse
import gc
import time

from msgspec.structs import replace

from moorage.config.load import load_policy
from moorage.engine.engine import Engine
from moorage.model.constraints import (
    Constraints,
    HostPort,
    Identity,
    NodeRules,
    Peers,
    Requirement,
    Spread,
    Volume,
    WeightedPeers,
)
from moorage.model.decisions import Place
from moorage.model.events import SetForeign, SetNode, Submit, TaskGroup
from moorage.model.resources import Resources

QUEUES = """
partitions:
  - name: default
    nodesortpolicy: {type: %s}
    queues: [{name: root, submitacl: "*", queues: [{name: default, properties: {application.sort.policy: fair}}]}]
"""
ONE_CORE = Resources.parse({"vcore": 1})


def group(app, apart=None, spread=None):
    def peers(key):
        return Peers((Requirement("app", "In", frozenset([app])),), key)

    return Constraints(
        Identity(labels={"app": app}),
        anti_affinity=(peers(apart),) if apart else (),
        spread=(Spread(peers(spread)),) if spread else (),
    )


def softly(constraints):
    """The same rules as preferences."""
    apart = tuple(WeightedPeers(peers, -100) for peers in constraints.anti_affinity)
    return Constraints(constraints.identity, preferred_affinity=apart, preferred_spread=constraints.spread)


def job(name, constraints, count, gang=False):
    return Submit(at=0, id=name, gang=gang, tasks=[TaskGroup(ONE_CORE, count, constraints=constraints)])


def with_own_volumes(count):
    rules = group("web", spread="zone")
    return [job(f"web-{n}", replace(rules, volumes=(Volume(f"data-{n}", "disks"),)), 1) for n in range(count)]


IN_ZONE_2 = Constraints(nodes=NodeRules(affinity=((Requirement("zone", "In", frozenset("2")),),)))
WORKLOADS = {
    "no rules": lambda n: [job("web", None, n)],
    "node affinity": lambda n: [job("web", IN_ZONE_2, n)],
    "host port": lambda n: [job("web", Constraints(ports=(HostPort(80),)), n)],
    "host anti-affinity": lambda n: [job("web", group("web", apart="host"), n)],
    "the same, as one gang": lambda n: [job("web", group("web", apart="host"), n, gang=True)],
    "the same, 2 jobs in turn": lambda n: [job(app, group(app, apart="host"), n // 2) for app in "ab"],
    "the same, jobs of 10": lambda n: [job(f"j{i}", group(f"j{i}", apart="host"), 10) for i in range(n // 10)],
    "zone spread": lambda n: [job("web", group("web", spread="zone"), n)],
    "the same, as one gang ": lambda n: [job("web", group("web", spread="zone"), n, gang=True)],
    "the same, a volume each": with_own_volumes,
    "host spread": lambda n: [job("web", group("web", spread="host"), n)],
    "zone spread, host anti-affinity": lambda n: [job("web", group("web", apart="host", spread="zone"), n)],
    "the same, preferred": lambda n: [job("web", softly(group("web", apart="host", spread="zone")), n)],
    "the same, preferred, jobs of 5": lambda n: [
        job(f"j{i}", softly(group(f"j{i}", "host", "zone")), 5) for i in range(n // 5)
    ],
}


def microseconds_per_task(workload, size, order):
    engine = Engine(load_policy(QUEUES % order))
    for number in range(size):
        name = f"node-{number:05}"
        labels = {"host": name, "zone": str(number * 4 // size), "attach-limit:disks": "25"}
        engine.apply(SetNode(at=0, id=name, capacity=ONE_CORE * 64, labels=labels))
        engine.apply(SetForeign(at=0, id=name, node=name, resources=ONE_CORE * (number * 32 // size)))
    events = workload(size)
    gc.collect()
    began = time.process_time()
    for event in events:
        engine.apply(event)
    decisions = []
    while (due := engine.next_wakeup()) is not None and due <= 0:
        decisions += engine.schedule(0)
    spent = time.process_time() - began
    assert sum(isinstance(decision, Place) for decision in decisions) == size
    return spent / size * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 5000], help="multiples of 20")
    parser.add_argument("--orders", nargs="+", default=["fair", "binpacking"])
    options = parser.parse_args()
    columns = [(size, order) for order in options.orders for size in options.sizes]
    print(f"{'CPU microseconds per task':32}", *(f"{order[:10]:>11} {size:<6,}" for size, order in columns))
    for name, workload in WORKLOADS.items():
        print(f"{name:32}", *(f"{microseconds_per_task(workload, *column):18.0f}" for column in columns), flush=True)


if __name__ == "__main__":
    main()
