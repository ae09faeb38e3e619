"""Selectors, attributes and topology objects mean what they mean to Kubernetes."""

import asyncio
import subprocess
import sys

import msgspec
import pytest

from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.plugins.dra.cel import Selector, SelectorError
from moorage.kubernetes.plugins.dra.demands import SPARE_TESTS, Demands
from moorage.kubernetes.plugins.dra.objects import DeviceClass, ResourceClaim, ResourceSlice
from moorage.kubernetes.plugins.dra.offers import devices_of, stock_of
from moorage.kubernetes.plugins.node_topology import Topology
from tests.kubernetes.support.claims import GPUS, NICS, PCIE_ROOT, exact, gpu, resource_slice, wants

OURS, SIZES = f'device.attributes["{GPUS}"]', f'device.capacity["{GPUS}"]'


def offers(*devices, driver=GPUS):
    return stock_of("n1", [[msgspec.convert(resource_slice("n1", list(devices), driver), ResourceSlice)]]).offers


def with_attributes(device, **attributes):
    return device | {"attributes": device["attributes"] | attributes}


SAMPLE = offers(with_attributes(gpu(3, memory="1536Mi"), driver={"version": "1.10.0-rc.2+build"}, fast={"bool": True}))[
    0
]


@pytest.mark.parametrize(
    "expression",
    [
        f'device.driver == "{GPUS}" && {OURS}.fast && {OURS}.index in [1, 3]',
        f"{OURS}.productName.lowerAscii().matches('^h[0-9]+$')",
        'device.attributes["resource.kubernetes.io"].pcieRoot == "pci0000:0"',
        f'{SIZES}.memory == quantity("1.5Gi")',
        f'{SIZES}.memory.compareTo(quantity("1.6G")) > 0',
        f'{SIZES}.memory.sub(quantity("1Gi")).add(1).asInteger() == 536870913',
        'quantity("500m").isLessThan(quantity("1")) && !quantity("500m").isInteger() && !isQuantity("5 apples")',
        f'{OURS}.driver.isGreaterThan(semver("1.9.0")) && {OURS}.driver.isLessThan(semver("1.10.0"))',
        f'{OURS}.driver.isLessThan(semver("1.10.0-rc.10")) && {OURS}.driver == semver("1.10.0-rc.2")',
        f'{OURS}.driver.minor() == 10 && semver("v01.2", true) == semver("1.2.0") && !isSemver("1.2")',
        f"cel.bind(ours, {OURS}, ours.index == 3 && !has(ours.slow))",
        '!has(device.attributes["other.example"].model) && !("other.example" in device.attributes)',
        "device.capacity['other.example'].?size.orValue(0) == 0",
        f"{OURS}.exists(name, name == 'fast') && {OURS}.size() == 4",
        """'device.attributes["x"]'.size() == 22""",
        f"sets.contains([1, 2, 3], [{OURS}.index])",
    ],
)
def test_a_selector_matches(expression):
    assert Selector(expression).selects(SAMPLE)
    assert not Selector(f"!({expression})").selects(SAMPLE)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        (f"{OURS}.missing == 1", "missing"),
        (f"{OURS}.index", "neither true nor false"),
        ('quantity("many").sign() == 1', "many"),
        ('isURL("https://example.com")', "isURL"),
    ],
)
def test_a_selector_that_cannot_be_evaluated_names_the_cause(expression, words):
    with pytest.raises(SelectorError, match=words):
        Selector(expression).selects(SAMPLE)


@pytest.mark.parametrize(
    "expression", [f"{OURS}.index == 1", f"{OURS}['index'] == 1", f"[{OURS}].all(x, x.index == 1)"]
)
def test_a_verdict_is_reused_only_for_devices_that_look_alike_to_the_selector(expression):
    selector = Selector(expression)
    assert [selector.selects(offer) for offer in offers(gpu(0), gpu(1), gpu(2))] == [False, True, False]


@pytest.mark.parametrize(
    ("attributes", "numa"),
    [
        ({"resource.kubernetes.io/numaNode": {"int": 2}, "numaNode": {"int": 5}}, (2,)),
        ({"resource.kubernetes.io/numaNode": {"ints": [3, 2]}}, (3,)),
        ({"dra.net/numaNode": {"int": 1}}, (1,)),
        ({"dra.cpu/numaNodeID": {"int": 1}}, (1,)),
        ({"numa": {"int": 0}}, (0,)),
        ({"numaNode": {"int": -1}}, ()),
    ],
)
def test_a_numa_node_goes_by_any_name_and_holds_for_the_whole_pcie_root(attributes, numa):
    card = {"name": "nic", "attributes": attributes | {PCIE_ROOT: {"string": "pci0000:7"}}}
    listed = offers(card, driver=NICS) + offers(gpu(0, root=7), gpu(1, root=8))
    assert [device.numa for device in devices_of("n1", listed, {}, set())] == [numa, numa, ()]


