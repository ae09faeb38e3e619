import json

import pytest

from tests.kubernetes.support.api import ApiError
from tests.kubernetes.support.builders import USER_INFO, pod, user_info
from tests.kubernetes.support.lab import NAMESPACE, eventually
from tests.kubernetes.support.workloads import RESOURCES, identity_of, workload

pytestmark = pytest.mark.without_webhook

OTHER = user_info("user2", ["team-b"])
ACCESS = "admissionController.accessControl."


def own_info(user, *groups):
    identity = {"user": user, "groups": [*groups, "system:authenticated"]}
    return {USER_INFO: json.dumps(identity, separators=(",", ":"), ensure_ascii=False)}


def refusal(write, *arguments, **query):
    """The reason why our webhook, or its absence, stops a write."""
    with pytest.raises(ApiError, match=r"webhook \W+[a-z.]+\.moorage\.io") as caught:
        write(*arguments, **query)
    return str(caught.value)


@pytest.fixture(params=["up", "down"])
def either_way(request):
    if request.param == "up":
        request.getfixturevalue("webhook")


def test_nobody_creates_a_pod_or_workload_as_another_user(either_way, user):
    for namespace in ("default", "kube-system", NAMESPACE):
        for labels in ({}, {"app": "yunikorn"}, {"app.kubernetes.io/name": "moorage"}):
            refusal(user.create, "pods", pod("web", namespace=namespace, labels=labels, annotations=OTHER))
        for resource in RESOURCES:
            refusal(user.create, resource, workload(resource, annotations=OTHER, namespace=namespace))

    own = own_info("user1", "team-a")[USER_INFO]
    for text in (
        own_info("user1", "team-b")[USER_INFO],
        own_info("user1")[USER_INFO],
        own[:-1] + ',"User":"user2"}',
        "{",
    ):
        refusal(user.create, "pods", pod("web", annotations={USER_INFO: text}))


def test_no_update_changes_an_identity(either_way, lab, api, user):
    own = own_info("user1", "team-a")
    # Even the permission to write everything, which includes subresources, does not help.
    owner = lab.user("user3", role="cluster-admin")
    user.create("pods", pod("web", labels={"app": "yunikorn"}, annotations=own))
    for annotations in (OTHER, {USER_INFO: None}, {USER_INFO: ""}, own_info("user3")):
        for target in ("web", "web/status"):
            refusal(owner.patch, "pods", target, {"metadata": {"annotations": annotations}})
    for target in ("web/ephemeralcontainers", "web/resize"):
        owner.patch("pods", target, {"metadata": {"annotations": OTHER}})
    binding = {"metadata": {"name": "web", "annotations": OTHER}, "target": {"name": "node-1"}}
    refusal(owner.call, "POST", api.path("pods", "web/binding"), binding)
    refusal(owner.create, "bindings", binding)
    assert identity_of(user.patch("pods", "web", {"metadata": {"labels": {"tier": "1"}}})) == own[USER_INFO]

    for resource in set(RESOURCES) - {"jobs"}:  # The template of a Job cannot be changed at all.
        user.create(resource, workload(resource, name=resource, annotations=own))
        refusal(user.patch, resource, resource, workload(resource, name=resource, annotations=OTHER))

    revision = {"metadata": {"name": "web-1"}, "revision": 1, "data": workload("statefulsets", annotations=OTHER)}
    refusal(owner.create, "controllerrevisions", revision)
    owner.create("controllerrevisions", revision | {"data": {"spec": "an operator's own format"}})


def test_an_outage_stops_no_ordinary_work(lab, api, user):
    user.create("pods", pod("unstamped"))
    user.create("pods", pod("dns", namespace="kube-system"))
    odd_groups = ['a "quoted" \\ name', "équipe"]
    lab.user("user2", odd_groups).create("pods", pod("own", annotations=own_info("user2", *odd_groups)))

    deployment = user.create("deployments", workload("deployments", annotations=own_info("user1", "team-a")))
    lab.user("user3").patch("deployments", "web", {"spec": {"replicas": 2}})
    pods = eventually(lambda: len(found := api.list("pods", labelSelector="app=web")) == 2 and found)
    assert {identity_of(one) for one in pods} == {identity_of(deployment)}


def test_failing_closed_spares_kube_system_and_our_own_pods(lab, api, user):
    lab.install("replicaCount=2", "admissionController.failurePolicy=Fail")
    eventually(lambda: not user.admits("pods", pod("web")))
    user.create("deployments", workload("deployments", namespace="kube-system"))
    eventually(lambda: api.list("pods", "kube-system"))
    restarted = eventually(lambda: api.list("pods", NAMESPACE))[0]["metadata"]["name"]
    api.delete("pods", restarted, NAMESPACE)
    eventually(lambda: len({one["metadata"]["name"] for one in api.list("pods", NAMESPACE)} - {restarted}) == 4)


def test_settings_say_who_may_speak_for_others(lab, api, webhook, user):
    operator, member = lab.user("spark-operator"), lab.user("user3", ["gateways"])
    for_other = pod("web", annotations=OTHER)
    assert "spark-operator may not set" in refusal(operator.create, "pods", for_other)

    lab.configure(settings={ACCESS + "externalUsers": "^airflow$, operator$", ACCESS + "externalGroups": "^gateways$"})
    eventually(lambda: operator.admits("pods", for_other))
    assert member.admits("pods", for_other)
    assert member.admits("deployments", workload("deployments", annotations=OTHER))
    assert not user.admits("pods", for_other)
    assert "malformed" in refusal(operator.create, "pods", pod("web", annotations={USER_INFO: "user2"}))

    assert api.admits("pods", for_other)
    lab.configure(settings={ACCESS + "trustControllers": "false"})
    eventually(lambda: not api.admits("pods", for_other))

    lab.configure(settings={ACCESS + "bypassAuth": "true"})
    eventually(lambda: user.admits("pods", for_other))
    assert identity_of(user.create("pods", pod("web"))) is None
    refusal(user.patch, "pods", "web", {"metadata": {"annotations": OTHER}})
