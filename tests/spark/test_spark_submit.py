"""The real `spark-submit` and driver, with the manual's settings. The driver runs here, in place of its pod."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.fake_kubelet import Kubelet
from tests.kubernetes.support.helpers import bound, ready, used, waits
from tests.kubernetes.support.lab import Lab, Process, eventually
from tests.kubernetes.support.operators import VOLCANO, custom_path, install
from tests.kubernetes.support.webhook import Webhook
from tests.support import PROJECT, require

MANUAL = (PROJECT / "docs/frameworks.md").read_text()
[POD_GROUP] = re.findall(r"`podgroup.yaml`:\n\n```yaml\n(.*?)```", MANUAL, re.DOTALL)
[SETTINGS] = re.findall(r"```properties\n(.*?)```", MANUAL, re.DOTALL)
APPLICATION = "examples/src/main/python/pi.py"


@pytest.fixture
def lab(tmp_path):
    require("SPARK_HOME" in os.environ, "Spark: run scripts/test_spark.py")
    with Lab(tmp_path) as lab:
        Webhook(lab).wait_until_called()
        kubelet = Kubelet(lab.api)
        yield lab
        kubelet.stop()
        for process in lab.test_processes:
            print(f"--- {process.log_path}\n{process.log()[-6000:]}")  # Shown when the test fails.


def spark_submit(lab, name, mode, *settings):
    """The command and its environment."""
    home = Path(os.environ["SPARK_HOME"])
    (lab.directory / "podgroup.yaml").write_text(POD_GROUP)
    settings = (
        *SETTINGS.replace("podgroup.yaml", str(lab.directory / "podgroup.yaml")).split(),
        "spark.kubernetes.container.image=spark",
        f"spark.kubernetes.driver.pod.name={name}",
        "spark.kubernetes.submission.waitAppCompletion=false",
        *settings,
    )
    command = [home / "bin/spark-submit", "--master", f"k8s://{lab.api.url}", "--deploy-mode", mode, "--name", name]
    command += [*(word for each in settings for word in ("--conf", each)), f"local://{home / APPLICATION}"]
    environment = {"SPARK_HOME": str(home), "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_DIRS": str(lab.directory)}
    return command, environment | {
        "KUBECONFIG": str(lab.kubeconfig),
        "PATH": os.environ["PATH"],
        "PYSPARK_PYTHON": sys.executable,
    }


def submit(lab, name):
    command, environment = spark_submit(lab, name, "cluster")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def run_driver(lab, name):
    """As the driver's container does, it runs `spark-submit` again in client mode with the application's id."""
    application = lab.api.get("pods", name)["metadata"]["labels"]["spark-app-selector"]
    settings = f"spark.app.id={application}", "spark.driver.host=127.0.0.1", "spark.ui.enabled=false"
    command, environment = spark_submit(lab, name, "client", *settings)
    return lab.track(Process(command, lab.log_path("driver"), environment))


def test_a_driver_starts_only_with_capacity_for_its_executors(lab):
    api = lab.api
    install(api, VOLCANO)
    api.create("nodes", node("n1", cpu=4))
    leader = ready(lab.start_scheduler())
    standby = lab.start_scheduler()
    submit(lab, "first")
    bound(api, "first")
    submit(lab, "second")
    waits(api, "second", "Unschedulable", "gang")

    ready(standby)
    leader.stop()
    api.create("pods", pod("other", cpu=2))
    waits(api, "other", "Unschedulable")
    driver = run_driver(lab, "first")
    driver.wait_for(lambda: len(api.placements()) == 3, seconds=300)
    executors = api.list("pods", labelSelector="spark-role=executor")
    assert [each["spec"].get("nodeName") for each in executors] == ["n1", "n1"]
    assert used(standby)["vcore"] == 3000
    group = executors[0]["metadata"]["annotations"]["scheduling.k8s.io/group-name"]
    eventually(lambda: api.call("GET", custom_path(VOLCANO, group))["status"]["phase"] == "Running")

    driver.kill()
    api.delete("pods", "other")
    api.delete("pods", "first")
    eventually(lambda: list(api.placements()) == ["second"])
