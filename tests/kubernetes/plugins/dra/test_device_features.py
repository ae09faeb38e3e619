"""Extended resources, taints, partitions, shares, admin access and binding conditions, on a real API server."""

import json
from datetime import UTC, datetime

import pytest

from tests.kubernetes.support import operators
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.claims import (
    GPUS,
    MIG,
    NICS,
    PCIE_ROOT,
    add_claimant,
    add_gpu_node,
    add_nvidia_classes,
    add_template,
    audit,
    cel,
    claim_of,
    devices_of,
    exact,
    gpu,
    mig_slices,
    profile,
    resource_slice,
    results_of,
    shared_device,
    taint_rule,
    using,
    wants,
)
from tests.kubernetes.support.faults import refusal
from tests.kubernetes.support.helpers import GPU, bound, event, group, job_pod, member, queue, queues, waits
from tests.kubernetes.support.lab import eventually
from tests.support import moorage


@pytest.fixture(autouse=True)
def classes(api):
    add_nvidia_classes(api)


def gpus_used(scheduler, path="root"):
    found = next(each for each in scheduler.get("/api/v1/queues")["items"] if each["path"] == path)
    return float(found["used"].get(GPU, 0))


def test_an_ordinary_gpu_request_is_served_by_a_device_plugin_or_a_claim_and_counted_once(lab, api, kubelet):
    add_gpu_node(api, "dra", 4)
    api.create("nodes", node("plugin", 32, resources={GPU: "2"}))
    scheduler = lab.start_scheduler()
    gang = group("worker", 3, **{GPU: 2})
    names = [f"w{number}" for number in range(3)]
    for name in names:
        body = job_pod(name, "gang", annotations=member("worker", gang), resources={GPU: "2"})
        body["spec"]["initContainers"] = [body["spec"]["containers"][0] | {"name": "setup"}]
        api.create("pods", body)
    nodes = dict(zip(names, bound(api, *names), strict=True))
    assert sorted(nodes.values()) == ["dra", "dra", "plugin"]
    first = min(name for name in names if nodes[name] == "dra")
    claim, status = claim_of(api, first), api.get("pods", first)["status"]["extendedResourceClaimStatus"]
    assert status["requestMappings"] == [
        {"containerName": name, "resourceName": GPU, "requestName": "container-1-request-1"}
        for name in ("setup", "main")
    ]
    assert claim["metadata"]["annotations"] == {"resource.kubernetes.io/extended-resource-claim": "true"}
    assert (claim["metadata"]["ownerReferences"][0]["name"], len(results_of(claim))) == (first, 2)
    assert len(api.list("resourceclaims")) == 2
    api.create("pods", pod("more", resources={GPU: "1"}))
    waits(api, "more", "Unschedulable", "needs 1 GPU, and 0 GPUs are free")
    assert gpus_used(scheduler) == 6

    scheduler.kill()
    scheduler = lab.start_scheduler("--no-leader-elect")
    scheduler.wait_for(lambda: gpus_used(scheduler) == 6)
    kubelet.finish(first)
    assert bound(api, "more") == ["dra"]
    eventually(lambda: gpus_used(scheduler) == 5)


def test_on_kubernetes_1_34_a_larger_init_container_gets_devices_of_its_own(api, scheduler):
    add_gpu_node(api, "n1", 4)
    body = pod("user", resources={GPU: "1"})
    body["spec"]["initContainers"] = [pod("", resources={GPU: "3"})["spec"]["containers"][0] | {"name": "setup"}]
    api.create("pods", body)
    bound(api, "user")
    assert len(devices_of(api, "user")) == 4


def test_an_extended_resource_with_a_name_of_its_own_counts_under_both_names(lab, api):
    small = "nvidia.com/mig-1g.5gb"
    lab.configure(queues(queue("a", max={small: 3})))
    spec = {
        "extendedResourceName": small,
        "selectors": cel(f'has(device.attributes["{GPUS}"].profile)', profile("1g.5gb")),
    }
    api.create("deviceclasses", {"metadata": {"name": "small"}, "spec": spec})
    api.create("nodes", node("dra", 32))
    api.create("resourceslices", *mig_slices("dra"))
    api.create("nodes", node("plugin", resources={small: "1"}))
    scheduler = lab.start_scheduler("--no-leader-elect")
    for name in "abc":
        api.create("pods", job_pod(name, "job", "a", resources={small: "1"}))
    assert sorted(bound(api, *"abc")) == ["dra", "dra", "plugin"]
    scheduler.kill()
    scheduler = lab.start_scheduler("--no-leader-elect")
    api.create("pods", job_pod("d", "job", "a", resources={small: "1"}))
    waits(api, "d", "OverQuota", f"3 {small}")
    assert gpus_used(scheduler) == 0.25
    assert not any(each["reason"] == "PodBindFailure" for each in api.list("events"))
    audit(api)


