"""Which pods each source starts together, and for which members it holds capacity. No server runs."""

import asyncio
import functools
import re
from datetime import UTC, datetime

import pytest
import yaml

from moorage.model.events import Cancel, Configure, Submit
from tests.kubernetes.support import operators
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import GPU, queue, queues
from tests.kubernetes.support.offline import Offline
from tests.kubernetes.support.operators import COSCHEDULING, GANG, JOB_SET, NATIVE, VOLCANO, custom, in_group, job
from tests.support import PROJECT

REQUIRED = "kueue.x-k8s.io/podset-required-topology"
PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"


def in_a_loop(test):
    return functools.wraps(test)(lambda *args, **options: asyncio.run(test(*args, **options)))


def cluster(*cores):
    return Offline().put("nodes", *(node(f"n{number}", cpu, "64Gi") for number, cpu in enumerate(cores)))


def put(world, *objects):
    for where, body in objects:
        world.put(f"{where}/{operators.KINDS.get(where, 'PodGroup').lower()}s" if "/" in where else where, body)
    return world


def group_with(world, version=COSCHEDULING, name="g", **spec):
    return put(world, custom(version, name, spec))


def members(count, cpu="1", prefix="w", version=COSCHEDULING, **options):
    return [in_group(version, "g", f"{prefix}{number}", cpu, **options) for number in range(count)]


def owned(body, name, kind="Job", version="batch/v1"):
    owner = {"apiVersion": version, "kind": kind, "name": name, "uid": f"{name}-uid", "controller": True}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [owner]}}


def running(body, on="n0", phase="Running", **metadata):
    status = {"phase": phase, "startTime": datetime.now(UTC).isoformat()}
    return {"metadata": body["metadata"] | metadata, "spec": body["spec"] | {"nodeName": on}, "status": status}


def free_cores(world):
    """How many pods of one core still start."""
    probes = [pod(f"probe{number}") for number in range(40)]
    started = len(world.put("pods", *probes).schedule())
    world.remove("pods", *(f"default/probe{number}" for number in range(40)))
    return started


@in_a_loop
async def test_a_gang_waits_for_its_last_pod_and_again_when_one_goes():
    world = group_with(cluster(2), minMember=3).put("pods", *members(2))
    assert world.schedule() == []
    assert world.explanation("w0") == "scheduler-plugins PodGroup `g` has 2 of the 3 pods that must start together"
    assert world.put("pods", *members(3)).schedule() == []
    assert world.explanation("w0") is None
    assert (await world.remove("pods", "default/w1").wait(3600)).schedule() == []
    assert sorted(group_with(world, minMember=2).schedule()) == ["w0", "w2"]


@in_a_loop
async def test_pods_beyond_the_minimum_never_start_before_it_and_the_master_is_within_it():
    world = group_with(cluster(2), minMember=2).put("pods", *members(3), *members(1, "2", "master"))
    assert world.schedule() == []
    assert world.put("pods", in_group(COSCHEDULING, "g", "late")).schedule() == []
    assert sorted(world.put("nodes", node("n0", 4)).schedule()) == ["master0", "w0", "w1"]


@in_a_loop
async def test_each_volcano_task_must_have_its_minimum():
    def of(task, count):
        return members(count, prefix=task, version=VOLCANO, annotations={"volcano.sh/task-spec": task})

    world = group_with(cluster(3), VOLCANO, minMember=3, minTaskMember={"ps": 2}).put(
        "pods", *of("worker", 4), *of("ps", 1)
    )
    assert world.schedule() == []
    assert world.explanation("worker0").endswith("has 2 of the 3 pods that must start together; `ps` lacks pods")
    assert sorted(world.put("pods", *of("ps", 2)).schedule()) == ["ps0", "ps1", "worker0"]


@in_a_loop
async def test_a_member_that_cannot_be_scheduled_holds_up_the_others():
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]
    world = group_with(cluster(8), minMember=2, minResources={"cpu": "3"})
    world.put("pods", *members(1), *members(1, "2", "stuck", volumes=volumes))
    assert (await world.wait(3600)).schedule() == []
    assert "together with pod stuck0" in world.explanation("w0")


