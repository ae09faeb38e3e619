"""The history on Kubernetes: in PostgreSQL across a failover, and on the pages in a real browser."""

import json
from urllib.parse import quote

import pytest
import yaml
from playwright.sync_api import expect

from tests.kubernetes.support.builders import node
from tests.kubernetes.support.helpers import GPU, bound, job_pod, queue, queues, ready
from tests.kubernetes.support.lab import RELEASE
from tests.support import eventually, moorage
from tests.support.browser import assert_readable

pytestmark = pytest.mark.without_webhook

NAMESPACE = "machine-learning-platform"
NODE = "ip-10-128-143-207.eu-central-1.compute.internal"
APP = "spark-9f3a9c0d1e2b4a5968778695a4b3c2d1"


def create(api, name, job):
    api.create("pods", job_pod(name, job, "pretraining", namespace=NAMESPACE, resources={GPU: "2"}))
    bound(api, name, namespace=NAMESPACE)


def test_the_history_survives_a_failover_and_counts_nothing_twice(lab, api, kubelet, postgres, page, tmp_path):
    def start(name):
        recording = "--record", tmp_path / f"{name}.jsonl"
        return ready(lab.start_scheduler(*recording, MOORAGE_HISTORY_URL=database))

    def outcome(scheduler, job):
        return scheduler.get(f"/api/v1/jobs/{quote(f'{NAMESPACE}/{job}', safe='')}")["outcome"]

    def times(name, kind):
        assert moorage("simulate", tmp_path / f"{name}.jsonl", "--decisions", tmp_path / "log").returncode == 0
        log = map(json.loads, (tmp_path / "log").read_text().splitlines())
        return {each["job"].partition("/")[2]: each["at"] for each in log if each["type"] == kind}

    database = postgres.new_database()
    lab.configure(queues(queue("pretraining")))
    api.add_namespace(NAMESPACE)
    api.create("nodes", node(NODE, resources={GPU: "8"}, labels={"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}))
    leader, standby = start("leader"), start("standby")
    create(api, f"{APP}-driver", APP)
    create(api, "brief", "brief")
    kubelet.finish("brief", "Failed", NAMESPACE)
    eventually(lambda: outcome(leader, "brief") == outcome(standby, "brief") == "failed")
    leader.stop()
    standby.wait_for(lambda: "leading" in standby.log())
    kubelet.finish(f"{APP}-driver", namespace=NAMESPACE)
    eventually(lambda: outcome(standby, APP) == "completed")
    create(api, "running", "running")

    lab.configure("partitions: [{queues: [{name: root, maxx: 1}]}]")
    eventually(lambda: standby.get("/api/v1/warnings"))
    job_path = f"/jobs/{NAMESPACE}%2F{APP}"
    assert_readable(page, standby.url, "/", job_path, "/nodes", f"/nodes/{NODE}", "/usage?by=job", "/jobs")
    expect(page.locator("tbody .pill")).to_have_text(["Running", "Completed", "Failed"])
    expect(page.get_by_role("alert")).to_contain_text("maxx")
    assert standby.get("/api/v1/gpus")[0]["nodes_by_free"] == {"6": 1}
    report = standby.get("/api/v1/usage/totals?by=job")
    standby.stop()

    starts, ends = times("leader", "place"), times("standby", "finish") | times("leader", "finish")
    seconds = {row["job"].partition("/")[2]: row["gpu_hours"] * 1800 for row in report["rows"]}
    assert [seconds[job] for job in (APP, "brief")] == pytest.approx(
        [ends[j] - starts[j] for j in (APP, "brief")], abs=0.005
    )
    assert (report["total"]["starts"], report["gaps"]) == (3, [])


def test_without_its_database_a_scheduler_binds_and_says_so(lab, api, postgres):
    scheduler = lab.start_scheduler(MOORAGE_HISTORY_URL=postgres.new_database() + "_missing")
    api.create("nodes", node("n1"))
    api.create("pods", job_pod("first", "first"))
    bound(api, "first")
    assert "does not exist" in eventually(lambda: scheduler.get("/api/v1/warnings"))[0]
    assert [job["id"] for job in scheduler.get("/api/v1/jobs")["items"]] == ["default/first"]


def test_the_chart_gives_the_secret_to_the_scheduler_alone(lab):
    manifests = yaml.safe_load_all(lab.run("helm", "template", *RELEASE, "--set=history.secret=database").stdout)
    pods = [each["spec"]["template"]["spec"] for each in manifests if each and each["kind"] == "Deployment"]
    secrets = {
        container["name"]: variable["valueFrom"]
        for pod in pods
        for container in pod["containers"]
        for variable in container["env"]
        if variable["name"] == "MOORAGE_HISTORY_URL"
    }
    assert secrets == {"scheduler": {"secretKeyRef": {"name": "database", "key": "url"}}}
