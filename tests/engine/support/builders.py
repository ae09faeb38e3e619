"""Events in one line each. `cpu`, `gpu` and `mem` are whole cores, devices and bytes, or text such as "4Gi"."""

import json

from moorage.model import events
from moorage.model.quantity import GPU, MEMORY, VCORE
from moorage.model.resources import parse_resources
from moorage.model.topology import Device, NumaNode

_TYPES = {"cpu": VCORE, "gpu": GPU, "mem": MEMORY}
_PROPERTIES = {
    "order": "application.sort.policy",
    "by_priority": "application.sort.priority",
    "priority": "priority.policy",
    "offset": "priority.offset",
    "preemption": "preemption.policy",
    "evict_lower": "preemption.priority",
    "delay": "preemption.delay",
    "grace": "quota.preemption.delay",
    "default_time": "timelimit.default",
    "max_time": "timelimit.max",
    "gpu_cpus": "gpu.default.cpus",
    "gpu_memory": "gpu.default.memory",
}


def amounts(given):
    """A number alone is so many cores."""
    given = given if isinstance(given, dict) else {"cpu": given}
    return {_TYPES.get(name, name): amount for name, amount in given.items()}


def resources(**given):
    return parse_resources(*amounts(given).items())


def _resources_among(fields):
    return resources(**{name: fields.pop(name) for name in _TYPES if name in fields})


def queue(guaranteed=None, max=None, jobs=0, limits=(), template=None, parent=False, acl=None, **rest):
    """Any other keyword is a property, by its short name above, or a child."""
    bounds = {"guaranteed": guaranteed, "max": max}
    fields = {
        "resources": {key: amounts(bound) for key, bound in bounds.items() if bound is not None},
        "properties": {_PROPERTIES[key]: str(value) for key, value in rest.items() if key in _PROPERTIES},
        "queues": [{"name": name, **child} for name, child in rest.items() if name not in _PROPERTIES],
        "maxapplications": jobs,
        "limits": list(limits),
        "childtemplate": template,
        "parent": parent,
        "submitacl": acl,
    }
    return {key: value for key, value in fields.items() if value}


def limit(user=None, group=None, max=None, jobs=0):
    fields = {"users": user and [user], "groups": group and [group], "maxresources": max and amounts(max)}
    return {key: value for key, value in (fields | {"maxapplications": jobs}).items() if value}


def partition(name="default", nodes="fair", weights=None, preempt=True, create=False, acl="*", **root):
    """The other keywords describe the root, which has the one leaf `a` unless they name others."""
    root = queue(acl=acl, **root)
    return {
        "name": name,
        "placementrules": [{"name": "provided", "create": create}],
        "nodesortpolicy": {"type": nodes, "resourceweights": amounts(weights or {})},
        "preemption": {"enabled": preempt, "quotapreemptionenabled": True},
        "queues": [{"name": "root", "queues": [{"name": "a"}], **root}],
    }


def config(*partitions, at=0, **only_partition):
    return events.Configure(at=at, yaml=json.dumps({"partitions": partitions or [partition(**only_partition)]}))


def node(id, at=0, **fields):
    capacity = _resources_among(fields) if fields.keys() & _TYPES else None
    return events.SetNode(at=at, id=id, capacity=capacity, **fields)


def nodes(*cores, **fields):
    """Nodes n1, n2 and so on."""
    return [node(f"n{number}", cpu=cpu, **fields) for number, cpu in enumerate(cores, 1)]


def machine(id, gpus, cpu, zones=2, **fields):
    """A node whose GPUs and CPUs are spread evenly over NUMA nodes."""
    numa = tuple(NumaNode(zone, cpu // zones) for zone in range(zones))
    devices = tuple(Device(f"gpu{index}", GPU, (index * zones // gpus,)) for index in range(gpus))
    return node(id, cpu=cpu, numa=numa, devices=devices, **fields)


def foreign(id, node, at=0, **fields):
    return events.SetForeign(at=at, id=id, node=node, resources=_resources_among(fields), **fields)


def tasks(count=1, **fields):
    """They ask for one core unless told otherwise."""
    asked = _resources_among(fields) if fields.keys() & _TYPES else resources(cpu=1)
    return events.TaskGroup(asked, count, **fields)


def job(id, *groups, at=0, queue="a", **fields):
    """Without `groups`, the keywords that a job does not have describe its one group of tasks."""
    own = {key: fields.pop(key) for key in events.Submit.__struct_fields__ if key in fields}
    return events.Submit(at=at, id=id, queue=f"root.{queue}", tasks=list(groups) or [tasks(**fields)], **own)


def gang(id, *groups, **fields):
    rules = {key: fields.pop(key) for key in events.GangSpec.__struct_fields__ if key in fields}
    return job(id, *groups, gang=events.GangSpec(**rules), **fields)


def finish(job, count=None, at=0):
    return events.Finish(at=at, job=job, count=count)


def cancel(job, at=0):
    return events.Cancel(at=at, job=job)


def end(task, at=0, **fields):
    return events.End(at=at, job=task.rpartition("-")[0], task=task, **fields)


def requeue(task, at=0, **fields):
    return events.Requeue(at=at, job=task.rpartition("-")[0], task=task, **fields)


def update(task, at=0, **fields):
    return events.Update(at=at, job=task.rpartition("-")[0], task=tasks(name=task, **fields))


def remove(node, at=0):
    return events.RemoveNode(at=at, id=node)
