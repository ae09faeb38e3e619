"""Every source of gangs against the real control plane. They run side by side, each in its own namespace and node."""

import pytest

from tests.kubernetes.support import operators
from tests.kubernetes.support.builders import node, pod, replicated
from tests.kubernetes.support.helpers import bound, event, group, job_pod, member, queue, queues, ready, used, waits
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.operators import (
    COSCHEDULING,
    GANG,
    JOB_SET,
    LWS,
    MPI,
    NATIVE_STAND_IN,
    VOLCANO,
    create,
    custom,
    custom_path,
    in_group,
    install,
    job,
)

TOTAL = {"minMember": 3, "minResources": {"cpu": "3"}}


def task_groups(namespace, **options):
    workers = group("w", 3) | {"nodeSelector": options["nodeSelector"]}
    yield job("train", 3, pod("", annotations=member("w", workers), **options), namespace)


def plain_job(namespace, **options):
    yield job("train", 3, pod("", **options), namespace, annotations=GANG)


def stateful_set(namespace, **options):
    body = replicated("train", 3, annotations={"moorage.io/gang": "3"}, **options)
    yield (
        "statefulsets",
        {
            "metadata": {"name": "train", "namespace": namespace},
            "spec": body["spec"] | {"podManagementPolicy": "Parallel"},
        },
    )


def job_set(namespace, **options):
    parts = (
        operators.replicated_job("head", 1, pod("", **options)),
        operators.replicated_job("node", 1, pod("", **options), 2),
    )
    yield custom(JOB_SET, "train", {"replicatedJobs": parts}, namespace, labels=GANG)
    for part in parts:
        yield from operators.jobs_of("train", part, namespace)


def leader_worker_set(namespace, **options):
    template = pod("", namespace=namespace, **options)
    yield operators.leader_worker_set("serve", 3, template, template, namespace, annotations=GANG)
    for worker in range(3):
        yield "pods", operators.lws_pod("serve", template, worker)


def trainer(namespace, **options):
    part = operators.replicated_job("node", 3, in_group(COSCHEDULING, "train", "", **options))
    yield custom(JOB_SET, "train", {"replicatedJobs": [part]}, namespace)
    yield from operators.jobs_of("train", part, namespace)
    yield custom(COSCHEDULING, "train", TOTAL | {"scheduleTimeoutSeconds": 60}, namespace)


def mpi(namespace, **options):
    template = in_group(COSCHEDULING, "pi", "", namespace=namespace, **options)
    yield operators.mpi_job("pi", 2, template, template, namespace)
    yield custom(COSCHEDULING, "pi", TOTAL | {"scheduleTimeoutSeconds": 0}, namespace)
    for index in range(2):
        yield "pods", operators.mpi_pod("pi", "worker", template, index)
    yield job("pi-launcher", 1, operators.mpi_pod("pi", "launcher", template), namespace)


def volcano_job(namespace, labels, **options):
    total = {"cpu": "3", "requests.cpu": "3", "limits.cpu": "3", "pods": "3", "count/pods": "3"}
    spec = {"minMember": 3, "minTaskMember": {"ps": 1, "worker": 2}, "minResources": total, "queue": "borrowers"}
    yield custom(VOLCANO, "train", spec, namespace)
    for name in "ps-0", "worker-0", "worker-1":
        task = {"volcano.sh/task-spec": name.partition("-")[0]}
        yield "pods", in_group(VOLCANO, "train", name, namespace=namespace, labels=task, annotations=task, **options)


def native(namespace, **options):
    yield custom(NATIVE_STAND_IN, "train", {"schedulingPolicy": {"gang": {"minCount": 3}}}, namespace)
    yield job("train", 3, in_group(NATIVE_STAND_IN, "train", "", **options), namespace)


def kueue(namespace, labels, **options):
    labels, total = labels | {"kueue.x-k8s.io/pod-group-name": "train"}, {"kueue.x-k8s.io/pod-group-total-count": "3"}
    for number in range(3):
        yield "pods", pod(f"train-{number}", namespace=namespace, labels=labels, annotations=total, **options)


SOURCES = {
    source.__name__.replace("_", "-"): source
    for source in (
        task_groups,
        plain_job,
        stateful_set,
        job_set,
        leader_worker_set,
        trainer,
        mpi,
        volcano_job,
        native,
        kueue,
    )
}


