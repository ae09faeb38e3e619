"""Rules follow the cluster as it changes. `test_feasibility` checks what they mean."""

from collections import Counter

import pytest

from tests.kubernetes.support.builders import node, pod, replicated, template_of
from tests.kubernetes.support.helpers import member, queue, queues, waits
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.random_cluster import PREFERRED, REQUIRED
from tests.kubernetes.support.storage import HOSTNAME, ZONE


def rule(kind, app, **term):
    return {kind: {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": app}}, **term}]}}


def gang_member(name, job, group, **spec):
    return pod(name, labels={"applicationId": job, "app": job}, annotations=member("w", group), **spec)


def test_rules_see_earlier_pods_and_later_edits(scheduler, api):
    api.create("nodes", node("n1", cpu=16))
    api.add_namespace("team-a")
    api.create("pods", pod("ours", labels={"app": "db"}))
    api.create("pods", pod("foreign", namespace="team-a", labels={"app": "cache"}, nodeName="n1", schedulerName="x"))
    eventually(lambda: api.node_of("ours"))

    live = {"matchLabels": {"stage": "live"}}
    api.create("pods", pod("shy", affinity=rule("podAntiAffinity", "db")))
    api.create("pods", pod("fond", affinity=rule("podAffinity", "cache", namespaceSelector=live)))
    waits(api, "shy", saying="pod anti-affinity")
    waits(api, "fond", saying="pod affinity")
    api.patch("namespaces", "team-a", {"metadata": {"labels": live["matchLabels"]}})
    eventually(lambda: api.node_of("fond"))
    assert api.node_of("shy") is None
    api.patch("pods", "ours", {"metadata": {"labels": {"app": "retired"}}})
    eventually(lambda: api.node_of("shy"))

    api.create("pods", pod("unwelcome", labels={"app": "db"}))
    waits(api, "unwelcome", saying="another pod's anti-affinity")


def test_taints_cordons_and_preferences(lab, api):
    api.create("nodes", node("a-spot", cpu=64, taints=[{"key": "spot", "effect": "PreferNoSchedule"}]))
    api.create("nodes", node("b-plain", cpu=32))
    api.create("nodes", node("c-liked", labels={"disk": "ssd"}))
    api.create("nodes", node("d-closed", labels={"pool": "d"}, unschedulable=True))
    api.create("nodes", node("e-gpu", labels={"pool": "e"}, taints=[{"key": "gpu", "effect": "NoSchedule"}]))
    lab.start_scheduler()
    ssd = {"weight": 1, "preference": {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}}
    api.create("pods", pod("plain"))
    api.create("pods", pod("choosy", affinity={"nodeAffinity": {PREFERRED: [ssd]}}))
    api.create("pods", pod("tolerant", nodeSelector={"pool": "d"}, tolerations=[{"operator": "Exists"}]))
    api.create("pods", pod("barred", nodeSelector={"pool": "e"}))

    eventually(lambda: api.placements() == {"plain": "b-plain", "choosy": "c-liked", "tolerant": "d-closed"})
    waits(api, "barred", saying="taint gpu")
    api.patch("nodes", "e-gpu", {"spec": {"taints": None}})
    assert eventually(lambda: api.node_of("barred")) == "e-gpu"


def test_a_burst_is_spread_evenly_and_a_gang_keeps_apart(lab, api):
    for name in ("a1", "a2", "b1"):
        api.create("nodes", node(name, cpu=64, labels={ZONE: name[0]}))
    spread = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"app": "web"}}
    for number in range(12):
        labels = {"app": "web", "index": str(number)}
        api.create("pods", pod(f"web-{number}", labels=labels, topologySpreadConstraints=[spread]))
    apart = rule("podAntiAffinity", "train")
    group = {"name": "w", "minMember": 4, "minResource": {"cpu": 1}, "labels": {"app": "train"}, "affinity": apart}
    api.create("pods", gang_member("train-0", "train", group, affinity=apart))
    unreadable = {"name": "w", "minMember": 2, "minResource": {"cpu": 1}, "tolerations": [{"operator": "Near"}]}
    api.create("pods", gang_member("odd", "odd", unreadable))
    lab.start_scheduler()

    eventually(lambda: Counter(name[0] for name in api.placements().values()) == {"a": 6, "b": 6})
    waits(api, "odd", saying="cannot evaluate `tolerations`")
    waits(api, "train-0", saying="anti-affinity")
    api.create("nodes", node("b2"))
    eventually(lambda: api.node_of("train-0"))
    for number in (1, 2, 3):
        api.create("pods", gang_member(f"train-{number}", "train", group, affinity=apart))
    eventually(lambda: {api.node_of(f"train-{number}") for number in range(4)} == {"a1", "a2", "b1", "b2"})


@pytest.mark.parametrize(("setting", "replica_nodes"), [("true", 3), ("false", 1)])
@pytest.mark.without_webhook
def test_replicas_are_spread_by_default_and_batch_pods_keep_the_node_order(lab, api, setting, replica_nodes):
    lab.configure(queues(queue("a"), nodesortpolicy={"type": "binpacking"}), {"service.spreadReplicas": setting})
    for name in ("n1", "n2", "n3"):
        api.create("nodes", node(name, cpu=64))
    shy = {"weight": 1, "podAffinityTerm": rule("podAntiAffinity", "shy")["podAntiAffinity"][REQUIRED][0]}
    even = {"maxSkew": 1, "topologyKey": HOSTNAME, "whenUnsatisfiable": "ScheduleAnyway"}
    stated = {
        "batch": {},
        "shy": {"affinity": {"podAntiAffinity": {PREFERRED: [shy]}}},
        "even": {"topologySpreadConstraints": [even | {"labelSelector": {"matchLabels": {"app": "even"}}}]},
    }
    for name, rules in stated.items():
        template = template_of(pod("", labels={"app": name, "queue": "root.a"}, restartPolicy="Never", **rules))
        api.create("jobs", {"metadata": {"name": name}, "spec": {"parallelism": 3, "template": template}})
    api.create("deployments", replicated("web", 3, labels={"queue": "root.a"}))
    database = replicated("db", 3, labels={"queue": "root.a"})
    api.create("statefulsets", database | {"spec": database["spec"] | {"podManagementPolicy": "Parallel"}})
    lab.start_scheduler()

    placements = eventually(lambda: len(found := api.placements()) == 15 and found)
    used = Counter(workload for workload, _ in {(name.split("-")[0], host) for name, host in placements.items()})
    assert used == {"batch": 1, "shy": 3, "even": 3, "web": replica_nodes, "db": replica_nodes}