@in_a_loop
async def test_min_resources_hold_capacity_for_a_launcher_that_comes_late():
    world = group_with(cluster(4), minMember=3, minResources={"cpu": "5"}).put("pods", *members(2, "2"))
    assert (await world.wait(3)).schedule() == []
    assert len(world.put("nodes", node("n0", 6)).schedule()) == 2
    assert free_cores(world) == 1
    assert world.put("pods", *members(1, prefix="launcher")).schedule() == ["launcher0"]
    assert free_cores(world) == 1


@pytest.mark.parametrize(("owner", "starts"), [(("Job", "batch/v1"), 0), (("Flow", "example.com/v1"), 2)])
@in_a_loop
async def test_pods_like_the_present_ones_are_not_soon_taken_to_be_late(owner, starts):
    world = group_with(cluster(3), minMember=3, minResources={"cpu": "3"})
    world.put("pods", *(owned(each, "owner", *owner) for each in members(2)))
    assert (await world.wait(20)).schedule() == []
    assert len((await world.wait(20)).schedule()) == starts


@pytest.mark.parametrize("restarts", [False, True])
@in_a_loop
async def test_the_total_of_a_spark_application_is_held_for_executors_of_any_size_and_pool(restarts):
    def start():
        tainted = node("gpus", 8, "64Gi", resources={GPU: "2"}, taints=[{"key": "pool", "effect": "NoSchedule"}])
        total = {"cpu": "9", "memory": "21Gi", GPU: "2"}
        return group_with(cluster(1).put("nodes", tainted), VOLCANO, minMember=1, minResources=total)

    tolerant = {"tolerations": [{"key": "pool", "operator": "Exists"}]}
    [driver] = members(1, prefix="driver", version=VOLCANO, resources={"memory": "1Gi"})
    executors = members(2, "4", "executor", VOLCANO, resources={"memory": "11Gi", GPU: "1"}, **tolerant)
    world = start().put("pods", driver)
    assert world.schedule() == ["driver0"]
    assert world.put("pods", executors[0]).schedule() == ["executor0"]
    if restarts:
        world = start().put("pods", running(driver), running(executors[0], "gpus"))
    assert world.put("pods", pod("other", **tolerant)).schedule() == []
    assert world.put("pods", executors[1]).schedule() == ["executor1"]


@in_a_loop
async def test_an_mpi_job_s_templates_hold_its_launcher_s_own_node_without_min_resources():
    launcher = in_group(COSCHEDULING, "pi", "", nodeSelector={"pool": "login"})
    worker = in_group(COSCHEDULING, "pi", "", "2")
    world = put(cluster(4, 4), operators.mpi_job("pi", 2, launcher, worker, policy="WaitForWorkersReady"))
    group_with(world, name="pi", minMember=3).put(
        "pods", *(operators.mpi_pod("pi", "worker", worker, n) for n in (0, 1))
    )
    assert world.schedule() == []
    assert len(world.put("nodes", node("login", 1, labels={"pool": "login"})).schedule()) == 2
    assert world.put("pods", pod("other", nodeSelector={"pool": "login"})).schedule() == []
    assert world.put("pods", operators.mpi_pod("pi", "launcher", launcher)).schedule() == ["pi-launcher-0"]


@pytest.mark.parametrize("by", ["owner", "templates", "pod group"])
@in_a_loop
async def test_a_leader_starts_only_with_capacity_for_the_workers_of_its_own_group(by):
    def template(cpu, group=0):
        marks = {"templates": GANG, "pod group": {"scheduling.k8s.io/group-name": f"serve-{group}"}}.get(by)
        body = pod("", annotations=marks)
        body["spec"]["containers"][0]["resources"] = {
            "limits": {"cpu": cpu},
            **({"requests": {"cpu": cpu}} if cpu == "1" else {}),
        }
        return body

    marks = GANG if by == "owner" else {}
    world = put(
        cluster(8),
        operators.leader_worker_set("serve", 3, template("1"), template(2), policy="LeaderReady", labels=marks),
    )
    for group in 0, 1:
        group_with(world, VOLCANO, f"serve-{group}", minMember=1, minResources={"cpu": "1"})
        world.put("pods", operators.lws_pod("serve", template("1", group), 0, group))
    assert world.schedule() == ["serve-0"]
    assert free_cores(world) == 3


