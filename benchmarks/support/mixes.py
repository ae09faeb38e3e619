"""Full clusters whose backlogs combine traits. Each mix is a set of trait names, as in `responsive+limits+pools`."""

from benchmarks.support.events import GPU, config, job

TRAITS = {
    "queues": "200 queues in two levels, not five",
    "user-fair": "the order `user-fair`",
    "responsive": "the order `responsive`",
    "fair": "the order `fair`",
    "few-users": "20 users, not one for every three jobs",
    "limits": "every job has its own time limit",
    "priorities": "every job has its own priority",
    "maxima": "the queues' maxima add up to about the cluster",
    "parent-maxima": "the queues' parents have maxima, which add up to four fifths of the cluster",
    "user-limits": "a limit on every user",
    "guarantees": "the queues have guarantees, and half of them come late",
    "pools": "four jobs in five select one of ten pools",
    "racks": "four jobs in five select three of 20 racks",
    "hosts": "half of the jobs select ten nodes of their own choice",
    "one-host": "half of the jobs select one node",
    "avoid": "half of the jobs avoid two nodes of their own choice",
    "apart": "a third of the jobs keep their tasks on separate nodes",
    "apps": "a third of the jobs belong to one of 20 applications, whose tasks stay on separate nodes",
    "zone-apart": "a tenth of the jobs belong to one of 50 applications, whose tasks stay in separate zones",
    "ports": "a fifth of the jobs need one of three host ports",
    "volumes": "a third of the jobs need one of 200 exclusive volumes",
    "own-volumes": "half of the jobs have a volume of their own, and a node attaches two",
    "zonal": "half of the jobs have a volume that can be used in one zone",
    "spread": "a fifth of the jobs belong to one of 50 services, which each spread over four zones",
    "gpus": "every node has eight GPUs, and half of the jobs need some",
    "job-limits": "`maxapplications` on every queue, at about what it would run anyway",
    "evict-lower": "higher priorities evict lower ones within a queue",
    "gangs": "a fifth of the jobs are gangs",
    "wide-gangs": "a fifth of the jobs are gangs of up to 32",
    "launcher": "each gang also has one member of another size",
    "small": "20 nodes, not 100",
    "big": "1,000 nodes, not 100",
    "stream": "jobs arrive at twice the rate at which they end, not all at once",
}
MIXES = (
    "user-fair+limits+user-limits",
    "user-fair+few-users+priorities+limits",
    "responsive+few-users+limits",
    "queues+maxima+limits+priorities",
    "pools+limits+maxima",
    "apart+ports+volumes+limits",
    "guarantees+priorities+limits",
    "fair+gangs+pools+stream+user-limits",
    "guarantees+pools+apart+ports+volumes",
    "racks+avoid+limits",
    "hosts+own-volumes",
    "gangs+launcher+apps",
)


def mix(name):
    traits = set(name.split("+"))
    if unknown := traits - TRAITS.keys():
        raise SystemExit(f"unknown traits {sorted(unknown)}; choose from {', '.join(TRAITS)}")

    def events(rng, scale):
        queues, leaves = _queues(traits)
        yield config(queues)
        for i in range(nodes := _node_count(traits)):
            labels = {
                "host": f"n{i}",
                "pool": f"p{i % 10}",
                "zone": f"z{i * 4 // nodes}",
                "rack": f"r{i * 20 // nodes}",
            }
            if "own-volumes" in traits:
                labels["attach-limit:disk"] = "2"
            capacity = {"vcore": 64, "memory": "512Gi"} | ({GPU: 8} if "gpus" in traits else {})
            yield {"at": 0, "type": "node", "id": f"n{i}", "labels": labels, "capacity": capacity}
        jobs = [_job(traits, rng, i, leaves, scale) for i in range(2000 * scale)]
        yield from sorted(jobs, key=lambda each: each["at"])

    return events


def _node_count(traits):
    return 1000 if "big" in traits else 20 if "small" in traits else 100


