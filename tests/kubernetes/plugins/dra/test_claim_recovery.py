"""The API server would give a device twice. No crash, lost answer or change of leader may make us ask it to."""

import asyncio
import threading

import pytest

from tests.kubernetes.support.builders import pod
from tests.kubernetes.support.claims import (
    FINALIZER,
    add_claimant,
    add_classes,
    add_gpu_node,
    add_template,
    audit,
    claim_of,
    devices_of,
    exact,
    results_of,
    using,
    wants,
)
from tests.kubernetes.support.faults import Relay, refusal
from tests.kubernetes.support.helpers import GPU, bound, create_all, event, ready, used, waits
from tests.kubernetes.support.lab import eventually


@pytest.fixture(autouse=True)
def classes(api):
    add_classes(api)


def test_a_crash_before_either_write_that_follows_the_finalizer(lab, api):
    add_gpu_node(api, "n1", 2)
    for name in "protected", "allocated":
        add_claimant(api, name, wants(gpu=exact()))

    async def hang(request, forward):
        if request.path.endswith(("resourceclaims/protected/status", "/binding")):
            await asyncio.sleep(600)
        return await forward()

    with Relay(lab) as relay:
        relay.fault = hang
        scheduler = relay.start_scheduler("--no-leader-elect")
        eventually(lambda: relay.count("POST", "/binding") and relay.count("PATCH", "resourceclaims/protected/status"))
        scheduler.kill()
    assert claim_of(api, "protected")["metadata"]["finalizers"] == [FINALIZER]
    assert (len(devices_of(api, "protected")), len(devices_of(api, "allocated"))) == (0, 1)

    # The node that was chosen is now the wrong one, so an allocation that merely stood would strand its pod.
    api.patch("nodes", "n1", {"spec": {"unschedulable": True}})
    add_gpu_node(api, "n2", 2)
    scheduler = lab.start_scheduler("--no-leader-elect")
    assert bound(api, "protected", "allocated") == ["n2", "n2"]
    eventually(lambda: used(scheduler)[GPU] == 2)
    audit(api)


def test_a_device_stays_taken_while_its_allocation_may_yet_land(lab, api):
    add_gpu_node(api, "n1", 1)
    add_claimant(api, "first", wants(gpu=exact()))
    may_land = threading.Event()

    async def delay(request, forward):
        if request.path.endswith("resourceclaims/first/status"):
            await asyncio.to_thread(may_land.wait)
            await forward()
            return refusal(504) if relay.count("PATCH", "resourceclaims/first/status") == 1 else await forward()
        return await forward()

    with Relay(lab) as relay:
        relay.fault = delay
        relay.start_scheduler()
        try:
            eventually(lambda: relay.count("PATCH", "resourceclaims/first/status"))
            api.delete("pods", "first")
            add_claimant(api, "second", wants(gpu=exact()))
            waits(api, "second", "Unschedulable")
        finally:
            may_land.set()
        # The controller takes back an allocation whose pod is gone.
        bound(api, "second")
        assert not results_of(api.get("resourceclaims", "first"))


def test_a_refused_bind_gives_the_devices_back(lab, api):
    add_gpu_node(api, "n1", 1)
    add_claimant(api, "barred", wants(gpu=exact()))

    async def refuse(request, forward):
        return refusal(403, "not this one") if request.path.endswith("barred/binding") else await forward()

    with Relay(lab) as relay:
        relay.fault = refuse
        relay.start_scheduler()
        event(api, "barred", "PodBindFailure", "not this one")
        add_claimant(api, "next", wants(gpu=exact()))
        bound(api, "next")
        audit(api)


def test_no_device_is_given_twice_across_a_killed_leader(lab, api):
    for number in range(10):
        add_gpu_node(api, f"n{number}", 8)
    add_template(api, "one", wants(gpu=exact()))
    binds = 0

    async def stall(request, forward):
        nonlocal binds
        if request.path.endswith("/binding") and (binds := binds + 1) > 20:
            await asyncio.sleep(600)
        return await forward()

    with Relay(lab) as relay:
        relay.fault = stall
        leader = ready(relay.start_scheduler())
        standby = ready(lab.start_scheduler())
        create_all(api, "pods", [pod(f"p{number}", **using("one")) for number in range(90)])
        eventually(lambda: binds > 30)
        leader.kill()
    eventually(lambda: len(api.placements()) == 80)
    audit(api)
    eventually(lambda: used(standby)[GPU] == 80)