def test_the_claim_of_a_bind_that_failed_is_deleted(lab, api, relay):
    add_gpu_node(api, "dra", 1)

    async def refuse(request, forward):
        is_dra = request.path.endswith("/binding") and not api.get("nodes", "plugin")
        return refusal(403, "not yet") if is_dra else await forward()

    relay.fault = refuse
    relay.start_scheduler()
    api.create("pods", pod("user", resources={GPU: "1"}))
    event(api, "user", "PodBindFailure", "not yet")
    api.patch("nodes", "dra", {"spec": {"unschedulable": True}})
    waits(api, "user", "Unschedulable")
    api.create("nodes", node("plugin", resources={GPU: "1"}))
    assert bound(api, "user") == ["plugin"]
    assert "extendedResourceClaimStatus" not in api.get("pods", "user")["status"]
    eventually(lambda: not api.list("resourceclaims"))


def test_a_taint_rule_keeps_a_device_from_all_but_those_that_tolerate_it(lab, api):
    add_gpu_node(api, "n1", 2)
    api.create("devicetaintrules", taint_rule("repair", driver=GPUS, pool="n1"))
    lab.start_scheduler()
    add_claimant(api, "plain", wants(gpu=exact()))
    waits(api, "plain", saying="has the taint repair:NoSchedule")
    tolerations = [{"key": "repair", "operator": "Exists"}]
    add_claimant(api, "tolerant", wants(gpu=exact(tolerations=tolerations)))
    bound(api, "tolerant")
    assert results_of(claim_of(api, "tolerant"))[0]["tolerations"] == tolerations
    assert not api.node_of("plain")
    api.delete("devicetaintrules", "repair")
    bound(api, "plain")
    audit(api)


def test_mig_instances_are_charged_their_part_and_are_preempted_for_a_whole_gpu(lab, api, kubelet, tmp_path):
    lab.configure(queues(queue("spot", max={GPU: 1}), queue("owner", guaranteed={GPU: 2}, preemption_delay="1s")))
    api.create("nodes", node("n1", 32))
    for each in mig_slices("n1", 2):
        api.create("resourceslices", each)
    for name in "1g.5gb", "3g.20gb":
        add_template(api, name[:2], wants(gpu=exact(1, profile(name), device_class=MIG)))
    scheduler = lab.start_scheduler("--record", tmp_path / "recording.jsonl")
    small = {"a": "1g", "b": "1g", "c": "3g"}
    for name, template in small.items():
        api.create("pods", job_pod(name, name, "spot", **using(template)))
        bound(api, name)
    assert len({devices_of(api, name)[0][:5] for name in small}) == 1
    assert gpus_used(scheduler, "root.spot") == 0.75
    api.create("pods", job_pod("over", "over", "spot", **using("3g")))
    waits(api, "over", "OverQuota", "of which 0.75 is taken, and it asks for 0.5")

    api.create("pods", job_pod("whole", "whole", "owner", resources={GPU: "2"}))
    bound(api, "whole")
    assert devices_of(api, "whole") == ["gpu-0", "gpu-1"]
    assert set(api.placements()) == {"whole"}
    audit(api)
    scheduler.stop()
    replayed = moorage("simulate", tmp_path / "recording.jsonl", "--decisions", tmp_path / "decisions.jsonl")
    assert replayed.returncode == 0, replayed.stderr
    evicted = [line for line in map(json.loads, (tmp_path / "decisions.jsonl").open()) if line["type"] == "preempt"]
    assert len(evicted) == 3


def test_shares_fill_a_device_and_survive_a_restart_and_an_administrator_takes_nothing(lab, api):
    policy = {"default": "10Gi", "validRange": {"min": "10Gi", "step": "10Gi"}}
    api.create("nodes", node("n1", 32))
    api.create("resourceslices", resource_slice("n1", [shared_device(gpu(0), memory=("80Gi", policy))]))
    add_gpu_node(api, "n2", 2, model="L4", memory="1Gi")
    api.add_namespace("admins", labels={"resource.kubernetes.io/admin-access": "true"})
    scheduler = lab.start_scheduler("--no-leader-elect")

    def share(name, memory):
        add_claimant(api, name, wants(gpu=exact(capacity={"requests": {"memory": memory}})))

    share("a", "15Gi")
    share("b", "40Gi")
    every_l4 = exact("All", f'device.attributes["{GPUS}"].productName == "L4"', adminAccess=True)
    add_claimant(api, "monitor", wants(gpu=every_l4), namespace="admins")
    assert bound(api, "a", "b") + bound(api, "monitor", namespace="admins") == ["n1", "n1", "n2"]
    assert results_of(claim_of(api, "a"))[0]["consumedCapacity"] == {"memory": "20Gi"}
    assert [each["adminAccess"] for each in results_of(api.get("resourceclaims", "monitor", "admins"))] == [True] * 2
    add_claimant(api, "watched", wants(gpu=exact(2)))
    assert bound(api, "watched") == ["n2"]
    assert gpus_used(scheduler) == 2.75

    scheduler.kill()
    scheduler = lab.start_scheduler("--no-leader-elect")
    share("large", "30Gi")
    waits(api, "large", "Unschedulable", "0.375 GPUs")
    share("rest", "20Gi")
    bound(api, "rest")
    assert gpus_used(scheduler) == 3
    audit(api)


