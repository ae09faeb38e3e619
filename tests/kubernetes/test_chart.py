"""The chart, installed by the real helm. Every other test here also runs on it, as its ServiceAccount."""

from importlib.metadata import version

import pytest
import yaml

from tests.kubernetes.support.api import Api, ApiError
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.lab import NAMESPACE, RELEASE, eventually

pytestmark = pytest.mark.without_webhook

YUNIKORN_VALUES = {
    "serviceAccount": "yunikorn-admin",
    "image": {"repository": "mirror.example/moorage", "tag": 2, "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "mirror"}],
    "yunikornDefaults": {"queues.yaml": "partitions: []\n", "event.ringBufferCapacity": 1000000, "log.level": "WARN"},
    "enableWebService": False,
    "service": {"port": 8080},
    "resources": {"limits": {"cpu": 4}},
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "podLabels": {"tier": "system"},
    "podAnnotations": {"note": "kept"},
    "admissionController": {"hostNetwork": True, "replicaCount": 1, "resources": {"limits": {"memory": "300Mi"}}},
    "web": {"image": {"repository": "apache/yunikorn"}},
    "goGC": 100,
}


def test_two_replicas_pass_the_restricted_pod_security_standard(lab, api):
    api.patch("namespaces", NAMESPACE, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}})
    lab.run("helm", "lint", "--strict", RELEASE[1])
    lab.run("helm", "upgrade", *RELEASE, "--reset-values", "--set=ldapSecret=directory")

    eventually(lambda: len(api.list("pods", NAMESPACE)) == 4)
    for service, name in ("moorage-webhook", "webhook"), ("moorage-resize", "scheduler"), ("moorage", "scheduler"):
        [(key, value)] = api.get("services", service, NAMESPACE)["spec"]["selector"].items()
        spec, _ = (each["spec"] for each in api.list("pods", NAMESPACE, labelSelector=f"{key}={value}"))
        # A pod is ready only if all its containers are, so the webhook must not share one with the scheduler.
        [container] = spec["containers"]
        assert (container["name"], container["image"]) == (name, f"moorage:{version('moorage')}")
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["livenessProbe"] and container["readinessProbe"]
        assert (spec["schedulerName"], spec["priority"]) == ("default-scheduler", 2_000_000_000)
    assert spec["volumes"][1]["secret"]["secretName"] == "directory"
    assert container["volumeMounts"][1]["mountPath"] == "/run/secrets/ldap"
    eventually(lambda: [each["status"]["expectedPods"] for each in api.list("poddisruptionbudgets")] == [2, 2])


def test_the_lease_has_another_priority_level_than_binds(lab, api):
    account = Api(lab.api.url, lab.authority, lab.token("moorage"))
    levels = api.call("GET", "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations")["items"]
    names = {level["metadata"]["uid"]: level["metadata"]["name"] for level in levels}

    def level_of(method, path, body=None):
        return names[account.open(method, path, body).headers["X-Kubernetes-PF-PriorityLevel-UID"]]

    api.create("leases", {"metadata": {"name": "moorage", "namespace": NAMESPACE}})
    api.create("pods", pod("p"))
    lease = api.path("leases", "moorage", NAMESPACE)
    assert level_of("PUT", lease, api.call("GET", lease)) == level_of("GET", lease) == "leader-election"
    binding = {"metadata": {"name": "p"}, "target": {"name": "n1"}}
    assert level_of("POST", api.path("pods", "p/binding"), binding) == "workload-low"


def test_the_account_changes_nothing_on_a_node_but_its_protection(lab, api):
    account, path = Api(lab.api.url, lab.authority, lab.token("moorage")), api.path("nodes", "n1")
    api.create("nodes", node("n1"))
    api.patch("nodes", "n1", {"metadata": {"annotations": {"kept": "yes"}}})
    account.call("PATCH", path, {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
    for changes in (
        {"spec": {"unschedulable": True}},
        {"metadata": {"labels": {"pool": "mine"}}},
        {"metadata": {"annotations": {"kept": None}}},
        {"metadata": {"annotations": {"other": "yes"}}},
    ):
        with pytest.raises(ApiError, match="may change only the annotations"):
            account.call("PATCH", path, changes)


def test_values_written_for_yunikorn_keep_their_meaning(lab, api, tmp_path):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(YUNIKORN_VALUES))
    lab.run("helm", "upgrade", *RELEASE, "--values", tmp_path / "values.yaml")

    defaults = api.get("configmaps", "yunikorn-defaults", NAMESPACE)["data"]
    assert defaults == {key: str(value) for key, value in YUNIKORN_VALUES["yunikornDefaults"].items()}
    assert [port["port"] for port in api.get("services", "moorage", NAMESPACE)["spec"]["ports"]] == [8080]
    assert api.get("clusterrolebindings", "moorage")["subjects"][0]["name"] == "yunikorn-admin"
    template = api.get("deployments", "moorage", NAMESPACE)["spec"]["template"]
    assert template["metadata"]["labels"]["tier"] == "system"
    assert template["metadata"]["annotations"]["note"] == "kept"
    for field in ("imagePullSecrets", "nodeSelector", "tolerations"):
        assert template["spec"][field] == YUNIKORN_VALUES[field]
    [scheduler] = template["spec"]["containers"]
    [webhook] = api.get("deployments", "moorage-webhook", NAMESPACE)["spec"]["template"]["spec"]["containers"]
    assert scheduler["image"] == webhook["image"] == "mirror.example/moorage:2"
    assert (scheduler["resources"]["limits"]["cpu"], webhook["resources"]["limits"]["memory"]) == ("4", "300Mi")
    assert template["spec"]["hostNetwork"]
    assert "--require-token" in scheduler["args"]


def test_the_account_has_no_permission_beyond_its_work(lab):
    account = Api(lab.api.url, lab.authority, lab.token("moorage"))

    def may(verb, resource, group="", **place):
        attributes = {"verb": verb, "resource": resource, "group": group, **place}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return account.call("POST", path, {"spec": {"resourceAttributes": attributes}})["status"]["allowed"]

    registration = "admissionregistration.k8s.io"
    assert may("patch", "mutatingwebhookconfigurations", registration, name="moorage-mutations")
    assert not may("patch", "mutatingwebhookconfigurations", registration, name="other")
    assert not may("create", "mutatingwebhookconfigurations", registration)
    assert not may("delete", "validatingwebhookconfigurations", registration, name="moorage-identity")
    for verb in ("get", "list", "create"):
        assert not may(verb, "secrets", namespace=NAMESPACE)
        assert not may(verb, "configmaps", namespace="default")
    assert not may("update", "configmaps", namespace=NAMESPACE, name="yunikorn-configs")
    assert not may("update", "leases", "coordination.k8s.io", namespace="kube-system", name="kube-scheduler")
    for resource in ("pods", "namespaces"):
        assert not may("patch", resource)
    assert not may("create", "pods", subresource="exec")
