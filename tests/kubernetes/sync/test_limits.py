"""The limits on what one object can make the driver do. None of this needs a server."""

import asyncio
import base64
import zlib

import pytest

from moorage.kubernetes.actions.autoscaler_pods import MAX_PER_ROLE, AutoscalerPods
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.gangs.workload import MAX_MEMBERS, MAX_TIMEOUT_SECONDS
from moorage.kubernetes.ha import checkpoint
from moorage.kubernetes.plugins.dra.objects import MAX_CONSUMERS
from moorage.kubernetes.plugins.dra.pending_pods import HEAD_START_SECONDS
from moorage.kubernetes.plugins.dra.plugin import MAX_SECONDS_AFTER_END
from moorage.kubernetes.plugins.kubelet_refusals import REFUSAL_SECONDS
from moorage.kubernetes.plugins.node_topology import MAX_UNITS
from moorage.kubernetes.sync.reconciler import MAX_APP_ID_LENGTH
from moorage.model.codec import encoder, event_decoder
from tests.kubernetes.support.builders import node, pod, user_info
from tests.kubernetes.support.claims import FINALIZER, GPUS, exact, gpu, resource_slice, using, wants
from tests.kubernetes.support.helpers import GPU, Y, group, member
from tests.kubernetes.support.offline import Offline


@pytest.fixture
def driver():
    """Whatever it is given, a recording of what it tells the engine must be readable."""
    driver = Offline()
    yield driver
    assert event_decoder.decode_lines(encoder.encode_lines(driver.events)) == driver.events


def test_the_length_of_an_app_id(driver):
    driver.put("pods", pod("most", annotations={Y + "app-id": "x" * MAX_APP_ID_LENGTH}))
    driver.put("pods", pod("more", annotations={Y + "app-id": "x" * (MAX_APP_ID_LENGTH + 1)}))
    assert driver.explanation("most") is None
    assert "more than 512 characters" in driver.explanation("more")


def test_a_long_user_and_queue_give_a_job_id_that_fits(driver):
    driver.put("pods", pod("p", annotations=user_info("u" * 5000) | {Y + "queue": "q" * 5000}))
    assert 800 < len(driver.events[0].id) <= 1024


def test_the_members_and_the_timeout_of_a_gang(driver):
    forever = f"placeholderTimeoutInSeconds={10**18}"
    for name, size in ("most", MAX_MEMBERS), ("more", MAX_MEMBERS + 1):
        annotations = member("a", group("a", size), parameters=forever)
        driver.put("pods", pod(name, labels={"applicationId": name}, annotations=annotations))
    (gang,) = driver.engine.job("default/most").gangs
    assert (len(gang.members), gang.rules.timeout) == (MAX_MEMBERS, MAX_TIMEOUT_SECONDS)
    assert "<= 20000" in driver.explanation("more")


def test_the_autoscaler_pods_of_each_task_group(driver):
    driver.put("nodes", node("n1"))
    driver.put("pods", pod("p", annotations=member("a", group("a", 3), group("b", MAX_PER_ROLE + 1))))
    assert driver.schedule() == []
    autoscaler_pods = AutoscalerPods(driver.cluster, driver.writer, driver.jobs, EventRecorder(driver.writer))
    autoscaler_pods.want(driver.engine.survey())
    (wanted,) = autoscaler_pods._wanted.values()
    assert sorted(role.name for _, role in wanted.values()) == ["a"] * 2 + ["b"] * MAX_PER_ROLE


def topology(resource, units):
    sizes = dict.fromkeys(("capacity", "allocatable", "available"), str(units))
    zone = {"name": "node-0", "type": "Node", "resources": [{"name": resource, **sizes}]}
    return {"metadata": {"name": "n1"}, "topologyPolicies": ["Restricted"], "zones": [zone]}


