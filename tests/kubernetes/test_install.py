"""The scheduler and the webhook together, through the life of an install."""

import ssl
from base64 import b64decode
from urllib.request import urlopen

import pytest
import urllib3

from tests.kubernetes.support.builders import node, pod, user_info
from tests.kubernetes.support.lab import NAMESPACE, Process, eventually
from tests.kubernetes.support.webhook import is_called
from tests.kubernetes.support.workloads import workload
from tests.support import MOORAGE

pytestmark = pytest.mark.without_webhook

QUEUE_PER_USER = """
partitions:
  - name: default
    placementrules: [{name: user, create: true}]
    queues: [{name: root, submitacl: "*"}]
"""
YUNIKORN_WEBHOOK = "yunikorn-admission-controller-mutations"
MONITOR_KIND = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


def queues_of_jobs(scheduler):
    jobs = scheduler.get("/ws/v1/partition/default/applications/active")
    return {job["applicationID"].partition("/")[2]: job["queueName"] for job in jobs}


def pod_of_user(name, user, **spec):
    return pod(name, labels={"applicationId": name}, annotations=user_info(user), **spec)


def uninstall(lab):
    lab.run("helm", "uninstall", "moorage", f"--namespace={NAMESPACE}")


def status_of(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return urllib3.request("GET", url, headers=headers, retries=False, timeout=30).status


def probe_passes(url):
    """As the kubelet asks, which checks no certificate."""
    tls = ssl.create_default_context()
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    with urlopen(url, context=tls, timeout=30) as response:
        return response.status == 200


def test_the_charts_own_commands_take_a_plain_deployment_to_its_authors_queue(lab, api):
    address = api.get("services", "moorage-webhook", NAMESPACE)["spec"]["clusterIP"]
    lab.install(f"listenAddress={address}")
    lab.configure(QUEUE_PER_USER)
    api.create("nodes", node("node-1"))
    for name in "moorage", "moorage-webhook":
        [container] = api.get("deployments", name, NAMESPACE)["spec"]["template"]["spec"]["containers"]
        process = lab.track(Process([*MOORAGE, *container["args"]], lab.log_path(container["name"]), lab.environment))
        for probe in (container[kind]["httpGet"] for kind in ("livenessProbe", "readinessProbe")):
            url = f"{probe['scheme'].lower()}://{address}:{container['ports'][0]['containerPort']}{probe['path']}"
            process.wait_for(lambda url=url: probe_passes(url))
    eventually(lambda: is_called(api))

    lab.user("user1").create("deployments", workload("deployments"))

    eventually(lambda: list(api.placements().values()) == ["node-1"])
    [job] = urllib3.request("GET", f"http://{address}:9080/ws/v1/partition/default/applications/active").json()
    assert (job["user"], job["queueName"]) == ("user1", "root.user1")


def test_an_identity_counts_only_if_it_was_validated_by_the_webhook(lab, api):
    lab.configure(QUEUE_PER_USER)
    api.create("nodes", node("node-1"))
    lab.install("embedAdmissionController=false")
    user = lab.user("user1")
    eventually(lambda: user.create("pods", pod_of_user("forged", "user2")))
    scheduler = lab.start_scheduler()
    scheduler.wait_for(lambda: queues_of_jobs(scheduler) == {"forged": "root.nobody"})

    scheduler.stop()
    lab.install()
    api.create("pods", pod_of_user("validated", "user2"))
    scheduler = lab.start_scheduler()
    scheduler.wait_for(lambda: queues_of_jobs(scheduler) == {"forged": "root.nobody", "validated": "root.user2"})


def test_cut_over_from_yunikorn_and_back(lab, api):
    uninstall(lab)
    lab.configure(QUEUE_PER_USER)
    api.create("mutatingwebhookconfigurations", {"metadata": {"name": YUNIKORN_WEBHOOK}})
    api.create("nodes", node("node-1"))
    running = api.create("pods", pod_of_user("running", "user1", nodeName="node-1"))
    api.create("pods", pod_of_user("waiting", "user2"))

    lab.install()
    api.delete("mutatingwebhookconfigurations", YUNIKORN_WEBHOOK)
    environment = lab.install("podLabels.tier=system")  # An upgrade remembers that there was a cut-over.
    scheduler = lab.start_scheduler(**environment)

    scheduler.wait_for(lambda: api.node_of("waiting") == "node-1")
    assert queues_of_jobs(scheduler) == {"running": "root.user1", "waiting": "root.user2"}

    assert scheduler.stop() == 0
    uninstall(lab)
    assert not api.list("mutatingwebhookconfigurations") + api.list("validatingwebhookconfigurations")
    assert api.get("configmaps", "yunikorn-configs", NAMESPACE)["data"] == {"queues.yaml": QUEUE_PER_USER}
    untouched = api.get("pods", "running")
    assert (untouched["metadata"], untouched["spec"]) == (running["metadata"], running["spec"])


def test_the_service_monitor_and_named_readers_hold_tokens_that_work(lab, api):
    api.create("customresourcedefinitions", MONITOR_KIND)
    eventually(lambda: api.discover("/apis/monitoring.coreos.com/v1") or "servicemonitors" in api.resources)
    eventually(lambda: lab.run("kubectl", "get", "servicemonitors", check=False).returncode == 0)
    lab.install("readers[0].kind=ServiceAccount", "readers[0].name=default", "readers[0].namespace=default")
    [endpoint] = api.get("servicemonitors", "moorage", NAMESPACE)["spec"]["endpoints"]
    source = endpoint["authorization"]["credentials"]
    token = b64decode(eventually(lambda: api.get("secrets", source["name"], NAMESPACE).get("data"))[source["key"]])

    scheduler = lab.start_scheduler("--require-token")

    metrics = scheduler.url + endpoint["path"]
    scheduler.wait_for(lambda: status_of(metrics, token.decode()) == 200)
    assert status_of(metrics, lab.token("default", "default")) == 200
    assert status_of(metrics, lab.token("default", NAMESPACE)) == 403
    assert status_of(metrics) == 401
