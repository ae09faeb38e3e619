"""What YuniKorn's users write keeps working."""

import base64
import gzip
import json

import pytest
import urllib3

from tests.kubernetes.support.builders import node, pod, user_info
from tests.kubernetes.support.helpers import (
    Y,
    bound,
    event,
    failure,
    group,
    job_pod,
    jobs,
    member,
    node_use,
    queue,
    queues,
    ready,
    used,
    waits,
)
from tests.kubernetes.support.lab import NAMESPACE, eventually


@pytest.mark.without_webhook
def test_pods_of_both_names_are_bound_and_others_only_use_capacity(api, scheduler, kubelet):
    api.create("nodes", node("n1", cpu=4))
    api.create("pods", pod("foreign", cpu=2, schedulerName="default-scheduler", nodeName="n1"))
    api.create("pods", pod("not-ours", schedulerName="default-scheduler"))
    api.create("pods", pod("gated", schedulingGates=[{"name": "example.com/later"}]))
    api.create("pods", pod("old-name"))
    api.create("pods", pod("new-name", schedulerName="moorage"))
    assert bound(api, "old-name", "new-name") == ["n1", "n1"]
    assert event(api, "new-name", "Scheduled") == "Successfully assigned default/new-name to n1"
    assert list(jobs(scheduler)) == ["default/yunikorn-default-autogen"]
    assert used(scheduler, "root.default") == {"vcore": 2000, "pods": 2}

    api.patch("pods", "gated", {"spec": {"schedulingGates": None}})
    waits(api, "gated", "Unschedulable")
    kubelet.finish("foreign")
    bound(api, "gated")
    assert api.node_of("not-ours") is None


def test_one_id_in_two_namespaces_is_two_jobs_with_their_own_queues_and_users(lab, api):
    lab.configure(queues(queue("a"), queue("b")))
    api.add_namespace("team-b")
    api.create("nodes", node("n1"))
    api.create("pods", job_pod("p", "same", "a", annotations=user_info("user1", ["group1"])))
    conflicting = {Y + "queue": "root.b", **user_info("user2")}
    api.create("pods", job_pod("p", "same", "a", namespace="team-b", annotations=conflicting))
    api.create("pods", job_pod("lost", "other", "missing"))
    for user, leaf in ("user1", "a"), ("user2", "a"), ("user2", "b"):
        api.create("pods", pod(user + leaf, "0", labels={"queue": f"root.{leaf}"}, annotations=user_info(user)))
    scheduler = lab.start_scheduler()
    bound(api, "p")
    bound(api, "p", namespace="team-b")
    assert {name: (job["queueName"], job["user"]) for name, job in jobs(scheduler).items()} == {
        "default/same": ("root.a", "user1"),
        "team-b/same": ("root.b", "user2"),
        "default/yunikorn-default-autogen/user1/queue=root.a": ("root.a", "user1"),
        "default/yunikorn-default-autogen/user2/queue=root.a": ("root.a", "user2"),
        "default/yunikorn-default-autogen/user2/queue=root.b": ("root.b", "user2"),
    }
    event(api, "p", "Scheduling", "`root.b` wins", namespace="team-b")
    status = failure(api, "lost")
    assert status["reason"] == "ApplicationRejected"
    assert "root.missing" in status["message"]


def test_without_the_webhook_a_user_annotation_is_trusted_only_on_request(lab, api):
    api.delete("validatingwebhookconfigurations", "moorage-identity")
    api.create("nodes", node("n1"))
    scheduler = lab.start_scheduler()
    api.create("pods", job_pod("before", "before", annotations=user_info("user1")))
    bound(api, "before")
    lab.configure(settings={"service.trustUserInfo": "true"})
    scheduler.wait_for(lambda: "reloaded" in scheduler.log())
    api.create("pods", job_pod("after", "after", annotations=user_info("user1")))
    bound(api, "after")
    assert {name: job["user"] for name, job in jobs(scheduler).items()} == {
        "default/before": "nobody",
        "default/after": "user1",
    }


def test_the_resolver_supplies_missing_groups(lab, api):
    lab.configure(queues(queue("a"), usergroupresolver={"type": "os"}))
    api.create("nodes", node("n1"))
    scheduler = ready(lab.start_scheduler())
    api.create("pods", job_pod("p", "job", "a", annotations=user_info("nobody")))
    bound(api, "p")
    assert jobs(scheduler)["default/job"]["groups"][0] in ("nogroup", "nobody")


