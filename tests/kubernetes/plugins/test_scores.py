"""For random soft rules, the real kube-scheduler and Moorage give each node the same score.

kube-scheduler binds the pods one by one, with only its four rule plugins scoring, and logs its scores. An engine then
meets the same pods in the same order, each after kube-scheduler's choices for those before it.
"""

import os
import re

import pytest
from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.engine.placement.node_arrays import NodeArrays
from moorage.engine.placement.node_scores import NodeScores
from moorage.engine.state.plan import Plan
from moorage.model.codec import event_decoder
from moorage.model.events import Submit, Update
from tests.kubernetes.support.builders import node, template_of
from tests.kubernetes.support.helpers import create_all
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.random_cluster import NAMESPACES, NODE_LABELS, TAINTS, RandomCluster
from tests.support import moorage

pytestmark = pytest.mark.without_webhook

FIRST_SEED, LAST_SEED = map(int, os.environ.get("MOORAGE_SCORE_SEEDS", "1-2").split("-"))
RUNNING_PODS = 15
PROBES = 80
REPLICAS = 6
UNCOMPARED = ["NodeResourcesFit", "NodeResourcesBalancedAllocation", "ImageLocality", "VolumeBinding"]


def populate(api, seed):
    world = RandomCluster(seed)
    soft = [world.preferred_affinity, world.preferred_anti_affinity, world.soft_spread, world.preferred_nodes]
    hard = [world.node_affinity, world.affinity, world.anti_affinity]
    for name, labels in NAMESPACES.items():
        if labels:
            api.add_namespace(name, labels=labels)
    for name in world.nodes:
        taints = {taint["key"]: taint for taint in world.some(TAINTS) if taint["effect"] == "PreferNoSchedule"}
        body = node(name, world.one(["8m", "4"]), labels=world.labels(NODE_LABELS, 0.85), taints=[*taints.values()])
        api.create("nodes", body)
    for number in range(RUNNING_PODS):
        body = world.pod(f"running-{number}", world.some([*soft, world.affinity, dict]))
        body["spec"]["nodeName"] = world.one(world.nodes)
        api.create("pods", body)
        if world.chance(0.2):
            api.delete("pods", f"running-{number}", body["metadata"]["namespace"])
    probes = [world.pod(f"probe-{number}", world.some(soft * 3 + hard, 3)) for number in range(PROBES)]
    for probe in probes:
        probe["spec"]["tolerations"] = world.several(world.toleration) if world.chance(0.3) else []
    create_all(api, "pods", probes)
    for number, resource in enumerate(["replicasets", "statefulsets"] * 2):
        template = template_of(world.pod("", world.some([*soft, dict, dict], 1)))
        template["metadata"]["labels"]["set"] = name = f"set-{number}"
        spec = {"replicas": REPLICAS, "selector": {"matchLabels": {"set": name}}, "template": template}
        spec |= {"podManagementPolicy": "Parallel"} if resource == "statefulsets" else {}
        api.create(resource, {"metadata": {"name": name}, "spec": spec})
    eventually(lambda: len(api.list("pods")) == RUNNING_PODS + PROBES + 4 * REPLICAS)


def ask_kube_scheduler(lab):
    """The pods that it bound, in order, each with its node and the scores of the feasible nodes."""
    plugins = {"score": {"disabled": [{"name": name} for name in UNCOMPARED]}}
    process = lab.start_configured_kube_scheduler("--vmodule=schedule_one=10", profiles=[{"plugins": plugins}])
    process.wait_for(
        lambda: all("conditions" in pod["status"] for pod in lab.api.list("pods", fieldSelector="spec.nodeName="))
    )
    process.stop()
    scores = {}
    for line in process.log().splitlines():
        if attempt := re.search(r'"Attempting to schedule pod".* pod="[^/]+/([^"]+)"', line):
            scores.pop(attempt[1], None)
            scores[attempt[1]] = {}
        elif score := re.search(r'final score for pod".* pod="[^/]+/([^"]+)" node="([^"]+)" score=(\d+)', line):
            scores[score[1]][score[2]] = int(score[3])
    placements = lab.api.placements()
    return [(name, placements[name], by_node) for name, by_node in scores.items() if name in placements]


def margins(scores):
    """A plugin with nothing to score is skipped by kube-scheduler, which shifts all nodes alike."""
    return {name: max(scores.values()) - score for name, score in scores.items()}


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_nodes_get_the_same_scores_as_from_kube_scheduler(lab, seed):
    populate(lab.api, seed)
    snapshot = moorage("snapshot", "--kubeconfig", lab.kubeconfig)
    assert snapshot.returncode == 0, snapshot.stderr
    engine, tasks = Engine(), {}
    for event in event_decoder.decode_lines(snapshot.stdout):
        engine.apply(event)
        if isinstance(event, Submit):
            tasks |= {task.name.split(".")[0]: (event.id, task.name) for task in event.tasks}
    partition, compared = engine.partitions["default"], 0

    for name, chosen, theirs in ask_kube_scheduler(lab):
        job, task_name = tasks[name]
        task, plan = engine.job(job).tasks[task_name], Plan(partition.node_set)
        if theirs and (rules := plan.soft_rules_for(task.shape)):
            arrays = NodeArrays(partition.node_set)
            feasible, totals, _ = NodeScores(arrays, task.shape, plan).totals(rules)
            ours = {arrays.nodes[position].id: int(total) for position, total in zip(feasible, totals, strict=True)}
            assert margins(ours) == margins(theirs), f"{name}: {task.spec.constraints}"
            assert margins(theirs)[partition.choice.best(task.shape)[0].id] == 0
            assert margins(theirs)[next(partition.choice.picks(task.shape, plan))[0].id] == 0
            compared += len(set(theirs.values())) > 1
        engine.apply(Update(at=0, job=job, task=replace(task.spec, node=chosen)))
    assert compared > PROBES / 2, "too few pods tell nodes apart"