@in_a_loop
async def test_a_group_of_an_earlier_revision_keeps_its_size():
    world = put(cluster(8), operators.leader_worker_set("serve", 4, pod(""), pod(""), labels=GANG))
    old = pod("", annotations={"leaderworkerset.sigs.k8s.io/size": "2"})
    assert len(world.put("pods", *(operators.lws_pod("serve", old, worker) for worker in (0, 1))).schedule()) == 2


@in_a_loop
async def test_a_job_set_holds_nothing_for_the_jobs_that_wait_for_another_to_complete():
    def part(name, size, after=None, status=None):
        depends = {"dependsOn": [{"name": after, "status": status}]} if after else {}
        return operators.replicated_job(name, size, in_group(COSCHEDULING, "g", ""), **depends)

    def pods(name, count):
        return members(count, prefix=name, labels=operators.job_set_labels("train", name))

    parts = part("dataset", 1), part("node", 3, "dataset", "Complete"), part("launcher", 1, "node", "Ready")
    world = put(cluster(3), custom(JOB_SET, "train", {"replicatedJobs": parts}))
    group_with(world, minMember=5, minResources={"cpu": "5"}).put("pods", *pods("dataset", 1))
    assert world.schedule() == ["dataset0"]
    assert free_cores(world) == 2
    assert world.put("pods", running(*pods("dataset", 1), phase="Succeeded"), *pods("node", 3)).schedule() == []
    assert len(world.put("nodes", node("n0", 4)).schedule()) == 3
    assert free_cores(world) == 0


@in_a_loop
async def test_a_job_becomes_a_gang_and_stops_being_one_while_its_pods_wait():
    world = put(cluster(), job("train", 3, pod(""))).put("pods", *(owned(pod(f"w{n}"), "train") for n in range(3)))
    assert put(world, job("train", 3, pod(""), labels=GANG)).put("nodes", node("n0", 2)).schedule() == []
    assert len(put(world, job("train", 3, pod(""))).schedule()) == 2


@in_a_loop
async def test_only_the_succeeded_pods_of_the_same_run_count_towards_the_minimum():
    old = [running(owned(each, "monday"), phase="Succeeded") for each in members(2, prefix="old")]
    world = group_with(cluster(4), minMember=3).put("pods", *old, owned(*members(1), "tuesday"))
    assert world.schedule() == []
    assert world.remove("pods", "default/w0").put("pods", owned(*members(1, prefix="last"), "monday")).schedule() == [
        "last0"
    ]


@in_a_loop
async def test_the_replacements_of_a_whole_gang_start_together():
    world = group_with(cluster(2), minMember=2).put("pods", *map(running, members(2)))
    world.put("pods", *(running(each, deletionTimestamp="2030-01-01T00:00:00Z") for each in members(2)))
    assert world.put("pods", *members(2, prefix="new")).remove("pods", "default/w0").schedule() == []
    assert "still terminating" in world.explanation("new0")
    assert world.put("nodes", node("n0", 1)).remove("pods", "default/w1").schedule() == []
    assert len(world.put("nodes", node("n0", 2)).schedule()) == 2


@in_a_loop
async def test_a_pod_beyond_the_minimum_does_not_start_in_the_place_of_a_gang_that_is_ending():
    world = group_with(cluster(2), minMember=2).put("pods", *map(running, members(2)), *members(1, prefix="extra"))
    world.put("pods", *(running(each, deletionTimestamp="2030-01-01T00:00:00Z") for each in members(2)))
    assert world.remove("pods", "default/w0").schedule() == []
    assert world.remove("pods", "default/w1").schedule() == []


@in_a_loop
async def test_a_gang_is_submitted_once_however_its_pods_arrive():
    world = group_with(cluster(), minMember=50)
    for each in members(60):
        world.put("pods", each).put("pods", each)
    assert sum(isinstance(event, Submit) and bool(event.gang) for event in world.events) == 1
    assert not any(isinstance(event, Cancel) for event in world.events)


