"""Capacity that another scheduler frees for one of its pods is not given to ours."""

import asyncio

import pytest

from moorage.kubernetes.sync.foreign_preemptions import NOMINATION_SECONDS
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import bound, create_all, node_use, waits
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.offline import Offline

pytestmark = pytest.mark.without_webhook


@pytest.mark.parametrize("grace", [0, 30])
def test_a_critical_pod_of_kube_scheduler_gets_the_capacity_of_its_victims(lab, api, kubelet, grace):
    api.create("nodes", node("n1", cpu=4))
    create_all(api, "pods", [pod(f"batch-{n}", terminationGracePeriodSeconds=grace) for n in range(12)])
    scheduler = lab.start_scheduler()
    lab.start_kube_scheduler()
    eventually(lambda: len(api.placements()) == 4)
    # kube-scheduler may choose victims again before it has seen both leave, and among equals it may then take a third.
    for day, name in enumerate(api.placements(), 1):
        api.patch("pods", f"{name}/status", {"status": {"startTime": f"2025-01-0{day}T00:00:00Z"}})

    critical = {"schedulerName": "default-scheduler", "priorityClassName": "system-cluster-critical"}
    api.create("pods", pod("dns", cpu=2, namespace="kube-system", **critical))

    assert bound(api, "dns", namespace="kube-system") == ["n1"]
    assert (len(api.list("pods", "default")), len(api.placements("default"))) == (10, 2)
    eventually(lambda: node_use(scheduler) == {"n1": 4000})


def test_a_nomination_counts_until_it_moves_or_is_cleared(lab, api):
    def nominate(name):
        api.patch("pods", "foreign/status", {"status": {"nominatedNodeName": name}})

    create_all(api, "nodes", [node("n1", cpu=1), node("n2", cpu=1)])
    api.create("pods", pod("foreign", schedulerName="other"))
    nominate("n1")
    scheduler = lab.start_scheduler()
    scheduler.wait_for(lambda: node_use(scheduler) == {"n1": 1000, "n2": 0})
    nominate("n2")
    api.create("pods", pod("first"))
    assert bound(api, "first") == ["n1"]
    api.create("pods", pod("second"))
    waits(api, "second", "Unschedulable")
    nominate(None)
    assert bound(api, "second") == ["n2"]


@pytest.mark.parametrize("is_nominated", [False, True])
def test_a_victim_that_ends_before_the_nomination_shows(is_nominated):
    async def run():
        victim = pod("victim", cpu=4, nodeName="n1")
        driver = Offline(serves=lambda pod: pod.spec.scheduler_name == "yunikorn").put("nodes", node("n1", cpu=4))
        driver.put("pods", victim, pod("a", cpu=2), pod("b", cpu=2))
        preempted = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
        assert driver.put("pods", victim | {"status": {"phase": "Failed", "conditions": [preempted]}}).schedule() == []
        if is_nominated:
            preemptor = pod("dns", cpu=2, schedulerName="other") | {"status": {"nominatedNodeName": "n1"}}
            assert driver.put("pods", preemptor).schedule() == ["a"]
        assert (await driver.wait(NOMINATION_SECONDS)).schedule() == ([] if is_nominated else ["a", "b"])

    asyncio.run(run())
