"""Task groups become placeholders in the engine, and no pod is made to reserve capacity."""

import pytest

from tests.kubernetes.support.builders import node, pod, template_of
from tests.kubernetes.support.helpers import (
    GPU,
    bound,
    create_all,
    event,
    failure,
    group,
    job_pod,
    member,
    node_use,
    queue,
    queues,
    ready,
    used,
    waits,
)
from tests.kubernetes.support.lab import eventually

SPARK = group("spark-driver", 1), group("spark-executor", 2)


def driver(app, groups=SPARK, **options):
    labels = {"spark-app-selector": app, "queue": "root.a"}
    return pod(f"{app}-driver", labels=labels, annotations=member("spark-driver", *groups), **options)


def executor(app, number, **options):
    labels = {"spark-app-selector": app}
    return pod(f"{app}-executor-{number}", labels=labels, annotations=member("spark-executor"), **options)


def autoscaler_pods(api):
    return api.list("pods", labelSelector="moorage.io/stand-in")


def test_spark_drivers_do_not_fill_the_cluster(lab, api):
    lab.configure(queues(queue("a", max={"vcore": 12})))
    api.create("nodes", node("n1", cpu=12))
    apps = {f"app{n}" for n in range(20)}
    create_all(api, "pods", map(driver, apps))
    scheduler = lab.start_scheduler()
    for _ in range(5):
        eventually(lambda: len(api.placements()) == 4)
        running = {name.removesuffix("-driver") for name in api.placements()}
        eventually(lambda: node_use(scheduler) == {"n1": 12_000})
        create_all(api, "pods", [executor(app, number) for app in running for number in (1, 2)])
        eventually(lambda: len(api.placements()) == 12)
        assert len(api.list("pods")) == len(apps) + 8
        for name in api.placements():
            api.delete("pods", name, gracePeriodSeconds=0)
        apps -= running
    assert not apps
    eventually(lambda: not used(scheduler))


def test_a_placeholder_grows_to_the_real_pod_if_quota_allows(lab, api):
    lab.configure(queues(queue("a"), queue("tight", max={"memory": "12Gi"})))
    api.create("nodes", node("n1", cpu=8, memory="32Gi"))
    scheduler = lab.start_scheduler()
    groups = group("spark-driver", 1), group("spark-executor", 2, memory="5Gi")
    api.create("pods", driver("roomy", groups))
    bound(api, "roomy-driver")
    api.create("pods", executor("roomy", 1, resources={"memory": "7Gi"}))
    bound(api, "roomy-executor-1")
    assert used(scheduler, "root.a")["memory"] == 14 * 2**30
    message = event(api, "roomy-driver", "GangScheduling", "7Gi")
    assert "5Gi" in message

    api.create("pods", job_pod("tight-driver", "tight", "tight", annotations=member("spark-driver", *groups)))
    bound(api, "tight-driver")
    api.create("pods", executor("tight", 1, resources={"memory": "7Gi"}))
    assert "5Gi" in event(api, "tight-driver", "GangScheduling", "7Gi")
    eventually(lambda: used(scheduler, "root.tight").get("memory", 0) <= 7 * 2**30)


@pytest.mark.without_webhook
def test_placeholders_move_when_a_foreign_pod_takes_their_node_and_outlive_a_restart(lab, api):
    api.create("nodes", node("n1", cpu=3))
    api.create("pods", driver("app"))
    scheduler = lab.start_scheduler()
    bound(api, "app-driver")
    api.create("nodes", node("n2", cpu=2))
    api.create("pods", pod("foreign", cpu=2, schedulerName="default-scheduler", nodeName="n1"))
    eventually(lambda: node_use(scheduler) == {"n1": 3000, "n2": 2000})
    api.create("pods", executor("app", 1))
    assert bound(api, "app-executor-1") == ["n2"]

    scheduler.stop()
    api.create("pods", job_pod("latecomer", "latecomer"))
    scheduler = lab.start_scheduler()
    waits(api, "latecomer", "Unschedulable")
    api.create("pods", executor("app", 2))
    assert bound(api, "app-executor-2") == ["n2"]
    assert used(scheduler)["vcore"] == 3000


