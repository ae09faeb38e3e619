"""Whatever happens to PodGroups, pods and nodes, a gang starts whole, starts when it can, and leaves nothing behind."""

import asyncio
import random
from itertools import count

import pytest

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.offline import Offline
from tests.kubernetes.support.operators import COSCHEDULING, custom, in_group

GROUPS = "a", "b", "c"
RESOURCE = f"{COSCHEDULING}/podgroups"
MISSING_VOLUME = [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.serial = count()
        self.pods, self.specs, self.nodes = {}, {}, {}
        self.restart()

    def restart(self):
        self.world = Offline().put("nodes", *self.nodes.values())
        self.world.put(RESOURCE, *(custom(COSCHEDULING, *each)[1] for each in self.specs.items()))
        self.world.put("pods", *self.pods.values())

    def set_node(self, name=None, cpu=None):
        name = name or self.random.choice("xy")
        self.nodes[name] = node(name, cpu or self.random.randint(1, 6))
        self.world.put("nodes", self.nodes[name])

    def set_group(self):
        name, spec = self.random.choice(GROUPS), {"minMember": self.random.randint(1, 4)}
        if name == "c":
            spec["minResources"] = {"cpu": self.random.randint(1, 7)}
        self.specs[name] = spec
        self.world.put(RESOURCE, custom(COSCHEDULING, name, spec)[1])

    def remove_group(self):
        if self.specs.pop(name := self.random.choice(GROUPS), None):
            self.world.remove(RESOURCE, f"default/{name}")

    def add_pod(self):
        group, options = self.random.choice(GROUPS), {"volumes": MISSING_VOLUME} if self.random.random() < 0.05 else {}
        self.write(in_group(COSCHEDULING, group, f"{group}{next(self.serial)}", self.random.choice("112"), **options))

    def end_pod(self):
        if not self.pods:
            return
        body = self.pods[self.random.choice(list(self.pods))]
        how = self.random.choice(["gone", "terminating", "drained", "Succeeded", "Failed"])
        if how == "gone" or not self.is_running(body):
            self.world.remove("pods", f"default/{self.pods.pop(body['metadata']['name'])['metadata']['name']}")
        elif how in ("Succeeded", "Failed"):
            self.write(body | {"status": {"phase": how}})
        else:
            status = {"conditions": [{"type": "DisruptionTarget", "status": str(how == "drained")}]}
            metadata = body["metadata"] | {"deletionTimestamp": "2030-01-01T00:00:00Z"}
            self.write(body | {"metadata": metadata, "status": status})

    def write(self, body):
        self.pods[body["metadata"]["name"]] = body
        self.world.put("pods", body)

    def is_running(self, body):
        return body.get("status", {}).get("phase") == "Running"

    def members(self, group, *phases):
        pods = (body for name, body in self.pods.items() if name[0] == group)
        return [body for body in pods if body.get("status", {"phase": "Pending"}).get("phase") in phases]

    def schedule(self):
        started = {group for group in GROUPS if self.members(group, "Running")}
        placed = self.world.placements()
        for name, place in placed.items():
            body = self.pods[name]
            status = {"phase": "Running", "startTime": "2100-01-01T00:00:00Z"}
            self.write(body | {"spec": body["spec"] | {"nodeName": place}, "status": status})
        for group in {name[0] for name in placed}:
            spec = self.specs[group]
            if group not in started and "minResources" not in spec:
                assert len(self.members(group, "Running", "Succeeded")) >= spec["minMember"]
        assert self.world.engine.check() == []


async def play(seed):
    history = History(seed)
    steps = {history.add_pod: 10, history.end_pod: 7, history.set_group: 3, history.set_node: 2}
    steps |= {history.remove_group: 0.5, history.restart: 0.5}
    for step in history.random.choices(list(steps), list(steps.values()), k=80):
        step()
        if history.random.random() < 0.6:
            await history.world.wait(5)
            history.schedule()

    for name, body in list(history.pods.items()):
        if "deletionTimestamp" in body["metadata"]:
            history.world.remove("pods", f"default/{history.pods.pop(name)['metadata']['name']}")
    history.set_node("huge", 1000)
    history.schedule()
    for group, spec in history.specs.items():
        able = [body for body in history.members(group, "Pending") if "volumes" not in body["spec"]]
        assert not able or len(able) + len(history.members(group, "Succeeded")) < spec["minMember"]

    history.world.remove("pods", *(f"default/{name}" for name in history.pods))
    history.world.placements()
    assert not history.world.jobs.by_id
    history.world.put("pods", pod("all", 1000))
    assert history.world.schedule() == ["all"]
    assert not any(
        view.placeholders for group in GROUPS if (view := history.world.engine.job(f"default/podgroup/{group}"))
    )


@pytest.mark.parametrize("seed", range(15))
def test_random_histories(seed):
    asyncio.run(play(seed))