@pytest.mark.without_webhook
def test_a_malformed_annotation_fails_that_pod_alone(lab, api, scheduler):
    api.delete("validatingwebhookconfigurations", "moorage-identity")
    api.create("nodes", node("n1", cpu=8))
    malformed = {
        "json": ({Y + "task-groups": "[{"}, "task-groups is malformed"),
        "huge": (member("a", group("a", 16, memory="1Ei")), "does not fit in 63 bits"),
        "rule": (member("a", group("a", 1) | {"tolerations": [{"effect": "Maybe"}]}), "tolerations"),
        "user": ({Y + "user.info": "user1"}, "user.info is malformed"),
        "long": ({Y + "app-id": "x" * 2000}, "more than 512 characters"),
    }
    for name, (annotations, _) in malformed.items():
        api.create("pods", job_pod(name, "shared" if name == "json" else name, annotations=annotations))
    api.create("pods", job_pod("sound", "shared"))
    for name, (_, cause) in malformed.items():
        assert failure(api, name)["reason"] == "InvalidAnnotation"
        event(api, name, "InvalidAnnotation", cause)
    bound(api, "sound")
    assert used(scheduler) == {"vcore": 1000, "pods": 1}


@pytest.mark.without_webhook
def test_configuration_reloads_and_a_corrupt_one_changes_nothing_even_after_a_restart(lab, api):
    def write_zipped(content):
        binary = {"queues.yaml.gz": base64.b64encode(content).decode()}
        api.patch("configmaps", "yunikorn-configs", {"binaryData": binary}, NAMESPACE)

    lab.configure(queues(queue("a", max={"vcore": 1})), name="yunikorn-defaults")
    api.create("nodes", node("n1", cpu=8))
    for name in "p1", "p2", "p3":
        api.create("pods", job_pod(name, "job", "a"))
    scheduler = lab.start_scheduler()
    waits(api, "p2", "OverQuota")

    lab.configure(settings={"log.level": "INFO"})
    write_zipped(gzip.compress(queues(queue("a", max={"vcore": 2})).encode()))
    bound(api, "p2")
    write_zipped(b"not gzip")
    event(api, "yunikorn-configs", "InvalidConfiguration", "queues.yaml.gz", NAMESPACE)
    write_zipped(gzip.compress(b"partitions: ["))
    event(api, "yunikorn-configs", "InvalidConfiguration", "queues.yaml, line", NAMESPACE)
    assert scheduler.stop() == 0

    scheduler = ready(lab.start_scheduler())
    assert "keeping the last good configuration" in scheduler.log()
    assert scheduler.get("/ws/v1/partition/default/queue/root.a")["maxResource"] == {"vcore": 2000}
    assert scheduler.stop() == 0

    api.delete("leases", "moorage-memory", NAMESPACE)
    scheduler = lab.start_scheduler()
    assert scheduler.popen.wait(60) == 1
    assert "Error: queues.yaml, line" in scheduler.log()
    assert api.node_of("p3") is None


@pytest.mark.without_webhook
def test_settings_that_wait_for_a_restart(lab, api):
    started_with = {"service.schedulerNames": "batch", "service.disableGangScheduling": "true", "kubernetes.qps": "50"}
    lab.configure(settings=started_with | {"service.clusterId": "east"})
    api.create("nodes", node("n1"))
    scheduler = ready(lab.start_scheduler())
    lab.configure(settings=started_with | {"service.clusterId": "west", "service.enableConfigHotRefresh": "false"})
    scheduler.wait_for(lambda: "service.clusterId takes effect at the next restart" in scheduler.log())
    lab.configure(queues(queue("only")))
    scheduler.wait_for(lambda: "ignoring a change" in scheduler.log())

    api.create("pods", pod("other-name"))
    api.create("pods", pod("no-gang", schedulerName="batch", annotations=member("a", group("a", 100))))
    bound(api, "no-gang")
    assert used(scheduler, "root.default") == {"vcore": 1000, "pods": 1}
    assert scheduler.get("/ws/v1/partitions")[0]["clusterId"] == "east"


def test_namespace_quotas(api, scheduler):
    api.create("nodes", node("n1", cpu=16))
    api.add_namespace("new", annotations={Y + "namespace.quota": json.dumps({"cpu": "1.5", "memory": "1.5Gi"})})
    api.add_namespace("old", annotations={Y + "namespace.max.cpu": "1"})
    api.add_namespace("few", annotations={Y + "namespace.maxApps": "1"})
    ready(scheduler)
    for namespace in "new", "old", "few":
        api.create("pods", job_pod("first", "first", namespace=namespace))
        bound(api, "first", namespace=namespace)
        api.create("pods", job_pod("second", "second", namespace=namespace))
    for namespace in "new", "old", "few":
        waits(api, "second", "OverQuota", f"root.{namespace}", namespace)

    api.patch("namespaces", "new", {"metadata": {"annotations": {Y + "namespace.quota": '{"cpu": "lots"}'}}})
    api.create("pods", job_pod("after-typo", "after-typo", cpu="0.5", namespace="new"))
    bound(api, "after-typo", namespace="new")
    api.create("pods", job_pod("third", "third", namespace="new"))
    event(api, "third", "InvalidAnnotation", "last good value", "new")
    waits(api, "third", "OverQuota", namespace="new")