def test_autoscaler_pods_show_only_missing_members_that_quota_admits(lab, api):
    lab.configure(queues(queue("a", max={"vcore": 4})))
    api.create("nodes", node("n1", cpu=1))
    groups = group("spark-driver", 1), group("spark-executor", 2) | {"nodeSelector": {"pool": "big"}}
    api.create("pods", driver("within", groups))
    api.create("pods", driver("beyond", groups))
    lab.start_scheduler()
    waits(api, "within-driver", "Unschedulable")
    assert waits(api, "beyond-driver")["reason"] != "Unschedulable"
    eventually(lambda: len(autoscaler_pods(api)) == 2)
    for shown in autoscaler_pods(api):
        waits(api, shown["metadata"]["name"], "Unschedulable")
        assert shown["metadata"]["ownerReferences"][0]["name"] == "within-driver"
        assert shown["spec"]["nodeSelector"] == {"pool": "big"}
        assert shown["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "1"}
    assert not api.placements()

    api.create("nodes", node("n2", cpu=2, labels={"pool": "big"}))
    eventually(lambda: not autoscaler_pods(api))
    eventually(lambda: list(api.placements()) == ["within-driver"])


def test_a_hard_gang_fails_and_a_soft_one_goes_on_singly(lab, api):
    api.create("nodes", node("n1", cpu=2))
    ready(lab.start_scheduler())
    for style in "Hard", "Soft":
        parameters = f"placeholderTimeoutInSeconds=1 gangSchedulingStyle={style}"
        annotations = member("worker", group("worker", 3), parameters=parameters)
        api.create("pods", job_pod(style.lower(), style, annotations=annotations))
    assert failure(api, "hard")["reason"] == "ResourceReservationTimeout"
    bound(api, "soft")
    api.create("pods", job_pod("again", "Hard"))
    bound(api, "again")
    eventually(lambda: not autoscaler_pods(api))


def test_a_ray_cluster_starts_whole_and_a_drained_member_keeps_its_claim(lab, api, kubelet):
    groups = group("head", 1, **{GPU: "8"}), group("workers", 1, **{GPU: "8"}), group("idle-workers", 0)

    def ray_pod(name, role):
        return job_pod(name, "ray", resources={GPU: "8"}, annotations=member(role, *groups))

    api.create("nodes", node("n1", resources={GPU: "8"}))
    api.create("pods", ray_pod("head", "head"))
    api.create("pods", ray_pod("worker", "workers"))
    lab.start_scheduler()
    waits(api, "head", "Unschedulable")
    waits(api, "worker", "Unschedulable")
    assert not autoscaler_pods(api)
    api.create("nodes", node("n2", resources={GPU: "8"}))
    _, drained = bound(api, "head", "worker")

    api.patch("nodes", drained, {"spec": {"unschedulable": True}})
    eventually(lambda: api.get("pods", "worker")["status"]["phase"] == "Running")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "worker"}}
    api.call("POST", api.path("pods", "worker/eviction"), eviction)
    eventually(lambda: not api.get("pods", "worker"))
    api.create("pods", job_pod("small", "small", resources={GPU: "1"}))
    waits(api, "small")
    api.patch("nodes", drained, {"spec": {"unschedulable": False}})
    api.create("pods", ray_pod("replacement", "workers"))
    assert bound(api, "replacement") == [drained]
    assert api.node_of("small") is None


def test_a_new_leader_evicts_no_gang_whose_placeholders_expired_under_the_old_one(lab, api, kubelet):
    def worker(name):
        annotations = member(
            "worker", group("worker", 3), parameters="placeholderTimeoutInSeconds=1 evictIfBroken=true"
        )
        return job_pod(name, "gang", annotations=annotations)

    api.create("nodes", node("n1", cpu=3))
    leader = ready(lab.start_scheduler())
    standby = ready(lab.start_scheduler())
    for name in "stays", "drained":
        api.create("pods", worker(name))
    bound(api, "stays", "drained")
    event(api, "stays", "GangScheduling", "never came")
    eventually(lambda: api.get("pods", "drained")["status"]["phase"] == "Running")
    api.create("pods", worker("replacement"))
    bound(api, "replacement")
    kubelet.finish("drained", "Failed", reason="Evicted")
    api.create("pods", job_pod("other", "other"))
    bound(api, "other")

    leader.stop()
    api.create("pods", job_pod("probe", "probe"))
    waits(api, "probe")
    assert "evicting" not in standby.log()
    assert used(standby)["vcore"] == 3000


