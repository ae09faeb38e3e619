"""Dynamic resource allocation: which devices a claim gets, and what they count towards."""

import json

import pytest

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.claims import (
    FINALIZER,
    GPUS,
    NICS,
    PCIE_ROOT,
    add_claim,
    add_claimant,
    add_classes,
    add_gpu_node,
    add_template,
    allocate,
    audit,
    claim_of,
    devices_of,
    exact,
    gpu,
    resource_slice,
    results_of,
    server_slices,
    using,
    wants,
)
from tests.kubernetes.support.helpers import GPU, bound, group, job_pod, member, queue, queues, used, waits
from tests.kubernetes.support.lab import eventually
from tests.support import moorage

A100, H100 = (f'device.attributes["{GPUS}"].productName == "{model}"' for model in ("A100", "H100"))


@pytest.fixture(autouse=True)
def classes(api):
    add_classes(api)


def test_four_gpus_and_a_nic_come_from_one_numa_node_and_the_recording_replays(lab, api, kubelet, webhook, tmp_path):
    api.create("nodes", node("n1", 32))
    for each in server_slices("n1"):
        api.create("resourceslices", each)
    add_template(api, "half", wants(gpu=exact(4), nic=exact(device_class=NICS)))
    scheduler = lab.start_scheduler("--record", tmp_path / "recording.jsonl")
    for name in "first", "second":
        api.create("pods", pod(name, **using("half")))
    bound(api, "first", "second")
    for name in "first", "second":
        devices = devices_of(api, name)
        assert [device[:3] for device in devices] == ["gpu"] * 4 + ["nic"]
        assert len({int(device[-1]) % 2 for device in devices}) == 1

    api.create("pods", pod("third", **using("half")))
    waits(api, "third", "Unschedulable", "needs 4 GPUs")
    freed = devices_of(api, "first")
    api.delete("pods", "first")
    bound(api, "third")
    assert devices_of(api, "third")[:4] == freed[:4]
    audit(api)

    scheduler.stop()
    replayed = moorage("simulate", tmp_path / "recording.jsonl", "--decisions", tmp_path / "decisions.jsonl")
    assert replayed.returncode == 0, replayed.stderr
    places = [line for line in map(json.loads, (tmp_path / "decisions.jsonl").open()) if line["type"] == "place"]
    assert sorted(device.split("/")[1] for device in places[-1]["devices"]) == devices_of(api, "third")


def test_selectors_all_alternatives_and_matches(api, scheduler):
    add_gpu_node(api, "old", 2, model="A100", memory="40Gi")
    add_gpu_node(api, "new", 1)
    add_gpu_node(api, "small", 3, model="L4", memory="24Gi")
    api.create("nodes", node("server", 32))
    for each in server_slices("server"):
        each["spec"]["devices"] = json.loads(json.dumps(each["spec"]["devices"]).replace("H100", "B200"))
        api.create("resourceslices", each)

    add_template(api, "either", wants(gpu=[("big", exact(1, H100)), ("pair", exact(2, A100))]))
    for name in "a", "b":
        api.create("pods", pod(name, **using("either")))
        bound(api, name)
    assert bound(api, "a", "b") == ["new", "old"]
    assert [result["request"] for result in results_of(claim_of(api, "b"))] == ["gpu/pair"] * 2

    modest = f'device.capacity["{GPUS}"].memory.isLessThan(quantity("30Gi"))'
    add_claimant(api, "all", wants(gpu=exact("All", modest)))
    assert bound(api, "all") == ["small"]
    assert devices_of(api, "all") == ["gpu-0", "gpu-1", "gpu-2"]

    same_root = [{"matchAttribute": PCIE_ROOT}]
    third = 'device.attributes["resource.kubernetes.io"].pcieRoot.endsWith("3")'
    add_claimant(api, "tied", wants(same_root, gpu=exact(2), nic=exact(1, third, device_class=NICS)))
    add_claimant(api, "impossible", wants(same_root, gpu=exact(3, f"!({modest})")))
    assert bound(api, "tied") == ["server"]
    assert devices_of(api, "tied") == ["gpu-3", "gpu-7", "nic-3"]
    waits(api, "impossible", "Unschedulable", "a lack of the devices that it claims")

    # No device plugin runs there, so a kubelet would refuse it.
    api.create("pods", pod("counted", resources={GPU: "1"}))
    waits(api, "counted")
    api.patch("nodes", "server/status", {"status": {"capacity": {GPU: "1"}, "allocatable": {GPU: "1"}}})
    assert bound(api, "counted") == ["server"]
    audit(api)


