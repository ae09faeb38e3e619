"""An engine with GPU nodes, driven a line at a time and checked after every step."""

import json

from moorage.config.load import load_policy
from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Place, Preempt
from moorage.model.quantity import GPU


def gpus(count, sockets=0, **fields):
    """Spread evenly over the sockets, if there are any."""
    return [
        {"id": f"gpu{n}", "resource": GPU, "numa": [n * sockets // count] if sockets else [], **fields}
        for n in range(count)
    ]


class Scene:
    def __init__(self, order="fair", **guarantees):
        leaves = [{"name": name, "resources": {"guaranteed": {GPU: count}}} for name, count in guarantees.items()]
        root = {"name": "root", "submitacl": "*", "queues": [{"name": "all"}, *leaves]}
        partition = {"name": "default", "nodesortpolicy": {"type": order}, "queues": [root]}
        self.engine = Engine(load_policy(json.dumps({"partitions": [partition]})))
        self.places, self.evicted = {}, []

    def apply(self, type, **fields):
        decisions = self.engine.apply(event_from({"at": self.engine.now, "type": type, **fields}))
        return self._follow(decisions + self.engine.schedule(self.engine.now))

    def wait(self, seconds):
        return self._follow(self.engine.schedule(self.engine.now + seconds))

    def _follow(self, decisions):
        assert self.engine.check() == []
        self.places |= {decision.task: decision for decision in decisions if isinstance(decision, Place)}
        for victim in [decision for decision in decisions if isinstance(decision, Preempt)]:
            self.evicted.append(victim.job)
            self.apply("requeue", job=victim.job, task=victim.task)
        return decisions

    def node(self, id, count, sockets=0, cores=64, **fields):
        numa = [{"id": socket, "cpus": cores // sockets} for socket in range(sockets)]
        return self.apply("node", id=id, capacity={"vcore": cores}, numa=numa, devices=gpus(count, sockets), **fields)

    def submit(self, id, gpu=0, cores=0, queue="all", gang=False, **group):
        """The placement of its first task, if there is one."""
        tasks = [{"resources": {GPU: gpu, "vcore": cores}, **group}]
        self.apply("job", id=id, queue=f"root.{queue}", gang=gang, tasks=tasks)
        return self.places.get(f"{id}-0")