def _queues(traits):
    nodes = _node_count(traits)
    count, shared = 200 if "queues" in traits else 5, nodes * 64 * (4 if "parent-maxima" in traits else 5) // 5
    order = min(traits & {"user-fair", "responsive", "fair"}, default="fifo")
    leaf = {"properties": {"application.sort.policy": order}}
    leaf["resources"] = {"max": {"vcore": nodes * 64 // count + 16}} if "maxima" in traits else {}
    if "guarantees" in traits:
        leaf["resources"] |= {"guaranteed": {"vcore": shared // count}}
    if "job-limits" in traits:
        leaf["maxapplications"] = 4 * nodes // count
    if "evict-lower" in traits:
        leaf["properties"]["preemption.priority"] = "enabled"
    if "user-limits" in traits:
        limit = min(400 if "few-users" in traits else 64, leaf["resources"].get("max", {"vcore": 400})["vcore"])
        leaf["limits"] = [{"limit": "each", "users": ["*"], "maxresources": {"vcore": limit}}]
    if count == 5 and "parent-maxima" not in traits:
        return [{"name": f"q{q}", **leaf} for q in range(5)], [f"root.q{q}" for q in range(5)]
    parents = 10 if "queues" in traits else 1
    parent = {"queues": [{"name": f"q{q}", **leaf} for q in range(count // parents)]}
    if "parent-maxima" in traits:
        parent["resources"] = {"max": {"vcore": shared // parents}}
    paths = [f"root.o{o}.q{q}" for o in range(parents) for q in range(count // parents)]
    return [{"name": f"o{o}", **parent} for o in range(parents)], paths


def _job(traits, rng, i, leaves, scale):
    size = {"vcore": rng.randint(1, 32), "memory": f"{rng.randint(1000, 250_000)}Mi"}
    groups = [group := {"resources": size, "duration": rng.randint(100, 1000)}]
    if "limits" in traits:
        group["time_limit"] = group["duration"] + rng.randrange(3000)
    if "priorities" in traits:
        group["priority"] = rng.randrange(10**6)
    if selector := _selector(traits, rng):
        group["selector"] = selector
    if "apart" in traits and rng.random() < 1 / 3:
        group["count"], constraints = 2, _apart(f"j{i}", "host")
    elif "apps" in traits and rng.random() < 1 / 3:
        constraints = _apart(f"a{rng.randrange(20)}", "host")
    elif "zone-apart" in traits and rng.random() < 0.1:
        constraints = _apart(f"z{rng.randrange(50)}", "zone")
    else:
        constraints = {}
    _add_rules(constraints, traits, rng, i)
    if "gpus" in traits and rng.random() < 0.5:
        size[GPU] = rng.choice([1, 1, 2, 4, 8])
    if constraints:
        group["constraints"] = constraints
    if is_gang := bool(traits & {"gangs", "wide-gangs"}) and _may_be_gang(group) and rng.random() < 0.2:
        group["count"], size["vcore"] = rng.randint(2, 4), rng.randint(1, 12)
        if "wide-gangs" in traits and not group.keys() & {"selector", "constraints"}:
            group["count"], size["memory"] = rng.randint(2, 32), f"{rng.randint(1000, 60_000)}Mi"
        if "launcher" in traits:
            launcher = {"count": 1, "resources": {"vcore": 1, "memory": f"{rng.randint(500, 4000)}Mi"}}
            groups.append({key: value for key, value in group.items() if key != "constraints"} | launcher)
    leaf = rng.randrange(len(leaves))
    at = i * 80 / _node_count(traits) if "stream" in traits else 100 * (leaf % 2) if "guarantees" in traits else 0
    user = f"u{rng.randrange(20 if 'few-users' in traits else 700 * scale)}"
    return job(i, leaves[leaf], groups, at, user=user, gang=is_gang)


def _may_be_gang(group):
    """Whether four members could start together on an empty cluster."""
    constraints = group.get("constraints", {})
    is_exclusive = any(volume.get("exclusive") for volume in constraints.get("volumes", ()))
    return not (is_exclusive or "host" in group.get("selector", {}))


def _selector(traits, rng):
    if "pools" in traits and rng.random() < 0.8:
        return {"pool": [f"p{rng.randrange(10)}"]}
    if "racks" in traits and rng.random() < 0.8:
        return {"rack": [f"r{rack}" for rack in rng.sample(range(20), 3)]}
    if traits & {"hosts", "one-host"} and rng.random() < 0.5:
        return {"host": _some_hosts(traits, rng, 10 if "hosts" in traits else 1)}
    return {}


def _some_hosts(traits, rng, count):
    return [f"n{node}" for node in rng.sample(range(_node_count(traits)), count)]


def _apart(app, topology_key):
    term = {"topology_key": topology_key, "selector": [{"key": "app", "values": [app]}]}
    return {"identity": {"labels": {"app": app}}, "anti_affinity": [term]}


def _add_rules(constraints, traits, rng, i):
    if "ports" in traits and rng.random() < 0.2:
        constraints["ports"] = [{"port": 8000 + rng.randrange(3)}]
    if "volumes" in traits and rng.random() < 1 / 3:
        constraints["volumes"] = [{"id": f"v{rng.randrange(200)}", "exclusive": "cluster"}]
    if "own-volumes" in traits and rng.random() < 0.5:
        constraints.setdefault("volumes", []).append({"id": f"own{i}", "driver": "disk"})
    if "spread" in traits and "identity" not in constraints and rng.random() < 0.2:
        app = f"s{rng.randrange(50)}"
        term = {"topology_key": "zone", "selector": [{"key": "app", "values": [app]}]}
        constraints |= {"identity": {"labels": {"app": app}}, "spread": [{"peers": term}]}
    if "avoid" in traits and rng.random() < 0.5:
        avoided = {"key": "host", "operator": "NotIn", "values": _some_hosts(traits, rng, 2)}
        constraints["nodes"] = {"affinity": [[avoided]]}
    elif "zonal" in traits and rng.random() < 0.5:
        constraints["nodes"] = {"storage": [{"nodes": [[{"key": "zone", "values": [f"z{rng.randrange(4)}"]}]]}]}
