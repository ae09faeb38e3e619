import json

import pytest

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import create_all
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.storage import claim

pytestmark = pytest.mark.without_webhook


def test_a_job_runs_to_completion_and_a_reset_leaves_nothing(lab, api, kubelet):
    api.add_namespace("team-a")
    api.create("nodes", node("node-1"))
    api.patch("namespaces", "default", {"metadata": {"labels": {"touched": "yes"}}})
    template = {"spec": pod("", nodeName="node-1", restartPolicy="Never")["spec"]}
    api.create("jobs", {"metadata": {"name": "train", "namespace": "team-a"}, "spec": {"template": template}})
    [running] = eventually(lambda: api.list("pods", fieldSelector="status.phase=Running"))
    kubelet.finish(running["metadata"]["name"], namespace="team-a")
    eventually(lambda: api.get("jobs", "train", "team-a")["status"].get("succeeded"))
    api.create("pods", pod("doomed", nodeName="node-1"))
    api.delete("pods", "doomed")
    eventually(lambda: not api.get("pods", "doomed"))

    lab.reset()

    assert not any(api.list(resource) for resource in ("pods", "nodes", "jobs"))
    assert not api.get("namespaces", "team-a")
    assert "touched" not in api.get("namespaces", "default")["metadata"]["labels"]


def test_a_watch_that_resumes_during_a_reset_misses_no_deletion(lab, api):
    scratch = {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim("")["spec"]}}}
    create_all(api, "pods", [pod(f"pod-{number}", volumes=[scratch]) for number in range(30)])
    eventually(lambda: len(api.list("persistentvolumeclaims")) == 30)
    version = api.call("GET", "/api/v1/pods")["metadata"]["resourceVersion"]

    lab.reset()

    with api.open("GET", "/api/v1/pods", watch="true", resourceVersion=version, timeoutSeconds=1) as lines:
        deleted = [change["object"] for change in map(json.loads, lines) if change["type"] == "DELETED"]
    assert len({each["metadata"]["resourceVersion"] for each in deleted}) == 30
