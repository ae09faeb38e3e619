"""Nodes that look empty are protected from autoscalers for as long as they hold capacity for a gang."""

import pytest

from tests.kubernetes.support.builders import node
from tests.kubernetes.support.helpers import bound, group, job_pod, member
from tests.kubernetes.support.lab import eventually

pytestmark = pytest.mark.without_webhook

KARPENTER = "karpenter.sh/do-not-disrupt"
CLUSTER_AUTOSCALER = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
BOTH = {KARPENTER, CLUSTER_AUTOSCALER}


def protections(api):
    annotations = {each["metadata"]["name"]: each["metadata"].get("annotations", {}) for each in api.list("nodes")}
    return {name: {key for key in BOTH if found.get(key) == "true"} for name, found in annotations.items()}


def test_held_nodes_are_protected_and_a_new_leader_cleans_up_after_a_crash(lab, api):
    for name, cpu in ("n1", 1), ("n2", 2), ("n3", 2):
        api.create("nodes", node(name, cpu))
    api.patch("nodes", "n3", {"metadata": {"annotations": {KARPENTER: "true"}}})
    api.create(
        "pods", job_pod("driver", "app", annotations=member("driver", group("driver", 1), group("worker", 2, 2)))
    )
    scheduler = lab.start_scheduler("--no-leader-elect")
    assert bound(api, "driver") == ["n1"]
    eventually(lambda: protections(api) == {"n1": set(), "n2": BOTH, "n3": BOTH})

    api.create("pods", job_pod("worker", "app", cpu=2, annotations=member("worker")))
    assert bound(api, "worker") == ["n2"]
    eventually(lambda: protections(api) == {"n1": set(), "n2": set(), "n3": BOTH})

    scheduler.kill()
    for name in "driver", "worker":
        api.delete("pods", name, gracePeriodSeconds=0)
    lab.start_scheduler("--no-leader-elect")
    eventually(lambda: protections(api) == {"n1": set(), "n2": set(), "n3": {KARPENTER}})
    assert "moorage.io/added-annotations" not in api.get("nodes", "n3")["metadata"]["annotations"]
