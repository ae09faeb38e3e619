"""Where the kubelet picks, its admission is predicted from NodeResourceTopology objects."""

import json

import pytest

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import GPU, bound, event, group, member, node_use, ready, used, waits
from tests.kubernetes.support.topology import GROUP, REPORTS, define_reports
from tests.support import moorage


@pytest.fixture(autouse=True)
def definition(api):
    define_reports(api)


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

    api.create("pods", pod("unpinned"))
    bound(api, "unpinned")
    api.delete("pods", "unpinned", gracePeriodSeconds=0)

    # Both zones are free again for other pods.
    for name in "left", "right":
        api.create("pods", exclusive(name, 30))
        bound(api, name)
    assert not api.node_of("again")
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


def add_gpu_node(api):
    """Two GPUs in each zone, beside one CPU in the first and two in the second."""
    add_node(api, "n1", 2, [2, 2], resource=GPU)
    listed = zones(2, [2, 2], GPU)
    for zone, cpus in zip(listed, "12", strict=True):
        zone["resources"].append({"name": "cpu", "capacity": "2", "allocatable": cpus, "available": cpus})
    api.patch(REPORTS, "n1", {"zones": listed})


def gpu_pod(name, gpus, cpu=1, **options):
    return pod(name, cpu, resources={"memory": "1Gi", GPU: str(gpus)}, **options)


def test_a_member_waits_for_one_that_the_kubelet_must_admit_first(lab, api):
    add_gpu_node(api)
    lab.start_scheduler()
    groups = group("large", 1, memory="1Gi", **{GPU: "2"}), group("small", 2, memory="1Gi", **{GPU: "1"})
    for name in "small-1", "small-2":
        api.create("pods", gpu_pod(name, 1, labels={"applicationId": "gang"}, annotations=member("small", *groups)))
        event(api, name, "WaitingForAdmission")
    assert not api.placements()
    api.create("pods", gpu_pod("large", 2, labels={"applicationId": "gang"}, annotations=member("large")))
    bound(api, "small-1", "small-2", "large")
    versions = {each["metadata"]["name"]: int(each["metadata"]["resourceVersion"]) for each in api.list("pods")}
    assert min(versions, key=versions.get) == "large"


def test_a_driver_goes_first_if_its_gang_fits_in_that_order_too(lab, api, tmp_path):
    add_gpu_node(api)
    scheduler = lab.start_scheduler("--record", recording := tmp_path / "recording.jsonl")
    groups = group("driver", 1, "100m", memory="1Gi", **{GPU: "1"}), group("big", 1, "100m", memory="1Gi", **{GPU: "2"})
    for role, gpus in ("driver", 1), ("big", 2):
        marks = {"labels": {"applicationId": "gang"}, "annotations": member(role, *groups)}
        api.create("pods", gpu_pod(role, gpus, "100m", **marks))
        bound(api, role)
    # The last GPU is beside the driver, where there is only one CPU.
    api.create("pods", gpu_pod("wide", 1, cpu=2))
    waits(api, "wide")
    api.create("pods", gpu_pod("narrow", 1))
    bound(api, "narrow")

    scheduler.stop()
    assert '"regrant"' in recording.read_text()
    assert moorage("simulate", recording).returncode == 0


def test_a_refusal_for_any_reason_outlasts_other_pods_and_holds_only_for_its_workload(lab, api):
    api.create("nodes", node("n1"))
    owner = api.create("configmaps", {"metadata": {"name": "owner"}})["metadata"]
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["uid"], "controller": True}

    def create_replica(name):
        replica = pod(name)
        replica["metadata"]["ownerReferences"] = [reference]
        api.create("pods", replica)

    lab.start_scheduler()
    create_replica("refused")
    bound(api, "refused")
    api.patch("pods", "refused/status", {"status": {"phase": "Failed", "reason": "PodFeatureUnsupported"}})
    create_replica("replacement")
    assert "never" not in waits(api, "replacement", saying="an earlier refusal")["message"]
    for name in "same-size-1", "same-size-2":
        api.create("pods", pod(name))
        bound(api, name)
        api.delete("pods", name, gracePeriodSeconds=0)
    assert not api.node_of("replacement")
    api.patch("nodes", "n1", {"metadata": {"labels": {"upgraded": "yes"}}})
    bound(api, "replacement")


@pytest.mark.without_webhook
def test_a_mirror_pod_that_names_us_is_foreign(lab, api):
    api.create("nodes", node("n1"))
    api.create("pods", pod("mirror", 3, annotations={"kubernetes.io/config.mirror": "hash"}, nodeName="n1"))
    scheduler = ready(lab.start_scheduler())
    assert (node_use(scheduler), used(scheduler)) == ({"n1": 3000}, {})