@pytest.mark.parametrize(("value", "priority"), [(1000, 1000), (2_000_000_000, 0)])
@in_a_loop
async def test_a_volcano_group_gives_its_queue_and_any_priority_but_the_system_s(value, priority):
    world = cluster(1).put("priorityclasses", {"metadata": {"name": "high"}, "value": value})
    world.put("pods", *members(1, version=VOLCANO))
    group_with(world, VOLCANO, minMember=1, queue="research", priorityClassName="high")
    [submit] = [event for event in world.events if isinstance(event, Submit)]
    assert (submit.id, submit.queue, submit.tasks[0].priority) == ("default/podgroup/g", "research", priority)


def queues_by_request(world):
    rules = [{"name": "provided"}]
    world.engine.apply(Configure(at=0, yaml=queues(queue("a", max={"vcore": 1}), queue("b"), placementrules=rules)))
    return world


@in_a_loop
async def test_a_gang_whose_pods_would_be_replaced_says_steadily_that_no_queue_takes_it_until_that_is_corrected():
    pods = [
        owned(each, "serve", "StatefulSet", "apps/v1") for each in members(2, version=VOLCANO, restartPolicy="Always")
    ]
    world = group_with(queues_by_request(cluster(2)), VOLCANO, minMember=2, queue="nowhere").put("pods", *pods)
    rejection = world.explanation("w0")
    assert "nowhere" in rejection
    assert world.put("pods", pods[0]).explanation("w0") == world.explanation("w1") == rejection
    assert group_with(world, VOLCANO, minMember=2, queue="a").schedule() == []
    assert len(group_with(world, VOLCANO, minMember=2, queue="b").schedule()) == 2


MALFORMED = {
    "text": (COSCHEDULING, {"minMember": "two"}, "Expected `int`, got `str` - at `spec.minMember`"),
    "negative": (VOLCANO, {"minMember": -1}, "Expected `int` >= 0 - at `spec.minMember`"),
    "huge": (VOLCANO, {"minMember": 2**31 - 1}, "Expected `int` <= 20000"),
    "quantity": (VOLCANO, {"minResources": {"memory": "-1Gi"}}, "`-1Gi` is negative"),
    "hypernodes": (VOLCANO, {"networkTopology": {"highestTierAllowed": 1}}, "HyperNodes"),
    "no policy": (NATIVE, {}, "`schedulingPolicy`"),
    "composite": (NATIVE, {"schedulingPolicy": {}, "parentCompositePodGroupName": "all"}, "CompositePodGroup"),
}


@pytest.mark.parametrize(("version", "spec", "cause"), MALFORMED.values(), ids=MALFORMED)
@in_a_loop
async def test_a_malformed_pod_group_stops_only_its_own_pods(version, spec, cause):
    world = group_with(cluster(4), version, **spec).put("pods", *members(1, version=version), pod("other"))
    assert world.schedule() == ["other"]
    assert cause in world.explanation("w0")


@pytest.mark.parametrize(
    ("value", "cause"),
    [("yes", "must be `true`, `false` or a number"), ("9" * 5000, "at most 20,000")],
    ids=["word", "huge"],
)
@in_a_loop
async def test_a_malformed_request_for_a_gang_says_what_is_allowed(value, cause):
    world = put(cluster(4), job("train", 1, pod(""), annotations={"moorage.io/gang": value}))
    assert world.put("pods", owned(pod("w0"), "train"), pod("bare", annotations=GANG)).schedule() == []
    assert cause in world.explanation("w0")
    assert "no controller" in world.explanation("bare")


@in_a_loop
async def test_the_pods_of_a_basic_pod_group_start_singly():
    world = group_with(cluster(1), NATIVE, schedulingPolicy={"basic": {}})
    assert len(world.put("pods", *members(2, version=NATIVE)).schedule()) == 1


def racks(*cores):
    """One node for each rack, and two racks for each block."""
    nodes = (node(f"n{n}", cpu, labels={"rack": f"r{n}", "block": f"b{n // 2}"}) for n, cpu in enumerate(cores))
    return Offline().put("nodes", *nodes)