def test_a_costly_selector_is_given_up(monkeypatch):
    # So low that no machine is fast enough.
    monkeypatch.setattr("moorage.kubernetes.plugins.dra.cel.SECONDS_PER_DEVICE", 1e-6)
    monkeypatch.setattr("moorage.kubernetes.plugins.dra.cel.SPARE_SECONDS", 0.05)
    numbers = list(range(60))
    selector = Selector(f"{numbers}.all(a, {numbers}.all(b, a + b >= 0)) && device.size() > 0")
    with pytest.raises(SelectorError, match="longer than"):
        all(selector.selects(SAMPLE) for _ in range(100_000))


@pytest.fixture
def demands():
    async def over_one_gpu():
        cluster = Cluster(None)
        demands = Demands(cluster, lambda: None)
        slices, classes = cluster.informers[-2:]
        slices._store(msgspec.convert(resource_slice("n1", [gpu(0)]), ResourceSlice))
        classes._store(msgspec.convert({"metadata": {"name": GPUS}}, DeviceClass))
        return demands

    return asyncio.run(over_one_gpu())


def claim(spec):
    return msgspec.json.decode(msgspec.json.encode({"metadata": {"name": "claim"}, "spec": spec}), type=ResourceClaim)


@pytest.mark.parametrize(
    ("specs", "words"),
    [
        ([wants(gpu=exact(tolerations=[{"operator": "Exists"}]))], "lacks: tolerations"),
        ([wants(gpu=exact(capacity={"requests": {"memory": "1Gi"}}))], "lacks: capacity"),
        ([wants([{"distinctAttribute": PCIE_ROOT}], gpu=exact(2))], "lacks: distinctAttribute"),
        ([wants(gpu=exact(allocationMode="Some"))], "lacks: .*allocationMode"),
        ([wants(gpu=exact(33))], "32 devices for a claim"),
        ([wants(gpu=exact(32))] * 9, "256 for a pod"),
        ([wants(gpu=[("one", exact(1)), ("two", exact(2))])] * 9, "more than 256 ways"),
        ([wants([{"matchAttribute": PCIE_ROOT}] * 32, gpu=exact())] * 9, "more than 256 constraints"),
    ],
)
def test_claims_beyond_our_features_or_limits_say_which(demands, specs, words):
    with pytest.raises(PodMustWait, match=words):
        demands.ways([claim(spec) for spec in specs], shared=False)


def test_devices_lose_the_traits_of_claims_that_are_gone(demands):
    claims = [claim(wants(gpu=exact(1, f"{number} >= 0"))) for number in range(SPARE_TESTS)]
    (kept,), *_ = [demands.ways([each], shared=False) for each in claims]
    assert len(demands.inventory.devices("n1")[0].traits) == SPARE_TESTS
    demands.tidy(claims[:1])
    assert demands.inventory.devices("n1")[0].traits == (kept.needs[0].trait,)


def test_devices_that_need_a_feature_that_we_lack_are_never_offered():
    listed = offers(
        gpu(0) | {"consumesCounters": [{"counterSet": "memory"}]},
        gpu(1) | {"bindingConditions": ["attached"]},
        gpu(2) | {"allowMultipleAllocations": True},
        gpu(3) | {"taints": [{"key": "broken", "effect": "NoSchedule"}]},
        gpu(4),
    )
    assert [device.id for device in devices_of("n1", listed, {}, set()) if device.healthy] == [f"{GPUS}/gpu-4"]


@pytest.mark.parametrize(
    ("fields", "manager"),
    [
        ({"topologyPolicies": ["SingleNUMANodePodLevel"]}, ("single-numa-node", "pod")),
        ({"topologyPolicies": ["BestEffortContainerLevel"]}, ("best-effort", "container")),
        (
            {"topologyPolicies": ["Restricted"], "attributes": [{"name": "topologyManagerPolicy", "value": "none"}]},
            ("none", "container"),
        ),
        ({}, ("none", "container")),
    ],
)
def test_the_policy_of_a_topology(fields, manager):
    assert msgspec.convert({"metadata": {"name": "n1"}, **fields}, Topology).manager() == manager


def test_the_driver_starts_without_the_cel_library():
    probe = "import sys, moorage.kubernetes.driver; sys.exit('cel_expr_python' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", probe]).returncode == 0
