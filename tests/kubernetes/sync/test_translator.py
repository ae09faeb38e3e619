"""What a pod's priority class and restart policy mean to the engine, with the real controllers."""

import pytest

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import bound, event, job_pod, queue, queues, waits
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
