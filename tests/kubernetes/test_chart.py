"""The chart, installed by the real helm. Every other test here also runs on it, as its ServiceAccount."""

from importlib.metadata import version

import pytest
import yaml

from tests.kubernetes.support.api import Api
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

    pods = eventually(lambda: len(found := api.list("pods", NAMESPACE)) == 2 and found)
    for container in pods[0]["spec"]["containers"]:
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["livenessProbe"] and container["readinessProbe"]
        assert container["image"] == f"moorage:{version('moorage')}"
    assert [container["name"] for container in pods[0]["spec"]["containers"]] == ["scheduler", "webhook"]
    assert pods[0]["spec"]["volumes"][0]["secret"]["secretName"] == "directory"
    assert pods[0]["spec"]["containers"][0]["volumeMounts"][0]["mountPath"] == "/run/secrets/ldap"
    eventually(lambda: api.get("poddisruptionbudgets", "moorage", NAMESPACE)["status"]["expectedPods"] == 2)
    for service in ("moorage", "moorage-webhook"):
        assert (
            api.get("services", service, NAMESPACE)["spec"]["selector"].items() <= pods[0]["metadata"]["labels"].items()
        )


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
    scheduler, webhook = template["spec"]["containers"]
    assert scheduler["image"] == webhook["image"] == "mirror.example/moorage:2"
    assert (scheduler["resources"]["limits"]["cpu"], webhook["resources"]["limits"]["memory"]) == ("4", "300Mi")
    assert template["spec"]["hostNetwork"]
    assert "--require-token" in scheduler["args"]


def test_the_account_has_no_right_beyond_its_work(lab):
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
    for resource in ("nodes", "pods", "namespaces"):
        assert not may("patch", resource)
    assert not may("create", "pods", subresource="exec")
