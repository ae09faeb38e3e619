"""The limits on what one object can make the driver do. None of this needs a server."""

import base64
import zlib

import pytest

from moorage.kubernetes import memory
from moorage.kubernetes.announcer import Announcer
from moorage.kubernetes.dra.objects import MAX_CONSUMERS
from moorage.kubernetes.mirror import MAX_APP_ID_LENGTH
from moorage.kubernetes.stand_ins import MAX_PER_ROLE, StandIns
from moorage.kubernetes.task_groups import MAX_MEMBERS, MAX_TIMEOUT_SECONDS
from moorage.kubernetes.zones import MAX_UNITS
from moorage.model.codec import encoder, event_decoder
from tests.kubernetes.builders import node, pod, user_info
from tests.kubernetes.claims import using, wants
from tests.kubernetes.offline import Offline
from tests.kubernetes.scenes import GPU, Y, group, member


@pytest.fixture
def driver():
    """Whatever it is given, a recording of what it tells the engine must be readable."""
    driver = Offline()
    yield driver
    assert event_decoder.decode_lines(encoder.encode_lines(driver.events)) == driver.events


def test_the_length_of_an_app_id(driver):
    driver.put("pods", pod("most", annotations={Y + "app-id": "x" * MAX_APP_ID_LENGTH}))
    driver.put("pods", pod("more", annotations={Y + "app-id": "x" * (MAX_APP_ID_LENGTH + 1)}))
    assert driver.complaint("most") is None
    assert "more than 512 characters" in driver.complaint("more")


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
    assert "<= 20000" in driver.complaint("more")


def test_the_stand_ins_of_each_task_group(driver):
    driver.put("nodes", node("n1"))
    driver.put("pods", pod("p", annotations=member("a", group("a", 3), group("b", MAX_PER_ROLE + 1))))
    assert driver.schedule() == []
    stand_ins = StandIns(driver.cluster, driver.jobs, Announcer(driver.cluster))
    stand_ins.want(driver.engine.survey())
    (wanted,) = stand_ins._wanted.values()
    assert sorted(role.name for _, role in wanted.values()) == ["a"] * 2 + ["b"] * MAX_PER_ROLE


def topology(resource, units):
    sizes = dict.fromkeys(("capacity", "allocatable", "available"), str(units))
    zone = {"name": "node-0", "type": "Node", "resources": [{"name": resource, **sizes}]}
    return {"metadata": {"name": "n1"}, "topologyPolicies": ["Restricted"], "zones": [zone]}


@pytest.mark.parametrize(("units", "devices"), [(MAX_UNITS, MAX_UNITS), (MAX_UNITS + 1, 0), (10**15, 0)])
def test_too_many_units_of_a_device_plugin_are_only_counted(driver, units, devices):
    driver.put("nodes", node("n1", resources={GPU: str(units)})).put("noderesourcetopologies", topology(GPU, units))
    booked = driver.engine.partitions["default"].fleet.nodes["n1"]
    assert (len(booked.devices), booked.capacity.quantities()[GPU]) == (devices, str(units))


def test_a_zone_with_a_name_that_no_resource_can_have(driver):
    driver.put("nodes", node("n1")).put("noderesourcetopologies", topology("x" * 2000 + "/gpu", 1))
    assert driver.put("pods", pod("p")).schedule() == ["p"]


@pytest.mark.parametrize(("users", "is_full"), [(MAX_CONSUMERS - 1, False), (MAX_CONSUMERS, True)])
def test_the_pods_that_share_a_claim(driver, users, is_full):
    consumers = [{"resource": "pods", "name": f"p{number}", "uid": str(number)} for number in range(users)]
    status = {"allocation": {"devices": {}}, "reservedFor": consumers}
    driver.put("resourceclaims", {"metadata": {"name": "c", "namespace": "default"}, "spec": wants(), "status": status})
    driver.put("pods", pod("late", **using(claim="c")))
    full = "resource claim default/c is used by 256 pods, which is the most allowed"
    assert driver.complaint("late") == (full if is_full else None)


@pytest.mark.parametrize(("padding", "is_read"), [(0, True), (memory.MAX_UNZIPPED_BYTES, False)])
def test_the_unzipped_size_of_the_memory(padding, is_read):
    content = b" " * padding + b'{"engine": {"type": "restore", "at": 1}, "jobs": [], "settings": null}'
    assert bool(memory.decode("1:" + base64.b64encode(zlib.compress(content, 1)).decode())) == is_read
