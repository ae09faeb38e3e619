"""DRA rules that need no server, among them the fields of later versions that a 1.34 API server refuses."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from moorage.kubernetes.api.objects import Pod
from moorage.kubernetes.plugins.dra.binding_conditions import TIMEOUT_SECONDS, wait_until_ready
from moorage.kubernetes.plugins.dra.capacity import SharedCapacity, part_consumed
from moorage.kubernetes.plugins.dra.extended import ExtendedResources
from moorage.kubernetes.plugins.dra.inventory import MAX_DEVICES_PER_NODE, Inventory
from moorage.kubernetes.plugins.dra.objects import Capacity
from moorage.kubernetes.plugins.dra.tracker import AllocationTracker
from moorage.model.errors import MoorageError
from tests.kubernetes.support import operators
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.claims import (
    GPUS,
    MIG,
    counters,
    exact,
    gpu,
    mig_slices,
    profile,
    resource_slice,
    shared_device,
    taint_rule,
    using,
    wants,
)
from tests.kubernetes.support.helpers import GPU
from tests.kubernetes.support.offline import Offline
from tests.kubernetes.support.offline_devices import Devices, allocated


def mig(name, count=1):
    return wants(gpu=exact(count, profile(name), device_class=MIG))


@pytest.mark.parametrize("split", [False, True], ids=["1.34", "1.35"])
def test_both_layouts_of_counters(split):
    driver = Devices(*mig_slices("n1", 2, split))
    assert driver.gpus() == (2000, 2000)
    assert driver.started(a=wants(gpu=exact()), b=mig("4g.20gb"), c=mig("3g.20gb"), d=mig("1g.5gb")) == ["a", "b", "c"]
    assert driver.gpus() == (2000, 0)


def test_a_request_takes_a_mix_of_sizes_if_nothing_else_is_left():
    driver = Devices(*mig_slices("n1"))
    driver.claimant("first", mig("3g.20gb"), [{"device": "gpu-0-mig-3g20gb-0"}])
    only = f'device.attributes["{GPUS}"].profile == "2g.10gb" || device.attributes["{GPUS}"].profile == "3g.20gb"'
    assert driver.started(pair=wants(gpu=exact(2, only, device_class=MIG))) == []
    assert Devices(*mig_slices("n1")).started(three=wants(gpu=exact(3, only, device_class=MIG))) == ["three"]
    other = Devices(*mig_slices("n1"))
    large = f'device.attributes["{GPUS}"].profile in ["2g.10gb", "4g.20gb"]'
    other.claimant("first", mig("1g.5gb"), [{"device": "gpu-0-mig-1g5gb-6"}])
    assert other.started(pair=wants(gpu=exact(2, large, device_class=MIG))) == ["pair"]
    assert other.gpus() == (1000, 375)


def test_sizes_that_no_node_has_together_do_not_count_as_alternatives():
    def sized(place, total):
        return resource_slice(place, [shared_device(gpu(0), memory=f"{total}Gi")])

    driver = Devices(*(sized(f"n{number}", 10 * number) for number in range(2, 8)))
    four = wants(**dict.fromkeys("abcd", exact(capacity={"requests": {"memory": "20Gi"}})))
    assert driver.put("nodes", *(node(f"n{number}") for number in range(2, 8))).started(user=four) == []
    assert driver.explanation("user") is None
    assert driver.put("resourceslices", sized("n1", 80)).schedule() == ["user"]


@pytest.mark.parametrize("asks", [using("half"), {"resources": {GPU: "1"}}], ids=["template", "extended"])
def test_a_leader_starts_only_once_devices_are_held_for_workers_that_do_not_exist_yet(asks):
    async def scenario():
        leader, worker = pod("", labels=operators.GANG), pod("", labels=operators.GANG, **asks)
        where, owner = operators.leader_worker_set("serve", 3, leader, worker, policy="LeaderReady")
        driver = Devices().put(f"{where}/leaderworkersets", owner).put("pods", operators.lws_pod("serve", leader, 0))
        assert driver.schedule() == []
        template = {"metadata": {"name": "half", "namespace": "default"}, "spec": {"spec": mig("4g.20gb")}}
        assert driver.put("resourceclaimtemplates", template).schedule() == []
        assert driver.put("resourceslices", *mig_slices("n1", 1)).schedule() == []
        assert driver.put("resourceslices", *mig_slices("n1", 2)).schedule() == ["serve-0"]
        assert driver.started(rival=mig("4g.20gb")) == []

    asyncio.run(scenario())


def test_why_names_fragmentation():
    driver = Devices(*mig_slices("n1"))
    driver.claimant("small", mig("1g.5gb", 2), [{"device": f"gpu-0-mig-1g5gb-{start}"} for start in (0, 4)])
    assert driver.started(half=mig("3g.20gb")) == []
    assert "0.75 GPUs are free, but only 0.25 on one device" in driver.why("half")
    assert driver.started(pair=mig("2g.10gb", 2)) == []
    assert "1 node ruled out by other uses of the devices that it claims" in driver.why("pair")


def test_static_mig_instances_are_charged_by_their_profile():
    def instance(number, name):
        device = gpu(number, model="NVIDIA A100-SXM4-80GB")
        return device | {"attributes": device["attributes"] | {"type": {"string": "mig"}, "profile": {"string": name}}}

    driver = Devices(resource_slice("n1", [instance(0, "3g.40gb"), instance(1, "4g.40gb")]))
    assert driver.started(a=mig("3g.40gb")) == ["a"]
    assert driver.gpus() == (1000, 1000 - 428)


def damaged(change):
    slices = json.loads(json.dumps(mig_slices("n1", 2, split=True)))
    change(slices[0]["spec"], slices[1]["spec"]["devices"][0])
    return slices


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda sets, _: sets["sharedCounters"].pop(0), "`gpu-0-counter-set`, which the pool does not have"),
        (lambda sets, _: sets["sharedCounters"].append(sets["sharedCounters"][0]), "set `gpu-0-counter-set` twice"),
        (lambda _, one: one["consumesCounters"][0]["counters"].update(counters(x=1)), "the counter `x`, which set"),
        (lambda _, one: one["consumesCounters"][0]["counters"].update(counters(memory=-1)), "`-1` is negative"),
        (lambda _, one: one["capacity"].update(counters(memory="lots")), "`lots` is not a Kubernetes quantity"),
        (lambda sets, _: sets["pool"].update(generation=0), f"pool {GPUS}/n1 is incomplete"),
    ],
)
def test_an_unusable_pool_stops_only_its_own_pods(change, cause):
    async def scenario():
        sound = resource_slice("n1", [gpu(7)], part=9)
        sound["spec"]["pool"]["name"] = "other"
        driver = Devices(*damaged(change), sound)
        assert driver.started(affected=mig("1g.5gb"), other=wants(gpu=exact())) == ["other"]
        assert cause in driver.explanation("affected")
        assert driver.put("resourceslices", *mig_slices("n1", 2, split=True)).schedule() == ["affected"]

    asyncio.run(scenario())


def test_a_pool_past_the_limit_of_devices_leaves_the_node_usable():
    driver = Devices(resource_slice("n1", [gpu(number) for number in range(MAX_DEVICES_PER_NODE + 1)]))
    assert driver.put("pods", pod("plain")).started(user=wants(gpu=exact())) == ["plain"]
    assert "past Moorage's limit of 3,072 devices" in driver.explanation("user")


@pytest.mark.parametrize(
    ("effect", "tolerations", "starts"),
    [
        ("None", [], True),
        ("Future", [], True),
        ("NoExecute", [], False),
        ("NoExecute", [{"key": "xid", "value": "79", "tolerationSeconds": 5}], True),
        ("NoExecute", [{"key": "xid", "value": "48"}], False),
        ("NoExecute", [{"operator": "Exists", "effect": "NoSchedule"}], False),
        ("NoSchedule", [{"operator": "Exists"}], True),
    ],
)
def test_taints_and_tolerations(effect, tolerations, starts):
    by_slice = Devices(resource_slice("n1", [gpu(0) | {"taints": [{"key": "xid", "value": "79", "effect": effect}]}]))
    by_rule = Devices(resource_slice("n1", [gpu(0)])).put("devicetaintrules", taint_rule("xid", effect, "79"))
    for driver in by_slice, by_rule:
        assert driver.started(user=wants(gpu=exact(tolerations=tolerations))) == ["user"] * starts


def test_a_tainted_gpu_serves_no_extended_resource_although_another_request_tolerates_it():
    driver = Devices(resource_slice("n1", [gpu(0), gpu(1)])).put("devicetaintrules", taint_rule("xid"))
    assert driver.started(tolerant=wants(gpu=exact(tolerations=[{"operator": "Exists"}]))) == ["tolerant"]
    assert driver.put("pods", pod("plain", resources={GPU: "1"})).schedule() == []
    assert driver.remove("devicetaintrules", "xid").schedule() == ["plain"]


def test_a_device_with_a_field_that_we_cannot_honour_is_not_allocated():
    slices = damaged(lambda _, one: None)
    for device in slices[1]["spec"]["devices"] + slices[2]["spec"]["devices"]:
        device["consumesCounters"][0]["compatibilityGroups"] = ["mig"]
    driver = Devices(*slices)
    assert driver.started(user=mig("1g.5gb")) == []
    assert "lacks: compatibilityGroups" in driver.explanation("user")


@pytest.mark.parametrize(
    ("policy", "requested", "charged"),
    [
        (None, None, 100),
        (None, 7, 7),
        (None, 101, None),
        ({"default": "5"}, None, 5),
        ({"default": "10", "validValues": ["10", "40"]}, 11, 40),
        ({"default": "10", "validValues": ["10", "40"]}, 41, None),
        ({"default": "10", "validRange": {"min": "10"}}, 3, 10),
        ({"default": "10", "validRange": {"min": "10", "step": "15", "max": "60"}}, 26, 40),
        ({"default": "10", "validRange": {"min": "10", "step": "15", "max": "60"}}, 56, None),
    ],
)
def test_a_request_policy_rounds_up(policy, requested, charged):
    capacity = SharedCapacity.read(msgspec.convert({"value": "100", "requestPolicy": policy}, Capacity))
    assert capacity.charge(requested and requested * 1000) == (charged and charged * 1000)


@pytest.mark.parametrize(
    ("defaults", "consumed", "part"),
    [
        ({"cores": 10, "memory": 10}, {"cores": 60, "memory": 25}, 250),
        ({"cores": 10, "memory": 10}, {"cores": 100, "memory": 25}, 1000),
        ({"memory": 0, "shares": 10}, {"memory": 0, "shares": 10}, 100),
        ({"memory": 0, "shares": 0}, {"memory": 0, "shares": 10}, 1),
        ({}, {}, 0),
    ],
)
def test_the_part_that_a_share_is_charged(defaults, consumed, part):
    capacities = {name: SharedCapacity(100, default, (), 0, 100, 1) for name, default in defaults.items()}
    assert part_consumed(capacities, consumed, 1000) == part


def test_a_result_without_a_share_id_takes_the_whole_device_and_a_share_keeps_its_charge_without_its_slice():
    devices = [shared_device(gpu(number), memory="80Gi") for number in range(2)]
    quarter = wants(gpu=exact(capacity={"requests": {"memory": "20Gi"}}))
    driver = Devices(resource_slice("n1", devices))
    driver.claimant("whole", quarter, [{"device": "gpu-0"}])
    driver.claimant("share", quarter, [{"device": "gpu-1", "shareID": "s", "consumedCapacity": {"memory": "20Gi"}}])
    driver.remove("resourceslices", f"n1-{GPUS}-1-0")
    assert driver.gpus() == (0, -1250)
    driver.put("resourceslices", resource_slice("n1", devices))
    assert driver.started(**dict.fromkeys("abcd", quarter)) == ["a", "b", "c"]


@pytest.mark.parametrize("ours", [True, False])
def test_a_running_pod_whose_extended_resource_has_a_claim_is_counted_once(ours):
    driver = Devices(resource_slice("n1", [gpu(0), gpu(1)]), serves=lambda found: ours or not found.spec.node_name)
    claim = {"metadata": {"name": "made", "namespace": "default"}, "status": allocated({"device": "gpu-0"})}
    mapping = {"containerName": "main", "resourceName": GPU, "requestName": "gpu"}
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "made", "requestMappings": [mapping]}}
    driver.put("resourceclaims", claim).put(
        "pods", pod("runs", resources={GPU: "1"}, nodeName="n1") | {"status": status}
    )
    assert driver.gpus() == (2000, 1000)
    assert len(driver.put("pods", *(pod(name, resources={GPU: "1"}) for name in "ab")).schedule()) == 1


def test_a_class_answers_to_its_implicit_name_and_the_newest_class_wins_an_explicit_one():
    driver = Devices(*mig_slices("n1"))
    assert driver.put("pods", pod("a", resources={f"deviceclass.resource.kubernetes.io/{MIG}": "2"})).schedule() == [
        "a"
    ]
    assert driver.gpus() == (1000, 750)
    driver = Devices(*mig_slices("n1"))
    assert driver.put("pods", pod("b", resources={GPU: "1"})).schedule() == ["b"]
    assert driver.gpus() == (1000, 0)
    driver = Devices(*mig_slices("n1"))
    newer = {"name": "any", "creationTimestamp": "2030-01-01T00:00:00Z"}
    driver.put("deviceclasses", {"metadata": newer, "spec": {"extendedResourceName": GPU}})
    assert driver.put("pods", pod("c", resources={GPU: "1"})).schedule() == ["c"]
    assert driver.gpus() == (1000, 875)


def test_devices_count_as_the_extended_resource_of_the_class_that_is_named_after_their_driver():
    driver, name = Devices(resource_slice("n1", [{"name": "chip"}], "neuron.aws.com")), "aws.amazon.com/neuron"
    driver.put("deviceclasses", {"metadata": {"name": "neuron.aws.com"}, "spec": {"extendedResourceName": name}})
    assert driver.put("pods", pod("a", resources={name: "1"})).schedule() == ["a"]
    assert driver.engine.partitions["default"].node_set.nodes["n1"].capacity[name] == 1000


@pytest.mark.parametrize(
    ("init", "sidecar", "main", "requests"),
    [
        ([], [], [1, 2], {"container-0-request-0": 1, "container-1-request-0": 2}),
        ([2], [], [1, 4], {"container-1-request-0": 1, "container-2-request-0": 4}),
        ([2, 4], [], [1], {"container-1-request-0": 3, "container-2-request-0": 1}),
        ([2], [1], [1], {"container-1-request-0": 1, "container-2-request-0": 1}),
    ],
)
def test_init_containers_borrow_the_devices_of_later_ones(init, sidecar, main, requests):
    def containers(kind, counts, **fields):
        return [
            {"name": f"{kind}{n}", "resources": {"requests": {GPU: str(c)}}, **fields} for n, c in enumerate(counts)
        ]

    driver = Devices()
    classes = next(each for each in driver.cluster.informers if each.path.endswith("deviceclasses"))
    resources = ExtendedResources(driver.cluster, classes)
    driver.put("deviceclasses", {"metadata": {"name": "other"}})
    first = containers("init", init) + containers("sidecar", sidecar, restartPolicy="Always")
    body = {"metadata": {"name": "p"}, "spec": {"initContainers": first, "containers": containers("main", main)}}
    claim = resources.claim_for(msgspec.json.decode(json.dumps(body), type=Pod))
    assert {request.name: request.exactly.count for request in claim.requests} == requests
    for number, count in enumerate(init):
        assert (
            sum(requests[each.request_name] for each in claim.mappings if each.container_name == f"init{number}")
            >= count
        )


def test_binding_conditions_time_out_from_the_time_of_the_allocation():
    async def scenario():
        driver = Offline()
        tracker = AllocationTracker(driver.cluster, lambda event: (), Inventory(driver.cluster), lambda key: None)
        status = allocated({"device": "gpu-0", "bindingConditions": ["Attached"]})
        status["allocation"]["allocationTimestamp"] = (
            datetime.now(UTC) - timedelta(seconds=TIMEOUT_SECONDS)
        ).isoformat()
        tracker.claims._store(tracker.claims._read(json.dumps({"metadata": {"name": "c"}, "status": status}).encode()))
        with pytest.raises(MoorageError, match=f"waited 600 s for Attached of device {GPUS}/n1/gpu-0"):
            await wait_until_ready(tracker, "c", lambda text: None)

    asyncio.run(scenario())
