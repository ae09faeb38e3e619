import json

import pytest

from tests.kubernetes.support.builders import pod
from tests.kubernetes.support.lab import NAMESPACE, eventually
from tests.kubernetes.support.workloads import RESOURCES, identity_of, template_of, workload

pytestmark = pytest.mark.without_webhook

Y = "yunikorn.apache.org/"
USER1 = {"user": "user1", "groups": ["team-a", "system:authenticated"]}


def admitted(client, **fields):
    """An ordinary pod as the API server would store it."""
    return client.create("pods", pod("web", **{"schedulerName": "default-scheduler"} | fields), dryRun="All")


def test_a_pod_gets_the_scheduler_a_job_and_its_user(api, webhook, user):
    plain = admitted(user)
    assert plain["spec"]["schedulerName"] == "yunikorn"
    assert plain["metadata"]["labels"] == dict.fromkeys((Y + "app-id", "applicationId"), "yunikorn-default-autogen")
    assert json.loads(identity_of(plain)) == USER1

    assert admitted(user, schedulerName="moorage")["spec"]["schedulerName"] == "moorage"
    given = {Y + "app-id": "train", Y + "queue": "root.a"}
    assert admitted(user, labels=given)["metadata"]["labels"] == given | {"applicationId": "train", "queue": "root.a"}
    for kept in ({"spark-app-selector": "spark-1"}, given | {"applicationId": "other", "queue": "other"}):
        assert admitted(user, labels=kept)["metadata"]["labels"] == kept
    assert "labels" not in admitted(user, annotations={Y + "app-id": "train"})["metadata"]

    api.add_namespace("n" * 53)  # Its generated id is cut off at a dash.
    assert admitted(user, namespace="n" * 53)["spec"]["schedulerName"] == "yunikorn"

    protected = {"metadata": {"name": "protected", "annotations": {Y + "allow-preemption": "false"}}, "value": 5}
    api.add_priority_class(protected)

    def choice(**fields):
        found = admitted(user, priorityClassName="protected", **fields)
        return found["metadata"]["annotations"].get(Y + "allow-preemption")

    eventually(lambda: choice() == "false")
    assert choice(annotations={Y + "allow-preemption": "true"}) == "true"


def test_no_label_opts_a_pod_out_except_on_our_own(api, webhook, user):
    for labels in ({"app": "yunikorn"}, {"app.kubernetes.io/name": "moorage"}, {"moorage.io/stand-in": "true"}):
        assert admitted(user, labels=labels)["spec"]["schedulerName"] == "yunikorn"

    api.patch("deployments", "moorage", {"spec": {"replicas": 1}}, NAMESPACE)
    [own] = eventually(lambda: api.list("pods", NAMESPACE))
    assert own["spec"]["schedulerName"] == "default-scheduler"


def test_filters_and_namespace_annotations_choose_the_pods(lab, api, webhook, user):
    settings = {
        "processNamespaces": "^team-, ^kube-",
        "bypassNamespaces": "-b$",
        "noLabelNamespaces": "-c$",
        "generateUniqueAppId": "true",
    }
    lab.configure(settings={f"admissionController.filtering.{key}": value for key, value in settings.items()})
    eventually(lambda: admitted(user)["spec"]["schedulerName"] == "default-scheduler")
    expectations = [
        ("team-a", {}, "yunikorn", "team-a-uniqueautogen"),
        ("team-b", {}, "default-scheduler", None),
        ("team-c", {}, "yunikorn", None),
        ("team-d", {Y + "namespace.enableYuniKorn": "no"}, "default-scheduler", None),
        ("team-e", {Y + "namespace.generateAppId": "false"}, "yunikorn", None),
        ("other-b", {Y + "namespace.enableYuniKorn": "True"}, "yunikorn", "other-b-uniqueautogen"),
    ]
    for namespace, annotations, scheduler, job in expectations:
        api.add_namespace(namespace, annotations=annotations)
        found = admitted(user, namespace=namespace)
        assert found["spec"]["schedulerName"] == scheduler, namespace
        assert found["metadata"].get("labels", {}).get("applicationId") == job, namespace
    assert admitted(user, namespace="kube-system")["spec"]["schedulerName"] == "default-scheduler"


def test_workloads_hand_their_author_down_to_pods(lab, api, webhook, user):
    for resource in RESOURCES:
        assert json.loads(identity_of(user.create(resource, workload(resource, name=resource)))) == USER1

    # The DaemonSet has no node, and the CronJob is suspended.
    pods = eventually(lambda: len(found := api.list("pods")) == len(RESOURCES) - 2 and found)
    assert all(json.loads(identity_of(one)) == USER1 and one["spec"]["schedulerName"] == "yunikorn" for one in pods)

    # Replacing it from the manifest, which has no user.info, neither changes its owner nor rolls its pods.
    replaced = lab.user("user2").replace("deployments", workload("deployments", name="deployments"))
    assert json.loads(identity_of(replaced)) == USER1


def test_an_edit_does_not_roll_a_workload_that_is_older_than_the_webhook(lab, user, request):
    before = user.create("deployments", workload("deployments"))
    request.getfixturevalue("webhook")
    after = user.patch("deployments", "web", {"spec": {"replicas": 2}})
    assert template_of(after) == template_of(before)
