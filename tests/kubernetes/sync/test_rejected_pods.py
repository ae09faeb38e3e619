"""A pod that no queue accepts fails, unless its controller would replace it without end."""

import pytest

from tests.kubernetes.support.builders import node, replicated
from tests.kubernetes.support.helpers import Y, failure, job_pod, queue, queues, waits
from tests.kubernetes.support.lab import eventually

pytestmark = pytest.mark.without_webhook


def test_the_pods_of_a_deployment_wait_until_a_queue_accepts_them(lab, api):
    lab.configure(queues(queue("a")))
    api.create("nodes", node("n1"))
    lab.start_scheduler()
    api.create("deployments", replicated("web", 2, labels={"queue": "root.b"}))
    api.create("deployments", replicated("typo", 1, labels={"queue": "root.a"}, annotations={Y + "task-groups": "[{"}))
    pods = eventually(lambda: len(found := api.list("pods")) == 3 and found)
    typo, *web = sorted(each["metadata"]["name"] for each in pods)
    waits(api, typo, "InvalidAnnotation", "task-groups")
    for name in web:
        waits(api, name, "ApplicationRejected", "root.b")
    api.create("pods", job_pod("bare", "bare", "b"))
    assert failure(api, "bare")["reason"] == "ApplicationRejected"

    lab.configure(queues(queue("a"), queue("b")))
    api.patch("pods", typo, {"metadata": {"annotations": {Y + "task-groups": None}}})

    eventually(lambda: api.placements().keys() == {typo, *web})
    assert len(api.list("pods")) == 4