@pytest.mark.parametrize("by", ["annotation", "field"])
@in_a_loop
async def test_a_required_level_keeps_the_gang_in_one_domain(by):
    spec = {
        "schedulingPolicy": {"gang": {"minCount": 4}},
        "schedulingConstraints": {"topology": [{"key": "block"}] * (by == "field")},
    }
    pods = members(4, version=NATIVE, annotations={REQUIRED: "block"} if by == "annotation" else {})
    world = group_with(racks(2, 1, 2, 1), NATIVE, **spec).put("pods", *pods)
    assert world.schedule() == []
    world.put("nodes", node("n3", 2, labels={"block": "b1"}))
    assert set(world.placements().values()) == {"n2", "n3"}


@in_a_loop
async def test_pod_sets_with_their_own_required_level_each_get_a_domain():
    sets = [
        members(2, cpu, prefix, annotations={REQUIRED: "rack"}) for cpu, prefix in (("2", "actor"), ("1", "learner"))
    ]
    world = group_with(racks(3, 4, 1), minMember=5).put("pods", *sets[0], *sets[1], *members(1, "500m", "launcher"))
    placed = world.placements()
    assert [placed.get(name) for name in ("actor0", "actor1", "learner0", "learner1")] == ["n1", "n1", "n0", "n0"]


@in_a_loop
async def test_each_slice_gets_a_domain():
    marks = {"kueue.x-k8s.io/podset-slice-required-topology": "rack", "kueue.x-k8s.io/podset-slice-size": "2"} | GANG
    pods = [
        owned(pod(f"w{n}", annotations=marks | {"batch.kubernetes.io/job-completion-index": str(n)}), "train")
        for n in range(4)
    ]
    placed = put(racks(3, 3), job("train", 4, pod(""))).put("pods", *pods).placements()
    assert placed["w0"] == placed["w1"] != placed["w2"] == placed["w3"]


GOOGLE = [f"cloud.google.com/gce-topology-{level}" for level in ("host", "subblock", "block")]


@pytest.mark.parametrize(
    ("level", "levels"),
    [("rack", ["rack", "block"]), (GOOGLE[0], GOOGLE), ("aisle", ["aisle"])],
    ids=["topology", "well-known", "unknown"],
)
@in_a_loop
async def test_a_preferred_level_widens_by_kueue_s_topology_or_the_well_known_labels(level, levels):
    spec = {"levels": [{"nodeLabel": label} for label in ("block", "rack", "kubernetes.io/hostname")]}
    world = Offline().put("v1beta2/topologies", {"metadata": {"name": "default"}, "spec": spec})
    world.put("nodes", node("n0", labels=dict.fromkeys(GOOGLE, "a")))
    group_with(world, minMember=2).put("pods", *members(2, annotations={PREFERRED: level}))
    [submit] = [event for event in world.events if isinstance(event, Submit)]
    assert list(submit.gang.levels) == levels


@in_a_loop
async def test_a_preferred_level_widens_only_as_far_as_it_must():
    spec = {"levels": [{"nodeLabel": "block"}, {"nodeLabel": "rack"}]}
    world = racks(3, 0, 2, 2).put("v1beta1/topologies", {"metadata": {"name": "default"}, "spec": spec})
    group_with(world, minMember=4).put("pods", *members(4, annotations={PREFERRED: "rack"}))
    assert set(world.placements().values()) == {"n2", "n3"}


def manifest(kind):
    blocks = re.findall(r"```yaml\n(.*?)```", (PROJECT / "docs/frameworks.md").read_text(), re.DOTALL)
    body = next(each for each in map(yaml.safe_load, blocks) if each.get("kind") == kind)
    body["metadata"]["namespace"] = "default"
    return body["apiVersion"] if kind != "Job" else "jobs", body


FIRST_PODS = {
    "Job": owned(pod("first"), "train"),
    "JobSet": pod("first", labels=operators.job_set_labels("train", "workers")),
    "LeaderWorkerSet": operators.lws_pod("serve", pod(""), 0),
}


@pytest.mark.parametrize(("kind", "first"), FIRST_PODS.items(), ids=FIRST_PODS)
@in_a_loop
async def test_the_manual_s_manifests_make_gangs_of_four(kind, first):
    world = put(cluster(8), manifest(kind)).put("pods", first)
    assert "has 1 of the 4 pods" in world.explanation(first["metadata"]["name"])
