"""An in-place resize cannot take a pod past its quotas."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kubernetes.support.api import ApiError
from tests.kubernetes.support.builders import node, pod, user_info
from tests.kubernetes.support.helpers import bound, job_pod, queue, queues, used
from tests.kubernetes.support.lab import eventually

pytestmark = pytest.mark.without_webhook


def resize(api, name, cpu, **query):
    """The reason for a refusal, or None."""
    changes = {"spec": {"containers": pod(name, cpu)["spec"]["containers"]}}
    try:
        api.call("PATCH", api.path("pods", f"{name}/resize"), changes, **query)
    except ApiError as error:
        return str(error)
    return None


def test_a_pod_grows_only_within_the_limits_of_its_queue_and_user(lab, api):
    limited = queue("a", max={"vcore": 8}) | {"limits": [{"users": ["user1"], "maxresources": {"vcore": 2}}]}
    lab.configure(queues(limited), {"service.trustUserInfo": "true"})
    api.create("nodes", node("n1", cpu=64))
    names = [f"p{number}" for number in range(4)]
    for name in names:
        api.create("pods", job_pod(name, name, "a"))
    api.create("pods", job_pod("own", "own", "a", annotations=user_info("user1")))
    api.create("pods", pod("foreign", schedulerName="default-scheduler", nodeName="n1"))
    assert "failed calling webhook" in resize(api, "p0", 2)
    assert resize(api, "foreign", 2) is None

    scheduler = lab.start_scheduler(lab.resize_option())
    bound(api, "own", *names)
    scheduler.wait_for(lambda: resize(api, "p0", 4, dryRun="All") is None)
    assert "cannot grow to 32 vcore: queue root.a may use at most 8 vcore" in resize(api, "p0", 32)
    assert "user user1 in queue root.a may use at most 2 vcore" in resize(api, "own", 3)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: resize(api, name, 4), names)).count(None) == 1
    eventually(lambda: used(scheduler, "root.a")["vcore"] == 8000)

    lab.configure(queues(queue("a", max={"vcore": 1})))
    eventually(lambda: "at most 1 vcore" in resize(api, "own", 2))
    assert resize(api, "own", "500m") is None
