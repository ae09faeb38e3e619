"""Random constraints, and a slow, obvious judge of the rules between tasks."""

from collections import Counter

from moorage.engine.constraints.node_rules import barring_taint
from moorage.model.constraints import (
    ATTACH_LIMIT,
    EVERY_ADDRESS,
    Constraints,
    HostPort,
    Identity,
    NodeRules,
    Peers,
    Requirement,
    Spread,
    Taint,
    Toleration,
    Volume,
    selects_node,
)
from moorage.model.events import SetNode

APPS = ["web", "db", "cache"]


def random_node(random, name, **fields):
    labels = {"host": name, "zone": random.choice("abc"), ATTACH_LIMIT + "disks": random.choice("12")}
    return SetNode(
        at=0,
        id=name,
        labels={key: value for key, value in labels.items() if random.random() < 0.9},
        taints=(Taint("spot"),) if random.random() < 0.2 else (),
        schedulable=True,
        **fields,
    )


def random_constraints(random):
    def sometimes(make, probability=0.25):
        return tuple(make() for _ in range(random.choice([1, 1, 2]))) if random.random() < probability else ()

    def peers():
        apps = frozenset(random.sample(APPS, random.choice([1, 1, 2])))
        selector = (Requirement("app", random.choice(["In", "In", "In", "NotIn"]), apps),)
        return Peers(selector, random.choice(["host", "zone"]), frozenset("x"), random.choice([None, None, ()]))

    def spread():
        return Spread(peers(), random.choice([1, 2]), random.choice([1, 3]), *random.choices([True, False], k=2))

    def volume():
        return Volume(random.choice("pqrs"), "disks", random.choice([None, None, None, "node", "cluster"]))

    zones = sometimes(lambda: (Requirement("zone", "NotIn", frozenset(random.choice("abc"))),))
    return Constraints(
        Identity(random.choice("xxy"), {"app": random.choice(APPS)}, leaving=random.random() < 0.1),
        NodeRules(zones or None, sometimes(Toleration, 0.5)),
        affinity=sometimes(peers, 0.15),
        anti_affinity=sometimes(peers),
        spread=sometimes(spread),
        ports=sometimes(lambda: HostPort(80, "TCP", random.choice([EVERY_ADDRESS, "127.0.0.1", "127.0.0.2"]))),
        volumes=sometimes(volume),
    )


def admits(task, node, nodes, placed):
    """`placed` pairs the constraints of each placed task with its node."""
    return (
        _has_affinity_peers(task, node, placed)
        and all(_is_even(spread, task, node, nodes, placed) for spread in task.spread)
        and not any(_clashes(task, node, other, there) for other, there in placed)
        and _can_attach(task, node, placed)
    )


def _share(key, one, other):
    return key in one.labels and one.labels[key] == other.labels.get(key)


def _has_affinity_peers(task, node, placed):
    keys = [peers.topology_key for peers in task.affinity]
    company = [there for other, there in placed if all(peers.include(other.identity) for peers in task.affinity)]
    is_first = not any(key in there.labels for there in company for key in keys)
    if is_first and all(peers.include(task.identity) for peers in task.affinity):
        company = [node]
    return all(any(_share(key, node, there) for there in company) for key in keys)


def _is_even(spread, task, node, nodes, placed):
    key = spread.peers.topology_key
    counted = [
        each
        for each in nodes
        if all(other.peers.topology_key in each.labels for other in task.spread)
        and not (spread.honour_taints and barring_taint(task.nodes.tolerations, each))
        and (not spread.honour_affinity or selects_node(task.nodes.affinity or ((),), each.id, each.labels))
    ]
    counts = Counter({each.labels[key]: 0 for each in counted})
    for other, there in placed:
        if there in counted and spread.peers.include(other.identity) and not other.identity.leaving:
            counts[there.labels[key]] += 1
    fewest = min(counts.values()) if len(counts) >= spread.min_domains else 0
    after = counts[node.labels.get(key)] + spread.peers.include(task.identity)
    return key in node.labels and after - fewest <= spread.max_skew


def _clashes(task, node, other, there):
    for one, two in [(task, other), (other, task)]:
        if any(peers.include(two.identity) and _share(peers.topology_key, node, there) for peers in one.anti_affinity):
            return True
    is_same_node = node.id == there.id
    addresses = [{mine.address, theirs.address} for mine in task.ports for theirs in other.ports]
    scopes = {each.exclusive for a in task.volumes for b in other.volumes if a.id == b.id for each in (a, b)}
    return "cluster" in scopes or (
        is_same_node and ("node" in scopes or any(len(pair) == 1 or EVERY_ADDRESS in pair for pair in addresses))
    )


def _can_attach(task, node, placed):
    attached = {volume.id for other, there in placed if there.id == node.id for volume in other.volumes}
    wanted = attached | {volume.id for volume in task.volumes}
    return wanted == attached or len(wanted) <= int(node.labels.get(ATTACH_LIMIT + "disks", 99))
