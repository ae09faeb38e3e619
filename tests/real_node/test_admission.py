"""What must hold between Moorage and a kubelet with the policy `single-numa-node`."""

import json

import pytest

from tests.kubernetes.support.helpers import bound, group, member, queue, queues, ready, used, waits
from tests.real_node.node import GPU, NIC, NODE
from tests.real_node.pods import admission_pod, eventually, job_of, pod_names, verdict


@pytest.fixture(autouse=True)
def policy(lab):
    lab.use_topology_manager("single-numa-node", "container")


@pytest.mark.parametrize("cpus", [1, 2], ids=["from node 0", "from node 1"])
def test_a_device_on_both_numa_nodes_is_reached_from_either_and_counts_once(lab, api, scheduler, cpus):
    api.create("pods", admission_pod("first", cpus, {NIC: 1}))
    assert verdict(api, "first") == "admitted"
    lab.report_topology()
    api.create("pods", admission_pod("second", 3 - cpus, {NIC: 1}))
    waits(api, "second", saying=NIC)
    api.delete("pods", "first", gracePeriodSeconds=0)
    lab.report_topology()
    assert verdict(api, "second") == "admitted"


def test_a_gang_is_admitted_whole_although_its_small_members_come_first(api, scheduler):
    groups = group("large", 1, memory="64Mi", **{GPU: "2"}), group("small", 2, memory="64Mi", **{GPU: "1"})
    for name, role, gpus in ("small-1", "small", 1), ("small-2", "small", 1), ("large", "large", 2):
        marks = {"labels": {"applicationId": "gang"}, "annotations": member(role, *groups)}
        api.create("pods", admission_pod(name, 1, {GPU: gpus}, **marks))
        eventually(lambda name=name: api.events(name))
    assert [verdict(api, name) for name in ("small-1", "small-2", "large")] == ["admitted"] * 3


def test_pods_that_are_placed_together_are_all_admitted(api, scheduler):
    for round in range(5):
        gpus = {f"large-{round}": 2, f"small-a-{round}": 1, f"small-b-{round}": 1}
        api.patch("nodes", NODE, {"spec": {"unschedulable": True}})
        eventually(lambda: not scheduler.get("/ws/v1/partition/default/nodes")[0].get("schedulable"))
        for name, count in gpus.items():
            api.create("pods", admission_pod(name, 1, {GPU: count}))
            waits(api, name)
        api.patch("nodes", NODE, {"spec": {"unschedulable": None}})
        assert [verdict(api, name) for name in gpus] == ["admitted"] * 3
        api.delete("pods", "", gracePeriodSeconds=0)


def test_a_static_pod_is_neither_taken_over_nor_preempted(lab, api, request):
    lab.configure(queues(queue("default"), queue("owner", guaranteed={"vcore": 3}, preemption_delay="1s")))
    scheduler = ready(lab.start_scheduler())
    static = admission_pod("static", "2500m", schedulerName="default-scheduler") | {"apiVersion": "v1", "kind": "Pod"}
    # A static pod may not name a ConfigMap, so a missing directory keeps it from starting.
    static["spec"]["volumes"] = [{"name": "v", "hostPath": {"path": "/absent", "type": "Directory"}}]
    request.addfinalizer(lambda: lab.guest.run("rm -f /etc/kubernetes/manifests/static.json"))
    lab.guest.write("/etc/kubernetes/manifests/static.json", json.dumps(static))
    mirror = eventually(lambda: api.get("pods", f"static-{NODE}"))
    assert mirror["spec"]["schedulerName"] == "default-scheduler"
    assert not mirror["metadata"].get("labels")

    api.create("pods", admission_pod("owner", "1500m", labels={"applicationId": "owner", "queue": "root.owner"}))
    waits(api, "owner", "Unschedulable")
    assert not used(scheduler)
    lab.guest.run("rm /etc/kubernetes/manifests/static.json")
    assert verdict(api, "owner") == "admitted"


def test_a_node_that_refuses_a_workload_gets_no_more_of_it_while_other_pods_come_and_go(api, scheduler):
    forbidden = {"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "65536"}]}}
    api.create("jobs", job_of(admission_pod("refused", **forbidden)))
    [first] = eventually(lambda: pod_names(api, fieldSelector="status.phase=Failed"))
    assert verdict(api, first) == "SysctlForbidden"
    [second] = eventually(lambda: set(pod_names(api)) - {first})
    waits(api, second, saying="an earlier refusal")

    for name in "same-size-1", "same-size-2":
        api.create("pods", admission_pod(name))
        bound(api, name)
        api.delete("pods", name, gracePeriodSeconds=0)
    assert not api.node_of(second)