def test_priority_sidecars_resizes_and_huge_quantities(lab, api, kubelet):
    lab.configure(queues(queue("a", max={"vcore": "1P"})))
    api.add_priority_class({"metadata": {"name": "high"}, "value": 100})
    api.create("nodes", node("n1", cpu=6))
    init = [
        {"name": "sidecar", "image": "pause", "restartPolicy": "Always", "resources": {"requests": {"cpu": "4"}}},
        {"name": "init", "image": "pause", "resources": {"requests": {"cpu": "2"}}},
    ]
    api.create("pods", job_pod("huge", "huge", "a", cpu="1E", resources={"memory": "7Ei"}))
    api.create("pods", job_pod("low", "low", "a", cpu=3))
    api.create("pods", job_pod("high", "high", "a", initContainers=init, priorityClassName="high"))
    scheduler = lab.start_scheduler(lab.resize_option())
    bound(api, "high")
    waits(api, "low", "Unschedulable")
    assert used(scheduler)["vcore"] == 6000

    kubelet.finish("high")
    bound(api, "low")
    containers = api.get("pods", "low")["spec"]["containers"]
    containers[0]["resources"] = {"requests": {"cpu": "5"}, "limits": {"cpu": "5"}}
    eventually(lambda: api.patch("pods", "low/resize", {"spec": {"containers": containers}}))
    eventually(lambda: used(scheduler)["vcore"] == 5000)
    waits(api, "huge", "OverQuota")


def test_a_daemon_set_pod_runs_on_a_cordoned_node_and_never_asks_for_nodes(api, scheduler, kubelet):
    api.create("nodes", node("cordoned", unschedulable=True))
    api.create("nodes", node("small", cpu="500m"))
    template = pod("", labels={"role": "agent"})
    spec = {"selector": {"matchLabels": {"role": "agent"}}, "template": template}
    api.create("daemonsets", {"metadata": {"name": "agent"}, "spec": spec})
    eventually(lambda: list(api.placements().values()) == ["cordoned"])
    [pending] = eventually(lambda: api.list("pods", fieldSelector="spec.nodeName="))
    waits(api, pending["metadata"]["name"], "SchedulingSkipped")


def test_a_pod_counts_only_while_its_node_exists(api, scheduler):
    api.create("pods", pod("early", nodeName="n1"))
    api.create("nodes", node("n2"))
    scheduler.wait_for(lambda: node_use(scheduler) == {"n2": 0})
    api.create("nodes", node("n1"))
    eventually(lambda: node_use(scheduler) == {"n1": 1000, "n2": 0})
    api.delete("nodes", "n1")
    eventually(lambda: node_use(scheduler) == {"n2": 0})
    assert not used(scheduler)


@pytest.mark.without_webhook
def test_the_name_yunikorn_is_refused_while_yunikorn_runs(lab, api):
    def scheduler_pod(namespace):
        labels = {"app": "yunikorn", "component": "yunikorn-scheduler"}
        return pod("scheduler", "0", namespace=namespace, labels=labels, schedulerName="default-scheduler")

    api.add_namespace("yunikorn")
    api.create("nodes", node("n1"))
    api.create("pods", scheduler_pod("yunikorn"))
    api.create("pods", scheduler_pod("default"))  # A tenant's look-alike, which has no right to bind.
    placeholder = {"internal.yunikorn.apache.org/placeholder": "true"}
    api.create("pods", pod("placeholder", annotations=placeholder, nodeName="n1", terminationGracePeriodSeconds=0))
    api.create("pods", pod("theirs"))
    api.create("pods", pod("ours", schedulerName="moorage"))
    scheduler = lab.start_scheduler()
    event(api, "ours", "Scheduled")
    assert "refusing to serve the name `yunikorn`" in scheduler.log()
    assert set(api.placements()) == {"placeholder", "ours"}

    api.delete("pods", "scheduler", "yunikorn")
    eventually(lambda: set(api.placements()) == {"theirs", "ours"})


def test_the_api_server_judges_tokens(lab, api):
    scheduler = ready(lab.start_scheduler("--require-token"))
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": NAMESPACE}
    role = {"kind": "ClusterRole", "name": "moorage-reader"}
    api.create("clusterrolebindings", {"metadata": {"name": "reader"}, "roleRef": role, "subjects": [subject]})

    def status(token, path="/ws/v1/partitions"):
        return urllib3.request("GET", scheduler.url + path, headers={"Authorization": f"Bearer {token}"}).status

    assert status("wrong", "/readyz") == 200
    assert status("wrong") == 401
    assert status(lab.token("default", "default")) == 403
    assert status(lab.token("default")) == 200