def test_a_namespace_may_declare_only_so_many_members(lab, api):
    lab.configure(queues(queue("a", max={"vcore": 1})))
    api.create("nodes", node("n1"))
    for number in range(11):
        api.create("pods", job_pod(f"p{number}", f"gang{number}", "a", annotations=member("w", group("w", 20_000, 0))))
    lab.start_scheduler()
    assert "200,000 members in all" in failure(api, "p10")["message"]


def gang_job(name, completions):
    annotations = member("w", group("w", 4), parameters="gangSchedulingStyle=Hard")
    template = template_of(job_pod("", "five", annotations=annotations, restartPolicy="Never"))
    return {"metadata": {"name": name}, "spec": {"completions": completions, "parallelism": 4, "template": template}}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.without_webhook
def test_the_last_pod_of_a_job_is_no_new_gang_but_the_next_job_is(lab, api, kubelet, restarts):
    def names(phase):
        return [each["metadata"]["name"] for each in api.list("pods", fieldSelector=f"status.phase={phase}")]

    api.create("nodes", node("n1", cpu=4))
    api.create("jobs", gang_job("first", completions=5))
    scheduler = lab.start_scheduler()
    eventually(lambda: len(names("Running")) == 4)
    api.create("pods", job_pod("other", "other", cpu=3, nodeName="n1"))
    if restarts:
        scheduler.stop()
    for name in set(names("Running")) - {"other"}:
        kubelet.finish(name)
    if restarts:
        lab.start_scheduler()
    [last] = eventually(lambda: set(names("Running")) - {"other"})
    kubelet.finish(last)

    api.create("jobs", gang_job("second", completions=4))
    for name in eventually(lambda: len(pending := names("Pending")) == 4 and pending):
        waits(api, name, "Unschedulable")
    assert names("Running") == ["other"]


@pytest.mark.parametrize(
    ("parameters", "is_evicted"),
    [
        ("", False),
        ("evictIfBroken=true", True),
        ("gangSchedulingStyle=Hard", True),
        ("gangSchedulingStyle=Hard evictIfBroken=false", False),
    ],
)
@pytest.mark.without_webhook
def test_a_drained_executor_takes_down_only_a_gang_that_asks_for_it(lab, api, parameters, is_evicted):
    api.create("nodes", node("n1", cpu=2))
    api.create("nodes", node("n2", cpu=1))
    annotations = member("spark-driver", *SPARK, parameters=f"placeholderTimeoutInSeconds=1 {parameters}")
    api.create("pods", pod("app-driver", labels={"spark-app-selector": "app"}, annotations=annotations, nodeName="n1"))
    api.create("pods", executor("app", 1, nodeName="n1"))
    api.create("pods", executor("app", 2, nodeName="n2"))
    ready(lab.start_scheduler())

    api.patch("nodes", "n2", {"spec": {"unschedulable": True}})
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "app-executor-2"}}
    api.call(
        "POST", api.path("pods", "app-executor-2/eviction"), eviction | {"deleteOptions": {"gracePeriodSeconds": 0}}
    )

    if is_evicted:
        eventually(lambda: all("deletionTimestamp" in each["metadata"] for each in api.list("pods", "default")))
    else:
        event(api, "app-driver", "GangScheduling", "singly")
        api.create("pods", executor("app", 3))
        api.patch("nodes", "n2", {"spec": {"unschedulable": False}})
        assert bound(api, "app-executor-3") == ["n2"]
        members = ["app-driver", "app-executor-1", "app-executor-3"]
        assert not any("deletionTimestamp" in api.get("pods", name)["metadata"] for name in members)