def test_configuration_of_the_class_and_of_the_chosen_request_reaches_the_driver(api, scheduler):
    def opaque(text):
        return {"opaque": {"driver": GPUS, "parameters": {"mode": text}}}

    api.patch("deviceclasses", GPUS, {"spec": {"config": [opaque("class")]}})
    add_gpu_node(api, "n1", 1)
    config = [opaque("all"), opaque("a") | {"requests": ["gpu/a"]}, opaque("h") | {"requests": ["gpu/h"]}]
    add_claimant(api, "user", wants(config=config, gpu=[("a", exact(1, A100)), ("h", exact(1, H100))]))
    add_claimant(api, "empty", wants())
    bound(api, "user", "empty")
    assert claim_of(api, "user")["status"]["allocation"]["devices"]["config"] == [
        opaque("class") | {"source": "FromClass", "requests": ["gpu/h"]},
        opaque("all") | {"source": "FromClaim"},
        opaque("h") | {"source": "FromClaim", "requests": ["gpu/h"]},
    ]
    api.create("pods", pod("sharer", **using(claim="user")))
    bound(api, "sharer")
    assert [consumer["name"] for consumer in claim_of(api, "user")["status"]["reservedFor"]] == ["user", "sharer"]
    assert claim_of(api, "user")["metadata"]["finalizers"] == [FINALIZER]
    assert claim_of(api, "empty")["status"]["reservedFor"][0]["name"] == "empty"


def test_a_pod_that_cannot_be_served_says_why(api, scheduler):
    add_gpu_node(api, "n1", 2)
    add_claimant(api, "classless", wants(gpu=exact(device_class="later")))
    add_claimant(api, "typo", wants(gpu=exact(1, f'device.attributes["{GPUS}"].product == "H100"')))
    api.create("pods", pod("early", **using(claim="late")))
    api.create("pods", pod("untemplated", **using("missing")))
    waits(api, "classless", saying="device class later, which does not exist")
    waits(api, "typo", saying="product")
    waits(api, "early", saying="default/late does not exist")
    waits(api, "untemplated", saying="template missing")

    api.create("deviceclasses", {"metadata": {"name": "later"}, "spec": {}})
    add_claim(api, "late", wants(gpu=exact()))
    assert bound(api, "classless", "early") == ["n1", "n1"]


def test_only_the_newest_generation_counts_and_all_waits_for_a_whole_pool(api, scheduler):
    api.create("nodes", node("n1"))
    api.create("resourceslices", resource_slice("n1", [gpu(0)]))
    api.create("resourceslices", resource_slice("n1", [gpu(1)], generation=2, parts=2))
    add_claimant(api, "all", wants(gpu=exact("All")))
    waits(api, "all", saying=f"pool {GPUS}/n1 is incomplete")
    api.create("resourceslices", resource_slice("n1", [gpu(2)], generation=2, parts=2, part=1))
    bound(api, "all")
    assert devices_of(api, "all") == ["gpu-1", "gpu-2"]


def test_a_shared_claim_is_counted_once_and_draws_its_pods_to_one_node(lab, api, kubelet):
    for name in "n1", "n2", "n3":
        add_gpu_node(api, name, 2, cpu=3)
    add_claim(api, "shared", wants(gpu=exact(2)))
    names = ["a", "b", "c"]
    for name in names:
        api.create("pods", pod(name, **using(claim="shared")))
    scheduler = lab.start_scheduler()
    assert len(set(bound(api, *names))) == 1
    api.create("pods", pod("d", **using(claim="shared")))
    waits(api, "d", saying="2 nodes ruled out by a resource claim that is allocated elsewhere")
    assert used(scheduler)[GPU] == 2
    audit(api)

    api.delete("pods", "a")
    bound(api, "d")
    eventually(lambda: used(scheduler)[GPU] == 2)
    for name in "b", "c", "d":
        api.delete("pods", name)
    eventually(lambda: not used(scheduler))
    assert not results_of(api.get("resourceclaims", "shared"))