def pods_in(api, namespace):
    return [each["metadata"]["name"] for each in api.list("pods", namespace)]


def status_of(api, version, name, namespace="default"):
    return api.call("GET", custom_path(version, name, namespace)).get("status", {})


def condition_of(api, namespace):
    [condition] = status_of(api, NATIVE_STAND_IN, "train", namespace).get("conditions", [{}])
    return condition.get("type"), condition.get("status")


@pytest.mark.without_webhook
def test_each_source_explains_its_wait_starts_whole_survives_a_failover_and_is_preempted_whole(
    lab, api, relay, kubelet
):
    owners = queue("owners", guaranteed={"vcore": len(SOURCES)}, preemption_delay="1s")
    lab.configure(queues(queue("borrowers"), owners))
    install(api, COSCHEDULING, VOLCANO, JOB_SET, LWS, MPI)
    operators.serve_native_pod_groups(lab, relay)
    leader = ready(relay.start_scheduler())
    standby = relay.start_scheduler()
    for name, source in SOURCES.items():
        api.add_namespace(name)
        api.create("nodes", node(name, cpu=2))
        create(api, *source(name, labels={"queue": "root.borrowers"}, nodeSelector={"kubernetes.io/hostname": name}))

    for name in SOURCES:
        for waiting in eventually(lambda name=name: len(pods := pods_in(api, name)) == 3 and pods):
            waits(api, waiting, "Unschedulable", "gang", namespace=name)
    assert not api.placements()
    eventually(lambda: condition_of(api, "native") == ("PodGroupInitiallyScheduled", "False"))

    ready(standby)
    leader.stop()
    for name in SOURCES:
        api.patch("nodes", f"{name}/status", {"status": node(name, cpu=3)["status"]})
    for name in SOURCES:
        assert bound(api, *pods_in(api, name), namespace=name) == [name] * 3
    eventually(lambda: condition_of(api, "native") == ("PodGroupInitiallyScheduled", "True"))
    eventually(
        lambda: status_of(api, VOLCANO, "train", "volcano-job").items() >= {("phase", "Running"), ("running", 3)}
    )

    standby.stop()
    successor = ready(relay.start_scheduler())
    assert used(successor, "root.borrowers")["vcore"] == 3000 * len(SOURCES)
    for name in SOURCES:
        api.create("pods", job_pod(name, name, "owners", nodeSelector={"kubernetes.io/hostname": name}))
    bound(api, *SOURCES)
    eventually(lambda: api.placements().keys() == SOURCES.keys())
    for replacement in eventually(lambda: len(pods := pods_in(api, "stateful-set")) == 3 and pods):
        waits(api, replacement, "Unschedulable", "gang", namespace="stateful-set")
    assert api.placements().keys() == SOURCES.keys()


def test_pod_groups_that_are_missing_malformed_or_installed_later(lab, api):
    api.create("nodes", node("n1", cpu=8))
    ready(lab.start_scheduler())
    api.create("pods", in_group(COSCHEDULING, "early", "early", schedulerName="scheduler-plugins-scheduler"))
    waits(api, "early", "SchedulingSkipped", "is not installed")

    install(api, COSCHEDULING, VOLCANO)
    create(api, custom(COSCHEDULING, "bad", {"minMember": 1, "minResources": {"cpu": "lots"}}))
    api.create("pods", in_group(COSCHEDULING, "bad", "bad"))
    event(api, "bad", "FailedScheduling", "`spec.minResources`")
    waits(api, "early", "SchedulingSkipped", "does not exist")
    create(api, custom(COSCHEDULING, "early", {"minMember": 1}))
    bound(api, "early")
    assert api.node_of("bad") is None
    api.call("PATCH", custom_path(COSCHEDULING, "bad"), {"spec": {"minResources": None}})
    bound(api, "bad")

    # The Training Operator and Volcano's Job controller create their pods only after this.
    create(api, custom(VOLCANO, "theirs", TOTAL, "kube-system"), custom(VOLCANO, "torch", TOTAL | {"queue": "default"}))
    eventually(lambda: status_of(api, VOLCANO, "torch") == {"phase": "Inqueue"})
    for name in "master-0", "worker-0":
        api.create("pods", in_group(VOLCANO, "torch", name, schedulerName="volcano"))
    waits(api, "worker-0", "SchedulingSkipped", "has 2 of the 3 pods")
    api.create("pods", in_group(VOLCANO, "torch", "worker-1", schedulerName="volcano"))
    bound(api, "master-0", "worker-0", "worker-1")
    assert status_of(api, VOLCANO, "theirs", "kube-system") == {}


