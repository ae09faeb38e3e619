"""Moorage binds a pod exactly when the kubelet admits it."""

import itertools
import random

import pytest

from tests.kubernetes.support.helpers import ready
from tests.real_node.node import GPU, NIC, NODE
from tests.real_node.pods import admission_pod, container, eventually, verdict

STEPS = 14
# The node starts with the first setting. Under `none` the kubelet has no scope.
POLICIES = "single-numa-node", "restricted", "best-effort"
SETTINGS = [*itertools.product(POLICIES, ("container", "pod")), ("none", "container")]


def random_containers(rng):
    def one(name):
        devices = {GPU: rng.choice([0, 0, 0, 1, 1, 1, 2, 2, 4]), NIC: rng.choice([0, 0, 0, 1])}
        cpu = rng.choice(["10m", "10m", "10m", 1, 1, 2])
        return container(name, cpu, {resource: count for resource, count in devices.items() if count})

    first = rng.choice([{}, {}, {"initContainers": [one("init")]}])
    main = [one(f"main-{number}") for number in range(rng.choice([1, 1, 2]))]
    # Of four GPUs the kubelet takes three at random, and later verdicts would depend on which.
    if sum(int(each["resources"]["limits"].get(GPU, 0)) for each in main) == 3:
        main.pop()
    return first | {"containers": main}


def kubelets_verdict(api, name, containers):
    """For a twin of the pod that goes past Moorage."""
    twin = admission_pod(name, **containers, namespace="kube-system", schedulerName="other", nodeName=NODE)
    api.create("pods", twin)
    try:
        return verdict(api, name, "kube-system")
    finally:
        api.delete("pods", name, "kube-system", gracePeriodSeconds=0)


@pytest.mark.parametrize(("policy", "scope"), SETTINGS)
def test_random_pods_get_the_verdict_of_the_kubelet(lab, api, policy, scope):
    lab.use_topology_manager(policy, scope)
    ready(lab.start_scheduler())
    rng, live, history = random.Random(f"{policy} {scope}"), [], []
    refusals = 0
    for number in range(STEPS):
        if live and rng.random() < 0.4:
            history.append(f"delete {(name := live.pop(rng.randrange(len(live))))}")
            api.delete("pods", name, gracePeriodSeconds=0)
        name, containers = f"pod-{number}", random_containers(rng)
        history.append(
            (name, {kind: [each["resources"]["limits"] for each in containers[kind]] for kind in containers})
        )
        api.create("pods", admission_pod(name, **containers))
        if eventually(lambda name=name: api.condition(name))["status"] == "True":
            assert verdict(api, name) == "admitted", history
            live.append(name)
        else:
            api.delete("pods", name, gracePeriodSeconds=0)
            assert kubelets_verdict(api, name, containers) != "admitted", history
            refusals += 1
    assert 0 < refusals < STEPS