def test_devices_of_other_claims_stay_taken_while_their_slice_and_node_come_and_go(api, scheduler):
    add_claim(api, "theirs", wants(gpu=exact(2)))
    allocate(api, "theirs", "n1", "gpu-0", "gpu-2")
    add_gpu_node(api, "n1", 4)
    api.create("resourceslices", server_slices("n1")[1])
    add_claimant(api, "ours", wants(gpu=exact(2)))
    bound(api, "ours")
    assert devices_of(api, "ours") == ["gpu-1", "gpu-3"]

    add_claimant(api, "late", wants(gpu=exact()))
    api.delete("resourceslices", f"n1-{GPUS}-1-0")
    waits(api, "late", saying="a lack of the devices that it claims")
    api.create("resourceslices", resource_slice("n1", [gpu(number) for number in range(5)]))
    bound(api, "late")
    assert devices_of(api, "late") == ["gpu-4"]

    api.delete("nodes", "n1")
    add_claimant(api, "last", wants(gpu=exact(2)))
    waits(api, "last")
    api.create("nodes", node("n1", 32))
    api.create("pods", pod("probe"))
    bound(api, "probe")
    assert not api.node_of("last")
    api.delete("resourceclaims", "theirs")
    bound(api, "last")
    assert "PodBindFailure" not in {each["reason"] for each in api.events("last")}
    audit(api)


def test_claimed_gpus_count_against_the_quota_whichever_way_they_are_asked_for(lab, api):
    lab.configure(queues(queue("a", max={GPU: 3})))
    add_gpu_node(api, "big", 8)
    add_gpu_node(api, "small", 2)
    add_template(api, "all", wants(gpu=exact("All")))
    add_template(api, "some", wants(gpu=[("four", exact(4)), ("one", exact(1))]))
    scheduler = lab.start_scheduler()
    for name in "all", "some":
        api.create("pods", job_pod(name, name, "a", **using(name)))
        bound(api, name)
    assert [len(devices_of(api, name)) for name in ("all", "some")] == [2, 1]
    api.create("pods", job_pod("more", "more", "a", **using("some")))
    waits(api, "more", "OverQuota", "3 GPUs")
    scheduler.kill()
    scheduler = lab.start_scheduler("--no-leader-elect")
    scheduler.wait_for(lambda: used(scheduler, "root.a").get(GPU) == 3)


def test_a_gang_holds_devices_for_members_that_do_not_exist_yet(api, scheduler):
    add_gpu_node(api, "old", 4, model="A100")
    add_gpu_node(api, "n1", 2)
    add_template(api, "pair", wants(gpu=exact(2, H100)))
    gang = group("worker", 2, **{GPU: 2})
    api.create("pods", job_pod("w0", "gang", annotations=member("worker", gang), **using("pair")))
    waits(api, "w0", saying="1 of its 2 members would fit")
    assert not results_of(claim_of(api, "w0"))

    add_gpu_node(api, "n2", 2)
    bound(api, "w0")
    api.create("pods", pod("rival", **using("pair")))
    waits(api, "rival")
    api.create("pods", job_pod("w1", "gang", annotations=member("worker"), **using("pair")))
    assert sorted(bound(api, "w0", "w1")) == ["n1", "n2"]

    groups = group("driver", 1), group("executor", 2, **{GPU: 2})
    api.create("pods", job_pod("driver", "spark", annotations=member("driver", *groups)))
    bound(api, "driver")
    add_template(api, "old", wants(gpu=exact(2, A100)))
    api.create("pods", pod("other", **using("old")))
    waits(api, "other")
    for name in "e0", "e1":
        api.create("pods", job_pod(name, "spark", annotations=member("executor"), **using("old")))
    assert bound(api, "e0", "e1") == ["old", "old"]
    audit(api)


def test_preemption_takes_the_one_pod_whose_device_matches(lab, api, kubelet):
    lab.configure(queues(queue("spot"), queue("owner", guaranteed={GPU: 2}, preemption_delay="1s")))
    api.create("nodes", node("n1", 32))
    api.create("resourceslices", resource_slice("n1", [gpu(0), gpu(1), gpu(2, model="A100")]))
    add_template(api, "h100", wants(gpu=exact(1, H100)))
    add_template(api, "a100", wants(gpu=exact(1, A100)))
    lab.start_scheduler()
    for name, template in ("v0", "h100"), ("v1", "h100"), ("bystander", "a100"):
        api.create("pods", job_pod(name, name, "spot", **using(template)))
        bound(api, name)
    api.create("pods", job_pod("preemptor", "preemptor", "owner", **using("h100")))
    bound(api, "preemptor")
    left = {found["metadata"]["name"] for found in api.list("pods")}
    assert left in ({"preemptor", "bystander", "v0"}, {"preemptor", "bystander", "v1"})
    audit(api)
