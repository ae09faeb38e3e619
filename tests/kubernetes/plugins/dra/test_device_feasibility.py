"""On random clusters with every DRA feature, Moorage overcommits nothing and agrees with the real kube-scheduler.

Moorage first allocates for some pods. Both schedulers are then asked which nodes are feasible for many more.
"""

import json
import os

import pytest

from moorage.engine.engine import Engine
from moorage.model.codec import event_decoder
from tests.kubernetes.plugins.test_feasibility import ask_kube_scheduler
from tests.kubernetes.support.claims import add_nvidia_classes, audit
from tests.kubernetes.support.helpers import create_all
from tests.kubernetes.support.lab import DRA_GATES
from tests.kubernetes.support.random_devices import ADMINS, NODES, RandomDevices
from tests.support import moorage

pytestmark = pytest.mark.without_webhook

FIRST_SEED, LAST_SEED = map(int, os.environ.get("MOORAGE_DRA_SEEDS", "1-1").split("-"))
RUNNING_PODS = 30
PROBES = 150


def add_pods(api, world, names, is_probe):
    made = {name: world.pod(name, is_probe) for name in names}
    claims = [
        {"metadata": {"name": name, "namespace": body["metadata"]["namespace"]}, "spec": spec}
        for name, (body, spec) in made.items()
        if spec
    ]
    create_all(api, "resourceclaims", claims)
    create_all(api, "pods", [body for body, _ in made.values()])
    return made


def allocate_with_moorage(lab):
    """Run the scheduler until each pod is bound or says why it is not. The latter are then deleted."""

    def unbound():
        return lab.api.list("pods", fieldSelector="spec.nodeName=")

    def has_settled():
        messages = [
            each["message"]
            for found in unbound()
            for each in found["status"].get("conditions") or [{"message": "is being"}]
        ]
        return not any("is being" in message or "could not bind" in message for message in messages)

    scheduler = lab.start_scheduler("--no-leader-elect")
    scheduler.wait_for(has_settled)
    scheduler.stop()
    assert "Traceback" not in scheduler.log()
    for found in unbound():
        lab.api.delete("pods", found["metadata"]["name"], found["metadata"]["namespace"])


def ask_moorage(lab):
    snapshot = moorage("snapshot", "--kubeconfig", lab.kubeconfig)
    assert snapshot.returncode == 0, snapshot.stderr
    engine = Engine()
    for event in event_decoder.decode_lines(snapshot.stdout):
        engine.apply(event)
    assert engine.check() == []
    partition = engine.partitions["default"]

    def fits(task, node):
        shapes = task.shape.alternatives or [task.shape]
        return any(node.penalty(each) is not None and node.fit(each, node.free, node.device_usage) for each in shapes)

    tasks = [task for job in partition.jobs.values() for task in job.tasks.values() if not task.node]
    nodes = partition.node_set.nodes
    return {task.name.split(".")[0]: {name for name in nodes if fits(task, nodes[name])} for task in tasks}


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_the_same_nodes_are_feasible_as_for_kube_scheduler(lab, api, seed):
    world = RandomDevices(seed)
    api.add_namespace(ADMINS, labels={"resource.kubernetes.io/admin-access": "true"})
    add_nvidia_classes(api)
    for resource, body in world.objects():
        api.create(resource, body)
    add_pods(api, world, [f"running-{seed}-{number}" for number in range(RUNNING_PODS)], is_probe=False)
    allocate_with_moorage(lab)
    audit(api)
    assert len(api.placements()) > RUNNING_PODS / 4

    probes = add_pods(api, world, [f"probe-{seed}-{number}" for number in range(PROBES)], is_probe=True)
    theirs, ours = ask_kube_scheduler(lab, DRA_GATES), ask_moorage(lab)
    for name, (body, spec) in probes.items():
        assert ours.get(name, set()) == theirs.get(name, set()), json.dumps(spec or body)
    assert sum(0 < len(nodes) < len(NODES) for nodes in theirs.values()) > PROBES / 5, "too few probes tell nodes apart"