@pytest.mark.without_webhook
def test_a_job_that_a_resource_quota_cuts_short_waits_and_its_last_pods_are_a_smaller_gang(lab, api, kubelet):
    def names(phase):
        return [each["metadata"]["name"] for each in api.list("pods", fieldSelector=f"status.phase={phase}")]

    api.create("nodes", node("n1", cpu=3))
    api.create("resourcequotas", {"metadata": {"name": "few"}, "spec": {"hard": {"pods": "2"}}})
    eventually(lambda: api.get("resourcequotas", "few")["status"]["used"], not_yet=(KeyError,))
    _, body = job("train", 3, pod("", annotations=GANG))
    api.create("jobs", body | {"spec": body["spec"] | {"completions": 5}})
    scheduler = lab.start_scheduler()
    for name in eventually(lambda: len(pending := names("Pending")) == 2 and pending):
        waits(api, name, "SchedulingSkipped", "Job `train` has 2 of the 3 pods that must start together")
    api.delete("resourcequotas", "few")
    api.patch("jobs", "train", {"metadata": {"labels": {"retry": "now"}}})
    first = eventually(lambda: len(running := names("Running")) == 3 and running)

    scheduler.stop()
    for name in first:
        kubelet.finish(name)
    lab.start_scheduler()
    eventually(lambda: len(names("Running")) == 2)


@pytest.mark.without_webhook
def test_capacity_for_late_members_is_shown_to_autoscalers_and_held_across_a_failover(lab, api):
    def stand_ins():
        pods = api.list("pods", labelSelector="moorage.io/stand-in")
        return sorted(each["spec"]["containers"][0]["resources"]["requests"]["cpu"] for each in pods)

    install(api, COSCHEDULING, MPI)
    launcher, worker = in_group(COSCHEDULING, "pi", "", "500m"), in_group(COSCHEDULING, "pi", "")
    create(api, operators.mpi_job("pi", 1, launcher, worker, policy="WaitForWorkersReady"))
    create(api, custom(COSCHEDULING, "pi", {"minMember": 2}), ("pods", operators.mpi_pod("pi", "worker", worker)))
    create(api, custom(COSCHEDULING, "spark", {"minMember": 1, "minResources": {"cpu": 3}}))
    api.create("pods", in_group(COSCHEDULING, "spark", "driver"))
    api.create("nodes", node("n1", cpu=1))
    leader = ready(lab.start_scheduler())
    standby = lab.start_scheduler()
    eventually(lambda: stand_ins() == ["1", "1", "500m"])
    assert not api.placements()

    api.patch("nodes", "n1/status", {"status": node("n1", cpu="4500m")["status"]})
    bound(api, "pi-worker-0", "driver")
    eventually(lambda: not stand_ins())
    ready(standby)
    leader.stop()
    api.create("pods", pod("other", cpu="500m"))
    waits(api, "other", "Unschedulable")
    create(api, job("pi-launcher", 1, operators.mpi_pod("pi", "launcher", launcher)))
    for name in "executor-1", "executor-2":
        api.create("pods", in_group(COSCHEDULING, "spark", name))
    eventually(lambda: len(api.placements()) == 5)
    assert api.node_of("other") is None


@pytest.mark.without_webhook
def test_the_chart_has_the_rights_for_kubernetes_own_pod_groups(api):
    for verb, subresource in ("get", ""), ("list", ""), ("watch", ""), ("patch", "status"):
        asked = {"group": "scheduling.k8s.io", "resource": "podgroups", "subresource": subresource, "verb": verb}
        spec = {"user": "system:serviceaccount:moorage:moorage", "resourceAttributes": asked}
        review = api.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        assert review["status"]["allowed"], verb
