import json

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.faults import Relay
from tests.kubernetes.support.helpers import Y, group, job_pod, member, queue, queues
from tests.kubernetes.support.lab import NAMESPACE
from tests.support import moorage


def test_a_cluster_of_any_scheduler_replays_in_the_simulator(lab, api, tmp_path):
    lab.configure(queues(queue("a"), queue("default")))
    api.create("nodes", node("n1", cpu=4))
    api.create("nodes", node("tainted", cpu=4, taints=[{"key": "special", "effect": "NoSchedule"}]))
    api.create("nodes", node("n2", cpu=1))
    term = {"labelSelector": {"matchLabels": {"tier": "web"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    other = {"schedulerName": "default-scheduler"}
    api.create("pods", pod("running", labels={"tier": "web"}, nodeName="n1", **other))
    api.create("pods", pod("shy", affinity=apart, **other))
    api.create("pods", job_pod("gang", "gang", "a", annotations=member("worker", group("worker", 5))))
    api.create("pods", pod("broken", annotations={Y + "task-groups": "?"}))

    workload, decisions = tmp_path / "cluster.jsonl", tmp_path / "decisions.jsonl"
    with Relay(lab) as relay:
        taken = moorage("snapshot", workload, "--kubeconfig", relay.kubeconfig, "--namespace", NAMESPACE)
    assert taken.returncode == 0, taken.stderr
    assert "Left out default/broken" in taken.stderr
    assert {method for method, _ in relay.requests} == {"GET"}

    replayed = moorage("simulate", workload, "--until", 1, "--decisions", decisions)
    assert replayed.returncode == 0, replayed.stderr
    lines = [json.loads(line) for line in decisions.read_text().splitlines()]
    assert {line["queue"] for line in lines if line["type"] == "accept"} == {"root.a", "root.default"}
    places = {line["task"].split(".")[0]: line["node"] for line in lines if line["type"] == "place"}
    assert places == {"running": "n1", "shy": "n2"}


def test_the_queues_are_found_and_never_silently_left_out(lab, api):
    lab.configure(queues(queue("research")))
    snapshot = ["snapshot", "--kubeconfig", lab.kubeconfig]
    assert "research" in moorage(*snapshot).stdout
    assert "namespace misspelt has no ConfigMap" in moorage(*snapshot, "--namespace", "misspelt").stderr
    api.create("configmaps", {"metadata": {"name": "yunikorn-configs", "namespace": "default"}})
    assert "choose one with --namespace" in moorage(*snapshot).stderr
