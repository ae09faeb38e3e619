"""How much is written to the API server at once, how often a write is tried, and how long a Lease is trusted."""

import asyncio
import threading

import pytest

from moorage.kubernetes.actions import binder
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.credentials import CredentialSource
from moorage.kubernetes.api.retry import back_off
from moorage.kubernetes.context.leadership import Leadership
from moorage.kubernetes.ha import election
from moorage.kubernetes.plugins.dra import writes
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.claims import add_claimant, add_classes, add_gpu_node, audit, exact, using, wants
from tests.kubernetes.support.faults import refusal
from tests.kubernetes.support.helpers import bound, create_all, event, node_use
from tests.kubernetes.support.lab import NAMESPACE, eventually

pytestmark = pytest.mark.without_webhook


def refuse_first(relay, times, status, method, ending):
    async def fault(request, forward):
        if request.method == method and request.path.endswith(ending) and relay.count(method, ending) <= times:
            return refusal(status, f"refusal {relay.count(method, ending)}.")
        return await forward()

    relay.requests.clear()
    relay.fault = fault


def test_the_engine_pauses_while_binds_pile_up(api, relay):
    pods, may_bind = 1000, threading.Event()

    async def stall(request, forward):
        while request.path.endswith("/binding") and not may_bind.is_set():
            await asyncio.sleep(0.05)
        return await forward()

    relay.fault = stall
    api.create("nodes", node("n1", cpu=pods, resources={"pods": str(pods)}))
    create_all(api, "pods", [pod(f"p{number}") for number in range(pods)])
    scheduler = relay.start_scheduler()
    eventually(lambda: relay.count("POST", "/binding") >= binder.IN_FLIGHT)
    eventually(lambda: node_use(scheduler)["n1"] > binder.MAX_QUEUED * 1000)
    assert node_use(scheduler)["n1"] < 3 * binder.MAX_QUEUED * 1000
    may_bind.set()
    eventually(lambda: len(api.placements()) == pods)


def test_a_bind_that_keeps_failing_is_given_up_and_chosen_anew(api, relay):
    refuse_first(relay, binder.MAX_ATTEMPTS, 503, "POST", "/binding")
    api.create("nodes", node("n1"))
    api.create("pods", pod("p"))
    relay.start_scheduler()
    bound(api, "p")
    assert event(api, "p", "PodBindFailure").endswith(f"refusal {binder.MAX_ATTEMPTS}.")


@pytest.mark.parametrize("failures", [20, 10**6])
def test_the_backoff_after_failed_binds_stops_growing(failures):
    longest = binder.MAX_BACKOFF_SECONDS
    assert longest / 2 <= back_off(failures, longest) <= longest


def test_a_write_to_a_claim_that_keeps_failing_is_given_up_and_chosen_anew(api, relay):
    add_classes(api)
    add_gpu_node(api, "n1", 1)
    last = f"refusal {writes.MAX_ATTEMPTS}."

    refuse_first(relay, writes.MAX_ATTEMPTS, 504, "PATCH", "resourceclaims/owner")
    add_claimant(api, "owner", wants(gpu=exact()))
    relay.start_scheduler()
    bound(api, "owner")
    assert event(api, "owner", "PodBindFailure").endswith(last)

    refuse_first(relay, writes.MAX_ATTEMPTS, 409, "PATCH", "resourceclaims/owner/status")
    api.create("pods", pod("sharer", **using(claim="owner")))
    bound(api, "sharer")
    assert event(api, "sharer", "PodBindFailure").endswith(last)
    audit(api)


def test_a_lease_that_claims_to_last_for_years_does_not(lab, api, monkeypatch):
    terms = {"holderIdentity": "gone", "leaseDurationSeconds": 2**31 - 1}
    api.create("leases", {"metadata": {"name": election.NAME, "namespace": NAMESPACE}, "spec": terms})
    monkeypatch.setattr(election, "MAX_DURATION_SECONDS", 1)

    async def campaign():
        async with Client(CredentialSource(lab.environment["KUBECONFIG"])) as client:
            candidate = election.Election(client, NAMESPACE, Leadership())
            assert not await candidate.try_to_win()
            await asyncio.wait_for(candidate.win(), 60)
            return candidate.identity

    winner = asyncio.run(campaign())
    assert api.get("leases", election.NAME, NAMESPACE)["spec"]["holderIdentity"] == winner
