"""Selectors, attributes and topology objects mean what they mean to Kubernetes."""

import subprocess
import sys

import msgspec
import pytest

from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.plugin import PodMustWait
from moorage.kubernetes.plugins.dra import protobuf
from moorage.kubernetes.plugins.dra.alternatives import SPARE_FILTERS, Alternatives
from moorage.kubernetes.plugins.dra.cel import Selector
from moorage.kubernetes.plugins.dra.devices import engine_devices
from moorage.kubernetes.plugins.dra.inventory import Inventory
from moorage.kubernetes.plugins.dra.objects import DeviceClass, ResourceClaim, ResourceSlice, SelectorError
from moorage.kubernetes.plugins.dra.pools import read_pool
from moorage.kubernetes.plugins.node_topology import Topology
from moorage.model.errors import MoorageError
from tests.kubernetes.support.claims import GPUS, NICS, PCIE_ROOT, exact, gpu, resource_slice, wants

OURS, SIZES = f'device.attributes["{GPUS}"]', f'device.capacity["{GPUS}"]'


def listed(*devices, driver=GPUS):
    return read_pool([msgspec.convert(resource_slice("n1", list(devices), driver), ResourceSlice)]).devices


def with_attributes(device, **attributes):
    return device | {"attributes": device["attributes"] | attributes}


SAMPLE = listed(with_attributes(gpu(3, memory="1536Mi"), driver={"version": "1.10.0-rc.2+build"}, fast={"bool": True}))[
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
        '!has(device.attributes["other.example"].model) && !has(device.capacity["third.example"].size)',
        '!("other.example" in device.attributes)',
        'cel.bind(all, device.attributes, all["other" + ".example"].size() == 0)',
        "device.capacity['other.example'].?size.orValue(0) == 0",
        f"{OURS}.exists(name, name == 'fast') && {OURS}.size() == 5",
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
    assert [selector.selects(device) for device in listed(gpu(0), gpu(1), gpu(2))] == [False, True, False]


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
    devices = listed(card, driver=NICS) + listed(gpu(0, root=7), gpu(1, root=8))
    assert [device.numa for device in engine_devices("n1", devices, {}, set())] == [numa, numa, ()]


def test_a_costly_selector_is_given_up(monkeypatch):
    # So low that no machine is fast enough.
    monkeypatch.setattr("moorage.kubernetes.plugins.dra.cel.SECONDS_PER_DEVICE", 1e-6)
    monkeypatch.setattr("moorage.kubernetes.plugins.dra.cel.SPARE_SECONDS", 0.05)
    numbers = list(range(60))
    selector = Selector(f"{numbers}.all(a, {numbers}.all(b, a + b >= 0)) && device.size() > 0")
    with pytest.raises(SelectorError, match="longer than"):
        all(selector.selects(SAMPLE) for _ in range(100_000))


@pytest.fixture
def inventory():
    cluster = Cluster(None)
    inventory = Inventory(cluster)
    slices = next(each for each in cluster.informers if each.path.endswith("resourceslices"))
    slices._store(msgspec.convert(resource_slice("n1", [gpu(0)]), ResourceSlice))
    inventory.classes._store(msgspec.convert({"metadata": {"name": GPUS}}, DeviceClass))
    inventory.refresh()
    return inventory


def claim(spec):
    return msgspec.json.decode(msgspec.json.encode({"metadata": {"name": "claim"}, "spec": spec}), type=ResourceClaim)


@pytest.mark.parametrize(
    ("specs", "words"),
    [
        ([wants(gpu=exact(derivedAttributes=[]))], "lacks: derivedAttributes"),
        ([wants(gpu=exact(allocationMode="Some"))], "lacks: .*allocationMode"),
        ([wants(gpu=exact(33))], "32 devices for a claim"),
        ([wants(gpu=exact(32))] * 9, "256 for a pod"),
        ([wants(gpu=[("one", exact(1)), ("two", exact(2))])] * 9, "more than 256 ways"),
        ([wants([{"matchAttribute": PCIE_ROOT}] * 32, gpu=exact())] * 9, "more than 256 constraints"),
    ],
)
def test_claims_beyond_our_features_or_limits_say_which(inventory, specs, words):
    with pytest.raises(PodMustWait, match=words):
        Alternatives(inventory, lambda: None).of([claim(spec) for spec in specs])


def test_devices_lose_the_traits_of_claims_that_are_gone(inventory):
    alternatives = Alternatives(inventory, lambda: None)
    claims = [claim(wants(gpu=exact(1, f"{number} >= 0"))) for number in range(SPARE_FILTERS)]
    (kept,), *_ = [alternatives.of([each]) for each in claims]
    assert len(inventory.devices("n1")[0].traits) == SPARE_FILTERS
    alternatives.prune(claims[:1])
    assert inventory.devices("n1")[0].traits == (kept.needs[0].trait,)


def test_a_claim_in_protobuf_is_extended_only_if_it_is_laid_out_as_expected():
    known = msgspec.convert({"metadata": {"name": "c", "uid": "u", "resourceVersion": "7"}}, ResourceClaim)
    stored = b"k8s\0\x12\x0a\x0a\x08\x2a\x01u\x32\x017\x38\x01"
    assert protobuf.extended(stored, known, protobuf.finalizer("f")) == (
        b"k8s\0\x12\x14" + stored[6:] + b"\x0a\x03\x72\x01f" + b"\x0a\x03\x32\x017"
    )
    for other in stored[4:], stored[:-3], stored.replace(b"\x2a", b"\x22"), stored.replace(b"u", b"v"), b"{}", b"":
        with pytest.raises(MoorageError, match="known layout"):
            protobuf.extended(other, known, b"")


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
