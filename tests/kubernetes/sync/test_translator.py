"""What a pod's priority class and restart policy mean to the engine, with the real controllers."""

import pytest

from tests.kubernetes.support.builders import node, pod, replicated
from tests.kubernetes.support.helpers import bound, event, job_pod, queue, queues, waits
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.offline import Offline

pytestmark = pytest.mark.without_webhook


@pytest.mark.parametrize("critical", ["system-cluster-critical", "system-node-critical"])
def test_a_critical_pod_preempts_at_once_and_a_merely_high_priority_does_not(lab, api, kubelet, critical):
    lab.configure(queues(queue("batch"), queue("system")))
    api.add_priority_class({"metadata": {"name": "low"}, "value": -10})
    api.add_priority_class({"metadata": {"name": "high"}, "value": 1_000_000_000})
    api.create("nodes", node("n1", cpu=1))
    api.create("pods", job_pod("low", "low", "batch", priorityClassName="low", nodeName="n1"))
    api.create("pods", job_pod("high", "high", "system", priorityClassName="high"))
    lab.start_scheduler()
    waits(api, "high", "Unschedulable")

    api.create("pods", job_pod("dns", "dns", "system", priorityClassName=critical))

    bound(api, "dns")
    event(api, "low", "Preempted")
    assert api.placements() == {"dns": "n1"}


def test_the_grace_period_and_whether_a_pod_is_expected_to_end():
    pods = {
        "service": {"restartPolicy": "Always", "terminationGracePeriodSeconds": 3600},
        "limited": {"restartPolicy": "Always", "activeDeadlineSeconds": 60},
        "batch": {"restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 2**62},
    }
    driver = Offline().put("pods", *(pod(name, **spec) for name, spec in pods.items()))
    tasks = [driver.reconciler.records[f"default/{name}"].task for name in pods]
    assert [(task.service, task.grace_period) for task in tasks] == [(True, 3600), (False, 30), (False, 10**12)]


def test_a_large_waiting_pod_does_not_block_a_rollout_but_still_reserves_against_batch_pods(lab, api, kubelet):
    def web_pods():
        pods = api.list("pods", labelSelector="app=web", fieldSelector="spec.nodeName=n1")
        return [each["metadata"]["labels"].get("revision") for each in pods]

    api.create("nodes", node("n1", cpu=8, labels={"pool": "web"}))
    api.create("nodes", node("n2", cpu=8, labels={"pool": "batch"}))
    api.create("deployments", replicated("web", 1, cpu=2, nodeSelector={"pool": "web"}))
    api.create("pods", pod("batch", cpu=2, restartPolicy="Never", nodeName="n2"))
    scheduler = lab.start_scheduler()
    eventually(lambda: web_pods() == [None])
    scheduler.stop()
    for pool in "web", "batch":
        large = job_pod(f"large-{pool}", pool, cpu=7, restartPolicy="Never", nodeSelector={"pool": pool})
        lab.snapshot.backdate(api.create("pods", large), 600)
    lab.start_scheduler()
    waits(api, "large-web", "Unschedulable")

    api.patch("deployments", "web", {"spec": {"template": {"metadata": {"labels": {"revision": "2"}}}}})
    api.create("pods", job_pod("small", "small", cpu=2, restartPolicy="Never", nodeSelector={"pool": "batch"}))

    eventually(lambda: "2" in web_pods())
    waits(api, "small", saying="default/batch")
