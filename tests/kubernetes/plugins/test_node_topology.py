"""Where the kubelet picks, its admission is predicted from NodeResourceTopology objects."""

import json

import pytest

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import GPU, bound, waits
from tests.kubernetes.support.lab import eventually
from tests.support import moorage

GROUP = "topology.node.k8s.io"
REPORTS = "noderesourcetopologies"


@pytest.fixture(autouse=True)
def definition(api):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": GROUP,
        "scope": "Cluster",
        "names": {"plural": REPORTS, "kind": "NodeResourceTopology"},
        "versions": [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}],
    }
    metadata = {"name": f"{REPORTS}.{GROUP}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    api.create("customresourcedefinitions", {"metadata": metadata, "spec": spec})
    eventually(lambda: api.discover(f"/apis/{GROUP}/v1alpha2") or api.list(REPORTS) == [])


def zones(size, free, resource="cpu"):
    return [
        {
            "name": f"node-{number}",
            "type": "Node",
            "resources": [{"name": resource, "capacity": str(size), "allocatable": str(size), "available": str(left)}],
        }
        for number, left in enumerate(free)
    ]


def add_node(api, name, size, free, policy="single-numa-node", scope="container", resource="cpu"):
    total = size * len(free)
    api.create("nodes", node(name, total) if resource == "cpu" else node(name, 64, resources={resource: str(total)}))
    attributes = [{"name": "topologyManagerPolicy", "value": policy}, {"name": "topologyManagerScope", "value": scope}]
    kind = {"apiVersion": f"{GROUP}/v1alpha2", "kind": "NodeResourceTopology", "metadata": {"name": name}}
    api.create(REPORTS, kind | {"attributes": attributes, "zones": zones(size, free, resource)})


def exclusive(name, cpu, init=None, **spec):
    """A Guaranteed pod."""
    if init:
        spec["initContainers"] = [exclusive(name, init)["spec"]["containers"][0] | {"name": "init"}]
    return pod(name, cpu, resources={"memory": "1Gi"}, **spec)


def start(api, name):
    api.patch("pods", f"{name}/status", {"status": {"phase": "Running"}})


def test_a_pod_goes_where_one_zone_has_room_and_otherwise_waits_with_a_numa_reason(lab, api):
    """https://github.com/kubernetes/kubernetes/issues/84869"""
    add_node(api, "scattered", 8, [3, 3])
    add_node(api, "whole", 4, [4, 0])
    api.create("pods", exclusive("first", 4))
    lab.start_scheduler()
    assert bound(api, "first") == ["whole"]
    api.create("pods", exclusive("second", 4))
    waits(api, "second", "Unschedulable", "6 CPUs are free, but only 3 on one")
    api.create("pods", pod("burstable", 4))
    bound(api, "burstable")
    assert not api.node_of("second")
    api.patch(REPORTS, "scattered", {"zones": zones(8, [3, 5])})
    assert bound(api, "second") == ["scattered"]


def test_an_init_container_does_not_drag_a_pod_into_a_full_zone(lab, api):
    """https://github.com/kubernetes/kubernetes/issues/123816"""
    add_node(api, "by-container", 32, [32, 32])
    lab.start_scheduler()
    api.create("pods", exclusive("first", 26, init=1))
    bound(api, "first")
    # This kubelet would put the init container beside the first pod, and then refuse the main one.
    api.create("pods", exclusive("second", 26, init=1))
    waits(api, "second", "Unschedulable")
    add_node(api, "by-pod", 32, [32, 32], scope="pod")
    api.create("pods", exclusive("third", 26, init=1))
    assert bound(api, "second", "third") == ["by-pod", "by-pod"]


def test_a_node_that_refuses_a_pod_gets_no_more_like_it_until_its_state_changes(lab, api):
    add_node(api, "n1", 32, [32, 32], scope="pod")
    lab.start_scheduler()
    api.create("pods", exclusive("refused", 26, init=1))
    bound(api, "refused")
    api.patch("pods", "refused/status", {"status": {"phase": "Failed", "reason": "TopologyAffinityError"}})
    api.create("pods", exclusive("again", 26, init=1))
    waits(api, "again", saying="an earlier refusal")

    # Both zones are free again for other pods.
    for name in "left", "right":
        api.create("pods", exclusive(name, 30))
        bound(api, name)
    api.delete("pods", "left", gracePeriodSeconds=0)
    bound(api, "again")


def test_a_prediction_is_charged_until_the_report_has_seen_the_pod(lab, api, tmp_path):
    def gpus(name, count):
        api.create("pods", pod(name, resources={GPU: str(count)}))

    add_node(api, "n1", 4, [4, 4], resource=GPU)
    recording = tmp_path / "recording.jsonl"
    scheduler = lab.start_scheduler("--record", recording)
    for name in "a", "b":
        gpus(name, 3)
        bound(api, name)
    api.patch(REPORTS, "n1", {"metadata": {"annotations": {"rewritten": "unchanged"}}})
    gpus("c", 2)
    waits(api, "c", saying="2 GPUs are free, but only 1 on one")
    for name in "c", "b":
        api.delete("pods", name, gracePeriodSeconds=0)

    # The kubelet has put the first pod into the other zone, and something that we do not know of has one GPU.
    start(api, "a")
    gpus("probe", 5)
    waits(api, "probe")
    api.patch(REPORTS, "n1", {"zones": zones(4, [3, 1], GPU)})
    scheduler.wait_for(lambda: '"observe"' in recording.read_text().partition('"probe.')[2])
    gpus("d", 4)
    waits(api, "d", saying="only 3 on one")
    gpus("e", 3)
    bound(api, "e")

    scheduler.stop()
    replayed = moorage("simulate", recording, "--decisions", tmp_path / "decisions.jsonl")
    assert replayed.returncode == 0, replayed.stderr
    assert json.loads((tmp_path / "decisions.jsonl").read_text().splitlines()[-1])["numa"] == [0]


def test_each_policy_admits_what_its_kubelet_would(lab, api):
    for policy in "none", "best-effort", "restricted", "single-numa-node":
        add_node(api, policy, 8, [5, 5], policy)
        for name, cpu in ("narrow", 6), ("wide", 9):
            api.create("pods", exclusive(f"{name}-{policy}", cpu, nodeSelector={"kubernetes.io/hostname": policy}))
    lab.start_scheduler()
    bound(api, "narrow-none", "wide-none", "narrow-best-effort", "wide-restricted")
    for name in "wide-best-effort", "narrow-restricted", "narrow-single-numa-node", "wide-single-numa-node":
        waits(api, name, "Unschedulable")