def test_a_pod_is_bound_once_its_device_is_attached_and_tries_again_if_that_fails(lab, api):
    api.create("deviceclasses", {"metadata": {"name": NICS}, "spec": {}})
    api.create("nodes", node("n1"))
    conditions = {"bindsToNode": True, "bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
    api.create("resourceslices", resource_slice(None, [{"name": "link"} | conditions], NICS))
    lab.start_scheduler()
    add_claimant(api, "user", wants(link=exact(device_class=NICS)))

    def report(kind):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        condition = {
            "type": kind,
            "status": "True",
            "reason": kind,
            "message": "by the fabric",
            "lastTransitionTime": now,
        }
        device = {"driver": NICS, "pool": "fabric", "device": "link", "conditions": [condition]}
        api.patch("resourceclaims", "user/status", {"status": {"devices": [device]}})

    event(api, "user", "BindingConditionsPending", "Attached of device dra.net/fabric/link")
    allocation = claim_of(api, "user")["status"]["allocation"]
    assert allocation["devices"]["results"][0]["bindingFailureConditions"] == ["Broken"]
    assert allocation["allocationTimestamp"]
    assert allocation["nodeSelector"]["nodeSelectorTerms"][0]["matchFields"][0]["values"] == ["n1"]
    report("Broken")
    event(api, "user", "PodBindFailure", "reports Broken: by the fabric")
    eventually(lambda: (status := claim_of(api, "user")["status"]).get("allocation") and "devices" not in status)
    assert not api.node_of("user")
    report("Attached")
    bound(api, "user")


def test_devices_that_many_nodes_reach_are_given_once_in_a_burst(lab, api):
    api.create("deviceclasses", {"metadata": {"name": NICS}, "spec": {}})
    for number in range(6):
        api.create("nodes", node(f"n{number}"))
        add_claimant(api, f"p{number}", wants(link=exact(device_class=NICS)))
    api.create("resourceslices", resource_slice(None, [{"name": f"link-{number}"} for number in range(5)], NICS))
    lab.start_scheduler()
    eventually(lambda: len(api.placements()) == 5)
    (last,) = {f"p{number}" for number in range(6)} - set(api.placements())
    waits(api, last, "Unschedulable")
    assert "nodeSelector" not in claim_of(api, min(api.placements()))["status"]["allocation"]
    api.delete("pods", min(api.placements()), gracePeriodSeconds=0)
    bound(api, last)
    audit(api)


def test_a_gang_does_not_start_in_part_for_want_of_devices_that_many_nodes_reach(lab, api):
    api.create("deviceclasses", {"metadata": {"name": NICS}, "spec": {}})
    for number in range(3):
        api.create("nodes", node(f"n{number}", 1))
    api.create("resourceslices", resource_slice(None, [{"name": "link-0"}, {"name": "link-1"}], NICS))
    add_template(api, "link", wants(link=exact(device_class=NICS)))
    lab.start_scheduler()
    api.create("jobs", operators.job("train", 3, pod("", **using("link")), labels=operators.GANG)[1])
    eventually(lambda: [each for each in api.list("events") if "tried again" in each["message"]])
    assert not api.placements()
    more = resource_slice(None, [{"name": "link-2"}], NICS, part=1)
    more["spec"]["pool"]["name"] = "more"
    api.create("resourceslices", more)
    eventually(lambda: len(api.placements()) == 3)
    audit(api)


def test_a_malformed_pool_affects_only_its_own_pods_and_is_named_in_events(lab, api):
    api.create("nodes", node("n1", 32))
    for part in 0, 1:
        api.create("resourceslices", resource_slice("n1", [gpu(0, model="A100")], part=part, parts=2))
    sound = resource_slice("n1", [gpu(number, root=number // 2) for number in range(1, 4)], part=2)
    sound["spec"]["pool"]["name"] = "other"
    api.create("resourceslices", sound)
    lab.start_scheduler()
    add_claimant(api, "affected", wants(gpu=exact(1, f'device.attributes["{GPUS}"].productName == "A100"')))
    add_claimant(api, "apart", wants([{"distinctAttribute": PCIE_ROOT}], gpu=exact(2)))
    bound(api, "apart")
    assert devices_of(api, "apart")[0] == "gpu-1"
    cause = f"pool {GPUS}/n1 is malformed: it lists the device `gpu-0` twice"
    waits(api, "affected", saying=cause)
    eventually(lambda: any(cause in each["message"] for each in api.events("affected")))
    event(api, f"n1-{GPUS}-1-0", "MalformedPool", cause)
