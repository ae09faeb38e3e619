"""Short ways to write workloads."""

import json

from moorage.model.codec import event_from


def queues(**guarantees):
    """A configuration with a leaf for each name, and its guarantee in cores."""
    leaves = [
        {"name": name, "resources": {"guaranteed": {"vcore": cores} if cores else {}}}
        for name, cores in guarantees.items()
    ]
    return json.dumps(
        {"partitions": [{"name": "default", "queues": [{"name": "root", "submitacl": "*", "queues": leaves}]}]}
    )


def config(yaml, at=0):
    return event_from({"at": at, "type": "config", "yaml": yaml})


def node(id="n1", cores=1, at=0):
    return event_from({"at": at, "type": "node", "id": id, "capacity": {"vcore": cores}})


def job(id, at=0, queue="root.a", cores=1, **group):
    tasks = [{"resources": {"vcore": cores}, **group}]
    return event_from({"at": at, "type": "job", "id": id, "queue": queue, "tasks": tasks})