@pytest.mark.parametrize(("units", "devices"), [(MAX_UNITS, MAX_UNITS), (MAX_UNITS + 1, 0), (10**15, 0)])
def test_too_many_units_of_a_device_plugin_are_only_counted(driver, units, devices):
    driver.put("nodes", node("n1", resources={GPU: str(units)})).put("noderesourcetopologies", topology(GPU, units))
    known = driver.engine.partitions["default"].node_set.nodes["n1"]
    assert (len(known.devices), known.capacity.quantities()[GPU]) == (devices, str(units))


def test_a_zone_with_a_name_that_no_resource_can_have(driver):
    driver.put("nodes", node("n1")).put("noderesourcetopologies", topology("x" * 2000 + "/gpu", 1))
    assert driver.put("pods", pod("p")).schedule() == ["p"]


def add_claim(driver, status):
    driver.put("nodes", node("n1")).put("resourceslices", resource_slice("n1", [gpu(0)]))
    driver.put("deviceclasses", {"metadata": {"name": GPUS}})
    metadata = {"name": "c", "namespace": "default", "finalizers": [FINALIZER]}
    driver.put("resourceclaims", {"metadata": metadata, "spec": wants(gpu=exact()), "status": status})


def test_the_head_start_of_the_first_pod_of_a_shared_claim(driver):
    async def scene():
        add_claim(driver, {})
        driver.put("pods", pod("first", **using(claim="c")), pod("second", **using(claim="c")))
        assert "goes first" in driver.explanation("second")
        assert (await driver.wait(HEAD_START_SECONDS + 2)).explanation("second") is None

    asyncio.run(scene())


def test_how_long_an_ended_pod_is_charged_for_a_claim_that_nobody_frees(driver):
    async def scene():
        results = [{"request": "gpu", "driver": GPUS, "pool": "n1", "device": "gpu-0"}]
        consumer = {"resource": "pods", "name": "p", "uid": "p-uid"}
        add_claim(driver, {"allocation": {"devices": {"results": results}}, "reservedFor": [consumer]})
        running = pod("p", nodeName="n1", **using(claim="c"))
        driver.put("pods", running).put("pods", running | {"status": {"phase": "Succeeded"}})
        root = driver.engine.partitions["default"].tree.root
        await driver.wait(MAX_SECONDS_AFTER_END / 2)
        assert root.used
        await driver.wait(MAX_SECONDS_AFTER_END / 2 + 2)
        assert not root.used

    asyncio.run(scene())


def test_how_long_pods_stay_off_a_node_that_has_refused_similar_pods(driver):
    async def scene():
        refused = pod("refused", nodeName="n1")
        driver.put("nodes", node("n1")).put("pods", refused)
        driver.put("pods", refused | {"status": {"phase": "Failed", "reason": "TopologyAffinityError"}}, pod("next"))
        assert (await driver.wait(REFUSAL_SECONDS / 2)).schedule() == []
        await driver.wait(REFUSAL_SECONDS / 2)
        assert (await driver.wait(1)).schedule() == ["next"]

    asyncio.run(scene())


@pytest.mark.parametrize(("users", "is_full"), [(MAX_CONSUMERS - 1, False), (MAX_CONSUMERS, True)])
def test_the_pods_that_share_a_claim(driver, users, is_full):
    consumers = [{"resource": "pods", "name": f"p{number}", "uid": str(number)} for number in range(users)]
    status = {"allocation": {"devices": {}}, "reservedFor": consumers}
    add_claim(driver, status)
    driver.put("pods", pod("late", **using(claim="c")))
    full = "resource claim default/c is used by 256 pods, which is the most allowed"
    assert driver.explanation("late") == (full if is_full else None)


@pytest.mark.parametrize(("padding", "is_read"), [(0, True), (checkpoint.MAX_UNZIPPED_BYTES, False)])
def test_the_unzipped_size_of_the_checkpoint(padding, is_read):
    content = b" " * padding + b'{"engine": {"type": "restore", "at": 1}, "jobs": [], "settings": null}'
    assert bool(checkpoint.decode("1:" + base64.b64encode(zlib.compress(content, 1)).decode())) == is_read
